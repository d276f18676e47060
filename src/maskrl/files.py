"""Writing files so that a failure loses nothing, and says where."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock

from maskrl.errors import CheckpointError, MaskRLError

ATTEMPTS = 5
"""How often to try a file operation that another process can spoil for a moment, by deleting the
file or, on Windows, by holding it open."""
_LOCK_SECONDS = 60
_MAX_NAMES_SHOWN = 8

Result = TypeVar("Result")


def with_retries(operation: Callable[[], Result]) -> Result:
    """Run a file operation, waiting about a second for a virus scanner or a reader to let go."""
    for attempt in range(ATTEMPTS):
        with suppress(PermissionError):
            return operation()
        time.sleep(0.1 * attempt)
    return operation()


def replace_file(path: Path, content: bytes) -> None:
    """Give `path` this content in one step, durably."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with_retries(lambda: temporary.replace(path))
    finally:
        with suppress(OSError):  # That would hide the error which has left the file here.
            temporary.unlink(missing_ok=True)


@contextmanager
def one_writer(folder: Path) -> Iterator[None]:
    """Take turns with other threads and processes that save into this folder."""
    lock = filelock.FileLock(folder / ".save.lock", timeout=_LOCK_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"Another process has been saving to {folder} for {_LOCK_SECONDS} seconds. Stop it, "
            "or choose another folder."
        ) from None
    except (NotImplementedError, OSError):
        pass  # Some network file systems have no locks. Any other fault shows again in writing.
    try:
        yield
    finally:
        if lock.is_locked and os.name == "posix":  # On Windows, `release` removes the file.
            with suppress(OSError):
                Path(lock.lock_file).unlink()  # Those who wait for this one notice, and try anew.
        lock.release()


@contextmanager
def writing(path: Path, error_class: type[MaskRLError] = CheckpointError) -> Iterator[None]:
    """Turn an `OSError` in the block into an error of ours that names the path."""
    try:
        yield
    except OSError as error:
        raise error_class(f"Cannot write to {path}: {error}. {remedy_for(error)}") from error


def remedy_for(error: OSError) -> str:
    """Say what to do about a failed write."""
    if isinstance(error, PermissionError):
        return "Close any program that holds the file open, or choose another folder."
    return "Choose another folder, or free space."


def describe_path(folder: Path) -> str:
    """Say what is at a path, in words that follow its name in a message."""
    if not folder.is_dir():
        return "is a file" if folder.exists() else "does not exist"
    names = sorted(path.name for path in folder.iterdir())
    if not names:
        return "is empty"
    if len(names) > _MAX_NAMES_SHOWN:
        names = [*names[:_MAX_NAMES_SHOWN], "..."]
    return f"holds {', '.join(names)}"
