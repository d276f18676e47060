"""How CPU kernels are compiled."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# Reordering sums lets loops use SIMD. The other `fastmath` flags assume that there is no NaN or
# Inf, and would compile the guards away.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_SOURCES = [
    zlib.crc32(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
]
"""A checksum of each file of kernels. Cached machine code is used only while all are unchanged."""

IS_COMPILING = not getattr(numba.config, "DISABLE_JIT", False)
"""False under NUMBA_DISABLE_JIT, which users set to debug their own code."""


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the result on disk if any folder can be written.

    Kernels fill arrays that they are given and return at most numbers. Returning an array runs
    Python code on the way out, where Ctrl-C would surface as a SystemError.
    """
    return _compiled(function)


def long_kernel(function: Function) -> Function:
    """Compile a kernel that releases the GIL. Short ones would lose by waiting for it again."""
    return _compiled(function, nogil=True)


def inner(function: Function) -> Function:
    """Compile a kernel that only kernels call. That is quicker, with no entry from Python."""
    return _compiled(function, no_cpython_wrapper=True)


def inlined(function: Function) -> Function:
    """Make a few lines part of each kernel that calls them."""
    return _compiled(function, inline="always")


@contextmanager
def watching_compilation(on_start: Callable[[], None]) -> Iterator[Callable[[], float]]:
    """Call `on_start` for the first kernel that is not cached. Yields a clock of such work."""

    class Timer(event.TimingListener):
        """A listener that adds up the time spent compiling."""

        is_first = True

        def on_start(self, compiling: Any) -> None:
            super().on_start(compiling)
            is_ours = str(compiling.data["dispatcher"].__module__).startswith("maskrl.")
            if self.is_first and is_ours:
                self.is_first = False
                on_start()

    timer = Timer()
    with event.install_listener("numba:compile", timer):
        yield lambda: timer.duration if timer.done else 0.0


def _compiled(function: Function, **more: Any) -> Function:
    compile_with: Any = partial(numba.njit, no_cfunc_wrapper=True, **_OPTIONS, **more)
    try:
        compiled = compile_with(cache=True)(function)
    except RuntimeError:  # No folder for the cache can be written.
        return cast(Function, compile_with()(function))
    # Numba watches a kernel's own file alone, but the cached code holds that of those it calls.
    with suppress(AttributeError):
        index = compiled._cache._cache_file
        index._source_stamp = index._source_stamp, _SOURCES
    return cast(Function, compiled)
