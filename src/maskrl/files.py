"""Writing files so that a failure loses nothing, and says where."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maskrl.errors import CheckpointError

ATTEMPTS = 5
"""How often to try a file operation that another process can spoil for a moment, by deleting the
file or, on Windows, by holding it open."""
_MAX_NAMES_SHOWN = 8


def replace_file(path: Path, content: bytes) -> None:
    """Give `path` this content in one step, durably."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for attempt in range(ATTEMPTS):
            with suppress(PermissionError):
                temporary.replace(path)
                return
            time.sleep(0.05 * attempt)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `CheckpointError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write to {folder}: {error}. Choose another folder, or free space."
        ) from error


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
