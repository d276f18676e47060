"""CSV and its relatives with semicolons, tabs or bars."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from maskrl.data.chunk import Chunk, ErrorPolicy, SourceLocation
from maskrl.data.column_mapping import NamesByRole
from maskrl.data.formats.header import MAX_HEADER_LINE, column_names, is_header
from maskrl.data.formats.text import open_text
from maskrl.errors import DataError

_BLOCK_CHARACTERS = 2**23
_MOST_BYTES_PER_CHARACTER = 6
"""That is a byte of no encoding, once it is escaped."""

_DECIMAL_COMMA = r"^\s*[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?\s*$"
_DECIMAL_POINT = r"^\s*[-+]?\d*\.\d+([eE][-+]?\d+)?\s*$"
_THOUSANDS_COMMA = r"^\s*[-+]?[1-9]\d{0,2},\d{3}\s*$"
_THOUSANDS_POINT = r"^\s*[-+]?[1-9]\d{0,2}(\.\d{3})+\s*$"
_WRAPPED_ARRAY = r"(?s)^\s*\w*[\[({].*[\])}]\s*$"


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


class _Utf8(io.RawIOBase):
    """Text as the valid UTF-8 that Arrow needs."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self._file.read(size // _MOST_BYTES_PER_CHARACTER).encode(errors="backslashreplace")


def read_csv(
    path: Path, source: str, error_policy: ErrorPolicy, names_by_role: NamesByRole
) -> Iterator[Chunk]:
    """Read every cell as text, so a bad one is reported with its place and an id stays whole."""
    with open_text(path) as file:
        top = [file.readline(_BLOCK_CHARACTERS) for _ in range(MAX_HEADER_LINE)]
        header = _find_header([line.rstrip("\n") for line in top], names_by_role)
        file.seek(0)
        ragged = _RaggedLines(source, header, error_policy)
        first_row = 0
        last_line = header.line
        for batch in _open_batches(_Utf8(file), header, ragged):
            ragged.report()
            lines = ragged.other_lines(after=last_line, count=len(batch))
            if len(lines):
                last_line = int(lines[-1])
            _check_quotes(batch, lines, header.delimiter)
            is_step = _filled_rows(batch) & ~_repeated_headers(batch, lines)
            if not is_step.any():
                continue
            if not is_step.all():
                batch = batch.filter(is_step)
            cells = _with_decimal_points(batch.columns, header.delimiter)
            columns = dict(zip(header.names, cells, strict=True))
            yield Chunk(columns, SourceLocation(source, first_row, lines[is_step]), "CSV")
            first_row += len(batch)
    ragged.report()


def _open_batches(file: _Utf8, header: _Header, ragged: _RaggedLines) -> Iterator[pa.RecordBatch]:
    return pyarrow.csv.open_csv(
        file,
        read_options=pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK_CHARACTERS * _MOST_BYTES_PER_CHARACTER,
            skip_rows=header.line,
            column_names=header.names,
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


def _find_header(lines: list[str], names_by_role: NamesByRole) -> _Header:
    """Parse the first line that names a log's columns, or else does so in a comment, as NumPy's.

    If none does, it is the first that is not blank, a comment or Excel's "sep=;".
    """
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(' ,;\t|"')]
    plain = [(number, line) for number, line in filled if not re.match(r'"?(sep=.|#)', line)]
    comments = [(number, line.lstrip("# ")) for number, line in filled if line.startswith("#")]
    for number, line in plain + comments:
        cells, delimiter = _split(line)
        if is_header(cells, names_by_role):
            return _Header(column_names(cells), delimiter, number)
    if not plain:
        raise DataError("it has no header. Begin the file with its columns' names.")

    number, line = plain[0]
    cells, delimiter = _split(line)
    if delimiter == " " or sum(map(bool, cells)) < 2:
        raise DataError(
            f"line {number} is {line[:60]!r}, which is no header. Begin the file with its "
            "columns' names, or if it is no CSV see the manual for the formats."
        )
    return _Header(column_names(cells), delimiter, number)


def _split(line: str) -> tuple[list[str], str]:
    """Return a line's cells and its delimiter, which is a space if it has no other."""
    delimiter = max(",;\t|", key=line.count)
    if delimiter not in line:
        delimiter = " "
    try:
        cells = next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:  # A cell of 100 KB, which is no name.
        cells = []
    return [cell.strip().encode(errors="backslashreplace").decode() for cell in cells], delimiter


def _repeated_headers(batch: pa.RecordBatch, lines: np.ndarray) -> np.ndarray:
    """Return whether each row is the header again, as where files were pasted together."""
    names = pa.array(batch.schema.names)
    has_only_names = np.ones(len(batch), bool)
    is_repeat = has_only_names.copy()
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if has_only_names.any() and not name.startswith("unnamed "):
            cells = pc.utf8_trim(column, " #\ufeff")
            has_only_names &= pc.is_in(cells, names).to_numpy(zero_copy_only=False)
            is_repeat &= pc.equal(cells, name).to_numpy(zero_copy_only=False)
    reordered = lines[has_only_names & ~is_repeat]
    if len(reordered):
        raise DataError(
            f"line {reordered[0]} is the header with its columns in another order. Split the file "
            "there, and read both parts."
        )
    return is_repeat & has_only_names


def _with_decimal_points(columns: list[pa.Array], delimiter: str) -> list[pa.Array]:
    """Rewrite 1,5 and 1.234,5 with a point, and in such a file 1.234 as a thousand.

    1,234 may be a thousand too. It is a fraction only beside one that is plainly so, or among
    semicolons with no plain decimal point. Otherwise it stays text, and is refused.
    """
    with_commas = [x for x in columns if pc.any(pc.match_substring(x, ",")).as_py()]
    if not any(_has(x, _DECIMAL_COMMA) for x in with_commas):
        return columns
    has_point = [_has(x, _DECIMAL_POINT, but_not=_THOUSANDS_POINT) for x in columns]
    has_comma = [_has(x, _DECIMAL_COMMA, but_not=_THOUSANDS_COMMA) for x in columns]
    is_european = not any(has_point) and (any(has_comma) or delimiter == ";")

    rewritten = []
    for column, is_plain in zip(columns, has_comma, strict=True):
        if is_european or is_plain:
            is_number = pc.match_substring_regex(column, f"{_DECIMAL_COMMA}|{_THOUSANDS_POINT}")
            with_point = pc.replace_substring(pc.replace_substring(column, ".", ""), ",", ".")
            column = pc.if_else(is_number, with_point, column)
        rewritten.append(column)
    return rewritten


def _has(column: pa.Array, pattern: str, but_not: str | None = None) -> bool:
    """Return whether some cell matches one pattern, and not the other."""
    matches = pc.match_substring_regex(column, pattern)
    if but_not is not None:
        matches = pc.and_not(matches, pc.match_substring_regex(column, but_not))
    return bool(pc.any(matches).as_py())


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
        is_like_rows = pc.match_substring_regex(column, like_a_row)
        rows = np.flatnonzero(
            pc.and_not(is_like_rows, pc.match_substring_regex(column, _WRAPPED_ARRAY))
        )
        if len(rows):
            raise DataError(
                f"line {lines[rows[0]]}, column {name}: a quote there is not closed, and takes in "
                "the rows after it. Close or remove it."
            )
