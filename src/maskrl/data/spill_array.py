"""Arrays that grow a block at a time, and move to a memory-mapped file once they are large."""

import mmap
import tempfile
from typing import IO

import numpy as np

from maskrl.errors import DataError

MOST_IN_MEMORY = 2**25
"""The bytes of one array above which it moves to a file."""


class SpillArray:
    """An array under construction, kept in memory while small and in a temporary file after.

    The file has no name, so it goes with the process, however that ends.
    """

    def __init__(self) -> None:
        self.shape: tuple[int, ...] = ()
        """The shape of a row."""
        self.rows = 0
        self._dtype = np.dtype(bool)
        self._blocks: list[np.ndarray] = []
        self._file: IO[bytes] | None = None

    def append(self, block: np.ndarray) -> None:
        """Add rows, widening the dtype if they need it."""
        dtype = np.result_type(self._dtype, block.dtype).newbyteorder("=")
        if self._file is not None and dtype != self._dtype:
            self._rewrite_as(dtype)
        self.shape = block.shape[1:]
        self._dtype = dtype
        self.rows += len(block)
        self._blocks.append(block)
        if self.rows * int(np.prod(self.shape)) * dtype.itemsize > MOST_IN_MEMORY:
            self._spill()

    def finish(self) -> np.ndarray:
        """Hand over all the rows as one array."""
        file, self._file = self._file, None
        blocks, self._blocks = self._blocks, []
        if file is None:
            return np.concatenate(blocks, dtype=self._dtype)
        with file:
            mapped = mmap.mmap(file.fileno(), 0)
        return np.frombuffer(mapped, self._dtype).reshape(self.rows, *self.shape)

    def _rewrite_as(self, dtype: np.dtype) -> None:
        """Copy the file's rows to a new one, as when fractions follow whole numbers."""
        earlier = self.finish()
        self.rows = 0
        self._dtype = dtype
        for piece in np.array_split(earlier, earlier.nbytes // MOST_IN_MEMORY + 1):
            self.append(piece)

    def _spill(self) -> None:
        """Move the blocks that are in memory to the file."""
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="maskrl-")  # noqa: SIM115
            for block in self._blocks:
                self._file.write(np.ascontiguousarray(block, self._dtype).data)
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"Cannot write the cache in {tempfile.gettempdir()}: {error}. Free space there, "
                "or point TMPDIR at a larger disk."
            ) from error
        self._blocks = []
