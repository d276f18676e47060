"""A log's `Sequence` and `Graph` observations, whose sizes differ from step to step.

Their rows lie end to end in a `SetColumn`. Among the other observations, a step has only the number
of its value there, so that all columns stay rectangular.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.data.cells import parse_cell
from maskrl.data.chunk import RowErrors
from maskrl.data.columns import FLOAT32_LIMIT, as_list, fields_of
from maskrl.data.spill_array import SpillArray
from maskrl.errors import MaskRLError
from maskrl.spec.sets.layout import LEAD
from maskrl.spec.sets.row_set import RowSet, SetValue
from maskrl.spec.spaces import Keys, with_node

_NUMBER = spaces.Box(0, 2**62, (), np.int64)


class SetColumn:
    """All values of one set in a log, next observations included."""

    def __init__(self, member: RowSet) -> None:
        self._member = member
        self._reader = member
        if isinstance(member.space, spaces.Sequence):  # A file has its rows one by one.
            self._reader = replace(member, space=spaces.Sequence(member.space.feature_space))
        self._spilled = SpillArray(), SpillArray()
        self._counts: list[np.ndarray] = [np.zeros((1, 2), np.int64)]
        self._size = 0
        self.most_values = 0
        """The most room that one value takes in a row of features."""

    def add(self, column: Any, name: str, errors: RowErrors) -> np.ndarray:
        """Parse and keep a chunk's values, and return their numbers. A bad one is left empty."""
        edge_width = LEAD + (self._member.edge.width if self._member.edge else 0)
        empty = SetValue(np.empty((0, self._member.row.width)), np.empty((0, edge_width)))
        values = [
            self._parse(x, row, name, errors) or empty for row, x in enumerate(_cells(column))
        ]
        for spilled, tables in zip(self._spilled, zip(empty, *values, strict=True), strict=True):
            spilled.append(np.concatenate(tables, dtype=np.float32))
        self._counts.append(np.array([[len(x) for x in value] for value in values], np.int64))
        room = (rows.size + LEAD * len(rows) + edges.size for rows, edges in values)
        self.most_values = max(self.most_values, *room, 0)
        self._size += len(values)
        return np.arange(self._size - len(values), self._size)

    def finish(self) -> None:
        """Join what was added. Values can be looked up only after this."""
        self._rows, self._edges = (spilled.finish() for spilled in self._spilled)
        self._starts = np.concatenate([x.reshape(-1, 2) for x in self._counts]).cumsum(0)

    def value(self, number: int) -> Any:
        """Return a value as an element of its space."""
        (first_row, first_edge), (end_row, end_edge) = self._starts[number : number + 2]
        tables = SetValue(self._rows[first_row:end_row], self._edges[first_edge:end_edge])
        return self._member.as_value(tables)

    def values(self, numbers: np.ndarray) -> Any:
        """Return an array of objects with a value for each number, or for one number its value."""
        if not np.ndim(numbers):
            return self.value(int(numbers))
        values = np.empty(len(numbers), object)
        for index, number in enumerate(numbers.tolist()):
            values[index] = self.value(number)
        return values

    def _parse(self, cell: Any, row: int, name: str, errors: RowErrors) -> SetValue | None:
        if isinstance(cell, str | bytes):
            cell = parse_cell(cell)
        if cell is None:
            errors.add_missing([row], name)
            return None
        try:
            value = self._reader.read(_with_tuples(cell))
        except MaskRLError as error:
            errors.add_row(row, name, str(error))
            return None
        if all((np.abs(table) < FLOAT32_LIMIT).all() for table in value):
            return value
        errors.add_row(row, name, "it holds a value that is NaN or not finite in float32")
        return None


def with_numbers_for_sets(space: Space, sets: Mapping[Keys, SetColumn]) -> Space:
    """Return the space of the observations as a table has them."""
    for keys in sets:
        space = with_node(space, keys, _NUMBER)
    return space


def _cells(column: Any) -> list[Any]:
    """Return a value for each step, also where each key of the set is a column of its own."""
    if not isinstance(column, Mapping):
        return as_list(column)
    fields = {key: _cells(field) for key, field in fields_of(column).items()}
    rows = zip(*fields.values(), strict=False)
    return [
        {
            key: parse_cell(x) if isinstance(x, str) else x
            for key, x in zip(fields, row, strict=True)
        }
        for row in rows
    ]


def _with_tuples(cell: Any) -> Any:
    """Return a cell with its tuples, which a file has as structs keyed "0", "1" and so on."""
    if isinstance(cell, list) and cell and isinstance(cell[0], dict):
        return list(map(_with_tuples, cell))
    if not isinstance(cell, dict):
        return cell
    children = {key: _with_tuples(child) for key, child in cell.items()}
    is_tuple = list(children) == list(map(str, range(len(children))))
    return tuple(children.values()) if is_tuple and children else children
