"""Rows of metrics, and the `metrics.jsonl` that holds one for each update."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from maskrl import files

Metrics = dict[str, float]


def mean_by_name(rows: Iterable[Mapping[str, float]]) -> Metrics:
    """Each name's mean over the rows that have it. A name that none has is left out."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: sum(found) / len(found) for name, found in values.items()}


def by_policy(rows: Mapping[str, Metrics], each_too: bool) -> Metrics:
    """The policies' means under the usual names, and if asked each one's own."""
    own = {f"policy/{name}/{key}": x for name, row in rows.items() for key, x in row.items()}
    return (next(iter(rows.values())) if len(rows) == 1 else mean_by_name(rows.values())) | (
        own if each_too else {}
    )


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"

    def append(self, row: Metrics) -> None:
        with files.writing(self.path.parent), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def rewind(self, steps: int) -> None:
        """Drop what a killed process logged after its last checkpoint, a cut line included."""
        if not self.path.exists():
            return
        lines = self.path.read_bytes().splitlines(keepends=True)
        count = len(lines)
        while lines and not _is_saved(lines[-1], steps):
            lines.pop()
        if len(lines) < count:
            with files.writing(self.path.parent):
                files.replace_file(self.path, b"".join(lines))


def _is_saved(line: bytes, steps: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["steps"] <= steps)
    except (ValueError, KeyError, TypeError):
        return False
