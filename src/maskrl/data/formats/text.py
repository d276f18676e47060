"""Opening files that may be gzipped, and text in the encodings that people's tools write."""

import gzip
import json
from pathlib import Path
from typing import IO, cast


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading, through gzip if it begins as gzip does."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")


def head_of(path: Path, size: int = 2**16) -> bytes:
    """Return the first bytes of a file, decompressed if it is gzipped."""
    with open_bytes(path) as file:
        return file.read(size)


def encoding_of(head: bytes) -> str:
    """Guess an encoding by its byte order mark or its zeros; Latin-1 for what is not UTF-8."""
    encoding = json.detect_encoding(head)
    try:
        head.decode(encoding)
    except UnicodeDecodeError as error:
        # The head may end in the middle of a character.
        return "latin-1" if error.start < len(head) - 4 else encoding
    return encoding
