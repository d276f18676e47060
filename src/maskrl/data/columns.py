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

from maskrl.data.chunk import RowErrors
from maskrl.data.rllib_packed import RowUnpacker, is_packed
from maskrl.data.trees import Tree, by_row, rebuilt
from maskrl.errors import DataError
from maskrl.safe_pickle import MOST_NESTING
from maskrl.spec.spaces import describe, numeric

_WORDS = {"true": True, "false": False}
_WRAPPERS = re.compile(r"(?:np\.\w+|array)\(|,\s*dtype=\w+")


def length_of(column: Any) -> int:
    if isinstance(column, Mapping | tuple):
        children = column.values() if isinstance(column, Mapping) else column
        return max(map(length_of, children), default=0)
    return len(column) if hasattr(column, "__len__") else 1


def fields_of(column: Any) -> dict[str, Any]:
    """The columns inside a nested one, still as the file holds them."""
    column = _plain_arrow(column)
    if isinstance(column, Mapping):
        return {str(key): child for key, child in column.items()}
    if isinstance(column, pa.StructArray):
        return {
            field.name: _shaped(child, field)
            for field, child in zip(column.type, column.flatten(), strict=True)
        }
    rows = as_list(column) if _may_nest(column) else []
    rows = [row if isinstance(row, Mapping) else _parsed_dict(row) for row in rows]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {str(key): [row.get(key) for row in rows] for key in keys}


def arrow_columns(batch: pa.RecordBatch | pa.Table) -> dict[str, Any]:
    pairs = zip(batch.schema, batch.columns, strict=True)
    return {field.name: _shaped(column, field) for field, column in pairs}


def as_list(column: Any) -> list[Any]:
    column = _plain_arrow(column)
    return column.to_pylist() if isinstance(column, pa.Array) else list(column)


def to_tree(column: Any, name: str, faults: RowErrors, depth: int = 0) -> Tree:
    """Bad rows are reported to `faults`, and hold a stand-in."""
    if depth > MOST_NESTING:
        raise DataError(f"The column {name} is nested over {MOST_NESTING} deep. Flatten it.")
    column = _plain_arrow(column)
    if isinstance(column, Mapping | tuple | pa.StructArray):
        fields = fields_of(dict(enumerate(column)) if isinstance(column, tuple) else column)
        built = {k: to_tree(v, f"{name}.{k}", faults, depth + 1) for k, v in fields.items()}
        return tuple(built.values()) if isinstance(column, tuple) else built
    if isinstance(column, pa.Array) and (array := _from_arrow(column)) is not None:
        return array
    if isinstance(column, pa.Array) and column.null_count:
        is_valid, valid = column.is_valid().to_numpy(zero_copy_only=False), column.drop_null()
        if (array := _from_arrow(valid)) is not None or not len(valid):
            faults.missing(np.flatnonzero(~is_valid), name)
            return None if array is None else array[(is_valid.cumsum() - 1).clip(0)]
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return column
    return _from_rows(as_list(column), name, faults, depth)


def check_finite(tree: Tree, name: str, faults: RowErrors) -> None:
    def check(keys: Any, array: np.ndarray) -> None:
        if array.dtype.kind == "f" and array.size and not -3e38 < array.min() <= array.max() < 3e38:
            bad, values = ~(np.abs(by_row(array)) < 3e38), by_row(array)

            def fault(row: int) -> str:
                value, index = values[row, bad[row].argmax()], bad[row].argmax()
                shown = "NaN" if np.isnan(value) else f"{value} (not finite in float32)"
                return f"{f'element {index}' if array.ndim > 1 else 'the value'} is {shown}"

            faults.add(np.flatnonzero(bad.any(1)), ".".join(map(str, (name, *keys))), fault)

    rebuilt(tree, check)


def _plain_arrow(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def _may_nest(column: Any) -> bool:
    if isinstance(column, pa.Array):
        return _is_text(column)
    return not isinstance(column, np.ndarray) or column.dtype == object


def _is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _shaped(column: Any, field: pa.Field) -> Any:
    """Tensors are stored as flat lists, with their shape in the field's type or metadata."""
    metadata = field.metadata or {}
    shape = getattr(field.type, "shape", None)
    with suppress(ValueError, TypeError, AttributeError):
        if shape is None and b"tensor" in metadata.get(b"ARROW:extension:name", b""):
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
        elif shape is None and b"shape" in metadata:
            shape = json.loads(b"[" + metadata[b"shape"] + b"]")
        if shape is not None and len(shape) != 1:
            array: Any = _from_arrow(_plain_arrow(column))
            return array.reshape(len(array), *shape)
    return column


def _from_arrow(column: pa.Array) -> np.ndarray | None:
    """None unless it is all numbers of one shape."""
    kind = column.type
    if column.null_count or not len(column):
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.to_numpy(zero_copy_only=False)
    if _is_text(column):
        trimmed = pc.utf8_trim_whitespace(column)
        for wanted in (pa.int64(), pa.float64(), pa.bool_()):
            with suppress(pa.ArrowInvalid):
                trimmed[:1].cast(wanted)  # A cast that fails is slow, so one value is tried first.
                return trimmed.cast(wanted).to_numpy(zero_copy_only=False)
        return None
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return None
    lengths = pc.list_value_length(column).to_numpy()
    inner = _from_arrow(_plain_arrow(column.flatten())) if (lengths == lengths[0]).all() else None
    return None if inner is None else inner.reshape(len(column), lengths[0], *inner.shape[1:])


def _from_rows(rows: list[Any], name: str, faults: RowErrors, depth: int) -> Tree:
    kinds = set(map(type, rows))
    if kinds & {str, bytes, np.str_}:
        rows = _decoded(rows, name, faults)
        kinds = set(map(type, rows))
    if type(None) in kinds:
        faults.missing([row for row, value in enumerate(rows) if value is None], name)
        if (filler := next((value for value in rows if value is not None), None)) is None:
            return None
        rows = [filler if value is None else value for value in rows]
    if any(issubclass(kind, Mapping) for kind in kinds):
        fields = fields_of([row if isinstance(row, Mapping) else {} for row in rows])
        if 2 * sum(isinstance(row, Mapping) for row in rows) >= len(rows):
            others = [row for row, value in enumerate(rows) if not isinstance(value, Mapping)]
            faults.add(others, name, lambda x: f"the value is {describe(rows[x])}, not a dict")
            return to_tree(fields, name, faults, depth + 1)
    if (array := numeric(rows)) is not None:
        return array
    arrays = [numeric(row) for row in rows]
    shapes = Counter(None if array is None else array.shape for array in arrays)
    lengths = {len(row) if isinstance(row, list | tuple) else 0 for row in rows}
    if shapes.most_common(1)[0][0] is None and len(lengths) == 1 and min(lengths):
        parts = to_tree(tuple(map(list, zip(*rows, strict=True))), name, faults, depth + 1)
        is_even = all(isinstance(x, np.ndarray) and x.shape == parts[0].shape for x in parts)
        return np.stack(parts, 1) if is_even else parts
    if list(shapes) == [None] and len(rows) > 1:
        raise DataError(
            f"The column {name} holds no numbers, but values such as {describe(rows[0])}. Map "
            "labels and dates to numbers, and write decimals with a point."
        )
    shape = next((x for x, _ in shapes.most_common() if x is not None), ())
    fitting = [x if x is not None and x.shape == shape else None for x in arrays]
    faults.add(
        [row for row, array in enumerate(fitting) if array is None],
        name,
        lambda row: (
            f"the value is {describe(rows[row])}"
            + " that is not all numbers" * (arrays[row] is None and isinstance(rows[row], list))
            + ", where other rows have "
            + (f"numbers of shape {shape}" if shape else "one number")
        ),
    )
    return np.array([np.zeros(shape, bool) if array is None else array for array in fitting])


def _decoded(rows: list[Any], name: str, faults: RowErrors) -> list[Any]:
    unpack, decoded = RowUnpacker(), []
    for row, value in enumerate(rows):
        try:
            decoded.append(unpack(value) if is_packed(value) else parsed(value))
        except DataError as error:
            faults.add([row], name, lambda _, message=str(error): message)  # type: ignore[misc]
            decoded.append(None)
    return decoded


def parsed(value: Any) -> Any:
    """A cell of text as the number, list or dict that it spells; None if it is blank."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text or text.lower() in _WORDS:
        return _WORDS.get(text.lower())
    for number in (int, float) if "_" not in text else ():
        with suppress(ValueError):
            return number(text)
    if text[0] in "[{" or (text[0] == "(" and "," in text):  # An accountant's (2.5) is negative.
        # As Python and NumPy print them: array([1., 2.], dtype=float32), or [1. 2.].
        text = _WRAPPERS.sub(lambda match: "(" * match[0].endswith("("), text)
        text = text if "," in text else re.sub(r"(?<=[\w.\]])\s+(?=[\w.\[-])", ",", text)
        for parse in (json.loads, ast.literal_eval) if "..." not in text else ():
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return value


def _parsed_dict(value: Any) -> Mapping[Any, Any]:
    value = parsed(value) if isinstance(value, str) and value.startswith("{") else None
    return value if isinstance(value, Mapping) else {}
