"""From what the user passes as a dataset to chunks, by recognising each file's format."""

import errno
import glob
import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from maskrl.data import remote
from maskrl.data.chunk import CHUNK_ROWS, Chunk, ErrorPolicy, SourceLocation, naming_source
from maskrl.data.column_mapping import (
    OPTION_NAMES,
    USUAL_NAMES,
    NamesByRole,
    names_given_for,
    role_of,
    roles_named_by,
)
from maskrl.data.columns import check_names_differ, length_of
from maskrl.data.formats import unpacking
from maskrl.data.formats.arrow_file import arrow_chunks, read_arrow, read_arrow_stream, read_parquet
from maskrl.data.formats.csv_file import read_csv
from maskrl.data.formats.json_file import chunk_of_rows, read_json
from maskrl.data.formats.minari_folder import find_minari_data, read_minari
from maskrl.data.formats.npz_file import read_npz
from maskrl.data.formats.text import open_text
from maskrl.data.formats.xlsx_file import read_xlsx
from maskrl.data.rllib_packed import is_packed
from maskrl.errors import DataError
from maskrl.spec.spaces import describe

_DATA_SUFFIX = re.compile(
    r"\.(parquet|pq|arrow|feather|jsonl?|ndjson|csv|tsv|npz)(\.(gz|bz2|zst|lz4))?$", re.I
)
"""The suffixes that a folder is searched for."""
_LAST_RESORT_SUFFIXES = (".zip", ".xlsx")
"""Those that are read only if there is nothing else. Beside other logs they are mostly copies."""
_FORMATS = "Parquet, Arrow, JSON, JSON Lines, CSV, Excel or NPZ files, or a Minari dataset"
_DAMAGE_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    KeyError,
    RecursionError,
    zlib.error,
    zipfile.BadZipFile,
    SyntaxError,  # In a workbook's XML.
    pa.ArrowException,
)
"""The exceptions that the formats' libraries raise on a damaged file."""
_MAX_SIDECAR_BYTES = 2**16
_HEAD_CHARACTERS = 2**16
_MAX_NESTING = 4


class SourceReader:
    """The reader of every kind of source that `read_dataset` takes."""

    def __init__(self, error_policy: ErrorPolicy, names_by_role: NamesByRole) -> None:
        self._error_policy = error_policy
        self._names_by_role = names_by_role
        self._shown_as: dict[str, str] = {}
        """What each temporary copy stands for in messages, the innermost last."""
        self.passed_over: list[str] = []
        """Files in a folder that are not read: for their suffix, or as settings beside the data."""
        self.problems: list[str] = []

    def chunks(self, source: Any) -> Iterator[Chunk]:
        if remote.is_uri(source):
            yield from self._uri_chunks(source)
        elif remote.is_ray_dataset(source):
            yield from self._ray_chunks(source)
        elif isinstance(source, str | PathLike):
            yield from self._path_chunks(Path(source).expanduser())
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
        elif isinstance(source, list | tuple) and source and self._is_step(source[0]):
            with naming_source("the list"):
                yield chunk_of_rows(list(source), SourceLocation("the list"), "rows")
        elif isinstance(source, list | tuple):
            for item in source:
                yield from self.chunks(item)
        else:
            raise DataError(
                f"Cannot read {describe(source)}. Give a file, folder or glob, a DataFrame, an "
                "Arrow table, a dict of arrays, or a list of these."
            )

    def _path_chunks(self, path: Path) -> Iterator[Chunk]:
        paths = self._find_files(path)
        for file in paths:
            yield from self._file_chunks(file, path, is_only_file=len(paths) == 1)

    def _uri_chunks(self, uri: str) -> Iterator[Chunk]:
        with self._temporary_folder() as folder:
            path, self._shown_as[str(folder)] = remote.download(uri, folder)
            yield from self._path_chunks(path)

    @contextmanager
    def _temporary_folder(self) -> Iterator[Path]:
        """Yield a folder for copies. Whoever fills it says in `_shown_as` what they stand for."""
        if len(self._shown_as) > _MAX_NESTING:
            raise DataError(f"it is packed over {_MAX_NESTING} times. Unpack it yourself.")
        shown_before = dict(self._shown_as)
        with tempfile.TemporaryDirectory(prefix="maskrl-") as folder:
            try:
                yield Path(folder)
            finally:
                self._shown_as = shown_before

    def _shown(self, text: object) -> str:
        """Return a path or a message with the names of the originals for those of their copies."""
        shown = str(text)
        for copy, original in reversed(self._shown_as.items()):
            shown = shown.replace(copy, original)
        return shown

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
        files = list(dict.fromkeys(files))
        usual = [x for x in files if x.suffix.lower() not in _LAST_RESORT_SUFFIXES]
        if usual:
            self.passed_over += [x.name for x in files if x.suffix.lower() in _LAST_RESORT_SUFFIXES]
        if files:
            return usual or files
        if path.is_dir():
            names = sorted(child.name for child in path.iterdir())
            state = f"holds only {', '.join(names[:8])}" if names else "is empty"
        else:
            state = "matches nothing" if is_glob else "does not exist"
        raise DataError(f"{self._shown(path)} {state}. Give {_FORMATS}.")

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
                if not child.name.startswith((".", "_", "~$")):
                    yield from self._search(child, visited)
        elif _has_data_suffix(path) or _head_of(path).startswith(b"PAR1"):
            yield path
        else:
            self.passed_over.append(path.name)

    def _file_chunks(self, path: Path, root: Path, is_only_file: bool) -> Iterator[Chunk]:
        """Read one file. If it is the only one it must hold steps, and is never passed over."""
        source = self._shown(path)
        with self._reporting_damage(source), naming_source(source):
            if not is_only_file and self._is_sidecar(path):
                self.passed_over.append(path.name)
                return
            for chunk in self._open(path, source):
                self._add_partition_columns(chunk, path, root)
                yield chunk

    @contextmanager
    def _reporting_damage(self, source: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE_ERRORS as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise DataError(
                    f"{source}: the temporary folder is full. Point TMPDIR at a disk with room."
                ) from None
            cause = self._shown(f"{type(error).__name__}: {error}")
            self._error_policy.skip_record(
                source, f"it is cut short, damaged or in another format ({cause})"
            )

    def _open(self, path: Path, source: str) -> Iterator[Chunk]:
        """Choose the reader for a file by its first bytes and its suffix."""
        error_policy = self._error_policy
        minari_data = find_minari_data(path)
        if minari_data is not None:
            return read_minari(minari_data, self._shown(minari_data), self.problems.append)
        head = _head_of(path)
        codec = unpacking.codec_of(head)
        if codec is not None:
            return self._decompressed_chunks(path, source, codec)
        if head.startswith(b"PK\3\4"):
            return self._open_zip(path, source)
        if head.startswith(b"PAR1") or ".parquet" in path.suffixes:
            return read_parquet(path, source, error_policy)
        if head.startswith(b"ARROW1"):
            return read_arrow(path, source, error_policy)
        if head.startswith(b"\xff\xff\xff\xff"):
            return read_arrow_stream(path, source, error_policy)
        with open_text(path) as file:
            text = file.read(_HEAD_CHARACTERS).lstrip()
        if "\0" in text[:100] or head.startswith(b"\x80"):  # Some other binary file, or a pickle.
            raise DataError(f"its format is not one that is read. Give {_FORMATS}.")
        if not text or text[0] in "{[" or ".json" in "".join(path.suffixes):
            return read_json(path, source, error_policy, self._names_by_role)
        return read_csv(path, source, error_policy, self._names_by_role)

    def _open_zip(self, path: Path, source: str) -> Iterator[Chunk]:
        names = unpacking.member_names(path)
        if "xl/workbook.xml" in names:
            return read_xlsx(path, source, self._names_by_role)
        if all(name.endswith(".npy") for name in names):
            return read_npz(path, source)
        return self._extracted_chunks(path, source, names)

    def _decompressed_chunks(self, path: Path, source: str, codec: str) -> Iterator[Chunk]:
        """Read what a compressed file holds. With `skip_bad`, that is all up to any damage."""
        with self._temporary_folder() as folder:
            copy = folder / path.name
            self._shown_as[str(copy)] = source
            with self._reporting_damage(source):
                unpacking.decompress(path, codec, copy)
            yield from self._open(copy, source)

    def _extracted_chunks(self, path: Path, source: str, names: list[str]) -> Iterator[Chunk]:
        """Read a zip archive as a folder. A lone file in it may have any name."""
        with self._temporary_folder() as folder:
            self._shown_as[str(folder)] = source
            unpacking.extract(path, folder)
            is_lone = len(names) == 1 and not PurePosixPath(names[0]).is_absolute()
            yield from self._path_chunks(folder / names[0] if is_lone else folder)

    def _add_partition_columns(self, chunk: Chunk, path: Path, root: Path) -> None:
        """Add the columns that a partitioned table has only in its folders' names, as agent=a.

        The folders that the user has named may be about anything, so only ids are taken from them.
        """
        for folder in path.parent.parts:
            name, equals, text = folder.partition("=")
            if not equals or name in chunk.columns:
                continue
            roles = roles_named_by([name], self._names_by_role)
            is_id = role_of(name) in ("agent", "episode", "policy")
            is_taken = roles & roles_named_by(chunk.columns, self._names_by_role) - {"obs"}
            if is_id or (roles and not is_taken and folder not in root.parts):
                value = None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text)
                chunk.columns[name] = [value] * length_of(chunk.columns)

    def _is_sidecar(self, path: Path) -> bool:
        """Return whether a file is small, valid JSON with no actions, such as a run's settings."""
        if path.suffix != ".json" or path.stat().st_size > _MAX_SIDECAR_BYTES:
            return False
        try:
            document = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            return False
        if path.name == "dataset_info.json":  # Hugging Face's, which lists the columns' types.
            return True
        usual = [*USUAL_NAMES["action"].split(), "chosen"]
        names = "|".join(map(re.escape, usual + self._names_given_for("action", "chosen")))
        # The name may go on, as in "action_0", "action.x" or "action[0]".
        action_column = rf'"({names})(_?\d+|[./\[][^"]*)?"'
        return not re.search(action_column, json.dumps(document, ensure_ascii=False), re.I)

    def _is_step(self, item: Any) -> bool:
        """Return whether an item of a list is one step: a dict with a lone action or reward."""
        if not isinstance(item, Mapping):
            return False
        names = OPTION_NAMES["chosen"].split() + self._names_given_for("action", "chosen", "reward")
        return any(
            (role_of(str(name)) in ("reward", "action") or name in names)
            and (isinstance(value, str) or not hasattr(value, "__len__"))
            and not is_packed(value)
            for name, value in item.items()
        )

    def _names_given_for(self, *roles: str) -> list[str]:
        return [name for role in roles for name in names_given_for(role, self._names_by_role)]


def _head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _has_data_suffix(path: Path) -> bool:
    return bool(_DATA_SUFFIX.search(path.name)) or path.suffix.lower() in _LAST_RESORT_SUFFIXES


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
    check_names_differ(map(str, frame.columns))
    return {str(name): _series_values(frame[name]) for name in frame.columns}


def _series_values(series: Any) -> np.ndarray:
    """Return a DataFrame's column as an array, with None for pandas' own missing value."""
    if getattr(series, "hasnans", False) and not isinstance(series.dtype, np.dtype):
        return series.to_numpy(object, na_value=None)
    return series.to_numpy()


def _as_numpy(column: Any) -> Any:
    """Convert Series and tensors, also inside dicts, to NumPy's arrays."""
    if isinstance(column, Mapping):
        return {key: _as_numpy(child) for key, child in column.items()}
    if hasattr(column, "__array__") and not isinstance(column, pa.Array | pa.ChunkedArray):
        return np.asarray(column)
    return column
