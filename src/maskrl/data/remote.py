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

_URI = re.compile(r"([a-z][a-z0-9+.-]+://)([^/@]*@|(?<!hdfs://)[^/@:]*:[^?]*@)?([^?]*)", re.I)
"""Scheme, credentials (which may hold a slash), and the rest up to its options."""


def is_uri(source: Any) -> bool:
    return isinstance(source, str) and _URI.match(source) is not None


def shown(uri: str) -> str:
    """Without the credentials and options that it may hold."""
    found = _URI.match(uri)
    return uri if found is None else found[1] + found[3]


def download(uri: str, folder: Path) -> tuple[Path, str]:
    """Copy a file, folder or glob. Returns where it is, and the URI that `folder` stands for."""
    try:
        system, path = pyarrow.fs.FileSystem.from_uri(uri)
        parts = PurePosixPath(path).parts
        fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        top = PurePosixPath(*parts[:fixed])
        found = [system.get_file_info(str(top))]
        if found[0].type == pyarrow.fs.FileType.Directory:
            found = system.get_file_info(pyarrow.fs.FileSelector(str(top), recursive=True))
        patterns = ["*"] if fixed == len(parts) else [path.replace("**/", "*"), f"{path}/*"]
        files = [
            x for x in found if x.is_file and any(fnmatch.fnmatchcase(x.path, y) for y in patterns)
        ]
        for file in files:
            inside = PurePosixPath(file.path).relative_to(top.parent)
            if ".." not in inside.parts:
                (folder / inside).parent.mkdir(parents=True, exist_ok=True)
                pyarrow.fs.copy_files(file.path, str(folder / inside), source_filesystem=system)
    except (OSError, pa.ArrowException) as error:
        reason = str(error).replace(uri, shown(uri))
        if (address := _URI.match(uri)) and address[2]:
            reason = reason.replace(address[2], "")
        raise DataError(
            f"Cannot read {shown(uri)}: {reason}. Check the address and credentials."
        ) from None
    if not files:
        raise DataError(f"{shown(uri)} holds no files. Check the address.")
    return folder.joinpath(top.name, *parts[fixed:]), shown(uri).rstrip("/").rsplit(
        "/", len(parts) - fixed + 1
    )[0]


def is_ray_dataset(source: Any) -> bool:
    return type(source).__module__.startswith("ray.data") and hasattr(source, "iter_batches")


def ray_tables(dataset: Any) -> Iterator[pa.Table]:
    """In order, since that may be all that tells episodes apart."""
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield from dataset.iter_batches(batch_size=CHUNK_ROWS, batch_format="pyarrow")
    finally:
        options.preserve_order = before
