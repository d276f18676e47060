"""Gives a column the nesting and shapes of a declared space, unflattening it if need be."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.data.trees import Tree, branches, by_row, dotted
from maskrl.errors import DataError
from maskrl.spec.spaces import Keys, assemble, children, leaves, whole_range


def conformed(
    tree: Tree, space: Space, name: str, mask: Keys | None, sort: bool, keys: Keys = ()
) -> Tree:
    """The node at `mask` may be absent. With `sort`, a flat Dict has its keys sorted."""
    below, own = children(space), branches(tree)
    if keys == mask and (below is None or own is not None):
        is_flat = isinstance(tree, np.ndarray) and by_row(tree).shape[1] == _size(space)
        return tree.reshape(len(tree), *space.shape) if is_flat and space.shape else tree
    if own is None:
        if isinstance(space, spaces.Tuple) and tree.ndim > 2 and tree.shape[1] == len(space):
            return conformed(tuple(tree.swapaxes(0, 1)), space, name, mask, sort, keys)
        return _unflattened(tree, space, name, mask, sort, keys)
    own = {str(key): child for key, child in own.items()}
    wanted = {str(key) for key in below or ()}
    lacking = {key for key in wanted - own.keys() if (*keys, key) != tuple(map(str, mask or ()))}
    if below is None or lacking or own.keys() - wanted:
        raise DataError(
            f"The column {dotted(name, keys)} has the keys {sorted(own)}, but its space is "
            f"{space}. Pass the space or environment that the log was made with."
        )
    built = {
        key: conformed(own[str(key)], child, name, mask, sort, (*keys, key))
        if str(key) in own
        else None
        for key, child in below.items()
    }
    return tuple(built.values()) if isinstance(space, spaces.Tuple) else built


def _unflattened(
    array: np.ndarray, space: Space, name: str, mask: Keys | None, sort: bool, keys: Keys
) -> Tree:
    """Tries the layouts in turn: with and without the mask, categories as numbers or one-hot."""
    flat, widths = by_row(array), []
    inside = [] if mask is None or mask[: len(keys)] != keys else [mask[len(keys) :]]
    for skip in ([], inside):
        try:
            found = list(leaves(space, name, skip))
        except Exception:  # A list of legal actions, which cannot have been flattened.
            continue
        found.sort(key=lambda leaf: leaf[0] if sort else ())
        for one_hot in (False, True):
            sizes = [_size(leaf, one_hot) for _, leaf in found]
            widths.append(sum(sizes))
            if sum(sizes) == flat.shape[1]:
                pieces = np.split(flat, np.cumsum(sizes)[:-1], axis=1)
                by_keys = {
                    own: _leaf(piece, leaf, one_hot)
                    for (own, leaf), piece in zip(found, pieces, strict=True)
                }
                if children(space) is None and array.ndim > 2 and array.shape[1:] != space.shape:
                    break
                return assemble(space, by_keys.get) if not skip else _padded(space, by_keys)
    raise DataError(
        f"The column {dotted(name, keys)} has shape {array.shape[1:]}, but its space is {space}, "
        f"which flattens to {widths[0] if widths else 'no fixed size'}. Pass the space or "
        "environment that the log was made with."
    )


def _padded(space: Space, by_keys: dict[Keys, Any], keys: Keys = ()) -> Tree:
    if (below := children(space)) is None or not any(x[: len(keys)] == keys for x in by_keys):
        return by_keys.get(keys)
    built = {key: _padded(child, by_keys, (*keys, key)) for key, child in below.items()}
    return tuple(built.values()) if isinstance(space, spaces.Tuple) else built


def _size(space: Space, one_hot: bool = False) -> int:
    if one_hot and isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low, high = whole_range(space)
        return int((high - low + 1).sum())
    return math.prod(space.shape or ())


def _leaf(piece: np.ndarray, space: Any, one_hot: bool) -> np.ndarray:
    if one_hot and isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        low, high = whole_range(space)
        codes = np.split(piece, np.cumsum(high - low + 1)[:-1], axis=1)
        # A row that is not one-hot gets a value outside the space, to be refused with its place.
        piece = np.stack([np.where(x.sum(1) == 1, x.argmax(1), -1) for x in codes], 1) + low
    return piece.reshape(len(piece), *space.shape)
