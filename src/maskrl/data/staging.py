"""The hidden folder that a recording is written to until it is whole."""

import shutil
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import filelock

from maskrl.errors import DataError
from maskrl.files import remedy_for, with_retries, writing

_PREFIX = ".recording-"
_LOCK = ".lock"
_UNFINISHED = ".unfinished"


class StagingFolder:
    """A hidden folder within the destination, which is removed unless it holds finished work.

    Its writer holds a lock in it. So one that a killed writer has left can be told from one that is
    in use, and the next recording removes it.
    """

    def __init__(self, destination: Path) -> None:
        with writing(destination, DataError):
            destination.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(destination)
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=destination))
        self._is_kept = False
        self._lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        with suppress(NotImplementedError, OSError):  # Without locks, it is never found abandoned.
            self._lock.acquire()
            (self.path / _UNFINISHED).touch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        if not self._is_kept:
            shutil.rmtree(self.path, ignore_errors=True)

    def files(self) -> list[Path]:
        return sorted(self.path.glob("[!.]*"))

    def publish(self, targets: Mapping[Path, Path], replaced: Collection[Path]) -> None:
        """Move each file to its target, and remove what is left of the files that they replace."""
        self._is_kept = True
        try:
            (self.path / _UNFINISHED).unlink(missing_ok=True)
            for file, target in targets.items():
                with_retries(partial(file.replace, target))
        except OSError as error:
            raise DataError(
                f"The episodes were recorded, but cannot be put in their place: {error}. "
                f"{remedy_for(error)} The files that are still to be moved are in {self.path}."
            ) from error
        self._is_kept = False
        for file in set(replaced) - set(targets.values()):
            try:
                with_retries(partial(file.unlink, missing_ok=True))
            except OSError as error:
                raise DataError(
                    f"The episodes were recorded, but {file} of the earlier recording cannot be "
                    f"removed: {error}. Remove it, or it will be read with them."
                ) from error


def _remove_abandoned(destination: Path) -> None:
    for mark in destination.glob(f"{_PREFIX}*/{_UNFINISHED}"):
        with suppress(NotImplementedError, OSError):  # `filelock.Timeout` is an OSError.
            with filelock.FileLock(mark.with_name(_LOCK), timeout=0):
                is_abandoned = mark.exists()
            if is_abandoned:
                shutil.rmtree(mark.parent)
