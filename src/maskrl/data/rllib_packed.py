"""RLlib's packed values: base64 of an LZ4 frame of a pickle."""

import base64
from typing import Any, NamedTuple

import lz4.frame
import numpy as np

from maskrl import safe_pickle
from maskrl.errors import DataError

_PIECE_BYTES = 2**24
"""The most that is decompressed between two checks of the size."""


def is_packed(value: Any) -> bool:
    """Return whether a value begins with the base64 of LZ4's magic number."""
    return isinstance(value, str | bytes) and value[:4] in ("BCJN", b"BCJN")


def unpack(text: str | bytes) -> Any:
    return safe_pickle.unpickle(_decompress(text))


class _ArrayTemplate(NamedTuple):
    """An array, and the bytes before and after its data in its pickle."""

    head: bytes
    tail: bytes
    array: np.ndarray


class RowUnpacker:
    """A faster `unpack` for a column that is packed row by row.

    Arrays of one shape have pickles that differ only in their data, so after the first the data
    is simply sliced out.
    """

    def __init__(self) -> None:
        self._template: _ArrayTemplate | None = None

    def __call__(self, text: str | bytes) -> Any:
        pickled = _decompress(text)
        if self._template is not None:
            head, tail, like = self._template
            has_same_size = len(pickled) == len(head) + like.nbytes + len(tail)
            if has_same_size and pickled.startswith(head) and pickled.endswith(tail):
                return np.frombuffer(pickled, like.dtype, like.size, len(head)).reshape(like.shape)
        value = safe_pickle.unpickle(pickled)
        if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.size:
            self._learn_template(pickled, value)
        return value

    def _learn_template(self, pickled: bytes, array: np.ndarray) -> None:
        """Keep the bytes around the array's data, if that occurs exactly once in its pickle."""
        data = array.tobytes()
        start = pickled.find(data)
        if start >= 0 and start == pickled.rfind(data):
            self._template = _ArrayTemplate(pickled[:start], pickled[start + len(data) :], array)


def _decompress(text: str | bytes) -> bytes:
    """Return the pickle inside a packed value, and stop early if it is too large."""
    try:
        frame = base64.b64decode(text)
        context = lz4.frame.create_decompression_context()
        claimed_size = lz4.frame.get_frame_info(frame)["content_size"]
        max_piece = min(claimed_size or _PIECE_BYTES, _PIECE_BYTES) + 1
        pieces = []
        size = 0
        is_complete = False
        while not is_complete:
            if max(size, claimed_size) > safe_pickle.MOST_BYTES:
                raise safe_pickle.too_large()
            piece, consumed, is_complete = lz4.frame.decompress_chunk(context, frame, max_piece)
            if not (piece or consumed or is_complete):
                raise ValueError("it is cut short")
            frame = frame[consumed:]
            size += len(piece)
            pieces.append(piece)
    except (ValueError, RuntimeError) as error:
        raise DataError(f"its packed value is damaged ({error}). Log it again.") from None
    return b"".join(pieces)
