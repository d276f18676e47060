"""A log as one policy learns from it: prepared once, and read back a window at a time."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from maskrl.buffers.rollout import Rollout, pack_masks, packed_if_sound
from maskrl.data import trees
from maskrl.data.durations import durations_of
from maskrl.data.ordering import spans
from maskrl.data.spill_array import SpillArray
from maskrl.data.table import StepTable, blocks
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import IllegalAction, ObsBatch
from maskrl.errors import DataError
from maskrl.policy.model import Model
from maskrl.spec.rows import widened

# The limits on one window.
_MAX_ROWS = 2**16
_MAX_VALUES = 2**24
_MAX_ROWS_WITH_MEMORY = 2**14
"""Recurrent states are computed when a window begins, and go stale as it is learnt from."""


class OfflineBuffer:
    """One policy's logged decisions as features and legal sets, on disk if they are many.

    Rules are asked here, and never again. Rows are in the order of their episodes, and are served
    in windows: rollouts made of whole segments. A segment is an episode, or a window's worth of a
    longer one.
    """

    def __init__(
        self,
        tables: Sequence[StepTable],
        model: Model,
        is_held_out: np.ndarray,
        keeps_masks: bool = False,
    ) -> None:
        """`is_held_out` says for each episode whether it is kept for validation."""
        self._model = model
        self._keeps_masks = keeps_masks
        self.has_rewards = all("reward" in table.columns for table in tables)
        self._columns = self._prepare(tables)
        self._places = [(table.places, table.order.rows) for table in tables]
        self._legal = LegalSets.from_arrays(
            model.spec.actions,
            starts=self._columns["starts"],
            counts=self._columns["counts"],
            words=self._columns["words"],
            bounds=self._columns.get("bounds"),
        )
        self._is_terminated = np.concatenate(
            [table.columns["terminated"][table.last_rows] for table in tables]
        )

        width = self._columns["features"].shape[1]
        values_per_row = width + 8 * (len(self._legal.words) // self._legal.rows) + 1
        if keeps_masks:
            values_per_row += self._columns["masks"].shape[1] // 4
        max_rows = _MAX_ROWS_WITH_MEMORY if model.network.rnn_state_size else _MAX_ROWS
        self._window_size = min(max(_MAX_VALUES // values_per_row, 256), max_rows)
        self._cut_into_segments(np.concatenate([table.lengths for table in tables]))

        self.training = np.flatnonzero(~is_held_out[self._episodes])
        self.validation = np.flatnonzero(is_held_out[self._episodes])
        """The segments to learn from, and those that are held out."""
        self.training_steps = int(self._lengths[self.training].sum())

    @cached_property
    def checksum(self) -> int:
        """A number that tells whether a resumed run has the same decisions, split the same way."""
        arrays = {
            **self._columns,
            "words": self._legal.words[: self._legal.starts[-1]],  # Without their spare room.
            "is_terminated": self._is_terminated,
            "lengths": self._lengths.astype(np.int64),
            "validation": self.validation.astype(np.int64),
        }
        checksum = 0
        for name in sorted(arrays):
            checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).ravel().data, checksum)
        return checksum

    def windows(self, segments: np.ndarray) -> Iterator[Rollout]:
        """Yield these segments in this order. The last window is about as large as the others."""
        if not len(segments):
            return
        ends = self._lengths[segments].cumsum()
        window_count = _divide_up(ends[-1], self._window_size)
        window_of = (ends - 1) * window_count // ends[-1]
        for in_window in np.split(segments, np.flatnonzero(np.diff(window_of)) + 1):
            yield self._window(in_window)

    def _cut_into_segments(self, episode_lengths: np.ndarray) -> None:
        size = self._window_size
        counts = _divide_up(episode_lengths, size)
        self._episodes = np.repeat(np.arange(len(episode_lengths)), counts)
        rows_before = spans(np.zeros(len(episode_lengths), np.int64), counts) * size
        rows_left = episode_lengths[self._episodes] - rows_before
        episode_starts = episode_lengths.cumsum() - episode_lengths
        self._starts = episode_starts[self._episodes] + rows_before
        self._lengths = np.minimum(rows_left, size)
        self._ends_episode = rows_left <= size

    def _window(self, segments: np.ndarray) -> Rollout:
        columns = self._columns
        lengths = self._lengths[segments]
        rows = spans(self._starts[segments], lengths)
        last_rows = lengths.cumsum() - 1
        dones = np.zeros(len(rows), bool)
        dones[last_rows] = True

        episodes = self._episodes[segments]
        goes_on = ~self._ends_episode[segments]
        next_features = columns["final_features"][episodes]
        next_rows = rows[last_rows[goes_on]] + 1
        next_features[goes_on] = columns["features"][next_rows]
        bootstraps = goes_on | ~self._is_terminated[episodes]
        window = Rollout(
            slots=np.zeros(len(rows), np.int64),
            features=columns["features"].take(rows, 0),
            legal=self._legal.take(rows),
            discrete=columns["discrete"].take(rows, 0),
            continuous=columns["continuous"].take(rows, 0),
            log_probs=np.zeros(0, np.float32),
            rewards=columns["rewards"][rows],
            durations=columns["durations"][rows] if "durations" in columns else None,
            dones=dones,
            bootstrap_rows=last_rows[bootstraps],
            bootstrap_features=next_features[bootstraps],
            locate=lambda position: self._place_of(rows[position]),
        )
        if self._keeps_masks:
            next_masks = columns["final_masks"][episodes]
            next_masks[goes_on] = columns["masks"][next_rows]
            window.masks = columns["masks"].take(rows, 0)
            window.bootstrap_masks = next_masks[bootstraps]
            window.is_bootstrap_known = (goes_on | columns["has_final"][episodes])[bootstraps]
        return window

    def _place_of(self, row: int) -> str:
        """Return where in the log one of this buffer's rows came from."""
        for places, table_rows in self._places:
            if row < len(table_rows):
                return places.of(table_rows[row])
            row -= len(table_rows)
        raise IndexError(row)

    def _prepare(self, tables: Sequence[StepTable]) -> dict[str, np.ndarray]:
        """Turn the tables into columns, a block of rows at a time."""
        spec = self._model.spec
        columns = defaultdict[str, SpillArray](SpillArray)
        columns["starts"].append(np.zeros(1, np.int64))
        width = max(table.width(spec) for table in tables)
        for table in tables:
            if spec.structure.duration is not None:
                columns["durations"].append(durations_of(table, spec.structure.duration))
            for rows in blocks(table.order.rows, spec, width):
                block = self._prepare_block(table, rows, first_word=columns["words"].rows)
                block["features"] = widened(block["features"], width)
                for name, values in block.items():
                    columns[name].append(values)
            for rows in blocks(table.last_rows, spec, width):
                features, flat_mask, is_known = final_states(table, self._model, rows)
                columns["final_features"].append(widened(features, width))
                if self._keeps_masks:
                    columns["final_masks"].append(packed_if_sound(spec, flat_mask))
                    columns["has_final"].append(is_known)
        return {name: column.finish() for name, column in columns.items()}

    def _prepare_block(
        self, table: StepTable, rows: np.ndarray, first_word: int
    ) -> dict[str, np.ndarray]:
        """Check these rows, and find what was legal along their actions."""
        spec = self._model.spec
        locate = partial(_place, table, rows)
        flat_mask = table.flat_mask(spec, rows)
        features = table.features(spec, rows, flat_mask)
        self._model.normalizer.apply(features, locate)
        discrete, continuous = table.actions(spec, rows)
        is_outside = (discrete < 0).any(1)
        if is_outside.any():
            raise _illegal(table, rows[is_outside.argmax()], f"is not in {spec.actions.space}")

        has_rule_functions = any(map(callable, spec.structure.rules))
        observations = [table.raw_observation(row) for row in rows] if has_rule_functions else ()
        repair = partial(
            spec.mask_validator.repair,
            on_empty_mask=spec.on_empty_mask,
            name=table.names["mask"],
            remedy=". Correct the row, or pass the rule under which that part is unused.",
        )
        obs = ObsBatch(spec, features, flat_mask, observations, repair, locate)
        try:
            legal, discrete, continuous, _ = obs.follow(discrete, continuous)
        except IllegalAction as illegal:
            fault = f"has a value of {spec.actions.part_name(illegal.part)} that is not legal there"
            raise _illegal(table, rows[illegal.row], fault) from None

        block = {
            "features": features,
            "discrete": discrete,
            "continuous": continuous,
            "rewards": table.rewards(rows),
            "counts": legal.counts,
            "starts": legal.starts[1:] + first_word,
            "words": legal.words[: legal.starts[-1]].copy(),
        }
        if self._keeps_masks:
            block["masks"] = pack_masks(flat_mask)
        if legal.bounds is not None:
            block["bounds"] = legal.bounds
        return block


class FinalStates(NamedTuple):
    """What follows some last steps of episodes."""

    features: np.ndarray
    flat_mask: np.ndarray
    """Zeros where the log does not say what was legal."""
    is_known: np.ndarray
    """False after termination, and where the log lacks it. The step's own features stand in."""


def final_states(table: StepTable, model: Model, rows: np.ndarray) -> FinalStates:
    spec = model.spec
    features = table.features(spec, rows, table.flat_mask(spec, rows))
    is_known = table.columns["has_next"][rows] & ~table.columns["terminated"][rows]
    next_mask = np.zeros((len(rows), spec.mask_parser.width), np.float32)
    next_mask[is_known] = table.next_flat_mask(spec, rows[is_known])
    if spec.features_need_mask:
        is_known &= next_mask.any(1)
    if is_known.any():
        flat_mask = next_mask[is_known]
        features[is_known] = table.features(spec, rows[is_known], flat_mask, "next_obs")
        next_mask[is_known] = flat_mask
        model.normalizer.apply(features, lambda row: f"after {_place(table, rows, row)}")
    return FinalStates(features, next_mask, is_known)


def _divide_up(dividend: np.ndarray, divisor: int) -> np.ndarray:
    return (dividend + divisor - 1) // divisor


def _place(table: StepTable, rows: np.ndarray, position: int) -> str:
    return table.places.of(rows[position])


def _illegal(table: StepTable, row: int, fault: str) -> DataError:
    action = trees.map_arrays(table.columns["action"], lambda _, array: array[row].tolist())
    return DataError(
        f"{table.places.of(row)}, column {table.names['action']}: the action {action} {fault}. "
        "Correct the row, or pass the mask settings and rules that the log was made under."
    )
