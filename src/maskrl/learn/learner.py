"""One PPO update: a rollout in, better weights out."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from maskrl.engine.numba_engine import NumbaEngine
from maskrl.engine.torch_engine import Minibatch
from maskrl.errors import NonFiniteNetworkError
from maskrl.learn.advantages import ReturnScale, generalized_advantages
from maskrl.learn.anchor import Anchor
from maskrl.learn.batches import Batches, most_rows
from maskrl.learn.losses import REPORTED, Coefficients, Targets, ppo_gradients, ppo_loss
from maskrl.learn.optimizer import Adam
from maskrl.learn.settings import PPOSettings
from maskrl.networks.nan_trace import non_finite_gradient
from maskrl.policy.model import Arrays, Model, under
from maskrl.report.metrics import Metrics
from maskrl.rollout.rollout import Rollout

_KL = REPORTED.index("kl")
_KL_MARGIN = 1.5
"""As in Stable-Baselines3, so that a `target_kl` tuned there means the same here."""

Values = tuple[np.ndarray, np.ndarray]
"""Of a rollout's decisions, and of its `bootstrap_features`."""


class Learner:
    last_values: Values
    """What the critic made of the latest rollout, before it learnt from it."""

    def __init__(self, model: Model, settings: PPOSettings) -> None:
        self.model, self._settings = model, settings
        self._adam = Adam(model.network, model.fast)
        self._most_rows = most_rows(model)
        self.return_scale = ReturnScale()
        self._anchor: Anchor | None = None
        self._usage = np.zeros((2, model.spec.actions.width), np.int64)
        """How often each option has been legal, and how often chosen."""

    def fine_tune(self) -> None:
        """The model has been trained before."""
        self._anchor = Anchor(self.model, self._settings)

    def update(
        self, rollout: Rollout, steps: int, rng: np.random.Generator, baseline: Values | None = None
    ) -> Metrics:
        """Learn from a rollout that began after `steps` steps.

        Advantages come from `baseline` if there is one. The policy's own critic learns either way.
        """
        model, settings = self.model, self._settings
        with np.errstate(all="ignore"):
            # Statistics stay as they were while acting until the update is over, so ratios start
            # at 1. The first rollout had none: its near-uniform policy scores it again.
            is_first = model.normalizer.needs_data and self._anchor is None
            if is_first:
                model.normalizer.update(rollout.features)
            inputs = model.normalizer.apply(rollout.features)
            batches = Batches(rollout, inputs, settings.minibatch_size, settings.memory_steps)
            log_probs = self._scores(model, batches, rollout) if is_first else rollout.log_probs
            self._scale_values(rollout)
            scheduled = settings.scheduled(steps)
            targets = self._targets(rollout, inputs, log_probs, baseline)
            if self._anchor is None:
                metrics = self._optimise(batches, targets, scheduled, rng)
            else:
                again = partial(self._targets, rollout, inputs, log_probs, baseline)
                metrics = self._anchored(rollout, batches, targets, again, steps, rng)
            if not is_first and self._anchor is None:
                model.normalizer.update(rollout.features)
            # The last step has not been tried yet. Weights that fail must not reach a checkpoint.
            self._check_weights(batches.take(np.arange(1)))
        if (variance := float(targets.returns.var())) > 1e-12:
            metrics["explained_variance"] = (
                1 - float((targets.returns - targets.values).var()) / variance
            )
        return metrics | scheduled | self._count_usage(rollout)

    def arrays(self) -> Arrays:
        scale = np.array([self.return_scale.count, self.return_scale.mean_square])
        parts = {
            "adam": self._adam.arrays(),
            "anchor": self._anchor.arrays() if self._anchor else {},
        }
        own = {f"{part}.{name}": x for part, arrays in parts.items() for name, x in arrays.items()}
        return {"return_scale": scale, "usage": self._usage} | own

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._adam.load(under("adam", arrays))
        self.return_scale = ReturnScale(*arrays["return_scale"].tolist())
        if "usage" in arrays and arrays["usage"].shape == self._usage.shape:
            self._usage = arrays["usage"]
        if own := under("anchor", arrays):
            self._anchor = Anchor(self.model, self._settings)
            self._anchor.load(own)

    def _count_usage(self, rollout: Rollout) -> Metrics:
        actions = rollout.legal.actions
        legal, most_entropy = rollout.legal.tally(len(rollout))
        chosen = np.bincount(
            (rollout.discrete + actions.offsets[:-1]).ravel(), minlength=actions.width
        )
        self._usage = self._usage + np.stack([legal, chosen])
        return {} if actions.continuous_count else {"max_entropy": most_entropy}

    def _anchored(
        self,
        rollout: Rollout,
        batches: Batches,
        targets: Targets,
        fresh_targets: Callable[[], Targets],
        steps: int,
        rng: np.random.Generator,
    ) -> Metrics:
        """A rollout that reaches past the warm-up serves first the critic, and then both."""
        anchor, settings, end = self._anchor, self._settings, steps + len(rollout)
        assert anchor is not None
        scheduled = settings.scheduled(steps)
        if steps < settings.warmup_steps:
            metrics = self._optimise(batches, targets, scheduled, rng, anchor.critic_only)
            if end <= settings.warmup_steps:
                return metrics | {"init_kl": 0.0}
            targets = fresh_targets()
        if not anchor.is_warm:  # Adam's first steps would be too long without its bias correction.
            anchor.is_warm, self._adam.steps = True, 0
            self._adam.moments.zero_()
        if anchor.reference is None or not anchor.weight(end):
            anchor.reference = None
            return self._optimise(batches, targets, scheduled, rng)
        reference = self._scores(anchor.reference, batches, rollout)
        penalties = anchor.penalties(targets.log_probs, reference, end)
        held = targets._replace(advantages=targets.advantages - penalties)
        distance = {"init_kl": float((targets.log_probs - reference).mean())}
        return self._optimise(batches, held, scheduled, rng) | distance

    @torch.no_grad()
    def _scale_values(self, rollout: Rollout) -> None:
        """A trained critic keeps its predictions when it first takes this run's scale."""
        model, scale = self.model, self.return_scale
        was, is_new = model.value_scale, not scale.count
        if self._settings.normalize_reward:
            scale.update(rollout, self._settings.gamma)
        model.value_scale = scale.value
        if self._anchor is not None and is_new:
            for parameter in model.network.value.parameters():
                parameter.mul_(was / model.value_scale)

    def _targets(
        self, rollout: Rollout, inputs: np.ndarray, log_probs: np.ndarray, baseline: Values | None
    ) -> Targets:
        model, settings = self.model, self._settings
        values = model.values(inputs, rollout.rnn_states)
        bootstrap_values = model.values(
            model.normalizer.apply(rollout.bootstrap_features), rollout.bootstrap_rnn_states
        )
        rewards = rollout.rewards / model.value_scale
        self.last_values = values, bootstrap_values
        baseline = baseline or self.last_values
        advantages = generalized_advantages(
            rollout, rewards, *baseline, settings.gamma, settings.gae_lambda
        )
        returns = advantages + baseline[0]
        if settings.normalize_advantage and len(rollout) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return Targets(log_probs, values, advantages, returns)

    def _optimise(
        self,
        batches: Batches,
        columns: Targets,
        scheduled: Metrics,
        rng: np.random.Generator,
        trainable: torch.Tensor | None = None,
    ) -> Metrics:
        settings, network = self._settings, self.model.network
        targets = np.stack(columns, 1, dtype=np.float32)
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
        for minibatch in (x for _ in range(settings.epochs) for x in batches.epoch(rng)):
            reports.append(self._accumulate(batches, minibatch, targets, coefficients))
            if reports[-1][_KL] > kl_limit and norms:
                break
            if trainable is not None:
                network.gradients.mul_(trainable)
            norms.append(self._adam.step(scheduled["lr"], settings.max_grad_norm))
            if not math.isfinite(norms[-1] + sum(reports[-1].tolist())):
                raise non_finite_gradient(network, minibatch.inputs)
        metrics = dict(zip(REPORTED, np.mean(reports, 0).tolist(), strict=True))
        return metrics | {"gradient_norm": float(np.mean(norms)), "minibatches": len(norms)}

    def backpropagate(
        self, batch: Minibatch, targets: np.ndarray, c: Coefficients, share: float = 1.0
    ) -> np.ndarray:
        """Fill in the loss's gradients for this share of a minibatch. Returns its report."""
        engine = self.model.engine
        if isinstance(engine, NumbaEngine):
            log_probs, entropies, values, backward = engine.score(batch)
            reported = np.empty(len(REPORTED))
            ppo_gradients(log_probs, entropies, values, targets, *c, reported)
            backward(log_probs, entropies, values)
            return reported
        reference = self.model.reference
        with torch.enable_grad():
            loss, means = ppo_loss(
                *reference.score(batch), Targets(*reference.tensor(targets).T), c
            )
            (share * loss).backward()
        return means.cpu().numpy()

    def _accumulate(
        self, batches: Batches, batch: Minibatch, targets: np.ndarray, c: Coefficients
    ) -> np.ndarray:
        """`backpropagate`, in pieces if a whole minibatch's logits would fill the memory."""
        if len(batch.rows) <= self._most_rows:
            return self.backpropagate(batch, targets.take(batch.rows, 0), c)
        pieces = batches.pieces(batch, self._most_rows)
        shares = [len(piece.rows) / len(batch.rows) for piece in pieces]
        reports = [
            self.backpropagate(piece, targets.take(piece.rows, 0), c, share)
            for piece, share in zip(pieces, shares, strict=True)
        ]
        return np.average(reports, 0, shares)

    def _scores(self, model: Model, batches: Batches, rollout: Rollout) -> np.ndarray:
        log_probs = np.empty(len(rollout), np.float32)
        for batch in batches.epoch(np.random.default_rng(0)):
            for piece in batches.pieces(batch, self._most_rows):
                log_probs[piece.rows] = model.engine.log_probs(piece)
        return log_probs

    def _check_weights(self, sample: Minibatch) -> None:
        network, engine = self.model.network, self.model.engine
        engine.values(sample.inputs)
        if not np.isfinite(engine.log_probs(sample)).all() or not math.isfinite(
            network.weights.sum()
        ):
            raise NonFiniteNetworkError("The update left weights that are NaN or Inf. Lower lr.")

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts weights and statistics back to how they are now."""
        model, adam, scale = self.model, self._adam, self.return_scale
        weights, moments = model.network.weights.clone(), adam.moments.clone()
        statistics = model.normalizer.state()
        numbers = adam.steps, model.value_scale, scale.count, scale.mean_square
        anchor, usage = copy.copy(self._anchor), self._usage

        def undo() -> None:
            self._anchor, self._usage = anchor, usage
            model.network.weights.copy_(weights)
            adam.moments.copy_(moments)
            model.normalizer.load(statistics)
            adam.steps, model.value_scale, scale.count, scale.mean_square = numbers

        return undo
