"""Running our networks the same way, whatever global state the user has given PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch.overrides import has_torch_function

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_AUTOCAST_DEVICES = tuple(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu")))
_PLAIN_TENSORS = (torch.empty(0, device="cpu"),)
"""`has_torch_function` is true of these only under a mode, which is what a default device is."""


def with_torch_defaults(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function run in float32, on the CPU by default, without autocast or inference mode.

    The user's state is back when it returns. It belongs around calls of a network and not around a
    whole run, since environments and callbacks may rely on that state.
    """

    @wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not _may_be_changed():
            return function(*arguments, **keywords)
        with _defaults():
            return function(*arguments, **keywords)

    return wrapper


def _may_be_changed() -> bool:
    return (
        torch.get_default_dtype() is not torch.float32
        or torch.is_inference_mode_enabled()
        or has_torch_function(_PLAIN_TENSORS)
        or any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
    )


@contextmanager
def _defaults() -> Iterator[None]:
    with ExitStack() as stack:
        dtype = torch.get_default_dtype()
        if dtype is not torch.float32:  # Unlike the rest, it is shared by all threads.
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())  # Leaving that mode turns gradients on.
        if torch.empty(0).device.type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for device_type in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
