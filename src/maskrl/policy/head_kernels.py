"""The last layer and the distribution over the legal options only, as CPU kernels.

All work on the layout of `LegalSets.columns`: `outputs[k]` is the last layer's output
`columns[k]`, and `bounds[i]` cuts out row i's parts. An illegal option has no entry at all.
"""

import math

import numpy as np
from numpy import ndarray

from maskrl.policy.distribution import HALF_LOG_TAU
from maskrl.policy.jit import kernel
from maskrl.policy.legal import SLACK, list_columns


@kernel
def sparse_linear(
    hidden: ndarray, weight: ndarray, bias: ndarray, bounds: ndarray, columns: ndarray, out: ndarray
) -> None:
    for row in range(len(bounds)):
        for k in range(bounds[row, 0], bounds[row, -1]):
            column, total = columns[k], np.float32(0)
            for i in range(hidden.shape[1]):
                total += hidden[row, i] * weight[column, i]
            out[k] = total + bias[column]


@kernel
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
    """Adds to `d_weight` and `d_bias`, and overwrites `d_hidden`."""
    for row in range(len(bounds)):
        d_hidden[row] = 0
        for k in range(bounds[row, 0], bounds[row, -1]):
            column, gradient = columns[k], d_outputs[k]
            d_bias[column] += gradient
            for i in range(hidden.shape[1]):
                d_hidden[row, i] += gradient * weight[column, i]
            for i in range(hidden.shape[1]):
                d_weight[column, i] += gradient * hidden[row, i]


@kernel
def gather(
    products: ndarray, bias: ndarray, bounds: ndarray, columns: ndarray, out: ndarray
) -> None:
    """The legal entries of a full matrix product, plus the bias."""
    for row in range(len(bounds)):
        for k in range(bounds[row, 0], bounds[row, -1]):
            out[k] = products[row, columns[k]] + bias[columns[k]]


@kernel
def scatter(
    d_outputs: ndarray, bounds: ndarray, columns: ndarray, d_products: ndarray, d_bias: ndarray
) -> None:
    """The backward pass of `gather`. Adds to `d_bias`, and overwrites `d_products`."""
    for row in range(len(bounds)):
        d_products[row] = 0
        for k in range(bounds[row, 0], bounds[row, -1]):
            d_products[row, columns[k]] = d_outputs[k]
            d_bias[columns[k]] += d_outputs[k]


@kernel
def softmax(outputs: ndarray, bounds: ndarray, probs: ndarray) -> bool:
    """Turn logits into log-probabilities in place, and fill `probs`. False if any is not finite."""
    finite = True
    for row in range(len(bounds)):
        for k in range(bounds[row, 0], bounds[row, -1]):
            finite &= abs(outputs[k]) < np.inf
        for part in range(bounds.shape[1] - 2):
            first, end = np.uint64(bounds[row, part]), np.uint64(bounds[row, part + 1])
            top, total = outputs[first], 0.0
            for k in range(first, end):
                top = max(top, outputs[k])
            for k in range(first, end):
                outputs[k] -= top
                probs[k] = np.exp(outputs[k])
                total += probs[k]
            log_total, inverse = np.float32(math.log(total)), np.float32(1 / total)
            for k in range(first, end):
                outputs[k] -= log_total
                probs[k] *= inverse
    return finite


@kernel
def _entropy(log_probs: ndarray, probs: ndarray, first: int, end: int) -> np.float32:
    total = np.float32(0)
    for k in range(np.uint64(first), np.uint64(end)):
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
    choices: ndarray,
    numbers: ndarray,
    log_prob: ndarray,
    entropy: ndarray,
) -> None:
    """The log-probability of each row's action, and its entropy, from what `softmax` left."""
    parts = len(offsets) - 1
    for row in range(len(bounds)):
        row_log_prob = row_entropy = 0.0
        for part in range(parts):
            first, end = bounds[row, part], bounds[row, part + 1]
            chosen, found = offsets[part] + choices[row, part], -np.inf
            for k in range(np.uint64(first), np.uint64(end)):
                found = outputs[k] if columns[k] == chosen else found
            row_log_prob += found
            row_entropy += float(_entropy(outputs, probs, first, end))
        for i in range(len(log_std)):
            deviation = (numbers[row, i] - outputs[bounds[row, parts] + i]) * np.exp(-log_std[i])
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
    choices: ndarray,
    numbers: ndarray,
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
                offsets[part] + choices[row, part],
                _entropy(outputs, probs, first, end),
            )
            for k in range(np.uint64(first), np.uint64(end)):
                spread = probs[k] * (outputs[k] + entropy) if probs[k] > 0 else np.float32(0)
                hit = np.float32(columns[k] == chosen)
                outputs[k] = by_log_prob * (hit - probs[k]) - by_entropy * spread
        for i in range(len(log_std)):
            k, precision = bounds[row, parts] + i, np.exp(-log_std[i])
            deviation = (numbers[row, i] - outputs[k]) * precision
            outputs[k] = by_log_prob * deviation * precision
            d_log_std[i] += by_log_prob * (deviation**2 - 1) + by_entropy


@kernel
def choose(
    hidden: ndarray,
    weight: ndarray,
    bias: ndarray,
    log_std: ndarray,
    starts: ndarray,
    words: ndarray,
    offsets: ndarray,
    first_row: int,
    noise: ndarray,
    choices: ndarray,
    numbers: ndarray,
    log_prob: ndarray,
) -> bool:
    """Pick an action for each row, under the stored sets from `first_row` on.

    `noise` is as in `Distribution.sample`; with no rows, the likeliest action is picked.
    Returns False if the network's output is not finite.
    """
    parts, greedy = len(offsets) - 1, len(noise) == 0
    stored, bounds = np.empty(1, np.int64), np.empty((1, parts + 2), np.int64)
    columns = np.empty(len(bias) + SLACK, np.uint32)
    outputs, probs = np.empty(len(bias), np.float32), np.empty(len(bias), np.float32)
    for row in range(len(hidden)):
        stored[0] = first_row + row
        list_columns(starts, words, offsets, len(log_std), stored, bounds, columns)
        sparse_linear(hidden[row : row + 1], weight, bias, bounds, columns, outputs)
        if not softmax(outputs, bounds, probs):
            return False
        total = 0.0
        for part in range(parts):
            first, end = bounds[0, part], bounds[0, part + 1]
            k = -1 if greedy else _passing(probs, first, end, noise[row, part])
            if k < 0:
                k = first + np.argmax(outputs[first:end])
            choices[row, part] = columns[k] - offsets[part]
            total += outputs[k]
        for i in range(len(log_std)):
            deviation = np.float32(0) if greedy else noise[row, parts + i]
            numbers[row, i] = outputs[bounds[0, parts] + i] + deviation * np.exp(log_std[i])
            total -= 0.5 * deviation**2 + log_std[i] + HALF_LOG_TAU
            if not abs(numbers[row, i]) < np.inf:
                return False
        log_prob[row] = total
    return True


@kernel
def _passing(probs: ndarray, first: int, end: int, uniform: float) -> int:
    """Where the running sum passes `uniform`, or -1 if rounding leaves it short."""
    total = 0.0
    for k in range(first, end):
        total += probs[k]
        if total > uniform:
            return k
    return -1
