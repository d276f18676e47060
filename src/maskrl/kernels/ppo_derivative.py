"""The derivative of PPO's loss, worked out by hand. `algorithms/ppo/ppo.py` defines the loss."""

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import kernel

MAX_LOG_RATIO = 20.0
"""A ratio past e**20 is held there, so that neither it nor its gradient overflows."""

METRICS = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")
"""The means that `differentiate` reports, in order."""


@kernel
def differentiate(
    log_probs: ndarray,
    entropies: ndarray,
    values: ndarray,
    targets: ndarray,
    clip: float,
    value_clip: float,
    value_coef: float,
    entropy_coef: float,
    kl_coef: float,
    metrics: ndarray,
) -> None:
    """Overwrite the first three arrays with the loss's gradient at them, and fill `metrics`.

    `targets` has a row for each decision: old log-probability, old value, advantage and return.
    """
    share = 1 / len(targets)
    metrics[:] = 0
    for i in range(len(targets)):
        old_log_prob = targets[i, 0]
        old_value = targets[i, 1]
        advantage = targets[i, 2]
        value_target = targets[i, 3]

        raw_log_ratio = log_probs[i] - old_log_prob
        log_ratio = MAX_LOG_RATIO if raw_log_ratio > MAX_LOG_RATIO else raw_log_ratio
        ratio = np.exp(log_ratio)
        clipped_ratio = min(max(ratio, 1 - clip), 1 + clip)
        is_clipped = clipped_ratio * advantage < ratio * advantage

        error = values[i] - value_target
        clipped_value = min(max(values[i], old_value - value_clip), old_value + value_clip)
        clipped_error = clipped_value - value_target
        has_moved_far = abs(values[i] - old_value) > value_clip
        is_value_clipped = has_moved_far and abs(clipped_error) > abs(error)

        metrics[0] -= share * advantage * (clipped_ratio if is_clipped else ratio)
        metrics[1] += share * (clipped_error if is_value_clipped else error) ** 2
        metrics[2] += share * entropies[i]
        metrics[3] += share * (ratio - 1 - log_ratio)
        metrics[4] += share * (clipped_ratio != ratio)

        slope = kl_coef * (ratio - 1) - (0.0 if is_clipped else ratio * advantage)
        log_probs[i] = 0.0 if raw_log_ratio > MAX_LOG_RATIO else share * slope
        entropies[i] = -share * entropy_coef
        values[i] = 0.0 if is_value_clipped else share * value_coef * 2 * error
