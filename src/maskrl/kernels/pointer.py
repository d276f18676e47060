"""The layers that pick a row of a set (`PointerLayers` in `networks/heads.py`), both ways."""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import linear
from maskrl.kernels.jit import inner, per_row
from maskrl.kernels.linear import Layers, add, add_scaled, copy
from maskrl.kernels.set_encoder import NO_ITEM

KEY, QUERY, SCORE, EMBEDDING, EXTRAS, LINK = linear.layer_numbers(6)
"""The rows of `Layers.table`. The last two are listed as layers without a bias."""
FIRST_SLOT, SLOTS, FIRST_EXTRA, PART_BEFORE = range(4)
"""The fields of `Pointer.parts`. The last is the latest part before it that picks a row, or -1."""


class Pointer(NamedTuple):
    """A pointer's layers, and a batch's candidates."""

    layers: Layers
    extra_logits: ndarray
    """What is added to the logit of each extra option."""
    parts: ndarray
    """For each part that picks a row: where its options are in `item_rows` and among the extras."""
    items: ndarray
    item_rows: ndarray
    """As in `set_encoder`, with the slots of all sets side by side."""
    pair_rows: ndarray
    pairs: ndarray
    """As in `attention.Tokens`. They may have no channels."""
    keys: ndarray
    """Room for a key for each item, then for padding, and then for each extra option."""


class Gradients(NamedTuple):
    """The gradients at a `Pointer`'s items and keys. Both have as many rows as it has keys."""

    items: ndarray
    keys: ndarray


@inner
def make_keys(pointer: Pointer) -> None:
    count = len(pointer.items)
    linear.forward(pointer.layers, KEY, pointer.items, pointer.keys[:count])
    linear.forward(pointer.layers, KEY, _other_items(pointer), pointer.keys[count:])


@inner
def make_keys_backward(pointer: Pointer, d: Gradients) -> None:
    """Finish the backward pass: add the keys' gradients to the items' and to the parameters'."""
    layers = pointer.layers
    count = len(pointer.items)
    linear.backward(layers, KEY, pointer.items, d.keys[:count], d.items[:count])
    linear.backward(layers, KEY, _other_items(pointer), d.keys[count:], d.items[count:])
    add(d.items[count + 1 :].reshape(-1), _extras_in(layers.gradients, layers.table))


@inner
def make_queries(pointer: Pointer, states: ndarray) -> ndarray:
    """Return a query for each state, and then two rows of room."""
    queries = np.empty((len(states) + 2, pointer.keys.shape[1]), float32)
    linear.forward(pointer.layers, QUERY, states, queries[: len(states)])
    return queries


@per_row
def logits(
    pointer: Pointer,
    discrete: ndarray,
    row: int,
    part: int,
    queries: ndarray,
    options: ndarray,
    out: ndarray,
) -> None:
    """Fill `out` with the logits of these options of one decision."""
    weights, _, table = pointer.layers
    weight = weights[table[SCORE, 0] :]
    before = _item_before(pointer, discrete, row, part)
    for k in range(len(options)):
        key_row = _key_row(pointer, row, part, options[k])
        key = pointer.keys[key_row]
        query = queries[_link(pointer, queries, row, before, key_row)]
        total = float32(0)
        for i in range(len(query)):
            joined = key[i] + query[i]
            total += weight[i] * (float32(0) if joined < 0 else joined)  # NaN must survive.
        out[k] = total + weights[table[SCORE, 1]]
        if key_row > len(pointer.items):
            out[k] += pointer.extra_logits[key_row - len(pointer.items) - 1]


@per_row
def logits_backward(
    pointer: Pointer,
    d: Gradients,
    discrete: ndarray,
    row: int,
    part: int,
    queries: ndarray,
    options: ndarray,
    d_out: ndarray,
    d_query: ndarray,
) -> None:
    """Backpropagate `logits`: add to the gradients of its layers, the keys and the query."""
    weights, gradients, table = pointer.layers
    weight = weights[table[SCORE, 0] :]
    d_weight = gradients[table[SCORE, 0] :]
    d_joined = queries[-1]
    width = len(d_joined)
    before = _item_before(pointer, discrete, row, part)
    for k in range(len(options)):
        key_row = _key_row(pointer, row, part, options[k])
        key = pointer.keys[key_row]
        query = queries[_link(pointer, queries, row, before, key_row)]
        gradient = d_out[k]
        gradients[table[SCORE, 1]] += gradient
        for i in range(width):
            joined = key[i] + query[i]
            d_weight[i] += gradient * joined * float32(joined > 0)
        for i in range(width):
            d_joined[i] = gradient * weight[i] * float32(key[i] + query[i] > 0)
        add(d_joined, d.keys[key_row])
        add(d_joined, d_query)
        if before != NO_ITEM and key_row < len(pointer.items):
            pair = pointer.pairs[pointer.pair_rows[before] + key_row]
            for channel in range(len(pair)):
                first = table[LINK, 0] + channel * width
                add_scaled(pair[channel], d_joined, gradients[first : first + width])


@inner
def embed(pointer: Pointer, discrete: ndarray, part: int, out: ndarray) -> None:
    """Fill `out` with the embedding of what each decision has picked for this part."""
    linear.forward(pointer.layers, EMBEDDING, _picked_items(pointer, discrete, part, len(out)), out)


@inner
def embed_backward(
    pointer: Pointer, d: Gradients, discrete: ndarray, part: int, d_out: ndarray
) -> None:
    picked = _picked_items(pointer, discrete, part, len(d_out))
    d_picked = np.zeros(picked.shape, float32)
    linear.backward(pointer.layers, EMBEDDING, picked, d_out, d_picked)
    for row in range(len(picked)):
        add(d_picked[row], d.items[_key_row(pointer, row, part, discrete[row, part])])


@per_row
def _key_row(pointer: Pointer, row: int, part: int, option: int) -> int:
    """Return where an option is in `keys`. A repaired mask may allow a slot that is padding."""
    slots = pointer.parts[part, SLOTS]
    if option >= slots:
        return len(pointer.items) + 1 + pointer.parts[part, FIRST_EXTRA] + option - slots
    item = pointer.item_rows[row, pointer.parts[part, FIRST_SLOT] + option]
    return len(pointer.items) if item == NO_ITEM else item


@per_row
def _item_before(pointer: Pointer, discrete: ndarray, row: int, part: int) -> int:
    """Return the item that was picked last, if there is one and it has pairs, or else `NO_ITEM`."""
    earlier = pointer.parts[part, PART_BEFORE]
    if earlier < 0 or not pointer.pairs.shape[1]:
        return NO_ITEM
    item = _key_row(pointer, row, earlier, discrete[row, earlier])
    return item if item < len(pointer.items) else NO_ITEM


@per_row
def _link(pointer: Pointer, queries: ndarray, row: int, before: int, item: int) -> int:
    """Return the row of `queries` with a decision's query, plus what this item's pair adds."""
    if before == NO_ITEM or item >= len(pointer.items):
        return row
    query = queries[-2]
    copy(queries[row], query)
    pair = pointer.pairs[pointer.pair_rows[before] + item]
    for channel in range(len(pair)):
        first = pointer.layers.table[LINK, 0] + channel * len(query)
        add_scaled(pair[channel], pointer.layers.weights[first:], query)
    return len(queries) - 2


@inner
def _extras_in(flat: ndarray, table: ndarray) -> ndarray:
    return linear.weight_in(flat, table, EXTRAS).reshape(-1)


@inner
def _other_items(pointer: Pointer) -> ndarray:
    """Return the item of padding, which is zero, and then those of the extra options."""
    others = np.zeros((1 + len(pointer.extra_logits), pointer.items.shape[1]), float32)
    copy(_extras_in(pointer.layers.weights, pointer.layers.table), others[1:].reshape(-1))
    return others


@inner
def _picked_items(pointer: Pointer, discrete: ndarray, part: int, rows: int) -> ndarray:
    count = len(pointer.items)
    others = _other_items(pointer)
    picked = np.empty((rows, others.shape[1]), float32)
    for row in range(rows):
        index = _key_row(pointer, row, part, discrete[row, part])
        copy(pointer.items[index] if index < count else others[index - count], picked[row])
    return picked
