"""Scans over a rollout's rewards. The rows of several slots may interleave in any order."""

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import kernel


@kernel
def gae(
    slots: ndarray,
    slot_count: int,
    rewards: ndarray,
    values: ndarray,
    stops: ndarray,
    final_values: ndarray,
    discounts: ndarray,
    gae_lambda: float,
    advantages: ndarray,
) -> None:
    """Fill `advantages`. Where a trajectory `stops`, the next value is in `final_values`."""
    next_value = np.zeros(slot_count)
    next_advantage = np.zeros(slot_count)
    for row in range(len(slots) - 1, -1, -1):
        slot = slots[row]
        if stops[row]:
            next_value[slot] = final_values[row]
            next_advantage[slot] = 0.0
        delta = rewards[row] + discounts[row] * next_value[slot] - values[row]
        advantage = delta + discounts[row] * gae_lambda * next_advantage[slot]
        advantages[row] = advantage
        next_advantage[slot] = advantage
        next_value[slot] = values[row]


@kernel
def discounted_squares(
    slots: ndarray, rewards: ndarray, dones: ndarray, discounts: ndarray, sums: ndarray
) -> float:
    """Carry each slot's discounted sum of rewards on in `sums`. Returns the sum of its squares."""
    squares = 0.0
    for row in range(len(slots)):
        total = sums[slots[row]] + rewards[row]
        squares += total * total
        sums[slots[row]] = 0.0 if dones[row] else discounts[row] * total
    return squares
