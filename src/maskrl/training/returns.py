"""From a rollout's rewards to advantages, and the scale that rewards are divided by."""

import math

import numpy as np

from maskrl.buffers.rollout import Rollout, Values
from maskrl.kernels import returns


def generalized_advantages(
    rollout: Rollout, rewards: np.ndarray, values: Values, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Compute GAE (Schulman et al. 2016, arXiv:1506.02438): A_t = d_t + gamma lambda A_t+1.

    d_t = r_t + gamma V_t+1 - V_t. V_t+1 is 0 after termination, and the bootstrap value where a
    trajectory was truncated or the rollout was full.
    """
    stops = rollout.dones.copy()
    stops[rollout.bootstrap_rows] = True
    final_values = np.zeros(len(rollout))
    final_values[rollout.bootstrap_rows] = values.bootstrap
    advantages = np.empty(len(rollout))
    returns.gae(
        rollout.slots,
        int(rollout.slots.max()) + 1,
        rewards,
        values.decisions,
        stops,
        final_values,
        gamma,
        gae_lambda,
        advantages,
    )
    return advantages


class RewardNormalizer:
    """The root mean square of discounted sums of rewards, over the whole run.

    Unlike their standard deviation, it is not near 0 when every reward is the same.
    """

    def __init__(self) -> None:
        self.count = 0.0
        self.mean_square = 0.0
        self._sums = np.zeros(0)
        """Each slot's discounted sum, in the episode that it is in."""

    @property
    def scale(self) -> float:
        return math.sqrt(self.mean_square) or 1.0

    def update(self, rollout: Rollout, gamma: float) -> None:
        new_slots = max(int(rollout.slots.max()) + 1 - len(self._sums), 0)
        self._sums = np.concatenate([self._sums, np.zeros(new_slots)])
        squares = returns.discounted_squares(
            rollout.slots, rollout.rewards, rollout.dones, gamma, self._sums
        )
        self.count += len(rollout)
        self.mean_square += (squares - len(rollout) * self.mean_square) / self.count
