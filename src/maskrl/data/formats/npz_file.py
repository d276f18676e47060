"""NumPy's archives, with an array for each column."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from maskrl import safe_pickle
from maskrl.data.chunk import Chunk, SourceLocation
from maskrl.data.columns import is_column
from maskrl.data.formats.episode_rows import steps_of_split_arrays
from maskrl.data.spill_array import MOST_IN_MEMORY, SpillArray
from maskrl.errors import DataError


def read_npz(path: Path, source: str) -> Iterator[Chunk]:
    columns = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            try:
                with archive.open(member) as entry:
                    value = _read_npy(entry)
            except DataError as error:
                raise error._at(f"column {name}")._at(source) from None
            if is_column(value):
                columns[name] = value
    yield Chunk(steps_of_split_arrays(columns), SourceLocation(source), "NPZ")


def _read_npy(entry: IO[bytes]) -> Any:
    """Read one array, without running its pickle or holding a large one in memory."""
    is_version_1 = npy.read_magic(entry) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(entry)
    if dtype.hasobject:
        pickled = entry.read(safe_pickle.MOST_BYTES + 1)
        if len(pickled) > safe_pickle.MOST_BYTES:
            raise safe_pickle.too_large()
        return safe_pickle.unpickle(pickled)
    if dtype.kind in "biuf":
        flat = _read_flat(entry, dtype)
    else:  # Text and records are gathered as bytes, since a `SpillArray` holds numbers.
        flat = _read_flat(entry, np.dtype(np.uint8)).view(dtype)
    array = flat.reshape(shape, order="F" if is_fortran else "C")
    return {name: array[name] for name in dtype.names} if dtype.names else array


def _read_flat(entry: IO[bytes], dtype: np.dtype) -> np.ndarray:
    flat = SpillArray()
    flat.append(np.empty(0, dtype))
    while content := entry.read(MOST_IN_MEMORY):
        flat.append(np.frombuffer(content, dtype))
    return flat.finish()
