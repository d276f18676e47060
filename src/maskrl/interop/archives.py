"""Reads a checkpoint's files from a folder or a zip, and refuses a zip that unpacks too far."""

import zipfile
from io import BytesIO
from pathlib import Path
from typing import cast

from maskrl.errors import CheckpointError

AnyPath = Path | zipfile.Path
"""A file or folder on disk, or within a zip."""

MOST_GROWTH = 50
"""How many times its own size a zip may unpack to, beyond `FREE_BYTES`. Weights hardly shrink."""
FREE_BYTES = 2**24
"""What any zip may unpack to."""


def open_zip(source: Path | bytes) -> zipfile.ZipFile:
    """Open a zip file, or the content of a zip within one, which may not grow a second time."""
    if isinstance(source, bytes):
        archive = zipfile.ZipFile(BytesIO(source))
        allowed = FREE_BYTES + len(source)
    else:
        archive = zipfile.ZipFile(source)
        allowed = FREE_BYTES + MOST_GROWTH * source.stat().st_size
    unpacked = sum(entry.file_size for entry in archive.infolist())
    if unpacked > allowed:
        archive.close()
        raise CheckpointError(
            f"it unpacks to {unpacked >> 20:,} MB, far more than weights in a zip of its size do. "
            "If you trust it, unpack it, or zip it without compression."
        )
    return archive


def parent_of(path: AnyPath) -> AnyPath:
    """Return `path.parent`, whose type zipfile's stubs lose."""
    return cast(AnyPath, path.parent)


def read_file(file: AnyPath) -> bytes:
    """Return a file's content. Of a zip's entry, no more is unpacked than its header states."""
    if isinstance(file, Path):
        return file.read_bytes()
    entry = file.root.getinfo(file.at)
    is_encrypted = entry.flag_bits & 1
    # Python unpacks the other methods without a bound.
    if is_encrypted or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise CheckpointError(
            "it is encrypted, or packed by another method than deflate. Zip it again plainly."
        )
    with file.root.open(entry) as stream:
        return stream.read(entry.file_size)
