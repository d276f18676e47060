"""The gradient's norm and Adam's step, each in one pass over flat buffers."""

import math

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels.jit import kernel

BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-5

_NEGLIGIBLE = float32(1e-30)
"""Moments below this become 0. Those of an action that is never legal would otherwise decay into
subnormal floats, which are slow."""


@kernel
def norm(gradients: ndarray) -> float:
    total = float32(0)
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i]
    return math.sqrt(total)


@kernel
def norm_of_rows(gradients: ndarray, rows: ndarray) -> float:
    total = 0.0
    for row in rows:
        total += norm(gradients[row]) ** 2
    return math.sqrt(total)


@kernel
def step(
    weights: ndarray,
    gradients: ndarray,
    first: ndarray,
    second: ndarray,
    scale: float,
    step_size: float,
    correction: float,
) -> None:
    """Apply `scale` times the gradients, and zero them.

    `first` and `second` are the moments. `step_size` includes the first one's bias correction, and
    `correction` is that of the second one's root.
    """
    zero = float32(0)
    for i in range(len(weights)):
        gradient = gradients[i] * float32(scale)
        mean = float32(BETA1) * first[i] + float32(1 - BETA1) * gradient
        square = float32(BETA2) * second[i] + float32(1 - BETA2) * gradient * gradient
        denominator = np.sqrt(square) * float32(correction) + float32(EPSILON)
        weights[i] -= float32(step_size) * mean / denominator
        first[i] = mean if abs(mean) > _NEGLIGIBLE else zero
        second[i] = square if square > _NEGLIGIBLE else zero
        gradients[i] = zero


@kernel
def step_rows(
    weights: ndarray,
    gradients: ndarray,
    first: ndarray,
    second: ndarray,
    rows: ndarray,
    scale: float,
    step_size: float,
    correction: float,
) -> None:
    """Do as `step` to some rows of matrices."""
    for row in rows:
        step(weights[row], gradients[row], first[row], second[row], scale, step_size, correction)
