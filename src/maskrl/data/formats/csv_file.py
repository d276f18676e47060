"""CSV and its relatives with semicolons, tabs or bars."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from maskrl.data.chunk import Chunk, ErrorPolicy, SourceLocation
from maskrl.data.formats.text import encoding_of, head_of, open_bytes
from maskrl.errors import DataError

_BLOCK_BYTES = 2**23
_MAX_HEADER_LINE = 100
"""The last line on which the header is looked for."""


class _Header(NamedTuple):
    """A file's header, and what it shows about the lines after it."""

    names: list[str]
    delimiter: str
    line: int


class _RaggedLines:
    """The lines that Arrow has left out because they do not have a cell for each column."""

    def __init__(self, source: str, header: _Header, error_policy: ErrorPolicy) -> None:
        self._source = source
        self._header = header
        self._error_policy = error_policy
        self._lines: list[int] = []
        self._unreported: dict[int, int] = {}
        """The number of cells on each line that is yet to be reported."""

    def add(self, row: Any) -> str:
        """Note a line. Arrow calls this, and would swallow an error, so `report` raises later."""
        self._lines.append(row.number)
        if row.text.strip(f" \t{self._header.delimiter}"):  # A blank line is no fault.
            self._unreported[row.number] = row.actual_columns
        return "skip"

    def report(self) -> None:
        expected = len(self._header.names)
        for line in list(self._unreported):
            cells = self._unreported.pop(line)
            fault = f"it has {cells} cells, and the header has {expected}; it may be cut short"
            self._error_policy.skip_line(self._source, line, fault)

    def other_lines(self, after: int, count: int) -> np.ndarray:
        """Return the numbers of the next `count` lines that were not left out."""
        lines = np.arange(after + 1, after + 1 + count + len(self._lines))
        return lines[~np.isin(lines, self._lines)][:count]


def read_csv(path: Path, error_policy: ErrorPolicy) -> Iterator[Chunk]:
    """Read every cell as text, so a bad one is reported with its place and an id stays whole."""
    head = head_of(path, _BLOCK_BYTES)
    encoding = encoding_of(head)
    header = _find_header(head.decode(encoding, "ignore"))
    ragged = _RaggedLines(str(path), header, error_policy)
    first_row = 0
    last_line = header.line
    with open_bytes(path) as file:
        for batch in _open_batches(file, encoding, header, ragged):
            ragged.report()
            lines = ragged.other_lines(after=last_line, count=len(batch))
            if len(lines):
                last_line = int(lines[-1])
            _check_quotes(batch, lines, header.delimiter)
            is_filled = _filled_rows(batch)
            if not is_filled.any():
                continue
            if not is_filled.all():
                batch = batch.filter(is_filled)
            columns = dict(zip(header.names, batch.columns, strict=True))
            yield Chunk(columns, SourceLocation(str(path), first_row, lines[is_filled]), "CSV")
            first_row += len(batch)
    ragged.report()


def _open_batches(
    file: IO[bytes], encoding: str, header: _Header, ragged: _RaggedLines
) -> Iterator[pa.RecordBatch]:
    return pyarrow.csv.open_csv(
        file,
        read_options=pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_BYTES,
            skip_rows=header.line,
            column_names=header.names,
            encoding=encoding.removesuffix("-sig"),
        ),
        parse_options=pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=ragged.add,
        ),
        convert_options=pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(header.names, pa.string())
        ),
    )


def _find_header(text: str) -> _Header:
    """Parse the first line that is not blank, a comment or Excel's "sep=;"."""
    lines = re.split(r"\r\n|\r|\n", text, maxsplit=_MAX_HEADER_LINE)[:_MAX_HEADER_LINE]
    for number, line in enumerate(lines, 1):
        if line.strip(' ,;\t|"') and not re.match(r'"?(sep=.|#)', line):
            return _parse_header(line, number)
    raise DataError("it has no header. Begin the file with its columns' names.")


def _parse_header(line: str, number: int) -> _Header:
    delimiter = max(",;\t|", key=line.count)
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
    counts = Counter(cell for cell in cells if cell)
    if counts.total() < 2:
        raise DataError(
            f"line {number} is {line[:60]!r}, which is no header. Begin the file with its "
            "columns' names, or if it is no CSV see the manual for the formats."
        )
    for name, count in counts.items():
        if count > 1:
            raise DataError(f"the header has {name!r} {count} times. Rename or drop the others.")
    names = [cell or f"unnamed {position}" for position, cell in enumerate(cells)]
    return _Header(names, delimiter, number)


def _filled_rows(batch: pa.RecordBatch) -> np.ndarray:
    """Return whether each row has a cell that is not blank."""
    is_filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        if is_filled.all():
            break
        is_filled |= pc.utf8_length(pc.utf8_trim_whitespace(column)).to_numpy() > 0
    return is_filled


def _check_quotes(batch: pa.RecordBatch, lines: np.ndarray, delimiter: str) -> None:
    """Refuse a quote that is never closed, which turns the rows after it into one cell."""
    escaped = re.escape(delimiter)
    cell = rf"[^\n{escaped}]*{escaped}"
    like_a_row = rf"\n({cell}){{{min(batch.num_columns - 1, 50)}}}"
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if not pc.any(pc.match_substring(column, "\n")).as_py():
            continue
        rows = np.flatnonzero(pc.match_substring_regex(column, like_a_row))
        if len(rows):
            raise DataError(
                f"line {lines[rows[0]]}, column {name}: a quote there is not closed, and takes in "
                "the rows after it. Close or remove it."
            )
