import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.toys import Fixed, Pick, box, observations, roughened, same_weights, trainer, weights


@pytest.fixture(scope="module")
def policy():
    return trainer(Pick).learn(256).policy


@pytest.mark.parametrize("where", ["info", "method"])
def test_a_policy_trained_with_masks_refuses_to_act_without_one(where):
    policy = trainer(lambda: Pick(where)).policy
    obs, _ = Pick(where).reset(seed=0)
    for call in (policy.act, lambda x: policy.log_prob(x, 0), lambda x: policy.probs([x])):
        with pytest.raises(maskrl.MaskError, match="mask="):
            call(obs)
    assert policy.act(obs, mask=[0, 0, 0, 1, 0, 0]) == 3
    assert policy.value([obs]).shape == (1,)


def test_an_empty_mask_is_refused_unless_the_call_says_otherwise():
    policy = trainer(Pick, on_empty_mask="allow_all").policy
    obs = {"x": np.zeros(6), "action_mask": np.zeros(6)}
    with pytest.raises(maskrl.EmptyMaskError, match=r'obs\["action_mask"\] allows no action'):
        policy.act(obs)
    assert policy.act(obs, on_empty_mask=4) == 4
    with pytest.raises(maskrl.EmptyMaskError, match="row 1 of the batch"):
        policy.act_batch([obs, obs], mask=[[1] * 6, [0] * 6])


def test_an_explicit_mask_wins_also_for_a_policy_trained_without(policy):
    only_two = [0, 0, 1, 0, 0, 0]
    assert policy.act({"x": np.zeros(6), "action_mask": np.eye(6)[5]}, mask=only_two) == 2
    assert policy.act({"x": np.zeros(6)}, mask=only_two) == 2
    plain = trainer(Fixed(box(2), spaces.Discrete(6))).policy
    assert plain.act(np.zeros(2), mask=only_two) == 2
    assert plain.act(np.zeros(2), {"action_mask": only_two}) == 2


def test_a_policy_trained_on_lists_takes_lists_or_flags():
    policy = trainer(lambda: Pick("list"), mask="list:info.moves").policy
    obs = np.zeros(6)
    assert policy.act(obs, {"moves": [4]}) == 4
    for mask in ([4], {4}, [0, 0, 0, 0, 1, 0], np.arange(6) == 4):
        assert policy.act(obs, mask=mask) == 4


def test_log_prob_is_minus_infinity_for_anything_illegal(policy):
    obs = {"x": np.zeros(6), "action_mask": np.array([1, 0, 1, 0, 0, 0])}
    scores = [policy.log_prob(obs, action) for action in (0, 2, 1, 6, -1, 0.5)]
    assert type(scores[0]) is float
    assert math.exp(scores[0]) + math.exp(scores[1]) == pytest.approx(1)
    assert scores[2:] == [-math.inf] * 4


def test_batches_may_be_lists_or_stacked_and_agree_with_act(policy):
    listed, _ = observations(Pick(), 7)
    stacked = {key: np.stack([obs[key] for obs in listed]) for key in listed[0]}
    for batch in (listed, tuple(listed), stacked):
        assert policy.act_batch(batch).tolist() == [policy.act(obs) for obs in listed]
        assert policy.probs(batch).argmax(1).tolist() == [policy.act(obs) for obs in listed]
        assert np.array_equal(policy.probs(batch) > 0, stacked["action_mask"] == 1)
        assert policy.value(batch).shape == (7,)
    assert policy.act_batch([]).shape == (0,)


def test_a_tuple_of_masks_is_never_transposed():
    masks = tuple(np.eye(4)[[1, 2, 3, 0]])
    policy = trainer(Fixed(box(1), spaces.Discrete(4))).policy
    assert policy.act_batch(np.zeros((4, 1)), mask=masks).tolist() == [1, 2, 3, 0]
    pairs = trainer(Fixed(box(1), spaces.MultiDiscrete([4, 4]))).policy
    columns = np.eye(4)[[1, 2, 3]], np.eye(4)[[0, 0, 2]]
    assert pairs.act_batch(np.zeros((3, 1)), mask=columns).tolist() == [[1, 0], [2, 0], [3, 2]]
    with pytest.raises(maskrl.MaskError, match="Give a list"):
        pairs.act_batch(np.zeros((2, 1)), mask=(columns[0][:2], columns[1][:2]))


def test_infos_may_be_those_of_a_vector_environment():
    policy = trainer(lambda: Pick("info")).policy
    infos = {"action_mask": np.eye(6)[[4, 1]], "_action_mask": np.array([True, True])}
    assert policy.act_batch(np.zeros((2, 6)), infos).tolist() == [4, 1]
    with pytest.raises(maskrl.MaskError, match="1 rows for 2 observations"):
        policy.act_batch(np.zeros((2, 6)), mask=np.ones((1, 6)))


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.zeros(5), maskrl.SpaceError, r'obs\["x"\] has shape \(5,\).*\(6,\)'),
        (np.zeros((1, 6)), maskrl.SpaceError, "has shape"),
        (0.0, maskrl.SpaceError, "has shape"),
        ("abc", maskrl.SpaceError, "'abc'"),
        ([0, 0, np.nan, 0, 0, 0], maskrl.NonFiniteError, r'obs\["x"\]\[2\] is NaN'),
    ],
)
def test_a_bad_observation_is_named(policy, x, error, words):
    with pytest.raises(error, match=words):
        policy.act({"x": x, "action_mask": np.ones(6)})


@pytest.mark.parametrize("obs", [7, 1, 2.5])
def test_a_category_outside_its_space_is_refused(obs):
    policy = trainer(Fixed(spaces.Discrete(5, start=2), spaces.Discrete(2))).policy
    with pytest.raises(maskrl.SpaceError, match="not in Discrete"):
        policy.act(obs)


def test_one_observation_in_place_of_a_batch_gets_a_hint(policy):
    with pytest.raises(maskrl.MaskRLError, match="put a single one in a list"):
        policy.probs(Pick().reset(seed=0)[0])


def test_acting_changes_neither_the_policy_nor_its_arguments(policy):
    before, (obs, _) = weights(policy), Pick().reset(seed=0)
    original = copy.deepcopy(obs)
    assert policy.episode().act(obs) == policy.act(obs)
    assert same_weights(policy, before)
    np.testing.assert_equal(obs, original)


def test_draws_repeat_after_seeding(policy):
    batch, _ = observations(Pick(), 40)
    draws = []
    for seed in (1, 1, 2):
        policy.set_seed(seed)
        draws.append(policy.act_batch(batch, deterministic=False).tolist())
    assert draws[0] == draws[1] != draws[2]


def test_threads_can_share_a_policy(policy):
    batch, _ = observations(Pick(), 2000)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(policy.act, batch)) == policy.act_batch(batch).tolist()


def test_explain_shows_what_was_allowed_and_how_likely():
    policy, (obs, _) = roughened(trainer(Pick).policy), Pick().reset(seed=3)
    lines, probs = policy.explain(obs).splitlines(), policy.probs([obs])[0]
    assert lines[2] == f"action: {obs['action_mask'].sum()} of 6 allowed"
    assert lines[3].split()[:3] == ["*", str(probs.argmax()), f"{probs.max():.1%}"]
    assert lines[-1].endswith(", ".join(map(str, np.flatnonzero(probs == 0))))
    action = spaces.Dict(order=spaces.MultiDiscrete([3, 3]), spend=box(1, low=0, high=9))
    rule = [maskrl.rules.NoRepeat("order"), maskrl.rules.Bounds("spend", high="obs.0")]
    text = trainer(Fixed(box(1, low=0), action), rule=rule).policy.explain([0.5])
    assert 'action["order"][1]: 2 of 3 allowed' in text and "allowed from 0 to 0.5" in text
