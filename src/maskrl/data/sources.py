"""From what the user passes as a dataset to chunks, by recognising each file's format."""

import glob
import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from maskrl.data import remote
from maskrl.data.chunk import CHUNK_ROWS, Chunk, ErrorPolicy, SourceLocation
from maskrl.data.column_mapping import NAMES, role_of
from maskrl.data.columns import length_of
from maskrl.data.formats.arrow_file import arrow_chunks, read_arrow, read_parquet
from maskrl.data.formats.csv_file import read_csv
from maskrl.data.formats.json_file import columns_of_rows, read_json
from maskrl.data.formats.minari_folder import minari_data, read_minari
from maskrl.data.formats.npz_file import read_npz
from maskrl.data.formats.text import encoding_of, head_of
from maskrl.errors import DataError, MaskRLError
from maskrl.spec.spaces import describe

_SUFFIX = re.compile(r"\.(parquet|pq|arrow|feather|jsonl?|ndjson|csv|tsv|npz)(\.gz)?$", re.I)
_FORMATS = "Parquet, Arrow, JSON, JSON Lines, CSV or NPZ files, or a Minari dataset"
_DAMAGE = (OSError, ValueError, EOFError, KeyError, RecursionError, zlib.error, zipfile.BadZipFile)


class Sources:
    def __init__(self, skipped: ErrorPolicy, named: Mapping[str, Any]) -> None:
        self._skipped, self._named = skipped, named
        self.passed_over: list[str] = []
        """Files in a folder that are not read: for their suffix, or as settings beside the data."""

    def chunks(self, source: Any) -> Iterator[Chunk]:
        if remote.is_uri(source):
            yield from self._downloaded(source)
        elif remote.is_ray_dataset(source):
            tables = remote.ray_tables(source)
            for first in tables:
                batches = (x for table in chain([first], tables) for x in table.to_batches())
                yield from arrow_chunks(
                    batches, first.schema, "the Ray dataset", "Ray Data", self._skipped
                )
        elif isinstance(source, str | PathLike):
            for path, is_named in self._paths(source):
                yield from self._of_path(path, is_named)
        elif isinstance(source, pa.Table | pa.RecordBatch):
            batches = pa.table(source).to_batches(CHUNK_ROWS)
            yield from arrow_chunks(batches, source.schema, "the table", "Arrow", self._skipped)
        elif hasattr(source, "columns") and hasattr(source, "to_numpy"):
            yield Chunk(_of_frame(source), SourceLocation("the DataFrame"), "DataFrame")
        elif isinstance(source, Mapping):
            columns = {str(k): v for k, v in source.items() if hasattr(v, "__len__")}
            yield Chunk(_with_arrays(columns), SourceLocation("the dict"), "dict of arrays")
        elif isinstance(source, list | tuple) and source and _is_step(source[0]):
            yield Chunk(
                columns_of_rows(list(source), SourceLocation("the list")),
                SourceLocation("the list"),
                "rows",
            )
        elif isinstance(source, list | tuple):
            for one in source:
                yield from self.chunks(one)
        else:
            raise DataError(
                f"Cannot read {describe(source)}. Give a file, folder or glob, a DataFrame, an "
                "Arrow table, a dict of arrays, or a list of these."
            )

    def _downloaded(self, uri: str) -> Iterator[Chunk]:
        """Messages name the URI, not the copy."""
        with tempfile.TemporaryDirectory(prefix="maskrl-") as folder:
            path, origin = remote.download(uri, Path(folder))
            try:
                for chunk in self.chunks(path):
                    place = chunk.place._replace(source=chunk.place.source.replace(folder, origin))
                    yield replace(chunk, place=place)
            except MaskRLError as error:
                raise type(error)(str(error).replace(folder, origin)) from None
            self._skipped.first = self._skipped.first.replace(folder, origin)

    def _paths(self, source: str | PathLike[str]) -> list[tuple[Path, bool]]:
        """(path, whether it was named itself and so must hold steps)."""
        path = Path(source).expanduser()
        if path.is_file():
            return [(path, True)]
        is_glob = not path.exists() and glob.has_magic(str(path))
        tops = map(Path, glob.glob(str(path), recursive=True)) if is_glob else [path]  # noqa: PTH207
        found = {x: None for top in sorted(tops, key=_natural) for x in self._inside(top, set())}
        if not found:
            state = "matches nothing" if is_glob else "does not exist"
            if path.is_dir():
                names = sorted(x.name for x in path.iterdir())
                state = f"holds only {', '.join(names[:8])}" if names else "is empty"
            raise DataError(f"{path} {state}. Give {_FORMATS}.")
        return [(one, len(found) == 1) for one in found]

    def _inside(self, path: Path, seen: set[Path]) -> Iterator[Path]:
        if not path.exists() or path.resolve() in seen:
            return
        seen.add(path.resolve())
        if (data := minari_data(path)) is not None:
            yield data
        elif path.is_dir():
            for child in sorted(path.iterdir(), key=_natural):
                yield from self._inside(child, seen) if child.name[0] not in "._" else ()
        elif _SUFFIX.search(path.name) or head_of(path, 4) == b"PAR1":
            yield path
        else:
            self.passed_over.append(path.name)

    def _of_path(self, path: Path, is_named: bool) -> Iterator[Chunk]:
        try:
            chunks = self._read(path)
            if not is_named and path.suffix == ".json" and self._is_sidecar(path):
                self.passed_over.append(path.name)
                return
            yield from (_with_partitions(chunk, path) for chunk in chunks)
        except MaskRLError as error:
            raise error if str(path) in str(error) else error._at(str(path)) from None
        except (*_DAMAGE, pa.ArrowException) as error:
            fault = (
                f"it is cut short, damaged or in another format ({type(error).__name__}: {error})"
            )
            self._skipped.line(str(path), fault)

    def _read(self, path: Path) -> Iterator[Chunk]:
        if (data := minari_data(path)) is not None:
            return read_minari(data)
        head = head_of(path)
        if head.startswith(b"PAR1") or ".parquet" in path.suffixes:
            return read_parquet(path, self._skipped)
        if head.startswith(b"ARROW1"):
            return read_arrow(path, self._skipped)
        if head.startswith(b"PK\3\4") and path.suffix != ".xlsx":
            return read_npz(path)
        text = head.decode(encoding_of(head), "ignore").lstrip()
        if "\0" in text or head.startswith(b"\x80"):
            raise DataError(f"its format is not one that is read. Give {_FORMATS}.")
        if not text or text[0] in "{[" or ".json" in "".join(path.suffixes):
            return read_json(path, self._skipped, self._named)
        return read_csv(path, self._skipped)

    def _is_sidecar(self, path: Path) -> bool:
        """Whole JSON beside the data, such as its settings, with no column of actions."""
        if path.stat().st_size > 2**16:
            return False
        try:
            document = json.loads(path.read_bytes())
        except ValueError:
            return False
        text = json.dumps(document)
        names = [*NAMES["action"].split(), re.escape(str(self._named.get("action", "action")))]
        return not re.search(rf'"({"|".join(names)})(_?\d+|[./\[][^"]*)?"', text, re.I)


def _natural(path: Path) -> list[Any]:
    """So that part2 comes before part10. Long words are hashes, and sort as text."""
    words = re.findall(r"[0-9A-Za-z]{16,}|\d+|.", str(path))
    return [word.zfill(16) if word.isdecimal() else word for word in words]


def _of_frame(frame: Any) -> dict[str, Any]:
    """With the named levels of its index, and None for pandas' own missing value."""
    levels = [
        x
        for x in getattr(getattr(frame, "index", None), "names", ())
        if x and x not in frame.columns
    ]
    frame = frame.reset_index(levels) if levels else frame
    return {
        str(name): column.to_numpy(object, na_value=None)
        if getattr(column, "hasnans", False) and not isinstance(column.dtype, np.dtype)
        else column.to_numpy()
        for name, column in ((name, frame[name]) for name in frame.columns)
    }


def _with_partitions(chunk: Chunk, path: Path) -> Chunk:
    """A partitioned table has some columns only in its folders' names, such as agent=a."""
    for name, equals, value in (part.partition("=") for part in path.parent.parts):
        if equals and role_of(name) in ("agent", "episode", "policy") and name not in chunk.columns:
            chunk.columns[name] = [unquote(value)] * length_of(chunk.columns)
    return chunk


def _is_step(item: Any) -> bool:
    return isinstance(item, Mapping) and any(
        not hasattr(x, "__len__") and role_of(str(name)) in ("reward", "action")
        for name, x in item.items()
    )


def _with_arrays(column: Any) -> Any:
    """Series and tensors as NumPy's arrays."""
    if isinstance(column, Mapping):
        return {key: _with_arrays(child) for key, child in column.items()}
    return (
        np.asarray(column)
        if hasattr(column, "__array__") and not isinstance(column, pa.Array | pa.ChunkedArray)
        else column
    )
