"""`SquashedGaussian` of `networks/distributions.py`, for continuous parts that rules have bounded.

`score` and `score_backward` do for these parts what their namesakes in `masked_head` do.
"""

import math

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels.jit import inner, kernel
from maskrl.kernels.masked_head import HALF_LOG_TAU

_EDGE = float32(1e-6)
_FLOAT32_EPS = float32(2.0**-23)
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
_WEIGHTS /= _WEIGHTS.sum()


@inner
def value_at(z: float32, low: float32, high: float32) -> float32:
    """Return the value that a draw of the Gaussian stands for."""
    value = z
    if _is_squashed(low, high):
        value = low + (high - low) * float32(1 / (1 + math.exp(-2.0 * z)))
        value = min(max(value, low + abs(low) * _FLOAT32_EPS), high - abs(high) * _FLOAT32_EPS)
    return min(max(value, low), high)


@inner
def log_density(
    value: float32, mean: float32, log_std: float32, low: float32, high: float32
) -> float:
    if low == high:
        return 0.0
    z = _unsquashed(value, low, high)
    total = float(-0.5 * ((z - mean) * math.exp(-log_std)) ** 2 - log_std - HALF_LOG_TAU)
    return total - _log_slope(z, high - low) if _is_squashed(low, high) else total


@kernel
def score(
    outputs: ndarray,
    segments: ndarray,
    log_std: ndarray,
    bounds: ndarray,
    continuous: ndarray,
    log_prob: ndarray,
    entropy: ndarray,
) -> None:
    """Add the continuous parts' terms to each row's log-probability and entropy."""
    for row in range(len(segments)):
        for i in range(len(log_std)):
            low, high = bounds[row, i, 0], bounds[row, i, 1]
            mean = outputs[segments[row, -2] + i]
            log_prob[row] += log_density(continuous[row, i], mean, log_std[i], low, high)
            total = 0.0 if low == high else log_std[i] + 0.5 + HALF_LOG_TAU
            if _is_squashed(low, high):
                std = math.exp(log_std[i])
                for k in range(len(_NODES)):
                    total += _WEIGHTS[k] * _log_slope(mean + _NODES[k] * std, high - low)
            entropy[row] += total


@kernel
def score_backward(
    outputs: ndarray,
    segments: ndarray,
    log_std: ndarray,
    bounds: ndarray,
    continuous: ndarray,
    d_log_prob: ndarray,
    d_entropy: ndarray,
    d_log_std: ndarray,
) -> None:
    """Overwrite the means with their gradients, and add to `d_log_std`."""
    for row in range(len(segments)):
        for i in range(len(log_std)):
            low, high = bounds[row, i, 0], bounds[row, i, 1]
            place = segments[row, -2] + i
            if low == high:
                outputs[place] = 0
                continue
            mean = outputs[place]
            std = math.exp(log_std[i])
            deviation = (_unsquashed(continuous[row, i], low, high) - mean) / std
            by_mean = d_log_prob[row] * deviation / std
            by_log_std = d_log_prob[row] * (deviation**2 - 1) + d_entropy[row]
            for k in range(len(_NODES) if _is_squashed(low, high) else 0):
                # The derivative of `_log_slope` is -2 tanh z.
                slope = d_entropy[row] * _WEIGHTS[k] * -2 * math.tanh(mean + _NODES[k] * std)
                by_mean += slope
                by_log_std += slope * _NODES[k] * std
            outputs[place] = by_mean
            d_log_std[i] += by_log_std


@inner
def _is_squashed(low: float32, high: float32) -> bool:
    return bool(low != high and low > -np.inf)


@inner
def _unsquashed(value: float32, low: float32, high: float32) -> float:
    if not _is_squashed(low, high):
        return float(value)
    share = min(max((value - low) / (high - low), _EDGE), float32(1) - _EDGE)
    return math.log(share / (1.0 - share)) / 2


@inner
def _log_slope(z: float, width: float32) -> float:
    """Return the log of 2 width sigmoid(2z) sigmoid(-2z)."""
    return math.log(2.0 * width) - abs(2 * z) - 2 * math.log1p(math.exp(-abs(2 * z)))
