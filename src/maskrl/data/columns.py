"""From a column as a file holds it to a tree of numeric arrays."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskrl.data import trees
from maskrl.data.cells import parse_cell
from maskrl.data.chunk import RowErrors
from maskrl.data.plain_arrow import is_list, is_text, plain, to_numpy, with_tensor_shape
from maskrl.data.rllib_packed import RowUnpacker, is_packed, unpack
from maskrl.data.trees import Tree
from maskrl.errors import DataError
from maskrl.safe_pickle import MOST_NESTING
from maskrl.spec.spaces import describe, numeric

FLOAT32_LIMIT = np.float64(3e38)
"""The size from which a value counts as infinite, just below the largest float32."""
_DICT_START = r"""\s*(\{|\[\s*\{|\[[(\[]["']|OrderedDict\()"""
_DICT_OR_PACKED = rf"^({_DICT_START}|\s*BCJN)"
_MASK_OR_ENDING = re.compile(r"action_mask|TimeLimit")
"""What must not be lost with a cell that cannot be read."""


def head_of(column: Any, count: int) -> Any:
    """Return a column's first rows, or none for an entry that is one value for the whole log."""
    try:
        return column[:count]
    except (TypeError, IndexError):
        return []


def length_of(column: Any) -> int:
    """Return a column's number of rows. A nested one has as many as its longest part."""
    if isinstance(column, Mapping | tuple):
        children = column.values() if isinstance(column, Mapping) else column
        return max(map(length_of, children), default=0)
    return len(column) if hasattr(column, "__len__") else 1


def is_column(value: Any) -> bool:
    """Return whether a value can have rows, and is not a lone number or string."""
    return isinstance(value, list | tuple | dict) or np.ndim(value) > 0


def fields_of(column: Any) -> dict[str, Any]:
    """Return the columns inside a nested one, still as the file holds them."""
    column = plain(column)
    if isinstance(column, Mapping):
        return {str(key): child for key, child in column.items()}
    if isinstance(column, pa.StructArray):
        children = zip(column.type, column.flatten(), strict=True)
        return {field.name: with_tensor_shape(child, field) for field, child in children}
    if not _may_hold_dicts(column):
        return {}
    rows = [row if isinstance(row, Mapping) else _as_dict(row) for row in as_list(column)]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {str(key): [row.get(key) for row in rows] for key in keys}


def arrow_columns(batch: pa.RecordBatch | pa.Table) -> dict[str, Any]:
    """Return an Arrow table's columns by name."""
    check_names_differ(batch.schema.names)
    columns = zip(batch.schema, batch.columns, strict=True)
    return {field.name: with_tensor_shape(column, field) for field, column in columns}


def check_names_differ(names: Iterable[str]) -> None:
    """Refuse two columns of one name, since a dict would keep only the last."""
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"the header has {name!r} {count} times. Rename or drop the others.")


def take_rows(column: Any, rows: np.ndarray) -> Any:
    """Return these rows of a column, still as the file holds them."""
    column = plain(column)
    if isinstance(column, Mapping):
        return {key: take_rows(child, rows) for key, child in column.items()}
    if isinstance(column, pa.Array | np.ndarray):
        return column.take(rows) if isinstance(column, pa.Array) else column[rows]
    return [column[row] for row in rows]


def as_list(column: Any) -> list[Any]:
    """Return a column's cells as Python values."""
    column = plain(column)
    return column.to_pylist() if isinstance(column, pa.Array) else list(column)


def to_tree(column: Any, name: str, errors: RowErrors, depth: int = 0) -> Tree:
    """Convert a column to numeric arrays, with None for a part that no row has a value for.

    Bad rows are reported to `errors`, and hold a stand-in.
    """
    if depth > MOST_NESTING:
        raise DataError(f"The column {name} is nested over {MOST_NESTING} deep. Flatten it.")
    column = plain(column)
    if isinstance(column, tuple):
        children = enumerate(column)
        return tuple(to_tree(child, f"{name}.{i}", errors, depth + 1) for i, child in children)
    if isinstance(column, Mapping | pa.StructArray):
        fields = fields_of(column).items()
        return {key: to_tree(child, f"{name}.{key}", errors, depth + 1) for key, child in fields}
    if isinstance(column, pa.Array):
        return _arrow_to_tree(column, name, errors, depth)
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return column
    return _rows_to_tree(as_list(column), name, errors, depth)


def check_finite(tree: Tree, name: str, errors: RowErrors) -> None:
    """Report the rows with a value that is NaN, or would be infinite in float32."""
    for keys, array in trees.arrays_of(tree):
        if array.dtype.kind != "f" or not array.size:
            continue
        if not -FLOAT32_LIMIT < float(array.min()) <= float(array.max()) < FLOAT32_LIMIT:
            _report_non_finite(array, trees.dotted(name, keys), errors)


def _as_dict(cell: Any) -> Mapping[Any, Any]:
    """Return the dict that a cell holds, spells or has packed, or else an empty one."""
    if isinstance(cell, bytes) and not is_packed(cell):
        cell = cell.decode(errors="replace")
    if is_packed(cell):
        with suppress(DataError):  # Whoever parses the column meets the fault, and its place.
            cell = unpack(cell)
    elif isinstance(cell, str) and re.match(_DICT_START, cell):
        cell = parse_cell(cell)
        if isinstance(cell, str) and (key := _MASK_OR_ENDING.search(cell)):
            return {key[0]: cell}  # It is no number, so the row is reported.
    if isinstance(cell, list | np.ndarray) and getattr(cell, "ndim", 1) == 1 and len(cell):
        entries = dict(filter(None, takewhile(bool, map(_entry_of, cell))))
        if len(entries) == len(cell):
            return entries
        if len(cell) == 1:  # A vector environment of one copy.
            cell = cell[0]
    return cell if isinstance(cell, Mapping) else {}


def _entry_of(item: Any) -> tuple[str, Any] | None:
    """Return an item's key and value, if it is from a map as pandas or a warehouse lists it."""
    if isinstance(item, Mapping) and item.keys() == {"key", "value"}:
        item = item["key"], item["value"]
    is_entry = isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
    return (item[0], item[1]) if is_entry and not is_packed(item[0]) else None


def _report_non_finite(array: np.ndarray, name: str, errors: RowErrors) -> None:
    values = trees.by_row(array)
    is_bad = ~(np.abs(values) < FLOAT32_LIMIT)

    def fault(row: int) -> str:
        index = is_bad[row].argmax()
        value = values[row, index]
        subject = f"element {index}" if array.ndim > 1 else "the value"
        shown = "NaN" if np.isnan(value) else f"{value} (not finite in float32)"
        return f"{subject} is {shown}"

    errors.add(np.flatnonzero(is_bad.any(1)), name, fault)


# Arrow's columns, which are converted whole where they can be.


def _may_hold_dicts(column: Any) -> bool:
    if isinstance(column, pa.Array):
        if is_text(column):
            return bool(pc.any(pc.match_substring_regex(column, _DICT_OR_PACKED)).as_py())
        is_list_of_dicts = is_list(column) and pa.types.is_struct(column.type.value_type)
        return is_list_of_dicts or "binary" in str(column.type)
    return not isinstance(column, np.ndarray) or column.dtype.kind in "OUS"


def _arrow_to_tree(column: pa.Array, name: str, errors: RowErrors, depth: int) -> Tree:
    array = to_numpy(column)
    if array is not None:
        return array
    if column.null_count:
        present = column.drop_null()
        array = to_numpy(present)
        if array is not None or not len(present):
            is_present = column.is_valid().to_numpy(zero_copy_only=False)
            errors.add_missing(np.flatnonzero(~is_present), name)
            stand_ins = (is_present.cumsum() - 1).clip(0)  # A null repeats a neighbour.
            return None if array is None else array[stand_ins]
    return _rows_to_tree(as_list(column), name, errors, depth)


# Lists of Python values, one for each row.


def _rows_to_tree(rows: list[Any], name: str, errors: RowErrors, depth: int) -> Tree:
    types = set(map(type, rows))
    if types & {str, bytes, np.str_, np.bytes_, Decimal}:
        rows = _decode_text(rows, name, errors)
        types = set(map(type, rows))
    if type(None) in types:
        errors.add_missing([row for row, value in enumerate(rows) if value is None], name)
        stand_in = next((value for value in rows if value is not None), None)
        if stand_in is None:
            return None
        rows = [stand_in if value is None else value for value in rows]
    if any(issubclass(kind, Mapping) for kind in types):
        others = [row for row, value in enumerate(rows) if not isinstance(value, Mapping)]
        if 2 * len(others) <= len(rows):  # The majority decides which rows are the bad ones.
            errors.add(others, name, lambda row: f"the value is {describe(rows[row])}, not a dict")
            fields = fields_of([value if isinstance(value, Mapping) else {} for value in rows])
            return to_tree(_without_stray_keys(fields, name, errors), name, errors, depth + 1)
    array = numeric(rows)
    return _uneven_rows_to_tree(rows, name, errors, depth) if array is None else array


def _without_stray_keys(fields: dict[str, Any], name: str, errors: RowErrors) -> dict[str, Any]:
    """Leave out the keys that few rows have. Those rows are the bad ones, and not all others."""
    kept = {}
    for key, cells in fields.items():
        present = [row for row, cell in enumerate(cells) if cell is not None]
        if 0 < 2 * len(present) < len(cells):
            for row in present:
                errors.add_row(row, name, f"it has the key {key!r}, unlike most rows")
        else:
            kept[key] = cells
    return kept


def _decode_text(rows: list[Any], name: str, errors: RowErrors) -> list[Any]:
    """Unpack the rows that RLlib has packed, and parse those that are other text."""
    unpack_row = RowUnpacker()
    decoded = []
    for row, value in enumerate(rows):
        try:
            decoded.append(unpack_row(value) if is_packed(value) else parse_cell(value))
        except DataError as error:
            errors.add_row(row, name, str(error))
            decoded.append(None)
    return decoded


def _uneven_rows_to_tree(rows: list[Any], name: str, errors: RowErrors, depth: int) -> Tree:
    """Convert rows that do not make one array: tuples of unlike parts, or some bad rows."""
    arrays = [numeric(value) for value in rows]
    shape_counts = Counter(None if array is None else array.shape for array in arrays)
    shapes = [shape for shape, _ in shape_counts.most_common()]
    if shapes[0] is None and _are_sequences_of_one_length(rows):
        by_position = tuple(map(list, zip(*rows, strict=True)))
        return trees.stack_if_alike(to_tree(by_position, name, errors, depth + 1))
    if shapes == [None] and len(rows) > 1:
        raise DataError(
            f"The column {name} holds no numbers, but values such as {describe(rows[0])}. Give "
            "dates as numbers, a flag as true or false, and a row of digits as a list. Labels are "
            "read among observations and actions, unless a space is declared for those."
        )
    usual_shape = next((shape for shape in shapes if shape is not None), ())

    def fault(row: int) -> str:
        value = describe(rows[row])
        if arrays[row] is None and isinstance(rows[row], list):
            value += " that is not all numbers"
        usual = f"numbers of shape {usual_shape}" if usual_shape else "one number"
        fault = f"the value is {value}, where other rows have {usual}"
        shape = getattr(arrays[row], "shape", None)
        if len(usual_shape) > 1 and shape in ((0,), (*(shape or ())[:1], *usual_shape[1:])):
            fault += ". For a Sequence of rows, pass env= or observation_space="
        return fault

    fits = [array is not None and array.shape == usual_shape for array in arrays]
    errors.add(np.flatnonzero(np.logical_not(fits)), name, fault)
    stand_in = np.zeros(usual_shape, bool)
    return np.array([array if fit else stand_in for array, fit in zip(arrays, fits, strict=True)])


def _are_sequences_of_one_length(rows: list[Any]) -> bool:
    lengths = {len(value) if isinstance(value, list | tuple) else 0 for value in rows}
    return len(lengths) == 1 and 0 not in lengths
