"""The last layer and the distribution over the legal options only, as CPU kernels.

All work on the sparse layout of `LegalSets.columns`: `outputs[k]` is the last layer's output
`columns[k]`, and `segments[i]` says where each of row i's parts begins. An illegal option has no
entry at all.
"""

import math

import numpy as np
from numpy import ndarray

from maskrl.kernels.gemm import add_product, add_product_transposed
from maskrl.kernels.jit import inner, kernel, long_kernel
from maskrl.kernels.legal_sets import SLACK, list_columns
from maskrl.kernels.simd_math import exp

DENSE_SHARE = 0.15
"""With more of the options legal than this, one matrix product beats a dot product for each."""
HALF_LOG_TAU = 0.5 * math.log(math.tau)
NO_NOISE = np.empty((0, 0), np.float32)
"""The `noise` with which `sample` picks the likeliest action."""


@inner
def _span(first: int, end: int) -> range:
    """A range of unsigned indices. They need no test for wrapping around, which hinders SIMD."""
    return range(np.uint64(first), np.uint64(end))


@long_kernel
def sparse_linear(
    hidden: ndarray,
    weight: ndarray,
    bias: ndarray,
    segments: ndarray,
    columns: ndarray,
    out: ndarray,
) -> None:
    """Fill `out` with the last layer's outputs at `columns`, by one dot product for each."""
    for row in range(len(segments)):
        for k in _span(segments[row, 0], segments[row, -1]):
            column = columns[k]
            total = np.float32(0)
            for i in range(hidden.shape[1]):
                total += hidden[row, i] * weight[column, i]
            out[k] = total + bias[column]


@long_kernel
def sparse_linear_backward(
    hidden: ndarray,
    weight: ndarray,
    segments: ndarray,
    columns: ndarray,
    d_outputs: ndarray,
    d_hidden: ndarray,
    d_weight: ndarray,
    d_bias: ndarray,
) -> None:
    """Backpropagate `sparse_linear`: add to `d_weight` and `d_bias`, and overwrite `d_hidden`.

    Entries are taken by column, so that a weight too large for the cache is passed through once.
    """
    # A counting sort of the entries by column, or by blocks of columns if those far outnumber them.
    shift = 0
    while len(d_bias) >> shift > len(columns):
        shift += 1
    places = np.zeros((len(d_bias) >> shift) + 2, np.int64)
    for option in columns:
        places[(option >> shift) + 1] += 1
    for block in range(len(places) - 1):
        places[block + 1] += places[block]
    entries = np.empty((len(columns), 2), np.uint32)
    for row in range(len(segments)):
        for k in _span(segments[row, 0], segments[row, -1]):
            block = columns[k] >> shift
            entries[places[block], 0] = row
            entries[places[block], 1] = k
            places[block] += 1

    d_hidden.fill(0)
    for entry in range(len(entries)):
        entry_row = entries[entry, 0]
        position = entries[entry, 1]
        option = columns[position]
        gradient = d_outputs[position]
        d_bias[option] += gradient
        for i in range(hidden.shape[1]):
            d_hidden[entry_row, i] += gradient * weight[option, i]
        for i in range(hidden.shape[1]):
            d_weight[option, i] += gradient * hidden[entry_row, i]


@long_kernel
def dense_linear(
    hidden: ndarray,
    weight: ndarray,
    bias: ndarray,
    segments: ndarray,
    columns: ndarray,
    out: ndarray,
) -> None:
    """Do as `sparse_linear`, by taking the legal entries of a full matrix product."""
    products = np.zeros((len(hidden), len(bias)), np.float32)
    add_product_transposed(hidden, weight, products)
    for row in range(len(segments)):
        for k in _span(segments[row, 0], segments[row, -1]):
            out[k] = products[row, columns[k]] + bias[columns[k]]


@long_kernel
def dense_linear_backward(
    hidden: ndarray,
    weight: ndarray,
    segments: ndarray,
    columns: ndarray,
    d_outputs: ndarray,
    d_hidden: ndarray,
    d_weight: ndarray,
    d_bias: ndarray,
) -> None:
    """Do as `sparse_linear_backward`, by full matrix products."""
    d_products = np.zeros((len(hidden), len(d_bias)), np.float32)
    for row in range(len(segments)):
        for k in _span(segments[row, 0], segments[row, -1]):
            d_products[row, columns[k]] = d_outputs[k]
            d_bias[columns[k]] += d_outputs[k]
    add_product(d_products.T, hidden, d_weight)
    d_hidden.fill(0)
    add_product(d_products, weight, d_hidden)


@kernel
def softmax(outputs: ndarray, segments: ndarray, probs: ndarray) -> bool:
    """Turn logits into log-probabilities in place, and fill `probs`. False if any is not finite."""
    finite = True
    for k in range(len(outputs)):
        finite &= abs(outputs[k]) < np.inf
    for row in range(len(segments)):
        for part in range(segments.shape[1] - 2):
            top = outputs[segments[row, part]]
            for k in _span(segments[row, part], segments[row, part + 1]):
                top = max(top, outputs[k])
            for k in _span(segments[row, part], segments[row, part + 1]):
                outputs[k] -= top
    exp(outputs, probs)  # What it makes of the continuous parts' means is never read.
    for row in range(len(segments)):
        for part in range(segments.shape[1] - 2):
            total = 0.0
            for k in _span(segments[row, part], segments[row, part + 1]):
                total += probs[k]
            log_total = np.log(np.float32(total))
            inverse = np.float32(1 / total)
            for k in _span(segments[row, part], segments[row, part + 1]):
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
    segments: ndarray,
    columns: ndarray,
    offsets: ndarray,
    log_std: ndarray,
    discrete: ndarray,
    continuous: ndarray,
    log_prob: ndarray,
    entropy: ndarray,
) -> None:
    """Fill in each row's log-probability of its action and its entropy, after `softmax`."""
    parts = len(offsets) - 1
    for row in range(len(segments)):
        row_log_prob = row_entropy = 0.0
        for part in range(parts):
            first, end = segments[row, part], segments[row, part + 1]
            chosen = offsets[part] + discrete[row, part]
            part_log_prob = -np.inf
            for k in _span(first, end):
                part_log_prob = outputs[k] if columns[k] == chosen else part_log_prob
            row_log_prob += part_log_prob
            row_entropy += float(_entropy(outputs, probs, first, end))
        for i in range(len(log_std)):
            deviation = (continuous[row, i] - outputs[segments[row, parts] + i]) * np.exp(
                -log_std[i]
            )
            row_log_prob -= 0.5 * deviation**2 + log_std[i] + HALF_LOG_TAU
            row_entropy += log_std[i] + 0.5 + HALF_LOG_TAU
        log_prob[row] = row_log_prob
        entropy[row] = row_entropy


@kernel
def score_backward(
    outputs: ndarray,
    probs: ndarray,
    segments: ndarray,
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
    for row in range(len(segments)):
        by_log_prob = d_log_prob[row]
        by_entropy = d_entropy[row]
        for part in range(parts):
            first, end = segments[row, part], segments[row, part + 1]
            chosen = offsets[part] + discrete[row, part]
            entropy = _entropy(outputs, probs, first, end)
            for k in _span(first, end):
                slope = probs[k] * (outputs[k] + entropy) if probs[k] > 0 else np.float32(0)
                hit = np.float32(columns[k] == chosen)
                outputs[k] = by_log_prob * (hit - probs[k]) - by_entropy * slope
        for i in range(len(log_std)):
            k = segments[row, parts] + i
            precision = np.exp(-log_std[i])
            deviation = (continuous[row, i] - outputs[k]) * precision
            outputs[k] = by_log_prob * deviation * precision
            d_log_std[i] += by_log_prob * (deviation**2 - 1) + by_entropy


@kernel
def sample(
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

    `noise` is as in `ActionDistribution.sample`; with no rows, the likeliest action is picked.
    Returns False if the network's output is not finite.
    """
    parts = len(offsets) - 1
    greedy = len(noise) == 0
    rows = np.empty(len(hidden), np.int64)
    size = len(hidden) * len(log_std)
    for row in range(len(hidden)):
        rows[row] = first_row + row
        size += counts[first_row + row]
    segments = np.empty((len(rows), parts + 2), np.int64)
    columns = np.empty(size + SLACK, np.uint32)
    outputs = np.empty(size, np.float32)
    probs = np.empty(size, np.float32)
    list_columns(starts, words, offsets, len(log_std), rows, segments, columns)
    sparse_linear(hidden, weight, bias, segments, columns, outputs)
    if not softmax(outputs, segments, probs):
        return False

    for row in range(len(hidden)):
        total = 0.0
        for part in range(parts):
            first, end = segments[row, part], segments[row, part + 1]
            k = -1 if greedy else inverse_cdf(probs, first, end, noise[row, part])
            if k < 0:
                k = first + np.argmax(outputs[first:end])
            discrete[row, part] = columns[k] - offsets[part]
            total += outputs[k]
        for i in range(len(log_std)):
            deviation = np.float32(0) if greedy else noise[row, parts + i]
            continuous[row, i] = outputs[segments[row, parts] + i] + deviation * np.exp(log_std[i])
            total -= 0.5 * deviation**2 + log_std[i] + HALF_LOG_TAU
            if not abs(continuous[row, i]) < np.inf:
                return False
        log_prob[row] = total
    return True


@inner
def inverse_cdf(probs: ndarray, first: int, end: int, uniform: float) -> int:
    """Find where the running sum passes `uniform`, or -1 if rounding leaves it short."""
    total = 0.0
    for k in range(first, end):
        total += probs[k]
        if total > uniform:
            return k
    return -1
