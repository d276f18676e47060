"""Opening text in the encodings that people's tools write."""

from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import TextIO

import chardet

_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be",
    "cp1252",
)  # fmt: skip
_SAMPLE_BYTES = 2**16


def open_text(path: Path) -> TextIO:
    """Open a text file. A byte that is not of its encoding spoils its own cell, and no more."""
    found = chardet.detect(_sample(path), include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return path.open(encoding=found["encoding"] or "utf-8", errors="surrogateescape")


def _sample(path: Path) -> bytes:
    """Return a file's start, and the part where it stops being ASCII. A log may be gigabytes."""
    with path.open("rb") as file:
        blocks = iter(partial(file.read, _SAMPLE_BYTES), b"")
        first = next(blocks, b"")
        later = dropwhile(bytes.isascii, blocks) if first.isascii() else blocks
        return first + b"".join(islice(later, 2))
