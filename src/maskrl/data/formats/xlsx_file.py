"""Excel's workbooks. Each sheet that has a log's header is a table."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from maskrl.data.chunk import CHUNK_ROWS, Chunk, SourceLocation
from maskrl.data.column_mapping import NamesByRole, role_of
from maskrl.data.formats.header import MAX_HEADER_LINE, column_names, is_header
from maskrl.data.formats.unpacking import check_unpacked_size
from maskrl.errors import DataError, say

_Row = tuple[int, tuple[Any, ...]]
"""A row's number as Excel shows it, and its cells."""


def read_xlsx(path: Path, source: str, names_by_role: NamesByRole) -> Iterator[Chunk]:
    """Read the values that Excel last computed. No formula or macro is run."""
    import openpyxl

    check_unpacked_size(path)
    with (
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        passed_over = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # What a file claims for them may be too small, or huge.
            rows = (x for x in enumerate(sheet.iter_rows(values_only=True), 1) if _is_filled(x))
            top = list(islice(rows, MAX_HEADER_LINE))
            first = next(
                (i for i, x in enumerate(top) if is_header(_texts(x), names_by_role)), None
            )
            if first is None or _is_summary(top[first + 1 :]):
                passed_over[sheet.title] = _texts(top[0])[:30] if top else []
            else:
                _check_computed(path, sheet.title, top[first:])
                rest = chain(top[first + 1 :], rows)
                yield from _chunks(top[first], rest, f"{source}, sheet {sheet.title!r}")
        if len(passed_over) == len(book.worksheets):
            raise DataError(
                f"no sheet has columns for the obs and the action. They begin with {passed_over}. "
                'Name the columns with columns={"obs": [...], "action": "NAME"}.'
            )
        titles = [sheet.title for sheet in book.worksheets if sheet.title not in passed_over]
        if len(titles) > 1:
            say(f"read the sheets {', '.join(map(repr, titles))} of {source} as one log.")
        if passed_over:
            say(f"passed over the sheets {', '.join(map(repr, passed_over))} of {source}.")


def _is_summary(rows: list[_Row]) -> bool:
    """Return whether these rows are statistics of a log's columns, as pandas describes them."""
    return {"count", "mean", "max"} <= {_texts(row)[0].lower() for row in rows}


def _check_computed(path: Path, title: str, top: list[_Row]) -> None:
    """Refuse formulas that have no value yet, since they would read as blanks."""
    import openpyxl

    if len(top) < 2:
        return
    (_, header), (line, _), *_ = top
    filled = {i for _, cells in top[1:] for i, cell in enumerate(cells) if cell is not None}
    blank = {i for i, name in enumerate(header) if i not in filled and role_of(str(name))}
    if not blank:
        return
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True)) as book:
        (cells,) = book[title].iter_rows(line, line, values_only=True)
    for position in blank:
        # A formula that Excel has computed to be "" reads as a blank too.
        formula = str(cells[position]) if position < len(cells) else ""
        if formula.startswith("=") and '""' not in formula:
            raise DataError(
                f"sheet {title!r}, column {header[position]}: its formulas have never been "
                "computed. Open the file in a spreadsheet program, and save it."
            )


def _chunks(header: _Row, rows: Iterator[_Row], source: str) -> Iterator[Chunk]:
    names = column_names(_texts(header))
    first_row = 0
    while block := list(islice(rows, CHUNK_ROWS)):
        columns = {
            name: [cells[position] if position < len(cells) else None for _, cells in block]
            for position, name in enumerate(names)
        }
        lines = np.array([line for line, _ in block])
        yield Chunk(columns, SourceLocation(source, first_row, lines), "Excel")
        first_row += len(block)


def _is_filled(row: _Row) -> bool:
    return any(cell is not None for cell in row[1])


def _texts(row: _Row) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in row[1]]
