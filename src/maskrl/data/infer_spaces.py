"""Spaces for a log that declares none. They are marked as inferred, and may be widened later."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.data import trees
from maskrl.data.trees import Tree
from maskrl.errors import DataError
from maskrl.spec.spaces import Keys

_MOST_CATEGORIES = 2**16


def observation_space_of(obs: Tree, good: np.ndarray, following: Tree = None) -> Space:
    """Lone whole numbers are categories. All else is a Box, unbounded unless it holds pixels."""

    def leaf(keys: Keys, array: np.ndarray) -> Space:
        shape = array.shape[1:]
        if array.dtype.kind == "f":
            return spaces.Box(
                -np.inf, np.inf, shape, np.float32 if array.itemsize < 8 else np.float64
            )
        if array.dtype == bool:
            return spaces.Box(0, 1, shape, np.int8)
        if array.dtype == np.uint8 and len(shape) > 1 and array.max() > 1:
            return spaces.Box(0, 255, shape, np.uint8)
        if not shape:
            later = trees.find(following, keys)
            seen = array[good] if later is None else np.append(array[good], later[good])
            if seen.min() >= 0 and seen.max() < _MOST_CATEGORIES:
                return spaces.Discrete(int(seen.max()) + 1)
        return spaces.Box(-(2**62), 2**62, shape, np.int64)

    return as_space(trees.rebuilt(obs, leaf))


def action_space_of(actions: Tree, mask: Tree, good: np.ndarray) -> Space:
    """A choice reaches as far as its mask, or else as far as the log shows."""
    ranges = {keys: _range(array, good) for keys, array in trees.arrays_of(actions)}
    if isinstance(actions, np.ndarray) and isinstance(mask, np.ndarray):
        low, high, _ = ranges[()]
        is_shifted = (
            mask.ndim != 2 or actions.size != len(actions) or _is_shifted(actions, mask, low)
        )
        ranges[()] = (
            np.floor(low) if is_shifted else np.zeros_like(low),
            high,
            True,
        )  # It is masked.
    sizes = {
        keys: high.astype(np.int64) + 1 - np.minimum(low, 0).astype(np.int64)
        for keys, (low, high, is_choice) in ranges.items()
        if is_choice
    }
    _fit_to_mask(sizes, mask, actions, ())

    def leaf(keys: Keys, array: np.ndarray) -> Space:
        low, high, is_choice = ranges[keys]
        if not is_choice:
            return spaces.Box(np.float32(low), np.float32(high), low.shape, np.float32)
        start = np.minimum(low, 0).astype(np.int64)
        if not low.shape:
            return spaces.Discrete(int(sizes[keys]), start=int(start))
        if array.dtype == bool:
            return spaces.MultiBinary(low.shape if low.ndim > 1 else len(low))
        return spaces.MultiDiscrete(sizes[keys], start=start)

    return as_space(trees.rebuilt(actions, leaf))


def mask_space_of(mask: Tree) -> Space:
    return as_space(trees.rebuilt(mask, lambda _, x: spaces.Box(0, 1, x.shape[1:], np.float32)))


def as_space(tree: Any) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: as_space(tree[key]) for key in sorted(tree)})
    return spaces.Tuple(map(as_space, tree)) if isinstance(tree, tuple) else tree


def _is_shifted(actions: np.ndarray, mask: np.ndarray, low: np.ndarray) -> bool:
    """Whether the mask's first entry stands for a negative action, and not 0 beside a bad row."""
    chosen, sample = actions[:4096].reshape(-1, 1).astype(np.int64), mask[:4096]
    fits = [
        ((chosen - start == np.arange(mask.shape[1])) & (sample != 0)).sum()
        for start in (int(low.min()), 0)
    ]
    return bool(low.min() < 0 and fits[0] > fits[1])


def _range(array: np.ndarray, good: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """(least, greatest, whether it is a choice). Text files may write the choice 2 as 2.0."""
    values = array if good.all() else array[good]
    low, high = (np.asarray(x, np.float64) for x in (values.min(0), values.max(0)))
    is_choice = array.dtype.kind != "f" or (not low.shape and low >= 0 and not (values % 1).any())
    return low, high, bool(is_choice)


def _fit_to_mask(sizes: dict[Keys, np.ndarray], mask: Tree, actions: Tree, keys: Keys) -> None:
    inside = [own for own in sizes if own[: len(keys)] == keys]
    if (below := trees.branches(mask)) is not None:
        for key, child in below.items():
            _fit_to_mask(sizes, child, actions, (*keys, key))
        return
    if mask is None or not inside:
        return
    seen, shape = np.concatenate([sizes[own].ravel() for own in inside]), mask.shape[1:]
    has_rows = len(shape) > 1 and len(inside) == 1 and shape[:-1] == sizes[inside[0]].shape
    if has_rows and len(shape) == len(seen):  # It may be joint too. The actions decide.
        chosen, sample = trees.find(actions, inside[0])[:4096].astype(np.int64), mask[:4096]
        first, second = chosen.clip(0, shape[1] - 1).T
        rows = np.arange(len(sample))
        by_row = np.minimum(sample[rows, 0, first], sample[rows, 1, second])
        has_rows = (
            seen[0] > 2
            or (by_row != 0).sum() >= (sample[rows, first.clip(0, 1), second] != 0).sum()
        )
    if has_rows:
        fitted = np.full(len(seen), shape[-1])  # A row for each part.
    elif len(shape) == len(seen):
        fitted = np.array(shape)  # One part, or a joint mask.
    elif shape == (seen.sum(),):
        fitted = seen
    elif len(shape) == 1 and set(seen) == {2} and shape == seen.shape:
        return  # An entry for each bit.
    else:
        raise DataError(
            f"The mask has shape {shape}, and the actions reach {(seen - 1).tolist()}, which does "
            "not tell how many options each part has. Pass action_space= or env=."
        )
    for own in inside:
        count = sizes[own].size
        sizes[own], fitted = fitted[:count].reshape(sizes[own].shape), fitted[count:]
