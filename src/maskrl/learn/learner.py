"""One PPO update: a rollout in, better weights out."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import numpy as np
import torch

from maskrl.collect.rollout import Rollout
from maskrl.errors import NetworkError
from maskrl.learn.advantages import ReturnScale, generalized_advantages
from maskrl.learn.losses import REPORTED, Coefficients, Targets, ppo_gradients, ppo_loss
from maskrl.learn.optimizer import Adam
from maskrl.learn.settings import PPOSettings
from maskrl.policy.diagnose import non_finite_gradient
from maskrl.policy.engine import Batch, ReferenceEngine
from maskrl.policy.fast_engine import FastEngine
from maskrl.policy.model import Arrays, Model, under
from maskrl.report.metrics import Row

_KL = REPORTED.index("kl")
_KL_MARGIN = 1.5
"""As in Stable-Baselines3, so that a `target_kl` tuned there means the same here."""


class Learner:
    def __init__(self, model: Model, settings: PPOSettings) -> None:
        self._model, self._settings = model, settings
        self._adam = Adam(model.network, isinstance(model.engine, FastEngine))
        self.return_scale = ReturnScale()

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Row:
        """Learn from a rollout that began after `steps` steps."""
        model, settings = self._model, self._settings
        with np.errstate(all="ignore"):
            # Statistics stay as they were while acting until the update is over, so ratios start
            # at 1. The first rollout had none: its near-uniform policy scores it again.
            is_first = model.normalizer.needs_data
            if is_first:
                model.normalizer.update(rollout.features)
            inputs = model.normalizer.apply(rollout.features)
            batch = Batch(
                inputs, rollout.legal, np.arange(len(rollout)), rollout.choices, rollout.numbers
            )
            log_probs = self._rescored(batch) if is_first else rollout.log_probs
            targets = self._targets(rollout, inputs, log_probs)
            scheduled = settings.scheduled(steps)
            metrics = self._optimise(batch, np.stack(targets, 1, dtype=np.float32), scheduled, rng)
            if not is_first:
                model.normalizer.update(rollout.features)
            # The last step has not been tried yet. Weights that fail must not reach a checkpoint.
            self._check_weights(_take(batch, batch.rows[:1]))
        if (variance := float(targets.returns.var())) > 1e-12:
            metrics["explained_variance"] = (
                1 - float((targets.returns - targets.values).var()) / variance
            )
        return metrics | scheduled

    def arrays(self) -> Arrays:
        scale = np.array([self.return_scale.count, self.return_scale.mean_square])
        return {"return_scale": scale} | {f"adam.{k}": v for k, v in self._adam.arrays().items()}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._adam.load(under("adam", arrays))
        self.return_scale = ReturnScale(*arrays["return_scale"].tolist())

    def _targets(self, rollout: Rollout, inputs: np.ndarray, log_probs: np.ndarray) -> Targets:
        model, settings = self._model, self._settings
        if settings.normalize_reward:
            self.return_scale.update(rollout, settings.gamma)
            model.value_scale = self.return_scale.value
        values = self._values(inputs)
        cut_values = self._values(model.normalizer.apply(rollout.cut_features))
        rewards = rollout.rewards / model.value_scale
        advantages = generalized_advantages(
            rollout, rewards, values, cut_values, settings.gamma, settings.gae_lambda
        )
        returns = advantages + values
        if settings.normalize_advantage and len(rollout) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return Targets(log_probs, values, advantages, returns)

    def _optimise(
        self, batch: Batch, targets: np.ndarray, scheduled: Row, rng: np.random.Generator
    ) -> Row:
        settings, network = self._settings, self._model.network
        coefficients = Coefficients(
            scheduled["clip"],
            settings.value_clip or math.inf,
            settings.value_coef,
            scheduled["entropy_coef"],
            settings.kl_coef,
        )
        kl_limit = _KL_MARGIN * (settings.target_kl or math.inf)
        reports: list[np.ndarray] = []
        norms: list[float] = []
        network.gradients.zero_()
        for rows in self._minibatches(len(targets), rng):
            minibatch = _take(batch, rows)
            reports.append(self.backpropagate(minibatch, targets.take(rows, 0), coefficients))
            if reports[-1][_KL] > kl_limit and norms:
                break
            norms.append(self._adam.step(scheduled["lr"], settings.max_grad_norm))
            if not math.isfinite(norms[-1] + reports[-1].sum()):
                raise non_finite_gradient(network, minibatch.inputs)
        metrics = dict(zip(REPORTED, np.mean(reports, 0).tolist(), strict=True))
        return metrics | {"gradient_norm": float(np.mean(norms)), "minibatches": len(norms)}

    def backpropagate(self, batch: Batch, targets: np.ndarray, c: Coefficients) -> np.ndarray:
        """Fill in the gradients of the loss on one minibatch. Returns what it reports."""
        engine = self._model.engine
        if isinstance(engine, FastEngine):
            log_probs, entropies, values, backward = engine.score(batch)
            reported = np.empty(len(REPORTED))
            ppo_gradients(log_probs, entropies, values, targets, np.array(c), reported)
            backward(log_probs, entropies, values)
            return reported
        reference = cast(ReferenceEngine, engine)
        with torch.enable_grad():
            loss, means = ppo_loss(
                *reference.score(batch), Targets(*reference.tensor(targets).T), c
            )
            loss.backward()
        return means.cpu().numpy()

    def _minibatches(self, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Of nearly equal sizes, so that a few left-over rows do not get a step of their own."""
        for _ in range(self._settings.epochs):
            yield from np.array_split(
                rng.permutation(size), -(-size // self._settings.minibatch_size)
            )

    def _chunks(self, size: int) -> list[slice]:
        """For passes without gradients, whose memory should not grow with the rollout."""
        step = max(self._settings.minibatch_size, 256)
        return [slice(start, start + step) for start in range(0, size, step)]

    def _values(self, inputs: np.ndarray) -> np.ndarray:
        values = np.empty(len(inputs), np.float32)
        for rows in self._chunks(len(inputs)):
            values[rows] = self._model.engine.values(inputs[rows])
        return values

    def _rescored(self, batch: Batch) -> np.ndarray:
        parts = (_take(batch, batch.rows[rows]) for rows in self._chunks(len(batch.rows)))
        return np.concatenate([self._model.engine.log_probs(part) for part in parts])

    def _check_weights(self, sample: Batch) -> None:
        network, engine = self._model.network, self._model.engine
        engine.values(sample.inputs)
        if not np.isfinite(engine.log_probs(sample)).all() or not math.isfinite(
            network.weights.sum()
        ):
            raise NetworkError("The update left weights that are NaN or Inf. Lower lr.")

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts weights and statistics back to how they are now."""
        model, adam, scale = self._model, self._adam, self.return_scale
        weights, moments = model.network.weights.clone(), adam.moments.clone()
        statistics = model.normalizer.state()
        numbers = adam.steps, model.value_scale, scale.count, scale.mean_square

        def undo() -> None:
            model.network.weights.copy_(weights)
            adam.moments.copy_(moments)
            model.normalizer.load(statistics)
            adam.steps, model.value_scale, scale.count, scale.mean_square = numbers

        return undo


def _take(batch: Batch, rows: np.ndarray) -> Batch:
    inputs, legal, _, choices, numbers = batch
    return Batch(inputs.take(rows, 0), legal, rows, choices.take(rows, 0), numbers.take(rows, 0))
