"""CSV and its relatives with semicolons, tabs or bars."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from maskrl.data.chunk import Chunk, ErrorPolicy, SourceLocation
from maskrl.data.formats.text import encoding_of, head_of, open_bytes
from maskrl.errors import DataError

_BLOCK = 2**23


def read_csv(path: Path, skipped: ErrorPolicy) -> Iterator[Chunk]:
    """Cells are read as text, so a bad one is reported with its place and an id stays whole."""
    head = head_of(path, _BLOCK)
    encoding = encoding_of(head)
    delimiter, names, header_line = _header(head.decode(encoding, "ignore"))
    misfits: dict[int, int] = {}

    def on_misfit(row: Any) -> str:
        misfits[row.number] = row.actual_columns if row.text.strip(f" \t{delimiter}") else 0
        return "skip"

    options = {
        "read_options": pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_BLOCK,
            skip_rows=header_line,
            column_names=names,
            encoding=encoding.removesuffix("-sig"),
        ),
        "parse_options": pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_misfit,
        ),
        "convert_options": pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string())
        ),
    }
    first_row, line, reported = 0, header_line, 0

    def report_misfits() -> int:
        for number in list(misfits)[reported:]:
            if cells := misfits[number]:
                fault = (
                    f"it has {cells} cells, and the header has {len(names)}; it may be cut short"
                )
                skipped.line(f"{path}, line {number}", fault)
        return len(misfits)

    with open_bytes(path) as file:
        for batch in pyarrow.csv.open_csv(file, **options):
            reported = report_misfits()
            lines = np.arange(line + 1, line + 1 + len(batch) + len(misfits))
            lines = lines[~np.isin(lines, list(misfits))][: len(batch)]
            line = int(lines[-1]) if len(lines) else line
            _check_quotes(batch, lines, delimiter)
            filled = _filled(batch)
            if filled.any():
                batch = batch if filled.all() else batch.filter(filled)
                columns = dict(zip(names, batch.columns, strict=True))
                yield Chunk(columns, SourceLocation(str(path), first_row, lines[filled]), "CSV")
                first_row += len(batch)
    report_misfits()


def _header(text: str) -> tuple[str, list[str], int]:
    """(delimiter, column names, the header's line). Blank lines and comments may precede."""
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text, maxsplit=100)[:100], 1):
        if not line.strip(' ,;\t|"') or re.match(r'"?(sep=.|#)', line):
            continue
        delimiter = max(",;\t|", key=line.count)
        names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
        if sum(map(bool, names)) < 2:
            raise DataError(
                f"line {number} is {line[:60]!r}, which is no header. Begin the file with its "
                "columns' names, or if it is no CSV see the manual for the formats."
            )
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise DataError(
                    f"the header has {name!r} {count} times. Rename or drop the others."
                )
        return delimiter, [x or f"unnamed {i}" for i, x in enumerate(names)], number
    raise DataError("it has no header. Begin the file with its columns' names.")


def _filled(batch: pa.RecordBatch) -> np.ndarray:
    filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        if not filled.all():
            filled |= pc.utf8_length(pc.utf8_trim_whitespace(column)).to_numpy() > 0
    return filled


def _check_quotes(batch: pa.RecordBatch, lines: np.ndarray, delimiter: str) -> None:
    """A quote that is never closed turns the rows after it into one cell."""
    mark = re.escape(delimiter)
    like_a_row = rf"\n([^\n{mark}]*{mark}){{{min(batch.num_columns - 1, 50)}}}"
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pc.any(pc.match_substring(column, "\n")).as_py():
            for row in np.flatnonzero(pc.match_substring_regex(column, like_a_row)):
                raise DataError(
                    f"line {lines[row]}, column {name}: a quote there is not closed, and takes in "
                    "the rows after it. Close or remove it."
                )
