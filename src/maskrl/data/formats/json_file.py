"""RLlib's JSON batches, a JSON object of columns, a list of rows, and JSON Lines."""

import io
import json
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from maskrl import safe_pickle
from maskrl.data.chunk import CHUNK_ROWS, Chunk, ErrorPolicy, SourceLocation
from maskrl.data.column_mapping import role_of
from maskrl.data.columns import length_of
from maskrl.data.formats.text import encoding_of, head_of, open_bytes
from maskrl.data.rllib_packed import is_packed, unpack
from maskrl.errors import DataError


def read_json(path: Path, skipped: ErrorPolicy, named: Mapping[str, Any]) -> Iterator[Chunk]:
    rows: list[Any] = []
    lines: list[int] = []
    first_row = 0

    def rows_so_far() -> Iterator[Chunk]:
        nonlocal first_row
        if rows:
            place = SourceLocation(str(path), first_row, np.array(lines))
            yield Chunk(columns_of_rows(rows, place), place, "JSON Lines")
            first_row += len(rows)
            del rows[:], lines[:]

    with io.TextIOWrapper(open_bytes(path), encoding_of(head_of(path))) as file:
        documents, was_row = _documents(file, path, skipped), None
        head = list(islice(documents, 2))
        for line, document in chain(head, documents):
            if was_row := _is_row(document, named, was_row, is_alone=len(head) == 1):
                rows.append(document)
                lines.append(line)
                yield from rows_so_far() if len(rows) == CHUNK_ROWS else ()
                continue
            yield from rows_so_far()
            source = f"{path}, line {line}"
            try:
                chunks = list(_chunks(document, source, named))
            except DataError as error:
                skipped.line(source, str(error))
            else:
                yield from chunks
        yield from rows_so_far()


def columns_of_rows(rows: list[Any], place: SourceLocation) -> dict[str, Any]:
    for row, value in enumerate(rows):
        if not isinstance(value, Mapping):
            raise DataError(f"{place.of(row)} is not an object. Give each step its columns' names.")
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _documents(file: IO[str], path: Path, skipped: ErrorPolicy) -> Iterator[tuple[int, Any]]:
    """(the line where it begins, its value) for each. One may also be spread over many lines."""
    number, is_first = 0, True
    while line := file.readline(safe_pickle.MOST_BYTES):
        number += 1
        if len(line) == safe_pickle.MOST_BYTES:
            raise safe_pickle.too_large()._at(f"line {number}")
        if not line.strip():
            continue
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError as error:
            if is_first and line.rstrip()[-1] in "[{,]}" and error.pos >= len(line.rstrip()):
                yield from _spread("\n" * (number - 1) + line + file.read(safe_pickle.MOST_BYTES))
                return
            skipped.line(f"{path}, line {number}", _not_json(error))
        except RecursionError:
            skipped.line(f"{path}, line {number}", "it is nested too deeply")
        is_first = False


def _spread(text: str) -> Iterator[tuple[int, Any]]:
    if len(text) > safe_pickle.MOST_BYTES:
        raise safe_pickle.too_large()
    decoder, end, start, line = json.JSONDecoder(), 0, 0, 1
    while (after := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        line, start = line + text.count("\n", start, after), after
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(f"line {error.lineno}: {_not_json(error)}. Correct it.") from None
        yield line, document


def _not_json(error: json.JSONDecodeError) -> str:
    return f"it is cut short or is not JSON ({error.msg}, character {error.colno})"


def _is_row(
    document: Any, named: Mapping[str, Any], was_row: bool | None = None, is_alone: bool = False
) -> bool:
    """Whether it is one step, and not columns. In doubt it is like the one before it."""
    if not isinstance(document, dict) or "policy_batches" in document or _wrapped(document):
        return False
    names = {name: role for role, name in named.items() if isinstance(name, str)}
    own = {names.get(name) or role_of(name): _ends(x) for name, x in document.items()}
    obs, rest = own.get("obs", []), [*own.get("action", []), *own.get("reward", [])]
    values = (obs + rest) or [x for ends in own.values() for x in ends]
    if document.get("type") == "SampleBatch" or any(map(is_packed, values)):
        return False
    if not all(isinstance(x, list) for x in values):
        return True
    lengths = {len(x) for x in rest}
    if "reward" in own and lengths != {1} and len(lengths) == 1:
        return False
    if was_row is not None:
        return was_row
    if len(lengths) > 1 or any(len(x) - min(lengths, default=0) not in (0, 1) for x in obs):
        return "reward" not in own or len(own["reward"][0]) == 1
    return not is_alone and not any(isinstance(y, list | dict) for x in obs for y in x[:1])


def _ends(value: Any) -> list[Any]:
    """What is inside nested objects. One that pandas has keyed by its index counts as a list."""
    if not isinstance(value, dict):
        return [value]
    if value and all(key.isdecimal() for key in value):
        return [list(value.values())]
    return [x for child in value.values() for x in _ends(child)]


def _wrapped(document: dict[str, Any]) -> Any:
    """The table inside an object that has no column of its own."""
    if any(role_of(name) in ("obs", "action") for name in document):
        return None
    if document and all(key.isdecimal() and isinstance(x, dict) for key, x in document.items()):
        return list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    lists = [x for x in document.values() if isinstance(x, list)]
    return lists[0] if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict) else None


def _chunks(document: Any, source: str, named: Mapping[str, Any]) -> Iterator[Chunk]:
    if isinstance(document, dict) and isinstance(document.get("policy_batches"), dict):
        for policy, batch in document["policy_batches"].items():
            place = SourceLocation(f"{source}, policy {policy!r}")
            yield Chunk(_columns(batch), place, "RLlib JSON", policy=policy)
    elif isinstance(document, dict) and not _wrapped(document):
        kind = "RLlib JSON" if document.get("type") == "SampleBatch" else "JSON of columns"
        yield Chunk(_columns(document), SourceLocation(source), kind)
    elif isinstance(rows := _wrapped(document) if isinstance(document, dict) else document, list):
        if rows and isinstance(rows[0], dict) and not _is_row(rows[0], named):
            for index, episode in enumerate(rows):
                yield from _chunks(episode, f"{source}, item {index}", named)
        elif rows:
            yield Chunk(
                columns_of_rows(rows, SourceLocation(source)),
                SourceLocation(source),
                "JSON of rows",
            )
    else:
        raise DataError("it is neither an object nor a list")


def _columns(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, dict):
        raise DataError("a batch is not an object of columns")
    columns = {}
    for name, column in batch.items():
        if is_packed(column):
            try:
                column = unpack(column)
            except DataError as error:
                raise error._at(f"column {name}") from None
        elif isinstance(column, dict) and column and all(key.isdecimal() for key in column):
            column = list(column.values())  # As pandas writes a column, by its index.
        if isinstance(column, list | tuple | dict) or np.ndim(column):
            columns[name] = column
    count = max(
        (length_of(x) for name, x in columns.items() if role_of(name) == "action"), default=0
    )
    for name in batch.keys() - columns.keys():  # Said once, of the whole episode.
        if role_of(name) in ("episode", "agent", "policy"):
            columns[name] = [batch[name]] * count
        elif role_of(name) in ("terminated", "truncated", "done") and count:
            columns[name] = [False] * (count - 1) + [batch[name]]
    return columns
