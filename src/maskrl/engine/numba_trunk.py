"""A trunk's forward and backward pass on NumPy arrays: by kernels for an MLP, else by autograd."""

from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy import ndarray

from maskrl.engine.torch_engine import HEAVY
from maskrl.kernels import mlp
from maskrl.networks.actor_critic import ActorCritic, Linear, Trunk
from maskrl.networks.torch_defaults import with_torch_defaults


class MLPLayout(NamedTuple):
    """Where an MLP is in its network's flat weights, as `kernels.mlp` describes it."""

    weights: ndarray
    layers: ndarray
    embeddings: ndarray
    is_tanh: bool

    @classmethod
    def of(cls, network: ActorCritic, trunk: Trunk) -> "MLPLayout":
        layers = [
            [layer.weight.storage_offset(), layer.bias.storage_offset(), *layer.weight.T.shape]
            for layer in cast(list[Linear], list(trunk.layers))
        ]
        embeddings = trunk.table_starts.numpy()
        if trunk.table is not None:
            embeddings = trunk.table.storage_offset() + trunk.table.shape[1] * embeddings
        return cls(
            weights=network.weights.numpy(),
            layers=np.array(layers, np.int64),
            embeddings=embeddings,
            is_tanh=trunk.activations[0] == "tanh",
        )


class ArrayTrunk(Protocol):
    """A trunk that takes and gives NumPy arrays."""

    def __call__(self, inputs: ndarray) -> ndarray:
        """Compute the output. Keeps no state, so threads may share it."""

    def forward(self, inputs: ndarray) -> ndarray:
        """Compute the output, keeping what `backward` needs."""

    def backward(self, d_output: ndarray) -> None:
        """Fill in the parameters' gradients, which must be zero. May overwrite `d_output`."""


def has_mlp_kernel(trunk: Trunk) -> bool:
    """Whether `kernels.mlp` can run this trunk, and is the faster way to."""
    is_mlp = trunk.encoder is None and set(trunk.activations) in ({"tanh"}, {"relu"})
    return is_mlp and layer_weights(trunk) <= HEAVY


def layer_weights(trunk: Trunk) -> int:
    """Count the weights of a trunk's hidden layers."""
    return sum(parameter.numel() for parameter in trunk.layers.parameters())


def array_trunk(network: ActorCritic, trunk: Trunk) -> ArrayTrunk:
    return _KernelTrunk(network, trunk) if has_mlp_kernel(trunk) else _AutogradTrunk(trunk)


def aligned_empty(rows: int, width: int) -> ndarray:
    """Allocate floats that start on a cache line, as PyTorch's do and NumPy's do not."""
    return torch.empty(rows, width, dtype=torch.float32, device="cpu").numpy()


class _AutogradTrunk:
    """Any trunk, run by PyTorch."""

    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk
        self._output = torch.empty(0)

    @with_torch_defaults
    def __call__(self, inputs: ndarray) -> ndarray:
        with torch.no_grad():
            return self._trunk(torch.from_numpy(inputs)).contiguous().numpy()

    @with_torch_defaults
    def forward(self, inputs: ndarray) -> ndarray:
        with torch.enable_grad():
            self._output = self._trunk(torch.from_numpy(inputs))
        return self._output.detach().contiguous().numpy()

    @with_torch_defaults
    def backward(self, d_output: ndarray) -> None:
        if self._output.requires_grad:
            self._output.backward(torch.from_numpy(d_output))
        self._output = torch.empty(0)


class _KernelTrunk:
    """An MLP, run by one kernel each way on views of the PyTorch weights."""

    def __init__(self, network: ActorCritic, trunk: Trunk) -> None:
        self._layout = MLPLayout.of(network, trunk)
        self._gradients = network.gradients.numpy()
        self._depth = len(trunk.layers)
        self._width = trunk.width
        self._widest = int(self._layout.layers[:, 3].max())
        self._inputs = aligned_empty(0, 0)
        self._activations = aligned_empty(self._depth + 1, 0)

    def __call__(self, inputs: ndarray) -> ndarray:
        activations = np.empty((self._depth, len(inputs) * self._widest), np.float32)
        return self._run(inputs, activations)

    def forward(self, inputs: ndarray) -> ndarray:
        size = len(inputs) * self._widest
        if size > self._activations.shape[1]:
            self._activations = aligned_empty(self._depth + 1, size)
        self._inputs = inputs
        return self._run(inputs, self._activations)

    def backward(self, d_output: ndarray) -> None:
        mlp.backward(self._inputs, *self._layout, self._activations, d_output, self._gradients)

    def _run(self, inputs: ndarray, activations: ndarray) -> ndarray:
        mlp.forward(inputs, *self._layout, activations)
        return activations[self._depth - 1, : len(inputs) * self._width].reshape(-1, self._width)
