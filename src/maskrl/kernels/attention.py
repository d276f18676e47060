"""The `AttentionLayer`s of `networks/attention.py`, forward and backward.

The tokens of all decisions lie end to end, so there is no padding. Each head is a lane of a vector.
The weights of attention are not kept, since computing them again is quicker than reading them back.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import linear
from maskrl.kernels.jit import inner, long_kernel, per_row
from maskrl.kernels.lanes import LANES, exp, load, maximum, splat, store
from maskrl.kernels.linear import Layers, add, relu, relu_backward

PROJECT, PAIR_LOGITS, MERGE, EXPAND, CONTRACT = linear.layer_numbers(5)
"""One layer's rows in `Layers.table`."""
_PER_LAYER = 5
_START: Any = np.int64(0)
BLOCK = 4 * LANES
"""The features that are taken at once. A token's width is a multiple of this."""


class Tokens(NamedTuple):
    """Where each decision's tokens are, and what each two of them have in common."""

    starts: ndarray
    """Each decision's first token, and then the end of the last one's."""
    pair_rows: ndarray
    """The pair of the tokens a and b of one decision is `pairs[pair_rows[a] + b]`."""
    pairs: ndarray


class Tape(NamedTuple):
    """What each layer computes, as (layers, tokens, features)."""

    tokens: ndarray
    """What each layer reads, and then what the last one gives."""
    projected: ndarray
    """Queries, keys and values."""
    mixed: ndarray
    """Each head's mean of the values, and then of the pairs."""
    merged: ndarray
    expanded: ndarray


@long_kernel
def forward(layers: Layers, batch: Tokens, tape: Tape) -> None:
    """Fill the tape, from its first `tokens`."""
    weights = np.empty(_most_tokens(batch) * LANES, float32)
    for depth in range(len(tape.projected)):
        first = depth * _PER_LAYER
        tokens, merged, expanded = tape.tokens[depth], tape.merged[depth], tape.expanded[depth]
        pair_logits = layers.weights[layers.table[first + PAIR_LOGITS, 0] :]
        linear.forward(layers, first + PROJECT, tokens, tape.projected[depth])
        _attend(batch, tape.projected[depth], pair_logits, weights, tape.mixed[depth])
        linear.forward(layers, first + MERGE, tape.mixed[depth], merged)
        add(tokens.reshape(-1), merged.reshape(-1))

        linear.forward(layers, first + EXPAND, merged, expanded)
        relu(expanded.reshape(-1))
        linear.forward(layers, first + CONTRACT, expanded, tape.tokens[depth + 1])
        add(merged.reshape(-1), tape.tokens[depth + 1].reshape(-1))


@long_kernel
def backward(layers: Layers, batch: Tokens, tape: Tape, room: Tape, d_tokens: ndarray) -> None:
    """Add to the parameters' gradients, and take `d_tokens` from the output back to the input.

    `room` is a tape of one layer, for gradients.
    """
    weights = np.empty((2, _most_tokens(batch) * LANES), float32)
    d_expanded, d_mixed, d_projected = room.expanded[0], room.mixed[0], room.projected[0]
    for depth in range(len(tape.projected) - 1, -1, -1):
        first = depth * _PER_LAYER
        expanded = tape.expanded[depth]
        d_expanded.fill(0)
        linear.backward(layers, first + CONTRACT, expanded, d_tokens, d_expanded)
        relu_backward(expanded.reshape(-1), d_expanded.reshape(-1))
        linear.backward(layers, first + EXPAND, tape.merged[depth], d_expanded, d_tokens)

        d_mixed.fill(0)
        linear.backward(layers, first + MERGE, tape.mixed[depth], d_tokens, d_mixed)
        d_projected.fill(0)
        offset = layers.table[first + PAIR_LOGITS, 0]
        _attend_backward(
            batch,
            tape.projected[depth],
            layers.weights[offset:],
            weights[0],
            weights[1],
            d_mixed,
            d_projected,
            layers.gradients[offset:],
        )
        linear.backward(layers, first + PROJECT, tape.tokens[depth], d_projected, d_tokens)


@inner
def _most_tokens(batch: Tokens) -> int:
    most = 0
    for decision in range(len(batch.starts) - 1):
        most = max(most, batch.starts[decision + 1] - batch.starts[decision])
    return most


@per_row
def _attend(
    batch: Tokens, projected: ndarray, pair_logits: ndarray, weights: ndarray, mixed: ndarray
) -> None:
    stride = projected.shape[1]
    width = stride // 3
    pairs = batch.pairs
    for decision in range(len(batch.starts) - 1):
        first, end = batch.starts[decision], batch.starts[decision + 1]
        for token in range(first, end):
            first_pair = batch.pair_rows[token] + first
            _weigh(projected, first, end, token, pairs, first_pair, pair_logits, weights)
            out = token * mixed.shape[1]
            for block in range(0, width, BLOCK):
                values = first * stride + 2 * width + block
                _weighted_sum(weights, end - first, projected, values, mixed, out + block)
            for channel in range(pairs.shape[1]):
                total = splat(0)
                for other in range(end - first):
                    pair = pairs[np.uint64(first_pair + other), np.uint64(channel)]
                    total += load(weights, other * LANES) * splat(pair)
                store(mixed, out + width + channel * LANES, total)


@per_row
def _attend_backward(
    batch: Tokens,
    projected: ndarray,
    pair_logits: ndarray,
    weights: ndarray,
    d_logits: ndarray,
    d_mixed: ndarray,
    d_projected: ndarray,
    d_pair_logits: ndarray,
) -> None:
    stride = projected.shape[1]
    width = stride // 3
    pairs = batch.pairs
    channels = pairs.shape[1]
    scale = splat((width / LANES) ** -0.5)
    for decision in range(len(batch.starts) - 1):
        first, end = batch.starts[decision], batch.starts[decision + 1]
        count = end - first
        for token in range(first, end):
            first_pair = batch.pair_rows[token] + first
            _weigh(projected, first, end, token, pairs, first_pair, pair_logits, weights)

            # The gradient at the weights, and through the softmax to the logits.
            out = token * d_mixed.shape[1]
            _weigh_pairs(pairs, first_pair, count, d_mixed, out + width, d_logits)
            for block in range(0, width, BLOCK):
                values = first * stride + 2 * width + block
                _add_dots(d_mixed, out + block, splat(1), projected, values, count, d_logits)
                _spread(weights, count, d_mixed, out + block, d_projected, values)
            mean = splat(0)
            for at in range(0, count * LANES, LANES):
                mean += load(weights, at) * load(d_logits, at)
            for at in range(0, count * LANES, LANES):
                store(d_logits, at, load(weights, at) * (load(d_logits, at) - mean))

            for channel in range(channels):
                total = load(d_pair_logits, channel * LANES)
                for other in range(count):
                    pair = pairs[np.uint64(first_pair + other), np.uint64(channel)]
                    total += load(d_logits, other * LANES) * splat(pair)
                store(d_pair_logits, channel * LANES, total)
            d_own = load(d_logits, (token - first) * LANES)
            store(d_pair_logits, channels * LANES, load(d_pair_logits, channels * LANES) + d_own)

            for at in range(0, count * LANES, LANES):
                store(d_logits, at, load(d_logits, at) * scale)
            for block in range(0, width, BLOCK):
                query, keys = token * stride + block, first * stride + width + block
                _weighted_sum(d_logits, count, projected, keys, d_projected, query)
                _spread(d_logits, count, projected, query, d_projected, keys)


@per_row
def _weigh(
    projected: ndarray,
    first: int,
    end: int,
    token: int,
    pairs: ndarray,
    first_pair: int,
    pair_logits: ndarray,
    weights: ndarray,
) -> None:
    """Fill `weights` with each head's attention of one token to those from `first` to `end`."""
    stride = projected.shape[1]
    width = stride // 3
    count = end - first
    _weigh_pairs(pairs, first_pair, count, pair_logits, _START, weights)
    own = (token - first) * LANES
    store(weights, own, load(weights, own) + load(pair_logits, pairs.shape[1] * LANES))
    scale = splat(float32(1) / np.sqrt(float32(width // LANES)))
    for block in range(0, width, BLOCK):
        keys = first * stride + width + block
        _add_dots(projected, token * stride + block, scale, projected, keys, count, weights)

    top = load(weights, 0)
    for at in range(LANES, count * LANES, LANES):
        top = maximum(top, load(weights, at))
    total = splat(0)
    for at in range(0, count * LANES, LANES):
        weight = exp(load(weights, at) - top)
        store(weights, at, weight)
        total += weight
    share = splat(1) / total
    for at in range(0, count * LANES, LANES):
        store(weights, at, load(weights, at) * share)


# In what follows, a place is an offset as `load` takes it. From `first`, a table has a block of
# features in each of `count` rows. `by_token` has a vector for each of those.


@per_row
def _weigh_pairs(
    pairs: ndarray, first_pair: int, count: int, factors: ndarray, place: int, by_token: ndarray
) -> None:
    """Fill `by_token` with the sum of each pair's channels, each times a vector of `factors`."""
    for other in range(count):
        total = splat(0)
        for channel in range(pairs.shape[1]):
            pair = pairs[np.uint64(first_pair + other), np.uint64(channel)]
            total += splat(pair) * load(factors, place + channel * LANES)
        store(by_token, other * LANES, total)


@per_row
def _add_dots(
    source: ndarray,
    place: int,
    scale: float,
    table: ndarray,
    first: int,
    count: int,
    by_token: ndarray,
) -> None:
    """Add to `by_token` each head's dot product of one scaled block with each row's."""
    a, b = load(source, place) * scale, load(source, place + LANES) * scale
    c, d = load(source, place + 2 * LANES) * scale, load(source, place + 3 * LANES) * scale
    for other in range(count):
        row = first + other * table.shape[1]
        total = load(by_token, other * LANES) + a * load(table, row) + b * load(table, row + LANES)
        total = total + c * load(table, row + 2 * LANES) + d * load(table, row + 3 * LANES)
        store(by_token, other * LANES, total)


@per_row
def _weighted_sum(
    by_token: ndarray, count: int, table: ndarray, first: int, out: ndarray, place: int
) -> None:
    """Write the sum of the rows' blocks, each times its vector."""
    a = b = c = d = splat(0)
    for other in range(count):
        row = first + other * table.shape[1]
        weight = load(by_token, other * LANES)
        a += weight * load(table, row)
        b += weight * load(table, row + LANES)
        c += weight * load(table, row + 2 * LANES)
        d += weight * load(table, row + 3 * LANES)
    store(out, place, a)
    store(out, place + LANES, b)
    store(out, place + 2 * LANES, c)
    store(out, place + 3 * LANES, d)


@per_row
def _spread(
    by_token: ndarray, count: int, source: ndarray, place: int, table: ndarray, first: int
) -> None:
    """Add one block to each row's, times that row's vector."""
    a, b = load(source, place), load(source, place + LANES)
    c, d = load(source, place + 2 * LANES), load(source, place + 3 * LANES)
    for other in range(count):
        row = first + other * table.shape[1]
        weight = load(by_token, other * LANES)
        store(table, row, load(table, row) + weight * a)
        store(table, row + LANES, load(table, row + LANES) + weight * b)
        store(table, row + 2 * LANES, load(table, row + 2 * LANES) + weight * c)
        store(table, row + 3 * LANES, load(table, row + 3 * LANES) + weight * d)
