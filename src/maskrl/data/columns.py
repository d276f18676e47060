"""From a column as a file holds it to a tree of numeric arrays."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskrl.data import trees
from maskrl.data.chunk import RowErrors
from maskrl.data.rllib_packed import RowUnpacker, is_packed
from maskrl.data.trees import Tree
from maskrl.errors import DataError
from maskrl.safe_pickle import MOST_NESTING
from maskrl.spec.spaces import describe, numeric

_FLOAT32_LIMIT = 3e38
_BOOLEANS = {"true": True, "false": False}
_NUMPY_CALL = re.compile(r"(?:np\.\w+|array)\(")
_NUMPY_DTYPE = re.compile(r",\s*dtype=\w+")
_SPACE_BETWEEN_ITEMS = re.compile(r"(?<=[\w.\]])\s+(?=[\w.\[-])")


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
    column = _plain_arrow(column)
    if isinstance(column, Mapping):
        return {str(key): child for key, child in column.items()}
    if isinstance(column, pa.StructArray):
        children = zip(column.type, column.flatten(), strict=True)
        return {field.name: _with_tensor_shape(child, field) for field, child in children}
    if not _may_hold_dicts(column):
        return {}
    rows = [row if isinstance(row, Mapping) else _parse_dict(row) for row in as_list(column)]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {str(key): [row.get(key) for row in rows] for key in keys}


def arrow_columns(batch: pa.RecordBatch | pa.Table) -> dict[str, Any]:
    """Return an Arrow table's columns by name."""
    columns = zip(batch.schema, batch.columns, strict=True)
    return {field.name: _with_tensor_shape(column, field) for field, column in columns}


def as_list(column: Any) -> list[Any]:
    column = _plain_arrow(column)
    return column.to_pylist() if isinstance(column, pa.Array) else list(column)


def to_tree(column: Any, name: str, errors: RowErrors, depth: int = 0) -> Tree:
    """Convert a column to numeric arrays, with None for a part that no row has a value for.

    Bad rows are reported to `errors`, and hold a stand-in.
    """
    if depth > MOST_NESTING:
        raise DataError(f"The column {name} is nested over {MOST_NESTING} deep. Flatten it.")
    column = _plain_arrow(column)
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
        if not -_FLOAT32_LIMIT < array.min() <= array.max() < _FLOAT32_LIMIT:
            _report_non_finite(array, trees.dotted(name, keys), errors)


def parse_cell(value: Any) -> Any:
    """Return the number, list or dict that a cell of text spells, or None if it is blank.

    Anything else comes back as it is.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text:
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if "_" not in text:  # Python would read 1_2 as 12.
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(text)
    is_tuple = text[0] == "(" and "," in text  # An accountant's (2.5) is negative, and no tuple.
    if (text[0] in "[{" or is_tuple) and "..." not in text:  # NumPy abridges long arrays.
        literal = _without_numpy_syntax(text)
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(literal)
    return value


def _without_numpy_syntax(text: str) -> str:
    """Turn arrays as NumPy prints them into literals: array([1., 2.], dtype=float32) or [1. 2.]."""
    text = _NUMPY_CALL.sub("(", _NUMPY_DTYPE.sub("", text))
    return text if "," in text else _SPACE_BETWEEN_ITEMS.sub(",", text)


def _parse_dict(cell: Any) -> Mapping[Any, Any]:
    """Return the dict that a cell of text spells, or else an empty one."""
    if isinstance(cell, str) and cell.startswith("{"):
        value = parse_cell(cell)
        if isinstance(value, Mapping):
            return value
    return {}


def _report_non_finite(array: np.ndarray, name: str, errors: RowErrors) -> None:
    values = trees.by_row(array)
    is_bad = ~(np.abs(values) < _FLOAT32_LIMIT)

    def fault(row: int) -> str:
        index = is_bad[row].argmax()
        value = values[row, index]
        subject = f"element {index}" if array.ndim > 1 else "the value"
        shown = "NaN" if np.isnan(value) else f"{value} (not finite in float32)"
        return f"{subject} is {shown}"

    errors.add(np.flatnonzero(is_bad.any(1)), name, fault)


# Arrow's columns, which are converted whole where they can be.


def _plain_arrow(column: Any) -> Any:
    """Unwrap Arrow's chunked, extension and dictionary arrays. Other columns pass through."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def _may_hold_dicts(column: Any) -> bool:
    if isinstance(column, pa.Array):
        return _is_text(column)
    return not isinstance(column, np.ndarray) or column.dtype == object


def _is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _with_tensor_shape(column: Any, field: pa.Field) -> Any:
    """Reshape tensors, which are stored flat with their shape in the field's type or metadata."""
    metadata = field.metadata or {}
    shape = getattr(field.type, "shape", None)
    with suppress(ValueError, TypeError, AttributeError):
        if shape is None and b"tensor" in metadata.get(b"ARROW:extension:name", b""):
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
        elif shape is None and b"shape" in metadata:
            shape = json.loads(b"[" + metadata[b"shape"] + b"]")
        if shape is not None and len(shape) != 1:
            array = _arrow_to_numpy(_plain_arrow(column))
            if array is not None:
                return array.reshape(len(array), *shape)
    return column


def _arrow_to_tree(column: pa.Array, name: str, errors: RowErrors, depth: int) -> Tree:
    array = _arrow_to_numpy(column)
    if array is not None:
        return array
    if column.null_count:
        present = column.drop_null()
        array = _arrow_to_numpy(present)
        if array is not None or not len(present):
            is_present = column.is_valid().to_numpy(zero_copy_only=False)
            errors.add_missing(np.flatnonzero(~is_present), name)
            stand_ins = (is_present.cumsum() - 1).clip(0)  # A null repeats a neighbour.
            return None if array is None else array[stand_ins]
    return _rows_to_tree(as_list(column), name, errors, depth)


def _arrow_to_numpy(column: pa.Array) -> np.ndarray | None:
    """Return a column as one array, or None unless all its rows are numbers of one shape."""
    kind = column.type
    if column.null_count or not len(column):
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.to_numpy(zero_copy_only=False)
    if _is_text(column):
        return _text_to_numpy(column)
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return None
    lengths = pc.list_value_length(column).to_numpy()
    if (lengths != lengths[0]).any():
        return None
    items = _arrow_to_numpy(_plain_arrow(column.flatten()))
    return None if items is None else items.reshape(len(column), lengths[0], *items.shape[1:])


def _text_to_numpy(column: pa.Array) -> np.ndarray | None:
    trimmed = pc.utf8_trim_whitespace(column)
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            trimmed[:1].cast(kind)  # A cast that fails is slow, so one value is tried first.
            return trimmed.cast(kind).to_numpy(zero_copy_only=False)
    return None


# Lists of Python values, one for each row.


def _rows_to_tree(rows: list[Any], name: str, errors: RowErrors, depth: int) -> Tree:
    types = set(map(type, rows))
    if types & {str, bytes, np.str_}:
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
            return to_tree(fields, name, errors, depth + 1)
    array = numeric(rows)
    return _uneven_rows_to_tree(rows, name, errors, depth) if array is None else array


def _decode_text(rows: list[Any], name: str, errors: RowErrors) -> list[Any]:
    """Unpack the rows that RLlib has packed, and parse those that are other text."""
    unpack = RowUnpacker()
    decoded = []
    for row, value in enumerate(rows):
        try:
            decoded.append(unpack(value) if is_packed(value) else parse_cell(value))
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
            f"The column {name} holds no numbers, but values such as {describe(rows[0])}. Map "
            "labels and dates to numbers, and write decimals with a point."
        )
    usual_shape = next((shape for shape in shapes if shape is not None), ())

    def fault(row: int) -> str:
        value = describe(rows[row])
        if arrays[row] is None and isinstance(rows[row], list):
            value += " that is not all numbers"
        usual = f"numbers of shape {usual_shape}" if usual_shape else "one number"
        return f"the value is {value}, where other rows have {usual}"

    fits = [array is not None and array.shape == usual_shape for array in arrays]
    errors.add(np.flatnonzero(np.logical_not(fits)), name, fault)
    stand_in = np.zeros(usual_shape, bool)
    return np.array([array if fit else stand_in for array, fit in zip(arrays, fits, strict=True)])


def _are_sequences_of_one_length(rows: list[Any]) -> bool:
    lengths = {len(value) if isinstance(value, list | tuple) else 0 for value in rows}
    return len(lengths) == 1 and 0 not in lengths
