"""Spaces for a log that declares none. They are marked as inferred, and may be widened later."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.data import trees
from maskrl.data.trees import Tree
from maskrl.errors import DataError
from maskrl.spec.labels import Labels
from maskrl.spec.spaces import Keys

LabelSpaces = dict[Keys, Labels]
"""The leaves of a column that hold labels."""

_MAX_CATEGORIES = 2**16
_SAMPLE_ROWS = 4096
"""The rows that decide between two readings of a mask."""


class _ActionRange(NamedTuple):
    """The least and greatest logged value of each element of one leaf of the actions."""

    low: np.ndarray
    high: np.ndarray
    is_discrete: bool

    @property
    def start(self) -> np.ndarray:
        """The first option of each discrete part: 0, unless a negative one was logged."""
        return np.minimum(self.low, 0).astype(np.int64)


def observation_space_of(
    obs: Tree, is_valid: np.ndarray, next_obs: Tree, labels: LabelSpaces
) -> Space:
    """Infer an observation space.

    Lone whole numbers are categories, unless the log has labels for those. All else is a Box,
    unbounded unless it holds bits or pixels.
    """

    def leaf_space(keys: Keys, array: np.ndarray) -> Space:
        shape = array.shape[1:]
        if keys in labels:
            return labels[keys]
        if array.dtype.kind == "f":
            dtype = np.float32 if array.itemsize < 8 else np.float64
            return spaces.Box(-np.inf, np.inf, shape, dtype)
        if array.dtype == bool:
            return spaces.Box(0, 1, shape, np.int8)
        if array.dtype == np.uint8 and len(shape) > 1 and array.max() > 1:
            return spaces.Box(0, 255, shape, np.uint8)
        if not shape and not labels:
            seen = array[is_valid]
            next_array = trees.find(next_obs, keys)
            if next_array is not None:
                seen = np.append(seen, next_array[is_valid])
            if seen.min() >= 0 and seen.max() < _MAX_CATEGORIES:
                return spaces.Discrete(int(seen.max()) + 1)
        return spaces.Box(-(2**62), 2**62, shape, np.int64)

    return as_space(trees.map_arrays(obs, leaf_space))


def action_space_of(actions: Tree, mask: Tree, is_valid: np.ndarray, labels: LabelSpaces) -> Space:
    """Infer an action space. A discrete part reaches as far as its mask, or else its log."""
    ranges = {keys: _logged_range(array, is_valid) for keys, array in trees.arrays_of(actions)}
    if isinstance(actions, np.ndarray) and isinstance(mask, np.ndarray):
        ranges[()] = _masked_range(ranges[()], actions, mask)
    sizes = {
        keys: logged.high.astype(np.int64) + 1 - logged.start
        for keys, logged in ranges.items()
        if logged.is_discrete
    }
    _resize_to_mask(sizes, mask, actions)

    def leaf_space(keys: Keys, array: np.ndarray) -> Space:
        logged = ranges[keys]
        shape = logged.low.shape
        if keys in labels:
            if keys and _covers(mask, keys):
                raise DataError(
                    "A mask over labels is read only where the action is one label. Give "
                    f"{trees.dotted('action', keys)} as numbers, in the order of its mask."
                )
            return labels[keys]
        if not logged.is_discrete:
            return spaces.Box(np.float32(logged.low), np.float32(logged.high), shape, np.float32)
        if not shape:
            return spaces.Discrete(int(sizes[keys]), start=int(logged.start))
        if array.dtype == bool:
            return spaces.MultiBinary(shape if len(shape) > 1 else shape[0])
        return spaces.MultiDiscrete(sizes[keys], start=logged.start)

    return as_space(trees.map_arrays(actions, leaf_space))


def _covers(mask: Tree, keys: Keys) -> bool:
    """Return whether a mask has flags for the leaf of the action at these keys."""
    return any(mask_keys == keys[: len(mask_keys)] for mask_keys, _ in trees.arrays_of(mask))


def mask_space_of(mask: Tree) -> Space:
    return as_space(trees.map_arrays(mask, lambda _, x: spaces.Box(0, 1, x.shape[1:], np.float32)))


def as_space(tree: Any) -> Space:
    """Turn dicts and tuples of spaces into Dict and Tuple spaces."""
    if isinstance(tree, dict):
        return spaces.Dict({key: as_space(tree[key]) for key in sorted(tree)})
    return spaces.Tuple(map(as_space, tree)) if isinstance(tree, tuple) else tree


def _logged_range(array: np.ndarray, is_valid: np.ndarray) -> _ActionRange:
    values = array if is_valid.all() else array[is_valid]
    low = np.asarray(values.min(0), np.float64)
    high = np.asarray(values.max(0), np.float64)
    if array.dtype.kind != "f":
        return _ActionRange(low, high, is_discrete=True)
    # Text files may write the option 2 as 2.0.
    is_option = not low.shape and low >= 0 and not (values % 1).any()
    return _ActionRange(low, high, is_discrete=bool(is_option))


def _masked_range(logged: _ActionRange, actions: np.ndarray, mask: np.ndarray) -> _ActionRange:
    """Return the range of actions that have a mask, and so are discrete whatever their dtype."""
    is_one_part = mask.ndim == 2 and actions.size == len(actions)
    if is_one_part and not _starts_below_zero(actions, mask, int(logged.low.min())):
        return _ActionRange(np.zeros_like(logged.low), logged.high, is_discrete=True)
    return _ActionRange(np.floor(logged.low), logged.high, is_discrete=True)


def _starts_below_zero(actions: np.ndarray, mask: np.ndarray, lowest: int) -> bool:
    """Return whether a mask's first entry stands for the lowest action, which is negative.

    Otherwise it stands for 0, and negative actions are bad rows.
    """
    chosen = actions[:_SAMPLE_ROWS].reshape(-1, 1).astype(np.int64)
    is_legal = mask[:_SAMPLE_ROWS] != 0

    def legal_rows(start: int) -> int:
        return int(((chosen - start == np.arange(mask.shape[1])) & is_legal).sum())

    return lowest < 0 and legal_rows(lowest) > legal_rows(0)


def _resize_to_mask(
    sizes: dict[Keys, np.ndarray], mask: Tree, actions: Tree, keys: Keys = ()
) -> None:
    """Replace the sizes of the discrete leaves at or below `keys` by those that the mask shows."""
    children = trees.branches(mask)
    if children is not None:
        for key, child in children.items():
            _resize_to_mask(sizes, child, actions, (*keys, key))
        return
    covered = [leaf for leaf in sizes if leaf[: len(keys)] == keys]
    if mask is None or not covered:
        return
    logged_sizes = np.concatenate([sizes[leaf].ravel() for leaf in covered])
    shape = mask.shape[1:]
    if len(covered) == 1 and _has_row_per_part(
        mask, trees.find(actions, covered[0]), sizes[covered[0]]
    ):
        mask_sizes = np.full(len(logged_sizes), shape[-1])
    elif len(shape) == len(logged_sizes):
        mask_sizes = np.array(shape)  # One part, or a joint mask.
    elif shape == (logged_sizes.sum(),):
        return  # The parts end to end, each with its last option logged.
    elif shape == logged_sizes.shape and set(logged_sizes) == {2}:
        return  # An entry for each bit.
    else:
        raise DataError(
            f"The mask has shape {shape}, and the actions reach {(logged_sizes - 1).tolist()}, "
            "which does not tell how many options each part has. Pass action_space= or env=."
        )
    start = 0
    for leaf in covered:
        stop = start + sizes[leaf].size
        sizes[leaf] = mask_sizes[start:stop].reshape(sizes[leaf].shape)
        start = stop


def _has_row_per_part(mask: np.ndarray, actions: np.ndarray, sizes: np.ndarray) -> bool:
    """Return whether the mask of one leaf has a row of options for each of its parts."""
    shape = mask.shape[1:]
    if len(shape) < 2 or shape[:-1] != sizes.shape:
        return False
    if len(shape) != sizes.size:
        return True
    # Two parts under a mask of shape (2, n), which may be a joint mask too. The actions decide.
    sample = mask[:_SAMPLE_ROWS]
    rows = np.arange(len(sample))
    first, second = actions[:_SAMPLE_ROWS].astype(np.int64).clip(0, shape[1] - 1).T
    legal_by_part = np.minimum(sample[rows, 0, first], sample[rows, 1, second]) != 0
    legal_jointly = sample[rows, first.clip(0, 1), second] != 0
    return bool(sizes.flat[0] > 2 or legal_by_part.sum() >= legal_jointly.sum())
