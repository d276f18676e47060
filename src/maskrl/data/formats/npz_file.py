"""NumPy's archives, with an array for each column."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from maskrl import safe_pickle
from maskrl.data.chunk import Chunk, SourceLocation
from maskrl.data.formats.text import open_bytes
from maskrl.data.spill_array import MOST_IN_MEMORY, SpillArray
from maskrl.errors import DataError


def read_npz(path: Path) -> Iterator[Chunk]:
    columns = {}
    with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            try:
                with archive.open(member) as entry:
                    column = _column(entry)
            except DataError as error:
                raise error._at(f"column {name}") from None
            if isinstance(column, list | tuple | dict) or np.ndim(column):
                columns[name] = column
    yield Chunk(columns, SourceLocation(str(path)), "NPZ")


def _column(entry: IO[bytes]) -> Any:
    is_first = npy.read_magic(entry) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(entry)
    if dtype.hasobject:
        if len(content := entry.read(safe_pickle.MOST_BYTES + 1)) > safe_pickle.MOST_BYTES:
            raise safe_pickle.too_large()
        return safe_pickle.unpickle(content)
    spool = SpillArray()
    spool.append(np.empty(0, dtype if dtype.kind in "biuf" else np.uint8))
    while content := entry.read(MOST_IN_MEMORY):
        spool.append(np.frombuffer(content, dtype if dtype.kind in "biuf" else np.uint8))
    flat = spool.finish() if dtype.kind in "biuf" else spool.finish().view(dtype)
    array = flat.reshape(shape, order="F" if is_fortran else "C")
    return {name: array[name] for name in dtype.names} if dtype.names else array
