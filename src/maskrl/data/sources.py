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
from maskrl.data.chunk import CHUNK_ROWS, Chunk, ErrorPolicy, SourceLocation, naming_source
from maskrl.data.column_mapping import USUAL_NAMES, NamesByRole, role_of
from maskrl.data.columns import length_of
from maskrl.data.formats.arrow_file import arrow_chunks, read_arrow, read_parquet
from maskrl.data.formats.csv_file import read_csv
from maskrl.data.formats.json_file import chunk_of_rows, read_json
from maskrl.data.formats.minari_folder import find_minari_data, read_minari
from maskrl.data.formats.npz_file import read_npz
from maskrl.data.formats.text import encoding_of, head_of
from maskrl.errors import DataError, MaskRLError
from maskrl.spec.spaces import describe

_DATA_SUFFIX = re.compile(r"\.(parquet|pq|arrow|feather|jsonl?|ndjson|csv|tsv|npz)(\.gz)?$", re.I)
"""The suffixes that a folder is searched for."""
_FORMATS = "Parquet, Arrow, JSON, JSON Lines, CSV or NPZ files, or a Minari dataset"
_DAMAGE_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    KeyError,
    RecursionError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
)
"""The exceptions that the formats' libraries raise on a damaged file."""
_MAX_SIDECAR_BYTES = 2**16


class SourceReader:
    """The reader of every kind of source that `read_dataset` takes."""

    def __init__(self, error_policy: ErrorPolicy, names_by_role: NamesByRole) -> None:
        self._error_policy = error_policy
        self._names_by_role = names_by_role
        self.passed_over: list[str] = []
        """Files in a folder that are not read: for their suffix, or as settings beside the data."""

    def chunks(self, source: Any) -> Iterator[Chunk]:
        if remote.is_uri(source):
            yield from self._uri_chunks(source)
        elif remote.is_ray_dataset(source):
            yield from self._ray_chunks(source)
        elif isinstance(source, str | PathLike):
            paths = self._find_files(Path(source).expanduser())
            for path in paths:
                yield from self._file_chunks(path, is_only_file=len(paths) == 1)
        elif isinstance(source, pa.Table | pa.RecordBatch):
            batches = pa.table(source).to_batches(CHUNK_ROWS)
            yield from arrow_chunks(
                batches, source.schema, "the table", "Arrow", self._error_policy
            )
        elif hasattr(source, "columns") and hasattr(source, "to_numpy"):
            yield Chunk(_frame_columns(source), SourceLocation("the DataFrame"), "DataFrame")
        elif isinstance(source, Mapping):
            columns = {str(k): v for k, v in source.items() if hasattr(v, "__len__")}
            yield Chunk(_as_numpy(columns), SourceLocation("the dict"), "dict of arrays")
        elif isinstance(source, list | tuple) and source and _is_step(source[0]):
            yield chunk_of_rows(list(source), SourceLocation("the list"), "rows")
        elif isinstance(source, list | tuple):
            for item in source:
                yield from self.chunks(item)
        else:
            raise DataError(
                f"Cannot read {describe(source)}. Give a file, folder or glob, a DataFrame, an "
                "Arrow table, a dict of arrays, or a list of these."
            )

    def _uri_chunks(self, uri: str) -> Iterator[Chunk]:
        """Read a temporary copy of what is at a URI. Messages name the URI, not the copy."""
        with tempfile.TemporaryDirectory(prefix="maskrl-") as folder:
            path, folder_uri = remote.download(uri, Path(folder))

            def with_uri(text: str) -> str:
                return text.replace(folder, folder_uri)

            try:
                for chunk in self.chunks(path):
                    location = chunk.location._replace(source=with_uri(chunk.location.source))
                    yield replace(chunk, location=location)
            except MaskRLError as error:
                raise type(error)(with_uri(str(error))) from None
            self._error_policy.first_fault = with_uri(self._error_policy.first_fault)

    def _ray_chunks(self, dataset: Any) -> Iterator[Chunk]:
        tables = remote.ray_tables(dataset)
        first = next(tables, None)
        if first is None:
            return
        batches = (batch for table in chain([first], tables) for batch in table.to_batches())
        yield from arrow_chunks(
            batches, first.schema, "the Ray dataset", "Ray Data", self._error_policy
        )

    def _find_files(self, path: Path) -> list[Path]:
        """Return the files and Minari folders to read for a file, folder or glob, in order."""
        if path.is_file():
            return [path]
        is_glob = not path.exists() and glob.has_magic(str(path))
        roots = [path]
        if is_glob:
            roots = [Path(x) for x in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        files: list[Path] = []
        for root in sorted(roots, key=_natural_key):
            files += self._search(root, visited=set())
        if files:
            return list(dict.fromkeys(files))
        if path.is_dir():
            names = sorted(child.name for child in path.iterdir())
            state = f"holds only {', '.join(names[:8])}" if names else "is empty"
        else:
            state = "matches nothing" if is_glob else "does not exist"
        raise DataError(f"{path} {state}. Give {_FORMATS}.")

    def _search(self, path: Path, visited: set[Path]) -> Iterator[Path]:
        """Yield the data files and Minari folders at or below a path."""
        if not path.exists() or path.resolve() in visited:
            return
        visited.add(path.resolve())
        minari_data = find_minari_data(path)
        if minari_data is not None:
            yield minari_data
        elif path.is_dir():
            for child in sorted(path.iterdir(), key=_natural_key):
                if not child.name.startswith((".", "_")):
                    yield from self._search(child, visited)
        elif _DATA_SUFFIX.search(path.name) or head_of(path, 4) == b"PAR1":
            yield path
        else:
            self.passed_over.append(path.name)

    def _file_chunks(self, path: Path, is_only_file: bool) -> Iterator[Chunk]:
        """Read one file. If it is the only one it must hold steps, and is never passed over."""
        try:
            with naming_source(str(path)):
                chunks = self._open(path)
                if not is_only_file and self._is_sidecar(path):
                    self.passed_over.append(path.name)
                    return
                for chunk in chunks:
                    _add_partition_columns(chunk, path)
                    yield chunk
        except _DAMAGE_ERRORS as error:
            cause = f"{type(error).__name__}: {error}"
            self._error_policy.skip_record(
                str(path), f"it is cut short, damaged or in another format ({cause})"
            )

    def _open(self, path: Path) -> Iterator[Chunk]:
        """Choose the reader for a file by its first bytes and its suffix."""
        minari_data = find_minari_data(path)
        if minari_data is not None:
            return read_minari(minari_data)
        head = head_of(path)
        if head.startswith(b"PAR1") or ".parquet" in path.suffixes:
            return read_parquet(path, self._error_policy)
        if head.startswith(b"ARROW1"):
            return read_arrow(path, self._error_policy)
        if head.startswith(b"PK\3\4") and path.suffix != ".xlsx":
            return read_npz(path)
        text = head.decode(encoding_of(head), "ignore").lstrip()
        if "\0" in text or head.startswith(b"\x80"):  # Some other binary file, or a pickle.
            raise DataError(f"its format is not one that is read. Give {_FORMATS}.")
        if not text or text[0] in "{[" or ".json" in "".join(path.suffixes):
            return read_json(path, self._error_policy, self._names_by_role)
        return read_csv(path, self._error_policy)

    def _is_sidecar(self, path: Path) -> bool:
        """Return whether a file is small, valid JSON with no actions, such as a run's settings."""
        if path.suffix != ".json" or path.stat().st_size > _MAX_SIDECAR_BYTES:
            return False
        try:
            document = json.loads(path.read_bytes())
        except ValueError:
            return False
        user_name = str(self._names_by_role.get("action", "action"))
        names = "|".join([*USUAL_NAMES["action"].split(), re.escape(user_name)])
        # The name may go on, as in "action_0", "action.x" or "action[0]".
        action_column = rf'"({names})(_?\d+|[./\[][^"]*)?"'
        return not re.search(action_column, json.dumps(document), re.I)


def _natural_key(path: Path) -> list[str]:
    """Return a sort key that puts part2 before part10. Long words are hashes, and sort as text."""
    words = re.findall(r"[0-9A-Za-z]{16,}|\d+|.", str(path))
    return [word.zfill(16) if word.isdecimal() else word for word in words]


def _frame_columns(frame: Any) -> dict[str, Any]:
    """Return a DataFrame's columns as arrays, with the named levels of its index."""
    index_names = getattr(getattr(frame, "index", None), "names", ())
    levels = [name for name in index_names if name and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    return {str(name): _series_values(frame[name]) for name in frame.columns}


def _series_values(series: Any) -> np.ndarray:
    """Return a DataFrame's column as an array, with None for pandas' own missing value."""
    if getattr(series, "hasnans", False) and not isinstance(series.dtype, np.dtype):
        return series.to_numpy(object, na_value=None)
    return series.to_numpy()


def _add_partition_columns(chunk: Chunk, path: Path) -> None:
    """Add the ids that a partitioned table has only in its folders' names, such as agent=a."""
    for folder in path.parent.parts:
        name, equals, value = folder.partition("=")
        if equals and role_of(name) in ("agent", "episode", "policy") and name not in chunk.columns:
            chunk.columns[name] = [unquote(value)] * length_of(chunk.columns)


def _is_step(item: Any) -> bool:
    """Return whether an item of a list is one step: a dict with a lone action or reward."""
    return isinstance(item, Mapping) and any(
        not hasattr(value, "__len__") and role_of(str(name)) in ("reward", "action")
        for name, value in item.items()
    )


def _as_numpy(column: Any) -> Any:
    """Convert Series and tensors, also inside dicts, to NumPy's arrays."""
    if isinstance(column, Mapping):
        return {key: _as_numpy(child) for key, child in column.items()}
    if hasattr(column, "__array__") and not isinstance(column, pa.Array | pa.ChunkedArray):
        return np.asarray(column)
    return column
