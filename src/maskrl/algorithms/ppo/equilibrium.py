"""PPO towards an equilibrium, by magnetic mirror descent (Sokota et al. 2023, arXiv:2206.05825).

In a game with hidden information, plain self-play goes round in circles: each side keeps answering
the other's last habit. A KL term towards a fixed policy, the magnet, gives the game one stable
point. Whenever the magnet is replaced by the policy, that point moves nearer to an equilibrium.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.report.metrics import Metrics
from maskrl.training.statistics import updating_obs_statistics

if TYPE_CHECKING:
    from maskrl.algorithms.ppo.ppo import PPOLearner

_MAX_LOG_RATIO = 5.0
"""Log-ratios to the magnet are clipped here, so that no single row dominates."""


class EquilibriumLearner:
    """A learner that runs a `PPOLearner`'s steps, with the KL from a magnet in its advantages."""

    def __init__(self, ppo: "PPOLearner") -> None:
        self._ppo = ppo
        self._magnet = copy.deepcopy(ppo.model)
        self._replaced_at = 0

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Metrics:
        ppo = self._ppo
        settings = ppo.settings
        if steps >= self._replaced_at + settings.magnet_every:
            self._magnet.set_weights(ppo.model.get_weights())
            self._replaced_at = steps

        with updating_obs_statistics(ppo.model, rollout, ppo.minibatches, ppo.warn_of) as rollout:
            minibatches = ppo.minibatches(rollout)
            rollout = ppo.update_reward_scale(rollout)
            targets = ppo.compute_targets(rollout, ppo.predict_values(rollout, minibatches.inputs))
            # The policy gradient of this log-ratio is the gradient of the KL.
            log_ratios = targets.old_log_probs - minibatches.log_probs(self._magnet.engine)
            penalties = settings.magnet_coef * log_ratios.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
            targets = targets._replace(advantages=targets.advantages - penalties)
            metrics = ppo.optimize(minibatches, targets, steps, rng)
        metrics["magnet_kl"] = float(log_ratios.mean())
        return metrics | ppo.extra_metrics(rollout, targets, steps)

    def state_dict(self) -> StateDict:
        state = self._magnet.get_parameters() | {"replaced_at": np.array(self._replaced_at)}
        return self._ppo.state_dict() | add_prefix("magnet", state)

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._ppo.load_state_dict(state)
        own = strip_prefix("magnet", state)
        self._magnet.set_parameters(own)
        self._replaced_at = int(own["replaced_at"].item())
