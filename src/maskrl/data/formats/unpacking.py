"""Compressed files and zip archives, which are unpacked to a temporary folder a piece at a time."""

import zipfile
from pathlib import Path, PurePosixPath
from typing import IO

import pyarrow as pa

from maskrl.errors import DataError

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
_PIECE_BYTES = 2**13
"""Small, since the piece in which a damaged file ends is lost."""

# A file may unpack to this many bytes, or to this many times its own size. One line repeated
# without end reaches about 300 times under gzip, and one character 1,000.
_ALWAYS_ALLOWED = 2**27
_MAX_RATIO = 500


def codec_of(head: bytes) -> str | None:
    """Return Arrow's name for the compression of a file that begins with these bytes, if any."""
    return next((name for magic, name in _CODECS.items() if head.startswith(magic)), None)


def decompress(path: Path, codec: str, target: Path) -> None:
    """Write a compressed file's content to `target`. If it is damaged, all before that is there."""
    with pa.input_stream(path, compression=codec) as stream:
        _copy(stream, target, _most_bytes(path))


def check_unpacked_size(path: Path) -> None:
    """Refuse a zip archive that claims too much. `zipfile` yields no more than is claimed."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > _most_bytes(path):
            raise _too_large()


def member_names(path: Path) -> list[str]:
    """Return the files in a zip archive, without hidden ones such as macOS adds."""
    with zipfile.ZipFile(path) as archive:
        names = [member.filename for member in archive.infolist() if not member.is_dir()]
    return [x for x in names if not any(p.startswith((".", "_")) for p in PurePosixPath(x).parts)]


def extract(path: Path, folder: Path) -> None:
    """Write a zip archive's files into a folder. `zipfile` keeps them from landing outside it."""
    check_unpacked_size(path)
    with zipfile.ZipFile(path) as archive:
        try:
            archive.extractall(folder)
        except RuntimeError as error:  # A password, or a compression that Python lacks.
            raise DataError(f"it cannot be unpacked ({error}). Unpack it yourself.") from None


def _most_bytes(path: Path) -> int:
    return max(_ALWAYS_ALLOWED, _MAX_RATIO * path.stat().st_size)


def _copy(stream: IO[bytes], target: Path, most_bytes: int) -> None:
    with target.open("wb") as file:
        while piece := stream.read(_PIECE_BYTES):
            if file.tell() > most_bytes:
                raise _too_large()
            file.write(piece)


def _too_large() -> DataError:
    return DataError(
        f"it unpacks to over {_ALWAYS_ALLOWED >> 20} MB, and over {_MAX_RATIO} times its size. If "
        "that is right, unpack it yourself."
    )
