"""A log as one policy learns from it: prepared once, and read back a window at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from maskrl.collect.rollout import Rollout
from maskrl.data import trees
from maskrl.data.ordering import spans
from maskrl.data.spool import Spool
from maskrl.data.table import Table, blocks
from maskrl.errors import DataError
from maskrl.policy.acting import Situation
from maskrl.policy.legal import LegalSets
from maskrl.policy.model import Model

_MOST_ROWS, _MOST_VALUES = 2**16, 2**24
"""In one window."""
_MOST_ROWS_WITH_MEMORY = 2**14
"""Memories are computed when a window begins, and go stale as it is learnt from."""


class Examples:
    """Rows are in the order of their episodes. A piece is an episode, or a window's worth of a
    longer one. Rules are asked here, and never again."""

    def __init__(self, tables: Sequence[Table], model: Model) -> None:
        self._model, self._spools = model, defaultdict[str, Spool](Spool)
        self.has_rewards = all("reward" in table.columns for table in tables)
        self._spools["starts"].append(np.zeros(1, np.int64))
        for table in tables:
            for rows in blocks(table.order.rows, model.spec):
                self._prepare(table, rows)
            for rows in blocks(table.last_rows, model.spec):
                self._spools["final"].append(self._final_features(table, rows))
        self.columns = own = {name: spool.finish() for name, spool in self._spools.items()}
        self._legal = legal = LegalSets(model.spec.actions, 0)
        legal.starts, legal.counts, legal.words = own["starts"], own["counts"], own["words"]
        legal.bounds, legal.rows = own.get("bounds"), len(own["counts"])

        lengths = np.concatenate([table.lengths for table in tables])
        self._terminated = np.concatenate([x.columns["terminated"][x.last_rows] for x in tables])
        per_row = model.spec.width + 8 * (len(legal.words) // legal.rows) + 1
        most = _MOST_ROWS_WITH_MEMORY if model.network.state_width else _MOST_ROWS
        self._size = size = min(max(_MOST_VALUES // per_row, 256), most)
        counts = -(-lengths // size)
        self.episodes = np.repeat(np.arange(len(lengths)), counts)
        """Of each piece."""
        done = spans(np.zeros(len(lengths), np.int64), counts) * size
        left = lengths[self.episodes] - done
        self._starts = (lengths.cumsum() - lengths)[self.episodes] + done
        self.lengths, self._is_last = np.minimum(left, size), left <= size

    def windows(self, pieces: np.ndarray) -> Iterator[Rollout]:
        """These pieces in this order. The last window is not much smaller than the others."""
        if not len(pieces):
            return
        ends = self.lengths[pieces].cumsum()
        window = (ends - 1) * -(-ends[-1] // self._size) // ends[-1]
        for own in np.split(pieces, np.flatnonzero(np.diff(window)) + 1):
            yield self._window(own)

    def _window(self, pieces: np.ndarray) -> Rollout:
        own, lengths = self.columns, self.lengths[pieces]
        rows, lasts = spans(self._starts[pieces], lengths), lengths.cumsum() - 1
        ended = np.zeros(len(rows), bool)
        ended[lasts] = True
        episodes, goes_on = self.episodes[pieces], ~self._is_last[pieces]
        finals, is_cut = own["final"][episodes], goes_on | ~self._terminated[episodes]
        finals[goes_on] = own["features"][rows[lasts[goes_on]] + 1]
        return Rollout(
            np.zeros(len(rows), np.int64),
            own["features"].take(rows, 0),
            self._legal.take(rows),
            own["choices"].take(rows, 0),
            own["numbers"].take(rows, 0),
            log_probs=np.zeros(0, np.float32),
            rewards=own["rewards"][rows],
            ended=ended,
            cut_rows=lasts[is_cut],
            cut_features=finals[is_cut],
            states=None,
            cut_states=None,
            episodes=[],
            empty_masks=0,
        )

    def _prepare(self, table: Table, rows: np.ndarray) -> None:
        spec, locate = self._model.spec, partial(_place, table, rows)
        flags = table.flags(spec, rows)
        features = table.features(spec, rows, flags)
        self._model.normalizer.apply(features, locate)
        choices, numbers = table.actions(spec, rows)
        for row in np.flatnonzero((choices < 0).any(1)):
            raise _illegal(table, rows[row], f"is not in {spec.actions.space}")
        is_asked = any(map(callable, spec.structure.rules))
        observations = [table.raw_observation(row) for row in rows] if is_asked else ()
        mend = partial(
            spec.guard.mend,
            on_empty_mask=spec.on_empty_mask,
            name=table.names["mask"],
            remedy=". Correct the row, or pass the rule under which that part is unused.",
        )
        now = Situation(spec, features, flags, observations, mend, locate)
        legal = LegalSets(spec.actions, len(rows))
        if spec.narrowers:
            walk, _ = now.walk()
            fault = walk.follow_all(choices, numbers)
            choices, numbers = walk.choices, walk.numbers
        else:
            legal.admit(flags, mend, locate)
            allowed = np.take_along_axis(flags, spec.actions.offsets[:-1] + choices, 1)
            fault = None if allowed.all() else tuple(np.argwhere(allowed == 0)[0])
        if fault is not None:
            part = spec.actions.part_name(fault[1])
            raise _illegal(table, rows[fault[0]], f"has a value of {part} that is not legal there")
        if spec.narrowers:
            legal.add(walk)
        own = {"features": features, "choices": choices, "numbers": numbers, "counts": legal.counts}
        own["starts"] = legal.starts[1:] + self._spools["words"].rows
        own["words"], own["rewards"] = legal.words[: legal.starts[-1]].copy(), table.rewards(rows)
        for name, block in (own | {"bounds": legal.bounds}).items():
            if block is not None:
                self._spools[name].append(block)

    def _final_features(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Where a log lacks what follows an episode's last step, that step stands in."""
        spec, columns = self._model.spec, table.columns
        flags = table.flags(spec, rows)
        features = table.features(spec, rows, flags)
        known = np.flatnonzero(columns["has_next"][rows] & ~columns["terminated"][rows])
        if len(known) and not spec.features_need_mask:
            features[known] = table.features(spec, rows[known], flags[known], "next_obs")
            self._model.normalizer.apply(features, lambda x: f"after {_place(table, rows, x)}")
        return features


def _place(table: Table, rows: np.ndarray, position: int) -> str:
    return table.places.of(rows[position])


def _illegal(table: Table, row: int, fault: str) -> DataError:
    action = trees.rebuilt(table.columns["action"], lambda _, array: array[row].tolist())
    return DataError(
        f"{table.places.of(row)}, column {table.names['action']}: the action {action} {fault}. "
        "Correct the row, or pass the mask settings and rules that the log was made under."
    )
