"""How CPU kernels are compiled."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# Reordering sums lets loops use SIMD. The other `fastmath` flags assume that there is no NaN or
# Inf, and would compile the guards away.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def _njit(function: Function, **more: Any) -> Function:
    import numba

    njit: Any = numba.njit  # Its stubs lack the options that leave wrappers out.
    compiled = njit(no_cfunc_wrapper=True, **_OPTIONS, **more)(function)
    with suppress(Exception):  # Where no folder can be written, for one, there is no cache.
        from maskrl.kernels.cache import KernelCache

        compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def _double(value: float) -> float:
    return 2 * value


def _can_compile() -> bool:
    """Try Numba. Users switch it off with NUMBA_DISABLE_JIT, to debug their own code."""
    try:
        import numba

        if getattr(numba.config, "DISABLE_JIT", False):
            return False
        _njit(_double)(1.0)
    except Exception as error:
        warnings.warn(
            f"Numba does not work here ({type(error).__name__}: {str(error).strip()[:200]}). "
            "PyTorch and plain Python take over, which is many times slower. Install the numba "
            "and numpy of maskrl's constraints.txt.",
            stacklevel=1,
        )
        return False
    return True


IS_COMPILING = _can_compile()
"""If not, kernels stay plain Python functions, and only those that every engine needs are run."""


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


def per_row(function: Function) -> Function:
    """Compile an `inner` kernel that makes no array, and so need not count references to any.

    Where a kernel is called for each row, that counting can cost more than its arithmetic.
    """
    return _compiled(function, no_cpython_wrapper=True, _nrt=False)


def inlined(function: Function) -> Function:
    """Make a few lines part of each kernel that calls them."""
    return _compiled(function, inline="always")


@contextmanager
def watching_compilation(on_start: Callable[[], None]) -> Iterator[Callable[[], float]]:
    """Call `on_start` for the first kernel that is not cached. Yields a clock of such work."""

    if not IS_COMPILING:
        yield float
        return
    from numba.core import event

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
    return _njit(function, **more) if IS_COMPILING else function
