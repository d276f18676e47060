"""The order of a log's rows in time, whatever order its files have them in."""

from typing import NamedTuple

import numpy as np

ABSOLUTE_TIME = 1e8
"""Times from here on count from a fixed date, as Unix times do, and never begin again."""
_SHUFFLED = 0.2
"""Where this share of neighbouring rows goes against the others, the file has no direction."""


class Times(NamedTuple):
    """When each row of a table was decided."""

    values: np.ndarray
    is_clock: bool
    """Whether they are times, which two decisions may share, and no count of steps."""

    @classmethod
    def of(cls, values: np.ndarray, is_valid: np.ndarray) -> "Times":
        """Tell a clock from a count of steps, which has whole numbers that mostly lie one apart."""
        distinct = np.unique(values[is_valid])
        gaps = np.diff(distinct.astype(np.float64))
        is_sparse = len(gaps) > 0 and np.median(gaps) > 1
        return cls(values, bool(distinct[0] > ABSOLUTE_TIME or (distinct % 1).any() or is_sparse))


class RowOrder(NamedTuple):
    """A table's rows in the order of time."""

    rows: np.ndarray
    doubtful_ties: np.ndarray
    """The rows that share their time with the one before, in a file that has no order either."""


def in_time_order(
    rows: np.ndarray, is_first: np.ndarray, times: Times, is_end: np.ndarray
) -> RowOrder:
    """Sort each group of rows, which begins where `is_first`, by time.

    Rows of one time keep the file's order, or its reverse in a file that is newest first, and an
    ending comes last. A group is not sorted if its count begins again: its id may be reused.
    """
    t = times.values
    continues = ~is_first[1:]
    forwards, backwards = directions(t[rows], continues)
    if not backwards:
        return RowOrder(rows, rows[:0])

    group = is_first.cumsum()
    file_order = -rows if backwards > forwards else rows
    sorted_rows = rows[np.lexsort((file_order, is_end[rows], t[rows], group))]
    is_tie = (t[sorted_rows[1:]] == t[sorted_rows[:-1]]) & continues
    is_reuse = is_tie
    if times.is_clock:
        is_absolute = t[sorted_rows[1:]] > ABSOLUTE_TIME
        has_two_ends = np.bincount(group, is_end[rows])[group[1:]] > 1
        was_adjacent = np.abs(np.diff(sorted_rows)) == 1
        is_reuse = is_tie & ~is_absolute & (has_two_ends | ~(was_adjacent | is_end.any()))
    is_sortable = ~np.isin(group, group[1:][is_reuse])
    as_filed = rows[np.lexsort((file_order, group))]

    is_doubtful = is_tie & is_sortable[1:] & ~is_end[sorted_rows[1:]]
    is_doubtful &= is_shuffled(forwards, backwards)
    return RowOrder(np.where(is_sortable, sorted_rows, as_filed), sorted_rows[1:][is_doubtful])


def in_time_order_without_ids(
    rows: np.ndarray, is_first: np.ndarray, times: Times, sources: np.ndarray
) -> RowOrder:
    """Order each agent's rows where no id tells its episodes apart.

    Times from a fixed date are sorted, unless the files are nearly in order, as those of runs side
    by side are. A count that begins again in each episode can only be turned round.
    """
    t = times.values
    forwards, backwards = directions(t[rows], ~is_first[1:])
    if t.min() > ABSOLUTE_TIME and backwards > _SHUFFLED * (forwards + backwards):
        return in_time_order(rows, is_first, times, np.zeros(len(t), bool))
    if backwards > forwards:
        rows = rows[np.lexsort((-rows, sources, is_first.cumsum()))]
    return RowOrder(rows, rows[:0])


def repeated_moments(
    rows: np.ndarray, is_first: np.ndarray, times: Times
) -> tuple[np.ndarray, np.ndarray]:
    """Return positions at which a group's time has been before, and those at which it was.

    Exports of periods that overlap have these. In a shuffled file they prove nothing.
    """
    t = times.values[rows]
    forwards, backwards = directions(t, ~is_first[1:])
    if is_shuffled(forwards, backwards) or not (forwards and backwards) or t.max() < ABSOLUTE_TIME:
        return rows[:0], rows[:0]

    positions = np.arange(len(rows))
    begins_tie = is_first | np.append(True, t[1:] != t[:-1])
    rank_in_tie = positions - np.maximum.accumulate(positions * begins_tie)
    keys = np.stack([rank_in_tie, t, is_first.cumsum()])
    order = np.lexsort(keys)
    is_repeat = (keys[:, order[1:]] == keys[:, order[:-1]]).all(0)
    return order[1:][is_repeat], order[:-1][is_repeat]


def repeated_steps(
    rows: np.ndarray, is_first: np.ndarray, times: Times, is_bad: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose step another of their group has too, and for each such another.

    Of the rows of one step, the valid ones count as the earlier.
    """
    t = times.values
    if ((t[rows[1:]] > t[rows[:-1]]) | is_first[1:]).all():
        return rows[:0], rows[:0]
    rows = rows[np.lexsort((is_bad[rows], t[rows], is_first.cumsum()))]
    is_repeat = (t[rows[1:]] == t[rows[:-1]]) & ~is_first[1:]
    return rows[1:][is_repeat], rows[:-1][is_repeat]


def is_shuffled(forwards: int, backwards: int) -> bool:
    return min(forwards, backwards) > _SHUFFLED * (forwards + backwards)


def directions(t: np.ndarray, continues: np.ndarray) -> tuple[int, int]:
    """Return how often time goes forwards from one row to the next, and how often backwards."""
    return int(((t[1:] > t[:-1]) & continues).sum()), int(((t[1:] < t[:-1]) & continues).sum())
