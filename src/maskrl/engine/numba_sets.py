"""A `SetTransformer` on NumPy arrays, run by kernels over the rows that exist."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray

from maskrl.engine.scratch import Room
from maskrl.engine.set_normalizer import layouts_of, tables_of
from maskrl.kernels import attention, set_layout, set_tokens
from maskrl.kernels.linear import Layers
from maskrl.networks.attention import HEADS, RowEmbedding, SetTransformer
from maskrl.spec.sets.layout import HEADER, SLOTS


class Candidates(NamedTuple):
    """A batch's items, laid out as `kernels.pointer` takes them."""

    items: ndarray
    item_rows: ndarray
    pair_rows: ndarray
    pairs: ndarray
    slots: tuple[int, ...]
    """How many columns of `item_rows` each set has."""

    @classmethod
    def of_one_set(cls, items: ndarray, item_rows: ndarray) -> "Candidates":
        return cls(items, item_rows, NO_PAIR_ROWS, NO_PAIRS, (item_rows.shape[1],))


NO_PAIR_ROWS = np.empty(0, np.int64)
NO_PAIRS = np.empty((0, 0), np.float32)


class SetPass(NamedTuple):
    """What the transformer has made of a batch."""

    encoded: ndarray
    """What the MLP reads."""
    candidates: Candidates
    backward: Callable[[ndarray, ndarray], None]
    """Takes the gradients at `encoded` and at the items, and may overwrite the second."""


class ArraySets:
    """The kernels' view of a `SetTransformer`, whose attention layers are `layers`."""

    def __init__(self, transformer: SetTransformer, layers: Layers) -> None:
        self._layers = layers
        self._layout = _layout_of(transformer)
        self._depth = len(transformer.layers)
        self._width = transformer.width
        self._channels = transformer.channels
        self._encoded_width = self._layout.first_column + transformer.summary_width
        first = self._layout.first_column
        self._slot_columns = slice(first + SLOTS, first + HEADER * len(transformer.rows), HEADER)

    def __call__(self, inputs: ndarray, room: Room) -> SetPass:
        layout, layers = self._layout, self._layers
        rows = len(inputs)
        counts = np.empty((rows, len(layout.tables)), np.int64)
        set_layout.count_rows(inputs, layout.first_column, layout.tables, counts)
        sizes = counts.sum(1) + 1
        count = int(sizes.sum())
        slots = tuple(map(int, inputs[0, self._slot_columns].tolist()))

        batch = attention.Tokens(
            starts=np.empty(rows + 1, np.int64),
            pair_rows=np.empty(count, np.int64),
            pairs=room("pairs", (int(sizes @ sizes), self._channels)),
        )
        item_rows = np.empty((rows, sum(slots)), np.int32)
        sources = set_tokens.Sources(counts, np.empty(count, np.int64), item_rows)
        tape = self._tape(room, "", self._depth, count)
        encoded = room("encoded", (rows, self._encoded_width))
        set_tokens.locate(layout, inputs, batch, sources)
        set_tokens.embed(layout, layers.weights, inputs, sources, tape.tokens[0])
        attention.forward(layers, batch, tape)
        set_tokens.summarise(layout, inputs, counts, tape.tokens[-1], encoded)

        def backward(d_encoded: ndarray, d_tokens: ndarray) -> None:
            set_tokens.summarise_backward(layout, counts, d_encoded, d_tokens)
            attention.backward(layers, batch, tape, self._tape(room, "d_", 1, count), d_tokens)
            set_tokens.embed_backward(layout, layers.gradients, inputs, sources, d_tokens)

        candidates = Candidates(tape.tokens[-1], item_rows, batch.pair_rows, batch.pairs, slots)
        return SetPass(encoded, candidates, backward)

    def _tape(self, room: Room, prefix: str, depth: int, count: int) -> attention.Tape:
        width = self._width
        return attention.Tape(
            tokens=room(f"{prefix}tokens", (depth + 1, count, width)),
            projected=room(f"{prefix}projected", (depth, count, 3 * width)),
            mixed=room(f"{prefix}mixed", (depth, count, width + HEADS * self._channels)),
            merged=room(f"{prefix}merged", (depth, count, width)),
            expanded=room(f"{prefix}expanded", (depth, count, 2 * width)),
        )


def _layout_of(transformer: SetTransformer) -> set_tokens.Layout:
    sets = transformer.sets
    embeddings = []
    category_rows: list[int] = []
    for layer in [*cast(list[RowEmbedding], list(transformer.rows)), transformer.context]:
        offset = layer.table.storage_offset()
        embeddings.append(
            [offset, layer.number_count, len(category_rows), len(layer.category_rows)]
        )
        category_rows += layer.category_rows.tolist()

    axes = max(len(member.place) for member in sets.members)
    places = [member.place or [-1] * axes for member in sets.members]
    channel = int(axes > 0)
    first_channels = []
    for member in sets.members:
        one_way = 0 if member.edge is None else 1 + member.edge.one_hot_width
        first_channels.append([channel, channel + one_way])
        channel += 2 * one_way
    edge_channels = []
    for layout in layouts_of(sets):
        sizes = np.append(np.ones(layout.category_columns.start, np.int64), layout.category_sizes)
        edge_channels += (1 + sizes.cumsum() - sizes).tolist()

    return set_tokens.Layout(
        first_column=sets.first_column,
        tables=tables_of(sets),
        embeddings=np.array(embeddings, np.int64),
        category_rows=np.array(category_rows, np.int64),
        places=np.array(places, np.int64).reshape(len(places), axes),
        first_channels=np.array(first_channels, np.int64),
        edge_channels=np.array(edge_channels, np.int64),
    )
