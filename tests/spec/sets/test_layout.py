"""What is declared about sets, and what is refused in their values."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from examples import fleet
from tests.set_toys import Follow, Nearest, Queue
from tests.toys import Fixed, box, trainer


def at_step_2(change):
    return lambda env, obs: change(obs) if env.t == 2 else obs


def all_legal(obs):
    no_rows = {"present": np.zeros(6)} if "present" in obs else {"rows": ()}
    return obs | no_rows | {"action_mask": np.ones(7)}


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("padded", lambda x: x | {"rows": np.zeros((6, 2))}, r'\["rows"\]\[0\] has shape \(2,\)'),
        ("padded", lambda x: x | {"present": np.ones(5)}, r'"present"\] is .* has 6 rows'),
        ("padded", lambda x: x | {"present": x["present"] + 2}, r'"present"\]\[0\] is [23]'),
        (
            "padded",
            lambda x: x | {"present": np.ones(6), "rows": x["rows"] * np.nan},
            r'"rows"\]\[0\]\[0\] is NaN',
        ),
        ("padded", all_legal, r'pick row 0 of obs\["rows"\], which does not exist'),
        ("sequence", all_legal, r'row 0 of obs\["rows"\], which does not exist.*extra_actions'),
        (
            "sequence",
            lambda x: x | {"rows": [[0] * 3, [0] * 4] * 3},
            r'"rows"\]\[1\] has shape \(4,\)',
        ),
        ("sequence", lambda x: x | {"rows": None}, r'"rows"\] is None'),
        ("sequence", lambda x: x | {"rows": np.zeros((5000, 3))}, "5,000 rows, and the limit"),
        (
            "dicts",
            lambda x: x | {"rows": [{"at": [0, 0]}] * 6},
            r'"rows"\]\[0\]\["busy"\] is missing',
        ),
        ("dicts", lambda x: x | {"rows": [{"at": [0, 0], "busy": 2}] * 6}, r'\[0\]\["busy"\] is 2'),
    ],
)
def test_a_fault_in_a_set_names_its_key_and_step(form, change, message):
    env = partial(Nearest, form, spoil=at_step_2(change))
    with pytest.raises(maskrl.MaskRLError, match=f"(?s)step 2.*{message}"):
        trainer(env, **Nearest.settings(form)).learn(1)
    problems = maskrl.check_env(env, seconds=0.2, **Nearest.settings(form)).problems
    assert any(x.step == 2 and "obs[" in x.cause for x in problems)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x._replace(edge_links=x.edge_links + 6), r"edge_links\[0\] is .* has \d nodes"),
        (lambda x: x._replace(edge_links=x.edge_links * 0 - 1), r"edge_links\[0\] is \[-1, -1\]"),
        (lambda x: x._replace(edge_links=x.edge_links.T), r"in the shape \(edges, 2\)"),
        (lambda x: x._replace(edges=x.edges[:2]), "2 edges and 3 edge_links"),
        (lambda x: x._replace(edges=x.edges + 1), r"edges\[0\] is 2"),
        (lambda x: x.nodes, "Give a gymnasium.spaces.GraphInstance"),
    ],
)
def test_a_fault_in_a_graph(change, message):
    with pytest.raises(maskrl.SpaceError, match=f"step 0.*{message}"):
        trainer(partial(Follow, spoil=change), candidates="obs").learn(1)


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ("padded", {"entities": ["obs.rows"]}, "Give each set with the flags"),
        ("padded", {"entities": {"obs.row": "all"}}, "not in the observation space"),
        ("padded", {"entities": {"obs.present": "all"}}, "A set is a Box"),
        ("padded", {"entities": {"obs.rows": "obs.rows"}}, "a flag for each slot"),
        ("padded", {"coordinates": {"obs.rows": [0, 3]}}, "positions in a row"),
        ("padded", {"entities": None, "candidates": None}, "no set yet"),
        ("padded", {"extra_actions": 2}, "has 1 values after the 6 slots"),
        ("padded", {"ignore": ["obs.rows"]}, "is ignored"),
        ("padded", {"attention_size": 48}, "multiple of 32"),
        ("sequence", {"candidates": None}, "Name both with candidates"),
        ("sequence", {"extra_actions": 7}, "no value for a row"),
        ("sequence", {"candidates": None, "extra_actions": None, "network": object}, "as encoder="),
        ("dicts", {"coordinates": {"obs.rows": "busy"}}, "the key of a Box"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(form, settings, message):
    with pytest.raises(maskrl.SettingsError, match=message):
        trainer(partial(Nearest, form), **Nearest.settings(form) | settings)


def test_without_a_mask_the_rows_that_exist_are_the_legal_ones():
    policy = trainer(Follow, candidates="obs").learn(1).policy
    graph = Follow().reset(seed=1)[0]
    assert (policy.probs([graph])[0] > 0).tolist() == [x < len(graph.nodes) for x in range(6)]


def test_allow_all_allows_only_rows_that_exist():
    policy = trainer(partial(Nearest, "sequence"), **Nearest.settings("sequence")).policy
    obs = {"rows": np.zeros((2, 3)), "action_mask": np.zeros(7)}
    draws = policy.act_batch([obs] * 100, deterministic=False, on_empty_mask="allow_all")
    assert set(draws) == {0, 1, 6}


def test_an_ignored_key_may_be_of_any_kind_and_absent(tmp_path):
    with pytest.raises(maskrl.SpaceError, match="ignore= drops"):
        trainer(Queue)
    trainer(Queue, ignore=["obs.note"], out=tmp_path).learn(1)
    policy = maskrl.load(tmp_path)
    assert policy.act({"queue": ()}) in (0, 1)
    assert len(maskrl.evaluate(policy, Queue, episodes=2).returns) == 2
    maskrl.PPO.resume(tmp_path, Queue, progress=False).learn(1)
    trainer(Queue, init=policy).learn(1)


def test_a_table_of_indices_gets_a_warning_and_a_board_does_not(recwarn):
    def env(**keys):
        return lambda: Fixed(spaces.Dict(x=box(2), **keys), spaces.Discrete(2))

    edges = spaces.MultiDiscrete(np.full((2, 40), 37), start=np.full((2, 40), -1))
    with pytest.warns(UserWarning, match=r'ignore=\["obs.pairs"\]'):
        trainer(env(pairs=edges))
    policy = trainer(env(pairs=edges), ignore="obs.pairs").policy
    assert policy._model.spec.width == 2
    trainer(env(board=spaces.MultiDiscrete(np.full((8, 8), 13))))
    assert not recwarn.list


@pytest.mark.parametrize(
    ("env", "settings", "remedy"),
    [
        (Nearest, {"entities": {"obs.rows": "obs.present"}}, '"obs.rows"'),
        (partial(Nearest, "sequence", slots=200), {}, '"obs.rows"'),
        (
            fleet.Fleet,
            {"candidates": {"vehicle": "obs.vehicles"}, "gamma": 1},
            '{"job": "obs.jobs"}',
        ),
    ],
)
def test_a_set_that_the_action_seems_to_pick_from_needs_candidates(env, settings, remedy):
    with pytest.warns(UserWarning, match=f"candidates={remedy}"):
        trainer(env, **settings).learn(1)


@pytest.mark.filterwarnings("error")
def test_the_size_of_a_mask_says_which_rows_can_be_picked():
    policy = trainer(partial(Nearest, "sequence"), **Nearest.settings("sequence")).policy
    assert policy.act({"rows": ()}, mask=[True]) == 0
    rows = {"rows": np.zeros((9, 3))}
    assert policy.act(rows, mask=np.eye(10)[8]) == 8
    assert policy.act(rows, mask=np.eye(7)[6]) == 6  # As in training, where 6 is "wait".
    for mask in (np.ones(9), {6}):
        with pytest.warns(UserWarning, match="more rows than the action can pick"):
            policy.act(rows, mask=mask)


def test_a_cut_episode_needs_no_last_mask():
    def without_last_mask(env, obs):
        return {"rows": obs["rows"]} if env.t == env.length else obs

    env = partial(Nearest, "sequence", spoil=without_last_mask)
    assert trainer(env, **Nearest.settings("sequence")).learn(1).metrics["length"] == 4


def test_a_check_counts_what_a_joint_mask_leaves():
    found = maskrl.check_env(fleet.Fleet, steps=200, **fleet.DECLARATIONS).found
    assert 0.05 < found["legal_share"] < 0.5
