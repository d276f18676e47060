"""Scratch memory: the uninitialised arrays that kernels fill."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray

Room = Callable[[str, tuple[int, ...]], ndarray]
"""A source of uninitialised float32 arrays, by a name and a shape."""


def fresh(name: str, shape: tuple[int, ...]) -> ndarray:
    """The `Room` that keeps nothing, so that threads may share it."""
    return np.empty(shape, np.float32)


class Scratch:
    """A `Room` that keeps each name's memory, since fresh arrays cost page faults."""

    def __init__(self) -> None:
        self._memory: dict[str, ndarray] = {}
        self._latest: dict[str, ndarray] = {}

    def __call__(self, name: str, shape: tuple[int, ...]) -> ndarray:
        array = self._latest.get(name)
        if array is None or array.shape != shape:
            size = math.prod(shape)
            if array is None or len(self._memory[name]) < size:
                self._memory[name] = aligned_empty(size + size // 8)
            array = self._latest[name] = self._memory[name][:size].reshape(shape)
        return array


def aligned_empty(*shape: int) -> ndarray:
    """Allocate floats that start on a cache line, as PyTorch's do and NumPy's do not."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
