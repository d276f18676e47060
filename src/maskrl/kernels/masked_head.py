"""The last layer and the distribution over the legal options only, as CPU kernels.

All work on the layout of `LegalSets.columns`: `outputs[k]` is the last layer's output
`columns[k]`, and `bounds[i]` cuts out row i's parts. An illegal option has no entry at all.
"""

import math

import numpy as np
from numpy import ndarray

from maskrl.kernels.gemm import add_product, add_product_transposed
from maskrl.kernels.jit import inner, kernel, long_kernel
from maskrl.kernels.legal_sets import SLACK, list_columns
from maskrl.kernels.simd_math import exp

HALF_LOG_TAU = 0.5 * math.log(math.tau)
NO_NOISE = np.empty((0, 0), np.float32)
"""For `choose` to pick the likeliest action."""


@inner
def _span(first: int, end: int) -> range:
    """Unsigned indices need no test for wrapping around, which would stand in the way of SIMD."""
    return range(np.uint64(first), np.uint64(end))


@long_kernel
def sparse_linear(
    hidden: ndarray, weight: ndarray, bias: ndarray, bounds: ndarray, columns: ndarray, out: ndarray
) -> None:
    for row in range(len(bounds)):
        for k in _span(bounds[row, 0], bounds[row, -1]):
            column, total = columns[k], np.float32(0)
            for i in range(hidden.shape[1]):
                total += hidden[row, i] * weight[column, i]
            out[k] = total + bias[column]


@long_kernel
def sparse_linear_backward(
    hidden: ndarray,
    weight: ndarray,
    bounds: ndarray,
    columns: ndarray,
    d_outputs: ndarray,
    d_hidden: ndarray,
    d_weight: ndarray,
    d_bias: ndarray,
) -> None:
    """Adds to `d_weight` and `d_bias`, and overwrites `d_hidden`.

    Entries are taken by column, so that a weight too large for the cache is passed through once.
    """
    places = np.zeros(len(d_bias) + 1, np.int64)
    for option in columns:
        places[option + 1] += 1
    for column in range(len(d_bias)):
        places[column + 1] += places[column]
    entries = np.empty((len(columns), 2), np.uint32)
    for row in range(len(bounds)):
        for k in _span(bounds[row, 0], bounds[row, -1]):
            entries[places[columns[k]], 0], entries[places[columns[k]], 1] = row, k
            places[columns[k]] += 1
    d_hidden.fill(0)
    for entry in range(len(entries)):
        own, at = entries[entry, 0], entries[entry, 1]
        option, gradient = columns[at], d_outputs[at]
        d_bias[option] += gradient
        for i in range(hidden.shape[1]):
            d_hidden[own, i] += gradient * weight[option, i]
        for i in range(hidden.shape[1]):
            d_weight[option, i] += gradient * hidden[own, i]


@long_kernel
def dense_linear(
    hidden: ndarray, weight: ndarray, bias: ndarray, bounds: ndarray, columns: ndarray, out: ndarray
) -> None:
    """`sparse_linear` as the legal entries of a full matrix product."""
    products = np.zeros((len(hidden), len(bias)), np.float32)
    add_product_transposed(hidden, weight, products)
    for row in range(len(bounds)):
        for k in _span(bounds[row, 0], bounds[row, -1]):
            out[k] = products[row, columns[k]] + bias[columns[k]]


@long_kernel
def dense_linear_backward(
    hidden: ndarray,
    weight: ndarray,
    bounds: ndarray,
    columns: ndarray,
    d_outputs: ndarray,
    d_hidden: ndarray,
    d_weight: ndarray,
    d_bias: ndarray,
) -> None:
    """As `sparse_linear_backward`."""
    d_products = np.zeros((len(hidden), len(d_bias)), np.float32)
    for row in range(len(bounds)):
        for k in _span(bounds[row, 0], bounds[row, -1]):
            d_products[row, columns[k]] = d_outputs[k]
            d_bias[columns[k]] += d_outputs[k]
    add_product(d_products.T, hidden, d_weight)
    d_hidden.fill(0)
    add_product(d_products, weight, d_hidden)


@kernel
def softmax(outputs: ndarray, bounds: ndarray, probs: ndarray) -> bool:
    """Turn logits into log-probabilities in place, and fill `probs`. False if any is not finite."""
    finite = True
    for k in range(len(outputs)):
        finite &= abs(outputs[k]) < np.inf
    for row in range(len(bounds)):
        for part in range(bounds.shape[1] - 2):
            top = outputs[bounds[row, part]]
            for k in _span(bounds[row, part], bounds[row, part + 1]):
                top = max(top, outputs[k])
            for k in _span(bounds[row, part], bounds[row, part + 1]):
                outputs[k] -= top
    exp(outputs, probs)  # What it makes of the numbers' means is never read.
    for row in range(len(bounds)):
        for part in range(bounds.shape[1] - 2):
            total = 0.0
            for k in _span(bounds[row, part], bounds[row, part + 1]):
                total += probs[k]
            log_total, inverse = np.log(np.float32(total)), np.float32(1 / total)
            for k in _span(bounds[row, part], bounds[row, part + 1]):
                outputs[k] -= log_total
                probs[k] *= inverse
    return finite


@inner
def _entropy(log_probs: ndarray, probs: ndarray, first: int, end: int) -> np.float32:
    total = np.float32(0)
    for k in _span(first, end):
        total -= probs[k] * log_probs[k] if probs[k] > 0 else np.float32(0)
    return total


@kernel
def score(
    outputs: ndarray,
    probs: ndarray,
    bounds: ndarray,
    columns: ndarray,
    offsets: ndarray,
    log_std: ndarray,
    discrete: ndarray,
    continuous: ndarray,
    log_prob: ndarray,
    entropy: ndarray,
) -> None:
    """The log-probability of each row's action, and its entropy, from what `softmax` left."""
    parts = len(offsets) - 1
    for row in range(len(bounds)):
        row_log_prob = row_entropy = 0.0
        for part in range(parts):
            first, end = bounds[row, part], bounds[row, part + 1]
            chosen, found = offsets[part] + discrete[row, part], -np.inf
            for k in _span(first, end):
                found = outputs[k] if columns[k] == chosen else found
            row_log_prob += found
            row_entropy += float(_entropy(outputs, probs, first, end))
        for i in range(len(log_std)):
            deviation = (continuous[row, i] - outputs[bounds[row, parts] + i]) * np.exp(-log_std[i])
            row_log_prob -= 0.5 * deviation**2 + log_std[i] + HALF_LOG_TAU
            row_entropy += log_std[i] + 0.5 + HALF_LOG_TAU
        log_prob[row], entropy[row] = row_log_prob, row_entropy


@kernel
def score_backward(
    outputs: ndarray,
    probs: ndarray,
    bounds: ndarray,
    columns: ndarray,
    offsets: ndarray,
    log_std: ndarray,
    discrete: ndarray,
    continuous: ndarray,
    d_log_prob: ndarray,
    d_entropy: ndarray,
    d_log_std: ndarray,
) -> None:
    """Overwrite `outputs` with the gradient at the logits and means. Adds to `d_log_std`.

    At logit j, log p(a) has the gradient [j = a] - p_j, and the entropy H has -p_j (log p_j + H).
    """
    parts = len(offsets) - 1
    for row in range(len(bounds)):
        by_log_prob, by_entropy = d_log_prob[row], d_entropy[row]
        for part in range(parts):
            first, end = bounds[row, part], bounds[row, part + 1]
            chosen, entropy = (
                offsets[part] + discrete[row, part],
                _entropy(outputs, probs, first, end),
            )
            for k in _span(first, end):
                spread = probs[k] * (outputs[k] + entropy) if probs[k] > 0 else np.float32(0)
                hit = np.float32(columns[k] == chosen)
                outputs[k] = by_log_prob * (hit - probs[k]) - by_entropy * spread
        for i in range(len(log_std)):
            k, precision = bounds[row, parts] + i, np.exp(-log_std[i])
            deviation = (continuous[row, i] - outputs[k]) * precision
            outputs[k] = by_log_prob * deviation * precision
            d_log_std[i] += by_log_prob * (deviation**2 - 1) + by_entropy


@kernel
def choose(
    hidden: ndarray,
    weight: ndarray,
    bias: ndarray,
    log_std: ndarray,
    starts: ndarray,
    counts: ndarray,
    words: ndarray,
    offsets: ndarray,
    first_row: int,
    noise: ndarray,
    discrete: ndarray,
    continuous: ndarray,
    log_prob: ndarray,
) -> bool:
    """Pick an action for each row, under the stored sets from `first_row` on.

    `noise` is as in `Distribution.pick`; with no rows, the likeliest action is picked.
    Returns False if the network's output is not finite.
    """
    parts, greedy = len(offsets) - 1, len(noise) == 0
    rows, size = np.empty(len(hidden), np.int64), len(hidden) * len(log_std)
    for row in range(len(hidden)):
        rows[row] = first_row + row
        size += counts[first_row + row]
    bounds, columns = np.empty((len(rows), parts + 2), np.int64), np.empty(size + SLACK, np.uint32)
    outputs, probs = np.empty(size, np.float32), np.empty(size, np.float32)
    list_columns(starts, words, offsets, len(log_std), rows, bounds, columns)
    sparse_linear(hidden, weight, bias, bounds, columns, outputs)
    if not softmax(outputs, bounds, probs):
        return False
    for row in range(len(hidden)):
        total = 0.0
        for part in range(parts):
            first, end = bounds[row, part], bounds[row, part + 1]
            k = -1 if greedy else _passing(probs, first, end, noise[row, part])
            if k < 0:
                k = first + np.argmax(outputs[first:end])
            discrete[row, part] = columns[k] - offsets[part]
            total += outputs[k]
        for i in range(len(log_std)):
            deviation = np.float32(0) if greedy else noise[row, parts + i]
            continuous[row, i] = outputs[bounds[row, parts] + i] + deviation * np.exp(log_std[i])
            total -= 0.5 * deviation**2 + log_std[i] + HALF_LOG_TAU
            if not abs(continuous[row, i]) < np.inf:
                return False
        log_prob[row] = total
    return True


@inner
def _passing(probs: ndarray, first: int, end: int, uniform: float) -> int:
    """Where the running sum passes `uniform`, or -1 if rounding leaves it short."""
    total = 0.0
    for k in range(first, end):
        total += probs[k]
        if total > uniform:
            return k
    return -1
