"""PPO's loss as a pure function, and the same with its gradients as a CPU kernel."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from maskrl.kernels.jit import kernel

Array = TypeVar("Array", Tensor, ndarray)

REPORTED = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")
LARGEST_LOG_RATIO = 20.0
"""A ratio past e**20 is held there, so that neither it nor its gradient overflows."""


class Coefficients(NamedTuple):
    clip: float
    value_clip: float
    """Infinite for none."""
    value: float
    entropy: float
    kl: float


class Targets(NamedTuple, Generic[Array]):
    """What the rollout says about each decision."""

    log_probs: Array
    values: Array
    advantages: Array
    returns: Array


def ppo_loss(
    log_probs: Tensor, entropies: Tensor, values: Tensor, old: Targets[Tensor], c: Coefficients
) -> tuple[Tensor, Tensor]:
    """(the loss, the means named in `REPORTED`), after Schulman et al. (2017), arXiv:1707.06347.

    With r the ratio of the whole action's new probability to its old one, the loss is the mean of

        -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_v (V - R)^2 - c_h H + c_kl (r - 1 - log r),

    where the last bracket is an unbiased, non-negative estimate of KL(old, new). With a value
    clip, the squared error is the larger of V's and that of V held near its old value.
    """
    log_ratio = (log_probs - old.log_probs).clamp(max=LARGEST_LOG_RATIO)
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - c.clip, 1 + c.clip)
    policy = -torch.minimum(ratio * old.advantages, clipped * old.advantages)
    held = values.clamp(old.values - c.value_clip, old.values + c.value_clip)
    value = torch.maximum((values - old.returns) ** 2, (held - old.returns) ** 2)
    kl = ratio - 1 - log_ratio
    loss = (policy + c.value * value - c.entropy * entropies + c.kl * kl).mean()
    reported = torch.stack([policy, value, entropies, kl, (clipped != ratio).to(kl.dtype)])
    return loss, reported.detach().mean(1)


@kernel
def ppo_gradients(
    log_probs: ndarray,
    entropies: ndarray,
    values: ndarray,
    old: ndarray,
    clip: float,
    value_clip: float,
    value_coef: float,
    entropy_coef: float,
    kl_coef: float,
    reported: ndarray,
) -> None:
    """Overwrite the first three with the gradient of `ppo_loss` at them, and fill `reported`.

    `old` has a row for each decision, with the columns of `Targets`.
    """
    share = 1 / len(old)
    reported[:] = 0
    for i in range(len(old)):
        old_log_prob, old_value, advantage, target = old[i, 0], old[i, 1], old[i, 2], old[i, 3]
        unheld = log_probs[i] - old_log_prob
        log_ratio = LARGEST_LOG_RATIO if unheld > LARGEST_LOG_RATIO else unheld
        ratio = np.exp(log_ratio)
        clipped = min(max(ratio, 1 - clip), 1 + clip)
        is_clipped = clipped * advantage < ratio * advantage
        error = values[i] - target
        held_error = min(max(values[i], old_value - value_clip), old_value + value_clip) - target
        is_held = abs(values[i] - old_value) > value_clip and abs(held_error) > abs(error)

        reported[0] -= share * advantage * (clipped if is_clipped else ratio)
        reported[1] += share * (held_error if is_held else error) ** 2
        reported[2] += share * entropies[i]
        reported[3] += share * (ratio - 1 - log_ratio)
        reported[4] += share * (clipped != ratio)

        slope = kl_coef * (ratio - 1) - (0.0 if is_clipped else ratio * advantage)
        log_probs[i] = 0.0 if unheld > LARGEST_LOG_RATIO else share * slope
        entropies[i] = -share * entropy_coef
        values[i] = 0.0 if is_held else share * value_coef * 2 * error
