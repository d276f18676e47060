"""A trunk's forward and backward pass on NumPy arrays: by hand for an MLP, else by autograd."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from maskrl.policy.jit import kernel
from maskrl.policy.network import Layer, Trunk


class Views(NamedTuple):
    """A parameter and its gradient, as arrays that share their memory with PyTorch's."""

    value: ndarray
    gradient: ndarray

    @classmethod
    def of(cls, parameter: Tensor) -> "Views":
        return cls(parameter.detach().numpy(), cast(Tensor, parameter.grad).numpy())


class Scratch:
    """Arrays kept between minibatches, since fresh ones of this size cost page faults."""

    def __init__(self) -> None:
        self._arrays: dict[Hashable, ndarray] = {}

    def __call__(self, name: Hashable, rows: int, width: int) -> ndarray:
        array = self._arrays.get(name)
        if array is None or len(array) < rows:
            array = self._arrays[name] = np.empty((rows, width), np.float32)
        return array[:rows]


class FastTrunk(Protocol):
    def __call__(self, inputs: ndarray) -> ndarray:
        """The output. Keeps no state, so threads may share it."""

    def forward(self, inputs: ndarray) -> ndarray:
        """The output, keeping what `backward` needs."""

    def backward(self, d_output: ndarray) -> None:
        """Fill in the parameters' gradients, which must be zero. May overwrite `d_output`."""


def runs_by_hand(trunk: Trunk) -> bool:
    return trunk.encoder is None and set(trunk.activations) in ({"tanh"}, {"relu"})


def fast_trunk(trunk: Trunk) -> FastTrunk:
    return _Mlp(trunk) if runs_by_hand(trunk) else _Autograd(trunk)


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
    def __init__(self, trunk: Trunk) -> None:
        layers = cast(list[Layer], list(trunk.layers))
        self._weights = [Views.of(layer.weight) for layer in layers]
        self._biases = [Views.of(layer.bias) for layer in layers]
        self._steps = [
            (weight.value.T, bias.value)
            for weight, bias in zip(self._weights, self._biases, strict=True)
        ]
        self._table = None if trunk.table is None else Views.of(trunk.table)
        self._table_starts = trunk.table_starts.numpy()
        self._numbers = trunk.numbers
        self._tanh = trunk.activations[0] == "tanh"
        self._scratch = Scratch()
        self._kept: list[ndarray] = []

    def __call__(self, inputs: ndarray) -> ndarray:
        hidden = inputs
        for depth in range(len(self._steps)):
            hidden = self._layer(depth, hidden, None)
        return hidden

    def forward(self, inputs: ndarray) -> ndarray:
        self._kept = kept = [inputs]
        for depth, (_, bias) in enumerate(self._steps):
            kept.append(self._layer(depth, kept[-1], self._scratch(depth, len(inputs), len(bias))))
        return kept[-1]

    def backward(self, d_output: ndarray) -> None:
        gradient = d_output
        for depth in reversed(range(len(self._steps))):
            below, weight = self._kept[depth], self._weights[depth]
            _through(gradient, self._kept[depth + 1], self._tanh, self._biases[depth].gradient)
            if depth == 0 and self._table is not None:
                _table_backward(gradient, below, self._table_starts, self._table.gradient)
                below = below[:, self._numbers]
            np.dot(gradient.T, below, weight.gradient)
            if depth:
                gradient = np.dot(gradient, weight.value, self._scratch(-depth, *below.shape))

    def _layer(self, depth: int, below: ndarray, out: ndarray | None) -> ndarray:
        weight, bias = self._steps[depth]
        if depth or self._table is None:
            out = np.dot(below, weight, out)
        else:
            out = np.dot(below[:, self._numbers], weight, out)
            _add_table(out, below, self._table_starts, self._table.value)
        _add_bias(out, bias, not self._tanh)
        return np.tanh(out, out) if self._tanh else out


@kernel
def _add_bias(out: ndarray, bias: ndarray, rectify: bool) -> None:
    for row in range(len(out)):
        for i in range(len(bias)):
            value = out[row, i] + bias[i]
            out[row, i] = np.float32(0) if rectify and value < 0 else value  # NaN must survive.


@kernel
def _through(gradient: ndarray, output: ndarray, tanh: bool, d_bias: ndarray) -> None:
    """Carry `gradient` back through the activation, in place, and sum it into `d_bias`."""
    for row in range(len(gradient)):
        for i in range(len(d_bias)):
            value = output[row, i]
            slope = np.float32(1) - value * value if tanh else np.float32(value > 0)
            gradient[row, i] *= slope
            d_bias[i] += gradient[row, i]


@kernel
def _add_table(out: ndarray, inputs: ndarray, starts: ndarray, table: ndarray) -> None:
    first = inputs.shape[1] - len(starts)
    for row in range(len(out)):
        for category in range(len(starts)):
            entry = table[starts[category] + int(inputs[row, first + category])]
            for i in range(len(entry)):
                out[row, i] += entry[i]


@kernel
def _table_backward(gradient: ndarray, inputs: ndarray, starts: ndarray, d_table: ndarray) -> None:
    first = inputs.shape[1] - len(starts)
    for row in range(len(gradient)):
        for category in range(len(starts)):
            entry = d_table[starts[category] + int(inputs[row, first + category])]
            for i in range(len(entry)):
                entry[i] += gradient[row, i]
