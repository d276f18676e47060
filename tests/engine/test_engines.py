"""What must hold for every nested space and mask, on both engines."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

import maskrl
from maskrl.algorithms.ppo.ppo import PPOCoefficients, ppo_loss, ppo_loss_derivative
from maskrl.engine.base import Minibatch
from maskrl.engine.numba_engine import NumbaEngine
from maskrl.engine.torch_engine import TorchEngine
from maskrl.networks.architecture import Architecture
from maskrl.policy.inputs import read_many
from maskrl.policy.model import Model
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec
from tests import random_spaces as rs
from tests.toys import engine_inputs


def twins(rng, action_space):
    """The same random, far from uniform policy on the fast engine and on the reference."""
    observation_space = rs.nest(rng, rs.observation_leaf)
    observation_space.seed(int(rng.integers(1000)))
    spec = PolicySpec(observation_space, action_space, MaskSource("none"))
    hidden = tuple(rng.integers(3, 40, rng.integers(1, 4)).tolist())
    activation = str(rng.choice(["tanh", "relu", "elu"]))
    architecture = Architecture(hidden, activation, share_encoder=bool(rng.integers(2)))
    fast = Model(spec, architecture, seed=int(rng.integers(1000)))
    arrays = fast.state_dict()
    for name in arrays:
        if name.endswith(("bias", "head.weight", "log_std")):
            arrays[name] = rng.normal(0, 0.3, arrays[name].shape).astype(np.float32)
    reference = Model(spec, architecture, fast=False)
    for model in (fast, reference):
        model.load_state_dict(arrays)
    return maskrl.Policy(fast, seed=0), maskrl.Policy(reference, seed=0)


def decisions(rng, policy, count):
    space, share = policy.action_space, rng.choice([0.0, 0.02, 0.5, 1.0])
    observations = [policy.observation_space.sample() for _ in range(count)]
    masks = [rs.random_mask(rng, space, share) for _ in range(count)]
    return observations, masks if policy._model.spec.actions.width else [None] * count


@pytest.mark.parametrize("seed", range(60))
def test_actions_are_legal_and_in_the_space(seed):
    rng = np.random.default_rng(seed)
    space = rs.nest(rng, rs.action_leaf)
    for policy in twins(rng, space):
        observations, masks = decisions(rng, policy, 20)
        for deterministic in (True, False):
            batch = policy.act_batch(observations, mask=masks, deterministic=deterministic)
            for obs, mask, from_batch in zip(observations, masks, batch, strict=True):
                alone = policy.act(obs, mask=mask, deterministic=deterministic)
                assert space.contains(alone)
                for action in (alone, from_batch):
                    assert mask is None or rs.is_legal(space, mask, action)
                    assert math.isfinite(policy.log_prob(obs, action, mask=mask))


@pytest.mark.parametrize("seed", range(25))
def test_the_support_is_the_legal_set_and_sums_to_one(seed):
    rng = np.random.default_rng(seed)
    while not 4 <= rs.count_actions(space := rs.nest(rng, rs.discrete_leaf)) <= 150:
        pass
    actions, mask = rs.every_action(space), rs.random_mask(rng, space, 0.6)
    legal = [rs.is_legal(space, mask, action) for action in actions]
    for policy in twins(rng, space):
        obs = policy.observation_space.sample()
        probs = np.exp([policy.log_prob(obs, action, mask=mask) for action in actions])
        assert (probs > 0).tolist() == legal
        assert probs.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("engine", [0, 1], ids=["fast", "reference"])
def test_samples_follow_log_prob(engine):
    rng = np.random.default_rng(3)
    space = spaces.Tuple([spaces.MultiDiscrete([4, 3]), spaces.Box(-np.inf, np.inf, (1,))])
    policy, count = twins(rng, space)[engine], 6000
    obs, mask = policy.observation_space.sample(), (([1, 0, 1, 1], [0, 1, 1]), None)
    drawn = policy.act_batch([obs] * count, mask=[mask] * count, deterministic=False)

    probs = policy.probs([obs], mask=[mask])[0].astype(float)
    pairs = [(a, b) for a in (0, 2, 3) for b in (1, 2)]
    expected = np.array([probs[a] * probs[4 + b] for a, b in pairs])
    seen = [sum(tuple(choice) == pair for choice, _ in drawn) for pair in pairs]
    assert stats.chisquare(seen, expected / expected.sum() * count).pvalue > 1e-3

    mean, spread = policy.act(obs, mask=mask)[1][0], policy._model.network.log_std.exp().item()
    assert stats.kstest([x[0] for _, x in drawn], stats.norm(mean, spread).cdf).pvalue > 1e-3
    wanted = math.log(expected[0]) + stats.norm.logpdf(0.3, mean, spread)
    assert policy.log_prob(obs, ([0, 1], [0.3]), mask=mask) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("seed", range(80))
def test_the_fast_path_equals_the_reference_in_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    fast, reference = twins(rng, rs.nest(rng, rs.action_leaf))
    count = int(rng.choice([1, 7, 33]))
    observations, masks = decisions(rng, fast, count)
    inputs, legal = engine_inputs(fast, observations, masks)
    engines = fast._model.engine, reference._model.engine
    close = {"rtol": 2e-4, "atol": 2e-4}

    obs = read_many(fast._model.spec, observations, None, masks, "error")
    for noise in (None, fast._model.noise(rng, count)):
        drawn, wanted = (engine.sample(obs, noise) for engine in engines)
        np.testing.assert_array_equal(drawn.discrete, wanted.discrete)
        np.testing.assert_allclose(drawn.continuous, wanted.continuous, **close)
        np.testing.assert_allclose(drawn.log_probs, wanted.log_probs, **close)
    np.testing.assert_allclose(*(engine.probs(inputs, legal) for engine in engines), **close)
    np.testing.assert_allclose(*(engine.values(inputs) for engine in engines), **close)

    batch = Minibatch(inputs, legal, np.arange(count), drawn.discrete, drawn.continuous)
    for engine in engines:  # Before any step, the ratio is 1.
        np.testing.assert_allclose(engine.log_probs(batch), drawn.log_probs, **close)

    targets = rng.normal(size=(count, 4)).astype(np.float32)
    targets[:, 0] = drawn.log_probs + 0.3 * targets[:, 0]
    coefficients = PPOCoefficients(
        0.2, rng.choice([0.3, math.inf]), 0.5, 0.05, rng.choice([0, 0.4])
    )
    loss, derivative = partial(ppo_loss, coefficients), partial(ppo_loss_derivative, coefficients)
    check_same_gradients(fast, reference, batch, targets, loss, derivative)


def check_same_gradients(fast, reference, *arguments):
    got, wanted = (x._model.engine.backpropagate(*arguments) for x in (fast, reference))
    assert got == pytest.approx(wanted, rel=2e-4, abs=2e-4)
    got, wanted = (policy._model.network.gradients for policy in (fast, reference))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4 * wanted.abs().max().item())


def actor_critic_loss(new, targets):
    advantages = targets[:, 0] - new.values
    loss = -advantages.detach() * new.log_probs + advantages.abs() - new.entropies.tanh()
    return loss.mean(), {"error": advantages.mean()}


def loss_of_the_values_alone(new, targets):
    return new.values.sum(), {}


@pytest.mark.parametrize("loss", [actor_critic_loss, loss_of_the_values_alone])
@pytest.mark.parametrize("seed", range(15))
def test_a_plain_pytorch_loss_runs_on_both_engines(seed, loss):
    rng = np.random.default_rng(seed)
    fast, reference = twins(rng, rs.nest(rng, rs.action_leaf))
    assert [type(x._model.engine) for x in (fast, reference)] == [NumbaEngine, TorchEngine]
    observations, masks = decisions(rng, fast, 9)
    inputs, legal = engine_inputs(fast, observations, masks)
    obs = read_many(fast._model.spec, observations, None, masks, "error")
    sample = fast._model.engine.sample(obs, fast._model.noise(rng, 9))
    batch = Minibatch(inputs, legal, np.arange(9), sample.discrete, sample.continuous)
    check_same_gradients(fast, reference, batch, rng.normal(size=(9, 1)).astype(np.float32), loss)
    assert fast._model.network.gradients.any()


@pytest.mark.parametrize("seed", range(20))
def test_saved_and_pickled_policies_are_the_same_policy(seed, tmp_path):
    rng = np.random.default_rng(seed)
    policy, _ = twins(rng, rs.nest(rng, rs.action_leaf))
    observations, masks = decisions(rng, policy, 5)
    policy.save(tmp_path)
    for other in (maskrl.load(tmp_path), pickle.loads(pickle.dumps(policy))):
        assert other.observation_space == policy.observation_space
        assert other.action_space == policy.action_space
        for obs, mask in zip(observations, masks, strict=True):
            np.testing.assert_equal(other.act(obs, mask=mask), policy.act(obs, mask=mask))
        np.testing.assert_array_equal(other.value(observations), policy.value(observations))
