"""Conditioning, entropy along an action, parameters and changing bounds."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import integrate, stats

import maskrl
from maskrl import rules
from maskrl.engine import torch_engine
from maskrl.engine.base import Minibatch
from maskrl.engine.legal_sets import LegalSets
from maskrl.policy.inputs import read_many
from tests import random_spaces as rs
from tests.toys import Fixed, box, roughened, trainer, weights

OBS = np.array([0.5], np.float32)


def drawn_with_entropies(policy, count, obs=OBS):
    """Draws, and the entropy that an update sees on each stored row."""
    model = policy._model
    obs_batch = read_many(model.spec, [obs] * count, None, None, "error")
    legal = LegalSets(obs_batch.spec.actions, count)
    drawn = model.engine.sample(obs_batch, model.noise(np.random.default_rng(0), count), legal)
    inputs = model.normalizer.apply(obs_batch.features)
    batch = Minibatch(inputs, legal, np.arange(count), drawn.discrete, drawn.continuous)
    with torch.no_grad():
        first, second = (model.engine.evaluate_actions(batch).entropies.numpy() for _ in range(2))
    np.testing.assert_array_equal(first, second)
    return drawn, first


def test_conditioning_learns_what_independent_parts_cannot():
    class Matching(Fixed):
        def step(self, action):
            return OBS, float(action[0] == action[1]), True, False, {}

    def agreement(autoregressive):
        # The first part is forced to 0 or 1 at random, which the networks cannot observe.
        def coin(obs, chosen):
            return None if chosen else np.arange(2) == np.random.randint(2)

        def make():
            return Matching(box(1), spaces.MultiDiscrete([2, 2]))

        policy = trainer(make, rule=coin, autoregressive=autoregressive, lr=2e-3).learn(2000).policy
        return maskrl.evaluate(policy, make).mean_return

    assert agreement(None) == 1 and agreement(False) < 0.7


def test_weights_do_not_grow_with_the_length():
    policies = [
        trainer(Fixed(box(1), spaces.MultiDiscrete([50] * n)), autoregressive=True).policy
        for n in (4, 80)
    ]
    assert len({sum(x.size for x in weights(policy).values()) for policy in policies}) == 1


def test_entropy_on_a_stored_row_is_that_of_the_branch_taken():
    def rule(obs, chosen):
        return [1, 0, 0, 0] if chosen == (0,) else None

    drawn, entropies = drawn_with_entropies(
        trainer(Fixed(box(1), spaces.MultiDiscrete([2, 4])), rule=rule).policy, 50
    )
    np.testing.assert_allclose(
        entropies, math.log(2) + drawn.discrete[:, 0] * math.log(4), atol=1e-3
    )


def test_the_mean_entropy_along_actions_is_the_joint_entropy():
    space = spaces.MultiDiscrete([3] * 3)
    policy = roughened(trainer(Fixed(box(1), space), rule=rules.EndToken(0)).policy)
    drawn, entropies = drawn_with_entropies(policy, 5000)
    along = {tuple(choices): x for choices, x in zip(drawn.discrete, entropies, strict=True)}
    probs = {tuple(x): math.exp(policy.log_prob(OBS, x)) for x in rs.every_action(space)}
    expected = stats.entropy(list(probs.values()))
    assert sum(probs[x] * along[x] for x in along) == pytest.approx(expected, abs=2e-3)


def test_unused_parameters_add_nothing():
    space = spaces.Dict(
        kind=spaces.Discrete(3), door=spaces.Discrete(4), force=box(1, low=2, high=6)
    )
    rule = [rules.OnlyIf("door", when="kind", equals=0), rules.OnlyIf("force", "kind", [1])]
    policy = trainer(Fixed(box(1), space), rule=rule, log_std=0).policy
    drawn, entropies = drawn_with_entropies(policy, 60)
    kinds = [x["kind"] for x in policy._model.spec.actions.decode(drawn.discrete, drawn.continuous)]
    own = np.array([math.log(4), stats.norm.entropy(), 0])[kinds]
    np.testing.assert_allclose(entropies, math.log(3) + own, atol=1e-3)

    policy = roughened(policy)

    def p(kind, door=0, force=2.0):
        return math.exp(policy.log_prob(OBS, {"kind": kind, "door": door, "force": [force]}))

    assert p(2) == p(2, door=3, force=5) and p(0, 1) == p(0, 1, force=5)
    pushing, _ = integrate.quad(lambda force: p(1, force=force), -30, 40, epsabs=1e-5)
    assert sum(p(0, door) for door in range(4)) + pushing + p(2) == pytest.approx(1, abs=1e-3)
    for action in policy.act_batch(
        [OBS] * 100, mask=[{"door": [0] * 4}] * 100, deterministic=False
    ):
        assert space.contains(action) and action["kind"] != 0


class Budget(Fixed):
    """Spending 70% of the budget is best. A third of the budgets are 0."""

    def __init__(self, size=1):
        super().__init__(spaces.Dict(budget=box(1, low=0, high=9)), box(size, low=0, high=np.inf))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.budget = np.float32(max(self.np_random.uniform(-4, 8), 0))
        return {"budget": [self.budget]}, {}

    def step(self, action):
        assert (action >= 0).all() and action.sum() <= self.budget
        assert action.sum(dtype=float) <= self.budget
        return {"budget": [0]}, -abs(action.sum() - 0.7 * self.budget), True, False, {}


@pytest.mark.parametrize(
    ("size", "rule"),
    [
        (1, rules.Bounds(high="obs.budget")),
        (3, rules.Bounds(high="obs.budget", total=True)),
        (1, [rules.Bounds(), lambda obs, chosen: (0, obs["budget"][0])]),
    ],
)
def test_spending_within_a_changing_budget_is_learnt(size, rule, tmp_path):
    def make():
        return Budget(size)

    ppo = trainer(make, rule=rule, lr=2e-3, out=tmp_path).learn(4000)
    assert maskrl.evaluate(maskrl.load(tmp_path, rule=rule), make).mean_return > -0.15
    assert maskrl.evaluate("random", make, rule=rule).mean_return < -0.4
    assert ppo.policy.log_prob({"budget": [0]}, np.zeros(size)) == 0
    assert maskrl.PPO.resume(tmp_path, make, rule=rule, lr=0).learn(1).metrics["kl"] < 1e-6


@pytest.mark.parametrize("spread", [-0.5, 3])
def test_a_total_holds_also_when_draws_hit_the_bounds(spread):
    ppo = trainer(
        lambda: Budget(5), rule=rules.Bounds(high="obs.budget", total=True), log_std=spread
    )
    assert math.isfinite(ppo.learn(1000).metrics["policy_loss"])


def test_draws_stay_inside_float64_bounds():
    env = Fixed(spaces.Box(0.1, 0.1, (1,), np.float64), spaces.Box(-1, 1, (1,), np.float64))
    policy = trainer(env, rule=rules.Bounds(low=-0.1, high="obs"), log_std=3).policy
    assert 0.0999 < np.abs(policy.act_batch([[0.1]] * 500, deterministic=False)).max() <= 0.1


def test_a_squashed_number_has_its_interval_as_support():
    policy = roughened(trainer(Budget, rule=rules.Bounds(low=1, high="obs.budget")).policy)
    obs = {"budget": [4.0]}

    def density(x):
        return math.exp(policy.log_prob(obs, [x]))

    assert density(0.999) == density(4.001) == 0 and math.isfinite(policy.log_prob(obs, [4.0]))
    grid = np.linspace(1, 4, 601)
    values = np.array([density(x) for x in grid])
    cdf = integrate.cumulative_trapezoid(values, grid, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=2e-3)
    drawn, entropies = drawn_with_entropies(policy, 2000, obs)
    assert stats.kstest(drawn.continuous[:, 0], lambda x: np.interp(x, grid, cdf)).pvalue > 1e-3
    entropy = integrate.trapezoid(-values * np.log(values + 1e-300), grid)
    assert entropies[0] == pytest.approx(entropy, abs=5e-3)


def test_bounds_cannot_be_added_to_a_gaussian_policy(tmp_path):
    trainer(Budget).policy.save(tmp_path)
    with pytest.raises(maskrl.CheckpointError, match="gaussian"):
        maskrl.load(tmp_path, rule=rules.Bounds(high="obs.budget"))


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_a_minibatch_in_pieces_gives_the_same_update(memory, monkeypatch):
    def trained():
        env = Fixed(box(1), spaces.MultiDiscrete([4] * 3))
        return weights(trainer(env, rule=rules.NoRepeat(), memory=memory).learn(32).policy)

    whole = trained()
    monkeypatch.setattr(torch_engine, "_MAX_LOGITS", 70)
    for name, array in trained().items():
        np.testing.assert_allclose(array, whole[name], atol=2e-5)
