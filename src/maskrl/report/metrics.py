"""Rows of metrics, and the `metrics.jsonl` that holds one for each update."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from maskrl import files

Metrics = dict[str, float]
"""One row of metrics, by name."""


def mean_by_name(rows: Iterable[Mapping[str, float]]) -> Metrics:
    """Return each metric's mean over the rows that have it."""
    values_by_name = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values_by_name[name].append(value)
    return {name: sum(values) / len(values) for name, values in values_by_name.items()}


def merge_policy_metrics(rows: Mapping[str, Metrics], include_each: bool) -> Metrics:
    """Merge a row for each policy into one, with the policies' means under the usual names.

    With `include_each`, every policy's own values are added as "policy/POLICY/METRIC".
    """
    if len(rows) == 1:
        (only_row,) = rows.values()
        merged = dict(only_row)  # A mean would turn its counts into floats.
    else:
        merged = mean_by_name(rows.values())
    if include_each:
        for policy, row in rows.items():
            merged |= {f"policy/{policy}/{name}": value for name, value in row.items()}
    return merged


class MetricsFile:
    """The `metrics.jsonl` in a run's folder, which has a line of JSON for each update."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"

    def append(self, row: Metrics) -> None:
        open_file = partial(self.path.open, "a", encoding="utf-8")
        with files.writing(self.path.parent), files.with_retries(open_file) as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def rewind(self, steps: int) -> None:
        """Drop what a killed process logged after its checkpoint at `steps`, even half a line."""
        if not self.path.exists():
            return
        with files.writing(self.path.parent):
            lines = files.with_retries(self.path.read_bytes).splitlines(keepends=True)
        line_count = len(lines)
        while lines and not _is_row_up_to(lines[-1], steps):
            lines.pop()
        if len(lines) < line_count:
            with files.writing(self.path.parent):
                files.replace_file(self.path, b"".join(lines))


def _is_row_up_to(line: bytes, steps: int) -> bool:
    """Tell whether a line is a whole row that was logged at `steps` or earlier."""
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["steps"] <= steps)
    except (ValueError, KeyError, TypeError):
        return False


def student_quantile(degrees: int, level: float) -> float:
    """Return an upper quantile of Student's t with these degrees of freedom, by quadrature.

    With t = sqrt(degrees) tan(x), the density of x is proportional to cos(x)^(degrees - 1). It is
    symmetric, so the quantile is where 2 level - 1 of its positive half has been passed.
    """
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 20_001)
    midpoints = (angles[1:] + angles[:-1]) / 2
    density = np.cos(midpoints) ** (degrees - 1)
    angle = np.interp(2 * level - 1, np.cumsum(density) / density.sum(), angles[1:])
    return math.sqrt(degrees) * math.tan(angle)
