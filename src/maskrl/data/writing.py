"""Writes episodes as the Parquet that docs/logs.md describes."""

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
from maskrl.data.formats.arrow_file import FORMAT, HEADER
from maskrl.errors import SpaceError
from maskrl.spec import spaces
from maskrl.spec.spaces import Keys, children, label, leaves, pick, shaped
from maskrl.spec.spec import PolicySpec

_GROUP_BYTES = 2**25

Leaves = list[np.ndarray]


class Layout:
    """Values of a space as a copy of each leaf, and many of those as one Arrow column."""

    def __init__(self, space: Space, name: str, skip: Collection[Keys] = ()) -> None:
        self._space, self._name = space, name
        self._leaves = dict(leaves(space, name, skip)) or dict(leaves(space, name))

    def copy(self, value: Any) -> Leaves:
        copies = []
        for keys, leaf in self._leaves.items():
            array = shaped(
                pick(value, keys, self._name), leaf.shape, name := label(self._name, keys)
            )
            copies.append(array.astype(leaf.dtype))
            if array.dtype != leaf.dtype and leaf.dtype.kind != "f" and (copies[-1] != array).any():
                raise SpaceError(
                    f"{name} is {array}, which does not fit {leaf}. Correct its space."
                )
        return copies

    def column(self, rows: list[Leaves]) -> pa.Array:
        arrays = {
            keys: np.array([row[index] for row in rows], leaf.dtype).reshape(len(rows), *leaf.shape)
            for index, (keys, leaf) in enumerate(self._leaves.items())
        }

        def nested(space: Space, keys: Keys) -> pa.Array | None:
            if keys in arrays:
                return _as_lists(arrays[keys])
            below = {str(k): nested(x, (*keys, k)) for k, x in (children(space) or {}).items()}
            below = {key: child for key, child in below.items() if child is not None}
            return pa.StructArray.from_arrays(list(below.values()), list(below)) if below else None

        return nested(self._space, ())


@dataclass
class Trajectory:
    agent: str | None
    observations: list[Leaves] = field(default_factory=list)
    actions: list[Leaves] = field(default_factory=list)
    flat_mask: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    final: Leaves | None = None
    terminated: bool = False
    episode: int = 0
    seed: int | None = None


class Writer:
    """One policy's file. Whole episodes go in, and a row group goes out now and then."""

    def __init__(
        self,
        path: Path,
        policy: str | None,
        spec: PolicySpec,
        observation_space: Space,
        action_space: Space,
    ) -> None:
        source = spec.source
        self.observations = Layout(
            observation_space, "obs", [source.keys] * (source.place == "obs")
        )
        self.actions = Layout(action_space, "action")
        self._path, self._has_masks = path, source.masked
        self._header = {
            "format": FORMAT,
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
        self._bytes = 0

    def add(self, trajectory: Trajectory) -> None:
        self._waiting.append(trajectory)
        row = [*trajectory.observations[0], *trajectory.actions[0], trajectory.flat_mask[0]]
        self._bytes += len(trajectory.rewards) * sum(array.nbytes + 200 for array in row)
        if self._bytes > _GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        table = pa.table(self._columns(), metadata={HEADER: json.dumps(self._header)})
        if self._file is None:
            self._file = pyarrow.parquet.ParquetWriter(self._path, table.schema, compression="zstd")
        self._file.write_table(table)
        self._waiting, self._bytes = [], 0

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _columns(self) -> dict[str, Any]:
        waiting = self._waiting
        lengths = np.array([len(x.rewards) for x in waiting])
        owners, t = (
            np.repeat(np.arange(len(waiting)), lengths),
            np.concatenate([*map(np.arange, lengths)]),
        )
        is_last, terminated = (
            t == lengths[owners] - 1,
            np.array([x.terminated for x in waiting])[owners],
        )
        has_final = np.array([x.final is not None for x in waiting])
        finals = pa.array(has_final.cumsum()[owners] - 1, mask=~(is_last & has_final[owners]))

        def each(name: str, kind: pa.DataType) -> pa.Array:
            return pa.array([getattr(x, name) for x in waiting], kind).take(owners)

        def joined(name: str) -> list[Any]:
            return [row for trajectory in waiting for row in getattr(trajectory, name)]

        columns = {"episode": each("episode", pa.int64()), "seed": each("seed", pa.int64()), "t": t}
        if self._header["policy"] is not None:
            columns["agent"] = each("agent", pa.string())
        columns["obs"] = self.observations.column(joined("observations"))
        if self._has_masks:
            columns["action_mask"] = _as_lists(np.array(joined("flat_mask")))
        return columns | {
            "action": self.actions.column(joined("actions")),
            "reward": np.array(joined("rewards"), np.float64),
            "terminated": is_last & terminated,
            "truncated": is_last & ~terminated,
            "next_obs": self.observations.column([x.final for x in waiting if x.final]).take(
                finals
            ),
        }


def is_recording(path: Path) -> bool:
    try:
        return HEADER in (pyarrow.parquet.read_schema(path).metadata or {})
    except (OSError, pa.ArrowException):
        return False


def _as_lists(array: np.ndarray) -> pa.Array:
    column = pa.array(array.ravel())
    for axis in reversed(range(1, array.ndim)):
        offsets = np.arange(int(np.prod(array.shape[:axis])) + 1) * array.shape[axis]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column
