"""An observation without its mask, laid out as one row of float32."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError, MaskRLError, NonFiniteError, SpaceError
from maskrl.spec.spaces import Keys, assemble, label, leaves, pick, shaped, whole_range

Kind = Literal["image", "real", "count", "flag", "category"]
LARGEST_FLOAT = float(np.finfo(np.float32).max)
LARGEST_EXACT = 2**24
"""Up to here float32 holds every whole number."""
SMALLEST_IMAGE = 8
"""Saved weights rely on this, as on `_kind` and `image_axis`: a change needs a new format."""


@dataclass(frozen=True, slots=True)
class FeatureLeaf:
    keys: Keys
    space: Any
    kind: Kind
    shape: tuple[int, ...]
    columns: slice


class FeatureSpec:
    """The row is [images | other numbers | a copy of the mask | categories].

    `skip` has the nodes that hold the mask or candidates, `tail` the number of mask entries
    at the end of a flat observation, and `mask_copy` the columns to leave for the copy.
    """

    def __init__(
        self, space: Space, skip: Collection[Keys] = (), tail: int = 0, mask_copy: int = 0
    ) -> None:
        self._whole_space, self._skip, self._tail = space, skip, tail
        found = list(leaves(space, "obs", skip))
        if tail:
            found = [((), _without_tail(space, tail))]
        self.leaves: list[FeatureLeaf] = []
        self.width = 0
        self._place(found, "image")
        image_end = self.width
        self._place(found, "real", "count", "flag")
        self.mask_columns = slice(self.width, self.width + mask_copy)
        self.width += mask_copy
        self.number_columns = slice(image_end, self.width)
        self._place(found, "category")
        self.category_columns = slice(self.number_columns.stop, self.width)

        # A row is sound if it lies within these: one comparison finds NaN, Inf and bad categories.
        self.least = np.full(self.width, -LARGEST_FLOAT, np.float32)
        self.most = np.full(self.width, LARGEST_FLOAT, np.float32)
        for leaf in self.leaves:
            if leaf.kind == "category":
                low, high = whole_range(leaf.space)
                if np.abs([low, high]).max(initial=0) > LARGEST_EXACT:
                    raise SpaceError(
                        f"{label('obs', leaf.keys)} is {leaf.space}, with values beyond "
                        f"{LARGEST_EXACT:,}. Split it into a MultiDiscrete, or use a Box."
                    )
                self.least[leaf.columns], self.most[leaf.columns] = low, high

    @property
    def space(self) -> Space:
        """The observation space without the mask."""
        by_keys = {leaf.keys: leaf.space for leaf in self.leaves}
        return _as_space(self.tree(by_keys))

    def tree(self, by_keys: dict[Keys, Any]) -> Any:
        """One value for each leaf, nested like the observation without its mask."""
        return assemble(self._whole_space, by_keys.__getitem__, self._skip)

    def unpack(self, rows: np.ndarray) -> Any:
        """Rows as arrays nested like the observation without its mask, in its dtypes."""
        if not self.leaves:
            return {}
        return self.tree(
            {
                x.keys: rows[:, x.columns].reshape(len(rows), *x.shape).astype(x.space.dtype)
                for x in self.leaves
            }
        )

    def columns_of(self, place: str) -> slice | None:
        """Where "obs.KEY" is in a row. One more number, as in "obs.KEY.3", picks an element."""
        for leaf in self.leaves:
            name, columns = ".".join(map(str, ("obs", *leaf.keys))), leaf.columns
            if place == name:
                return columns
            index = place.removeprefix(f"{name}.")
            if index.isdecimal() and int(index) < columns.stop - columns.start:
                return slice(columns.start + int(index), columns.start + int(index) + 1)
        return None

    def write(self, obs: Any, row: np.ndarray) -> None:
        """Copy an observation into `row`. Checks shapes; values are checked a batch at a time."""
        for leaf in self.leaves:
            value = pick(obs, leaf.keys, "obs") if leaf.keys else obs
            shape = (self._whole_space.shape or ()) if self._tail else leaf.shape
            if type(value) is int and not shape:
                row[leaf.columns] = value
                continue
            if type(value) is not np.ndarray or value.shape != shape or value.dtype.kind in "OUSc":
                value = shaped(value, shape, label("obs", leaf.keys))
            if self._tail:
                value = value[..., : -self._tail]
            row[leaf.columns] = value if len(shape) == 1 else value.ravel()

    def unusable(self, row: np.ndarray) -> MaskRLError | None:
        """What training would stop for."""
        is_inside = ((row >= self.least) & (row <= self.most)).all()
        return None if is_inside and not (row[self.category_columns] % 1).any() else self.fault(row)

    def fault(self, row: np.ndarray) -> MaskRLError:
        """The error for a row that is not sound."""
        bad = ~((row >= self.least) & (row <= self.most))
        categories = row[self.category_columns]
        bad[self.category_columns] |= np.floor(categories) != categories
        for leaf in self.leaves:
            wrong = np.flatnonzero(bad[leaf.columns])
            if not len(wrong):
                continue
            index = tuple(map(int, np.unravel_index(wrong[0], leaf.shape)))
            name, value = label("obs", leaf.keys, index), row[leaf.columns][wrong[0]]
            if np.isfinite(value):
                return SpaceError(
                    f"{name} is {value:g}, which is not in {leaf.space}. "
                    "Correct the observation or its space."
                )
            shown = "NaN" if np.isnan(value) else f"{value} (or too large for float32)"
            others = f", one of {len(wrong)} non-finite values there" if len(wrong) > 1 else ""
            return NonFiniteError(
                f"the observation {name} is {shown}{others}. Look for a division by zero or an "
                "overflow where the environment computes it."
            )
        return MaskError("the mask holds NaN or Inf. Give 1 for legal and 0 for illegal.")

    def matches(self, other: "FeatureSpec") -> bool:
        """Whether a network made for this layout can read the other's observations."""

        def outline(spec: FeatureSpec) -> dict[Keys, Any]:
            return {
                x.keys: (x.shape, spec.least[x.columns].tolist(), spec.most[x.columns].tolist())
                for x in spec.leaves
            }

        return outline(self) == outline(other)

    def _place(self, found: list[tuple[Keys, Any]], *kinds: Kind) -> None:
        for keys, leaf in found:
            if (kind := _kind(leaf)) in kinds:
                columns = slice(self.width, self.width + int(np.prod(leaf.shape)))
                self.leaves.append(FeatureLeaf(keys, leaf, kind, leaf.shape, columns))
                self.width = columns.stop


def image_axis(shape: tuple[int, ...]) -> int:
    """The first of the two adjacent axes that are height and width. The rest are channels."""
    return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))


def _kind(leaf: Any) -> Kind:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return "category"
    if isinstance(leaf, spaces.MultiBinary):
        return "flag"
    if leaf.dtype.kind == "f":
        return "real"
    if np.all(leaf.low >= -1) and np.all(leaf.high <= 1):
        return "flag"
    if leaf.dtype == np.uint8 and len(leaf.shape) >= 2 and np.all(leaf.high == 255):
        axis = image_axis(leaf.shape)
        if min(leaf.shape[axis : axis + 2]) >= SMALLEST_IMAGE:
            return "image"
    return "count"


def _without_tail(space: Any, tail: int) -> Space:
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or (space.shape or (0,))[-1] < tail:
        raise MaskError(
            f'mask="tail" needs a flat Box observation that ends in {tail} mask entries, but the '
            f'observation space is {space}. For a mask under a key, pass mask="obs.KEY".'
        )
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.int8)
    return spaces.Box(space.low[..., :-tail], space.high[..., :-tail], dtype=space.dtype)


def _as_space(tree: Any) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict([(key, _as_space(child)) for key, child in tree.items()])
    return spaces.Tuple([_as_space(child) for child in tree]) if isinstance(tree, tuple) else tree
