"""Opening text in the encodings that people's tools write."""

import math
from functools import partial
from pathlib import Path
from typing import TextIO

import charset_normalizer

_ENCODINGS = [
    "utf_32", "utf_16", "utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be", "utf_8", "cp1252",
]  # fmt: skip
_BLOCK_BYTES = 2**16


def open_text(path: Path) -> TextIO:
    """Open a text file. A byte that is not of its encoding spoils its own cell, and no more."""
    matches = charset_normalizer.from_bytes(
        _sample(path), cp_isolation=_ENCODINGS, threshold=math.inf
    )
    # A log is mostly digits and commas, and in no language. So the reading with most ASCII wins.
    best = max(matches, key=_ascii_share, default=None)
    encoding = "utf_8_sig" if best is None or best.encoding in ("utf_8", "ascii") else best.encoding
    return path.open(encoding=encoding, errors="surrogateescape")


def _ascii_share(match: charset_normalizer.CharsetMatch) -> float:
    text = str(match)
    return len(text.replace("\0", "").encode("ascii", "ignore")) / max(len(text), 1)


def _sample(path: Path) -> bytes:
    """Return the first block that is not plain ASCII, or else the first. No character is cut."""
    with path.open("rb") as file:
        first = file.read(_BLOCK_BYTES)
        later = iter(partial(file.read, _BLOCK_BYTES), b"")
        block = next((x for x in later if not x.isascii()), first) if first.isascii() else first
        while not block[-1:].isascii() and len(block) < 2 * _BLOCK_BYTES and (more := file.read(4)):
            block += more
        return block
