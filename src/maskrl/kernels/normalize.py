"""Standardising rows of features, and the moments of a batch of them."""

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import kernel


@kernel
def normalize(features: ndarray, constants: ndarray, first_category: int, out: ndarray) -> int:
    """Fill `out` by `Normalizer.constants`. Returns the first invalid row, or -1 if none is."""
    least = constants[0]
    most = constants[1]
    shift = constants[2]
    scale = constants[3]
    clip = constants[4]
    for row in range(len(features)):
        values = features[row]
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
