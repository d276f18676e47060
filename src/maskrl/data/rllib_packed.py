"""RLlib's packed values: base64 of an LZ4 frame of a pickle."""

import base64
from typing import Any

import lz4.frame
import numpy as np

from maskrl import safe_pickle
from maskrl.errors import DataError

_PIECE = 2**24


def is_packed(value: Any) -> bool:
    return isinstance(value, str | bytes) and value[:4] in ("BCJN", b"BCJN")


def unpack(text: str | bytes) -> Any:
    return safe_pickle.unpickle(_pickle_in(text))


class RowUnpacker:
    """For a column that is packed row by row.

    Arrays of one shape have pickles that differ only in their data, so after the first the data
    is simply cut out.
    """

    def __init__(self) -> None:
        self._template: tuple[bytes, bytes, np.ndarray] | None = None

    def __call__(self, text: str | bytes) -> Any:
        content = _pickle_in(text)
        if self._template is not None:
            head, tail, like = self._template
            fits = len(content) == len(head) + like.nbytes + len(tail)
            if fits and content.startswith(head) and content.endswith(tail):
                return np.frombuffer(content, like.dtype, like.size, len(head)).reshape(like.shape)
        value = safe_pickle.unpickle(content)
        if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.size:
            start = content.find(data := value.tobytes())
            if start >= 0 and start == content.rfind(data):
                self._template = content[:start], content[start + len(data) :], value
        return value


def _pickle_in(text: str | bytes) -> bytes:
    try:
        frame, context = base64.b64decode(text), lz4.frame.create_decompression_context()
        claimed = lz4.frame.get_frame_info(frame)["content_size"]
        pieces, size, is_whole = [], 0, False
        while not is_whole:
            if max(size, claimed) > safe_pickle.MOST_BYTES:
                raise safe_pickle.too_large()
            room = min(claimed or _PIECE, _PIECE) + 1
            piece, used, is_whole = lz4.frame.decompress_chunk(context, frame, room)
            if not (piece or used or is_whole):
                raise ValueError("it is cut short")
            frame, size = frame[used:], size + len(piece)
            pieces.append(piece)
    except (ValueError, RuntimeError) as error:
        raise DataError(f"its packed value is damaged ({error}). Log it again.") from None
    return b"".join(pieces)
