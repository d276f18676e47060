"""An action space compiled into action parts: the discrete ones, then the continuous ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import RuleError, SpaceError
from maskrl.spec.labels import Labels
from maskrl.spec.spaces import Keys, assemble, dotted, integer_range, label, leaves, pick, shaped

MAX_OPTIONS = 2**22
"""The limit on options. Each is a row of the last layer, so more is a mistake in the space."""

WIDEST_RANGE = 1e9
"""The widest pair of bounds that counts as finite.

Bounds further apart stand for "unbounded" and say nothing about the action's scale. Saved weights
rely on this, so a change needs a new format.
"""


@dataclass(frozen=True)
class ActionLeaf:
    """A leaf of the action space. Each of its elements is one action part."""

    keys: Keys
    space: Any
    is_discrete: bool
    parts: slice
    """Its columns in the `discrete` array if it is discrete, else in the `continuous` one."""


class ActionSpec:
    """The layout of an action space, which converts its actions to two arrays and back.

    `discrete` is (rows, discrete parts): each part's option, counted from 0. A bit is a part with
    two options. `continuous` is (rows, continuous parts), in units where finite bounds are -1
    and 1.

    A `part` is an index over both kinds, discrete ones first. A `column` is an index among the
    continuous parts alone: `part - discrete_count`.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.leaves: list[ActionLeaf] = []
        starts: list[int] = []
        sizes: list[int] = []
        lows: list[float] = []
        highs: list[float] = []
        for keys, leaf in leaves(space, "action"):
            is_discrete = leaf.dtype.kind != "f"
            first = len(sizes) if is_discrete else len(lows)
            parts = slice(first, first + int(np.prod(leaf.shape)))
            self.leaves.append(ActionLeaf(keys, leaf, is_discrete, parts))
            if is_discrete:
                least, most = (bound.tolist() for bound in integer_range(leaf))
                starts += least
                sizes += [last - start + 1 for start, last in zip(least, most, strict=True)]
                if sum(sizes) > MAX_OPTIONS or min(sizes, default=1) < 1:
                    raise SpaceError(
                        f"{label('action', keys)} is {leaf}, which brings the action to over "
                        f"{MAX_OPTIONS:,} options. Tighten its bounds, or use a float Box."
                    )
            else:
                lows += leaf.low.ravel().tolist()
                highs += leaf.high.ravel().tolist()
        if not sizes and not lows:
            raise SpaceError(f"The action space {space} is empty. Give it something to decide.")

        self.discrete_leaves = [leaf for leaf in self.leaves if leaf.is_discrete]
        self.discrete_count = len(sizes)
        self.starts = np.array(starts, np.int64)
        """The value that each discrete part's option 0 stands for."""
        self.sizes = np.array(sizes, np.int64)
        """The number of options of each discrete part."""
        self.offsets = np.concatenate([[0], np.cumsum(self.sizes)]).astype(np.int64)
        """Where each discrete part begins when all options lie end to end, and where they end."""
        self.width = int(self.offsets[-1])
        """The number of options of all discrete parts together."""

        self.continuous_count = len(lows)
        self.low = np.array(lows)
        self.high = np.array(highs)
        half_range = self.high / 2 - self.low / 2
        self.ranged = (half_range > 0) & (half_range <= WIDEST_RANGE / 2)
        """Whether each continuous part has two finite bounds, which are stored as -1 and 1."""
        self.centre = np.clip(0.0, self.low, self.high)
        self.centre[self.ranged] = self.low[self.ranged] + half_range[self.ranged]
        self.scale = np.where(self.ranged, half_range, 1.0)
        self.squashed = np.zeros(self.continuous_count, bool)
        """Whether each continuous part has changing bounds, and is stored in its Box's units."""

        self.space_order = self.parts_in(self.leaves)
        """Every part, in the order in which the space lists them."""
        self._is_index = (
            isinstance(space, spaces.Discrete)
            and space.start == 0
            and not isinstance(space, Labels)
        )

    def decode(self, discrete: np.ndarray, continuous: np.ndarray, clip: bool = True) -> list[Any]:
        """Return one action for each row, with continuous parts in their Box's own units.

        They are clipped to the Box, so that the action is an element of the space. With
        `clip=False`, Gaussian parts are left as they were drawn and may lie outside it.
        """
        if self._is_index:
            return discrete.ravel().tolist()
        values = {
            leaf.keys: self._leaf_rows(leaf, discrete, continuous, clip) for leaf in self.leaves
        }
        if () in values:
            return values[()]
        rows = {keys: iter(column) for keys, column in values.items()}
        return [assemble(self.space, lambda keys: next(rows[keys])) for _ in range(len(discrete))]

    def decode_option(self, option: int) -> Any:
        """Return the action that an option stands for, in a space of one discrete part."""
        return self.decode(np.array([[option]], np.int64), np.empty((1, 0), np.float32))[0]

    def encode(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return one action as (discrete, continuous). A value that is no option becomes -1."""
        values = {}
        for leaf in self.leaves:
            name = label("action", leaf.keys)
            value = pick(action, leaf.keys, "action")
            if isinstance(leaf.space, Labels):
                value = leaf.space.position_of(value, name)
            value = shaped(value, leaf.space.shape, name)
            if not np.isfinite(value).all():
                raise SpaceError(f"{name} is {value.ravel()}. Give finite numbers.")
            values[leaf.keys] = value
        discrete, continuous = self.encode_rows(1, values.__getitem__)
        return discrete[0], continuous[0]

    def encode_rows(
        self, count: int, column: Callable[[Keys], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode `count` actions. `column(keys)` gives a leaf's values, with a row for each."""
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
        """Mark continuous parts as squashed between changing bounds, and stop rescaling them."""
        columns = [part - self.discrete_count for part in parts]
        self.squashed[columns] = True
        self.centre[columns] = 0
        self.scale[columns] = 1

    def in_own_units(self, stored: np.ndarray, columns: int | slice) -> np.ndarray:
        """Return stored continuous values as the environment gets them: scaled, and clipped."""
        values = self.centre[columns] + self.scale[columns] * stored
        return np.minimum(np.maximum(values, self.low[columns]), self.high[columns])

    def stored_range(self, column: int) -> tuple[float, float]:
        """Return a continuous part's bounds in the units that it is stored in."""
        bounds = np.array([self.low[column], self.high[column]])
        low, high = (bounds - self.centre[column]) / self.scale[column]
        return float(low), float(high)

    def find(self, name: Any) -> list[int]:
        """Return the parts under a key, a position, several joined by dots, or a list of such."""
        if isinstance(name, list | tuple):
            return [part for item in name for part in self.find(item)]
        parts = [
            part for part in self.space_order if f"{self.path_of(part)}.".startswith(f"{name}.")
        ]
        if not parts:
            raise RuleError(
                f"The action has no part {name!r}. Name a key or a position in {self.space}, such "
                f"as {self.path_of(self.space_order[0])!r}."
            )
        return parts

    def leaf_of(self, part: int) -> ActionLeaf:
        """Return the leaf that a part is an element of."""
        return next(leaf for leaf in self.leaves if part in self._parts_of(leaf))

    def discrete_leaves_under(self, keys: Keys) -> list[ActionLeaf]:
        """Return the discrete leaves of the subspace at `keys`."""
        return [leaf for leaf in self.discrete_leaves if leaf.keys[: len(keys)] == keys]

    def parts_in(self, leaves: Sequence[ActionLeaf]) -> list[int]:
        """Return the parts that are the elements of these leaves."""
        return [part for leaf in leaves for part in self._parts_of(leaf)]

    def part_name(self, part: int) -> str:
        """Name a part as the user would write it, such as `action["target"][1]`."""
        keys, index = self._locate(part)
        return label("action", keys, index)

    def option_names(self, part: int) -> list[str]:
        """Return the values of a discrete part, or their labels, as text."""
        leaf = self.leaf_of(part)
        if isinstance(leaf.space, Labels):
            return list(leaf.space.labels)
        return [str(self.starts[part] + option) for option in range(self.sizes[part])]

    def name_of(self, parts: Sequence[int]) -> str:
        """Name several parts by the leaves that they are in."""
        names = [label("action", keys) for keys, _ in map(self._locate, parts)]
        return ", ".join(dict.fromkeys(names))

    def matches(self, other: "ActionSpec") -> bool:
        """Return whether an action means the same in both."""
        tree = [(leaf.keys, leaf.space.shape) for leaf in self.leaves]
        other_tree = [(leaf.keys, leaf.space.shape) for leaf in other.leaves]
        return (
            tree == other_tree
            and np.array_equal(self.starts, other.starts)
            and np.array_equal(self.sizes, other.sizes)
            and np.array_equal(self.low, other.low)
            and np.array_equal(self.high, other.high)
        )

    def _parts_of(self, leaf: ActionLeaf) -> range:
        first = 0 if leaf.is_discrete else self.discrete_count
        return range(first + leaf.parts.start, first + leaf.parts.stop)

    def _locate(self, part: int) -> tuple[Keys, tuple[int, ...]]:
        """Return the keys of a part's leaf, and the part's index within that leaf."""
        leaf = self.leaf_of(part)
        index = np.unravel_index(part - self._parts_of(leaf).start, leaf.space.shape)
        return leaf.keys, tuple(map(int, index))

    def path_of(self, part: int) -> str:
        """Name a part as a rule would, such as "target.1"."""
        keys, index = self._locate(part)
        return dotted(keys + index)

    def _leaf_rows(
        self, leaf: ActionLeaf, discrete: np.ndarray, continuous: np.ndarray, clip: bool
    ) -> list[Any]:
        """Return one leaf's value for each row, in the leaf's shape and dtype."""
        parts = leaf.parts
        if leaf.is_discrete:
            values = discrete[:, parts] + self.starts[parts]
        else:
            values = self.in_own_units(continuous[:, parts], parts)
            if not clip:  # A squashed part can be outside its Box only by rounding.
                unclipped = self.centre[parts] + self.scale[parts] * continuous[:, parts]
                values = np.where(self.squashed[parts], values, unclipped)
        if isinstance(leaf.space, Labels):
            values = leaf.space.at(values)
        if isinstance(leaf.space, spaces.Discrete):
            return values.ravel().tolist()
        values = values.astype(leaf.space.dtype).reshape(len(values), *leaf.space.shape)
        return [values[row, ...] for row in range(len(values))]
