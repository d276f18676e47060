"""`AutoregressiveHead`, forward and backward, over the legal options.

A *position* is a part's place in the order of picking. Acting goes one position at a time, by
`begin` and `advance`; an update runs the same two along the stored actions.

`pointer` and `gru` are None for a head without candidates, or with a single part. Numba then leaves
their code out.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import linear
from maskrl.kernels import pointer as pointing
from maskrl.kernels.jit import inner, long_kernel, per_row
from maskrl.kernels.linear import Layers, add, add_scaled, copy
from maskrl.kernels.masked_head import DENSE_SHARE
from maskrl.kernels.pointer import Gradients, Pointer
from maskrl.kernels.simd_math import sigmoid_of, tanh_of

CONTEXT, FROM_INPUT, FROM_HIDDEN, MIX, GATE = linear.layer_numbers(5)
"""The first rows of `Layers.table`. Each part's last layer and its embedding follow, in turn."""
POINTS = -1
"""What stands for the last layer of a part that picks a candidate."""


class Decoder(NamedTuple):
    """The head's layers, and room for what it computes."""

    layers: Layers
    order: ndarray
    last_layers: ndarray
    """The row of each part's last layer in `layers.table`, or `POINTS`."""
    context: ndarray
    """(rows, width)."""
    states: ndarray
    """(positions, rows, width): what the last layers read. Acting has room for one position."""


class GRU(NamedTuple):
    """What a decoder of several parts needs besides. The last four are kept as `states` are."""

    positions: ndarray
    ranges: ndarray
    """The lowest and highest value of each continuous part, to which it is clipped to be read."""
    scales: ndarray
    """What each position multiplies the context by."""
    inputs: ndarray
    gates: ndarray
    from_hidden: ndarray
    hidden: ndarray
    """The GRU's state after each position."""


@inner
def begin(decoder: Decoder, gru: GRU | None, pointer: Pointer | None, features: ndarray) -> None:
    """Compute what all positions share, from the trunk's output."""
    linear.forward(decoder.layers, CONTEXT, features, decoder.context[: len(features)])
    if gru is not None:
        linear.forward(decoder.layers, GATE, gru.positions, gru.scales)
    if pointer is not None:
        pointing.make_keys(pointer)


@inner
def advance(
    decoder: Decoder,
    gru: GRU | None,
    pointer: Pointer | None,
    position: int,
    discrete: ndarray,
    continuous: ndarray,
) -> ndarray:
    """Return the states at a position, given the values of the parts before it."""
    rows = len(discrete)
    now = position % len(decoder.states)
    states = decoder.states[now, :rows]
    if gru is None:
        for row in range(rows):
            for i in range(states.shape[1]):
                states[row, i] = tanh_of(decoder.context[row, i])
        return states

    layers = decoder.layers
    inputs = gru.inputs[now, :rows]
    hidden = gru.hidden[now, :rows]
    from_hidden = gru.from_hidden[now, :rows]
    if position:
        _embed(decoder, gru, pointer, decoder.order[position - 1], discrete, continuous, inputs)
        hidden_before = gru.hidden[(position - 1) % len(decoder.states), :rows]
        linear.forward(layers, FROM_HIDDEN, hidden_before, from_hidden)
    else:
        inputs.fill(0)
        hidden.fill(0)
        hidden_before = hidden
        linear.fill_with_bias(layers, FROM_HIDDEN, from_hidden)
    for row in range(rows):
        add(decoder.context[row], inputs[row])
        add(gru.positions[position], inputs[row])

    gates = gru.gates[now, :rows]
    linear.forward(layers, FROM_INPUT, inputs, gates)
    for row in range(rows):
        _cell(gates[row], from_hidden[row], hidden_before[row], hidden[row])

    linear.forward(layers, MIX, hidden, states)
    for row in range(rows):
        for i in range(states.shape[1]):
            scaled = decoder.context[row, i] * gru.scales[position, i]
            states[row, i] = tanh_of(states[row, i] + scaled)
    return states


@long_kernel
def forward(
    decoder: Decoder,
    gru: GRU | None,
    pointer: Pointer | None,
    features: ndarray,
    discrete: ndarray,
    continuous: ndarray,
    spans: ndarray,
    options: ndarray,
    out: ndarray,
) -> None:
    """Fill `out` with the outputs at `options`, along these actions.

    `spans` and `options` are as `list_options` leaves them.
    """
    begin(decoder, gru, pointer, features)
    for position, part in enumerate(decoder.order):
        states = advance(decoder, gru, pointer, position, discrete, continuous)
        layer = decoder.last_layers[part]
        if layer != POINTS:
            _last_layer(decoder.layers, layer, states, spans[part], options, out)
        elif pointer is not None:
            queries = pointing.make_queries(pointer, states)
            for row in range(len(states)):
                first, end = spans[part, row]
                pointing.logits(
                    pointer, discrete, row, part, queries, options[first:end], out[first:]
                )


@long_kernel
def backward(
    decoder: Decoder,
    gru: GRU | None,
    pointer: Pointer | None,
    d_pointer: Gradients | None,
    features: ndarray,
    discrete: ndarray,
    continuous: ndarray,
    spans: ndarray,
    options: ndarray,
    d_out: ndarray,
    d_features: ndarray,
) -> None:
    """Add to the parameters' gradients and `d_pointer`, and fill `d_features`."""
    layers = decoder.layers
    shape = len(features), decoder.context.shape[1]
    d_context = np.zeros(shape, float32)
    d_hidden = np.zeros(shape, float32)
    d_states = np.empty(shape, float32)
    d_scales = np.zeros((len(decoder.order), shape[1]), float32)

    for position in range(len(decoder.order) - 1, -1, -1):
        part = decoder.order[position]
        layer = decoder.last_layers[part]
        states = decoder.states[position, : len(features)]
        d_states.fill(0)
        if layer != POINTS:
            _last_layer_backward(layers, layer, states, spans[part], options, d_out, d_states)
        elif pointer is not None and d_pointer is not None:
            _point_backward(
                pointer, d_pointer, discrete, part, states, spans[part], options, d_out, d_states
            )
        for row in range(len(states)):
            for i in range(shape[1]):
                d_states[row, i] *= float32(1) - states[row, i] * states[row, i]

        if gru is not None:
            for row in range(len(states)):
                for i in range(shape[1]):
                    d_context[row, i] += d_states[row, i] * gru.scales[position, i]
                for i in range(shape[1]):
                    d_scales[position, i] += d_states[row, i] * decoder.context[row, i]
            linear.backward(layers, MIX, gru.hidden[position, : len(states)], d_states, d_hidden)
            _step_backward(layers, gru, position, d_hidden, d_states)
            if position:
                earlier = decoder.order[position - 1]
                _embed_backward(
                    decoder, gru, pointer, d_pointer, earlier, discrete, continuous, d_states
                )
        add(d_states.reshape(-1), d_context.reshape(-1))

    if gru is not None:
        linear.add_gradients(layers, GATE, gru.positions, d_scales)
    if pointer is not None and d_pointer is not None:
        pointing.make_keys_backward(pointer, d_pointer)
    d_features.fill(0)
    linear.backward(layers, CONTEXT, features, d_context, d_features)


@long_kernel
def list_options(
    segments: ndarray, columns: ndarray, offsets: ndarray, spans: ndarray, options: ndarray
) -> None:
    """Turn `LegalSets.columns` into each part's own `options`, where a mean is option 0.

    `spans` becomes (parts, rows, 2): where each part's options begin and end.
    """
    discrete_count = len(offsets) - 1
    for row in range(len(segments)):
        for part in range(len(spans)):
            if part < discrete_count:
                first, end = segments[row, part], segments[row, part + 1]
                first_column = offsets[part]
            else:
                first = segments[row, discrete_count] + part - discrete_count
                end = first + 1
                first_column = columns[first]
            spans[part, row, 0] = first
            spans[part, row, 1] = end
            for k in range(np.uint64(first), np.uint64(end)):
                options[k] = columns[k] - first_column


# The last layer of a token or a continuous part


@inner
def _is_dense(layers: Layers, layer: int, spans: ndarray) -> bool:
    count = 0
    for row in range(len(spans)):
        count += spans[row, 1] - spans[row, 0]
    return count > max(DENSE_SHARE * layers.table[layer, 3], 4) * len(spans)


@inner
def _last_layer(
    layers: Layers, layer: int, states: ndarray, spans: ndarray, options: ndarray, out: ndarray
) -> None:
    if not _is_dense(layers, layer, spans):
        for row in range(len(states)):
            first, end = spans[row]
            linear.some_outputs(layers, layer, states[row], options[first:end], out[first:])
        return
    logits = np.empty((len(states), layers.table[layer, 3]), float32)
    linear.forward(layers, layer, states, logits)
    for row in range(len(states)):
        for k in range(np.uint64(spans[row, 0]), np.uint64(spans[row, 1])):
            out[k] = logits[row, options[k]]


@inner
def _last_layer_backward(
    layers: Layers,
    layer: int,
    states: ndarray,
    spans: ndarray,
    options: ndarray,
    d_out: ndarray,
    d_states: ndarray,
) -> None:
    if not _is_dense(layers, layer, spans):
        for row in range(len(states)):
            first, end = spans[row]
            linear.some_outputs_backward(
                layers, layer, states[row], options[first:end], d_out[first:], d_states[row]
            )
        return
    d_logits = np.zeros((len(states), layers.table[layer, 3]), float32)
    for row in range(len(states)):
        for k in range(np.uint64(spans[row, 0]), np.uint64(spans[row, 1])):
            d_logits[row, options[k]] = d_out[k]
    linear.backward(layers, layer, states, d_logits, d_states)


@inner
def _point_backward(
    pointer: Pointer,
    d_pointer: Gradients,
    discrete: ndarray,
    part: int,
    states: ndarray,
    spans: ndarray,
    options: ndarray,
    d_out: ndarray,
    d_states: ndarray,
) -> None:
    queries = pointing.make_queries(pointer, states)
    d_queries = np.zeros((len(states), queries.shape[1]), float32)
    for row in range(len(states)):
        first, end = spans[row]
        legal, d_logits = options[first:end], d_out[first:]
        pointing.logits_backward(
            pointer, d_pointer, discrete, row, part, queries, legal, d_logits, d_queries[row]
        )
    linear.backward(pointer.layers, pointing.QUERY, states, d_queries, d_states)


# The embedding of the part that was picked last


@per_row
def _as_input(gru: GRU, continuous: ndarray, row: int, column: int) -> float32:
    low, high = gru.ranges[column, 0], gru.ranges[column, 1]
    return float32(np.arcsinh(min(max(continuous[row, column], low), high)))


@inner
def _embed(
    decoder: Decoder,
    gru: GRU,
    pointer: Pointer | None,
    part: int,
    discrete: ndarray,
    continuous: ndarray,
    out: ndarray,
) -> None:
    if decoder.last_layers[part] == POINTS:
        if pointer is not None:
            pointing.embed(pointer, discrete, part, out)
        return
    layer = decoder.last_layers[part] + 1
    weight = decoder.layers.weights[decoder.layers.table[layer, 0] :]
    column = part - discrete.shape[1]
    if column < 0:
        for row in range(len(out)):
            copy(weight[discrete[row, part] * out.shape[1] :], out[row])
        return
    linear.fill_with_bias(decoder.layers, layer, out)
    for row in range(len(out)):
        add_scaled(_as_input(gru, continuous, row, column), weight, out[row])


@inner
def _embed_backward(
    decoder: Decoder,
    gru: GRU,
    pointer: Pointer | None,
    d_pointer: Gradients | None,
    part: int,
    discrete: ndarray,
    continuous: ndarray,
    d_out: ndarray,
) -> None:
    if decoder.last_layers[part] == POINTS:
        if pointer is not None and d_pointer is not None:
            pointing.embed_backward(pointer, d_pointer, discrete, part, d_out)
        return
    layer = decoder.last_layers[part] + 1
    d_weight = decoder.layers.gradients[decoder.layers.table[layer, 0] :]
    width = d_out.shape[1]
    column = part - discrete.shape[1]
    if column < 0:
        for row in range(len(d_out)):
            add(d_out[row], d_weight[discrete[row, part] * width :][:width])
        return
    linear.add_bias_gradient(decoder.layers, layer, d_out)
    for row in range(len(d_out)):
        add_scaled(_as_input(gru, continuous, row, column), d_out[row], d_weight[:width])


# The GRU. Its gates are in PyTorch's order: reset, update, candidate.


@per_row
def _cell(gates: ndarray, from_hidden: ndarray, before: ndarray, after: ndarray) -> None:
    """Activate one row's gates in place, and write its next state, which may replace `before`."""
    width = len(after)
    for i in range(2 * width):
        gates[i] = sigmoid_of(gates[i] + from_hidden[i])
    reset, update, candidate = gates, gates[width:], gates[2 * width :]
    recalled = from_hidden[2 * width :]
    for i in range(width):
        candidate[i] = tanh_of(candidate[i] + reset[i] * recalled[i])
    copy(before, after)
    for i in range(width):
        after[i] = candidate[i] + update[i] * (after[i] - candidate[i])


@per_row
def _cell_backward(
    gates: ndarray, from_hidden: ndarray, before: ndarray, d_hidden: ndarray
) -> None:
    """Overwrite the first two with their gradients. `d_hidden` goes on through the update gate."""
    width = len(d_hidden)
    reset, update, candidate = gates, gates[width:], gates[2 * width :]
    d_reset, d_update, recalled = from_hidden, from_hidden[width:], from_hidden[2 * width :]
    one = float32(1)
    for i in range(width):
        d_update[i] = d_hidden[i] * (before[i] - candidate[i]) * update[i] * (one - update[i])
    for i in range(width):
        candidate[i] = d_hidden[i] * (one - update[i]) * (one - candidate[i] * candidate[i])
    d_candidate = candidate
    for i in range(width):
        d_reset[i] = d_candidate[i] * recalled[i] * reset[i] * (one - reset[i])
    for i in range(width):
        recalled[i] = d_candidate[i] * reset[i]
    for i in range(width):
        d_hidden[i] *= update[i]
    copy(from_hidden, gates[: 2 * width])


@inner
def _step_backward(
    layers: Layers, gru: GRU, position: int, d_hidden: ndarray, d_inputs: ndarray
) -> None:
    """Take `d_hidden` back by one position, and fill `d_inputs`."""
    rows = len(d_hidden)
    gates = gru.gates[position, :rows]
    from_hidden = gru.from_hidden[position, :rows]
    d_inputs.fill(0)
    before = gru.hidden[position - 1, :rows] if position else d_inputs  # The first state is 0.
    for row in range(rows):
        _cell_backward(gates[row], from_hidden[row], before[row], d_hidden[row])
    if position:
        linear.backward(layers, FROM_HIDDEN, before, from_hidden, d_hidden)
    else:
        linear.add_bias_gradient(layers, FROM_HIDDEN, from_hidden)
    linear.backward(layers, FROM_INPUT, gru.inputs[position, :rows], gates, d_inputs)
