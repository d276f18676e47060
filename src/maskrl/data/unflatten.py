"""Giving a column the nesting and shapes of a declared space, by unflattening it if need be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.data.trees import Tree, branches, by_row, dotted
from maskrl.errors import DataError, SpaceError
from maskrl.spec.spaces import Keys, assemble, children, integer_range, leaves


def conform(tree: Tree, space: Space, name: str, mask_keys: Keys | None, sort_keys: bool) -> Tree:
    """Return a column in the nesting and shapes of its space.

    Args:
        name: The column's name, for messages.
        mask_keys: Where the space has a mask, which the column may lack.
        sort_keys: Whether a Dict was flattened by sorted keys, and not in its own order.
    """
    return _Conformer(name, mask_keys, sort_keys).conform(tree, space, ())


class _FlatLayout(NamedTuple):
    """One way in which the values of a space may have been flattened."""

    leaves: list[tuple[Keys, Space]]
    """The leaves that are there, in their order."""
    one_hot: bool
    """Whether categories are one-hot, and not numbers."""
    lacks_mask: bool

    @property
    def sizes(self) -> list[int]:
        return [_flat_size(leaf, self.one_hot) for _, leaf in self.leaves]

    def unflatten(self, flat: np.ndarray, space: Space) -> Tree:
        pieces = np.split(flat, np.cumsum(self.sizes)[:-1], axis=1)
        arrays = {
            keys: _leaf_values(piece, leaf, self.one_hot)
            for (keys, leaf), piece in zip(self.leaves, pieces, strict=True)
        }
        if self.lacks_mask:
            return _assemble_with_gaps(space, arrays)
        return assemble(space, arrays.get)


@dataclass(frozen=True)
class _Conformer:
    """The recursion of `conform`, with the arguments that stay the same throughout."""

    name: str
    mask_keys: Keys | None
    sort_keys: bool

    def conform(self, tree: Tree, space: Space, keys: Keys) -> Tree:
        is_nested = branches(tree) is not None
        if keys == self.mask_keys and (is_nested or children(space) is None):
            return _conform_mask(tree, space)
        if is_nested:
            return self._conform_children(tree, space, keys)
        if isinstance(space, spaces.Tuple) and tree.ndim > 2 and tree.shape[1] == len(space):
            # The tuple's members have one shape, and so were read as one array.
            return self.conform(tuple(tree.swapaxes(0, 1)), space, keys)
        return self._unflatten(tree, space, keys)

    def _conform_children(self, tree: Tree, space: Space, keys: Keys) -> Tree:
        subtrees = {str(key): child for key, child in (branches(tree) or {}).items()}
        subspaces = children(space)
        expected = {str(key) for key in subspaces or ()}
        for key, subspace in (subspaces or {}).items():
            if _is_hollow(subspace):  # A table has no column for it.
                subtrees.setdefault(str(key), {})
        mask_path = tuple(map(str, self.mask_keys or ()))
        missing = {key for key in expected - subtrees.keys() if (*keys, key) != mask_path}
        if subspaces is None or missing or subtrees.keys() - expected:
            raise DataError(
                f"The column {dotted(self.name, keys)} has the keys {sorted(subtrees)}, but its "
                f"space is {space}. Pass the space or environment that the log was made with."
            )
        conformed = dict.fromkeys(subspaces)
        for key, subspace in subspaces.items():
            if str(key) in subtrees:
                conformed[key] = self.conform(subtrees[str(key)], subspace, (*keys, key))
        return tuple(conformed.values()) if isinstance(space, spaces.Tuple) else conformed

    def _unflatten(self, array: np.ndarray, space: Space, keys: Keys) -> Tree:
        """Split an array by the first layout that has its width."""
        flat = by_row(array)
        # An array that is not flat keeps its axes, so that a transposed image is refused.
        is_misshapen = children(space) is None and array.ndim > 2 and array.shape[1:] != space.shape
        widths = []
        for layout in self._layouts(space, keys):
            width = sum(layout.sizes)
            if width == flat.shape[1] and not is_misshapen:
                return layout.unflatten(flat, space)
            widths.append(width)
        raise DataError(
            f"The column {dotted(self.name, keys)} has shape {array.shape[1:]}, but its space is "
            f"{space}, which flattens to {widths[0] if widths else 'no fixed size'}. Pass the "
            "space or environment that the log was made with."
        )

    def _layouts(self, space: Space, keys: Keys) -> Iterator[_FlatLayout]:
        """Yield the layouts to try: with and without the mask, categories as numbers or one-hot."""
        skips: list[list[Keys]] = [[]]
        if self.mask_keys is not None and self.mask_keys[: len(keys)] == keys:
            skips.append([self.mask_keys[len(keys) :]])
        for skip in skips:
            try:
                present = list(leaves(space, self.name, skip))
            except SpaceError:  # A list of legal actions, which cannot have been flattened.
                continue
            if self.sort_keys:
                present.sort(key=lambda leaf: leaf[0])
            yield _FlatLayout(present, one_hot=False, lacks_mask=bool(skip))
            yield _FlatLayout(present, one_hot=True, lacks_mask=bool(skip))


def _is_hollow(space: Space) -> bool:
    """Return whether a space is a Dict or Tuple with no leaf at any depth."""
    subspaces = children(space)
    return subspaces is not None and all(map(_is_hollow, subspaces.values()))


def _conform_mask(mask: Tree, space: Space) -> Tree:
    """Give a mask its space's shape if it has that size. The mask parser judges any other."""
    if isinstance(mask, np.ndarray) and space.shape and by_row(mask).shape[1] == _flat_size(space):
        return mask.reshape(len(mask), *space.shape)
    return mask


def _assemble_with_gaps(space: Space, arrays: dict[Keys, Any], keys: Keys = ()) -> Tree:
    """Nest arrays like the space, with None for a branch that has none."""
    subspaces = children(space)
    if subspaces is None or not any(leaf[: len(keys)] == keys for leaf in arrays):
        return arrays.get(keys)
    built = {key: _assemble_with_gaps(x, arrays, (*keys, key)) for key, x in subspaces.items()}
    return tuple(built.values()) if isinstance(space, spaces.Tuple) else built


def _flat_size(leaf: Space, one_hot: bool = False) -> int:
    return int(spaces.flatdim(leaf)) if one_hot else math.prod(leaf.shape or ())


def _leaf_values(piece: np.ndarray, leaf: Any, one_hot: bool) -> np.ndarray:
    """Turn a leaf's share of the flat rows into values of its shape."""
    if one_hot and isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        low, high = integer_range(leaf)
        codes = np.split(piece, np.cumsum(high - low + 1)[:-1], axis=1)
        # A row that is not one-hot gets a value outside the space, to be refused with its place.
        indices = [np.where(_is_one_hot(code), code.argmax(1), -1) for code in codes]
        piece = np.stack(indices, 1) + low
    return piece.reshape(len(piece), *leaf.shape)


def _is_one_hot(codes: np.ndarray) -> np.ndarray:
    return (codes.sum(1) == 1) & (np.count_nonzero(codes, 1) == 1)
