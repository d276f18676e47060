"""Arrays that grow a block at a time, and move to a memory-mapped file once they are large."""

import mmap
import tempfile
from typing import IO

import numpy as np

from maskrl.errors import DataError

MOST_IN_MEMORY = 2**25
"""Bytes of one array."""


class SpillArray:
    """The file has no name, so it goes with the process, however that ends."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = ()
        """Of a row."""
        self.rows = 0
        self._dtype = np.dtype(bool)
        self._blocks: list[np.ndarray] = []
        self._file: IO[bytes] | None = None

    def append(self, block: np.ndarray) -> None:
        dtype = np.result_type(self._dtype, block.dtype).newbyteorder("=")
        if self._file is not None and dtype != self._dtype:  # Whole numbers so far, and now not.
            earlier, self.rows, self._dtype = self.finish(), 0, dtype
            for piece in np.array_split(earlier, earlier.nbytes // MOST_IN_MEMORY + 1):
                self.append(piece)
        self.shape, self._dtype = block.shape[1:], dtype
        self.rows += len(block)
        self._blocks.append(block)
        if self.rows * int(np.prod(self.shape)) * dtype.itemsize > MOST_IN_MEMORY:
            self._write()

    def finish(self) -> np.ndarray:
        file, blocks, self._file, self._blocks = self._file, self._blocks, None, []
        if file is None:
            return np.concatenate(blocks, dtype=self._dtype)
        with file:
            mapped = mmap.mmap(file.fileno(), 0)
        return np.frombuffer(mapped, self._dtype).reshape(self.rows, *self.shape)

    def _write(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="maskrl-")  # noqa: SIM115
            for block in self._blocks:
                self._file.write(np.ascontiguousarray(block, self._dtype).data)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"Cannot write the cache in {tempfile.gettempdir()}: {error}. Free space there, "
                "or point TMPDIR at a larger disk."
            ) from error
        self._blocks = []
