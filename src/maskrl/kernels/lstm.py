"""The LSTM of `RecurrentCore`, forward and backward, over sequences that are laid end to end.

No sequence is padded: each step runs on those that are long enough.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import linear
from maskrl.kernels.jit import inner, long_kernel, per_row
from maskrl.kernels.linear import Layers, add, copy
from maskrl.kernels.simd_math import sigmoid_of, tanh_of

FROM_INPUT, FROM_HIDDEN = linear.layer_numbers(2)
"""The rows of the two layers in `Layers.table`."""


class Tape(NamedTuple):
    """What the forward pass leaves for the backward one, with a row for each decision."""

    gates: ndarray
    """In PyTorch's order: input, forget, candidate, output."""
    hidden_before: ndarray
    cell_before: ndarray
    squashed_cell: ndarray


@long_kernel
def forward(
    layers: Layers,
    inputs: ndarray,
    lengths: ndarray,
    states: ndarray,
    first_state: int,
    tape: Tape,
    next_states: ndarray,
    out: ndarray,
) -> None:
    """Fill `out` with the inputs and then the LSTM's output, and `next_states` after each row.

    Args:
        lengths: The sequences' lengths.
        states: The state before each row. Only that of a sequence's first is read.
        first_state: The column of `states` and `next_states` at which this LSTM's begins.
    """
    size = tape.cell_before.shape[1]
    rows = np.empty(len(lengths), np.int64)
    hidden = np.empty((len(lengths), size), float32)
    from_hidden = np.empty((len(lengths), 4 * size), float32)
    linear.forward(layers, FROM_INPUT, inputs, tape.gates)

    for step in range(_longest(lengths)):
        count = _find_rows(lengths, step, rows)
        for i in range(count):
            row = rows[i]
            before = next_states[row - 1, first_state:] if step else states[row, first_state:]
            copy(before, hidden[i])
            copy(before, tape.hidden_before[row])
            copy(before[size:], tape.cell_before[row])
        linear.forward(layers, FROM_HIDDEN, hidden[:count], from_hidden[:count])
        for i in range(count):
            row = rows[i]
            add(from_hidden[i], tape.gates[row])
            _cell(tape, row, next_states[row, first_state:])
            copy(inputs[row], out[row, :-size])
            copy(next_states[row, first_state:], out[row, -size:])


@long_kernel
def backward(
    layers: Layers, inputs: ndarray, lengths: ndarray, tape: Tape, d_out: ndarray, d_inputs: ndarray
) -> None:
    """Add to the parameters' gradients, and fill `d_inputs`. Overwrites `d_out` and the tape."""
    size = tape.cell_before.shape[1]
    rows = np.empty(len(lengths), np.int64)
    d_cells = np.zeros((len(inputs), size), float32)
    d_gates = np.empty((len(lengths), 4 * size), float32)
    d_hidden = np.empty((len(lengths), size), float32)

    for step in range(_longest(lengths) - 1, -1, -1):
        count = _find_rows(lengths, step, rows)
        for i in range(count):
            row = rows[i]
            _cell_backward(tape, row, d_out[row, -size:], d_cells[row], d_gates[i])
            copy(d_gates[i], tape.gates[row])
        if step:
            d_hidden.fill(0)
            linear.add_input_gradient(layers, FROM_HIDDEN, d_gates[:count], d_hidden[:count])
            for i in range(count):
                add(d_hidden[i], d_out[rows[i] - 1, -size:])
                copy(d_cells[rows[i]], d_cells[rows[i] - 1])

    for row in range(len(inputs)):
        copy(d_out[row], d_inputs[row])
    linear.add_gradients(layers, FROM_HIDDEN, tape.hidden_before, tape.gates)
    linear.backward(layers, FROM_INPUT, inputs, tape.gates, d_inputs)


@inner
def _longest(lengths: ndarray) -> int:
    longest = 0
    for length in lengths:
        longest = max(longest, length)
    return longest


@inner
def _find_rows(lengths: ndarray, step: int, rows: ndarray) -> int:
    """List the row at this step of each sequence that is so long. Returns how many are."""
    count = first = 0
    for length in lengths:
        if step < length:
            rows[count] = first + step
            count += 1
        first += length
    return count


@per_row
def _cell(tape: Tape, row: int, state: ndarray) -> None:
    """Activate a row's gates in place, and write its hidden state and then its cell to `state`."""
    size = tape.cell_before.shape[1]
    gates = tape.gates[row]
    input_gate, forget, candidate, output = (
        gates,
        gates[size:],
        gates[2 * size :],
        gates[3 * size :],
    )
    for i in range(2 * size):
        gates[i] = sigmoid_of(gates[i])
    for i in range(size):
        candidate[i] = tanh_of(candidate[i])
    for i in range(size):
        output[i] = sigmoid_of(output[i])

    cell = state[size:]
    for i in range(size):
        cell[i] = forget[i] * tape.cell_before[row, i] + input_gate[i] * candidate[i]
    for i in range(size):
        tape.squashed_cell[row, i] = tanh_of(cell[i])
    for i in range(size):
        state[i] = output[i] * tape.squashed_cell[row, i]


@per_row
def _cell_backward(
    tape: Tape, row: int, d_hidden: ndarray, d_cell: ndarray, d_gates: ndarray
) -> None:
    """Fill in the gradient before the gates' activations. `d_cell` becomes the earlier cell's."""
    size = len(d_cell)
    gates = tape.gates[row]
    input_gate, forget, candidate, output = (
        gates,
        gates[size:],
        gates[2 * size :],
        gates[3 * size :],
    )
    squashed = tape.squashed_cell[row]
    one = float32(1)
    for i in range(size):
        d_cell[i] += d_hidden[i] * output[i] * (one - squashed[i] * squashed[i])

    d_gate = d_gates[3 * size :]
    for i in range(size):
        d_gate[i] = d_hidden[i] * squashed[i] * output[i] * (one - output[i])
    d_gate = d_gates
    for i in range(size):
        d_gate[i] = d_cell[i] * candidate[i] * input_gate[i] * (one - input_gate[i])
    d_gate = d_gates[size:]
    for i in range(size):
        d_gate[i] = d_cell[i] * tape.cell_before[row, i] * forget[i] * (one - forget[i])
    d_gate = d_gates[2 * size :]
    for i in range(size):
        d_gate[i] = d_cell[i] * input_gate[i] * (one - candidate[i] * candidate[i])

    for i in range(size):
        d_cell[i] *= forget[i]
