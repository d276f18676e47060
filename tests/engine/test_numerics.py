"""Numerical faults that other libraries have shipped, with values worked out apart."""

import math
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from scipy import integrate, special

import maskrl
from maskrl.algorithms.ppo.ppo import PPOCoefficients, ppo_loss, ppo_loss_derivative
from maskrl.engine.base import Minibatch
from maskrl.networks.architecture import Architecture
from maskrl.policy.model import Model
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec
from tests.toys import box, engine_inputs

OBS = np.zeros(1, np.float32)
both_engines = pytest.mark.parametrize("fast", [True, False], ids=["fast", "reference"])


def with_outputs(outputs, fast, space=None):
    """A policy whose last layer gives these outputs whatever it observes."""
    spec = PolicySpec(box(1), space or spaces.Discrete(len(outputs)), MaskSource("none"))
    model = Model(spec, Architecture((2,)), fast=fast)
    model.load_state_dict(model.state_dict() | {"network.head.bias": np.array(outputs, np.float32)})
    return maskrl.Policy(model, seed=0)


def backpropagate(policy, mask, choices, old_log_prob, advantage=1.0, entropy=0.0, kl=0.0):
    """(what the loss reports, its gradient at the logits) for one decision."""
    inputs, legal = engine_inputs(policy, [OBS], [mask])
    batch = Minibatch(
        inputs, legal, np.arange(1), np.array([choices]), np.zeros((1, 0), np.float32)
    )
    targets = np.array([[old_log_prob, 0, advantage, 0]], np.float32)
    coefficients = PPOCoefficients(0.2, math.inf, 0.0, entropy, kl)
    loss, derivative = partial(ppo_loss, coefficients), partial(ppo_loss_derivative, coefficients)
    report = policy._model.engine.backpropagate(batch, targets, loss, derivative)
    return report, policy._model.network.head.bias.grad.numpy()


@both_engines
@pytest.mark.parametrize("size", [1_000, 10_000])
@pytest.mark.parametrize(("centre", "spread"), [(0, 1e4), (-1e4, 3), (1e4, 3)])
@pytest.mark.parametrize("share", [0.01, 0.9])
def test_huge_logits_match_float64(fast, size, centre, spread, share):
    rng = np.random.default_rng(size)
    logits = (centre + rng.uniform(-spread, spread, size)).astype(np.float32)
    mask = rng.random(size) < share
    probs = with_outputs(logits, fast).probs([OBS], mask=[mask])[0]
    assert not probs[~mask].any()
    np.testing.assert_allclose(
        probs[mask], special.softmax(logits[mask].astype(float)), rtol=1e-5, atol=1e-30
    )


@both_engines
def test_an_illegal_action_loses_however_large_its_logit(fast):
    policy = with_outputs([3e38, -3e38, -3e38], fast)
    assert {policy.act(OBS, mask=[0, 1, 1], deterministic=False) for _ in range(50)} == {1, 2}


@both_engines
@pytest.mark.parametrize("kl", [0.0, 1.0])
@pytest.mark.parametrize("action", [0, 1, 2])
def test_vanishing_probabilities_leave_everything_finite(fast, kl, action):
    old = special.log_softmax([-103.0, 0, -7])[action]
    policy = with_outputs([-106, 0, -6, 50], fast)
    report, gradient = backpropagate(policy, [1, 1, 1, 0], [action], old, entropy=0.01, kl=kl)
    new = special.log_softmax([-106.0, 0, -6])
    assert report["entropy"] == pytest.approx(-(np.exp(new) * new).sum(), rel=1e-4)
    log_ratio = new[action] - old
    assert report["kl"] == pytest.approx(math.exp(log_ratio) - 1 - log_ratio, abs=1e-5)
    assert np.isfinite(gradient).all() and gradient[3] == 0


@both_engines
def test_a_ratio_beyond_float32_stays_finite(fast):
    report, gradient = backpropagate(with_outputs([0, 0], fast), [1, 1], [0], -500.0, advantage=-1)
    assert np.isfinite([*report.values(), *gradient]).all()


@both_engines
def test_the_gradient_of_a_log_probability_skips_the_masked_logit(fast):
    _, gradient = backpropagate(with_outputs([1] * 4, fast), [1, 1, 0, 1], [0], -math.log(3))
    np.testing.assert_allclose(-gradient, [2 / 3, -1 / 3, 0, -1 / 3], atol=1e-6)
    assert gradient[2] == 0


@both_engines
def test_a_forced_move_has_no_entropy_and_no_gradient(fast):
    report, gradient = backpropagate(with_outputs([5, -80, 2], fast), [0, 1, 0], [1], 0, entropy=1)
    assert report["entropy"] == 0 and not gradient.any()


@both_engines
def test_the_joint_ratio_is_what_is_clipped(fast):
    policy = with_outputs([0] * 4, fast, spaces.MultiDiscrete([2, 2]))
    report, gradient = backpropagate(policy, [1] * 4, [0, 1], 2 * math.log(0.5 / 1.15))
    assert report["policy_loss"] == pytest.approx(-1.2) and not gradient.any()


@both_engines
def test_a_box_is_scored_in_its_own_units_before_clipping(fast):
    policy = with_outputs([0.5], fast, box(1, low=0, high=10))
    assert policy.act(OBS) == pytest.approx([7.5])
    area, _ = integrate.quad(lambda x: math.exp(policy.log_prob(OBS, [x])), -40, 50, epsabs=1e-5)
    assert area == pytest.approx(1, abs=1e-4)
    drawn = policy.act_batch([OBS] * 500, deterministic=False)
    assert (drawn.min(), drawn.max()) == (0, 10)
