"""`PolicySpec.read` for rows that stay in place, with all that can be worked out beforehand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from maskrl.spec.spec import PolicySpec

Read = Callable[[Any, Any, Any], None]
"""Takes the observation, the info, and the value of an `"env.NAME"` source."""


def reader_into(spec: PolicySpec, features: np.ndarray, flat_mask: np.ndarray) -> Read:
    """Arrays of the expected shapes are copied at once. Anything else goes to `PolicySpec.read`."""

    def read(obs: Any, info: Any, from_env: Any) -> None:
        spec.read(obs, info, features, flat_mask, from_env)

    source, places = spec.source, ("obs", "info", "env")
    if (
        source.place not in places
        or source.listed
        or source.stacked
        or spec.features_need_mask
        or spec.mask_parser.ready_shape is None
        or not all(leaf.shape for leaf in spec.features.leaves)
    ):
        return read
    copies = [
        (0, x.keys, x.shape, features[x.columns].reshape(x.shape)) for x in spec.features.leaves
    ]
    mask_keys = () if source.place == "env" else source.keys
    copies.append((places.index(source.place), mask_keys, spec.mask_parser.ready_shape, flat_mask))

    def copy(*given: Any) -> None:
        for place, keys, shape, target in copies:
            value = given[place]
            try:
                for key in keys:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                return read(*given)
            if (
                type(value) is not np.ndarray
                or value.shape != shape
                or value.dtype.kind not in "biuf"
            ):
                return read(*given)
            target[...] = value

    return copy
