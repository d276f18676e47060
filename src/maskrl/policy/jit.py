"""How CPU kernels are compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Reordering sums lets loops use SIMD. The other `fastmath` flags assume that there is no NaN or
# Inf, and would compile the guards away.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the result on disk if any folder can be written.

    Kernels fill arrays that they are given and return at most numbers. Returning an array runs
    Python code on the way out, where Ctrl-C would surface as a SystemError.
    """
    return _compiled(function)


def long_kernel(function: Function) -> Function:
    """A kernel that lets other threads run. Short ones would lose by waiting for the GIL again."""
    return _compiled(function, nogil=True)


def inner(function: Function) -> Function:
    """A kernel that only kernels call. It compiles sooner, having no entry from Python."""
    return _compiled(function, no_cpython_wrapper=True)


def inlined(function: Function) -> Function:
    """A few lines that become part of each kernel that calls them."""
    return _compiled(function, inline="always")


def _compiled(function: Function, **more: Any) -> Function:
    compile_with: Any = partial(numba.njit, no_cfunc_wrapper=True, **_OPTIONS, **more)
    try:
        return cast(Function, compile_with(cache=True)(function))
    except RuntimeError:
        return cast(Function, compile_with()(function))
