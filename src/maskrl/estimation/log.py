"""`Log`: one agent's logged episodes as the estimators read them, with what ends each."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from maskrl.buffers.offline import final_states
from maskrl.buffers.rollout import pack_masks
from maskrl.data.ordering import spans
from maskrl.data.table import StepTable, blocks
from maskrl.engine.obs_batch import ObsBatch
from maskrl.errors import DataError
from maskrl.policy.model import Model

TERMINAL = -1
"""What follows the step that ends an episode for good."""
UNKNOWN = -2
"""What follows a step where the log stops without saying what came next."""

LONGEST_EPISODE = 10_000
_MIN_PILE_UP = 3
"""This many episodes of just the longest length, and this many times more than are one step
shorter, show a time limit."""


class StateBlock(NamedTuple):
    """Some of a log's states."""

    indices: np.ndarray
    obs: ObsBatch
    table_rows: np.ndarray
    role: str
    """The column that they are from: "obs" or "next_obs"."""


class Log:
    """A table's steps in the order of their episodes.

    A *state* is what was observed before a step, under that step's number, or after the last step
    of an episode that was cut short. Those come after the others.

    Attributes:
        time_limit: The length at which episodes are cut, if one is given or shows in the log.
        horizon: How many steps of an episode count: the time limit, or else more than any has.
        is_whole: For each episode, whether the log has it to its end or to the horizon.
        following: For each step, the state after it, or `TERMINAL`, or `UNKNOWN`.
    """

    def __init__(self, table: StepTable, model: Model, max_steps: int | None) -> None:
        self.table = table
        self.spec = model.spec
        self.lengths = table.lengths
        self.starts = table.order.starts[:-1]
        self.episodes = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.times = spans(np.zeros_like(self.lengths), self.lengths)
        self.rewards = table.rewards(table.order.rows)
        self.discrete, self.continuous = table.actions(self.spec, table.order.rows)

        self.time_limit = max_steps or _time_limit_shown_by(table)
        self.horizon = self.time_limit or min(3 * int(self.lengths.max()), LONGEST_EPISODE)
        if max(self.horizon, min(self.lengths.max(), max_steps or np.inf)) > LONGEST_EPISODE:
            raise DataError(
                f"estimate takes episodes of up to {LONGEST_EPISODE:,} steps. Cut the log into "
                "shorter ones, such as days, or value only their beginning with max_steps=."
            )
        at_a_limit = _is_at_a_limit(table)
        has_ended = table.columns["terminated"] | table.columns["truncated"]
        has_ended = has_ended[table.last_rows] & ~at_a_limit
        self.is_whole = has_ended | (self.lengths >= self.horizon)
        self._link_steps(model, is_cut_short=~has_ended | (self.lengths == self.time_limit))

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def state_count(self) -> int:
        return len(self) + len(self._final_rows)

    @property
    def counts(self) -> np.ndarray:
        """Whether each step is part of a return: in a whole episode, and within the horizon."""
        return self.is_whole[self.episodes] & (self.times < self.horizon)

    @property
    def returns(self) -> np.ndarray:
        """The return of each whole episode."""
        return self.sum_by_episode(self.rewards * self.counts)[self.is_whole]

    @property
    def is_cut_off(self) -> np.ndarray:
        """Whether each step is known not to end its episode, although what follows is not."""
        return (self.following == UNKNOWN) & ~self.is_whole[self.episodes]

    @property
    def is_often_clipped(self) -> bool:
        """Whether continuous actions pile up on their bounds, where they have no density."""
        actions = self.spec.actions
        shares = [
            np.isclose(self.continuous[:, [column]], actions.stored_range(column)).any(1).mean()
            for column in np.flatnonzero(~actions.squashed).tolist()
        ]
        return max(shares, default=0) > 0.01

    def sum_by_episode(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)

    def state_blocks(self) -> Iterator[StateBlock]:
        """Yield every state once, in order."""
        spec = self.spec
        has_rule_functions = any(map(callable, spec.structure.rules))
        first = 0
        for role, rows, features, packed_masks in self._read_states:
            flat_mask = np.unpackbits(packed_masks, 1, spec.mask_parser.width).astype(np.float32)
            raw = [self.table.raw_observation(row, role) for row in rows if has_rule_functions]
            locate = partial(self._place_of, rows)
            obs = ObsBatch(spec, features, flat_mask, raw, spec.repair_mask, locate)
            yield StateBlock(first + np.arange(len(rows)), obs, rows, role)
            first += len(rows)

    @cached_property
    def _read_states(self) -> list[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """The column, the rows, the features and the packed masks of each block."""
        table = self.table
        spec = self.spec
        read = []
        for role, all_rows in [("obs", table.order.rows), ("next_obs", self._final_rows)]:
            for rows in blocks(all_rows, spec, table.width(spec)):
                flat_mask = (table.flat_mask if role == "obs" else table.next_flat_mask)(spec, rows)
                features = table.features(spec, rows, flat_mask, role)
                read.append((role, rows, features, pack_masks(flat_mask)))
        return read

    def _place_of(self, rows: np.ndarray, position: int) -> str:
        return self.table.places.of(rows[position])

    def _link_steps(self, model: Model, is_cut_short: np.ndarray) -> None:
        """Settle what follows each step.

        An episode that is truncated for any reason but the time limit is over, as in `evaluate`.
        One that ends just at the limit may be over or not, whatever its flags say.
        """
        table = self.table
        last_steps = self.starts + self.lengths - 1
        self.following = np.arange(len(self)) + 1
        self.following[last_steps] = np.where(is_cut_short, UNKNOWN, TERMINAL)

        if "terminated" not in table.names:  # "done" does not say why.
            never = np.zeros_like(table.columns["terminated"])
            table = replace(table, columns=table.columns | {"terminated": never})
        is_usable = [np.zeros(0, bool)]
        for rows in blocks(table.last_rows[is_cut_short], self.spec, table.width(self.spec)):
            final = final_states(table, model, rows)
            is_usable.append(final.is_known & (final.flat_mask.any(1) | (not final.flat_mask.size)))
        self.cut_steps = last_steps[is_cut_short][np.concatenate(is_usable)]
        """The step before each of the states that come last."""
        self.following[self.cut_steps] = len(self) + np.arange(len(self.cut_steps))
        self._final_rows = table.order.rows[self.cut_steps]


def _is_at_a_limit(table: StepTable) -> np.ndarray:
    """Say which episodes a time limit has truncated: the longest, and any that pile up."""
    lengths = table.lengths
    is_truncated = (table.columns["truncated"] & ~table.columns["terminated"])[table.last_rows]
    counts = np.bincount(lengths, is_truncated)
    is_limit = counts >= _MIN_PILE_UP * np.maximum(np.roll(counts, 1) + np.roll(counts, -1), 1)
    is_limit[-1] = True
    return is_truncated & is_limit[lengths]


def is_fragment(table: StepTable) -> np.ndarray:
    """Say which episodes begin midway: after a row that was left out, or at a later `t`."""
    columns = table.columns
    firsts = table.order.rows[table.order.starts[:-1]]
    before = firsts - 1
    has_ended = columns["terminated"][before] | columns["truncated"][before]
    is_same_episode = (columns["episode"][before] == columns["episode"][firsts]) & ~has_ended
    follows_gap = (columns["bad"][before] | columns["after_gap"][firsts]) & is_same_episode
    follows_gap &= firsts > 0
    if "t" not in columns:
        return follows_gap
    times, counts = np.unique(columns["t"][firsts], return_counts=True)
    is_counted = times[0] in (0, 1) and counts[0] > 0.2 * len(firsts)  # Else it is a clock.
    return follows_gap | (is_counted & (columns["t"][firsts] > max(times[0], 1)))


def _time_limit_shown_by(table: StepTable) -> int | None:
    """Return the longest episodes' length if they were truncated, or if they pile up there."""
    lengths = table.lengths
    longest = int(lengths.max())
    is_longest = lengths == longest
    is_truncated = table.columns["truncated"][table.last_rows]
    pile_up = _MIN_PILE_UP * max(int((lengths == longest - 1).sum()), 1)
    is_only_truncation = is_truncated.any() and is_longest[is_truncated].all()
    has_no_ends = not (is_truncated | table.columns["terminated"][table.last_rows]).any()
    return longest if is_only_truncation or has_no_ends or is_longest.sum() >= pile_up else None


def logged_log_probs(log: Log) -> np.ndarray | None:
    """Return the log-probability that the log gives each action. None if some episodes have none.

    Raises:
        DataError: If one is missing, or is no probability.
    """
    table = log.table
    rows = table.order.rows
    is_density = log.spec.actions.continuous_count > 0
    for role in ("log_prob", "propensity"):
        if role not in table.columns:
            continue
        values = table.columns[role][rows]
        missing = log.sum_by_episode(np.isnan(values).astype(np.int64))
        if missing.any() and ((missing == 0) | (missing == log.lengths)).all():
            continue  # As when a controller's recording is read with a policy's.
        with np.errstate(all="ignore"):
            log_probs = values if role == "log_prob" else np.log(values)
        is_valid = np.isfinite(log_probs) & (is_density | (log_probs <= 1e-5))
        if not is_valid.all():
            row = int(is_valid.argmin())
            shown = "missing or NaN" if np.isnan(values[row]) else f"{values[row]:g}"
            what = "log-probability" if role == "log_prob" else "probability"
            raise DataError(
                f"the action's {what} is {shown}. A probability is above 0 and at most 1. Correct "
                "it, or leave the column out, and the logging policy is fitted."
            )._at(f"{table.places.of(rows[row])}, column {table.names[role]}")
        return log_probs
    return None
