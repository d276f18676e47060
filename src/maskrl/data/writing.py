"""Writing episodes as the Parquet that docs/formats.md describes."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from gymnasium import Space

from maskrl._version import __version__
from maskrl.data.formats.arrow_file import FORMAT_VERSION, HEADER_KEY
from maskrl.errors import DataError, SpaceError
from maskrl.files import writing
from maskrl.spec import spaces
from maskrl.spec.spaces import Keys, children, label, leaves, pick, shaped
from maskrl.spec.spec import PolicySpec

_GROUP_BYTES = 2**25
"""The memory that waiting episodes may take before they are written as a row group."""
_ARRAY_OVERHEAD = 200
"""The bytes that a small array takes beside its data, roughly."""

Leaves = list[np.ndarray]
"""One value of a space, as an array for each of its leaves."""


class SpaceColumn:
    """The converter from values of one space to `Leaves`, and from many of those to Arrow."""

    def __init__(self, space: Space, name: str, skip: Collection[Keys] = ()) -> None:
        """Leave out the nodes at `skip`, unless nothing else is there."""
        self._space = space
        self._name = name
        self._leaves = dict(leaves(space, name, skip)) or dict(leaves(space, name))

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
            copies.append(copy)
        return copies

    def to_arrow(self, rows: list[Leaves]) -> pa.Array:
        arrays = {}
        for index, (keys, leaf) in enumerate(self._leaves.items()):
            array = np.array([row[index] for row in rows], leaf.dtype)
            arrays[keys] = array.reshape(len(rows), *leaf.shape)
        return _as_structs(self._space, arrays)


@dataclass
class Trajectory:
    """One agent's episode while it is being recorded. Each list has an item a step."""

    agent: str | None
    observations: list[Leaves] = field(default_factory=list)
    actions: list[Leaves] = field(default_factory=list)
    flat_mask: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    final: Leaves | None = None
    """The observation after the last action, if there is one."""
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
    ) -> None:
        source = spec.source
        mask_keys = [source.keys] if source.place == "obs" else []
        self.observations = SpaceColumn(observation_space, "obs", skip=mask_keys)
        self.actions = SpaceColumn(action_space, "action")
        self._path = path
        self._has_masks = source.masked
        self._has_agents = policy is not None
        self._header = {
            "format": FORMAT_VERSION,
            "written_by": __version__,
            "policy": policy,
            "observation_space": spaces.to_json(observation_space),
            "action_space": spaces.to_json(action_space),
            "mask": source.to_json(),
            "binary_mask": spec.binary_mask,
            "structure": spec.structure.to_json(),
        }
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
        columns["reward"] = np.array([y for x in waiting for y in x.rewards], np.float64)
        columns["terminated"] = is_last & terminated
        columns["truncated"] = is_last & ~terminated
        columns["next_obs"] = self._final_observations(owners, is_last)
        return columns

    def _final_observations(self, owners: np.ndarray, is_last: np.ndarray) -> pa.Array:
        """Return a column that is null except in the last row of an episode that has one."""
        finals = self.observations.to_arrow([x.final for x in self._waiting if x.final])
        has_final = np.array([x.final is not None for x in self._waiting])
        indices = has_final.cumsum()[owners] - 1
        return finals.take(pa.array(indices, mask=~(is_last & has_final[owners])))


def is_recording(path: Path) -> bool:
    """Return whether a `Writer` wrote this file."""
    try:
        return HEADER_KEY in (pyarrow.parquet.read_schema(path).metadata or {})
    except (OSError, pa.ArrowException):
        return False


def _as_structs(space: Space, arrays: dict[Keys, np.ndarray], keys: Keys = ()) -> pa.Array | None:
    """Nest the leaves' arrays like the space, or return None for a branch that has none."""
    if keys in arrays:
        return _as_lists(arrays[keys])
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
