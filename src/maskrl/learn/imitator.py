"""One policy learning from its examples: epochs, validation, and the best weights so far."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from maskrl.engine.numba_engine import NumbaEngine
from maskrl.engine.torch_engine import Minibatch
from maskrl.learn.advantages import generalized_advantages
from maskrl.learn.batches import Batches, most_rows
from maskrl.learn.examples import Examples
from maskrl.learn.marwil_loss import REPORTED, Coefficients, marwil_loss, weights_of
from maskrl.learn.optimizer import Adam
from maskrl.learn.priming import prime
from maskrl.learn.settings import MARWILSettings
from maskrl.networks.nan_trace import non_finite_gradient
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics
from maskrl.rollout.rollout import Rollout

_SCORED_AT_ONCE = 1024


class Imitator:
    def __init__(
        self,
        model: Model,
        examples: Examples,
        is_held_out: np.ndarray,
        settings: MARWILSettings,
        is_new: bool,
    ) -> None:
        """`is_held_out` has an entry for each episode."""
        self.model, self._examples, self._settings = model, examples, settings
        held = is_held_out[examples.episodes]
        self._training, self._validation = np.flatnonzero(~held), np.flatnonzero(held)
        self.steps = int(examples.lengths[self._training].sum())
        """In one epoch."""
        self._size = settings.minibatch_size or min(max(self.steps // 32, 16), 256)
        self._most_rows = most_rows(model)
        if is_new:
            prime(model, examples.windows(self._training), settings)
        # BC's critic is there for fine-tuning, and must not pull on layers that the actor uses.
        has_say = examples.has_rewards and (settings.beta > 0 or model.network.critic is not None)
        self._coefficients = Coefficients(
            settings.beta, settings.max_weight, settings.value_coef * has_say, settings.entropy_coef
        )
        self._adam = Adam(model.network, model.fast)
        self._squared_norm: float | None = None
        self._best: tuple[torch.Tensor, np.ndarray] | None = None
        self._latest: torch.Tensor | None = None
        self.epochs = self.best_epoch = self._hopeful_until = 0

    @property
    def has_stalled(self) -> bool:
        return self._best is not None and self.epochs >= self._hopeful_until

    def begin(self) -> None:
        """Go on from the latest weights, though the best have been in use since."""
        if self._latest is not None:
            self.model.network.weights.copy_(self._latest)
        self._latest, self._hopeful_until = None, self.epochs + self._patience

    def keep_best(self) -> None:
        if self._best is not None and self._latest is None:
            self._latest = self.model.network.weights.clone()
            self.model.network.weights.copy_(self._best[0])

    def epoch(self, steps: int, rng: np.random.Generator, tick: Callable[[int], None]) -> Metrics:
        """One pass, after `steps` steps of the run. If it fails, the weights are as before it."""
        network = self.model.network
        before = network.weights.clone(), self._adam.moments.clone()
        continuous = self._adam.steps, self._squared_norm, self.epochs
        try:
            with np.errstate(all="ignore"):
                row = self._train(steps, rng, tick)
                self.epochs += 1
                return row | self._validate()
        except BaseException:
            network.weights.copy_(before[0])
            self._adam.moments.copy_(before[1])
            self._adam.steps, self._squared_norm, self.epochs = continuous
            raise

    def backpropagate(
        self, batch: Minibatch, returns: np.ndarray, share: float = 1.0
    ) -> list[float]:
        """Add the loss's gradients for this share of a minibatch. Returns its report."""
        engine, reference = self.model.engine, self.model.reference
        if isinstance(engine, NumbaEngine):
            log_probs, entropies, values, backward = engine.score(batch)
        else:
            with torch.enable_grad():
                outputs = reference.score(batch)
            log_probs, entropies, values = (x.detach().cpu().numpy() for x in outputs)
        advantages = returns - values
        squares = float(advantages @ advantages) / len(advantages)
        norm = squares if self._squared_norm is None else self._squared_norm
        self._squared_norm = norm + share * self._settings.advantage_norm_rate * (squares - norm)
        report, gradients = marwil_loss(
            log_probs, entropies, advantages, self._squared_norm, self._coefficients
        )
        if isinstance(engine, NumbaEngine):
            backward(*gradients)
        else:
            torch.autograd.backward(outputs, [share * reference.tensor(x) for x in gradients])
        return report

    @property
    def _patience(self) -> int:
        return self._settings.patience or 2**62

    def _train(self, steps: int, rng: np.random.Generator, tick: Callable[[int], None]) -> Metrics:
        settings, network = self._settings, self.model.network
        totals, norms, count = np.zeros(len(REPORTED)), 0.0, 0
        log_std = network.log_std.detach()
        network.gradients.zero_()
        for batches, returns in self._windows(rng.permutation(self._training), self._size, rng):
            for minibatch in batches.epoch(rng):
                for piece in batches.pieces(minibatch, self._most_rows):
                    share = len(piece.rows) / len(minibatch.rows)
                    report = self.backpropagate(piece, returns[piece.rows], share)
                    totals += np.multiply(report, len(piece.rows))
                lr = settings.scheduled(steps)["lr"]
                norms += self._adam.step(lr, settings.max_grad_norm)
                if not math.isfinite(norms + sum(report)):
                    raise non_finite_gradient(network, minibatch.inputs)
                if len(log_std):
                    log_std.clamp_(min=settings.min_log_std)
                steps, count = steps + len(minibatch.rows), count + 1
                tick(steps)
        self.model.engine.log_probs(batches.take(np.arange(1)))  # The last step is untried.
        return dict(zip(REPORTED, (totals / self.steps).tolist(), strict=True)) | {
            "advantage_norm": math.sqrt(self._squared_norm or 0) * self.model.value_scale,
            "gradient_norm": norms / count,
            "minibatches": count,
            "lr": lr,
        }

    def _validate(self) -> Metrics:
        """The weights of actions move with the critic, so the best so far is judged anew."""
        scored, engine = [], self.model.engine
        for batches, returns in self._windows(self._validation, _SCORED_AT_ONCE):
            for minibatch in batches.epoch(np.random.default_rng(0)):
                for x in batches.pieces(minibatch, self._most_rows):
                    advantages = returns[x.rows] - engine.values(x.inputs, x.rnn_states)
                    scored.append(np.stack([engine.log_probs(x), advantages]))
        if not scored:
            self.best_epoch = self.epochs
            return {}
        log_probs, advantages = np.concatenate(scored, 1)
        weights = weights_of(advantages, self._squared_norm or 0, self._coefficients)
        if self._best is None or weights @ (log_probs - self._best[1]) > 0:
            self._best, self.best_epoch = (
                (self.model.network.weights.clone(), log_probs),
                self.epochs,
            )
            self._hopeful_until = self.epochs + self._patience
        return {
            "validation/policy_loss": -float(np.mean(weights * log_probs)),
            "validation/value_loss": float(np.mean(advantages**2)),
            "validation/log_likelihood": float(log_probs.mean()),
            "best_epoch": self.best_epoch,
        }

    def _windows(
        self, pieces: np.ndarray, size: int, smoothing: np.random.Generator | None = None
    ) -> Iterator[tuple[Batches, np.ndarray]]:
        """Minibatches, and each row's return by the critic as it is now."""
        model, settings = self.model, self._settings
        for window in self._examples.windows(pieces):
            inputs = model.normalizer.apply(window.features)
            if smoothing is not None:
                _smooth(window, settings.label_smoothing, smoothing)
            if model.network.rnn_state_size:
                window = self._with_memories(window, inputs)
            values = np.zeros(len(window), np.float32)
            if settings.gae_lambda < 1:
                values = model.values(inputs, window.rnn_states)
            finals = model.values(
                model.normalizer.apply(window.bootstrap_features), window.bootstrap_rnn_states
            )
            rewards = window.rewards / model.value_scale
            returns = values + generalized_advantages(
                window, rewards, values, finals, settings.gamma, settings.gae_lambda
            )
            yield Batches(window, inputs, size, settings.memory_steps), returns.astype(np.float32)

    def _with_memories(self, window: Rollout, inputs: np.ndarray) -> Rollout:
        """All episodes advance together, a step at a time."""
        before, after = np.zeros((2, len(window), self.model.network.rnn_state_size), np.float32)
        rows = np.flatnonzero(np.append(True, window.ended[:-1]))
        while len(rows):
            after[rows] = self.model.reference.next_rnn_states(inputs[rows], before[rows])
            rows = rows[~window.ended[rows]] + 1
            before[rows] = after[rows - 1]
        return replace(window, rnn_states=before, bootstrap_rnn_states=after[window.bootstrap_rows])


def _smooth(window: Rollout, share: float, rng: np.random.Generator) -> None:
    """In this share of the rows, one choice becomes a random legal one.

    A clone of a deterministic controller would otherwise grow so sure that PPO never tried anything
    else, and its flaws would stay for good.
    """
    actions = window.legal.actions
    if actions.discrete_count:
        rows = np.flatnonzero(rng.random(len(window)) < share)
        parts, own = rng.integers(actions.discrete_count, size=len(rows)), np.arange(len(rows))
        bounds, columns = window.legal.columns(rows)
        picked = columns[rng.integers(bounds[own, parts], bounds[own, parts + 1])]
        window.discrete[rows, parts] = picked - actions.offsets[parts]
