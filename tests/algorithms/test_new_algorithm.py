"""A2C as docs/architecture.md says to add an algorithm, and all that it then gets for free."""

from dataclasses import dataclass

import numpy as np
import pytest

import maskrl
from examples.reinforce import Relay
from maskrl.buffers.minibatches import MinibatchSampler
from maskrl.buffers.rollout import Values
from maskrl.training.learner import check_step_is_finite, check_weights_are_finite
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.online import OnlineTrainer
from maskrl.training.optimizer import Adam
from maskrl.training.returns import generalized_advantages
from maskrl.training.setting_fields import setting
from maskrl.training.settings import OnlineSettings
from maskrl.training.statistics import updating_obs_statistics
from tests.team_toys import Picks
from tests.toys import Pick, weights


@dataclass(frozen=True)
class A2CSettings(OnlineSettings):
    gae_lambda: float = setting(0.5, "Lambda of the advantage estimate.", at_least=0, at_most=1)


def a2c_loss(outputs, targets):
    advantages, returns = targets.T
    policy_loss = -(advantages * outputs.log_probs).mean()
    value_loss = (outputs.values - returns).square().mean()
    loss = policy_loss + 0.5 * value_loss - 0.01 * outputs.entropies.mean()
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss}


class A2CLearner:
    def __init__(self, name, model, settings, compute):
        self.model = model
        self.compute = compute
        self.settings = settings
        self.optimizer = Adam(model.network, fused=model.fast)
        self.warn_of = OddValueWarnings.for_policy(name, model.spec)

    def update(self, rollout, steps, rng):
        model, settings = self.model, self.settings
        with updating_obs_statistics(model, rollout, self.one_minibatch, self.warn_of) as rollout:
            minibatches = self.one_minibatch(rollout)
            bootstrap_inputs = model.normalizer.apply(rollout.bootstrap_features)
            values = Values(
                decisions=model.engine.values(minibatches.inputs, rollout.rnn_states),
                bootstrap=model.engine.values(bootstrap_inputs, rollout.bootstrap_rnn_states),
            )
            advantages = generalized_advantages(
                rollout, rollout.rewards, values, settings.gamma, settings.gae_lambda
            )
            targets = np.stack([advantages, advantages + values.decisions], 1, dtype=np.float32)

            self.optimizer.zero_grad()
            for minibatch in minibatches.epoch(rng):
                metrics = self.compute.backpropagate(model, minibatch, targets, a2c_loss)
                lr = settings.scheduled(steps)["lr"]
                gradient_norm = self.optimizer.step(minibatch, lr, settings.max_grad_norm)
                check_step_is_finite(model, minibatch, gradient_norm, metrics)
            check_weights_are_finite(model, minibatches)
        return metrics

    def one_minibatch(self, rollout):
        inputs = self.model.normalizer.apply(rollout.features)
        return MinibatchSampler(rollout, inputs, len(rollout), self.settings.memory_steps)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


class A2C(OnlineTrainer[A2CSettings]):
    _algorithm = "A2C"
    _settings_class = A2CSettings

    def learn(self, steps):
        last_step = self.steps + steps
        with self._session(last_step):
            while self.steps < last_step:
                self._update(self._collect())
                if self._evaluate_log_save(is_last=self.steps >= last_step):
                    break
        return self

    def _make_learner(self, name, model, saved_state):
        return A2CLearner(name, model, self._settings.for_policy(name), self._compute)


QUICK = {"seed": 0, "progress": False, "rollout_steps": 5, "lr": 0.01, "hidden": (16,)}


def test_it_learns_alike_on_both_engines():
    fast, plain = (A2C(Pick, fast=fast, **QUICK).learn(6000).policy for fast in (True, False))
    assert maskrl.evaluate(fast, Pick, episodes=20).mean_return == 5
    for name, array in weights(fast).items():
        np.testing.assert_allclose(array, weights(plain)[name], atol=1e-3)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Relay, {"rule": maskrl.rules.NoRepeat()}),
        (Pick, {"memory": "lstm"}),
        (Picks, {}),
        (Pick, {"workers": 1}),
    ],
    ids=["rule", "memory", "team", "workers"],
)
def test_it_learns_and_resumes_with_all_else(env, settings, tmp_path):
    with A2C(env, out=tmp_path, **QUICK, **settings) as first:
        before = first.learn(80).metrics["return"]
    resumed = A2C.resume(tmp_path, env, progress=False).learn(4000)
    assert resumed.steps >= 4080 and resumed.metrics["return"] > before + 1
