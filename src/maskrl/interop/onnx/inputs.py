"""The names and shapes of a graph's inputs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from maskrl.spec.spaces import Keys, dotted

# The names of the inputs and outputs that do not come from a space.
MASK = "action_mask"
STATE_IN = "state_in"
STATE_OUT = "state_out"
EMPTY = "empty_mask"


class Free(NamedTuple):
    """The length of an axis that follows how many rows or edges some sets have."""

    counts: tuple[str, ...]
    """The names of those numbers, which are added up."""
    plus: int = 0


Length = int | Free


class InputSpec(NamedTuple):
    """The shape and dtype of one of a graph's inputs, without the batch axis."""

    shape: tuple[Length, ...]
    dtype: type = np.float32

    def shape_at(self, counts: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(
            sum(counts[name] for name in x.counts) + x.plus if isinstance(x, Free) else x
            for x in self.shape
        )


def total_of(lengths: list[Length]) -> Length:
    """Return the sum of these lengths, which is `Free` if any of them is."""
    counts = tuple(name for x in lengths if isinstance(x, Free) for name in x.counts)
    plus = sum(x.plus if isinstance(x, Free) else x for x in lengths)
    return Free(counts, plus) if counts else plus


def tensor_name(keys: Keys, root: str) -> str:
    """Name a leaf's input or output by its keys. `root` goes first unless a Dict's key does."""
    if keys and isinstance(keys[0], str):
        return dotted(keys)
    return dotted((root, *keys))
