"""`Labels`: a Discrete space whose values have names, such as "buy" and "sell"."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from maskrl.errors import SpaceError

_MAX_SHOWN = 12


class Labels(spaces.Discrete):
    """The space that a log's column of labels has. A policy takes and returns the labels.

    Inside maskrl a label is its position in `labels`, so everything else sees a Discrete space.
    """

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = tuple(labels)
        self._positions = {label: position for position, label in enumerate(self.labels)}
        super().__init__(len(self.labels))

    def position_of(self, label: Any, name: str) -> int:
        """Return a label's position. `name` says where it was, for the error if it is unknown."""
        position = self._positions.get(label.strip()) if isinstance(label, str) else None
        if position is None:
            shown = str(label) if isinstance(label, str) else label
            nearest = difflib.get_close_matches(str(label), self.labels, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "Give one of those."
            raise SpaceError(f"{name} is {shown!r}, which is not in the log's {self}. {hint}")
        return position

    def flags_of(self, mask: Any, name: str) -> Any:
        """Return a list of labels, or a flag by label, as flags. Other masks pass through."""
        if isinstance(mask, Mapping):
            flags = [0] * len(self.labels)
            for label, flag in mask.items():
                flags[self.position_of(label, f"a key of {name}")] = flag
            return flags
        is_collection = isinstance(mask, list | tuple | set | frozenset) or np.ndim(mask) == 1
        if not (is_collection and all(isinstance(item, str) for item in mask)):
            return mask
        positions = [self.position_of(label, f"an entry of {name}") for label in mask]
        return np.isin(np.arange(len(self.labels)), positions)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the labels at these positions, as Python's own strings."""
        return np.array(self.labels, object)[positions.astype(np.int64)]

    def sample(self, *args: Any, **keywords: Any) -> Any:
        return self.labels[super().sample(*args, **keywords)]

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and x in self._positions

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and other.labels == self.labels

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.labels[:_MAX_SHOWN]))
        more = len(self.labels) - _MAX_SHOWN
        return f"Labels({shown}, and {more:,} more)" if more > 0 else f"Labels({shown})"
