"""The Q-learner's targets and loss, on inputs that are worked out by hand."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from maskrl.algorithms.q_learning.learner import (
    QCoefficients,
    QLearner,
    q_loss,
    q_loss_derivative,
)
from maskrl.algorithms.q_learning.settings import QSettings
from maskrl.buffers.replay import States, Transitions
from maskrl.engine.base import PolicyOutputs
from maskrl.networks.architecture import Architecture
from maskrl.policy.model import Model
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec
from tests.toys import box


def learner_with(values, fast, conservative=0.0):
    """A learner whose Q-values are these in every state, as far as they are legal."""
    spec = PolicySpec(box(1), spaces.Discrete(len(values)), MaskSource("info", ("action_mask",)))
    model = Model(spec, Architecture((4,), "relu"), seed=0, fast=fast)
    state = {k: 0 * x if k.startswith("network.") else x for k, x in model.state_dict().items()}
    (head,) = [k for k, x in state.items() if k.endswith("bias") and x.shape == (len(values),)]
    state[head] = np.float32(values)
    model.load_state_dict(state)
    return QLearner(model, QSettings(temperature=1.0), conservative)


def set_state_value(learner, value):
    for model in (learner.model, learner.online):
        with torch.no_grad():
            model.network.value.bias.fill_(value)
    learner.follow_outside_changes()


def step_to(next_mask, mask=(1, 1), discount=0.9):
    before, after = (
        States(np.zeros((1, 1), np.float32), np.float32([x])) for x in (mask, next_mask)
    )
    return Transitions(
        before,
        np.zeros((1, 1), np.int64),
        np.zeros(1),
        np.array([discount]),
        after,
        np.ones(1, bool),
    )


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("mask", "value", "target"), [((1, 0), 1, 0.9), ((1, 1), 100, 90)])
def test_an_illegal_action_is_no_part_of_a_target(mask, value, target, fast):
    learner = learner_with([1, 100], fast)
    set_state_value(learner, value)  # The mean of Q under the policy, which is all but greedy.
    step = step_to(mask)
    assert step.rewards + step.discounts * learner.next_values(step) == pytest.approx([target])


@pytest.mark.parametrize("fast", [True, False])
def test_an_illegal_action_is_no_part_of_the_dueling_mean(fast):
    learner = learner_with([0, np.log(3), 100], fast)
    states = States(np.zeros((2, 1), np.float32), np.float32([[1, 1, 0]] * 2))
    q = learner.q_values(learner.as_minibatch(states, np.array([[0], [1]])))
    assert q == pytest.approx(np.log(3) * np.array([-0.75, 0.25]), abs=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_the_learning_network_picks_and_the_target_network_values(fast):
    learner = learner_with([0, np.log(3)], fast)
    learner.online.load_state_dict(learner_with([5, 0], fast).model.state_dict())
    assert learner.next_values(step_to((1, 1))) == pytest.approx([-0.75 * np.log(3)], abs=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_the_conservative_term_leaves_illegal_actions_alone(fast):
    learner = learner_with([0, 0, 7], fast, conservative=1.0)
    metrics = learner.learn_from(step_to((1, 1, 0), mask=(1, 1, 0), discount=0.0), lr=0.1)
    assert metrics["log_likelihood"] == pytest.approx(np.log(0.5))
    (logits,) = [x for x in learner.online.state_dict().values() if x.shape == (3,)]
    assert logits[0] > 0 > logits[1] and logits[2] == 7


def test_the_loss_by_hand_and_its_derivative():
    coefficients = QCoefficients(temperature=0.5, td=2.0, conservative=3.0)
    arrays = np.float32([[-1, -2], [0.5, 1], [1, 4]])
    rows = np.float32([[0.25, 1], [9, 0]])  # The second has no target.
    tensors = PolicyOutputs(*map(partial(torch.tensor, requires_grad=True), arrays))
    loss, means = q_loss(coefficients, tensors, torch.from_numpy(rows))
    # The first Q is 1 + (-1 + 0.5) / 2, which is one temperature above its target.
    assert loss.item() == pytest.approx(2 * (1 / 2) / 2 + 3 * 1.5)

    loss.backward()
    derivatives, metrics = q_loss_derivative(coefficients, PolicyOutputs(*arrays), rows)
    for by_hand, tensor in zip(derivatives, tensors, strict=True):
        np.testing.assert_allclose(by_hand, tensor.grad, atol=1e-6)
    assert metrics == pytest.approx({name: x.item() for name, x in means.items()})
