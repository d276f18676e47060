"""Wide masks kept as lists, so that their cost follows the legal options and not the vocabulary.

A batch of them is an array of objects with one column. It is sliced and copied as flat masks are.
Each entry is a *listed mask*: the sorted flat-mask columns that are legal, where a part with none
is unrestricted. A mask that does not fit that form, such as an empty one, is there as a flat mask.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maskrl.spec.actions import ActionSpec

LEAST_OPTIONS = 2**14
"""With fewer options than this, a flat mask is as quick."""

UNRESTRICTED = np.empty(0, np.int64)
"""The listed mask that allows everything."""


def allocate_listed(count: int) -> np.ndarray:
    """Return room for `count` listed masks, with all legal."""
    masks = np.empty((count, 1), object)
    masks.fill(UNRESTRICTED)
    return masks


def are_all_listed(masks: np.ndarray) -> bool:
    """Return whether a batch holds only listed masks, and no flat one."""
    return masks.dtype == object and all(mask.dtype == np.int64 for mask in masks[:, 0])


def is_single_action(mask: np.ndarray, actions: ActionSpec) -> bool:
    """Return whether an entry of a batch is a listed mask with one option for each part."""
    if len(mask) != actions.discrete_count or mask.dtype != np.int64:
        return False
    return bool(((mask >= actions.offsets[:-1]) & (mask < actions.offsets[1:])).all())


def as_flat(masks: np.ndarray, actions: ActionSpec) -> np.ndarray:
    """Return a batch of masks, or one of its rows, as flat masks."""
    if masks.dtype != object:
        return masks
    flat_masks = np.zeros((masks.size, actions.width), np.float32)
    for flat_mask, mask in zip(flat_masks, masks.ravel(), strict=True):
        if mask.dtype != np.int64:
            flat_mask[:] = mask
            continue
        flat_mask[mask] = 1
        for part in np.flatnonzero(np.diff(np.searchsorted(mask, actions.offsets)) == 0):
            flat_mask[actions.offsets[part] : actions.offsets[part + 1]] = 1
    return flat_masks.reshape(*masks.shape[:-1], actions.width)


def as_editable(mask: np.ndarray, actions: ActionSpec) -> np.ndarray:
    """Return one row of a batch as a flat mask, whose changes the row shares."""
    if mask.dtype != object:
        return mask
    mask[0] = as_flat(mask, actions)
    return mask[0]


def as_bytes(mask: np.ndarray) -> bytes:
    """Return one row of a batch of masks in a form that can be hashed and compared."""
    return (mask[0] if mask.dtype == object else mask).tobytes()


def read_listed(lists: Sequence[Any], actions: ActionSpec) -> np.ndarray | None:
    """Return the listed mask for the legal values of each discrete part, or None for all of them.

    Returns None for anything but whole numbers in the space, at least one for each list.
    """
    arrays = []
    for part, values in enumerate(lists):
        if type(values) is not np.ndarray:
            if values is None:
                arrays.append(UNRESTRICTED)
                continue
            if not isinstance(values, list | tuple | set | frozenset | range):
                return None
            try:
                values = np.array(values if isinstance(values, list) else list(values))
            except ValueError:
                return None
        if values.dtype.kind not in "iu" or values.ndim != 1 or not values.size:
            return None
        if values.size == actions.sizes[part] and values.max() <= 1:  # They may be flags.
            return None
        arrays.append(values)

    lengths = [len(array) for array in arrays]
    values = np.concatenate(arrays, dtype=np.int64, casting="unsafe")
    parts = np.repeat(np.arange(len(arrays)), lengths)
    if values.min(initial=0) < 0:
        is_padding = (values == -1) & (actions.starts[parts] >= 0)
        values, parts = values[~is_padding], parts[~is_padding]
        if len(np.unique(parts)) < np.count_nonzero(lengths):
            return None
    options = values - actions.starts[parts]
    if (options.view(np.uint64) >= actions.sizes.view(np.uint64)[parts]).any():
        return None
    columns = options + actions.offsets[parts]
    is_ascending = (columns[1:] > columns[:-1]).all()
    return columns if is_ascending else np.unique(columns)


def read_flags(flags: np.ndarray, actions: ActionSpec) -> np.ndarray | None:
    """Return the listed mask for a flag for each option, or None unless they are valid."""
    if flags.dtype.kind not in "biuf":
        return None
    (columns,) = (flags if flags.dtype == bool else flags != 0).ravel().nonzero()
    if flags.dtype != bool and (flags.take(columns) != 1).any():
        return None
    starts = columns.searchsorted(actions.offsets)
    return columns if (starts[1:] > starts[:-1]).all() else None
