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

from maskrl.data.chunk import Chunk, Schema, SourceLocation, Warn
from maskrl.data.columns import arrow_columns, as_list, fields_of, length_of
from maskrl.errors import DataError
from maskrl.spec.spaces import children

_METADATA_FILE = "metadata.json"
_HDF5_FILE = "main_data.hdf5"
_STEP_COLUMNS = ("actions", "rewards", "terminations", "truncations", "infos")
"""The columns that are read with a row a step. The observations have one more."""
_MAX_HDF5_DEPTH = 16
_JPEG_MAGIC = b"\xff\xd8\xff"

_Episodes = Iterator[tuple[str, dict[str, Any]]]
"""Each episode's name for messages, and its columns."""


def find_minari_data(path: Path) -> Path | None:
    """Return a dataset's `data` folder, if `path` is that, its parent or one of its main files."""
    if path.is_dir():
        folders = [path / "data", path]
    elif path.name in (_HDF5_FILE, _METADATA_FILE):
        folders = [path.parent]
    else:
        return None
    for folder in folders:
        metadata = folder / _METADATA_FILE
        if metadata.is_file() and b'"total_episodes"' in metadata.read_bytes():
            return folder
    return None


def read_minari(folder: Path, source: str, warn: Warn) -> Iterator[Chunk]:
    """Yield a chunk for each episode in a dataset's `data` folder."""
    metadata = json.loads((folder / _METADATA_FILE).read_bytes())
    text_keys: list[str] = []
    schema = Schema(
        observation_space=_declared_space(metadata, "observation_space", text_keys),
        action_space=_declared_space(metadata, "action_space", text_keys),
    )
    if text_keys:
        warn(f"{source}: the keys {text_keys} hold text, and are left out.")
    if (folder / _HDF5_FILE).is_file():
        format_name = "Minari HDF5"
        episodes = _hdf5_episodes(folder / _HDF5_FILE)
    else:
        format_name = "Minari Arrow"
        episodes = _arrow_episodes(folder)

    episode_count = 0
    for place, stored in episodes:
        name = place.replace(str(folder), source, 1)
        episode_count += 1
        steps = length_of(stored["observations"]) - 1
        columns = {key: _first_rows(stored[key], steps) for key in _STEP_COLUMNS if key in stored}
        columns["observations"] = _decode_images(stored["observations"], schema.observation_space)
        columns["episode_id"] = [name] * steps
        yield Chunk(columns, SourceLocation(name), format_name, schema)
    if episode_count < metadata["total_episodes"]:
        raise DataError(
            f"it has {episode_count} of the {metadata['total_episodes']} episodes that "
            "metadata.json counts. Copy the whole dataset."
        )


def _hdf5_episodes(path: Path) -> _Episodes:
    try:
        import h5py
    except ImportError:
        raise DataError('HDF5 needs h5py. Run: pip install "maskrl[minari]"') from None

    def read(node: Any, depth: int) -> Any:
        """Read a dataset or a group, following no link or reference to another file."""
        if isinstance(node, h5py.Dataset):
            is_inside_file = not (node.external or node.is_virtual)
            return node[()] if node.shape and is_inside_file else {}
        if depth >= _MAX_HDF5_DEPTH:
            return {}
        keys = [key for key in node if isinstance(node.get(key, getlink=True), h5py.HardLink)]
        # The members of a tuple are called _index_0, _index_1 and so on.
        return {key.removeprefix("_index_"): read(node[key], depth + 1) for key in keys}

    with h5py.File(path, "r") as file:
        for name in sorted(file, key=lambda name: int(name.rpartition("_")[2])):
            yield f"{path}, {name}", read(file[name], 0)


def _arrow_episodes(folder: Path) -> _Episodes:
    numbered = [path for path in folder.iterdir() if path.name.isdecimal()]
    for episode in sorted(numbered, key=lambda path: int(path.name)):
        tables = [_read_table(part) for part in sorted(episode.glob("part-*"))]
        if tables:
            yield str(episode), arrow_columns(pa.concat_tables(tables))


def _read_table(path: Path) -> pa.Table:
    if path.suffix == ".parquet":
        return pyarrow.parquet.ParquetFile(path).read()
    return pa.ipc.open_file(path.read_bytes()).read_all()


def _first_rows(column: Any, count: int) -> Any:
    """Trim a column. Arrow pads each to the observations' length, and infos have a final row."""
    if isinstance(column, dict):
        return {key: _first_rows(child, count) for key, child in column.items()}
    return column[:count]


def _decode_images(column: Any, space: Any) -> Any:
    """Return observations with their JPEG frames as arrays."""
    subspaces = children(space)
    if subspaces is not None:
        fields = fields_of(column)
        return {str(key): _decode_images(fields[str(key)], x) for key, x in subspaces.items()}
    if not _holds_jpegs(column, space):
        return column
    try:
        from PIL import Image
    except ImportError:
        raise DataError('Its JPEG frames need Pillow. Run: pip install "maskrl[minari]"') from None
    frames = (Image.open(io.BytesIO(bytes(x)), formats=["JPEG"]) for x in as_list(column))
    return np.stack([np.asarray(frame).reshape(space.shape) for frame in frames])


def _holds_jpegs(column: Any, space: Any) -> bool:
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1):
        return False
    first = as_list(column[:1])[0]
    return first is not None and np.ndim(first) <= 1 and bytes(first[:3]) == _JPEG_MAGIC


def _declared_space(metadata: dict[str, Any], key: str, text_keys: list[str]) -> Space | None:
    return _parse_space(metadata[key], text_keys) if key in metadata else None


def _parse_space(data: Any, text_keys: list[str]) -> Space:
    """Make a space from Minari's JSON. A Dict's keys of text go to `text_keys` instead."""
    data = _loaded(data)
    match data["type"]:
        case "Box":
            low = np.array(data["low"], data["dtype"])
            high = np.array(data["high"], data["dtype"])
            return spaces.Box(low, high, tuple(data["shape"]), data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Dict":
            by_key = data["subspaces"]
            kept = [key for key in by_key if _loaded(by_key[key])["type"] != "Text"]
            text_keys += [key for key in by_key if key not in kept]
            return spaces.Dict([(key, _parse_space(by_key[key], text_keys)) for key in kept])
        case "Tuple":
            return spaces.Tuple([_parse_space(x, text_keys) for x in data["subspaces"]])
    raise DataError(
        f"it has a {data['type']} space, which is not supported. Convert it to numbers."
    )


def _loaded(data: Any) -> Any:
    """Parse a value if it is text, since Minari nests JSON as text inside JSON."""
    return json.loads(data) if isinstance(data, str) else data
