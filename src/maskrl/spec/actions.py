"""An action space compiled into parts: choices among n, then real numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import RuleError, SpaceError
from maskrl.spec.spaces import Keys, assemble, label, leaves, pick, shaped, whole_range

MOST_OPTIONS = 2**22
"""Each option is a row of the last layer, so more than this is a mistake in the space."""

WIDEST_RANGE = 1e9
"""Bounds further apart stand for "unbounded" and say nothing about the action's scale.
Saved weights rely on this, so a change needs a new format."""


@dataclass(frozen=True)
class ActionLeaf:
    keys: Keys
    space: Any
    is_discrete: bool
    parts: slice
    """Its columns among the choices if it is discrete, else among the numbers."""


class ActionSpec:
    """Converts between an environment's actions and the two arrays that the learner sees.

    `discrete` is (rows, choice parts): each part's option, counted from 0. A bit is a choice
    among two. `continuous` is (rows, number parts), in units where finite bounds are -1 and 1.
    The options of all choices lie end to end in `width` columns, part p from `offsets[p]`.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.leaves: list[ActionLeaf] = []
        starts: list[int] = []
        sizes: list[int] = []
        lows: list[float] = []
        highs: list[float] = []
        for keys, leaf in leaves(space, "action"):
            count = int(np.prod(leaf.shape))
            is_discrete = leaf.dtype.kind != "f"
            first = len(sizes if is_discrete else lows)
            self.leaves.append(ActionLeaf(keys, leaf, is_discrete, slice(first, first + count)))
            if is_discrete:
                low, high = (bound.tolist() for bound in whole_range(leaf))
                starts += low
                sizes += [last - start + 1 for start, last in zip(low, high, strict=True)]
                if sum(sizes) > MOST_OPTIONS or min(sizes, default=1) < 1:
                    raise SpaceError(
                        f"{label('action', keys)} is {leaf}, which brings the action to over "
                        f"{MOST_OPTIONS:,} options. Tighten its bounds, or use a float Box."
                    )
            else:
                lows += leaf.low.ravel().tolist()
                highs += leaf.high.ravel().tolist()
        if not sizes and not lows:
            raise SpaceError(f"The action space {space} is empty. Give it something to decide.")

        self.starts = np.array(starts, np.int64)
        self.sizes = np.array(sizes, np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)]).astype(np.int64)
        self.width = int(self.offsets[-1])
        self.discrete_count, self.continuous_count = len(sizes), len(lows)
        self.low, self.high = np.array(lows), np.array(highs)
        self.centre, self.scale = np.clip(0.0, self.low, self.high), np.ones(len(lows))
        half = self.high / 2 - self.low / 2
        self.ranged = ranged = (half > 0) & (half <= WIDEST_RANGE / 2)
        self.centre[ranged], self.scale[ranged] = self.low[ranged] + half[ranged], half[ranged]
        self.squashed = np.zeros(len(lows), bool)
        """Numbers whose bounds change. They are stored in their Box's own units."""
        self.space_order = [part for leaf in self.leaves for part in self._parts_of(leaf)]
        """Every part as the space lists them. Numbers are numbered on from the last choice."""
        self._is_index = isinstance(space, spaces.Discrete) and space.start == 0

    def decode(self, discrete: np.ndarray, continuous: np.ndarray) -> list[Any]:
        """One element of the action space for each row. Numbers are clipped to their bounds."""
        if self._is_index:
            return discrete.ravel().tolist()
        values = {leaf.keys: self._leaf_rows(leaf, discrete, continuous) for leaf in self.leaves}
        if () in values:
            return values[()]
        rows = {keys: iter(column) for keys, column in values.items()}
        return [assemble(self.space, lambda keys: next(rows[keys])) for _ in range(len(discrete))]

    def encode(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        """One action as (choices, numbers). A choice that is not in the space becomes -1."""
        values = {}
        for leaf in self.leaves:
            name = label("action", leaf.keys)
            values[leaf.keys] = shaped(pick(action, leaf.keys, "action"), leaf.space.shape, name)
            if not np.isfinite(values[leaf.keys]).all():
                raise SpaceError(f"{name} is {values[leaf.keys].ravel()}. Give finite numbers.")
        discrete, continuous = self.encode_rows(1, values.__getitem__)
        return discrete[0], continuous[0]

    def encode_rows(
        self, count: int, column: Callable[[Keys], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """`encode` for many actions, given each leaf's values with a row for each."""
        discrete = np.empty((count, self.discrete_count), np.int64)
        continuous = np.empty((count, self.continuous_count), np.float32)
        for leaf in self.leaves:
            parts = leaf.parts
            values = column(leaf.keys).reshape(count, parts.stop - parts.start)
            if leaf.is_discrete:
                options = values - self.starts[parts]
                inside = (options >= 0) & (options < self.sizes[parts]) & (options % 1 == 0)
                discrete[:, parts] = np.where(inside, options, -1)
            else:
                continuous[:, parts] = (values - self.centre[parts]) / self.scale[parts]
        return discrete, continuous

    def squash(self, parts: Sequence[int]) -> None:
        continuous = [part - self.discrete_count for part in parts]
        self.squashed[continuous], self.centre[continuous], self.scale[continuous] = True, 0, 1

    def in_own_units(self, stored: np.ndarray, continuous: int | slice) -> np.ndarray:
        """Stored numbers as the environment gets them: scaled, and clipped to the Box."""
        values = self.centre[continuous] + self.scale[continuous] * stored
        return np.minimum(np.maximum(values, self.low[continuous]), self.high[continuous])

    def stored_range(self, number: int) -> tuple[float, float]:
        low, high = (
            np.array([self.low[number], self.high[number]]) - self.centre[number]
        ) / self.scale[number]
        return float(low), float(high)

    def find(self, name: Any) -> list[int]:
        """The parts under a key, a position, or several joined by dots; or under a list of such."""
        if isinstance(name, list | tuple):
            return [part for one in name for part in self.find(one)]
        paths = {
            part: ".".join(map(str, keys + index))
            for part in self.space_order
            for keys, index in [self._place(part)]
        }
        parts = [part for part, path in paths.items() if f"{path}.".startswith(f"{name}.")]
        if not parts:
            raise RuleError(
                f"The action has no part {name!r}. Name a key or a position in {self.space}, such "
                f"as {paths[self.space_order[0]]!r}."
            )
        return parts

    def part_name(self, part: int) -> str:
        """A part as the user would write it, such as `action["target"][1]`."""
        return label("action", *self._place(part))

    def name_of(self, parts: Sequence[int]) -> str:
        """Several parts, by the leaves that they are in."""
        return ", ".join(dict.fromkeys(label("action", self._place(part)[0]) for part in parts))

    def matches(self, other: "ActionSpec") -> bool:
        """Whether an action means the same in both."""
        same_tree = [(x.keys, x.space.shape) for x in self.leaves] == [
            (x.keys, x.space.shape) for x in other.leaves
        ]
        return same_tree and all(
            np.array_equal(getattr(self, name), getattr(other, name))
            for name in ("starts", "sizes", "low", "high")
        )

    def _parts_of(self, leaf: ActionLeaf) -> range:
        first = 0 if leaf.is_discrete else self.discrete_count
        return range(first + leaf.parts.start, first + leaf.parts.stop)

    def _place(self, part: int) -> tuple[Keys, tuple[int, ...]]:
        leaf = next(x for x in self.leaves if part in self._parts_of(x))
        index = np.unravel_index(part - self._parts_of(leaf).start, leaf.space.shape)
        return leaf.keys, tuple(map(int, index))

    def _leaf_rows(
        self, leaf: ActionLeaf, discrete: np.ndarray, continuous: np.ndarray
    ) -> list[Any]:
        parts = leaf.parts
        if leaf.is_discrete:
            values = discrete[:, parts] + self.starts[parts]
        else:
            values = self.in_own_units(continuous[:, parts], parts)
        if isinstance(leaf.space, spaces.Discrete):
            return values.ravel().tolist()
        values = values.astype(leaf.space.dtype).reshape(len(values), *leaf.space.shape)
        return [values[row, ...] for row in range(len(values))]
