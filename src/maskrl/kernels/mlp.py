"""A tanh or relu MLP and the linear value head, forward and backward.

The MLP's weights are found in the network's flat buffer through `layers` and `embeddings`:

- `layers` has a row for each layer: where its weight starts, where its bias starts, its inputs
  and its outputs. A weight is stored with a row for each input.
- `embeddings` says where each categorical feature's rows start. These features follow the first
  layer's own inputs, and each adds one row to that layer's sums.
"""

import numpy as np
from numpy import ndarray

from maskrl.kernels.gemm import add_product, add_product_transposed
from maskrl.kernels.jit import kernel, long_kernel
from maskrl.kernels.simd_math import tanh


@long_kernel
def forward(
    inputs: ndarray,
    weights: ndarray,
    layers: ndarray,
    embeddings: ndarray,
    is_tanh: bool,
    activations: ndarray,
) -> None:
    """Leave each layer's output at the start of its row of `activations`."""
    rows = len(inputs)
    below = inputs
    for depth in range(len(layers)):
        first_weight, first_bias, fan_in, width = layers[depth]
        flat = activations[depth, : rows * width]
        out = flat.reshape(rows, width)
        bias = weights[first_bias:]
        for row in range(rows):
            for i in range(width):
                out[row, i] = bias[i]
            for feature in range(0 if depth else len(embeddings)):
                category = int(inputs[row, fan_in + feature])
                embedding = weights[embeddings[feature] + width * category :]
                for i in range(width):
                    out[row, i] += embedding[i]
        weight = weights[first_weight:][: fan_in * width].reshape(fan_in, width)
        add_product(below, weight, out)
        if is_tanh:
            tanh(flat)
        else:
            for i in range(len(flat)):
                flat[i] = np.float32(0) if flat[i] < 0 else flat[i]  # NaN must survive.
        below = out


@long_kernel
def backward(
    inputs: ndarray,
    weights: ndarray,
    layers: ndarray,
    embeddings: ndarray,
    is_tanh: bool,
    activations: ndarray,
    d_output: ndarray,
    gradients: ndarray,
) -> None:
    """Add the parameters' gradients to `gradients`, which is laid out like `weights`.

    Each layer's output in `activations` is overwritten with the gradient before its activation
    function. One more row there is room for the gradient at a layer's input.
    """
    rows = len(inputs)
    for depth in range(len(layers) - 1, -1, -1):
        first_weight, first_bias, fan_in, width = layers[depth]
        d_sums = activations[depth, : rows * width].reshape(rows, width)
        d_bias = gradients[first_bias:]
        for row in range(rows):
            for i in range(width):
                value = d_sums[row, i]
                slope = np.float32(1) - value * value if is_tanh else np.float32(value > 0)
                d_sums[row, i] = d_output[row, i] * slope
                d_bias[i] += d_sums[row, i]
            for feature in range(0 if depth else len(embeddings)):
                category = int(inputs[row, fan_in + feature])
                d_embedding = gradients[embeddings[feature] + width * category :]
                for i in range(width):
                    d_embedding[i] += d_sums[row, i]
        below = activations[depth - 1, : rows * fan_in].reshape(rows, fan_in) if depth else inputs
        d_weight = gradients[first_weight:][: fan_in * width].reshape(fan_in, width)
        add_product(below.T, d_sums, d_weight)
        if depth:
            d_output = activations[-1, : rows * fan_in].reshape(rows, fan_in)
            d_output.fill(0)
            weight = weights[first_weight:][: fan_in * width].reshape(fan_in, width)
            add_product_transposed(d_sums, weight, d_output)


@kernel
def input_gradient(
    weights: ndarray, layers: ndarray, activations: ndarray, d_inputs: ndarray
) -> None:
    """Fill in the gradient at the first layer's own inputs, after `backward`."""
    first_weight, _, fan_in, width = layers[0]
    d_sums = activations[0, : len(d_inputs) * width].reshape(len(d_inputs), width)
    weight = weights[first_weight:][: fan_in * width].reshape(fan_in, width)
    d_inputs.fill(0)
    add_product_transposed(d_sums, weight, d_inputs)


@kernel
def value_forward(hidden: ndarray, weight: ndarray, bias: ndarray, values: ndarray) -> None:
    """Fill `values` with the value head's outputs."""
    for row in range(len(hidden)):
        total = np.float32(0)
        for i in range(hidden.shape[1]):
            total += hidden[row, i] * weight[0, i]
        values[row] = total + bias[0]


@kernel
def value_backward(
    hidden: ndarray,
    weight: ndarray,
    d_values: ndarray,
    accumulate: bool,
    d_hidden: ndarray,
    d_weight: ndarray,
    d_bias: ndarray,
) -> None:
    """Add to `d_weight` and `d_bias`. Add to `d_hidden` with `accumulate`, or else overwrite it."""
    for row in range(len(hidden)):
        gradient = d_values[row]
        d_bias[0] += gradient
        for i in range(hidden.shape[1]):
            d_weight[0, i] += gradient * hidden[row, i]
        for i in range(hidden.shape[1]):
            so_far = d_hidden[row, i] if accumulate else np.float32(0)
            d_hidden[row, i] = gradient * weight[0, i] + so_far
