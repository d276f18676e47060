import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, NormalizeObservation

import maskrl
from tests.envs.watch.watched import Doors
from tests.toys import Fixed, Pick, box, trainer

ONLY_TWO = np.array([0, 0, 1], np.int8)


def constant(mask):
    return spaces.Box(mask, mask, dtype=np.int8)


def actions_of(env, **settings):
    trainer(env, **settings).learn(64)
    return set(env.unwrapped.actions)


@pytest.mark.parametrize(
    ("where", "name"),
    [
        ("obs", 'obs["action_mask"]'),
        ("info", 'info["action_mask"]'),
        ("method", "env.action_masks"),
    ],
)
def test_the_mask_is_found_behind_wrappers_and_announced_once(where, name, capsys):
    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(Pick(where), 3))

    trainer(make).learn(256).learn(256)
    assert capsys.readouterr().err.count(name) == 1


@pytest.mark.parametrize(
    ("where", "mask"),
    [
        ("tail", "tail"),
        ("info.ok", "info.ok"),
        ("list", "list:info.moves"),
        ("hidden", "env.mask"),
        ("info.ok", lambda obs, info: info["ok"]),
    ],
)
def test_a_named_mask_is_obeyed_and_the_task_is_learnt(where, mask):
    policy = trainer(lambda: Pick(where), mask=mask, lr=0.01).learn(3000).policy
    assert policy._model.spec.features.width == 6
    assert maskrl.evaluate(policy, Pick(where), episodes=20).mean_return == 5


def test_no_mask_trains_as_plain_ppo_and_says_so(capsys):
    info = {"is_valid": True, "available_cash": 3.0, "pixel_mask": np.ones((4, 4))}
    assert actions_of(Fixed(box(2), spaces.Discrete(3), info)) == {0, 1, 2}
    assert "no action mask found" in capsys.readouterr().err


def test_action_mask_wins_over_look_alikes():
    space = spaces.Dict(
        x=box(1), avail_actions=constant(np.ones(3, np.int8)), action_mask=constant(ONLY_TWO)
    )
    assert actions_of(Fixed(space, spaces.Discrete(3), {"mask": 1 - ONLY_TWO})) == {2}


def test_nested_keys_are_found_and_can_be_named():
    space = spaces.Tuple([box(1), spaces.Dict(action_mask=constant(ONLY_TWO))])
    for mask in (None, "obs.1.action_mask"):
        assert actions_of(Fixed(space, spaces.Discrete(3)), mask=mask) == {2}
    env = Fixed(box(1), spaces.Discrete(3), {"rules": {"ok": ONLY_TWO}})
    assert actions_of(env, mask="info.rules.ok") == {2}


class WithMoves(Fixed):
    def legal_moves(self):
        return [2]


@pytest.mark.parametrize(
    ("env", "argument"),
    [
        (Fixed(spaces.Dict(x=box(1), mask=constant(ONLY_TWO)), spaces.Discrete(3)), "obs.mask"),
        (Fixed(box(1), spaces.Discrete(3), {"valid": ONLY_TWO}), "info.valid"),
        (Fixed(box(1), spaces.Discrete(3), {"legal_actions": [2]}), "list:info.legal_actions"),
        (WithMoves(box(1), spaces.Discrete(3)), "list:env.legal_moves"),
    ],
)
def test_a_look_alike_is_not_guessed_and_the_remedy_works(env, argument):
    with pytest.raises(maskrl.MaskError, match=f'mask="{argument}".*mask="none"'):
        trainer(env)
    assert actions_of(env, mask=argument) == {2}
    assert actions_of(env, mask="none") == {0, 1, 2}


def test_two_masks_that_differ_are_not_chosen_between():
    space = spaces.Dict(x=box(1), action_mask=constant(ONLY_TWO))
    assert actions_of(Fixed(space, spaces.Discrete(3), {"action_mask": ONLY_TWO})) == {2}
    with pytest.raises(maskrl.MaskError, match=r'"obs\.action_mask" or mask="info\.action_mask"'):
        trainer(Fixed(space, spaces.Discrete(3), {"action_mask": 1 - ONLY_TWO}))


def test_a_mask_that_only_steps_give_is_not_ignored():
    class Late(Fixed):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {}

    with pytest.raises(maskrl.MaskError, match="Return it from reset too"):
        actions_of(Late(box(1), spaces.Discrete(3), {"action_mask": ONLY_TWO}))


def test_a_mask_flattened_into_the_features_is_not_ignored():
    with pytest.raises(maskrl.MaskError, match="wrapper"):
        trainer(lambda: FlattenObservation(Pick()))


@pytest.mark.parametrize("mask", ["obs.nope", "info.nope", "env.nope", "nope", "tail", 3])
def test_a_mask_argument_that_names_nothing_is_refused(mask):
    with pytest.raises(maskrl.MaskRLError, match="mask="):
        trainer(Pick, mask=mask)


@pytest.mark.parametrize(("where", "mask"), [("obs", None), ("info", None), ("tail", "tail")])
def test_frame_stacking_leaves_the_mask_alone(where, mask, tmp_path):
    def make():
        return FrameStackObservation(Pick(where), 3)

    trainer(make, mask=mask, lr=0.01, out=tmp_path).learn(5000)
    assert maskrl.evaluate(maskrl.load(tmp_path), make, episodes=20).mean_return > 4.8


def test_a_mask_that_a_wrapper_has_normalised_is_refused():
    with pytest.raises(maskrl.MaskError, match="wrapper rescales"):
        trainer(lambda: NormalizeObservation(Pick("tail")), mask="tail").learn(1)


def test_an_observation_that_is_only_a_mask_feeds_it_to_the_networks():
    env = Fixed(spaces.Dict(action_mask=constant(ONLY_TWO)), spaces.Discrete(3))
    assert actions_of(env) == {2}
    with pytest.raises(maskrl.SpaceError, match="no features"):
        trainer(env, mask_as_input=False)


@pytest.mark.parametrize("as_input", [None, True])
def test_the_networks_see_the_mask_only_when_asked(as_input):
    policy = trainer(lambda: Pick(truncate=True), mask_as_input=as_input).learn(256).policy
    values = policy.value([{"x": np.zeros(6), "action_mask": mask} for mask in np.eye(6)[:2]])
    assert (values[0] != values[1]) == bool(as_input)


def test_the_method_wins_over_the_attribute_that_it_refreshes():
    class Cached(Pick):
        def action_masks(self):
            self.action_mask = self.mask
            return self.mask

    env = Cached("hidden")
    env.reset(seed=0)
    env.action_masks()
    assert trainer(env).learn(200).metrics["legal_share"] < 1


def test_masks_that_part_ways_after_the_reset_are_noticed():
    class Narrowing(gym.Wrapper):
        def action_masks(self):
            return ONLY_TWO if self.env.t else np.ones(3)

    env = Narrowing(Fixed(box(1), spaces.Discrete(3), {"action_mask": np.ones(3)}))
    with pytest.raises(maskrl.MaskError, match=r"step 1 .*they differ"):
        trainer(env).learn(1)


@pytest.mark.parametrize(
    ("name", "value", "is_alarming"),
    [
        ("available_actions", lambda: [2], True),
        ("get_possible_moves", lambda: [2], True),
        ("invalid_actions", [0], True),
        ("_get_action_mask", lambda: ONLY_TWO, True),
        ("mask", ONLY_TWO, True),
        ("is_valid_action", lambda action: True, False),
        ("invalid_action_penalty", -1.0, False),
        ("invalid_action_count", 0, False),
        ("possible_actions", [0, 1, 2], False),
        ("wall_mask", np.ones((9, 9)), False),
        ("mask", False, False),
    ],
)
def test_which_attributes_look_like_a_mask(name, value, is_alarming):
    setattr(env := Fixed(box(1), spaces.Discrete(3)), name, value)
    if is_alarming:
        with pytest.raises(maskrl.MaskError, match=f"env.{name}"):
            trainer(env)
    else:
        assert actions_of(env) == {0, 1, 2}


def test_a_mask_added_outside_the_frame_stack_is_not_unstacked():
    stacked = FrameStackObservation(Fixed(box(1), spaces.Discrete(3)), 3)
    space = spaces.Dict(x=stacked.observation_space, action_mask=constant(ONLY_TWO))
    env = gym.wrappers.TransformObservation(
        stacked, lambda x: {"x": x, "action_mask": ONLY_TWO}, space
    )
    assert actions_of(env) == {2}


def test_one_mask_over_the_vocabulary_serves_every_position():
    env = Fixed(box(1), spaces.MultiDiscrete([3] * 4), {"action_mask": np.array([1, 0, 1])})
    trainer(env).learn(64)
    assert [set(position) for position in np.transpose(env.actions)] == [{0, 2}] * 4
    with pytest.raises(maskrl.MaskError, match=r"shape \(3,\)"):  # It may be a flag for each part.
        trainer(Fixed(box(1), spaces.MultiDiscrete([3] * 3), env.info))
    with pytest.warns(match='mask="info.valid_tokens"'):
        trainer(Fixed(box(1), env.action_space, {"valid_tokens": np.array([1, 0, 1])}))


@pytest.mark.parametrize("mask", [None, "obs.action_mask"])
def test_a_dict_that_the_space_does_not_declare_is_shown_how_to(mask):
    class Undeclared(Fixed):
        def reset(self, *, seed=None, options=None):
            return {"board": super().reset()[0], "action_mask": ONLY_TWO}, {}

    with pytest.raises(maskrl.SpaceError, match=r'Dict\({"board": .*"action_mask": Box.*\(3,\)'):
        trainer(Undeclared(box(1), spaces.Discrete(3)), mask=mask)


def test_the_ids_of_agents_are_no_mask():
    env = Fixed(box(1), spaces.Discrete(2), {"available_players": [0, 1]})
    env.possible_agents = [0, 1]
    assert actions_of(env) == {0, 1}


def test_a_mask_function_that_raises_at_the_first_reset_gets_a_place():
    with pytest.raises(KeyError) as raised:
        trainer(Pick, mask=lambda obs, info: info["nope"])
    assert "the mask function in environment 0, step 0" in raised.value.__notes__[0]


def test_a_mask_that_a_dict_space_leaves_out_is_named(capsys):
    env = Doors("obs")
    env.observation_space = spaces.Dict(x=env.observation_space["x"])
    with pytest.warns(UserWarning, match=r'observation space lacks obs\["action_mask"\]'):
        trainer(env)
    assert 'obs["action_mask"] is not in the observation space' in capsys.readouterr().err
