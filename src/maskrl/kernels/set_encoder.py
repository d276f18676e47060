"""`SetEncoder`, forward and backward, over the candidates that exist.

Those of all decisions lie end to end. `item_rows` is (decisions, slots), and has each slot's place
among them, or `NO_ITEM` for padding.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import linear
from maskrl.kernels.jit import inner, kernel, long_kernel
from maskrl.kernels.linear import Layers, add, copy, relu, relu_backward

NO_ITEM = -1
_FIRST, _SECOND = linear.layer_numbers(2)
"""The rows of the two layers in `Layers.table`."""


class Tape(NamedTuple):
    """Each candidate's features, and what the two layers make of them."""

    features: ndarray
    hidden: ndarray
    items: ndarray


@kernel
def number_items(inputs: ndarray, first_column: int, item_rows: ndarray) -> int:
    """Fill `item_rows` from the flag that ends each slot in `inputs`. Returns how many are set."""
    slots = item_rows.shape[1]
    slot_width = (inputs.shape[1] - first_column) // slots
    count = 0
    for row in range(len(inputs)):
        for slot in range(slots):
            is_real = inputs[row, first_column + (slot + 1) * slot_width - 1] != 0
            item_rows[row, slot] = count if is_real else NO_ITEM
            count += is_real
    return count


@long_kernel
def forward(
    layers: Layers, inputs: ndarray, plain_count: int, item_rows: ndarray, tape: Tape, out: ndarray
) -> None:
    """Fill the tape, and `out` with what the MLP reads.

    That is the first `plain_count` inputs, the items' summary, and the categorical inputs.
    """
    slots = item_rows.shape[1]
    slot_width = tape.features.shape[1] + 1
    first_column = inputs.shape[1] - slots * slot_width
    for row in range(len(inputs)):
        for slot in range(slots):
            item = item_rows[row, slot]
            if item != NO_ITEM:
                copy(inputs[row, first_column + slot * slot_width :], tape.features[item])
    linear.forward(layers, _FIRST, tape.features, tape.hidden)
    relu(tape.hidden.reshape(-1))
    linear.forward(layers, _SECOND, tape.hidden, tape.items)
    relu(tape.items.reshape(-1))

    width = tape.items.shape[1]
    end = 0
    for row in range(len(inputs)):
        first = end
        end += _count(item_rows[row])
        summary = out[row, plain_count : plain_count + 2 * width + 1]
        _summarise(tape.items[first:end], summary)
        copy(inputs[row], out[row, :plain_count])
        copy(inputs[row, plain_count:], out[row, plain_count + len(summary) :])


@long_kernel
def backward(
    layers: Layers,
    plain_count: int,
    item_rows: ndarray,
    tape: Tape,
    out: ndarray,
    d_out: ndarray,
    d_items: ndarray,
) -> None:
    """Add to the parameters' gradients. Overwrites `d_out`, `d_items` and the tape."""
    end = 0
    for row in range(len(out)):
        first = end
        end += _count(item_rows[row])
        summary = out[row, plain_count:]
        d_summary = d_out[row, plain_count:]
        _summarise_backward(tape.items[first:end], summary, d_summary, d_items[first:end])

    relu_backward(tape.items.reshape(-1), d_items.reshape(-1))
    d_hidden = tape.items
    d_hidden.fill(0)
    linear.backward(layers, _SECOND, tape.hidden, d_items, d_hidden)
    relu_backward(tape.hidden.reshape(-1), d_hidden.reshape(-1))
    linear.add_gradients(layers, _FIRST, tape.features, d_hidden)


@inner
def _count(item_rows: ndarray) -> int:
    count = 0
    for i in range(len(item_rows)):
        count += item_rows[i] != NO_ITEM
    return count


@inner
def _summarise(items: ndarray, summary: ndarray) -> None:
    """Write the items' mean, their maximum, and the log of 1 + their count."""
    count, width = items.shape
    summary.fill(0)
    mean = summary[:width]
    top = summary[width:]
    for item in range(count):
        add(items[item], mean)
        for i in range(width):
            top[i] = items[item, i] if items[item, i] > top[i] else top[i]
    for i in range(width):
        mean[i] /= float32(max(count, 1))
    summary[-1] = np.log1p(count)


@inner
def _summarise_backward(
    items: ndarray, summary: ndarray, d_summary: ndarray, d_items: ndarray
) -> None:
    """Add to `d_items`. Of equal items, the first takes all of the maximum's gradient."""
    count, width = items.shape
    top = summary[width:]
    d_top = d_summary[width:]
    share = float32(1 / max(count, 1))
    for item in range(count):
        for i in range(width):
            as_top = d_top[i] * float32(items[item, i] == top[i])
            d_top[i] -= as_top
            d_items[item, i] += share * d_summary[i] + as_top
