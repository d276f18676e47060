"""Notices a change to the attributes that an environment computes its mask from.

A mask that `step` has returned cannot be asked for again, so such a change leaves it stale. A
change to any other attribute, such as a curriculum's to the rewards, must not cost an episode.
"""

import array
import inspect
import math
from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from types import MemberDescriptorType
from typing import Any

import numpy as np

from maskrl.envs.mask_code import MaskCode, about_masks
from maskrl.envs.multi_agent.adapters import is_aec
from maskrl.envs.watch.layers import all_layers
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import as_numpy

# A snapshot is taken twice for each update, so it looks only this far into a value.
_MAX_DEPTH = 8
_MAX_ITEMS = 256
_MAX_BYTES = 65_536
_WIDE_DEPTH = 3
"""From this depth on, all the containers in an attribute share one allowance of items."""

_WATCHED = frozenset({"step", "reset"})
"""maskrl itself replaces these, to notice calls."""

Snapshot = dict[str, list[Any]]
"""By name, a comparable summary of each value that has that name."""


class MaskInputs:
    """The attributes and global variables behind the mask of one copy of an environment."""

    def __init__(self, env: Any, source: MaskSource, known_code: dict[Any, MaskCode]) -> None:
        """`known_code` is shared by the copies, so that their classes are read once."""
        self._layers = all_layers(env)
        self._code: MaskCode | None = None
        if not _can_be_asked_again(self._layers[-1], source):
            classes = tuple(map(type, self._layers))
            key = source.keys[-1] if source.keys else None
            if (classes, key) not in known_code:
                known_code[classes, key] = MaskCode(classes, key)
            self._code = known_code[classes, key]

    def snapshot(self) -> Snapshot:
        """Return what they hold now. That is nothing if the mask can be asked for again."""
        if self._code is None:
            return {}
        names = self._code.names
        namespaces: list[Mapping[str, Any]] = [vars(owner) for owner in self._code.owners]
        for name, function in self._code.global_readers.items():
            namespaces.append({name: function.__globals__.get(name)})
        for layer in self._layers:
            attributes = getattr(layer, "__dict__", {})
            namespaces.append(attributes)
            if not self._code.is_found:  # Any of them may matter, unless some are named so.
                names = names | (about_masks(attributes) or set(attributes))

        snapshot: Snapshot = {}
        for namespace in namespaces:
            for name in names.intersection(namespace):
                if name not in _WATCHED:
                    summary = self._summary(namespace[name], names, iter(range(_MAX_ITEMS)))
                    snapshot.setdefault(name, []).append(summary)
        return snapshot

    def _summary(
        self, value: Any, names: set[str], deep_allowance: Iterator[int], depth: int = 0
    ) -> Any:
        """Return a copy of a value that can be compared, or its identity if that would be large."""
        if value is None or isinstance(value, int | float | str | range | np.generic):
            return repr(value)
        if inspect.isfunction(value) or inspect.isbuiltin(value):
            return value
        if _is_plain_array(value):
            return _contents_of(value) or id(value)
        if depth == _MAX_DEPTH or any(value is layer for layer in self._layers):
            return id(value)
        allowance = range(_MAX_ITEMS) if depth < _WIDE_DEPTH else deep_allowance
        return [
            (key, self._summary(part, names, deep_allowance, depth + 1))
            for _, (key, part) in zip(allowance, _parts_of(value, names), strict=False)
        ] or id(value)


def changed_names(before: Snapshot, now: Snapshot) -> list[str]:
    """Return the names whose values differ between two snapshots."""
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))


def _can_be_asked_again(innermost: Any, source: MaskSource) -> bool:
    """Whether there is no mask, or reading it again gives what is legal now."""
    handed_out = ("info",) if is_aec(innermost) else ("info", "obs", "tail")
    return any(x.place not in handed_out for x in (source, *source.twins))


def _is_plain_array(value: Any) -> bool:
    """Whether it is an array, tensor or data frame, other than NumPy's array of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype != object
    is_array_like = hasattr(type(value), "__array__") and hasattr(type(value), "shape")
    return is_array_like or isinstance(value, bytearray | array.array)


def _contents_of(value: Any) -> bytes | str | list[Any] | None:
    """Return what an array holds, or None if it is too large or NumPy cannot read it."""
    size = math.prod(value.shape) if hasattr(value, "shape") else len(value)
    if size > _MAX_BYTES:
        return None
    if hasattr(value, "iloc") and value.ndim == 2:  # Mixed columns are slow to read as one array.
        return [_contents_of(column) for _, column in islice(value.items(), _MAX_ITEMS)]
    try:
        contents = np.asarray(as_numpy(value))
    except (TypeError, ValueError, RuntimeError):
        return None
    if contents.nbytes > _MAX_BYTES:
        return None
    # A column may make new objects each time, so their addresses say nothing.
    return repr(contents.tolist()) if contents.dtype == object else contents.tobytes()


def _parts_of(value: Any, names: set[str]) -> Iterator[tuple[Any, Any]]:
    """Yield a value's items or attributes: those that the code names, or else all of them."""
    if isinstance(value, np.ndarray):
        value = value.flat[:_MAX_ITEMS].tolist()
    if isinstance(value, list | tuple | set | frozenset | deque):
        yield "length", len(value)
        yield from enumerate(value)
        return
    parts = value if isinstance(value, Mapping) else _attributes_of(value)
    # Another mapping, such as a graph's edges, may raise when asked for a key of the wrong kind.
    keys = parts if isinstance(parts, dict) else list(islice(parts, _MAX_ITEMS))
    named = sorted(name for name in names if name in keys)
    has_called_method = not isinstance(value, Mapping) and any(
        inspect.isfunction(getattr(type(value), name, None)) for name in (*names, "__call__")
    )
    if inspect.ismodule(value) or (named and not has_called_method):
        yield from ((name, parts[name]) for name in named)
    else:
        if isinstance(value, Mapping):
            yield "length", len(value)
        yield from parts.items()


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object keeps in its `__dict__` and its slots."""
    attributes = dict(getattr(value, "__dict__", {}))
    if not isinstance(value, type):
        cls: type = type(value)
        attributes |= {name: getattr(value, name, None) for name in _slots_of(cls)}
    for name in _WATCHED:
        attributes.pop(name, None)
    return attributes


@lru_cache(maxsize=256)
def _slots_of(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]
