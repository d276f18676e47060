"""Linear layers as PyTorch stores them, with a row of weights for each output."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from maskrl.kernels.gemm import add_dots, add_product, add_product_transposed
from maskrl.kernels.jit import inner, per_row

_MOST_ROWS_BY_DOTS = 32
"""With more rows than this, it pays to transpose a weight."""
_NARROW = 24
"""A result with fewer columns than this leaves most of a product's vector lanes idle."""


class Layers(NamedTuple):
    """A module's linear layers, found in the network's flat buffers."""

    weights: ndarray
    gradients: ndarray
    table: ndarray
    """A row for each layer: where its weight starts, where its bias starts, inputs and outputs."""


def layer_numbers(count: int) -> list[Any]:
    """Return constants for a table's rows. For a plain int, Numba would compile a kernel anew."""
    return list(np.arange(count))


@inner
def weight_in(flat: ndarray, table: ndarray, layer: int) -> ndarray:
    """Return a layer's (outputs, inputs) block of the weights or of the gradients."""
    first, _, fan_in, width = table[layer]
    return flat[first : first + width * fan_in].reshape(width, fan_in)


@inner
def fill_with_bias(layers: Layers, layer: int, out: ndarray) -> None:
    bias = layers.weights[layers.table[layer, 1] :]
    for row in range(len(out)):
        for i in range(out.shape[1]):
            out[row, i] = bias[i]


@inner
def forward(layers: Layers, layer: int, inputs: ndarray, out: ndarray) -> None:
    """out = inputs @ weight.T + bias."""
    fill_with_bias(layers, layer, out)
    weight = weight_in(layers.weights, layers.table, layer)
    if len(out) <= _MOST_ROWS_BY_DOTS:
        add_dots(inputs, weight, out)
    else:
        add_product_transposed(inputs, weight, out)


@inner
def add_bias_gradient(layers: Layers, layer: int, d_out: ndarray) -> None:
    d_bias = layers.gradients[layers.table[layer, 1] :]
    for row in range(len(d_out)):
        for i in range(d_out.shape[1]):
            d_bias[i] += d_out[row, i]


@inner
def add_gradients(layers: Layers, layer: int, inputs: ndarray, d_out: ndarray) -> None:
    """Add to the gradients of a layer's weight and bias."""
    add_bias_gradient(layers, layer, d_out)
    d_weight = weight_in(layers.gradients, layers.table, layer)
    width, fan_in = d_weight.shape
    if fan_in >= _NARROW:
        add_product(d_out.T, inputs, d_weight)
        return
    transposed = np.zeros((fan_in, width), np.float32)
    add_product(inputs.T, d_out, transposed)
    for output in range(width):
        for i in range(fan_in):
            d_weight[output, i] += transposed[i, output]


@inner
def add_input_gradient(layers: Layers, layer: int, d_out: ndarray, d_inputs: ndarray) -> None:
    add_product(d_out, weight_in(layers.weights, layers.table, layer), d_inputs)


@inner
def backward(
    layers: Layers, layer: int, inputs: ndarray, d_out: ndarray, d_inputs: ndarray
) -> None:
    """Add to the gradients of a layer's parameters, and to `d_inputs`."""
    add_gradients(layers, layer, inputs, d_out)
    add_input_gradient(layers, layer, d_out, d_inputs)


@per_row
def some_outputs(
    layers: Layers, layer: int, inputs: ndarray, outputs: ndarray, out: ndarray
) -> None:
    """Fill `out` with these of a layer's outputs, for one row of inputs."""
    table = layers.table
    for k in range(len(outputs)):
        weight = layers.weights[table[layer, 0] + outputs[k] * len(inputs) :]
        total = np.float32(0)
        for i in range(len(inputs)):
            total += inputs[i] * weight[i]
        out[k] = total + layers.weights[table[layer, 1] + outputs[k]]


@per_row
def some_outputs_backward(
    layers: Layers, layer: int, inputs: ndarray, outputs: ndarray, d_out: ndarray, d_inputs: ndarray
) -> None:
    """Backpropagate `some_outputs`: add to the parameters' gradients and to `d_inputs`."""
    table = layers.table
    for k in range(len(outputs)):
        first = table[layer, 0] + outputs[k] * len(inputs)
        add_scaled(d_out[k], layers.weights[first:], d_inputs)
        add_scaled(d_out[k], inputs, layers.gradients[first : first + len(inputs)])
        layers.gradients[table[layer, 1] + outputs[k]] += d_out[k]


@per_row
def add_scaled(scale: np.float32, values: ndarray, out: ndarray) -> None:
    """out += scale * values, for as many values as `out` has."""
    for i in range(len(out)):
        out[i] += scale * values[i]


@per_row
def add(values: ndarray, out: ndarray) -> None:
    """out += values, for as many values as `out` has."""
    for i in range(len(out)):
        out[i] += values[i]


@per_row
def copy(values: ndarray, out: ndarray) -> None:
    """out[:] = values, which Numba is slow to compile and to run when it is written so."""
    for i in range(len(out)):
        out[i] = values[i]


@per_row
def relu(values: ndarray) -> None:
    for i in range(len(values)):
        values[i] = np.float32(0) if values[i] < 0 else values[i]  # NaN must survive.


@per_row
def relu_backward(outputs: ndarray, gradients: ndarray) -> None:
    for i in range(len(outputs)):
        gradients[i] *= np.float32(outputs[i] > 0)
