"""Signs in a log's first rows that its columns may mean something else than they are read as."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maskrl.data.column_mapping import Roles
from maskrl.data.columns import as_list, fields_of, head_of
from maskrl.spec.masks.source import STANDARD_NAMES

_DAY_AND_MONTH = re.compile(r"\s*\d\d?[/-]\d\d?[/-]\d{2}")


def doubts_about(roles: Roles, unused: Mapping[str, Any], has_mask: bool) -> Iterator[str]:
    """Yield a warning for each such sign."""
    clock = roles.get("clock")
    if clock is not None and not isinstance(clock.values, Mapping | tuple):
        first = as_list(clock.values[:1])
        if first and isinstance(first[0], str) and _DAY_AND_MONTH.match(first[0]):
            yield (
                f"The column {clock.name} has dates like {first[0]!r}, which do not tell the day "
                "from the month, so the rows keep the file's order. If that is not the order of "
                "time, write dates with the year first."
            )

    for name, column in unused.items():
        if has_mask or column is None:
            continue
        sample = column if isinstance(column, Mapping) else head_of(column, 1)
        for key in fields_of(sample).keys() & STANDARD_NAMES:
            yield (
                f"No mask is in use, but the column {name} holds {key}. If that marks what is "
                f'legal, pass columns={{"mask": "{name}.{key}"}}.'
            )

    obs, actions = roles["obs"].values, roles["action"].values
    are_arrays = isinstance(obs, np.ndarray) and isinstance(actions, np.ndarray)
    has_axes = are_arrays and len(roles) == 2 and obs.ndim > 2 and actions.ndim > 1
    if has_axes and actions.shape[1] > 1 and obs.shape[1] - actions.shape[1] in (0, 1):
        yield (
            f"The observations have the shape {obs.shape} and the actions {actions.shape}. They "
            f"are read as {len(actions):,} steps. If the first axis counts episodes and the second "
            "their steps, join the two, and add an episode column."
        )
