"""`SetTransformer` before and after its attention: embeddings, pairs and the summary.

Each decision has a token for its other features, and then one for each row that exists, set by set.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels.attention import Tokens
from maskrl.kernels.jit import inner, kernel, long_kernel, per_row
from maskrl.kernels.lanes import LANES, load, splat, store
from maskrl.kernels.linear import add, add_scaled, copy
from maskrl.kernels.set_encoder import NO_ITEM
from maskrl.kernels.set_layout import (
    EXISTS,
    FIRST_FEATURE,
    HEADER,
    IS_LEGAL,
    LEAD,
    NUMBERS,
    OF_EDGES,
    OF_ROWS,
    SLOTS,
    WIDTH,
    length_of,
)

TABLE, NUMBER_COUNT, FIRST_CATEGORY, CATEGORY_COUNT = range(4)
"""The fields of an embedding: where its `table` is among the weights, its numbers, where its
`category_rows` begin, and its categories."""
_CONTEXT: Any = np.int64(-1)
_FIRST_COLUMN: Any = np.int64(0)
"""The embedding of the other features, and where they begin. A plain int would compile anew."""


class Layout(NamedTuple):
    """What the kernels know of a `SetTransformer` and its sets."""

    first_column: int
    tables: ndarray
    """As in `set_layout`."""
    embeddings: ndarray
    """A row of fields for each set, and then one for the other features."""
    category_rows: ndarray
    places: ndarray
    """(sets, axes): the columns of a row that are coordinates, or -1."""
    first_channels: ndarray
    """(sets, 2): where a graph's edges in and its edges out begin in a pair."""
    edge_channels: ndarray
    """By feature of all tables, for those of edges: where it, or its first category, is."""


class Sources(NamedTuple):
    """Where a batch's tokens come from."""

    counts: ndarray
    """(decisions, sets): the rows that exist."""
    columns: ndarray
    """Where each token's numbers begin in its decision's inputs."""
    item_rows: ndarray
    """(decisions, the slots of all sets): each slot's token, or `NO_ITEM`."""


@kernel
def locate(layout: Layout, inputs: ndarray, batch: Tokens, sources: Sources) -> None:
    """Fill in all of `batch` and `sources`, given the counts."""
    sources.item_rows.fill(NO_ITEM)
    batch.pairs.fill(0)
    points = np.empty((layout.places.shape[1] + 1, len(sources.columns)), float32)
    token = 0
    first_pair = 0
    for decision in range(len(inputs)):
        first = batch.starts[decision] = token
        count = 1 + sources.counts[decision].sum()
        for other in range(count):
            batch.pair_rows[first + other] = first_pair + other * count - first
        first_pair += count * count
        token = _locate_decision(layout, inputs[decision], batch, sources, decision, points)
        if layout.places.shape[1]:
            _write_distances(points, first, token, batch)
    batch.starts[len(inputs)] = token


@long_kernel
def embed(
    layout: Layout, weights: ndarray, inputs: ndarray, sources: Sources, tokens: ndarray
) -> None:
    """Fill `tokens` with the embeddings."""
    tokens.fill(0)
    token = 0
    for decision in range(len(inputs)):
        first = token
        _embed(layout, _CONTEXT, weights, inputs[decision], _FIRST_COLUMN, tokens[first])
        token += 1
        for index in range(len(layout.tables)):
            for _ in range(sources.counts[decision, index]):
                copy(tokens[first], tokens[token])
                _embed(
                    layout, index, weights, inputs[decision], sources.columns[token], tokens[token]
                )
                token += 1


@long_kernel
def embed_backward(
    layout: Layout, gradients: ndarray, inputs: ndarray, sources: Sources, d_tokens: ndarray
) -> None:
    """Add to the embeddings' gradients. Overwrites `d_tokens`."""
    token = 0
    for decision in range(len(inputs)):
        row = inputs[decision]
        first = token
        token += 1
        for index in range(len(layout.tables)):
            for _ in range(sources.counts[decision, index]):
                _embed_backward(
                    layout, index, gradients, row, sources.columns[token], d_tokens[token]
                )
                add(d_tokens[token], d_tokens[first])
                token += 1
        _embed_backward(layout, _CONTEXT, gradients, row, _FIRST_COLUMN, d_tokens[first])


@kernel
def summarise(
    layout: Layout, inputs: ndarray, counts: ndarray, tokens: ndarray, out: ndarray
) -> None:
    """Fill `out` with what the MLP reads: the plain inputs, the summary, and the categories."""
    width = tokens.shape[1]
    plain_count = layout.embeddings[-1, NUMBER_COUNT]
    out.fill(0)
    token = 0
    for decision in range(len(inputs)):
        copy(inputs[decision], out[decision, :plain_count])
        at = plain_count
        copy(tokens[token], out[decision, at : at + width])
        token += 1
        at += width
        for count in counts[decision]:
            for _ in range(count):
                add_scaled(float32(1 / count), tokens[token], out[decision, at : at + width])
                token += 1
            out[decision, at + width] = np.log1p(count)
            at += width + 1
        copy(inputs[decision, plain_count:], out[decision, at:])


@kernel
def summarise_backward(layout: Layout, counts: ndarray, d_out: ndarray, d_tokens: ndarray) -> None:
    """Add the summary's gradient to `d_tokens`."""
    width = d_tokens.shape[1]
    token = 0
    for decision in range(len(d_out)):
        at = layout.embeddings[-1, NUMBER_COUNT]
        add(d_out[decision, at:], d_tokens[token])
        token += 1
        at += width
        for count in counts[decision]:
            for _ in range(count):
                add_scaled(float32(1 / count), d_out[decision, at:], d_tokens[token])
                token += 1
            at += width + 1


@per_row
def _locate_decision(
    layout: Layout, row: ndarray, batch: Tokens, sources: Sources, decision: int, points: ndarray
) -> int:
    """Note one decision's tokens, with their coordinates and then whether they have any.

    Also writes its edges. Returns the end of its tokens.
    """
    token = batch.starts[decision]
    for axis in range(len(points)):
        points[axis, token] = 0
    token += 1
    at = layout.first_column + HEADER * len(layout.tables)
    first_slot = 0
    for index in range(len(layout.tables)):
        first_node = token
        slots = int(row[layout.first_column + HEADER * index + SLOTS])
        for slot in range(length_of(row, layout.first_column, index, OF_ROWS)):
            if row[at + EXISTS] != 0:
                sources.columns[token] = at + IS_LEGAL
                if slot < slots:
                    sources.item_rows[decision, first_slot + slot] = token
                for axis in range(len(points) - 1):
                    points[axis, token] = row[at + LEAD + max(layout.places[index, axis], 0)]
                    points[-1, token] = layout.places[index, axis] >= 0
                token += 1
            at += LEAD + layout.tables[index, 0, WIDTH]
        first_slot += slots

        for _ in range(length_of(row, layout.first_column, index, OF_EDGES)):
            source, target = first_node + int(row[at]), first_node + int(row[at + 1])
            incoming = batch.pairs[batch.pair_rows[target] + source]
            outgoing = batch.pairs[batch.pair_rows[source] + target]
            _add_edge(layout, index, row[at + LEAD :], incoming[layout.first_channels[index, 0] :])
            _add_edge(layout, index, row[at + LEAD :], outgoing[layout.first_channels[index, 1] :])
            at += LEAD + layout.tables[index, 1, WIDTH]
    return token


@per_row
def _add_edge(layout: Layout, index: int, features: ndarray, channels: ndarray) -> None:
    channels[0] += 1
    for i in range(layout.tables[index, 1, WIDTH]):
        channel = layout.edge_channels[layout.tables[index, 1, FIRST_FEATURE] + i]
        if i < layout.tables[index, 1, NUMBERS]:
            channels[channel] += features[i]
        else:
            channels[channel + int(features[i])] += 1


@inner
def _write_distances(points: ndarray, first: int, end: int, batch: Tokens) -> None:
    has_place = points[-1, first:end]
    squares = np.empty(end - first, float32)
    for token in range(first, end):
        if not points[-1, token]:
            continue
        squares.fill(0)
        for axis in range(len(points) - 1):
            others, own = points[axis, first:end], points[axis, token]
            for i in range(len(squares)):
                squares[i] += (others[i] - own) * (others[i] - own)
        pairs = batch.pairs[batch.pair_rows[token] + first :]
        for i in range(len(squares)):
            pairs[i, 0] = np.sqrt(squares[i]) * has_place[i]


@per_row
def _embed(
    layout: Layout, index: int, weights: ndarray, row: ndarray, column: int, out: ndarray
) -> None:
    """Add to `out` the `RowEmbedding` of the features from a column on."""
    table, numbers = layout.embeddings[index, TABLE], layout.embeddings[index, NUMBER_COUNT]
    width = len(out)
    for at in range(0, width, LANES):
        total = load(out, at) + load(weights, table + at)
        for i in range(numbers):
            total += splat(row[np.uint64(column + i)]) * load(weights, table + (1 + i) * width + at)
        store(out, at, total)
    for i in range(layout.embeddings[index, CATEGORY_COUNT]):
        add(weights[table + _category_row(layout, index, i, row, column) * width :], out)


@per_row
def _embed_backward(
    layout: Layout, index: int, gradients: ndarray, row: ndarray, column: int, d_out: ndarray
) -> None:
    table, numbers = layout.embeddings[index, TABLE], layout.embeddings[index, NUMBER_COUNT]
    width = len(d_out)
    for at in range(0, width, LANES):
        gradient = load(d_out, at)
        store(gradients, table + at, load(gradients, table + at) + gradient)
        for i in range(numbers):
            place = table + (1 + i) * width + at
            product = splat(row[np.uint64(column + i)]) * gradient
            store(gradients, place, load(gradients, place) + product)
    for i in range(layout.embeddings[index, CATEGORY_COUNT]):
        first = table + _category_row(layout, index, i, row, column) * width
        add(d_out, gradients[first : first + width])


@per_row
def _category_row(layout: Layout, index: int, category: int, row: ndarray, column: int) -> int:
    """Return the row of an embedding's table for the value that one of its categories has."""
    first_row = layout.category_rows[layout.embeddings[index, FIRST_CATEGORY] + category]
    return first_row + int(row[column + layout.embeddings[index, NUMBER_COUNT] + category])
