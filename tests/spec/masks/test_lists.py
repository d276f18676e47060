"""Masks that come as a list of legal values for each part, whether or not they stay lists."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv

import maskrl
from maskrl.spec.masks import lists
from tests.toys import trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LISTED = "list:info.legal"
FORMS = {
    "lists": lambda rows: [x.tolist() for x in rows],
    "sets": lambda rows: [set(x.tolist()) for x in rows],
    "arrays": lambda rows: tuple(np.int16(np.append(x, x[0])) for x in rows),
    "padded": lambda rows: np.stack([np.pad(x, (0, 7 - len(x)), constant_values=-1) for x in rows]),
}


@pytest.fixture(params=[1, 2**30], ids=["as lists", "flat"], autouse=True)
def least_options(request, monkeypatch):
    monkeypatch.setattr(lists, "LEAST_OPTIONS", request.param)


class Words(gym.Env):
    """Three words of twenty, from 5 on. The lists of the first step differ in length."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.MultiDiscrete([20] * 3, start=[5] * 3)

    def __init__(self, form="lists"):
        self.form = FORMS[form]

    def _observe(self):
        lengths = [3, 3, 3] if self.t == 1 else [2, 6, 1]
        self.legal = [5 + self.np_random.permutation(20)[:n] for n in lengths]
        flags = np.stack([np.isin(np.arange(5, 25), x) for x in self.legal])
        return self.t, {"legal": self.form(self.legal), "flags": flags}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe()

    def step(self, action):
        assert all(word in legal for word, legal in zip(action, self.legal, strict=True))
        self.t += 1
        obs, info = self._observe()
        return obs, float(action[0]), False, self.t == 2, info


@pytest.mark.parametrize("form", FORMS)
def test_lists_train_exactly_as_flags_do(form):
    settings = {"env_config": {"form": form}, "autoregressive": True, "decoder_size": 8, "seed": 0}
    listed, flagged = (trainer(Words, mask=x, **settings).learn(1) for x in (LISTED, "info.flags"))
    np.testing.assert_equal(listed.policy._model.state_dict(), flagged.policy._model.state_dict())


def test_a_stored_policy_takes_square_lists_for_one_each_too(tmp_path):
    trainer(Words, mask=LISTED).policy.save(tmp_path)
    policy = maskrl.load(tmp_path)
    square = [[5, 5, 5], [6, 6, 6], [7, 7, 7]]
    assert policy.act(0, {"legal": square}).tolist() == [5, 6, 7]
    assert policy.act_batch([0, 1], mask=[square, [[9], [8], [7]]])[1].tolist() == [9, 8, 7]
    assert policy.log_prob(0, [5, 6, 7], mask=square) == pytest.approx(0, abs=1e-6)
    assert (policy.probs([0], mask=[[[5], None, [6, 7]]])[0] > 0).sum() == 1 + 20 + 2


def test_sets_need_no_list_source():
    policy = trainer(Words, mask="info.flags").policy
    assert policy.act(0, mask=[{9}, {8}, {7}]).tolist() == [9, 8, 7]


class OneMask(gym.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, legal):
        self.action_space = action_space
        self.legal = legal

    def reset(self, *, seed=None, options=None):
        return 0, {"legal": self.legal}


def policy_for(action_space, legal, mask="info.legal"):
    return trainer(lambda: OneMask(action_space, legal), mask=mask, fast=False).policy


@pytest.mark.parametrize(("legal", "mask"), [(np.ones((3, 4)), "info.legal"), ([(0, 0)], LISTED)])
def test_sets_serve_a_policy_with_a_joint_mask(legal, mask):
    policy = policy_for(spaces.MultiDiscrete([3, 4]), legal, mask)
    assert policy.act(0, mask=[{1}, {2}]).tolist() == [1, 2]


def test_flags_beside_a_set_are_not_taken_for_values():
    policy = policy_for(spaces.MultiDiscrete([3, 2]), np.ones(5))
    with pytest.raises(maskrl.MaskError, match="Give one flag for each"):
        policy.act(0, mask=({2}, np.array([1, 0])))


def test_a_tuples_entries_go_to_its_members_where_those_are_not_its_parts():
    space = spaces.Tuple([spaces.MultiDiscrete([2, 2]), spaces.Discrete(3), spaces.Box(0, 1)])
    policy = policy_for(space, np.ones(7))
    is_legal = policy.probs([0], mask=[(None, {1}, None)])[0] > 0
    assert is_legal.tolist() == [1, 1, 1, 1, 0, 1, 0]
    with pytest.raises(maskrl.MaskError, match="Give a list of legal actions"):
        policy_for(space, (None, [1], None), LISTED)


def test_a_dict_takes_sets_by_key():
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(4))
    assert policy_for(space, np.ones(7)).act(0, mask={"a": {2}, "b": {3}}) == {"a": 2, "b": 3}


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_a_policy_trained_on_lists_takes_rows_of_flags(dtype):
    policy = policy_for(spaces.MultiDiscrete([4] * 3), [[0], [1, 2], [3]], LISTED)
    assert policy.act(0, mask=np.eye(4, dtype=dtype)[[3, 2, 2]]).tolist() == [3, 2, 2]


def test_square_lists_after_others_are_not_taken_for_whole_actions(tmp_path):
    policy_for(spaces.MultiDiscrete([4, 5]), np.ones(9)).save(tmp_path)
    policy = maskrl.load(tmp_path, mask=LISTED)
    assert policy.act(0, {"legal": [[0], [2, 2]]}).tolist() == [0, 2]
    with pytest.raises(maskrl.MaskError, match="Give a set for each part"):
        policy.act(0, {"legal": [[0, 1], [2, 3]]})


@pytest.mark.parametrize(
    ("legal", "words"),
    [
        ([[5], [25], [5, 6]], r"\[1\] lists 25, but action\[1\] runs from 5 to 24"),
        ([[5], [], [5, 6]], r"allows no value of action\[1\]"),
        ([[5], [-1], [5, 6]], r"allows no value of action\[1\]"),
        ([[5], [6.5], [5, 6]], r"lists 6\.5"),
        ([[5], [6]], "a list of legal values for each part"),
    ],
)
def test_a_faulty_list_is_named(legal, words):
    with pytest.raises(maskrl.MaskError, match=words):
        trainer(Words, mask=LISTED).policy.act(0, {"legal": legal})


def test_an_empty_list_is_filled_as_asked():
    policy = trainer(Words, mask=LISTED).policy
    assert policy.act(0, mask=[[5], [], [6]], on_empty_mask=[9, 9, 9]).tolist() == [5, 9, 6]


class Square(Words):
    def _observe(self):
        self.legal = [range(5, 25)] * 3
        return self.t, {"legal": [[5, 6, 7], [8, 9, 10], [11, 12, 13]]}


def test_lists_that_are_always_square_get_a_warning_or_a_setting():
    with pytest.warns(UserWarning, match="joint_mask=False if it is that"):
        trainer(Square, mask=LISTED, rollout_steps=64).learn(1)
    policy = trainer(Square, mask=LISTED, joint_mask=False).learn(1).policy
    assert policy.act(0, Square().reset()[1])[1] in (8, 9, 10)


def test_lists_serve_evaluating_recording_checking_and_vectors(tmp_path):
    vector = SyncVectorEnv([lambda: Words("padded")] * 2)
    policy = trainer(vector, mask=LISTED, rule=maskrl.rules.EndToken(24, pad=24)).policy
    assert policy.act(0, mask=[[24], [5], [5]]).tolist() == [24, 24, 24]
    policy = trainer(vector, mask=LISTED).learn(1).policy
    result = maskrl.record(policy, Words, tmp_path, episodes=4)
    assert result == maskrl.evaluate(policy, Words, episodes=4, mask="info.flags")
    assert [x.sum() for x in maskrl.read_dataset(tmp_path)[0].masks] == [9, 9]
    assert not maskrl.check_env(Words, mask=LISTED).problems


class Pair(ParallelEnv):
    """Two agents with a Dict action. The second has to wait, by an empty list."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Dict(verb=spaces.Discrete(4), nouns=spaces.MultiDiscrete([30, 30]))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        legal = {"a": {"verb": [1, 3], "nouns": [[7], [8, 9, 10]]}, "b": {"verb": []}}
        return dict.fromkeys(self.agents, 0), {x: {"legal": legal[x]} for x in self.agents}

    def step(self, actions):
        assert actions["a"]["verb"] in (1, 3) and actions["a"]["nouns"][0] == 7
        assert "b" not in actions
        agents, self.agents = self.agents, []
        return tuple(dict.fromkeys(agents, x) for x in (0, 1.0, True, False, {}))


def test_agents_take_lists_by_key_and_wait_on_an_empty_one():
    assert trainer(Pair, mask=LISTED).learn(1).metrics["episodes"] > 0
