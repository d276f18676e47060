"""PPO's loss, against Stable-Baselines3's and against hand derivations."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import maskrl
from maskrl.algorithms.ppo.ppo import PPOCoefficients, Targets, ppo_loss, ppo_loss_derivative
from maskrl.engine.base import Minibatch, PolicyOutputs
from tests.toys import Pick, engine_inputs, same_weights, trainer

PLAIN = PPOCoefficients(clip=0.2, value_clip=math.inf, value=0.0, entropy=0.0, kl=0.0)


def by_autograd(coefficients, scores, targets):
    tensors = PolicyOutputs(*(torch.tensor(array, requires_grad=True) for array in scores))
    loss, metrics = ppo_loss(coefficients, tensors, torch.tensor(targets))
    loss.backward()
    gradients = PolicyOutputs(*(tensor.grad.numpy() for tensor in tensors))
    return gradients, {name: value.item() for name, value in metrics.items()}


@pytest.fixture(params=[by_autograd, ppo_loss_derivative])
def differentiate(request):
    """Both forms of the loss, as a function to the gradients at the scores and the metrics."""

    def call(coefficients, *, ratios=1.0, values=0.0, advantages=0.0, old_values=0.0, returns=0.0):
        columns = np.broadcast_arrays(ratios, values, advantages, old_values, returns)
        ratios, values, advantages, old_values, returns = np.float32(columns)
        old_log_probs = np.full_like(ratios, -2)
        scores = PolicyOutputs(old_log_probs + np.log(ratios), np.ones_like(ratios), values)
        targets = np.stack(Targets(old_log_probs, old_values, advantages, returns), 1)
        return request.param(coefficients, scores, targets)

    return call


def test_the_ratio_clip_stops_only_gains(differentiate):
    # The objectives are 1.2, 0.5, -1.5 and -0.8. The first and last are clipped, so they are flat.
    gradients, metrics = differentiate(
        PLAIN, ratios=[1.5, 0.5, 1.5, 0.5], advantages=[1, 1, -1, -1]
    )
    assert metrics["policy_loss"] == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4)
    assert metrics["clip_fraction"] == 1
    np.testing.assert_allclose(gradients.log_probs, [0, -0.5 / 4, 1.5 / 4, 0], atol=1e-6)


def test_the_value_clip_stops_only_gains(differentiate):
    # The old value is 1 and the return 3, so the clip holds a value between 0.5 and 1.5.
    #   1.25 is inside:                                     (1.25 - 3)^2, with the slope -3.5.
    #   2.5 has gained more than it may, and counts as 1.5: (1.5 - 3)^2, flat.
    #   0 has lost, which the clip does not hide:           (0 - 3)^2, with the slope -6.
    #   6 has overshot to a worse error than 1.5 has:       (6 - 3)^2, with the slope 6.
    coefficients = PLAIN._replace(value=0.5, value_clip=0.5)
    gradients, metrics = differentiate(
        coefficients, values=[1.25, 2.5, 0, 6], old_values=1, returns=3
    )
    assert metrics["value_loss"] == pytest.approx((1.75**2 + 1.5**2 + 9 + 9) / 4)
    np.testing.assert_allclose(gradients.values, 0.5 * np.array([-3.5, 0, -6, 6]) / 4, atol=1e-6)


def test_the_kl_penalty_pulls_the_ratio_back_to_one_even_past_the_clip(differentiate):
    # r - 1 - log r has the slope r - 1 in log r.
    gradients, metrics = differentiate(PLAIN._replace(kl=3.0), ratios=[2, 1, 0.5])
    assert metrics["kl"] == pytest.approx((1 - math.log(2) + 0 + math.log(2) - 0.5) / 3)
    np.testing.assert_allclose(gradients.log_probs, 3.0 * np.array([1, 0, -0.5]) / 3, atol=1e-6)


def test_the_entropy_bonus_is_subtracted(differentiate):
    gradients, metrics = differentiate(PLAIN._replace(entropy=0.1), ratios=[1, 1])
    assert metrics["entropy"] == 1
    np.testing.assert_allclose(gradients.entropies, [-0.05, -0.05], atol=1e-6)


@pytest.mark.parametrize("fast", [True, False])
def test_the_settings_reach_the_loss(fast):
    def learnt(**settings):
        return trainer(Pick, fast=fast, lr=0.01, **settings).learn(1)

    free, held = learnt(kl_coef=0), learnt(kl_coef=100)
    assert held.metrics["kl"] < free.metrics["kl"] / 3
    assert same_weights(learnt(kl_coef=0, value_clip=1e6).policy, free.policy)
    assert learnt(kl_coef=0, value_clip=1e-3).metrics["value_loss"] > free.metrics["value_loss"]


@pytest.mark.parametrize("fast", [True, False])
def test_without_the_kl_penalty_it_is_the_loss_of_stable_baselines3(fast, tmp_path):
    from sb3_contrib import MaskablePPO

    # One step of theirs on 64 masked decisions. It moves no weight, and leaves its gradients.
    size = 64
    theirs = MaskablePPO(
        "MlpPolicy",
        Pick("method"),
        n_steps=size,
        batch_size=size,
        n_epochs=1,
        learning_rate=0.0,
        max_grad_norm=1e9,
        normalize_advantage=False,
        clip_range=0.2,
        vf_coef=0.7,
        ent_coef=0.03,
        seed=0,
    ).learn(size)
    with torch.no_grad():  # So that the ratios leave 1, and some are clipped.
        for parameter in theirs.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    theirs.train()
    logged = theirs.logger.name_to_value
    theirs.save(tmp_path / "theirs.zip")

    # The same weights and decisions, here.
    policy = maskrl.PPO(Pick("method"), init=tmp_path / "theirs.zip", fast=fast).policy
    buffer = theirs.rollout_buffer
    inputs, legal = engine_inputs(policy, buffer.observations, buffer.action_masks)
    actions = buffer.actions.astype(np.int64)
    batch = Minibatch(inputs, legal, np.arange(size), actions, np.zeros((size, 0), np.float32))
    targets = np.hstack(Targets(buffer.log_probs, buffer.values, buffer.advantages, buffer.returns))
    coefficients = PLAIN._replace(value=0.7, entropy=0.03)
    loss, derivative = partial(ppo_loss, coefficients), partial(ppo_loss_derivative, coefficients)
    metrics = policy._model.engine.backpropagate(batch, targets, loss, derivative)

    assert 0.1 < metrics["clip_fraction"] < 0.9
    assert metrics == pytest.approx(
        {
            "policy_loss": logged["train/policy_gradient_loss"],
            "value_loss": logged["train/value_loss"],
            "entropy": -logged["train/entropy_loss"],
            "kl": logged["train/approx_kl"],
            "clip_fraction": logged["train/clip_fraction"],
        },
        rel=1e-4,
    )
    # The two lay their weights out in different orders.
    ours, expected = (
        np.sort(np.concatenate([parameter.grad.ravel() for parameter in network.parameters()]))
        for network in (policy._model.network, theirs.policy)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-5)
