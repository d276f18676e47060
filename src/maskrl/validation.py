"""Checks on the numbers and functions that users pass as arguments."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeAlias, TypeVar

from maskrl.errors import SettingsError

_Value = TypeVar("_Value")
PerPolicy: TypeAlias = _Value | dict[str, _Value]
"""A setting that is one value, or with several agents a value for each policy's name."""

SHARED = "shared"
"""The name of the policy that all agents follow, unless they are told apart."""


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Return whether a function can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # Some built-ins have no signature.
        pass
    return True


def is_number(value: Any) -> bool:
    """Return whether `value` is a finite real number. A bool is not."""
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def whole_number(name: str, value: Any, least: int) -> int:
    """Return the argument `name` as an int of at least `least`. A float such as 5e5 will do."""
    if not is_number(value) or value % 1 or value < least:
        raise SettingsError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def as_order(order: Any) -> tuple[str | int, ...] | None:
    """Return `order=` as names of action parts, from a list or from one string with commas."""
    if order is None:
        return None
    if isinstance(order, str):
        order = [name.strip() for name in order.split(",")]
    if not isinstance(order, list | tuple | range):
        raise SettingsError(f'order is {order!r}. List the parts, such as ["unit", "target"].')
    return tuple(int(name) if is_number(name) else str(name) for name in order)
