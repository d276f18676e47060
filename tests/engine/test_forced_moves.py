"""A decision with one legal action costs no pass of the actor, and changes no result."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.engine.test_structured import loss
from tests.set_toys import Nearest
from tests.toys import Pick, collect, observations, roughened, trainer


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.rows = 0

    def forward(self, x):
        self.rows += len(x["x"])
        return self.layer(x["x"])


def picks():
    return Pick(n=3)  # A quarter of its moves are forced.


@pytest.mark.parametrize("argument", ["encoder", "network"])
def test_the_actor_sees_only_decisions_with_a_choice(argument):
    ppo = trainer(picks, epochs=1, **{argument: Counting}).learn(1)
    module = ppo.policy._model.network.user_module.module
    module.rows = 0
    assert ppo.policy.act({"x": np.zeros(3), "action_mask": [0, 0, 1]}) == 2 and module.rows == 0
    share = ppo.learn(1).metrics["forced_share"]
    assert 0.1 < share < 0.4
    assert 0 <= module.rows - 2 * 256 * (1 - share) <= 1  # One more row tries the new weights.


def test_an_actor_with_memory_sees_them_all():
    policy = trainer(picks, encoder=Counting, memory="lstm").policy
    module = policy._model.network.user_module.module
    module.rows = 0
    policy.episode().act({"x": np.zeros(3), "action_mask": [0, 0, 1]})
    assert module.rows == 1


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("env", "settings"), [(picks, {}), (Nearest, Nearest.settings() | {"share_encoder": False})]
)
def test_actions_and_gradients_are_as_without_the_saving(env, settings, fast):
    ppo = trainer(env, fast=fast, **settings)
    policy = roughened(ppo.learn(1).policy)
    batch, _ = observations(env(), 40)
    assert policy.act_batch(batch).tolist() == [policy.act(obs) for obs in batch]

    rollout = collect(ppo).rollouts[""]
    (learner,) = ppo._learners.by_name.values()
    minibatches = learner.minibatches(rollout)
    model = policy._model
    np.testing.assert_allclose(minibatches.log_probs(model.engine), rollout.log_probs, atol=1e-5)
    targets = np.random.default_rng(0).normal(size=(256, 3)).astype(np.float32)
    for rows in (np.arange(64), np.flatnonzero(rollout.legal.counts[:256] == 1)):
        saving = minibatches.take(rows)
        assert saving.is_forced.any()
        gradients = []
        for minibatch in (saving, saving._replace(is_forced=None)):
            model.network.gradients.zero_()
            model.engine.backpropagate(minibatch, targets, loss)
            gradients.append(model.network.gradients.clone())
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
