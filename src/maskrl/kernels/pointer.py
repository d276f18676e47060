"""The layers that pick a candidate (`PointerLayers` in `networks/heads.py`), both ways."""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import linear
from maskrl.kernels.jit import inner, per_row
from maskrl.kernels.linear import Layers, add, copy
from maskrl.kernels.set_encoder import NO_ITEM

KEY, QUERY, SCORE, EMBEDDING, EXTRAS = linear.layer_numbers(5)
"""The rows of `Layers.table`. The extra options' items are listed as a layer without a bias."""


class Pointer(NamedTuple):
    """A pointer's layers, and a batch's candidates."""

    layers: Layers
    extra_logits: ndarray
    """What is added to the logit of each extra option."""
    items: ndarray
    item_rows: ndarray
    """As in `set_encoder`."""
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
    queries = np.empty((len(states), pointer.keys.shape[1]), float32)
    linear.forward(pointer.layers, QUERY, states, queries)
    return queries


@per_row
def logits(pointer: Pointer, row: int, query: ndarray, options: ndarray, out: ndarray) -> None:
    """Fill `out` with the logits of these options of one decision."""
    weights, _, table = pointer.layers
    weight = weights[table[SCORE, 0] :]
    slots = pointer.item_rows.shape[1]
    for k in range(len(options)):
        key = pointer.keys[_key_row(pointer, row, options[k])]
        total = float32(0)
        for i in range(len(query)):
            joined = key[i] + query[i]
            total += weight[i] * (float32(0) if joined < 0 else joined)  # NaN must survive.
        out[k] = total + weights[table[SCORE, 1]]
        if options[k] >= slots:
            out[k] += pointer.extra_logits[options[k] - slots]


@per_row
def logits_backward(
    pointer: Pointer,
    d: Gradients,
    row: int,
    query: ndarray,
    options: ndarray,
    d_out: ndarray,
    d_query: ndarray,
) -> None:
    """Backpropagate `logits`: add to the gradients of the score layer, the keys and the query."""
    weights, gradients, table = pointer.layers
    weight = weights[table[SCORE, 0] :]
    d_weight = gradients[table[SCORE, 0] :]
    for k in range(len(options)):
        key_row = _key_row(pointer, row, options[k])
        key = pointer.keys[key_row]
        d_key = d.keys[key_row]
        gradient = d_out[k]
        gradients[table[SCORE, 1]] += gradient
        for i in range(len(query)):
            joined = key[i] + query[i]
            d_weight[i] += gradient * joined * float32(joined > 0)
        for i in range(len(query)):
            d_joined = gradient * weight[i] * float32(key[i] + query[i] > 0)
            d_key[i] += d_joined
            d_query[i] += d_joined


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
        add(d_picked[row], d.items[_key_row(pointer, row, discrete[row, part])])


@per_row
def _key_row(pointer: Pointer, row: int, option: int) -> int:
    """Return where an option is in `keys`. A repaired mask may allow a slot that is padding."""
    slots = pointer.item_rows.shape[1]
    if option >= slots:
        return len(pointer.items) + 1 + option - slots
    item = pointer.item_rows[row, option]
    return len(pointer.items) if item == NO_ITEM else item


@inner
def _extras_in(flat: ndarray, table: ndarray) -> ndarray:
    return linear.weight_in(flat, table, EXTRAS).reshape(-1)


@inner
def _other_items(pointer: Pointer) -> ndarray:
    """Return the item of padding, which is zero, and then those of the extra options."""
    others = np.zeros((1 + len(pointer.extra_logits), pointer.keys.shape[1]), float32)
    copy(_extras_in(pointer.layers.weights, pointer.layers.table), others[1:].reshape(-1))
    return others


@inner
def _picked_items(pointer: Pointer, discrete: ndarray, part: int, rows: int) -> ndarray:
    count = len(pointer.items)
    others = _other_items(pointer)
    picked = np.empty((rows, others.shape[1]), float32)
    for row in range(rows):
        index = _key_row(pointer, row, discrete[row, part])
        copy(pointer.items[index] if index < count else others[index - count], picked[row])
    return picked
