"""A trunk's forward and backward pass on NumPy arrays: by hand for an MLP, else by autograd."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from maskrl.kernels.gemm import add_product, add_product_transposed
from maskrl.kernels.jit import long_kernel
from maskrl.kernels.simd_math import tanh
from maskrl.networks.actor_critic import ActorCritic, Linear, Trunk

HEAVY = 500_000
"""With more weights in its layers, a trunk is better off with PyTorch's products and threads."""


class Views(NamedTuple):
    """A parameter and its gradient, as arrays that share their memory with PyTorch's."""

    value: ndarray
    gradient: ndarray

    @classmethod
    def of(cls, parameter: Tensor) -> "Views":
        return cls(parameter.detach().numpy(), cast(Tensor, parameter.grad).numpy())


class Layout(NamedTuple):
    """Where a trunk that `runs_by_hand` is in its network's flat weights."""

    weights: ndarray
    layers: ndarray
    """A row for each: where its weight and its bias start, its inputs and its outputs."""
    entries: ndarray
    """Where each category's rows of the table start."""
    is_tanh: bool

    @classmethod
    def of(cls, network: ActorCritic, trunk: Trunk) -> "Layout":
        layers = [
            [x.weight.storage_offset(), x.bias.storage_offset(), *x.weight.T.shape]
            for x in cast(list[Linear], list(trunk.layers))
        ]
        entries = trunk.table_starts.numpy()
        if trunk.table is not None:
            entries = trunk.table.storage_offset() + trunk.table.shape[1] * entries
        is_tanh = trunk.activations[0] == "tanh"
        return cls(network.weights.numpy(), np.array(layers, np.int64), entries, is_tanh)


def aligned(rows: int, width: int) -> ndarray:
    """Room that starts on a cache line, as PyTorch's does and NumPy's does not."""
    return torch.empty(rows, width, dtype=torch.float32, device="cpu").numpy()


class Scratch:
    """Arrays kept between minibatches, since fresh ones of this size cost page faults."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, ndarray] = {}

    def __call__(self, name: Hashable, rows: int, width: int) -> ndarray:
        array = self._arrays.get(name)
        if array is None or len(array) < rows:
            array = self._arrays[name] = aligned(rows, width)
        return array[:rows]


class FastTrunk(Protocol):
    def __call__(self, inputs: ndarray) -> ndarray:
        """The output. Keeps no state, so threads may share it."""

    def forward(self, inputs: ndarray) -> ndarray:
        """The output, keeping what `backward` needs."""

    def backward(self, d_output: ndarray) -> None:
        """Fill in the parameters' gradients, which must be zero. May overwrite `d_output`."""


def runs_by_hand(trunk: Trunk) -> bool:
    is_plain = trunk.encoder is None and set(trunk.activations) in ({"tanh"}, {"relu"})
    return is_plain and sum(x.numel() for x in trunk.layers.parameters()) <= HEAVY


def fast_trunk(network: ActorCritic, trunk: Trunk) -> FastTrunk:
    return _Mlp(network, trunk) if runs_by_hand(trunk) else _Autograd(trunk)


class _Autograd:
    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk
        self._output = torch.empty(0)

    def __call__(self, inputs: ndarray) -> ndarray:
        with torch.no_grad():
            return self._trunk(torch.from_numpy(inputs)).contiguous().numpy()

    def forward(self, inputs: ndarray) -> ndarray:
        with torch.enable_grad():
            self._output = self._trunk(torch.from_numpy(inputs))
        return self._output.detach().contiguous().numpy()

    def backward(self, d_output: ndarray) -> None:
        if self._output.requires_grad:
            self._output.backward(torch.from_numpy(d_output))
        self._output = torch.empty(0)


class _Mlp:
    def __init__(self, network: ActorCritic, trunk: Trunk) -> None:
        self._fixed = Layout.of(network, trunk)
        self._gradients = network.gradients.numpy()
        self._depth, self._width = len(trunk.layers), trunk.width
        self._widest = int(self._fixed.layers[:, 3].max())
        self._inputs = self._kept = aligned(self._depth + 1, 0)

    def __call__(self, inputs: ndarray) -> ndarray:
        return self._run(inputs, np.empty((self._depth, len(inputs) * self._widest), np.float32))

    def forward(self, inputs: ndarray) -> ndarray:
        if (size := len(inputs) * self._widest) > self._kept.shape[1]:
            self._kept = aligned(self._depth + 1, size)
        self._inputs = inputs
        return self._run(inputs, self._kept)

    def backward(self, d_output: ndarray) -> None:
        _backward(self._inputs, *self._fixed, self._kept, d_output, self._gradients)

    def _run(self, inputs: ndarray, kept: ndarray) -> ndarray:
        forward(inputs, *self._fixed, kept)
        return kept[self._depth - 1, : len(inputs) * self._width].reshape(-1, self._width)


@long_kernel
def forward(
    inputs: ndarray,
    weights: ndarray,
    layers: ndarray,
    entries: ndarray,
    is_tanh: bool,
    kept: ndarray,
) -> None:
    """Leave each layer's output at the start of its row of `kept`. The rest is a `Layout`."""
    rows, below = len(inputs), inputs
    for depth in range(len(layers)):
        first_weight, first_bias, count, width = layers[depth]
        flat = kept[depth, : rows * width]
        out, bias = flat.reshape(rows, width), weights[first_bias:]
        for row in range(rows):
            for i in range(width):
                out[row, i] = bias[i]
            for category in range(0 if depth else len(entries)):
                entry = weights[entries[category] + width * int(inputs[row, count + category]) :]
                for i in range(width):
                    out[row, i] += entry[i]
        add_product(below, weights[first_weight:][: count * width].reshape(count, width), out)
        if is_tanh:
            tanh(flat)
        else:
            for i in range(len(flat)):
                flat[i] = np.float32(0) if flat[i] < 0 else flat[i]  # NaN must survive.
        below = out


@long_kernel
def _backward(
    inputs: ndarray,
    weights: ndarray,
    layers: ndarray,
    entries: ndarray,
    is_tanh: bool,
    kept: ndarray,
    d_output: ndarray,
    gradients: ndarray,
) -> None:
    """Each output in `kept` gives way to the gradient at its sums. The last row is spare."""
    rows = len(inputs)
    for depth in range(len(layers) - 1, -1, -1):
        first_weight, first_bias, count, width = layers[depth]
        own, d_bias = kept[depth, : rows * width].reshape(rows, width), gradients[first_bias:]
        for row in range(rows):
            for i in range(width):
                value = own[row, i]
                slope = np.float32(1) - value * value if is_tanh else np.float32(value > 0)
                own[row, i] = d_output[row, i] * slope
                d_bias[i] += own[row, i]
            for category in range(0 if depth else len(entries)):
                entry = gradients[entries[category] + width * int(inputs[row, count + category]) :]
                for i in range(width):
                    entry[i] += own[row, i]
        below = kept[depth - 1, : rows * count].reshape(rows, count) if depth else inputs
        add_product(below.T, own, gradients[first_weight:][: count * width].reshape(count, width))
        if depth:
            d_output = kept[-1, : rows * count].reshape(rows, count)
            d_output.fill(0)
            add_product_transposed(
                own, weights[first_weight:][: count * width].reshape(count, width), d_output
            )
