"""From rows in the order of their files to episodes."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from maskrl.data import trees
from maskrl.data.chunk import RowOrigins, Warn
from maskrl.data.trees import Tree
from maskrl.errors import DataError

_BLOCK_ROWS = 2**15
_BLOCK_VALUES = 2**20
"""With `_BLOCK_ROWS`, the most of a column of observations that is compared at once."""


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

    def split(self, is_rllib: bool) -> EpisodeIndex:
        columns = self._columns
        has_steps = "t" in columns
        if self._has_ids and has_steps:
            self._sort_by_step()
        if self._has_ids and is_rllib:
            self._drop_duplicates()
        rows, is_first = self._rows, self._is_first  # From here on, only the marks change.

        is_first[1:] |= self._is_end[rows[:-1]]
        if has_steps:
            self._split_by_steps()
        is_jump = self._observation_jumps()
        if not self._has_ids:  # One file's last episode may be unfinished.
            is_first |= is_jump & np.isin(rows, self._origins.source_starts())
            is_first |= columns["after_gap"][rows]
        if not (has_steps or "next_obs" in columns or is_rllib):
            self._split_or_warn_between_sources()
        is_bad = columns["bad"][rows]
        is_first[1:] |= is_bad[:-1]
        self._warn_of_jumps(np.flatnonzero(is_jump & ~is_first & ~is_bad))

        valid_rows = rows[~is_bad]
        starts = np.flatnonzero(is_first[~is_bad])
        return EpisodeIndex(valid_rows, np.append(starts, len(valid_rows)))

    def _sort_by_step(self) -> None:
        """Sort each group by step, unless a step comes twice: its id may have been used again."""
        rows, t = self._rows, self._columns["t"]
        continues = ~self._is_first[1:]
        if not ((t[rows[1:]] < t[rows[:-1]]) & continues).any():
            return
        group = self._is_first.cumsum()
        sorted_rows = rows[np.lexsort((t[rows], group))]
        is_repeat = (t[sorted_rows[1:]] == t[sorted_rows[:-1]]) & continues
        is_sortable = ~np.isin(group, group[1:][is_repeat])
        rows[is_sortable] = sorted_rows[is_sortable]

    def _drop_duplicates(self) -> None:
        is_duplicate = self._find_duplicates()
        if not is_duplicate.any():
            return
        self._warn(
            f"{is_duplicate.sum():,} duplicate rows were left out, the first at "
            f"{self._origins.of(self._rows[is_duplicate].min())}. RLlib's recorder writes its "
            "buffer again on each call unless output_max_rows_per_file is set."
        )
        group = self._is_first.cumsum()[~is_duplicate]
        self._rows = self._rows[~is_duplicate]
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
        if "t" in self._columns:
            t = self._columns["t"]
            return np.append(False, t[rows[1:]] <= t[rows[:-1]])
        is_restart = self._observation_jumps()
        is_restart[1:] |= self._is_end[rows[:-1]]
        return is_restart

    def _are_equal(self, rows: np.ndarray, other_rows: np.ndarray) -> bool:
        return all(
            np.array_equal(array[rows], array[other_rows])
            for role in ("obs", "action", "reward", "t")
            for _, array in trees.arrays_of(self._columns.get(role))
        )

    def _split_by_steps(self) -> None:
        """Begin an episode where the step count restarts, and warn where it skips."""
        t = self._columns["t"][self._rows].astype(np.float64)
        is_valid = ~self._columns["bad"][self._rows]
        continues = ~self._is_first[1:] & is_valid[1:] & is_valid[:-1]
        increments = np.diff(t)

        restarts = np.flatnonzero(continues & (increments <= 0)) + 1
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
        if len(skips) and is_exception:
            self._warn(
                f"Steps are missing at {len(skips):,} places, the first before "
                f"{self._place(skips[0])}. Their rewards are not in the returns."
            )

    def _split_or_warn_between_sources(self) -> None:
        """Deal with episodes that may go on in the next file, where nothing proves that they do.

        In a log with no ids and no ends at all, none does.
        """
        source = np.searchsorted(self._origins.source_starts(), self._rows, "right")
        boundaries = np.flatnonzero(np.diff(source)) + 1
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
