"""Numba's cache of machine code on disk, made so that a fault in it costs only time.

Numba's own raises if the disk is full or a file is damaged. It writes an index before the code
that the index names, so a failed save leaves old code under a new name. And it watches a kernel's
own file alone, although the code holds that of the kernels it calls.
"""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps


def _checksums() -> list[int]:
    return [zlib.crc32(x.read_bytes()) for x in sorted(Path(__file__).parent.glob("[!_]*.py"))]


_SOURCES = _checksums()
"""A checksum of each file of kernels. Cached machine code is used only while all are unchanged."""


class KernelCache(FunctionCache):
    """One kernel's cache, in which whatever cannot be read or written is a miss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), _SOURCES
        self._cache_file = _SealedFiles(self.cache_path, self._impl.filename_base, stamp)
        if _checksums() != _SOURCES:  # A file has been edited since the first kernel's import.
            self.disable()

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


class _SealedFiles(IndexDataCacheFile):
    """A cache's files, where each piece of code says what it was compiled from and for."""

    def save(self, key: Any, data: Any) -> None:
        content = dumps((self._source_stamp, key, data))
        super().save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        sealed = super().load(key)
        if sealed is None:
            return None
        checksum, content = sealed
        if zlib.crc32(content) != checksum:
            return None
        stamp, saved_key, data = pickle.loads(content)
        return data if (stamp, saved_key) == (self._source_stamp, key) else None

    def _load_index(self) -> dict[Any, str]:
        """A damaged index counts as empty, so that the next save replaces it."""
        with suppress(Exception):
            return dict(super()._load_index())
        return {}
