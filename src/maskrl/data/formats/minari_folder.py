"""Minari's datasets, in HDF5 or Arrow."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from gymnasium import Space, spaces

from maskrl.data.chunk import Chunk, Schema, SourceLocation
from maskrl.data.columns import arrow_columns, as_list, fields_of, length_of
from maskrl.errors import DataError
from maskrl.spec.spaces import children

_OF_STEPS = ("actions", "rewards", "terminations", "truncations", "infos")


def minari_data(path: Path) -> Path | None:
    """The dataset's `data` folder, if this is that, its parent or its HDF5 file."""
    for folder in (path / "data", path) if path.is_dir() else [path.parent]:
        metadata = folder / "metadata.json"
        is_main = path.is_dir() or path.name in ("main_data.hdf5", metadata.name)
        if is_main and metadata.is_file() and b'"total_episodes"' in metadata.read_bytes():
            return folder
    return None


def read_minari(folder: Path) -> Iterator[Chunk]:
    metadata = json.loads((folder / "metadata.json").read_bytes())
    own = [
        _space(metadata[key]) if key in metadata else None
        for key in ("observation_space", "action_space")
    ]
    is_hdf5, found = (folder / "main_data.hdf5").is_file(), 0
    for name, columns in _hdf5(folder / "main_data.hdf5") if is_hdf5 else _arrow(folder):
        count, found = length_of(columns["observations"]) - 1, found + 1
        steps = {key: _first(columns[key], count) for key in _OF_STEPS if key in columns}
        steps |= {"observations": _decoded(columns["observations"], own[0])}
        steps |= {"episode_id": [name] * count}
        kind = f"Minari {'HDF5' if is_hdf5 else 'Arrow'}"
        yield Chunk(steps, SourceLocation(name), kind, Schema(own[0], own[1]))
    if found < metadata["total_episodes"]:
        raise DataError(
            f"it has {found} of the {metadata['total_episodes']} episodes that metadata.json "
            "counts. Copy the whole dataset."
        )


def _hdf5(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        import h5py
    except ImportError:
        raise DataError('HDF5 needs h5py. Run: pip install "maskrl[minari]"') from None

    def read(group: Any, depth: int) -> Any:
        if isinstance(group, h5py.Dataset):
            return group[()] if group.shape and not (group.external or group.is_virtual) else {}
        own = [key for key in group if isinstance(group.get(key, getlink=True), h5py.HardLink)]
        return {x.removeprefix("_index_"): read(group[x], depth + 1) for x in own if depth < 16}

    with h5py.File(path, "r") as file:
        for name in sorted(file, key=lambda name: int(name.rpartition("_")[2])):
            yield f"{path}, {name}", read(file[name], 0)


def _arrow(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    numbered = [path for path in folder.iterdir() if path.name.isdecimal()]
    for episode in sorted(numbered, key=lambda path: int(path.name)):
        tables = [
            pyarrow.parquet.ParquetFile(x).read()
            if x.suffix == ".parquet"
            else pa.ipc.open_file(x.read_bytes()).read_all()
            for x in sorted(episode.glob("part-*"))
        ]
        if tables:
            yield str(episode), arrow_columns(pa.concat_tables(tables))


def _first(column: Any, count: int) -> Any:
    """Arrow pads each column to the length of the observations, and infos have a final row."""
    if isinstance(column, dict):
        return {key: _first(child, count) for key, child in column.items()}
    return column[:count]


def _decoded(column: Any, space: Any) -> Any:
    """With JPEG frames as arrays."""
    if (below := children(space)) is not None:
        fields = fields_of(column)
        return {str(key): _decoded(fields[str(key)], child) for key, child in below.items()}
    is_image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1
    first = as_list(column[:1])[0] if is_image else None
    if first is None or np.ndim(first) > 1 or bytes(first[:3]) != b"\xff\xd8\xff":
        return column
    try:
        from PIL import Image
    except ImportError:
        raise DataError('Its JPEG frames need Pillow. Run: pip install "maskrl[minari]"') from None
    frames = (Image.open(io.BytesIO(bytes(x)), formats=["JPEG"]) for x in as_list(column))
    return np.stack([np.asarray(frame).reshape(space.shape) for frame in frames])


def _space(data: Any) -> Space:
    data = json.loads(data) if isinstance(data, str) else data
    match data["type"]:
        case "Box":
            low, high = (np.array(data[side], data["dtype"]) for side in ("low", "high"))
            return spaces.Box(low, high, tuple(data["shape"]), data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Dict":
            return spaces.Dict([(key, _space(child)) for key, child in data["subspaces"].items()])
        case "Tuple":
            return spaces.Tuple([_space(child) for child in data["subspaces"]])
    raise DataError(
        f"it has a {data['type']} space, which is not supported. Convert it to numbers."
    )
