"""Deep Q-learning (Mnih et al. 2015) under masks: double, dueling, and with n-step targets.

- `DQN.learn` is the loop: collect epsilon-greedily, update, log.
- `DQNLearner.update` stores the rollout, and hands transitions from the buffer to the `QLearner`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from maskrl.algorithms.q_learning.learner import QLearner, joined_metrics, start_at_zero
from maskrl.algorithms.q_learning.settings import FINE_TUNING_DEFAULTS, DQNSettings
from maskrl.buffers.replay import MOST_SAVED_BYTES, ReplayBuffer, default_capacity
from maskrl.buffers.rollout import Rollout
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics
from maskrl.training.data_parallel import Compute
from maskrl.training.learner import Learner
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.online import OnlineTrainer
from maskrl.training.statistics import OptionCounts, update_obs_statistics
from maskrl.validation import whole_number

_MOST_TRANSITIONS = 1_000_000
_ROUND = 16
"""How many minibatches get their targets at once."""


class DQN(OnlineTrainer[DQNSettings]):
    """Deep Q-learning under action masks.

    The action has to be one discrete choice, or several that a joint mask or `candidates` covers.
    The result is an ordinary `Policy`. Its greedy action has the highest Q-value.

    Args:
        env, env_config, eval_env, eval_opponent, mask, encoder, policies, frozen: As for `PPO`.
        network: As for `PPO`. Its logits become advantages, in units of `temperature`.
        init: A `Policy` or `Team` to go on from, or its folder: of `CQL`, or of any other trainer.
        workers, learners, cluster, device, seed, out, callbacks, progress: As for `PPO`.
        **settings: See docs/settings.md, or `maskrl train --help`.
    """

    _algorithm = "DQN"
    _settings_class = DQNSettings
    _run_format = 5

    def learn(self, steps: int) -> Self:
        """Train for this many more decisions, rounded up to whole rollouts. Saves as `PPO` does."""
        last_step = self.steps + whole_number("steps", steps, 0)
        with self._session(last_step):
            while self.steps < last_step:
                rollouts = self._collect()  # One for each policy, epsilon-greedily.
                self._update(rollouts)  # `DQNLearner.update` on each.
                if self._evaluate_log_save(is_last=self.steps >= last_step):
                    break
        return self

    def _make_learner(self, name: str, model: Model, saved_state: StateDict) -> Learner:
        settings = self._settings.for_policy(name)
        model.epsilon = settings.epsilon_at(self.steps)
        warn_of = OddValueWarnings.for_policy(name, model.spec)
        return DQNLearner(
            model, settings, warn_of, self._factory.is_pretrained(name), self._compute
        )

    def _defaults_for_policies(self) -> Mapping[str, Any]:
        return FINE_TUNING_DEFAULTS if self._factory.initial.policies else {}


class DQNLearner:
    """DQN's update for one policy."""

    def __init__(
        self,
        model: Model,
        settings: DQNSettings,
        warn_of: OddValueWarnings,
        is_pretrained: bool,
        compute: Compute,
    ) -> None:
        self.model = model
        self.settings = settings
        self.q = QLearner(model, settings, compute=compute)
        capacity = settings.buffer_size or default_capacity(model.spec, _MOST_TRANSITIONS)
        self.replay = ReplayBuffer(model.spec, capacity)
        self._warn_of = warn_of
        self._is_pretrained = is_pretrained
        """If so, observation statistics stay as they are, since moving them moves the policy."""
        self._option_counts = OptionCounts(model.spec.actions)

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Metrics:
        """Store a rollout that began after `steps` steps, and learn from the buffer."""
        model = self.model
        settings = self.settings
        if not self._is_pretrained:
            update_obs_statistics(model, rollout, self._warn_of, settings.gamma)
        self.replay.add(rollout)

        metrics = {"epsilon": model.epsilon, "buffer": self.replay.size}
        if steps + len(rollout) >= settings.warmup_steps:
            minibatches = math.ceil(settings.replay_ratio * len(rollout) / settings.minibatch_size)
            metrics |= self._learn(minibatches, settings.scheduled(steps)["lr"], rng)
        model.epsilon = settings.epsilon_at(steps + len(rollout))
        self._option_counts.add(rollout)
        return metrics

    def _learn(self, minibatches: int, lr: float, rng: np.random.Generator) -> Metrics:
        settings = self.settings
        size = settings.minibatch_size
        at_once = min(_ROUND, max(self.replay.masks.block_rows // size, 1))
        rounds = []
        for done in range(0, minibatches, at_once):
            rows = self.replay.sample(size * min(at_once, minibatches - done), rng)
            transitions = self.replay.transitions(rows, settings.gamma, settings.n_step)
            if not (self.q.optimizer.steps or self._is_pretrained):
                start_at_zero(self.model, transitions.rewards)
            rounds.append(self.q.learn_from(transitions, lr))
        return joined_metrics(rounds)

    def back_up(self) -> Callable[[], None]:
        """Return a function that undoes an update, without a copy of the buffer."""
        undo_adding = self.replay.back_up()
        undo_learning = self.q.back_up()

        def roll_back() -> None:
            undo_learning()
            undo_adding()

        return roll_back

    def state_dict(self) -> StateDict:
        return {
            "is_pretrained": np.array(self._is_pretrained),
            **self.q.state_dict(),
            **self._option_counts.state_dict(),
            **add_prefix("replay", self.replay.state_dict(MOST_SAVED_BYTES)),
        }

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._is_pretrained = bool(state["is_pretrained"].item())
        self.q.load_state_dict(state)
        self._option_counts.load_state_dict(state)
        self.replay.load_state_dict(strip_prefix("replay", state))
