"""The standardisation that another tool applies to observations before its network sees them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import CheckpointError
from maskrl.spec.spaces import Keys, leaves


class LeafFilter(NamedTuple):
    """The map x -> clip((x - mean) / std, -clip, clip) on a flat leaf, with categories one-hot."""

    mean: np.ndarray
    std: np.ndarray
    clip: float

    def apply(self, values: Any) -> np.ndarray:
        return ((values - self.mean) / self.std).clip(-self.clip, self.clip)


ObsFilter = Mapping[Keys, LeafFilter]
"""The filter of each leaf of the observation that has one."""


def leaf_filter(mean: Any, std: Any, clip: float) -> LeafFilter:
    """Return the filter with these statistics, which are checked."""
    mean = np.ravel(mean).astype(float)
    std = np.ravel(std).astype(float)
    if not (np.isfinite([mean, std]).all() and (std > 0).all() and clip > 0):
        raise CheckpointError(
            "its observation statistics hold NaN, Inf or no spread. Use an earlier checkpoint."
        )
    return LeafFilter(mean, std, float(clip))


def split_by_leaf(whole: LeafFilter, space: Space, order: list[Keys]) -> ObsFilter:
    """Split the filter of an observation that was flattened with its leaves in this order."""
    widths = {keys: flat_width(leaf) for keys, leaf in leaves(space, "obs")}
    if sum(widths.values()) != len(whole.mean):
        raise CheckpointError(
            f"its filter has statistics of {len(whole.mean)} features, which do not fit {space}. "
            "Copy the whole checkpoint again."
        )
    by_leaf = {}
    start = 0
    for keys in order:
        columns = slice(start, start + widths[keys])
        by_leaf[keys] = LeafFilter(whole.mean[columns], whole.std[columns], whole.clip)
        start = columns.stop
    return by_leaf


def flat_width(leaf: Any) -> int:
    """Return how many inputs a leaf takes when it is flat, and one-hot if it is a category."""
    return int(spaces.flatdim(leaf))
