"""MARWIL and behaviour cloning, from top to bottom.

MARWIL is from Wang et al. (2018), "Exponentially Weighted Imitation Learning for Batched
Historical Data". It maximises the likelihood of a log's actions, the better ones most.

- `MARWIL.learn` is the loop: an epoch over the log, then validation and logging.
- `MARWILLearner.update` is one epoch: returns, then minibatches.
- `marwil_loss` is the loss. The CPU engine runs `marwil_loss_derivative` in its place.

Masks do not appear here. The buffer stores what was legal in each decision, and the engine leaves
all else out of the log-probabilities and entropies that the loss sees.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from maskrl.algorithms.marwil.preparation import (
    init_from_log,
    smooth_labels,
    with_rewards_pulled_in,
    with_rnn_states,
)
from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.buffers.minibatches import MinibatchSampler
from maskrl.buffers.offline import OfflineBuffer
from maskrl.buffers.rollout import Rollout, Values
from maskrl.engine.base import PolicyOutputs
from maskrl.errors import SettingsError
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics
from maskrl.training.data_parallel import IN_PROCESS, Compute
from maskrl.training.early_stopping import EarlyStopping
from maskrl.training.learner import check_step_is_finite, check_weights_are_finite
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.offline import EpochProgress, OfflineLearner, OfflineTrainer
from maskrl.training.optimizer import Adam
from maskrl.training.returns import generalized_advantages
from maskrl.training.saved_run import SavedRun

_VALIDATION_BATCH = 1024
_MAX_ADVANTAGE = 10.0
"""In the running mean square, an advantage counts as no more than this many times its root."""


class MARWIL(OfflineTrainer[MARWILSettings]):
    """MARWIL: imitation of a log's actions under their masks, weighted by their advantages.

    After `learn`, `policy` has the weights of the epoch that was best on held-out episodes.

    Args:
        data: A `Dataset`, or anything that `read_dataset` takes.
        env: Where to evaluate as training goes. If `data` is yet to be read, it gives the spaces.
        eval_env: Where to evaluate, if not in `env`.
        mask: Where the mask is in the log; or, for a `Dataset`, where the policy is to read it.
        columns, skip_bad, normalized_actions: As for `read_dataset`.
        policies: With several agents, which policy learns from each. Default: as logged.
        init: A policy or team to go on from, or its folder.
        env_config, eval_opponent, rule, encoder, network: As for `PPO`.
        learners, cluster, device, seed, out, progress: As for `PPO`.
        callbacks: As for `PPO`. `on_update` follows each epoch; the rest run in evaluations.
        **settings: `beta` and the others in docs/settings.md, or `maskrl clone --help`.
    """

    _algorithm = "MARWIL"
    _settings_class = MARWILSettings

    def learn(self, epochs: int | None = None) -> Self:
        """Train for this many more epochs over the log, or until validation stops improving.

        By default that is enough for 3 million steps, but from 3 to 200 epochs; or in a resumed
        run, those that an interrupted call has left. Saves under `out` as it goes, at the end, and
        on Ctrl-C, which drops the epoch that it interrupts.
        """
        epochs, last_step = self._plan_epochs(epochs)
        with self._session(last_step):
            for epoch in range(1, epochs + 1):
                self._update(self._next_epoch())  # `MARWILLearner.update` for each policy.
                if self._evaluate_log_save(is_last=epoch == epochs):
                    break
        return self

    def _make_learner(self, name: str, model: Model, saved_state: StateDict) -> OfflineLearner:
        settings = self._settings.for_policy(name)
        buffer = self._buffers[name]
        warn_of = OddValueWarnings.for_policy(name, model.spec)
        if not (self._factory.is_resumed or self._factory.is_pretrained(name)):
            init_from_log(model, buffer.windows(buffer.training), settings, warn_of)
        return MARWILLearner(model, buffer, settings, warn_of, self._compute)


class BC(MARWIL):
    """Behaviour cloning: `MARWIL` with `beta=0`, so every logged action counts the same.

    It takes the arguments of `MARWIL`, and needs no rewards in the log.
    """

    @classmethod
    def _parse_settings(cls, values: Mapping[str, Any]) -> MARWILSettings:
        if values.get("beta"):
            raise SettingsError("BC has no beta. Use MARWIL to weigh actions by their advantage.")
        return MARWILSettings.from_dict({**values, "beta": 0.0})

    @classmethod
    def _check_resumable(cls, saved: SavedRun) -> None:
        with saved.reading():
            beta = saved.document["settings"]["beta"]
        if beta:
            raise SettingsError(f"This run has beta={beta:g}. Continue it with MARWIL.resume.")


class MARWILCoefficients(NamedTuple):
    """The constants of `marwil_loss`."""

    value: float
    entropy: float


class MARWILLearner:
    """MARWIL's update for one policy."""

    def __init__(
        self,
        model: Model,
        buffer: OfflineBuffer,
        settings: MARWILSettings,
        warn_of: OddValueWarnings,
        compute: Compute = IN_PROCESS,
    ) -> None:
        self.model = model
        self.settings = settings
        self.optimizer = Adam(model.network, fused=model.fast)
        self.early_stopping = EarlyStopping(model, settings.patience)
        self._buffer = buffer
        self._warn_of = warn_of
        self._compute = compute
        self._weights = AdvantageWeights(settings)
        default_size = min(max(buffer.training_steps // 32, 16), 256)
        self._minibatch_size = settings.minibatch_size or default_size
        # BC's critic is there for fine-tuning, and must not pull on layers that the actor uses.
        has_own_critic = model.network.has_separate_critic()
        trains_critic = buffer.has_rewards and (settings.beta > 0 or has_own_critic)
        value_coef = settings.value_coef if trains_critic else 0.0
        self._coefficients = MARWILCoefficients(value_coef, settings.entropy_coef)

    def update(self, epoch: EpochProgress, steps: int, rng: np.random.Generator) -> Metrics:
        """Pass over the training episodes once, and judge the result on those held out."""
        metrics = self._train(steps + epoch.steps_before, rng, epoch.on_progress)
        return metrics | self._validate()

    def _train(
        self, steps: int, rng: np.random.Generator, report: Callable[[int], None]
    ) -> Metrics:
        model = self.model
        settings = self.settings
        log_std = model.network.log_std.detach()
        totals: dict[str, float] = {}
        gradient_norms = []
        rows_as_logged = 0
        loss = partial(marwil_loss, self._coefficients, self._weights)
        derivative = partial(marwil_loss_derivative, self._coefficients, self._weights)

        self.optimizer.zero_grad()
        for window in self._buffer.windows(rng.permutation(self._buffer.training)):
            is_as_logged = smooth_labels(window, settings.label_smoothing, rng)
            minibatches, returns = self._with_returns(window, self._minibatch_size)
            targets = np.stack([returns, is_as_logged], 1, dtype=np.float32)
            rows_as_logged += int(is_as_logged.sum())
            for minibatch in minibatches.epoch(rng):
                size = len(minibatch.rows)
                if not self._weights.mean_square:
                    values = model.engine.outputs(minibatch).values
                    self._weights.start_from(returns[minibatch.rows] - values)
                metrics = self._compute.backpropagate(model, minibatch, targets, loss, derivative)
                self._weights.move_towards(metrics.pop("advantage_square"))

                lr = settings.scheduled(steps)["lr"]
                gradient_norm = self.optimizer.step(minibatch, lr, settings.max_grad_norm)
                check_step_is_finite(model, minibatch, gradient_norm, metrics)
                if model.spec.actions.continuous_count and model.network.log_std.requires_grad:
                    log_std.clamp_(min=settings.min_log_std)

                gradient_norms.append(gradient_norm)
                for name, value in metrics.items():
                    totals[name] = totals.get(name, 0.0) + size * value
                steps += size
                report(steps)

        check_weights_are_finite(model, minibatches)
        log_likelihood = totals.pop("log_likelihood")
        means = {name: total / self._buffer.training_steps for name, total in totals.items()}
        if rows_as_logged:
            means["log_likelihood"] = log_likelihood / rows_as_logged
        return means | {
            "advantage_norm": self._weights.norm * model.value_scale,
            "gradient_norm": sum(gradient_norms) / len(gradient_norms),
            "minibatches": len(gradient_norms),
            "lr": lr,
        }

    def _with_returns(self, window: Rollout, size: int) -> tuple[MinibatchSampler, np.ndarray]:
        """Return a window's minibatches, and each row's return by the critic as it is now."""
        model = self.model
        settings = self.settings
        return_squares = self._buffer.training_steps * model.value_scale**2
        window = with_rewards_pulled_in(window, settings.gamma, return_squares, self._warn_of)
        inputs = model.normalizer.apply(window.features)
        if model.network.rnn_state_size:
            window = with_rnn_states(model, window, inputs)

        values = np.zeros(len(window), np.float32)  # With a lambda of 1, they cancel out.
        if settings.gae_lambda < 1:
            values = model.engine.values(inputs, window.rnn_states)
        bootstrap_inputs = model.normalizer.apply(window.bootstrap_features)
        bootstrap = model.engine.values(bootstrap_inputs, window.bootstrap_rnn_states)
        rewards = window.rewards / model.value_scale
        returns = values + generalized_advantages(
            window, rewards, Values(values, bootstrap), settings.gamma, settings.gae_lambda
        )
        minibatches = MinibatchSampler(window, inputs, size, settings.memory_steps)
        return minibatches, returns.astype(np.float32)

    def _validate(self) -> Metrics:
        """Score the held-out episodes, and see whether this epoch is the best.

        The weights of actions move with the critic, so the best epoch so far is judged anew.
        """
        early_stopping = self.early_stopping
        if not len(self._buffer.validation):
            early_stopping.end_epoch(scores=None, is_best=True)
            return {}
        log_probs, advantages = np.concatenate(list(self._score_held_out()), 1)
        weights = self._weights.weigh(advantages)
        best_log_probs = early_stopping.best_scores
        is_best = best_log_probs is None or weights @ (log_probs - best_log_probs) > 0
        early_stopping.end_epoch(log_probs, bool(is_best))
        return {
            "validation/policy_loss": -float(np.mean(weights * log_probs)),
            "validation/value_loss": float(np.mean(advantages**2)),
            "validation/log_likelihood": float(log_probs.mean()),
            "best_epoch": early_stopping.best_epoch,
        }

    def _score_held_out(self) -> Iterator[np.ndarray]:
        """Yield log-probabilities above advantages, with the rows in the same order each time."""
        engine = self.model.engine
        for window in self._buffer.windows(self._buffer.validation):
            minibatches, returns = self._with_returns(window, _VALIDATION_BATCH)
            for batch in minibatches.epoch(np.random.default_rng(0)):
                advantages = returns[batch.rows] - engine.values(batch.inputs, batch.rnn_states)
                yield np.stack([engine.log_probs(batch), advantages])

    def state_dict(self) -> StateDict:
        state = add_prefix("adam", self.optimizer.state_dict())
        state |= add_prefix("early_stopping", self.early_stopping.state_dict())
        if self._weights.mean_square is not None:
            state["advantage_mean_square"] = np.array(self._weights.mean_square)
        return state

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self.optimizer.load_state_dict(strip_prefix("adam", state))
        self.early_stopping.load_state_dict(strip_prefix("early_stopping", state))
        mean_square = state.get("advantage_mean_square")
        self._weights.mean_square = None if mean_square is None else mean_square.item()


class AdvantageWeights:
    """How much each action counts: min(exp(beta A / c), max_weight).

    c is the running root mean square of the advantages A, which starts from the first minibatch.
    It moves after each minibatch and not during one, so the loss is the same however that is split.
    """

    def __init__(self, settings: MARWILSettings) -> None:
        self._beta = settings.beta
        self._max_weight = settings.max_weight
        self._rate = settings.advantage_norm_rate
        self.mean_square: float | None = None

    @property
    def norm(self) -> float:
        return math.sqrt(self.mean_square or 0.0)

    def weigh(self, advantages: np.ndarray) -> np.ndarray:
        exponents = advantages * (self._beta / (self.norm + 1e-8))
        return np.exp(np.minimum(exponents, math.log(self._max_weight)))

    def bounded_mean_square(self, advantages: np.ndarray) -> float:
        """Return the mean square of these advantages, with the largest capped.

        A few huge advantages would otherwise set c, and make all others count the same.
        """
        most = _MAX_ADVANTAGE**2 * (self.mean_square or 0.0)
        return float(np.minimum(advantages * advantages, most).sum()) / len(advantages)

    def start_from(self, advantages: np.ndarray) -> None:
        squares = np.sort(advantages * advantages)
        without_largest = squares[: max(len(squares) * 99 // 100, 1)]
        self.mean_square = float(without_largest.mean())
        self.mean_square = self.bounded_mean_square(advantages)

    def move_towards(self, mean_square: float) -> None:
        assert self.mean_square is not None
        self.mean_square += self._rate * (mean_square - self.mean_square)


def marwil_loss(
    coef: MARWILCoefficients, w: AdvantageWeights, new: PolicyOutputs[Tensor], targets: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute MARWIL's loss on a minibatch, and the means to log.

    With A = R - V, it is the mean of

        -w(A) log pi(a | s) + c_v A^2 - c_h H,

    where no gradient flows through the weight w. Each row of `targets` is R, and whether the action
    is as it was logged. Those that smoothing has swapped count as 0 in `log_likelihood`.

    A change here needs the same change in `marwil_loss_derivative`.
    """
    returns, is_as_logged = targets.T
    advantages = returns - new.values
    fixed_advantages = advantages.detach().cpu().numpy()
    weights = returns.new_tensor(w.weigh(fixed_advantages))
    policy_loss = -(weights * new.log_probs).mean()
    value_loss = advantages.square().mean()
    entropy = new.entropies.mean()
    return policy_loss + coef.value * value_loss - coef.entropy * entropy, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "log_likelihood": (is_as_logged * new.log_probs).mean(),
        "advantage_square": returns.new_tensor(w.bounded_mean_square(fixed_advantages)),
    }


def marwil_loss_derivative(
    coef: MARWILCoefficients,
    w: AdvantageWeights,
    new: PolicyOutputs[np.ndarray],
    targets: np.ndarray,
) -> tuple[PolicyOutputs[np.ndarray], Metrics]:
    """Differentiate `marwil_loss` by hand, which saves the CPU engine the cost of autograd.

    Tests hold the two equal.
    """
    returns, is_as_logged = targets.T
    share = 1 / len(returns)
    advantages = returns - new.values
    weights = w.weigh(advantages)
    gradients = PolicyOutputs(
        log_probs=weights * -share,
        entropies=np.full_like(new.entropies, -share * coef.entropy),
        values=advantages * (-2 * share * coef.value),
    )
    return gradients, {
        "policy_loss": -share * float(weights @ new.log_probs),
        "value_loss": share * float(advantages @ advantages),
        "entropy": share * float(new.entropies.sum()),
        "log_likelihood": share * float(is_as_logged @ new.log_probs),
        "advantage_square": w.bounded_mean_square(advantages),
    }
