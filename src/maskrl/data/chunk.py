"""What a format's reader yields, and how faults in it are reported or skipped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from maskrl.errors import DataError
from maskrl.spec.masks.source import MaskSource

CHUNK_ROWS = 2**14
_SKIP = "Correct it, or pass skip_bad=True (--skip-bad) to leave such rows out."


class Schema(NamedTuple):
    """What a file says about itself, or the user about it."""

    observation_space: Space | None = None
    action_space: Space | None = None
    source: MaskSource | None = None
    """Where the environment has its mask."""
    recorded: dict[str, Any] | None = None
    """`record`'s header. Its mask column holds flags, whatever form the environment's had."""


class SourceLocation(NamedTuple):
    """Where a chunk's rows are. Rows count from 0, and lines from 1."""

    source: str
    first_row: int = 0
    lines: np.ndarray | None = None

    def of(self, row: int) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"{self.source}, row {self.first_row + row}{line}"


@dataclass
class Chunk:
    """Some rows. A column is an Arrow array, a NumPy array, a list, or a dict of columns."""

    columns: dict[str, Any]
    place: SourceLocation
    format: str
    declared: Schema = Schema()  # noqa: RUF009
    policy: str | None = None


class ErrorPolicy:
    """Raises for a fault, or if the user has asked for that, counts it."""

    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self.rows = self.lines = 0
        self.first = ""
        self._places: set[str] = set()

    def line(self, place: str, fault: str) -> None:
        self.note(f"{place}: {fault}")
        self.lines += 1
        self._places.add(place)

    def gaps_before(self, place: SourceLocation, count: int) -> np.ndarray:
        """Whether the line before each row was skipped. It may have ended an episode."""
        if place.lines is None or not self._places:
            return np.zeros(count, bool)
        return np.array([f"{place.source}, line {x - 1}" in self._places for x in place.lines])

    def note(self, message: str) -> None:
        if not self.is_allowed:
            raise DataError(f"{message.rstrip('.')}. {_SKIP}")
        self.first = self.first or message


class RowErrors:
    """The bad rows of one chunk."""

    def __init__(self, skipped: ErrorPolicy, locate: Callable[[int], str]) -> None:
        self._skipped, self._locate = skipped, locate
        self.rows: set[int] = set()

    def add(self, rows: Iterable[int], column: str, fault: Callable[[int], str]) -> None:
        if listed := [int(row) for row in rows]:
            self._skipped.note(f"{self._locate(listed[0])}, column {column}: {fault(listed[0])}")
            self.rows.update(listed)

    def missing(self, rows: Iterable[int], column: str) -> None:
        self.add(rows, column, lambda row: "the value is missing")
