"""Stops a network from being built far larger than the weights that are to fill it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from maskrl.networks.user_module import IS_BUILDING
from maskrl.policy.size_limits import check_size, numbers_in

_COPIES = 8
"""How often building a model may allocate each weight, for flat buffers, gradients and trials."""
_LONG_AXIS = 2**16
"""An axis of the user's layers that is longer than this and than the arrays is a space's doing."""


class WeightBudget(TorchFunctionMode):
    """A context in which PyTorch refuses, before allocating, tensors far beyond these arrays.

    It sees each layer as it is made, so it holds for every kind of layer. The user's own code
    may build a large model and keep a part, or tables that it does not save, so there only layers
    with a very long axis count.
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
                shape = func(*args, **kwargs | {"device": "meta"}).shape
            except RuntimeError as error:
                raise ValueError(f"no layer has the shape {args}") from error
            if not IS_BUILDING.get() or max(shape, default=0) > max(self._stored, _LONG_AXIS):
                self._allocated += shape.numel()
            if self._allocated > _COPIES * self._stored:
                check_size("layers", self._allocated, self._stored)
        return func(*args, **kwargs)
