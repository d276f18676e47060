"""A faster `PolicySpec.read` for rows that stay in place, with its lookups done beforehand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from maskrl.spec.spaces import as_numpy
from maskrl.spec.spec import PolicySpec

Read = Callable[[Any, Any, Any], np.ndarray | None]
"""A function that reads a decision from (obs, info, the value of an `"env.NAME"` source).

It returns None, or a longer row of features if sets did not fit into its own.
"""

_ARGUMENT_OF = {"obs": 0, "info": 1, "env": 2}
"""The argument of a `Read` that holds what is in each place."""


def reader_into(spec: PolicySpec, features: np.ndarray, flat_mask: np.ndarray) -> Read:
    """Return a function that reads a decision into these two rows.

    It copies arrays of the expected shapes at once, and hands anything else to `PolicySpec.read`.
    """

    def read(obs: Any, info: Any, from_env: Any) -> np.ndarray | None:
        written = spec.read(obs, info, features, flat_mask, from_env)
        return None if written is features else written

    source = spec.source
    mask_shape = spec.mask_parser.ready_shape
    if (
        source.place not in _ARGUMENT_OF
        or source.listed
        or flat_mask.dtype == object
        or source.stacked
        or spec.features_need_mask
        or spec.sets
        or mask_shape is None
        or not all(leaf.shape for leaf in spec.features.leaves)
    ):
        return read

    # (argument, keys, shape, target). Plain tuples, which unpack faster than named ones.
    copies = []
    for leaf in spec.features.leaves:
        target = features[leaf.columns].reshape(leaf.shape)
        copies.append((_ARGUMENT_OF["obs"], leaf.keys, leaf.shape, target))
    mask_keys = () if source.place == "env" else source.keys
    copies.append((_ARGUMENT_OF[source.place], mask_keys, mask_shape, flat_mask))

    ndarray = np.ndarray  # A local name is quicker to look up, and this runs at every step.

    def copy(*arguments: Any) -> np.ndarray | None:
        for argument, keys, shape, target in copies:
            value = arguments[argument]
            try:
                for key in keys:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                return read(*arguments)
            if type(value) is not ndarray:
                value = as_numpy(value)
                if type(value) is not ndarray:
                    return read(*arguments)
            if value.shape != shape or value.dtype.kind not in "biuf":
                return read(*arguments)
            target[...] = value
        return None

    return copy
