"""RLlib's JSON batches, a JSON object of columns, a list of rows, and JSON Lines.

A file is a series of documents, usually one a line. Each is either one step, or a table of steps.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from maskrl import safe_pickle
from maskrl.data.chunk import CHUNK_ROWS, Chunk, ErrorPolicy, SourceLocation
from maskrl.data.column_mapping import END_ROLES, NamesByRole, role_of
from maskrl.data.columns import is_column, length_of
from maskrl.data.formats.short_batches import ShortBatches
from maskrl.data.formats.text import open_text
from maskrl.data.rllib_packed import is_packed, unpack
from maskrl.errors import DataError

_NOT_WHITESPACE = re.compile(r"[^ \t\n\r]")


def read_json(
    path: Path, source: str, error_policy: ErrorPolicy, names_by_role: NamesByRole
) -> Iterator[Chunk]:
    steps = _StepBuffer(source)
    short_batches = ShortBatches(source)
    with open_text(path) as file:
        documents = _documents(file, source, error_policy)
        first_two = list(islice(documents, 2))
        is_alone = len(first_two) == 1
        is_step = None
        for line, document in chain(first_two, documents):
            if short_batches.add(document, line):
                yield from steps.flush()
                yield from short_batches.flush(if_full=True)
                continue
            yield from short_batches.flush()
            if short_batches.add(document, line):  # It differs from those before it.
                continue
            is_step = _is_step(document, names_by_role, previous=is_step, is_alone=is_alone)
            if is_step:
                steps.append(document, line)
                if len(steps) == CHUNK_ROWS:
                    yield from steps.flush()
                continue
            yield from steps.flush()
            try:
                chunks = list(_table_chunks(document, f"{source}, line {line}", names_by_role))
            except DataError as error:
                error_policy.skip_line(source, line, str(error))
            else:
                yield from chunks
        yield from steps.flush()
        yield from short_batches.flush()


def chunk_of_rows(rows: list[Any], location: SourceLocation, format_name: str) -> Chunk:
    """Make a chunk of steps that are each a dict. A key that a step lacks is None there."""
    for row, step in enumerate(rows):
        if not isinstance(step, Mapping):
            raise DataError(f"item {row} is not an object. Give each step its columns' names")
    names = dict.fromkeys(name for step in rows for name in step)
    columns = {name: [step.get(name) for step in rows] for name in names}
    return Chunk(columns, location, format_name)


class _StepBuffer:
    """The documents that are single steps, until they are made into a chunk."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._first_row = 0
        self._steps: list[Any] = []
        self._lines: list[int] = []

    def __len__(self) -> int:
        return len(self._steps)

    def append(self, step: Any, line: int) -> None:
        self._steps.append(step)
        self._lines.append(line)

    def flush(self) -> Iterator[Chunk]:
        """Yield the steps as a chunk, if there are any, and empty the buffer."""
        if self._steps:
            location = SourceLocation(self._source, self._first_row, np.array(self._lines))
            yield chunk_of_rows(self._steps, location, "JSON Lines")
            self._first_row += len(self._steps)
            self._steps.clear()
            self._lines.clear()


# From text to documents.


def _documents(file: IO[str], source: str, error_policy: ErrorPolicy) -> Iterator[tuple[int, Any]]:
    """Yield each document, after the number of the line on which it begins."""
    number = 0
    is_first = True
    while line := file.readline(safe_pickle.MOST_BYTES):
        number += 1
        if len(line) == safe_pickle.MOST_BYTES:
            raise safe_pickle.too_large()._at(f"line {number}")._at(source)
        if not line.strip():
            continue
        try:
            document = json.loads(line)
        except json.JSONDecodeError as error:
            if is_first and _continues_on_next_line(line, error):
                blank_lines = "\n" * (number - 1)
                yield from _multiline_documents(
                    blank_lines + line + file.read(safe_pickle.MOST_BYTES)
                )
                return
            error_policy.skip_line(source, number, _not_json(error))
        except RecursionError:
            error_policy.skip_line(source, number, "it is nested too deeply")
        else:
            yield number, document
        is_first = False


def _continues_on_next_line(line: str, error: json.JSONDecodeError) -> bool:
    """Return whether a line is valid as far as it goes, and ends as indented JSON's lines do."""
    text = line.rstrip()
    return text[-1] in "[{,]}" and error.pos >= len(text)


def _multiline_documents(text: str) -> Iterator[tuple[int, Any]]:
    """Yield as `_documents` does, from a whole text whose documents span several lines."""
    if len(text) > safe_pickle.MOST_BYTES:
        raise safe_pickle.too_large()
    decoder = json.JSONDecoder()
    line = 1
    start = end = 0
    while match := _NOT_WHITESPACE.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(f"line {error.lineno}: {_not_json(error)}. Correct it.") from None
        yield line, document


def _not_json(error: json.JSONDecodeError) -> str:
    return f"it is cut short or is not JSON ({error.msg}, character {error.colno})"


# Telling a step from a table.


def _is_step(
    document: Any, names_by_role: NamesByRole, previous: bool | None = None, is_alone: bool = False
) -> bool:
    """Return whether a document is one step, and not a table of steps.

    That is not always plain: {"obs": [0.1, 0.2], "action": [1, 0]} may be one step with two
    vectors, or two steps. The surest evidence is weighed first.

    Args:
        previous: The answer for the document before it, if there is one.
        is_alone: Whether it is the only document of its file.
    """
    if not isinstance(document, dict) or _is_rllib_batch(document) or _inner_table(document):
        return False
    values = _RoleValues(document, names_by_role)
    if values.has_packed_column():
        return False
    if values.has_scalar():
        return True
    if values.has_reward_column():
        return False
    if previous is not None:
        return previous
    if not values.have_lengths_of_columns():
        # It is no valid table. With several rewards it is no step either, and fails as a table.
        return values.has_at_most_one_reward()
    return not is_alone and not values.has_nested_observations()


class _RoleValues:
    """The innermost values of a document's observation, action and reward, as evidence.

    The methods after `has_scalar` take it that this was false, so that every value is a list.
    """

    def __init__(self, document: dict[str, Any], names_by_role: NamesByRole) -> None:
        user_roles = {name: role for role, name in names_by_role.items() if isinstance(name, str)}
        by_role = {
            user_roles.get(name) or role_of(name): _innermost_values(value)
            for name, value in document.items()
        }
        self._obs = by_role.get("obs", [])
        self._rewards = by_role.get("reward")
        self._actions_and_rewards = by_role.get("action", []) + (self._rewards or [])
        self._all = self._obs + self._actions_and_rewards
        if not self._all:  # None of the three is recognised, so the other keys have to tell.
            self._all = list(chain.from_iterable(by_role.values()))

    def has_packed_column(self) -> bool:
        return any(map(is_packed, self._all))

    def has_scalar(self) -> bool:
        """Return whether some value is no list, and so cannot be a column."""
        return not all(isinstance(value, list) for value in self._all)

    def has_reward_column(self) -> bool:
        """Return whether there are as many rewards as actions, and not just one of each."""
        lengths = self._step_counts()
        return self._rewards is not None and len(lengths) == 1 and lengths != {1}

    def have_lengths_of_columns(self) -> bool:
        """Return whether the lists are equally long. Observations may have a final one extra."""
        lengths = self._step_counts()
        steps = min(lengths, default=0)
        return len(lengths) <= 1 and all(len(obs) in (steps, steps + 1) for obs in self._obs)

    def has_at_most_one_reward(self) -> bool:
        return self._rewards is None or len(self._rewards[0]) == 1

    def has_nested_observations(self) -> bool:
        """Return whether an observation begins with a list or object, as a column of them would."""
        return any(obs and isinstance(obs[0], list | dict) for obs in self._obs)

    def _step_counts(self) -> set[int]:
        """Return the numbers of steps that the actions and rewards would have as columns."""
        return {len(value) for value in self._actions_and_rewards}


def _innermost_values(value: Any) -> list[Any]:
    """Return what is inside nested objects. One that pandas has keyed by its index is a list."""
    if not isinstance(value, dict):
        return [value]
    if _is_keyed_by_index(value):
        return [list(value.values())]
    return [inner for child in value.values() for inner in _innermost_values(child)]


def _is_keyed_by_index(value: dict[str, Any]) -> bool:
    return bool(value) and all(key.isdecimal() for key in value)


def _is_rllib_batch(document: dict[str, Any]) -> bool:
    return "policy_batches" in document or document.get("type") == "SampleBatch"


def _inner_table(document: dict[str, Any]) -> list[Any] | None:
    """Return the list of steps or episodes inside an object that has no column of its own."""
    if any(role_of(name) in ("obs", "action") for name in document):
        return None
    values = list(document.values())
    if _is_keyed_by_index(document) and all(isinstance(value, dict) for value in values):
        return values  # pandas' orient="index".
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        # pandas' orient="split".
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict):
        return lists[0]  # Such as {"version": 1, "steps": [...]}.
    return None


# From a table to chunks.


def _table_chunks(document: Any, source: str, names_by_role: NamesByRole) -> Iterator[Chunk]:
    """Yield the chunks of a document that is not a single step."""
    if isinstance(document, list):
        yield from _list_chunks(document, source, names_by_role)
    elif not isinstance(document, dict):
        raise DataError("it is neither an object nor a list")
    elif isinstance(document.get("policy_batches"), dict):
        for policy, batch in document["policy_batches"].items():
            location = SourceLocation(f"{source}, policy {policy!r}")
            yield Chunk(_columns(batch), location, "RLlib JSON", policy=policy, is_rllib=True)
    elif items := _inner_table(document):
        yield from _list_chunks(items, source, names_by_role)
    elif document.get("type") == "SampleBatch":
        yield Chunk(_columns(document), SourceLocation(source), "RLlib JSON", is_rllib=True)
    else:
        yield Chunk(_columns(document), SourceLocation(source), "JSON of columns")


def _list_chunks(items: list[Any], source: str, names_by_role: NamesByRole) -> Iterator[Chunk]:
    """Yield the chunks of a list whose items are steps, or tables such as episodes."""
    if not items:
        return
    if isinstance(items[0], dict) and not _is_step(items[0], names_by_role):
        for index, table in enumerate(items):
            yield from _table_chunks(table, f"{source}, item {index}", names_by_role)
    else:
        yield chunk_of_rows(items, SourceLocation(source), "JSON of rows")


def _columns(batch: Any) -> dict[str, Any]:
    """Return the columns of an object of columns, unpacked."""
    if not isinstance(batch, dict):
        raise DataError("a batch is not an object of columns")
    columns = {}
    for name, value in batch.items():
        if is_packed(value):
            try:
                value = unpack(value)
            except DataError as error:
                raise error._at(f"column {name}") from None
        elif isinstance(value, dict) and _is_keyed_by_index(value):
            value = list(value.values())  # As pandas writes a column.
        if is_column(value):
            columns[name] = value
    action_lengths = [length_of(x) for name, x in columns.items() if role_of(name) == "action"]
    scalars = {name: value for name, value in batch.items() if name not in columns}
    return columns | _episode_columns(scalars, count=max(action_lengths, default=0))


def _episode_columns(scalars: dict[str, Any], count: int) -> dict[str, Any]:
    """Make columns of the ids and endings that are given once, for a whole episode."""
    columns = {}
    for name, value in scalars.items():
        role = role_of(name)
        if role in ("episode", "agent", "policy"):
            columns[name] = [value] * count
        elif role in END_ROLES and count:
            columns[name] = [False] * (count - 1) + [value]
    return columns
