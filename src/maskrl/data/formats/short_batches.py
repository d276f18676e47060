"""RLlib's JSON with a step or a few on each line, gathered so that it is parsed in large chunks."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from maskrl.data.chunk import CHUNK_ROWS, Chunk, SourceLocation
from maskrl.data.rllib_packed import RowUnpacker, is_packed
from maskrl.errors import DataError

_MAX_STEPS = 16
"""A longer batch is worth a chunk of its own."""


class ShortBatches:
    """Consecutive short batches that have episode ids, and the same columns."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._first_row = 0
        self._unpackers = defaultdict[str, RowUnpacker](RowUnpacker)
        self._columns: dict[str, list[Any]] = {}
        self._lines: list[int] = []

    def add(self, document: Any, line: int) -> bool:
        """Take a document if it is such a batch. Any that has a fault is left to the caller."""
        columns = self._columns_of(document)
        if columns is None or (self._lines and columns.keys() != self._columns.keys()):
            return False
        for name, values in columns.items():
            self._columns.setdefault(name, []).extend(values)
        self._lines += [line] * len(columns["eps_id"])
        return True

    def flush(self, if_full: bool = False) -> Iterator[Chunk]:
        """Yield the batches as one chunk, if there are any."""
        if len(self._lines) >= (CHUNK_ROWS if if_full else 1):
            location = SourceLocation(self._source, self._first_row, np.array(self._lines))
            yield Chunk(self._columns, location, "RLlib JSON", is_rllib=True)
            self._first_row += len(self._lines)
            self._columns = {}
            self._lines = []

    def _columns_of(self, document: Any) -> dict[str, Any] | None:
        if not isinstance(document, dict) or document.get("type") != "SampleBatch":
            return None
        ids = document.get("eps_id")
        if not isinstance(ids, list) or not 0 < len(ids) <= _MAX_STEPS:
            return None
        columns = {}
        for name, value in document.items():
            if is_packed(value):
                try:
                    value = self._unpackers[name](value)
                except DataError:
                    return None
            is_rows = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
            if is_rows and len(value) == len(ids):
                columns[name] = value
            elif name != "type":
                return None
        return columns
