"""From rows in the order of their files to episodes."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from maskrl.data import trees
from maskrl.data.table_builder import RowOrigins
from maskrl.data.trees import Tree
from maskrl.errors import DataError

_BLOCK = 2**15


class EpisodeIndex(NamedTuple):
    rows: np.ndarray
    """Each episode's rows in turn."""
    starts: np.ndarray
    """Where in `rows` each episode begins, and then their number."""


def episodes_of(
    columns: dict[str, Tree], places: RowOrigins, is_rllib: bool, report: Callable[[str], None]
) -> EpisodeIndex:
    """A bad row is left out, and the rows before it become an unfinished episode."""
    episode, agent, t = columns["episode"], columns["agent"], columns.get("t")
    has_ids = bool(episode.max() >= 0)
    group = episode.astype(np.int64) * (int(agent.max()) + 2) + agent
    rows = np.argsort(group, kind="stable")
    is_first = np.append(True, group[rows[1:]] != group[rows[:-1]])
    del group
    ended = columns["terminated"] | columns["truncated"]
    if has_ids and t is not None:
        _sort_by_step(rows, is_first, t)
    if has_ids and is_rllib:
        keep = _without_copies(rows, is_first, columns, ended)
        if not keep.all():
            report(
                f"{(~keep).sum():,} duplicate rows were left out, the first at "
                f"{places.of(rows[~keep].min())}. RLlib's recorder writes its buffer again on each "
                "call unless output_max_rows_per_file is set."
            )
            rows, is_first = rows[keep], np.diff(is_first.cumsum()[keep], prepend=0) > 0
    is_first[1:] |= ended[rows[:-1]]
    if t is not None:
        _check_steps(rows, is_first, columns, has_ids, places, report)
    broken = _breaks(columns, rows) & ~is_first
    if not has_ids:  # One file's last episode may be unfinished.
        is_first |= broken & np.isin(rows, places.source_starts())
        is_first |= columns["after_gap"][rows]
    if t is None and "next_obs" not in columns and not is_rllib:
        _check_seams(rows, is_first, places, has_ids or bool(ended.any()), report)
    bad = columns["bad"][rows]
    is_first[1:] |= bad[:-1]
    if (broken := np.flatnonzero(broken & ~is_first & ~bad)).size:
        report(
            f"In {len(broken):,} rows the next observation differs from that of the following "
            f"step, first at {places.of(rows[broken[0] - 1])}. Each step's own observation is "
            "used. Check the order of the rows and the ends of episodes."
        )
    rows, starts = rows[~bad], np.flatnonzero(is_first[~bad])
    return _as_first_logged(EpisodeIndex(rows, np.append(starts, len(rows))))


def _check_seams(
    rows: np.ndarray,
    is_first: np.ndarray,
    places: RowOrigins,
    is_marked: bool,
    report: Callable[[str], None],
) -> None:
    """Where nothing proves that an episode goes on in the next file. With no marks, none does."""
    seams = np.flatnonzero(np.diff(np.searchsorted(places.source_starts(), rows, "right"))) + 1
    if not is_marked:
        is_first[seams] = True
    elif len(seams := seams[~is_first[seams]]):
        report(
            f"{len(seams):,} episodes are taken to go on in another file, the first at "
            f"{places.of(rows[seams[0]])}. If they do not, give each its own id."
        )


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def _sort_by_step(rows: np.ndarray, is_first: np.ndarray, t: np.ndarray) -> None:
    """Except in a group where a step comes twice, whose id may have been used again."""
    if not ((t[rows[1:]] < t[rows[:-1]]) & ~is_first[1:]).any():
        return
    group = is_first.cumsum()
    in_order = rows[np.lexsort((t[rows], group))]
    twice = (t[in_order[1:]] == t[in_order[:-1]]) & ~is_first[1:]
    sortable = ~np.isin(group, group[1:][twice])
    rows[sortable] = in_order[sortable]


def _check_steps(
    rows: np.ndarray,
    is_first: np.ndarray,
    columns: dict[str, Tree],
    has_ids: bool,
    places: RowOrigins,
    report: Callable[[str], None],
) -> None:
    t, good = columns["t"][rows].astype(np.float64), ~columns["bad"][rows]
    inside, gaps = ~is_first[1:] & good[1:] & good[:-1], np.diff(t)
    restarts = np.flatnonzero(inside & (gaps <= 0)) + 1
    for position in restarts[t[restarts] != t.min()] if has_ids else ():
        raise DataError(
            f"{places.of(rows[position])}: step {t[position]:g} comes twice or out of order in its "
            "episode. Remove the duplicate row, or give each episode and agent its own id."
        )
    is_first[restarts] = True
    skips = np.flatnonzero(inside & (gaps > 1)) + 1
    # Agents that take turns, and clocks, skip steps as a rule.
    if len(skips) and 2 * len(skips) < inside.sum() and columns["agent"].max() <= 0:
        report(
            f"Steps are missing at {len(skips):,} places, the first before "
            f"{places.of(rows[skips[0]])}. Their rewards are not in the returns."
        )


def _breaks(columns: dict[str, Tree], rows: np.ndarray) -> np.ndarray:
    """Whether each row's observation is other than the previous row's next one."""
    broken = np.zeros(len(rows), bool)
    for keys, following in trees.arrays_of(columns.get("next_obs")):
        own = trees.find(columns["obs"], keys)
        step = max(_BLOCK * 32 // max(own[0].size, 32), 1)
        for first in range(1, len(rows), step):
            now = rows[first : first + step]
            before = rows[first - 1 : first - 1 + len(now)]
            a, b = trees.by_row(following[before]), trees.by_row(own[now])
            if (differ := np.flatnonzero((a != b).any(1) & columns["has_next"][before])).size:
                broken[first + differ] |= ~np.isclose(a[differ], b[differ], 1e-5, 1e-6).all(1)
    return broken


def _without_copies(
    rows: np.ndarray, is_first: np.ndarray, columns: dict[str, Tree], ended: np.ndarray
) -> np.ndarray:
    """False for each stretch of an episode that is told again, as far or further, elsewhere."""
    restarts = _breaks(columns, rows)
    restarts[1:] |= ended[rows[:-1]]
    if "t" in columns:
        restarts[1:] = columns["t"][rows[1:]] <= columns["t"][rows[:-1]]
    keep, bounds = np.ones(len(rows), bool), np.append(np.flatnonzero(is_first), len(rows))
    compared = [
        x for role in ("obs", "action", "reward", "t") for x in trees.arrays_of(columns.get(role))
    ]
    for group in np.unique(is_first.cumsum()[restarts & ~is_first]) - 1:
        first, end = bounds[group : group + 2]
        cuts = [first, *(first + 1 + np.flatnonzero(restarts[first + 1 : end])), end]
        longest, *others = sorted(pairwise(cuts), key=lambda x: x[0] - x[1])
        for start, stop in others:
            told, again = rows[longest[0] :][: stop - start], rows[start:stop]
            if all(np.array_equal(array[told], array[again]) for _, array in compared):
                keep[start:stop] = False
    return keep


def _as_first_logged(order: EpisodeIndex) -> EpisodeIndex:
    firsts = order.rows[order.starts[:-1]]
    if (np.diff(firsts) > 0).all():
        return order
    by_first = np.argsort(firsts)
    lengths = np.diff(order.starts)[by_first]
    return EpisodeIndex(
        order.rows[spans(order.starts[by_first], lengths)], np.append(0, lengths.cumsum())
    )
