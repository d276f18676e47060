"""What a format's reader yields, where its rows came from, and how faults in them are handled."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from maskrl.errors import DataError, Locate, MaskRLError, nowhere
from maskrl.spec.masks.source import MaskSource

CHUNK_ROWS = 2**14
"""The rows in a chunk, for formats that have no batches of their own."""

Warn = Callable[[str], None]
"""Takes a warning about data that is read all the same."""

_SKIP_HINT = "Correct it, or pass skip_bad=True (--skip-bad) to leave such rows out."


class Schema(NamedTuple):
    """The spaces and mask of a log, as far as its file, its environment or the user states them."""

    observation_space: Space | None = None
    action_space: Space | None = None
    mask_source: MaskSource | None = None
    """Where the environment has its mask."""
    recorded: dict[str, Any] | None = None
    """The header of a file that `record` wrote. Such a file's mask column holds flat masks,
    whatever form the environment's had."""
    candidates: str | None = None
    """Where the observations have candidates, if the log's layout says so."""

    @property
    def spaces(self) -> tuple[Space | None, Space | None]:
        return self.observation_space, self.action_space


class SourceLocation(NamedTuple):
    """The place of a chunk's rows in their source. Rows count from 0, and lines from 1."""

    source: str
    first_row: int = 0
    lines: np.ndarray | None = None
    """The line of each row, in a text file."""
    locate: Locate | None = None
    """What names a row, in a chunk that was gathered from all over a log."""

    def of(self, row: int) -> str:
        """Name a row of the chunk for a message."""
        if self.locate is not None:
            return self.locate(row)
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"{self.source}, row {self.first_row + row}{line}"


@dataclass
class Chunk:
    """Consecutive rows of one source, with their columns as the source holds them."""

    columns: dict[str, Any]
    """Each is an Arrow array, a NumPy array, a list, or a dict of columns."""
    location: SourceLocation
    format: str
    """The format's name, for showing to the user."""
    schema: Schema = Schema()  # noqa: RUF009
    policy: str | None = None
    """The policy of all the rows, if the source says so outside its columns."""
    is_rllib: bool = False
    """Whether RLlib wrote it. RLlib flattens a Dict by sorted keys, may write rows twice, and adds
    columns of its own."""
    bad_rows: Iterable[int] = ()
    """The rows whose faults have been reported already."""

    @property
    def is_sampled(self) -> bool:
        """Whether RLlib's own sampler wrote it. A hand-written log lacks the network's outputs."""
        return self.is_rllib and not {"action_dist_inputs", "vf_preds"}.isdisjoint(self.columns)


class RowOrigins:
    """A map from a table's rows back to the files and rows that they were read from."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._locations: list[SourceLocation] = []
        self._selections: list[np.ndarray | None] = []

    def add(self, start: int, location: SourceLocation, selection: np.ndarray | None) -> None:
        """Note that a chunk's rows, or a selection of them, begin at the table's row `start`."""
        self._starts.append(start)
        self._locations.append(location)
        self._selections.append(selection)

    def of(self, row: int) -> str:
        """Name a row of the table for a message."""
        chunk = bisect_right(self._starts, row) - 1
        row_in_chunk = int(row) - self._starts[chunk]
        selection = self._selections[chunk]
        if selection is not None:
            row_in_chunk = int(selection[row_in_chunk])
        return self._locations[chunk].of(row_in_chunk)

    def source_starts(self) -> list[int]:
        """Return the table's rows at which a source other than the first begins."""
        chunks = zip(self._starts, self._locations, strict=True)
        return [start for start, location in chunks if start and location.first_row == 0]


@contextmanager
def naming_source(source: str) -> Iterator[None]:
    """Put `source` in front of an error that has no place yet.

    So that a message names its source once, code that runs inside either leaves an error without
    a place, or gives it one that begins with the source.
    """
    try:
        yield
    except MaskRLError as error:
        if not error._places:
            error._at(source)
        raise error from None


class ErrorPolicy:
    """What happens on a fault in the data: an error, or with `skip_bad` a tally."""

    def __init__(self, skip_bad: bool) -> None:
        self._skip_bad = skip_bad
        self.skipped_rows = 0
        self.skipped_records = 0
        """The lines, records and files that could not be read as rows at all."""
        self.first_fault = ""
        self._skipped_lines: set[tuple[str, int]] = set()

    def report(self, place: str, fault: str) -> None:
        """Raise for a fault, or with `skip_bad` remember the first. `place` names the source."""
        if not self._skip_bad:
            raise DataError(f"{fault.rstrip('.')}. {_SKIP_HINT}")._at(place)
        if not self.first_fault:
            self.first_fault = f"{place}: {fault}"

    def skip_record(self, place: str, fault: str) -> None:
        """Report and count a record or file that cannot be read."""
        self.report(place, fault)
        self.skipped_records += 1

    def skip_line(self, source: str, line: int, fault: str) -> None:
        """Report and count a line of a text file that cannot be read."""
        self.skip_record(f"{source}, line {line}", fault)
        self._skipped_lines.add((source, line))

    def gaps_before(self, location: SourceLocation, count: int) -> np.ndarray:
        """Return whether the line before each row was skipped. It may have ended an episode."""
        if location.lines is None or not self._skipped_lines:
            return np.zeros(count, bool)
        return np.array([(location.source, x - 1) in self._skipped_lines for x in location.lines])


class RowErrors:
    """The bad rows of one chunk or block. Each fault is reported at the first row that has it."""

    def __init__(self, error_policy: ErrorPolicy, locate: Locate) -> None:
        self._error_policy = error_policy
        self._locate = locate
        self.rows: set[int] = set()

    @staticmethod
    def silent() -> "RowErrors":
        """Return one that only collects the rows, for a column whose faults do not matter."""
        return RowErrors(ErrorPolicy(skip_bad=True), nowhere)

    def add(self, rows: Iterable[int], column: str, fault: Callable[[int], str]) -> None:
        """Mark these rows, if there are any. `fault(row)` says what is wrong with one."""
        bad_rows = [int(row) for row in rows]
        if bad_rows:
            first = bad_rows[0]
            self._error_policy.report(f"{self._locate(first)}, column {column}", fault(first))
            self.rows.update(bad_rows)

    def add_row(self, row: int, column: str, fault: str) -> None:
        self.add([row], column, lambda _: fault)

    def add_missing(self, rows: Iterable[int], column: str) -> None:
        self.add(rows, column, lambda _: "the value is missing")
