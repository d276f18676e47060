"""Stops a network from being built far larger than the weights that are to fill it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from maskrl.policy.size_limits import check_size, numbers_in

_COPIES = 8
"""How often building a model may allocate each weight, for flat buffers, gradients and trials."""


class WeightBudget(TorchFunctionMode):
    """A context in which PyTorch refuses, before allocating, tensors far beyond these arrays.

    It sees each layer as it is made, so it holds for every kind of layer.
    """

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        super().__init__()
        self._stored = numbers_in(arrays)
        self._allocated = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.zeros, torch.empty):
            try:
                size = func(*args, **kwargs | {"device": "meta"}).numel()
            except RuntimeError as error:
                raise ValueError(f"no layer has the shape {args}") from error
            self._allocated += size
            if self._allocated > _COPIES * self._stored:
                check_size("layers", self._allocated, self._stored)
        return func(*args, **kwargs)
