"""An observation without its mask, laid out as one row of float32."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError, MaskRLError, NonFiniteError, SpaceError
from maskrl.spec.labels import Labels
from maskrl.spec.spaces import Keys, assemble, dotted, integer_range, label, leaves, pick, shaped

Kind = Literal["image", "real", "count", "flag", "category"]
"""What a leaf holds: pixels, floats, integers, integers from -1 to 1, or unordered categories."""

LARGEST_FLOAT = float(np.finfo(np.float32).max)

LARGEST_EXACT = 2**24
"""The limit up to which float32 holds every whole number."""

SMALLEST_IMAGE = 8
"""The least height and width of an image.

Saved weights rely on this, as on `_kind` and `image_axis`: a change needs a new format.
"""


@dataclass(frozen=True, slots=True)
class FeatureLeaf:
    """A leaf of the observation space, and its columns in a row of features."""

    keys: Keys
    space: Any
    kind: Kind
    shape: tuple[int, ...]
    columns: slice

    @property
    def size(self) -> int:
        return self.columns.stop - self.columns.start


class FeatureSpec:
    """The layout of a row of features: [images | other numbers | a copy of the mask | categories].

    Args:
        space: The whole observation space.
        skip: The nodes that hold the mask or sets, or are ignored.
        tail: The number of mask entries at the end of a flat observation.
        mask_copy: The number of columns to leave for the copy of the mask.
        root: What the error for a space that is not supported calls the whole.
    """

    def __init__(
        self,
        space: Space,
        skip: Collection[Keys] = (),
        tail: int = 0,
        mask_copy: int = 0,
        root: str = "obs",
    ) -> None:
        self._whole_space = space
        self.skip = skip
        self._tail = tail
        subspaces = list(leaves(space, root, skip))
        if tail:
            subspaces = [((), _without_tail(space, tail))]

        self.leaves: list[FeatureLeaf] = []
        self.width = 0
        self._append_leaves(subspaces, "image")
        image_end = self.width
        self._append_leaves(subspaces, "real", "count", "flag")
        self.mask_columns = slice(self.width, self.width + mask_copy)
        self.width += mask_copy
        self.dense_columns = slice(image_end, self.width)
        self._append_leaves(subspaces, "category")
        self.category_columns = slice(self.dense_columns.stop, self.width)

        # A row is valid if it lies within these: one comparison finds NaN, Inf and bad categories.
        self.least = np.full(self.width, -LARGEST_FLOAT, np.float32)
        self.most = np.full(self.width, LARGEST_FLOAT, np.float32)
        for leaf in self.leaves:
            if leaf.kind == "category":
                self.least[leaf.columns], self.most[leaf.columns] = _category_range(leaf)

    @property
    def space(self) -> Space:
        """The observation space without the mask."""
        by_keys = {leaf.keys: leaf.space for leaf in self.leaves}
        return as_space(self.tree(by_keys))

    @property
    def category_sizes(self) -> np.ndarray:
        """How many values each categorical feature has."""
        columns = self.category_columns
        return (self.most[columns] - self.least[columns]).astype(np.int64) + 1

    @property
    def one_hot_width(self) -> int:
        """The length of a row in which each category has a column of its own."""
        return self.category_columns.start + int(self.category_sizes.sum())

    def tree(self, by_keys: dict[Keys, Any]) -> Any:
        """Nest one value for each leaf like the observation without its mask."""
        return assemble(self._whole_space, by_keys.__getitem__, self.skip)

    def unpack(self, rows: np.ndarray) -> Any:
        """Return rows as arrays nested like the observation without its mask, in its dtypes."""
        if not self.leaves:
            return {}
        arrays = {}
        for leaf in self.leaves:
            values = rows[:, leaf.columns].reshape(len(rows), *leaf.shape)
            is_labels = isinstance(leaf.space, Labels)
            arrays[leaf.keys] = (
                leaf.space.at(values) if is_labels else values.astype(leaf.space.dtype)
            )
        return self.tree(arrays)

    def columns_of(self, place: str) -> slice | None:
        """Return where "obs.KEY" is in a row. An index, as in "obs.KEY.3", picks one element."""
        for leaf in self.leaves:
            name = dotted(("obs", *leaf.keys))
            if place == name:
                return leaf.columns
            index = place.removeprefix(f"{name}.")
            if index.isdecimal():
                column = leaf.columns.start + int(index)
                if column < leaf.columns.stop:
                    return slice(column, column + 1)
        return None

    def leaf_at(self, column: int) -> FeatureLeaf:
        """Return the leaf that a column belongs to."""
        return next(x for x in self.leaves if x.columns.start <= column < x.columns.stop)

    def name_of(self, column: int, root: str = "obs") -> str:
        """Return the name of a leaf's column as the user would write it, such as `obs["x"][2]`."""
        leaf = self.leaf_at(column)
        index = np.unravel_index(column - leaf.columns.start, leaf.shape)
        return label(root, leaf.keys, tuple(map(int, index)))

    def write(self, obs: Any, row: np.ndarray) -> None:
        """Copy an observation into `row`. Checks shapes; values are checked a batch at a time."""
        for leaf in self.leaves:
            value = pick(obs, leaf.keys, "obs") if leaf.keys else obs
            shape = (self._whole_space.shape or ()) if self._tail else leaf.shape
            if not shape:
                if type(leaf.space) is Labels:
                    value = leaf.space.position_of(value, label("obs", leaf.keys))
                if type(value) is int:
                    row[leaf.columns] = value
                    continue
            if type(value) is not np.ndarray or value.shape != shape or value.dtype.kind in "OUSc":
                value = shaped(value, shape, label("obs", leaf.keys))
            if self._tail:
                value = value[..., : -self._tail]
            row[leaf.columns] = value if len(shape) == 1 else value.ravel()

    def are_invalid(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each row has a value that is not finite, or is no valid category."""
        categories = rows[:, self.category_columns]
        is_inside = ((rows >= self.least) & (rows <= self.most)).all(1)
        return ~is_inside | (np.floor(categories) != categories).any(1)

    def error_if_invalid(self, row: np.ndarray) -> MaskRLError | None:
        """Return the error that training would raise for this row, or None if it is valid."""
        return self.error_for(row) if self.are_invalid(row[None])[0] else None

    def error_for(self, row: np.ndarray, root: str = "obs") -> MaskRLError:
        """Return the error for a row that is known to be invalid."""
        is_invalid = ~((row >= self.least) & (row <= self.most))
        categories = row[self.category_columns]
        is_invalid[self.category_columns] |= np.floor(categories) != categories
        for leaf in self.leaves:
            invalid = np.flatnonzero(is_invalid[leaf.columns])
            if len(invalid):
                return _leaf_error(leaf, row[leaf.columns], invalid, root)
        return MaskError("the mask holds NaN or Inf. Give 1 for legal and 0 for illegal.")

    def matches(self, other: "FeatureSpec") -> bool:
        """Return whether a network made for this layout can read the other's observations."""
        return self._outline() == other._outline()

    def _outline(self) -> dict[Keys, Any]:
        """Return each leaf's shape and valid range."""
        return {
            x.keys: (x.shape, self.least[x.columns].tolist(), self.most[x.columns].tolist())
            for x in self.leaves
        }

    def _append_leaves(self, subspaces: list[tuple[Keys, Any]], *kinds: Kind) -> None:
        """Give the next columns to the subspaces of these kinds."""
        for keys, space in subspaces:
            kind = _kind(space)
            if kind in kinds:
                columns = slice(self.width, self.width + int(np.prod(space.shape)))
                self.leaves.append(FeatureLeaf(keys, space, kind, space.shape, columns))
                self.width = columns.stop


def image_axis(shape: tuple[int, ...]) -> int:
    """Return the first of the adjacent axes that are height and width. The rest are channels."""
    return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))


def _kind(space: Any) -> Kind:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "category"
    if isinstance(space, spaces.MultiBinary):
        return "flag"
    if space.dtype.kind == "f":
        return "real"
    if np.all(space.low >= -1) and np.all(space.high <= 1):
        return "flag"
    if space.dtype == np.uint8 and len(space.shape) >= 2 and np.all(space.high == 255):
        axis = image_axis(space.shape)
        if min(space.shape[axis : axis + 2]) >= SMALLEST_IMAGE:
            return "image"
    return "count"


def _category_range(leaf: FeatureLeaf) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and greatest category of each element, which float32 must hold exactly."""
    low, high = integer_range(leaf.space)
    if np.abs([low, high]).max(initial=0) > LARGEST_EXACT:
        raise SpaceError(
            f"{label('obs', leaf.keys)} is {leaf.space}, with values beyond "
            f"{LARGEST_EXACT:,}. Split it into a MultiDiscrete, or use a Box."
        )
    return low, high


def _leaf_error(
    leaf: FeatureLeaf, values: np.ndarray, invalid: np.ndarray, root: str
) -> MaskRLError:
    """Return the error for the first of the `invalid` positions among a leaf's flat values."""
    index = tuple(map(int, np.unravel_index(invalid[0], leaf.shape)))
    name = label(root, leaf.keys, index)
    value = values[invalid[0]]
    if np.isfinite(value):
        return SpaceError(
            f"{name} is {value:g}, which is not in {leaf.space}. "
            "Correct the observation or its space."
        )
    shown = "NaN" if np.isnan(value) else f"{value} (or too large for float32)"
    others = f", one of {len(invalid)} non-finite values there" if len(invalid) > 1 else ""
    return NonFiniteError(
        f"the observation {name} is {shown}{others}. Look for a division by zero or an "
        "overflow where the environment computes it."
    )


def _without_tail(space: Any, tail: int) -> Space:
    """Return a flat observation space without the mask entries at its end."""
    is_array = isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape
    if not is_array or space.shape[-1] < tail:
        raise MaskError(
            f'mask="tail" needs a flat Box observation that ends in {tail} mask entries, but the '
            f'observation space is {space}. For a mask under a key, pass mask="obs.KEY".'
        )
    if isinstance(space, spaces.MultiBinary):
        space = spaces.Box(0, 1, space.shape, np.int8)
    return spaces.Box(space.low[..., :-tail], space.high[..., :-tail], dtype=space.dtype)


def as_space(tree: Any) -> Space:
    """Turn dicts and tuples of spaces into Dict and Tuple spaces."""
    if isinstance(tree, dict):
        return spaces.Dict([(key, as_space(child)) for key, child in tree.items()])
    if isinstance(tree, tuple):
        return spaces.Tuple([as_space(child) for child in tree])
    return tree
