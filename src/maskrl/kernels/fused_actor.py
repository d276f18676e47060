"""From raw features to actions in one call, since separate calls cost more than their sums."""

import numpy as np
from numpy import ndarray

from maskrl.kernels import masked_head, mlp
from maskrl.kernels.jit import kernel
from maskrl.kernels.legal_sets import pack
from maskrl.kernels.linear import copy
from maskrl.kernels.normalize import normalize

NO_LEGAL_SETS = -1, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint32)
"""The `first_set`, `starts`, `counts` and `words` with which `act` stores no legal sets."""


@kernel
def act(
    features: ndarray,
    flat_mask: ndarray,
    constants: ndarray,
    weights: ndarray,
    layers: ndarray,
    embeddings: ndarray,
    is_tanh: bool,
    head_weight: ndarray,
    head_bias: ndarray,
    log_std: ndarray,
    offsets: ndarray,
    first_set: int,
    starts: ndarray,
    counts: ndarray,
    words: ndarray,
    first_row: int,
    noise: ndarray,
    discrete: ndarray,
    continuous: ndarray,
    log_probs: ndarray,
) -> bool:
    """Normalise, store the legal sets, run the actor and sample.

    The legal sets are stored from `first_set` on. The last four arrays are read and written from
    `first_row` on. Returns only whether all went well: finding a cause is left to slower code.
    """
    rows = len(flat_mask)
    if first_set < 0:
        first_set = 0
        starts = np.zeros(rows * len(offsets), np.int64)
        counts = np.empty(rows, np.int64)
        words = np.empty(rows * (offsets[-1] // 16 + 2 * len(offsets)), np.uint32)
    if first_set + rows > len(counts):
        return False

    inputs = np.empty(features.shape, np.float32)
    first_category = features.shape[1] - len(embeddings)
    if normalize(features, constants, first_category, inputs) >= 0:
        return False
    if pack(flat_mask, offsets, first_set, starts, counts, words) != rows:
        return False

    widest = 0
    for depth in range(len(layers)):
        widest = max(widest, layers[depth, 3])
    activations = np.empty((len(layers), rows * widest), np.float32)
    width = head_weight.shape[1]
    hidden = activations[-1, : rows * width].reshape(rows, width)

    # A forced move needs no network. The other rows close up for it, and then go back.
    least_options = 0 if len(log_std) else len(offsets)
    free = 0
    for row in range(rows):
        if counts[first_set + row] >= least_options:
            if free < row:
                copy(inputs[row], inputs[free])
            free += 1
    mlp.forward(inputs[:free], weights, layers, embeddings, is_tanh, activations)
    for row in range(rows - 1, -1, -1):
        if free > row:
            break
        if counts[first_set + row] >= least_options:
            free -= 1
            copy(hidden[free], hidden[row])
        else:
            hidden[row].fill(0)

    return masked_head.sample(
        hidden,
        head_weight,
        head_bias,
        log_std,
        starts,
        counts,
        words,
        offsets,
        first_set,
        noise[first_row:],
        discrete[first_row:],
        continuous[first_row:],
        log_probs[first_row:],
    )
