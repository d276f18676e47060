"""Writing episodes as the Parquet that docs/formats.md describes."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from gymnasium import Space

from maskrl._version import __version__
from maskrl.data import trees
from maskrl.data.durations import RECORDED
from maskrl.data.formats.arrow_file import HEADER_KEY
from maskrl.errors import DataError, SpaceError
from maskrl.files import writing
from maskrl.spec import spaces
from maskrl.spec.features import FeatureSpec
from maskrl.spec.sets.declarations import unbounded_sets
from maskrl.spec.sets.row_set import RowSet
from maskrl.spec.spaces import Keys, children, label, leaves, pick, shaped
from maskrl.spec.spec import PolicySpec

_GROUP_BYTES = 2**25
"""The memory that waiting episodes may take before they are written as a row group."""
_ARRAY_OVERHEAD = 200
"""The bytes that a small array takes beside its data, roughly."""

Leaves = list[np.ndarray]
"""One value of a space, as an array for each of its leaves, and then two for each of its sets."""


class SpaceColumn:
    """The converter from values of one space to `Leaves`, and from many of those to Arrow."""

    def __init__(
        self, space: Space, name: str, skip: Collection[Keys] = (), padded: Collection[Keys] = ()
    ) -> None:
        """Leave out the nodes at `skip`, unless nothing else is there.

        The leaves at `padded` may hold anything in their padding, and a log only what is finite.
        """
        self._padded = padded
        self._space = space
        self._name = name
        self.sets = list(unbounded_sets(space, skip))
        self._leaves = dict(leaves(space, name, [*skip, *(x.keys for x in self.sets)]))
        if not (self._leaves or self.sets):
            self._leaves = dict(leaves(space, name))

    def copy(self, value: Any) -> Leaves:
        """Copy a value's leaves in their spaces' dtypes, refusing whole numbers that change."""
        copies = []
        for keys, leaf in self._leaves.items():
            node = pick(value, keys, self._name)
            name = label(self._name, keys)
            array = shaped(node, leaf.shape, name)
            copy = array.astype(leaf.dtype)
            if array.dtype != leaf.dtype and leaf.dtype.kind != "f" and (copy != array).any():
                raise SpaceError(
                    f"{name} is {array}, which does not fit {leaf}. Correct its space."
                )
            copies.append(np.nan_to_num(copy, posinf=0, neginf=0) if keys in self._padded else copy)
        for member in self.sets:
            tables = member.read(pick(value, member.keys, self._name))
            copies += [table.astype(np.float32) for table in tables]
        return copies

    def to_arrow(self, rows: list[Leaves]) -> pa.Array:
        arrays = {}
        for index, (keys, leaf) in enumerate(self._leaves.items()):
            array = np.array([row[index] for row in rows], leaf.dtype)
            arrays[keys] = _as_lists(array.reshape(len(rows), *leaf.shape))
        for index, member in enumerate(self.sets):
            first = len(self._leaves) + 2 * index
            arrays[member.keys] = _set_to_arrow(member, [row[first : first + 2] for row in rows])
        return _as_structs(self._space, arrays)


@dataclass
class Trajectory:
    """One agent's episode while it is being recorded. Each list has an item a step."""

    agent: str | None
    observations: list[Leaves] = field(default_factory=list)
    actions: list[Leaves] = field(default_factory=list)
    flat_mask: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    durations: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """NaN where the player does not tell."""
    final: Leaves | None = None
    """The observation after the last action, if there is one."""
    final_mask: np.ndarray | None = None
    """What was legal there, if the episode was truncated."""
    terminated: bool = False
    episode: int = 0
    seed: int | None = None


class Writer:
    """The writer of one policy's file. Whole episodes go in, and row groups go out."""

    def __init__(
        self,
        path: Path,
        policy: str | None,
        spec: PolicySpec,
        observation_space: Space,
        action_space: Space,
        duration: str | None,
        has_log_probs: bool,
        max_steps: int | None,
    ) -> None:
        """`max_steps` is the length at which episodes are truncated, if that is known."""
        observation_space = spaces.storable(observation_space, spec.ignored)
        source = spec.source
        mask_keys = [source.keys] if source.place == "obs" else []
        self.observations = SpaceColumn(observation_space, "obs", mask_keys, spec.hidden_keys)
        self.actions = SpaceColumn(action_space, "action")
        self._path = path
        self._has_masks = source.masked
        self._has_log_probs = has_log_probs
        self._has_agents = policy is not None
        self._header: dict[str, Any] = {
            "format": 2 if self.observations.sets or duration is not None else 1,
            "written_by": __version__,
            "policy": policy,
            "observation_space": spaces.to_json(observation_space),
            "action_space": spaces.to_json(action_space),
            "mask": source.to_json(),
            "binary_mask": spec.binary_mask,
            "structure": spec.structure.to_json(),
        }
        if duration is not None:
            self._header["duration"] = duration
        if max_steps is not None:
            self._header["max_steps"] = max_steps
        if spec.sets is not None:
            self._header["has_sets"] = True
        if spec.joint.trained_axes:
            self._header["axes"] = spec.joint.trained_axes
        self._file: Any = None
        self._waiting: list[Trajectory] = []
        self._waiting_bytes = 0

    def add(self, trajectory: Trajectory) -> None:
        self._waiting.append(trajectory)
        first_step = [*trajectory.observations[0], *trajectory.actions[0], trajectory.flat_mask[0]]
        step_bytes = sum(array.nbytes + _ARRAY_OVERHEAD for array in first_step)
        self._waiting_bytes += len(trajectory.rewards) * step_bytes
        if self._waiting_bytes > _GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write the waiting episodes as a row group."""
        if not self._waiting:
            return
        table = pa.table(self._columns(), metadata={HEADER_KEY: json.dumps(self._header)})
        with writing(self._path, DataError):
            if self._file is None:
                self._file = pyarrow.parquet.ParquetWriter(
                    self._path, table.schema, compression="zstd"
                )
            self._file.write_table(table)
        self._waiting = []
        self._waiting_bytes = 0

    def close(self) -> None:
        """Close the file, without writing the episodes that still wait."""
        if self._file is not None:
            with writing(self._path, DataError):
                self._file.close()

    def _columns(self) -> dict[str, Any]:
        """Return the waiting episodes as columns, with a row a step."""
        waiting = self._waiting
        lengths = np.array([len(x.rewards) for x in waiting])
        owners = np.repeat(np.arange(len(waiting)), lengths)  # The episode of each row.
        t = np.concatenate([np.arange(length) for length in lengths])
        is_last = t == lengths[owners] - 1
        terminated = np.array([x.terminated for x in waiting])[owners]

        columns = {
            "episode": pa.array([x.episode for x in waiting], pa.int64()).take(owners),
            "seed": pa.array([x.seed for x in waiting], pa.int64()).take(owners),
            "t": t,
        }
        if self._has_agents:
            columns["agent"] = pa.array([x.agent for x in waiting], pa.string()).take(owners)
        columns["obs"] = self.observations.to_arrow([y for x in waiting for y in x.observations])
        if self._has_masks:
            columns["action_mask"] = _as_lists(np.array([y for x in waiting for y in x.flat_mask]))
        columns["action"] = self.actions.to_arrow([y for x in waiting for y in x.actions])
        if self._has_log_probs:
            columns["action_logp"] = np.array([y for x in waiting for y in x.log_probs], np.float64)
        columns["reward"] = np.array([y for x in waiting for y in x.rewards], np.float64)
        if "duration" in self._header:
            columns[RECORDED] = np.array([y for x in waiting for y in x.durations], np.float64)
        columns["terminated"] = is_last & terminated
        columns["truncated"] = is_last & ~terminated
        finals = self.observations.to_arrow([x.final for x in waiting if x.final])
        has_final = np.array([x.final is not None for x in waiting])
        columns["next_obs"] = _in_last_rows(finals, has_final, owners, is_last)
        if self._has_masks:
            masks = [x.final_mask for x in waiting if x.final_mask is not None]
            finals = _as_lists(np.array(masks, np.int8).reshape(-1, len(waiting[0].flat_mask[0])))
            has_final = np.array([x.final_mask is not None for x in waiting])
            columns["next_action_mask"] = _in_last_rows(finals, has_final, owners, is_last)
        return columns


def _in_last_rows(
    values: pa.Array, has_value: np.ndarray, owners: np.ndarray, is_last: np.ndarray
) -> pa.Array:
    """Return a column that is null except in the last row of each episode that `has_value`."""
    indices = has_value.cumsum()[owners] - 1
    return values.take(pa.array(indices, mask=~(is_last & has_value[owners])))


def is_recording(path: Path) -> bool:
    """Return whether a `Writer` wrote this file."""
    try:
        return HEADER_KEY in (pyarrow.parquet.read_schema(path).metadata or {})
    except (OSError, pa.ArrowException):
        return False


def _set_to_arrow(member: RowSet, values: list[Leaves]) -> pa.Array:
    """Return a list of rows for each step, or for a graph a struct as `GraphInstance` has it."""

    def lists_of(index: int, width: int, convert: Callable[[np.ndarray], Any]) -> pa.Array:
        tables = [np.empty((0, width), np.float32), *(value[index] for value in values)]
        offsets = np.cumsum(list(map(len, tables)))
        return pa.LargeListArray.from_arrays(offsets, convert(np.concatenate(tables)))

    rows = lists_of(0, member.row.width, partial(_rows_to_arrow, member.row))
    edge = member.edge
    if edge is None:
        return rows
    fields = {"nodes": rows}
    if edge.width:
        fields["edges"] = lists_of(1, 2 + edge.width, lambda x: _rows_to_arrow(edge, x[:, 2:]))
    fields["edge_links"] = lists_of(1, 2 + edge.width, lambda x: _as_lists(x[:, :2].astype(int)))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _rows_to_arrow(layout: FeatureSpec, rows: np.ndarray) -> pa.Array | None:
    arrays = {keys: _as_lists(array) for keys, array in trees.arrays_of(layout.unpack(rows))}
    return _as_structs(layout.space, arrays)


def _as_structs(space: Space, arrays: dict[Keys, pa.Array], keys: Keys = ()) -> pa.Array | None:
    """Nest the leaves' arrays like the space, or return None for a branch that has none."""
    if keys in arrays:
        return arrays[keys]
    fields = {}
    for key, subspace in (children(space) or {}).items():
        child = _as_structs(subspace, arrays, (*keys, key))
        if child is not None:
            fields[str(key)] = child
    return pa.StructArray.from_arrays(list(fields.values()), list(fields)) if fields else None


def _as_lists(array: np.ndarray) -> pa.Array:
    """Convert an array to a column with a level of lists for each axis after the first."""
    column = pa.array(array.ravel())
    for axis in reversed(range(1, array.ndim)):
        offsets = np.arange(int(np.prod(array.shape[:axis])) + 1) * array.shape[axis]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column
