"""Brings every Arrow column to a few plain types: numbers, flags, text, lists and structs."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LARGEST_EXACT = 2**53
"""The limit up to which float64 holds every whole number."""


def plain(column: Any) -> Any:
    """Return a column with its outermost type made plain. Columns not of Arrow pass through.

    Dates and bytes stay as they are. A map becomes a list of Python's dicts.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not isinstance(column, pa.Array):
        return column
    kind = column.type
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    if pa.types.is_dictionary(kind):
        return plain(column.dictionary).take(column.indices)
    if pa.types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(column))
    if pa.types.is_string_view(kind):
        return column.cast(pa.large_string())
    if pa.types.is_decimal(kind):
        is_whole = kind.scale == 0
        with suppress(pa.ArrowInvalid):  # Too many digits, which only an id may have.
            return column.cast(pa.int64() if is_whole else pa.float64())
    if pa.types.is_map(kind):
        return [None if pairs is None else dict(pairs) for pairs in column.to_pylist()]
    return column


def is_text(column: Any) -> bool:
    return isinstance(column, pa.StringArray | pa.LargeStringArray)


def is_list(column: Any) -> bool:
    list_types = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
    return isinstance(column, list_types | pa.ListViewArray | pa.LargeListViewArray)


def to_numpy(column: Any) -> np.ndarray | None:
    """Return a plain column as one array, or None unless all its rows are numbers of one shape."""
    if not isinstance(column, pa.Array) or column.null_count or not len(column):
        return None
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.to_numpy(zero_copy_only=False)
    if is_text(column):
        return _text_to_numpy(column)
    if not is_list(column):
        return None
    lengths = pc.list_value_length(column).to_numpy()
    if (lengths != lengths[0]).any():
        return None
    items = to_numpy(plain(column.flatten()))
    return None if items is None else items.reshape(len(column), lengths[0], *items.shape[1:])


def with_tensor_shape(column: Any, field: pa.Field) -> Any:
    """Reshape tensors, which are stored flat with their shape in the field's type or metadata."""
    metadata = field.metadata or {}
    shape = getattr(field.type, "shape", None)
    with suppress(ValueError, TypeError, AttributeError):
        if shape is None and b"tensor" in metadata.get(b"ARROW:extension:name", b""):
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
        elif shape is None and b"shape" in metadata:
            shape = json.loads(b"[" + metadata[b"shape"] + b"]")
        if shape is not None and len(shape) != 1:
            array = to_numpy(plain(column))
            if array is not None:
                return array.reshape(len(array), *shape)
    return column


def _text_to_numpy(column: pa.Array) -> np.ndarray | None:
    trimmed = pc.utf8_trim_whitespace(column)
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            trimmed[:1].cast(kind)  # A cast that fails is slow, so one value is tried first.
            array = trimmed.cast(kind).to_numpy(zero_copy_only=False)
            return None if _loses_digits(trimmed, array) else array
    return None


def _loses_digits(text: pa.Array, array: np.ndarray) -> bool:
    """Whether a long row of digits, such as a board, has been rounded as a float."""
    if array.dtype.kind != "f":
        return False
    large = text.filter(np.abs(array) > _LARGEST_EXACT).to_pylist()
    return any(cell.isdecimal() and int(cell) != float(cell) for cell in large)
