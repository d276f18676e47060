"""Keeps a few wild values, such as a sensor's 999999, out of a feature's running statistics.

One such value would inflate the variance for the rest of a run, and the networks would see the
feature as a constant. Only the statistics are protected here. The networks get the value itself,
clipped like any other.
"""

from typing import NamedTuple

import numpy as np

_RARE_SHARE = 0.01
"""Values are outliers for as long as they are no more than this share of all rows so far."""
_LASTING = 3
"""After this many batches in a row that each had more than that share, only the batch counts."""
_GAP = 10.0
"""An outlier is this many times as far from the median as the usual values reach."""
_FAR = 30.0
"""It is also this many of the running standard deviations away."""
_PULLED_TO = 10.0
"""It counts as this many standard deviations at most, which is where inputs are clipped."""
_RESOLUTION = 1e-4
"""Smaller differences may be rounding, and say nothing about a feature's usual range."""

# The multiples of the usual range from which an outlier is a likely mistake. A feature that is
# nearly always the same shows little of its range, so it gets more room.
_WILD = 50.0
_WILD_IF_SPARSE = 1e5


class Outlier(NamedTuple):
    """A value that is so far from a feature's others that it is a likely mistake."""

    row: int
    column: int
    value: float
    low: float
    high: float
    """The range of the usual values."""


class Moments(NamedTuple):
    """One feature's running statistics."""

    rows: int
    mean: float
    std: float


NO_MOMENTS = Moments(rows=0, mean=0.0, std=0.0)


def has_many_outliers(values: np.ndarray, pulled_in: np.ndarray) -> bool:
    """Whether more than the rare share of a batch was changed, apart from one marker."""
    _, counts = np.unique(values[values != pulled_in], return_counts=True)
    return bool(counts.sum() - counts.max(initial=0) > _RARE_SHARE * len(values))


def pull_in_outliers(
    values: np.ndarray, before: Moments, column: int, streak: int = 0
) -> Outlier | None:
    """Change a batch of one feature's values in place, to what its statistics should count.

    - The farthest value is left out, however often it occurs. It may be a marker for "missing".
    - Other outliers are pulled in. If they keep coming, the statistics grow to meet them.
    - If most of the batch is in a new range, the feature has moved, and nothing is changed.
    - So it has if a part stays there. `streak` counts the batches in a row with many outliers.

    Returns the farthest value, if it is a likely mistake.
    """
    median = float(np.sort(values)[len(values) // 2])
    distances = np.abs(values - median)
    if _is_stuck(distances, median, before):
        return _pull_in_stuck(values, before, column)

    rows = len(values) if streak >= _LASTING else before.rows + len(values)
    may_be_outliers = min(max(int(_RARE_SHARE * rows), 1), len(values) // 2)
    usual = _usual_distance(distances, may_be_outliers)
    row = int(distances.argmax())
    farthest = distances[row]
    threshold = max(_GAP * usual, _FAR * before.std)
    if farthest <= threshold:
        return None

    usual_values = values[distances <= threshold]
    outlier = Outlier(row, column, values[row], usual_values.min(), usual_values.max())
    is_far = distances > threshold
    reach = max(usual, _PULLED_TO * before.std)
    values[is_far] = values[is_far].clip(median - reach, median + reach)
    values[distances == farthest] = median

    is_sparse = np.mean(usual_values != median) < _RARE_SHARE
    wild = _WILD_IF_SPARSE if is_sparse else _WILD
    usual_reach = max(usual, before.std, np.abs(usual_values - median).max())
    return outlier if farthest > wild * usual_reach else None


def _usual_distance(distances: np.ndarray, may_be_outliers: int) -> float:
    """Return how far from the median the values reach, once those that may be outliers are gone.

    Rows at the median are not counted, so a feature that is mostly 0 is judged by its other values.
    """
    farthest = distances.max()
    between = np.sort(distances[(distances > 0) & (distances < farthest)])
    if len(between):
        skipped = min(may_be_outliers, len(between) // 2)
        return max(between[-1 - skipped], _RESOLUTION)
    is_common = np.count_nonzero(distances) > may_be_outliers
    return farthest if is_common else 1.0  # There is nothing to compare with but a flag's range.


def _is_stuck(distances: np.ndarray, median: float, before: Moments) -> bool:
    """Whether a feature that used to vary now has one far value in most rows."""
    is_mostly_one_value = np.count_nonzero(distances) < len(distances) / 2
    is_far = abs(median - before.mean) > _WILD * max(before.std, 1.0)
    return bool(is_mostly_one_value and before.std > _RESOLUTION and is_far)


def _pull_in_stuck(values: np.ndarray, before: Moments, column: int) -> Outlier:
    """Clip a stuck feature's values in place to near its running mean, and return the farthest.

    A sensor may hang, or a level may have changed for good. Only time tells, so go slowly.
    """
    row = int(np.abs(values - before.mean).argmax())
    low, high = before.mean - 2 * before.std, before.mean + 2 * before.std
    outlier = Outlier(row, column, values[row], low, high)
    reach = _PULLED_TO * before.std
    values.clip(before.mean - reach, before.mean + reach, out=values)
    return outlier
