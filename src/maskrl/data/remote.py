"""Logs that are not on this machine: Ray datasets, and URIs of Arrow's file systems."""

import fnmatch
import glob
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs

from maskrl.data.chunk import CHUNK_ROWS
from maskrl.errors import DataError

_URI = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]+://)"
    r"(?P<credentials>[^/@]*@|(?<!hdfs://)[^/@:]*:[^?]*@)?"  # They may hold a slash.
    r"(?P<address>[^?]*)",
    re.I,
)
"""A URI up to its options."""


def is_uri(source: Any) -> bool:
    return isinstance(source, str) and _URI.match(source) is not None


def without_secrets(uri: str) -> str:
    """Return a URI without its credentials and options, and any other text as it is."""
    match = _URI.match(uri)
    return uri if match is None else match["scheme"] + match["address"]


def download(uri: str, folder: Path) -> tuple[Path, str]:
    """Copy a file, folder or glob into `folder`.

    Returns the path or glob of the copy, and the URI that `folder` stands for.
    """
    shown_uri = without_secrets(uri)
    try:
        system, path = pyarrow.fs.FileSystem.from_uri(uri)
        exists = system.get_file_info(path).type != pyarrow.fs.FileType.NotFound
        root, glob_parts = (PurePosixPath(path), ()) if exists else _split_at_glob(path)
        patterns = [path.replace("**/", "*"), f"{path}/*"] if glob_parts else ["*"]
        files = _matching_files(system, root, patterns)
        for file in files:
            relative = PurePosixPath(file).relative_to(root.parent)
            if ".." not in relative.parts:
                copy = folder / relative
                copy.parent.mkdir(parents=True, exist_ok=True)
                pyarrow.fs.copy_files(file, str(copy), source_filesystem=system)
    except (OSError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot read {shown_uri}: {_redacted(str(error), uri)}. Check the address and "
            "credentials."
        ) from None
    if not files:
        raise DataError(f"{shown_uri} holds no files. Check the address.")
    folder_uri = shown_uri.rstrip("/").rsplit("/", len(glob_parts) + 1)[0]
    return folder.joinpath(root.name, *glob_parts), folder_uri


def _split_at_glob(path: str) -> tuple[PurePosixPath, tuple[str, ...]]:
    """Split a path before its first part with a wildcard."""
    parts = PurePosixPath(path).parts
    for index, part in enumerate(parts):
        if glob.has_magic(part):
            return PurePosixPath(*parts[:index]), parts[index:]
    return PurePosixPath(path), ()


def _matching_files(system: Any, root: PurePosixPath, patterns: list[str]) -> list[str]:
    """Return the paths of the files at or below `root` that match some pattern."""
    entries = [system.get_file_info(str(root))]
    if entries[0].type == pyarrow.fs.FileType.Directory:
        entries = system.get_file_info(pyarrow.fs.FileSelector(str(root), recursive=True))
    files = [entry.path for entry in entries if entry.is_file]
    return [file for file in files if any(fnmatch.fnmatchcase(file, x) for x in patterns)]


def _redacted(message: str, uri: str) -> str:
    """Remove a URI's secrets from a message that may quote it."""
    message = message.replace(uri, without_secrets(uri))
    match = _URI.match(uri)
    if match and match["credentials"]:
        message = message.replace(match["credentials"], "")
    return message


def is_ray_dataset(source: Any) -> bool:
    return type(source).__module__.startswith("ray.data") and hasattr(source, "iter_batches")


def ray_tables(dataset: Any) -> Iterator[pa.Table]:
    """Yield a Ray dataset's rows in order, since that may be all that tells episodes apart."""
    options = dataset.context.execution_options
    was_ordered = options.preserve_order
    options.preserve_order = True
    try:
        yield from dataset.iter_batches(batch_size=CHUNK_ROWS, batch_format="pyarrow")
    finally:
        options.preserve_order = was_ordered
