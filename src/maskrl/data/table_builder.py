"""Accumulating one policy's chunks into whole columns."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from maskrl.data import trees
from maskrl.data.chunk import Chunk, ErrorPolicy, RowErrors, RowOrigins, Schema, SourceLocation
from maskrl.data.chunk_parser import ChunkParser, UnevenColumns, check_length
from maskrl.data.column_mapping import PROBABILITY_ROLES, Roles
from maskrl.data.columns import as_list, length_of
from maskrl.data.durations import as_numbers, names_of_numbers
from maskrl.data.labels import LabelCoder
from maskrl.data.masks import MaskColumn
from maskrl.data.plain_arrow import plain
from maskrl.data.sets import SetColumn
from maskrl.data.spill_array import SpillArray
from maskrl.data.trees import Tree
from maskrl.spec.sets.declarations import unbounded_sets
from maskrl.spec.spaces import Keys

_OPTIONAL_ROLES = ("next_obs", "logits")
"""The roles that a chunk can do without. If another has no usable value, the chunk is skipped."""
_UNCOMPARED_ROLES = (
    *("bad", "after_gap", "is_sampled", "logits", "clock", "start", "spare", "next_mask"),
    *PROBABILITY_ROLES,
)
"""The roles that need not be in a chunk as they were in those before it."""
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d{0,30})(\.0)?")
_SCIENTIFIC = re.compile(r"\d[.,](?P<decimals>\d+)E\+(?P<exponent>\d\d)", re.I)


class IdEncoder:
    """A numbering of ids, such as those of episodes, in the order that they first appear."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {}
        self.ids: list[Any] = []
        """The id of each code, as it first appeared."""

    def rounded_id(self) -> Any:
        """Return an id that has been through a float and lost its last digits, if there is one."""
        for value in self.ids:
            if isinstance(value, float) and abs(value) > 2**53:
                return value
            number = isinstance(value, str) and _SCIENTIFIC.fullmatch(value)
            if number and int(number["exponent"]) > min(len(number["decimals"]), 15):
                return value
        return None

    def encode(self, column: Any) -> np.ndarray:
        """Return the code of each row, or -1 where its id is missing."""
        column = plain(column)
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iu":
            column = pa.array(column)
        if isinstance(column, pa.Array) and not pa.types.is_nested(column.type):
            # Only the distinct ids pass through Python.
            encoded = column.dictionary_encode()
            codes = [*map(self._code_of, encoded.dictionary.to_pylist()), -1]
            return np.array(codes, np.int32)[encoded.indices.fill_null(-1).to_numpy()]
        return np.array([self._code_of(x) for x in as_list(column)], np.int32)

    def _code_of(self, value: Any) -> int:
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, str):
            value = value.strip()
        if value is None or value == "" or value != value:  # The last is true of NaN.
            return -1
        if isinstance(value, list | dict):
            value = str(value)
        key = value
        if isinstance(value, str) and (number := _WHOLE_NUMBER.fullmatch(value)):
            key = int(number[1])  # A CSV's "7" is a Parquet file's 7, but "007" is not.
        if key not in self._codes:
            self._codes[key] = len(self.ids)
            self.ids.append(value)
        return self._codes[key]


@dataclass
class _ParsedChunk:
    """One policy's rows of a chunk."""

    columns: dict[str, Tree]
    location: SourceLocation
    rows: np.ndarray | None

    @property
    def count(self) -> int:
        return len(self.columns["bad"])

    @property
    def shapes(self) -> dict[str, Any]:
        compared = self.columns.keys() - {*_UNCOMPARED_ROLES, "next_obs"}
        return {role: trees.row_shapes(self.columns[role]) for role in compared}


class TableBuilder:
    """The columns of one policy's `StepTable`, growing a chunk at a time.

    Bad rows are kept, with a stand-in for what is wrong and a mark in the column "bad".
    """

    def __init__(self, schema: Schema, mask_column: MaskColumn, error_policy: ErrorPolicy) -> None:
        self.schema = schema
        self.mask_column = mask_column
        self._error_policy = error_policy
        self.rows = 0
        self.origins = RowOrigins()
        self.episodes = IdEncoder()
        self.agents = IdEncoder()
        self.labels = {
            role: LabelCoder(words_are_flags=role == "obs") for role in ("obs", "action")
        }
        self.sets: dict[Keys, SetColumn] = {}
        if schema.observation_space is not None:
            source = mask_column.source
            skip = [source.keys] if source.place == "obs" else []
            self.sets = {
                x.keys: SetColumn(x) for x in unbounded_sets(schema.observation_space, skip)
            }
        self._spare_names: list[str] | None = None
        self.names: dict[str, str] = {}
        """The name of each role's column in the log."""
        self._nestings: dict[str, Tree] = {}
        """Each role's tree, with a placeholder for each array."""
        self._arrays: dict[tuple[str, Keys], SpillArray] = defaultdict(SpillArray)
        self._odd_chunks: list[_ParsedChunk] = []
        """The latest chunks, if they are unlike those before. They may be the right ones."""

    def add(
        self, chunk: Chunk, roles: Roles, spare: dict[str, Any], rows: np.ndarray | None = None
    ) -> None:
        """Parse a chunk and append it. `rows` are those of this policy, if not all are.

        Of the `spare` columns, those that hold numbers in the first chunk are kept.
        """
        count = length_of(roles["action"].values)
        errors = RowErrors(self._error_policy, chunk.location.of)
        errors.rows.update(chunk.bad_rows)
        parser = ChunkParser(
            roles=roles,
            schema=self.schema,
            mask_column=self.mask_column,
            is_rllib=chunk.is_rllib,
            earlier_names=self.names,
            labels=self.labels,
            sets=self.sets,
            errors=errors,
        )
        try:
            columns = parser.parse()
            columns["episode"] = _id_codes(self.episodes, "episode", roles, count, errors)
            columns["agent"] = _id_codes(self.agents, "agent", roles, count, errors)
            is_usable = all(columns[x] is not None for x in columns.keys() - _OPTIONAL_ROLES)
        except UnevenColumns as error:
            self._error_policy.report(chunk.location.source, str(error))
            is_usable = False
        self.names = parser.names
        if not is_usable:
            self._error_policy.skipped_rows += count if rows is None else len(rows)
            return

        bad_rows = list(errors.rows)
        is_like_earlier = self._matches_earlier_chunks(columns, errors)
        columns["bad"] = np.zeros(count, bool)
        columns["bad"][bad_rows] = True
        columns["after_gap"] = self._error_policy.gaps_before(chunk.location, count)
        columns["is_sampled"] = np.full(count, chunk.is_sampled)
        if self._spare_names is None:
            self._spare_names = names_of_numbers(spare)
        columns["spare"] = {name: as_numbers(spare.get(name), count) for name in self._spare_names}
        own_columns = columns if rows is None else trees.take(columns, rows)
        parsed = _ParsedChunk(own_columns, chunk.location, rows)
        if is_like_earlier:
            self._odd_chunks = []
            self._append(parsed)
        else:
            self._skip_odd(parsed)

    def _skip_odd(self, chunk: _ParsedChunk) -> None:
        """Leave a chunk out. If such rows come to outnumber all before, those were the odd ones."""
        self._error_policy.skipped_rows += chunk.count
        if self._odd_chunks and chunk.shapes != self._odd_chunks[0].shapes:
            self._odd_chunks = []
        self._odd_chunks.append(chunk)
        odd_rows = sum(x.count for x in self._odd_chunks)
        if odd_rows > self.rows:
            self._error_policy.skipped_rows += self.rows - odd_rows
            self.rows = 0
            self.origins = RowOrigins()
            self._nestings.clear()
            self._arrays.clear()
            while self._odd_chunks:
                self._append(self._odd_chunks.pop(0))

    def finish(self) -> dict[str, Tree]:
        """Hand over the whole column of each role."""
        for set_column in self.sets.values():
            set_column.finish()
        return {role: self._finish_column(role) for role in self._nestings}

    def _finish_column(self, role: str) -> Tree:
        return trees.map_arrays(
            self._nestings[role], lambda keys, _: self._arrays[role, keys].finish()
        )

    def _matches_earlier_chunks(self, columns: dict[str, Tree], errors: RowErrors) -> bool:
        """Return whether a chunk has the columns and shapes so far, and report it if not."""
        if not self.rows:
            return True
        for role in columns | self._nestings:
            if role in _UNCOMPARED_ROLES:
                continue
            current = trees.row_shapes(columns.get(role))
            earlier = {keys: x.shape for (owner, keys), x in self._arrays.items() if owner == role}
            if current == earlier:
                continue
            if role == "next_obs" and not (current and earlier):  # Some chunks may lack it.
                continue
            keys = next(x for x in (*current, *earlier) if current.get(x) != earlier.get(x))
            errors.add_row(
                0,
                trees.dotted(self.names.get(role, role), keys),
                f"it is {_shape_text(current.get(keys))}, and was "
                f"{_shape_text(earlier.get(keys))} before",
            )
            return False
        return True

    def _append(self, chunk: _ParsedChunk) -> None:
        columns = chunk.columns
        self.origins.add(self.rows, chunk.location, chunk.rows)
        if "clock" not in columns or (self.rows and "clock" not in self._nestings):
            columns.pop("clock", None)
            self._nestings.pop("clock", None)
        if "start" in self._nestings:
            columns.setdefault("start", np.zeros(chunk.count, bool))
        if "next_mask" in self._nestings and "next_mask" not in columns:
            columns["next_mask"] = trees.map_arrays(columns["mask"], lambda _, x: np.zeros_like(x))
        for role in self._nestings.keys() & set(PROBABILITY_ROLES):
            columns.setdefault(role, np.full(chunk.count, np.nan))
        if not self._can_keep_logits(columns.get("logits")):
            columns.pop("logits", None)
            self._nestings.pop("logits", None)
        if columns["next_obs"] is None and "next_obs" in self._nestings:
            columns["next_obs"] = columns["obs"]  # A stand-in, which `has_next` rules out.
        for role, tree in columns.items():
            if tree is not None:
                self._nestings[role] = trees.map_arrays(tree, lambda keys, array: True)
            for keys, block in trees.arrays_of(tree):
                array = self._arrays[role, keys]
                if array.rows < self.rows:  # The chunks so far lacked this column.
                    blank = np.full((), np.nan if role in PROBABILITY_ROLES else 0, block.dtype)
                    array.append(np.broadcast_to(blank, (self.rows, *block.shape[1:])))
                array.append(block)
        self.rows += len(columns["bad"])

    def _can_keep_logits(self, logits: np.ndarray | None) -> bool:
        """Return whether every chunk up to this one has had logits, and of one shape."""
        if logits is None:
            return False
        if not self.rows:
            return True
        return "logits" in self._nestings and logits.shape[1:] == self._arrays["logits", ()].shape


def _id_codes(
    encoder: IdEncoder, role: str, roles: Roles, count: int, errors: RowErrors
) -> np.ndarray:
    """Encode a column of ids. A row may lack its id only if all the chunk's rows do."""
    if role not in roles:
        return np.full(count, -1, np.int32)
    codes = encoder.encode(roles[role].values)
    check_length(codes, count, role)
    if codes.max() >= 0:
        errors.add_missing(np.flatnonzero(codes < 0), roles[role].name)
    return codes


def _shape_text(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else f"of shape {shape}"
