"""Conservative Q-learning (Kumar et al. 2020, arXiv:2006.04779) under masks.

- `CQL.learn` is the loop: an epoch over the log, then logging.
- `CQLLearner.update` is one epoch, which hands the log's transitions to the `QLearner`. The
  conservative term is in `q_loss`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from maskrl.algorithms.q_learning.learner import QLearner, joined_metrics, start_at_zero
from maskrl.algorithms.q_learning.settings import CQLSettings
from maskrl.buffers.offline import OfflineBuffer
from maskrl.buffers.replay import ReplayBuffer, Transitions
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics
from maskrl.training.data_parallel import Compute
from maskrl.training.early_stopping import EarlyStopping
from maskrl.training.log_statistics import LogStatistics
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.offline import EpochProgress, OfflineLearner, OfflineTrainer

_ROUND = 8
"""How many minibatches get their targets at once."""


class CQL(OfflineTrainer[CQLSettings]):
    """Conservative Q-learning from a log, under action masks.

    It lowers the Q-values of legal actions that the log did not take, and can piece together a
    better policy than any episode shows. It takes the same action spaces as `DQN`. Its result is an
    ordinary `Policy`, from which `DQN` or `PPO` can go on.

    Args:
        data, env, eval_env, mask, columns, skip_bad, normalized_actions: As for `MARWIL`.
        policies, init, env_config, eval_opponent, encoder, network: As for `MARWIL`.
        learners, cluster, device, seed, out, callbacks, progress: As for `MARWIL`.
        **settings: `alpha` and the others in docs/settings.md, or `maskrl clone --help`.
    """

    _algorithm = "CQL"
    _settings_class = CQLSettings
    _run_format = 5

    def learn(self, epochs: int | None = None) -> Self:
        """Train for this many more epochs. The default and saving are as for `MARWIL.learn`."""
        epochs, last_step = self._plan_epochs(epochs)
        with self._session(last_step):
            for epoch in range(1, epochs + 1):
                self._update(self._next_epoch())  # `CQLLearner.update` for each policy.
                if self._evaluate_log_save(is_last=epoch == epochs):
                    break
        return self

    def _make_learner(self, name: str, model: Model, saved_state: StateDict) -> OfflineLearner:
        settings = self._settings.for_policy(name)
        buffer = self._buffers[name]
        if not (self._factory.is_resumed or self._factory.is_pretrained(name)):
            warn_of = OddValueWarnings.for_policy(name, model.spec)
            statistics = LogStatistics(model, settings.gamma, warn_of)
            rewards = [statistics.add(x).rewards for x in buffer.windows(buffer.training)]
            statistics.finish()
            start_at_zero(model, np.concatenate(rewards))
        return CQLLearner(model, buffer, settings, self._compute)


class CQLLearner:
    """CQL's update for one policy."""

    def __init__(
        self, model: Model, buffer: OfflineBuffer, settings: CQLSettings, compute: Compute
    ) -> None:
        self.settings = settings
        self.q = QLearner(model, settings, conservative=settings.alpha, compute=compute)
        self.early_stopping = EarlyStopping(model, patience=None)
        self._buffer = buffer

    def update(self, epoch: EpochProgress, steps: int, rng: np.random.Generator) -> Metrics:
        """Pass over the training episodes once."""
        steps += epoch.steps_before
        rounds = []
        for transitions in self._transitions(rng.permutation(self._buffer.training), rng):
            rounds.append(self.q.learn_from(transitions, self.settings.scheduled(steps)["lr"]))
            steps += len(transitions.rewards)
            epoch.on_progress(steps)
        self.early_stopping.end_epoch(scores=None, is_best=True)
        return joined_metrics(rounds) | self._validate()

    def _transitions(self, segments: np.ndarray, rng: np.random.Generator) -> Iterator[Transitions]:
        """Yield each decision of these segments once, a round of minibatches at a time."""
        settings = self.settings
        for window in self._buffer.windows(segments):
            replay = ReplayBuffer.of(self.q.model.spec, window)
            size = min(_ROUND * settings.minibatch_size, replay.masks.block_rows)
            order = rng.permutation(len(window))
            for rows in np.array_split(order, math.ceil(len(order) / size)):
                yield replay.transitions(rows, settings.gamma, settings.n_step)

    def _validate(self) -> Metrics:
        q = self.q
        squares = []
        log_probs = []
        for x in self._transitions(self._buffer.validation, np.random.default_rng(0)):
            batch = q.as_minibatch(x.states, x.discrete)
            errors = q.q_values(batch) - x.rewards - x.discounts * q.next_values(x)
            squares.append(x.is_known * (errors / q.model.value_scale / q.temperature) ** 2)
            log_probs.append(q.model.engine.log_probs(batch))
        if not squares:
            return {}
        return {
            "validation/td_loss": float(np.concatenate(squares).mean()) / 2,
            "validation/log_likelihood": float(np.concatenate(log_probs).mean()),
        }

    def state_dict(self) -> StateDict:
        return self.q.state_dict() | add_prefix("early_stopping", self.early_stopping.state_dict())

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self.q.load_state_dict(state)
        self.early_stopping.load_state_dict(strip_prefix("early_stopping", state))
