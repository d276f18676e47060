"""From rows in the order of their files to episodes."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from maskrl.data import trees
from maskrl.data.chunk import RowOrigins, Warn
from maskrl.data.row_order import (
    Times,
    directions,
    in_time_order,
    in_time_order_without_ids,
    is_shuffled,
    repeated_moments,
    repeated_steps,
)
from maskrl.data.trees import Tree
from maskrl.errors import DataError, say

_BLOCK_ROWS = 2**15
_BLOCK_VALUES = 2**20
"""With `_BLOCK_ROWS`, the most of a column of observations that is compared at once."""
_COMPARED_ROWS = 256
_MIN_PASTED_ROWS = 8
"""Fewer rows may repeat by chance."""


class EpisodeIndex(NamedTuple):
    """The rows of a table, grouped into episodes."""

    rows: np.ndarray
    """Each episode's rows in turn."""
    starts: np.ndarray
    """The position in `rows` at which each episode begins, and then `len(rows)`."""

    @classmethod
    def from_lengths(cls, rows: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(rows, np.append(0, lengths.cumsum()))

    def rows_of(self, episode: int) -> np.ndarray:
        return self.rows[self.starts[episode] : self.starts[episode + 1]]


def find_episodes(
    columns: dict[str, Tree], origins: RowOrigins, is_rllib: bool, warn: Warn
) -> EpisodeIndex:
    """Group a table's rows into episodes, in the order in which those begin in the log.

    A bad row is left out, and the rows before it become an unfinished episode.
    """
    return _in_order_of_first_rows(_EpisodeSplitter(columns, origins, warn).split(is_rllib))


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the ranges of these starts and lengths, end to end."""
    offsets = lengths.cumsum() - lengths
    return np.repeat(starts - offsets, lengths) + np.arange(lengths.sum())


class _EpisodeSplitter:
    """A table's rows on their way into episodes.

    They begin in groups, one for each episode id and agent. Each step then reorders rows, drops
    some, or marks where another episode begins.
    """

    def __init__(self, columns: dict[str, Tree], origins: RowOrigins, warn: Warn) -> None:
        self._columns = columns
        self._origins = origins
        self._warn = warn
        self._has_ids = bool(columns["episode"].max() >= 0)
        self._is_end = columns["terminated"] | columns["truncated"]
        """For each row of the table, whether the log says that its episode ends there."""
        agent = columns["agent"]
        group = columns["episode"].astype(np.int64) * (int(agent.max()) + 2) + agent
        self._rows = np.argsort(group, kind="stable")
        """The table's rows in their new order. A position is an index into this."""
        self._is_first = np.append(True, group[self._rows[1:]] != group[self._rows[:-1]])
        """For each position, whether an episode begins there."""
        self._times = Times.of(columns["t"], ~columns["bad"]) if "t" in columns else None

    def split(self, is_rllib: bool) -> EpisodeIndex:
        columns = self._columns
        has_steps = "t" in columns
        self._drop_second_half()
        if self._has_ids and not is_rllib:
            self._drop_repeated_steps()
        is_timed = self._sort_by_time()
        if self._has_ids:
            self._drop_duplicates(is_rllib)
        rows, is_first = self._rows, self._is_first  # From here on, only the marks change.

        if self._has_ids and not is_rllib:
            self._warn_of_rows_after_ends()
        is_first[1:] |= self._is_end[rows[:-1]]
        if "start" in columns:
            self._split_at_starts()
        if has_steps:
            self._split_by_steps()
        is_jump = self._observation_jumps()
        if not self._has_ids:  # One file's last episode may be unfinished.
            is_first |= is_jump & np.isin(rows, self._origins.source_starts())
            is_first |= columns["after_gap"][rows]
        is_in_order = has_steps or is_rllib or (is_timed and self._has_ids)
        if not (is_in_order or "next_obs" in columns or "start" in columns):
            self._split_or_warn_between_sources()
        is_bad = columns["bad"][rows]
        is_first[1:] |= is_bad[:-1]
        self._warn_of_jumps(np.flatnonzero(is_jump & ~is_first & ~is_bad))

        valid_rows = rows[~is_bad]
        starts = np.flatnonzero(is_first[~is_bad])
        return EpisodeIndex(valid_rows, np.append(starts, len(valid_rows)))

    def _sort_by_time(self) -> bool:
        """Sort by `t`, or else by a column named like a time, unless the ends refute that.

        Returns whether a time orders the rows.
        """
        columns = self._columns
        times = self._times
        if times is None:
            if "clock" not in columns or np.isnan(columns["clock"][~columns["bad"]]).any():
                return False
            times = Times(columns["clock"], is_clock=True)
        self._drop_overlaps(times)
        rows = self._rows
        if self._has_ids:
            order = in_time_order(rows, self._is_first, times, self._is_end)
        else:
            order = in_time_order_without_ids(rows, self._is_first, times, self._sources())

        if self._times is None and not np.array_equal(order.rows, rows):
            if self._has_ids and len(self._after_ends(order.rows)) > len(self._after_ends(rows)):
                return False
            say("the rows were sorted by their column of times.")
        self._rows = order.rows
        if len(order.doubtful_ties):
            self._warn(
                f"The rows are in no order, and {len(order.doubtful_ties):,} share their time with "
                f"another of their episode, such as {self._origins.of(order.doubtful_ties[0])}. "
                "Those may be in the wrong order. Add a column t that counts the steps."
            )
        return True

    def _sources(self) -> np.ndarray:
        """Return the number of the file or record that each position is from."""
        return np.searchsorted(self._origins.source_starts(), self._rows, "right")

    def _after_ends(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows that follow an ending under the same id, if they are in this order."""
        return rows[1:][self._is_end[rows[:-1]] & ~self._is_first[1:]]

    def _warn_of_rows_after_ends(self) -> None:
        rows = self._after_ends(self._rows)
        if len(rows):
            self._warn(
                f"At {len(rows):,} places an episode has ended and its id goes on, first at "
                f"{self._origins.of(rows.min())}. A new episode begins there. If the rows are out "
                'of order, name their steps or times with columns={"t": "NAME"}.'
            )

    def _split_at_starts(self) -> None:
        """Begin an episode at each start flag. With no other ends, the row before terminates."""
        is_start = self._columns["start"][self._rows]
        if not self._is_end.any():
            last_rows = self._rows[:-1][is_start[1:] & ~self._is_first[1:]]
            self._columns["terminated"] = np.isin(np.arange(len(self._is_end)), last_rows)
        self._is_first |= is_start

    def _drop_second_half(self) -> None:
        """Notice a log that was pasted twice. Without ids it may be two runs with one seed."""
        half, is_odd = divmod(len(self._rows), 2)
        first_half = np.arange(half)
        if is_odd or half < _MIN_PASTED_ROWS or not self._are_equal(first_half, half + first_half):
            return
        is_constant = self._are_equal(first_half[:1].repeat(half), first_half)
        if is_constant or not np.array_equal(self._is_end[:half], self._is_end[half:]):
            return
        episode = self._columns["episode"]
        if not self._has_ids:
            first_length = int(self._is_end.argmax()) + 1
            if first_length == half or not self._are_equal(first_half, first_length + first_half):
                self._warn(
                    f"The log's second half, from {self._origins.of(half)}, repeats its first. If "
                    "it was pasted twice, remove one copy: the held-out episodes are learnt too."
                )
        elif np.array_equal(episode[:half], episode[half:]) and episode.max() > 0:
            self._drop(self._rows >= half, "The log's second half repeats its first.")

    def _drop_repeated_steps(self) -> None:
        """Keep one row for each step of an episode, unless unlike rows show that ids are reused.

        In a shuffled file, a bad row that claims another's step has no place: its own is lost.
        """
        if self._times is None or self._times.is_clock:
            return
        rows, is_bad = self._rows, self._columns["bad"]
        later, earlier = repeated_steps(rows, self._is_first, self._times, is_bad)
        is_valid = ~is_bad[later]
        if not self._are_equal(later[is_valid], earlier[is_valid]):
            return
        if is_shuffled(*directions(self._times.values[rows], ~self._is_first[1:])):
            self._keep(~np.isin(rows, later[~is_valid]))
            later, earlier = later[is_valid], earlier[is_valid]
        is_copy = ~is_bad[later]
        is_copy[~is_copy] = self._equal_rows(later[~is_copy], earlier[~is_copy])
        is_copy &= self._is_end[later] == self._is_end[earlier]
        if is_copy.any() and self._columns["episode"].max() > 0:
            self._drop(np.isin(self._rows, later[is_copy]), "They repeat steps of their episode.")

    def _drop_overlaps(self, times: Times) -> None:
        """Notice rows that are logged again with their date. Without ids they may be two runs'."""
        later, earlier = repeated_moments(self._rows, self._is_first, times)
        copies = later[self._equal_rows(self._rows[later], self._rows[earlier])]
        if self._has_ids and len(copies):
            is_duplicate = np.isin(np.arange(len(self._rows)), copies)
            self._drop(is_duplicate, "They repeat rows of their episode, with the same time.")
        elif len(copies) >= _MIN_PASTED_ROWS:
            self._warn(
                f"{len(copies):,} rows repeat earlier ones with the same time, the first at "
                f"{self._origins.of(self._rows[copies].min())}. If exports overlap, remove those."
            )

    def _drop_duplicates(self, is_rllib: bool) -> None:
        """Leave out episodes that are logged again under their id.

        Outside RLlib's logs, a copy may be chance if ids are reused for other episodes too.
        """
        is_duplicate = self._find_duplicates()
        if not is_duplicate.any():
            return
        if is_rllib:
            self._drop(
                is_duplicate,
                "RLlib's recorder writes its buffer again on each call unless "
                "output_max_rows_per_file is set.",
            )
        elif self._columns["episode"].max() > 0:
            group = self._is_first.cumsum()[~is_duplicate]
            is_start = (self._restarts() | self._is_first)[~is_duplicate]
            if np.bincount(group, is_start).max() == 1:
                self._drop(is_duplicate, "They repeat an episode under its own id.")

    def _drop(self, is_duplicate: np.ndarray, why: str) -> None:
        self._warn(
            f"{is_duplicate.sum():,} duplicate rows were left out, the first at "
            f"{self._origins.of(self._rows[is_duplicate].min())}. {why}"
        )
        self._keep(~is_duplicate)

    def _keep(self, is_kept: np.ndarray) -> None:
        group = self._is_first.cumsum()[is_kept]
        self._rows = self._rows[is_kept]
        self._is_first = np.diff(group, prepend=0) > 0

    def _find_duplicates(self) -> np.ndarray:
        """Mark each stretch of an episode that is logged again, as far or further, elsewhere."""
        rows, is_first = self._rows, self._is_first
        is_restart = self._restarts()
        is_duplicate = np.zeros(len(rows), bool)
        group_starts = np.append(np.flatnonzero(is_first), len(rows))
        for group in np.unique(is_first.cumsum()[is_restart & ~is_first]) - 1:
            start, stop = group_starts[group : group + 2]
            restarts = start + 1 + np.flatnonzero(is_restart[start + 1 : stop])
            stretches = [slice(*bounds) for bounds in pairwise([start, *restarts, stop])]
            longest, *others = sorted(stretches, key=lambda x: x.stop - x.start, reverse=True)
            for stretch in others:
                copy = rows[stretch]
                if self._are_equal(copy, rows[longest][: len(copy)]):
                    is_duplicate[stretch] = True
        return is_duplicate

    def _restarts(self) -> np.ndarray:
        """Return whether each position fails to follow on from the one before it."""
        rows = self._rows
        if self._times is not None:
            t = self._times.values
            is_tie = (t[rows[1:]] == t[rows[:-1]]) & (not self._times.is_clock)
            return np.append(False, (t[rows[1:]] < t[rows[:-1]]) | is_tie)
        is_restart = self._observation_jumps()
        is_restart[1:] |= self._is_end[rows[:-1]]
        return is_restart

    def _are_equal(self, rows: np.ndarray, other_rows: np.ndarray) -> bool:
        blocks = [slice(x, x + _COMPARED_ROWS) for x in range(0, len(rows), _COMPARED_ROWS)]
        return all(self._equal_rows(rows[block], other_rows[block]).all() for block in blocks)

    def _equal_rows(self, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return whether each row says the same as its counterpart."""
        is_equal = np.ones(len(rows), bool)
        for role in ("t", "action", "reward", "obs"):
            for _, array in trees.arrays_of(self._columns.get(role)):
                values, others = array[rows], array[other_rows]
                is_same = (values == others) | (np.isnan(values) & np.isnan(others))
                is_equal &= is_same.all(tuple(range(1, array.ndim)))
        return is_equal

    def _split_by_steps(self) -> None:
        """Begin an episode where the step count restarts, and warn where it skips."""
        assert self._times is not None
        is_clock = self._times.is_clock
        t = self._times.values[self._rows].astype(np.float64)
        is_valid = ~self._columns["bad"][self._rows]
        continues = ~self._is_first[1:] & is_valid[1:] & is_valid[:-1]
        increments = np.diff(t)

        restarts = np.flatnonzero(continues & (increments < 0 if is_clock else increments <= 0)) + 1
        midway = restarts[t[restarts] != t.min()]
        if self._has_ids and len(midway):
            raise DataError(
                f"{self._place(midway[0])}: step {t[midway[0]]:g} comes twice or out of order in "
                "its episode. Remove the duplicate row, or give each episode and agent its own id."
            )
        self._is_first[restarts] = True

        skips = np.flatnonzero(continues & (increments > 1)) + 1
        # Agents that take turns, and clocks, skip steps as a rule.
        is_exception = 2 * len(skips) < continues.sum() and self._columns["agent"].max() <= 0
        if len(skips) and is_exception and not is_clock:
            self._warn(
                f"Steps are missing at {len(skips):,} places, the first before "
                f"{self._place(skips[0])}. Their rewards are not in the returns."
            )

    def _split_or_warn_between_sources(self) -> None:
        """Deal with episodes that may go on in the next file, where nothing proves that they do.

        In a log with no ids and no ends at all, none does.
        """
        boundaries = np.flatnonzero(np.diff(self._sources())) + 1
        if not (self._has_ids or self._is_end.any()):
            self._is_first[boundaries] = True
            return
        crossed = boundaries[~self._is_first[boundaries]]
        if len(crossed):
            self._warn(
                f"{len(crossed):,} episodes are taken to go on in another file, the first at "
                f"{self._place(crossed[0])}. If they do not, give each its own id."
            )

    def _observation_jumps(self) -> np.ndarray:
        """Return whether each position's observation differs from the previous one's next."""
        columns, rows = self._columns, self._rows
        is_jump = np.zeros(len(rows), bool)
        for keys, next_obs in trees.arrays_of(columns.get("next_obs")):
            obs = trees.find(columns["obs"], keys)
            size = min(max(_BLOCK_VALUES // max(obs[0].size, 1), 1), _BLOCK_ROWS)
            for first in range(1, len(rows), size):
                current = rows[first : first + size]
                previous = rows[first - 1 : first - 1 + len(current)]
                expected = trees.by_row(next_obs[previous])
                actual = trees.by_row(obs[current])
                # The exact comparison is quick, and leaves few rows for the tolerant one.
                unequal = np.flatnonzero(
                    (expected != actual).any(1) & columns["has_next"][previous]
                )
                if unequal.size:
                    is_close = np.isclose(expected[unequal], actual[unequal], rtol=1e-5, atol=1e-6)
                    is_jump[first + unequal] |= ~is_close.all(1)
        return is_jump

    def _warn_of_jumps(self, positions: np.ndarray) -> None:
        if len(positions):
            self._warn(
                f"In {len(positions):,} rows the next observation differs from that of the "
                f"following step, first at {self._place(positions[0] - 1)}. Each step's own "
                "observation is used. Check the order of the rows and the ends of episodes."
            )

    def _place(self, position: int) -> str:
        return self._origins.of(self._rows[position])


def _in_order_of_first_rows(index: EpisodeIndex) -> EpisodeIndex:
    first_rows = index.rows[index.starts[:-1]]
    if (np.diff(first_rows) > 0).all():
        return index
    order = np.argsort(first_rows)
    lengths = np.diff(index.starts)[order]
    return EpisodeIndex.from_lengths(index.rows[spans(index.starts[order], lengths)], lengths)
