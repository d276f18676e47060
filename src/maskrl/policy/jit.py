"""How CPU kernels are compiled."""

from collections.abc import Callable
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
    compile_with: Any = numba.njit
    try:
        return cast(Function, compile_with(cache=True, **_OPTIONS)(function))
    except RuntimeError:
        return cast(Function, compile_with(**_OPTIONS)(function))
