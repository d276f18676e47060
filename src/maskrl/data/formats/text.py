"""Opening files that may be gzipped, and text in the encodings that people's tools write."""

import gzip
import json
from pathlib import Path
from typing import IO, cast


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")


def head_of(path: Path, size: int = 2**16) -> bytes:
    with open_bytes(path) as file:
        return file.read(size)


def encoding_of(head: bytes) -> str:
    """By its byte order mark or its zeros; Latin-1 for what is not UTF-8."""
    encoding = json.detect_encoding(head)
    try:
        head.decode(encoding)
    except UnicodeDecodeError as error:
        return "latin-1" if error.start < len(head) - 4 else encoding
    return encoding
