"""Keeping parameters in their network's flat buffer, where the optimiser and the workers write.

One that has moved out goes on working, but never changes again.
"""

import copy
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskrl.networks.torch_defaults import with_torch_defaults


def anchor_rnn(rnn: nn.RNNBase) -> None:
    """Turn off `flatten_parameters`, which on CUDA moves the weights to a buffer of cuDNN's.

    cuDNN then copies them there on each call.
    """
    # A builtin that returns None, so that a pickle of the user's encoder names no code of ours.
    vars(rnn)["flatten_parameters"] = NoneType


@with_torch_defaults
@torch.enable_grad()
def copy_module(module: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """Return a deep copy that can learn.

    A plain one of a TorchScript module passes its gradients on to the original, or is frozen if
    gradients were off.
    """
    with _DetachedCopies():
        other = copy.deepcopy(module, memo)
    for parameter in other.parameters():
        if not parameter.is_leaf:
            parameter.detach_().requires_grad_()
    return other


class _DetachedCopies(TorchFunctionMode):
    """A context in which a tensor that is part of a graph can be copied, without that graph.

    Modules often keep one from their last call, as RLlib's do for `value_function`.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


class Anchor:
    """A guard around the user's code, which puts back the parameters that it has moved.

    `weight.data = ...` in a `forward` does that, as in a max-norm constraint. The values that it
    gave them are kept.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = [x for x in parameters if x.requires_grad]
        self._homes: list[Tensor] = []
        self._addresses: list[int] = []

    def __enter__(self) -> None:
        addresses = list(map(Tensor.data_ptr, self._parameters))
        if addresses != self._addresses:  # The network has been given a new buffer.
            self._homes = [parameter.data for parameter in self._parameters]
            self._addresses = addresses

    def __exit__(self, *exception: object) -> None:
        if list(map(Tensor.data_ptr, self._parameters)) == self._addresses:
            return
        for parameter, home in zip(self._parameters, self._homes, strict=True):
            with torch.no_grad():
                home.copy_(parameter)
            # Past the setter of a `SharedParameter`, which would only copy.
            Tensor.data.__set__(parameter, home)  # type: ignore[attr-defined]
