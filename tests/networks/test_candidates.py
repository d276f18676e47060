import math
from itertools import permutations

import numpy as np
import pytest
import torch
from gymnasium import spaces

import maskrl
from maskrl import rules
from maskrl.networks.distributions import MaskedCategorical
from tests.toys import Fixed, box, roughened, trainer


class Best(Fixed):
    """Pays for the candidate with the highest first feature, or for waiting if told to."""

    def __init__(self, slots=10):
        observation = spaces.Dict(
            jobs=box(slots, 2), wait=spaces.Discrete(2), action_mask=spaces.MultiBinary(slots + 1)
        )
        super().__init__(observation, spaces.Discrete(slots + 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        slots = self.action_space.n - 1
        self.obs = {
            "jobs": self.np_random.uniform(-1, 1, (slots, 2)),
            "wait": int(self.np_random.random() < 0.3),
            "action_mask": np.append(np.arange(slots) <= self.np_random.integers(slots), 1),
        }
        return self.obs, {}

    def step(self, action):
        assert self.obs["action_mask"][action]
        scores = np.append(self.obs["jobs"][:, 0], 2 if self.obs["wait"] else -2)
        return (
            self.obs,
            scores[action] - scores[self.obs["action_mask"] == 1].max(),
            True,
            False,
            {},
        )


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("candidates")
    trainer(Best, candidates="obs.jobs", out=folder, minibatch_size=64).learn(5000)
    return maskrl.load(folder)


@pytest.mark.parametrize("slots", [10, 50])
def test_a_policy_trained_on_ten_works_with_fifty(policy, slots):
    assert maskrl.evaluate(policy, Best(slots)).mean_return > -0.1
    assert maskrl.evaluate("random", Best(slots)).mean_return < -0.7


@pytest.mark.parametrize("count", [1, 2, 7, 20])
def test_shuffling_shuffles_the_probabilities_and_padding_changes_nothing(policy, count):
    rng = np.random.default_rng(count)
    jobs, order = rng.uniform(-1, 1, (count, 2)), rng.permutation(count)

    def answers(rows, used):
        batch = [{"jobs": rows, "wait": 0, "action_mask": np.append(used, 1)}]
        return policy.probs(batch)[0], policy.value(batch)[0]

    probs, value = answers(jobs, np.ones(count))
    shuffled, shuffled_value = answers(jobs[order], np.ones(count))
    np.testing.assert_allclose(shuffled, probs[[*order, -1]], atol=1e-5)
    padded, padded_value = answers(np.vstack([[[np.nan, 9]] * 3, jobs]), np.arange(count + 3) >= 3)
    np.testing.assert_allclose(padded, [0, 0, 0, *probs], atol=1e-5)
    assert [shuffled_value, padded_value] == pytest.approx([value] * 2, abs=1e-5)


def test_a_nan_in_a_candidate_is_named(policy):
    with pytest.raises(maskrl.NonFiniteError, match=r'obs\["jobs"\]\[1, 0\]'):
        policy.act({"jobs": [[0, 0], [np.nan, 0]], "wait": 0, "action_mask": [1, 1, 1]})


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_a_sequence_of_distinct_candidates(memory):
    env = Fixed(box(3, 2), spaces.MultiDiscrete([3, 3]))
    ppo = trainer(env, candidates="obs", rule=rules.NoRepeat(), memory=memory, epochs=1)
    assert max(ppo.learn(1).metrics["kl"] for _ in range(3)) < 1e-6
    policy, cities = roughened(ppo.policy), np.random.default_rng(0).uniform(-1, 1, (5, 2))
    total = sum(math.exp(policy.log_prob(cities, pair)) for pair in permutations(range(5), 2))
    assert total == pytest.approx(1, abs=1e-5)
    assert policy.log_prob(cities, [0, 1]) == pytest.approx(
        policy.log_prob(cities[::-1], [4, 3]), abs=1e-5
    )


def test_what_does_not_fit_is_refused():
    two_parts = spaces.Dict(job=spaces.Discrete(3), machine=spaces.Discrete(5))
    with pytest.raises(maskrl.SettingsError, match=r"Those are: \['obs.jobs'\]"):
        trainer(Best, candidates="obs.wait")
    with pytest.raises(maskrl.SettingsError, match="candidates_part"):
        trainer(Fixed(box(3, 2), two_parts), candidates="obs")
    policy = (
        trainer(Fixed(box(3, 2), two_parts), candidates="obs", candidates_part="job")
        .learn(1)
        .policy
    )
    assert policy.act(np.zeros((8, 2)), mask={"job": np.arange(8) == 7})["job"] == 7


@pytest.mark.parametrize("slots", [2, 6])
def test_values_after_the_slots_keep_their_meaning(slots):
    def make(slots, mask):
        return Fixed(box(slots, 2), spaces.MultiDiscrete([slots + 1] * 3), {"action_mask": mask})

    rule = [rules.NoRepeat(), rules.EndToken(3)]
    policy = trainer(
        make(3, np.ones(12)), candidates="obs", rule=rule, on_empty_mask=[3] * 3
    ).policy
    maskrl.evaluate(
        policy, env := make(slots, np.ones(3 * slots + 3)), episodes=20, deterministic=False
    )
    for action in env.actions:
        picked = [x for x in action.tolist() if x != slots]
        assert len(set(picked)) == len(picked) and action.tolist()[: len(picked)] == picked
    maskrl.evaluate(policy, env := make(slots, np.zeros(3 * slots + 3)), episodes=1)
    assert {tuple(action) for action in env.actions} == {(slots,) * 3}


@pytest.mark.parametrize(
    ("weights", "greedy"),
    [
        ([2, 3, 2, 4, 1], 1),  # The three candidates have 7 together.
        ([1, 2, 1, 5, 1], 3),
        ([2, 3, 0, 4, 4], 1),  # The two extra options do not count together.
        ([0, 3, 0, 1, 4], 4),
        ([0, 0, 0, 1, 2], 4),
        ([0, 0, 1, 0, 0], 2),
    ],
)
def test_greedy_weighs_all_candidates_against_each_other_option(weights, greedy):
    weights = torch.tensor([[weights]], dtype=torch.float32)
    logits = torch.where(weights > 0, weights.log(), 9)
    assert MaskedCategorical(logits, weights > 0, extras=2).sample(None).item() == greedy


@pytest.mark.parametrize("slots", [3, 8])
def test_each_pick_pools_its_candidates_whatever_their_number(slots):
    def make(slots):
        action = spaces.Dict(job=spaces.MultiDiscrete([slots + 1] * 2), speed=spaces.Discrete(2))
        return Fixed(box(slots, 2), action)

    policy = trainer(make(3), candidates="obs", candidates_part="job").policy
    head = policy.module().network.head.groups[0]
    with torch.no_grad():  # Waiting gets a logit of 0.5, and each candidate one of 0.
        for parameter in head.parameters():
            parameter.zero_()
        head.key.weight[0, 0], head.score.weight[0, 0], head.extras[0, 0] = 1, 0.5, 1
        for parameter in policy.module().network.actor.items.parameters():
            parameter.zero_()
    maskrl.evaluate(policy, env := make(slots), episodes=1)
    assert all(action["job"].tolist() == [0, 0] for action in env.actions)
    jobs = np.zeros((slots, 2))
    assert f"together, with {slots / (slots + math.exp(0.5)):.1%}" in policy.explain(jobs)
    one_job = np.isin(np.arange(slots + 1), [1, slots])
    assert policy.act(jobs, mask={"job": one_job})["job"].tolist() == [slots] * 2
