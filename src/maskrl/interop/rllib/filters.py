"""Reads the statistics of RLlib's MeanStdFilter, as either API stack saves them."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.data.formats import rllib_episodes
from maskrl.interop.mlp_import import is_integer_box
from maskrl.interop.obs_filter import LeafFilter, ObsFilter, leaf_filter, split_by_leaf
from maskrl.interop.pickle_access import fields_of, unsupported
from maskrl.safe_pickle import plain_value
from maskrl.spec.spaces import Keys, leaves

_STD_FLOOR = 1e-6
"""What RLlib adds to a standard deviation before it divides by it."""


def read_filter(state: dict[str, Any], space: Space, flat_order: list[Keys] | None) -> ObsFilter:
    """Return the filter in a connector's state, or in the attributes of a pickled filter.

    Args:
        space: The environment's observation space.
        flat_order: The order of the leaves in the one vector of floats that the filter saw, or
            None if it saw each leaf by itself.
    """
    running = state["running_stats"]
    if not isinstance(running, list):
        running = [running]
    if flat_order is not None:
        (whole,) = running
        return split_by_leaf(_leaf_filter(state, whole), space, flat_order)

    obs_filter = {}
    subspaces = dict(leaves(space, "obs"))
    for keys, statistics in zip(sorted(subspaces), running, strict=True):
        leaf = subspaces[keys]
        if is_integer_box(leaf) or isinstance(leaf, spaces.MultiBinary):
            raise unsupported("MeanStdFilter on whole numbers, whose result RLlib cuts to integers")
        if isinstance(leaf, spaces.Box):
            obs_filter[keys] = split_by_leaf(_leaf_filter(state, statistics), leaf, [()])[()]
    return obs_filter


def _leaf_filter(state: dict[str, Any], running: Any) -> LeafFilter:
    """Return the filter of one RunningStat. The stacks name the filter's settings differently."""
    statistics = plain_value(fields_of(running))
    count = statistics["num_pushes"]
    mean = _array(statistics["mean_array"])
    # Earlier versions have the same sum under the name std_array.
    squares = _array(statistics.get("sum_sq_diff_array", statistics.get("std_array")))
    variance = squares / (count - 1) if count > 1 else np.zeros_like(mean)
    std = np.sqrt(variance.clip(0)) + _STD_FLOOR

    if not state.get("demean", state.get("de_mean_to_zero")):
        mean = np.zeros_like(mean)
    if not state.get("destd", state.get("de_std_to_one")):
        std = np.ones_like(std)
    clip = plain_value(state.get("clip", state.get("clip_by_value")))
    return leaf_filter(mean, std, clip or np.inf)


def _array(saved: Any) -> np.ndarray:
    """Return an array, which RLlib may have written as text."""
    return rllib_episodes.decode_npy(saved) if isinstance(saved, str) else np.asarray(saved, float)
