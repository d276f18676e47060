"""Standardising rows of features, and the moments of a batch of them."""

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import kernel


@kernel
def normalize(features: ndarray, constants: ndarray, first_category: int, out: ndarray) -> int:
    """Fill `out` by `Normalizer.constants`. Returns the first invalid row, or -1 if none is.

    Any columns beyond those of the constants are left alone.
    """
    least = constants[0]
    most = constants[1]
    shift = constants[2]
    scale = constants[3]
    clip = constants[4]
    for row in range(len(features)):
        values = features[row, : len(least)]
        inputs = out[row]
        is_valid = True
        for i in range(len(values)):
            value = values[i]
            is_valid &= (value >= least[i]) & (value <= most[i])
            inputs[i] = min(max((value - shift[i]) * scale[i], -clip[i]), clip[i])
        for i in range(first_category, len(values)):
            is_valid &= values[i] == np.floor(values[i])
        if not is_valid:
            return row
    return -1


@kernel
def normalize_items(features: ndarray, first_column: int, constants: ndarray, out: ndarray) -> None:
    """Standardise the candidates from `first_column` on, which all share these constants."""
    shift = constants[2]
    scale = constants[3]
    clip = constants[4]
    for row in range(len(features)):
        values = features[row, first_column:].reshape(-1, len(shift))
        inputs = out[row, first_column:].reshape(-1, len(shift))
        for item in range(len(values)):
            for i in range(len(shift)):
                inputs[item, i] = min(
                    max((values[item, i] - shift[i]) * scale[i], -clip[i]), clip[i]
                )


@kernel
def moments(features: ndarray, mean: ndarray, variance: ndarray) -> None:
    """Fill `mean` and `variance`, which must be zero, with those of each column."""
    for row in range(len(features)):
        for i in range(len(mean)):
            mean[i] += features[row, i]
    for i in range(len(mean)):
        mean[i] /= len(features)
    for row in range(len(features)):
        for i in range(len(mean)):
            variance[i] += (features[row, i] - mean[i]) ** 2
    for i in range(len(mean)):
        variance[i] /= len(features)
