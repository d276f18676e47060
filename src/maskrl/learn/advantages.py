"""From a rollout's rewards to advantages. Rows of several seats may interleave in any order."""

import math

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import kernel
from maskrl.rollout.rollout import Rollout


def generalized_advantages(
    rollout: Rollout,
    rewards: ndarray,
    values: ndarray,
    bootstrap_values: ndarray,
    gamma: float,
    lam: float,
) -> ndarray:
    """GAE (Schulman et al. 2016, arXiv:1506.02438): A_t = d_t + gamma lam A_t+1.

    d_t = r_t + gamma V_t+1 - V_t, where V_t+1 is 0 after termination, and the value of the final
    observation where the trajectory was only cut.
    """
    stops, final_values = rollout.ended.copy(), np.zeros(len(rollout))
    stops[rollout.bootstrap_rows], final_values[rollout.bootstrap_rows] = True, bootstrap_values
    advantages = np.empty(len(rollout))
    slots = rollout.slots, int(rollout.slots.max()) + 1
    _backwards(*slots, rewards, values, stops, final_values, gamma, lam, advantages)
    return advantages


class ReturnScale:
    """The root mean square of discounted sums of rewards, over the whole run.

    Unlike their standard deviation, it is not near 0 when every reward is the same.
    """

    def __init__(self, count: float = 0.0, mean_square: float = 0.0) -> None:
        self.count, self.mean_square = count, mean_square
        self._sums = np.zeros(0)

    @property
    def value(self) -> float:
        return math.sqrt(self.mean_square) or 1.0

    def update(self, rollout: Rollout, gamma: float) -> None:
        missing = max(int(rollout.slots.max()) + 1 - len(self._sums), 0)
        self._sums = np.concatenate([self._sums, np.zeros(missing)])
        squares = _forwards(rollout.slots, rollout.rewards, rollout.ended, gamma, self._sums)
        self.count += len(rollout)
        self.mean_square += (squares - len(rollout) * self.mean_square) / self.count


@kernel
def _backwards(
    slots: ndarray,
    seat_count: int,
    rewards: ndarray,
    values: ndarray,
    stops: ndarray,
    final_values: ndarray,
    gamma: float,
    lam: float,
    advantages: ndarray,
) -> None:
    next_value, next_advantage = np.zeros(seat_count), np.zeros(seat_count)
    for row in range(len(slots) - 1, -1, -1):
        slot = slots[row]
        if stops[row]:
            next_value[slot], next_advantage[slot] = final_values[row], 0.0
        delta = rewards[row] + gamma * next_value[slot] - values[row]
        advantages[row] = next_advantage[slot] = delta + gamma * lam * next_advantage[slot]
        next_value[slot] = values[row]


@kernel
def _forwards(
    slots: ndarray, rewards: ndarray, ended: ndarray, gamma: float, sums: ndarray
) -> float:
    squares = 0.0
    for row in range(len(slots)):
        total = gamma * sums[slots[row]] + rewards[row]
        squares += total * total
        sums[slots[row]] = 0.0 if ended[row] else total
    return squares
