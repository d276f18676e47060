"""How long a log's steps took.

A log may be read before a trainer names the column, so its spare columns of numbers are kept.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from maskrl.data import trees
from maskrl.data.cells import parse_cell
from maskrl.data.chunk import RowErrors
from maskrl.data.columns import as_list, fields_of, head_of, to_tree
from maskrl.envs.watch.durations import (
    doubt_about_duration,
    is_named_like_duration,
    varies_like_duration,
)
from maskrl.errors import DataError
from maskrl.spec.doubt import Doubt

if TYPE_CHECKING:
    from maskrl.data.table import StepTable

RECORDED = "duration"
"""The column in which `record` keeps each step's duration."""
_MOST_SPARE_COLUMNS = 32
_SAMPLE = 64


def spare_columns(unused: Mapping[str, Any], infos: Any, is_rllib: bool) -> dict[str, Any]:
    """Return the columns that could be a duration, with those of the infos as "info.KEY"."""
    columns = {
        name: x for name, x in unused.items() if not is_rllib or is_named_like_duration(name)
    }
    return columns | {f"info.{key}": column for key, column in fields_of(infos).items()}


def names_of_numbers(columns: Mapping[str, Any]) -> list[str]:
    """Return those of the columns that begin with one number a row, the likeliest first."""
    names = []
    for name, column in columns.items():
        if isinstance(column, Mapping | tuple):
            continue
        sample = as_list(head_of(column, _SAMPLE))
        cells = (parse_cell(x) if isinstance(x, str) else x for x in sample)
        if isinstance(next((x for x in cells if x is not None), None), int | float | np.number):
            names.append(name)
    names.sort(key=lambda name: not is_named_like_duration(name.removeprefix("info.")))
    return names[:_MOST_SPARE_COLUMNS]


def as_numbers(column: Any, count: int) -> np.ndarray:
    """Return a number for each of `count` steps, or NaN.

    In a column with one row more, the first is from the reset, and is dropped.
    """
    errors = RowErrors.silent()
    array = None
    with suppress(DataError):
        array = None if column is None else to_tree(column, "", errors)
    if not isinstance(array, np.ndarray) or array.shape not in ((count,), (count + 1,)):
        return np.full(count, np.nan)
    numbers = array.astype(np.float64)
    numbers[list(errors.rows)] = np.nan
    return numbers[-count:]


def durations_of(table: "StepTable", place: str) -> np.ndarray:
    """Return how long each step of `table.order.rows` took, or refuse a row that does not say."""
    rows = table.order.rows
    spare = table.columns.get("spare", {})
    is_recorded = place == (table.recorded or {}).get("duration")
    name = RECORDED if is_recorded else place.replace("infos.", "info.", 1)
    if name in spare:
        values = spare[name][rows]
        if name.startswith("info.") and _infos_go_with_observations(table, values):
            values, rows = _from_next_rows(table, values, None)
    else:
        values, rows = _from_next_rows(table, *_in_observations(table, place, list(spare)))

    is_bad = ~((values >= 0) & (values < np.inf))
    if is_bad.any():
        index = int(is_bad.argmax())
        shown = "missing or NaN" if np.isnan(values[index]) else f"{values[index]:g}"
        raise DataError(
            f"the duration is {shown}. Give the time that the step took, which may be 0."
        )._at(f"{table.places.of(rows[index])}, column {place}")
    return values


def doubt_about_durations(table: "StepTable") -> Doubt | None:
    """Return a doubt if a column that nothing reads looks like the time of each step."""
    rows = table.order.rows_of(int(table.lengths.argmax()))
    for name, values in table.columns.get("spare", {}).items():
        is_named_so = is_named_like_duration(name.removeprefix("info."))
        if is_named_so and varies_like_duration(values[rows[1:]]):
            return doubt_about_duration(f"The log's column {name}", name)
    return None


def _infos_go_with_observations(table: "StepTable", values: np.ndarray) -> bool:
    """Whether a row's info came with its observation, and so tells of the step before."""
    has_mask = "mask" in table.columns and table.names["mask"].startswith(f"{table.names['info']}.")
    return has_mask or bool(np.isnan(values[table.order.starts[:-1]]).all())


def _in_observations(
    table: "StepTable", place: str, spare: list[str]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a feature in each step's observation, and in each episode's last, or NaN there."""

    def column(role: str, rows: np.ndarray) -> np.ndarray | None:
        for keys, array in trees.arrays_of(table.columns.get(role)):
            name = trees.dotted("obs", keys)
            index = "0" if place == name and array[0].size == 1 else place.removeprefix(f"{name}.")
            if index.isdecimal() and int(index) < array[0].size:
                return trees.by_row(array)[rows, int(index)].astype(np.float64)
        return None

    values = column("obs", table.order.rows)
    if values is None:
        raise DataError(
            f"duration names {place!r}, which is no column of numbers in the log. Those that are "
            f"not used otherwise: {spare}. To have it in a recording, pass duration= to record."
        )
    finals = column("next_obs", table.last_rows)
    if finals is not None:
        finals[~table.columns["has_next"][table.last_rows]] = np.nan
    return values, finals


def _from_next_rows(
    table: "StepTable", values: np.ndarray, finals: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Give each step the value that came after it. Also returns the rows that those are from.

    Where a log does not say how long an episode's last step took, it counts as an average one.
    """
    last = table.order.starts[1:] - 1
    following, rows = np.roll(values, -1), np.roll(table.order.rows, -1)
    rows[last] = table.last_rows
    following[last] = np.nan if finals is None else finals
    is_known = (following >= 0) & (following < np.inf)
    unknown = last[np.isnan(following[last])]
    following[unknown] = following[is_known].mean() if is_known.any() else 0
    return following, rows
