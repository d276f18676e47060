"""A log as one policy learns from it: prepared once, and read back a window at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from maskrl.data import trees
from maskrl.data.ordering import spans
from maskrl.data.spill_array import SpillArray
from maskrl.data.table import StepTable, blocks
from maskrl.engine.legal_sets import LegalSets
from maskrl.errors import DataError
from maskrl.policy.acting import ObsBatch
from maskrl.policy.model import Model
from maskrl.rollout.rollout import Rollout

_MOST_ROWS, _MOST_VALUES = 2**16, 2**24
"""In one window."""
_MOST_ROWS_WITH_MEMORY = 2**14
"""Memories are computed when a window begins, and go stale as it is learnt from."""


class Examples:
    """Rows are in the order of their episodes. A piece is an episode, or a window's worth of a
    longer one. Rules are asked here, and never again."""

    def __init__(self, tables: Sequence[StepTable], model: Model) -> None:
        self._model, self._spools = model, defaultdict[str, SpillArray](SpillArray)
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
        most = _MOST_ROWS_WITH_MEMORY if model.network.rnn_state_size else _MOST_ROWS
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
        finals, is_truncated = own["final"][episodes], goes_on | ~self._terminated[episodes]
        finals[goes_on] = own["features"][rows[lasts[goes_on]] + 1]
        return Rollout(
            np.zeros(len(rows), np.int64),
            own["features"].take(rows, 0),
            self._legal.take(rows),
            own["discrete"].take(rows, 0),
            own["continuous"].take(rows, 0),
            log_probs=np.zeros(0, np.float32),
            rewards=own["rewards"][rows],
            ended=ended,
            bootstrap_rows=lasts[is_truncated],
            bootstrap_features=finals[is_truncated],
            rnn_states=None,
            bootstrap_rnn_states=None,
            episodes=[],
            empty_masks=0,
        )

    def _prepare(self, table: StepTable, rows: np.ndarray) -> None:
        spec, locate = self._model.spec, partial(_place, table, rows)
        flat_mask = table.flat_mask(spec, rows)
        features = table.features(spec, rows, flat_mask)
        self._model.normalizer.apply(features, locate)
        discrete, continuous = table.actions(spec, rows)
        for row in np.flatnonzero((discrete < 0).any(1)):
            raise _illegal(table, rows[row], f"is not in {spec.actions.space}")
        is_asked = any(map(callable, spec.structure.rules))
        observations = [table.raw_observation(row) for row in rows] if is_asked else ()
        repair = partial(
            spec.mask_validator.repair,
            on_empty_mask=spec.on_empty_mask,
            name=table.names["mask"],
            remedy=". Correct the row, or pass the rule under which that part is unused.",
        )
        obs_batch = ObsBatch(spec, features, flat_mask, observations, repair, locate)
        legal = LegalSets(spec.actions, len(rows))
        if spec.constraints:
            decoding, _ = obs_batch.decoding()
            fault = decoding.follow_all(discrete, continuous)
            discrete, continuous = decoding.discrete, decoding.continuous
        else:
            legal.admit(flat_mask, repair, locate)
            allowed = np.take_along_axis(flat_mask, spec.actions.offsets[:-1] + discrete, 1)
            fault = None if allowed.all() else tuple(np.argwhere(allowed == 0)[0])
        if fault is not None:
            part = spec.actions.part_name(fault[1])
            raise _illegal(table, rows[fault[0]], f"has a value of {part} that is not legal there")
        if spec.constraints:
            legal.add(decoding)
        own = {
            "features": features,
            "discrete": discrete,
            "continuous": continuous,
            "counts": legal.counts,
        }
        own["starts"] = legal.starts[1:] + self._spools["words"].rows
        own["words"], own["rewards"] = legal.words[: legal.starts[-1]].copy(), table.rewards(rows)
        for name, block in (own | {"bounds": legal.bounds}).items():
            if block is not None:
                self._spools[name].append(block)

    def _final_features(self, table: StepTable, rows: np.ndarray) -> np.ndarray:
        """Where a log lacks what follows an episode's last step, that step stands in."""
        spec, columns = self._model.spec, table.columns
        flat_mask = table.flat_mask(spec, rows)
        features = table.features(spec, rows, flat_mask)
        known = np.flatnonzero(columns["has_next"][rows] & ~columns["terminated"][rows])
        if len(known) and not spec.features_need_mask:
            features[known] = table.features(spec, rows[known], flat_mask[known], "next_obs")
            self._model.normalizer.apply(features, lambda x: f"after {_place(table, rows, x)}")
        return features


def _place(table: StepTable, rows: np.ndarray, position: int) -> str:
    return table.places.of(rows[position])


def _illegal(table: StepTable, row: int, fault: str) -> DataError:
    action = trees.rebuilt(table.columns["action"], lambda _, array: array[row].tolist())
    return DataError(
        f"{table.places.of(row)}, column {table.names['action']}: the action {action} {fault}. "
        "Correct the row, or pass the mask settings and rules that the log was made under."
    )
