"""Notices a change to the attributes that an environment computes its mask from.

A mask that `step` has returned cannot be asked for again, so such a change leaves it stale. A
change to any other attribute, such as a curriculum's to the rewards, must not cost an episode.
"""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from maskrl.envs.mask_code import MaskCode, about_masks
from maskrl.envs.watch.layers import all_layers
from maskrl.spec.masks.source import MaskSource

# A snapshot is taken twice for each update, so it looks only this far into a value.
_MAX_DEPTH = 3
_MAX_ITEMS = 256
_MAX_BYTES = 65_536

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
            for name in names & namespace.keys():
                snapshot.setdefault(name, []).append(self._summary(namespace[name], names))
        return snapshot

    def _summary(self, value: Any, names: set[str], depth: int = 0) -> Any:
        """Return a copy of a value that can be compared, or its identity if that would be large."""
        if value is None or isinstance(value, int | float | str | range | np.generic):
            return repr(value)
        if isinstance(value, np.ndarray):
            return value.tobytes() if value.nbytes <= _MAX_BYTES else id(value)
        if callable(value) and not isinstance(value, type):
            return None
        if depth == _MAX_DEPTH or any(value is layer for layer in self._layers):
            return id(value)
        parts = islice(_parts_of(value, names), _MAX_ITEMS)
        return [(key, self._summary(part, names, depth + 1)) for key, part in parts] or id(value)


def changed_names(before: Snapshot, now: Snapshot) -> list[str]:
    return sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))


def _can_be_asked_again(innermost: Any, source: MaskSource) -> bool:
    """Whether there is no mask, or reading it again gives what is legal now."""
    has_observe = hasattr(type(innermost), "observe") and hasattr(type(innermost), "last")
    handed_out = ("info",) if has_observe else ("info", "obs", "tail")
    return any(x.place not in handed_out for x in (source, *source.twins))


def _parts_of(value: Any, names: set[str]) -> Iterator[tuple[Any, Any]]:
    """Yield a value's items or attributes: those that the code names, or else all of them."""
    if isinstance(value, Mapping):
        parts = value
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield "length", len(value)
        yield from enumerate(value)
        return
    else:
        parts = getattr(value, "__dict__", {})
    named = sorted(name for name in names if name in parts)
    has_called_method = not isinstance(value, Mapping) and any(
        inspect.isfunction(getattr(type(value), name, None)) for name in names
    )
    if inspect.ismodule(value) or (named and not has_called_method):
        yield from ((name, parts[name]) for name in named)
    else:
        yield from parts.items()
