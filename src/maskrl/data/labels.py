"""Columns of labels, such as "buy" or "V2", among a log's observations, actions and masks."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from maskrl.data import trees
from maskrl.data.cells import parse_cell, seconds_of
from maskrl.data.chunk import RowErrors
from maskrl.data.column_mapping import ListedColumns
from maskrl.data.columns import as_list, fields_of, is_column
from maskrl.data.rllib_packed import is_packed
from maskrl.data.trees import Tree
from maskrl.errors import DataError
from maskrl.spec.labels import Labels
from maskrl.spec.spaces import Keys, numeric

MAX_LABELS = 10_000
_SAMPLE_ROWS = 256
_MAX_DEPTH = 8
_FORMATTED_NUMBER = re.compile(
    r"[-+\u2212(]?[$€£]?\s*[-+]?\d([\d\s.,:;/'\u2212-]|[eE][-+])*[%$€£)]?"
    r"|[\[{(].*|(array|tensor)\(.*",
    re.S,
)
"""What is no label, though it cannot be read as a number: an amount, a date, a cut list."""
_MISSING = {"nan", "NaN", "<NA>", "\\N", "#N/A", "#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#NUM!"}
"""What tools write where they have no value. It is never a label."""
_NO_VALUE = {x.lower() for x in _MISSING} | {"n/a", "na", "null"}
"""The same in lower case, and the words that are labels only among other labels."""
_UNDECODED = re.compile(r"[\ud800-\udfff]|\\udc[0-9a-f]{2}")


class LabelCoder:
    """The labels of one role's columns, numbered as they appear until `finish` sorts them.

    Which columns hold labels is settled by the first rows. In any other, a word is a bad cell.
    """

    def __init__(self, words_are_flags: bool) -> None:
        """With `words_are_flags`, a column of nothing but yes and no is read as true and false."""
        self._words_are_flags = words_are_flags
        self._codes: dict[Keys, dict[str, int]] | None = None
        self._names: dict[Keys, list[str]] = {}
        """New keys for the numbered columns that are not joined, since some hold labels."""
        self._legal_sets: dict[frozenset[int], int] = {}

    @property
    def is_one_label(self) -> bool:
        """Whether the role's whole value is a label."""
        return () in (self._codes or ())

    @property
    def has_legal_sets(self) -> bool:
        return bool(self._legal_sets)

    def encode(self, column: Any, name: str, errors: RowErrors) -> Any:
        """Return the column with a code in place of each label."""
        if self._codes is None:
            self._codes = {}
            self._find(column, (), name)
        return self._encode(column, (), name, errors) if self._codes else column

    def encode_legal_sets(self, column: Any, name: str, errors: RowErrors) -> np.ndarray | None:
        """Return a code for each row's set of legal labels, or None if the masks name no labels.

        They are lists of labels, or flags by label. Their number shows only at the end.
        """
        flags = {label: as_list(cells) for label, cells in fields_of(column).items()}
        if flags and not all(label.isdecimal() for label in flags):
            by_row = zip(*flags.values(), strict=True)
            rows = [_true_labels(dict(zip(flags, cells, strict=True))) for cells in by_row]
            for label in flags:
                self._code_of(label, (), name)
        elif flags:
            return None
        else:
            rows = [_listed_labels(cell) for cell in as_list(column)]
            if not self._legal_sets and not any(rows):
                return None
        bad_rows = [row for row, labels in enumerate(rows) if labels is None]
        errors.add(bad_rows, name, lambda _: "it neither lists labels nor has a flag for each")
        sets = (frozenset(self._code_of(x, (), name) for x in labels or ()) for labels in rows)
        return np.array([self._legal_sets.setdefault(x, len(self._legal_sets)) for x in sets])

    def finish(self, used: list[Tree], is_valid: np.ndarray) -> dict[Keys, Labels]:
        """Return each column's space: the labels of valid rows and of masks, in natural order."""
        spaces = {}
        for keys, codes in (self._codes or {}).items():
            arrays = [trees.find(tree, keys) for tree in used]
            seen = {
                int(x) for array in arrays if array is not None for x in np.unique(array[is_valid])
            }
            labels = [label for label, code in codes.items() if self._legal_sets or code in seen]
            spaces[keys] = Labels(sorted(labels, key=_natural_key))
        return spaces

    def recode(self, tree: Tree, spaces: Mapping[Keys, Labels]) -> Tree:
        """Return a finished column with each label's position in its space for its code."""
        return trees.map_arrays(
            tree, lambda keys, x: self._positions(keys, spaces[keys])[x] if keys in spaces else x
        )

    def masks_of(self, set_codes: np.ndarray, space: Labels) -> np.ndarray:
        """Return the flags that the codes from `encode_legal_sets` stand for."""
        positions = self._positions((), space)
        flags = np.zeros((len(self._legal_sets), len(space.labels)), np.int8)
        for legal, code in self._legal_sets.items():
            flags[code, positions[list(legal)]] = 1
        return flags[set_codes]

    def _positions(self, keys: Keys, space: Labels) -> np.ndarray:
        """Return each code's position in the space. A label that only bad rows have gets 0."""
        assert self._codes is not None
        by_label = {label: position for position, label in enumerate(space.labels)}
        return np.array([by_label.get(label, 0) for label in self._codes[keys]], np.int64)

    def _find(self, column: Any, keys: Keys, name: str) -> None:
        """Note the columns of labels at or below this one."""
        assert self._codes is not None
        if isinstance(column, tuple) or len(keys) > _MAX_DEPTH or not _has_rows(column):
            return
        sample = column if isinstance(column, Mapping) else column[:_SAMPLE_ROWS]
        fields = fields_of(sample)
        if not fields:
            if not isinstance(sample, Mapping) and self._are_labels(as_list(sample)):
                self._codes[keys] = {}
            return
        new_keys = list(fields)
        if all(key.isdecimal() for key in fields):
            is_listed = isinstance(column, ListedColumns)
            new_keys = column.names if is_listed else [f"{name}_{key}" for key in fields]
        count_before = len(self._codes)
        for key, child in zip(new_keys, fields.values(), strict=True):
            self._find(child, (*keys, key), key)
        if len(self._codes) > count_before and new_keys != list(fields):
            self._names[keys] = new_keys

    def _are_labels(self, cells: list[Any]) -> bool:
        texts = [x.strip() for x in cells if isinstance(x, str) and x.strip() and not is_packed(x)]
        flags = [x for x in texts if isinstance(parse_cell(x), bool)]
        words = [x for x in texts if _is_word(x)]
        if not words:
            are_flags = self._words_are_flags or {x.lower() for x in flags} <= {"true", "false"}
            return not are_flags and 2 * len(flags) > len(cells)
        filled = sum((_label_of(cell) or "null").lower() not in _NO_VALUE for cell in cells)
        # Flags with a typo are flags. Among other words, N is a label like any.
        is_typo = 10 * len(words) < len(flags) and len({x.lower() for x in flags}) == 2
        return not is_typo and 2 * (len(words) + len(flags)) > filled

    def _encode(self, column: Any, keys: Keys, name: str, errors: RowErrors) -> Any:
        assert self._codes is not None
        if keys in self._codes:
            return self._encode_cells(as_list(column), keys, name, errors)
        if not any(leaf[: len(keys)] == keys for leaf in self._codes):
            return column
        fields = fields_of(column)
        children = zip(self._names.get(keys, fields), fields.values(), strict=False)
        return {key: self._encode(x, (*keys, key), f"{name}.{key}", errors) for key, x in children}

    def _encode_cells(self, cells: list[Any], keys: Keys, name: str, errors: RowErrors) -> pa.Array:
        labels = [_label_of(cell) for cell in cells]
        damaged = {x for x in set(labels) if x is not None and _UNDECODED.search(x)}
        damaged_rows = [row for row, label in enumerate(labels) if label in damaged]
        errors.add(damaged_rows, name, lambda _: "the label has a byte of no known encoding")
        codes = [None if label is None else self._code_of(label, keys, name) for label in labels]
        return pa.array(codes, pa.int64())

    def _code_of(self, label: str, keys: Keys, name: str) -> int:
        assert self._codes is not None
        codes = self._codes[keys]
        if len(codes) == MAX_LABELS and label not in codes:
            raise DataError(
                f"The column {name} has over {MAX_LABELS:,} labels, such as {label[:40]!r}. If "
                "they are ids or free text, leave it out by listing the others with columns=."
            )
        return codes.setdefault(label, len(codes))


def order_by_mask(space: Labels, positions: np.ndarray, masks: np.ndarray, name: str) -> Labels:
    """Return the labels in the order of masks that are plain flags, as far as the log proves it.

    A label's flag is set wherever it was chosen. Their natural order stands if it fits that.
    """
    count = len(space.labels)
    if masks.ndim == 2 and masks.shape[1] == count:
        shares = np.stack([(masks[positions == x] != 0).mean(0) for x in range(count)])
        fits = shares == shares.max(1, keepdims=True)
        if fits.diagonal().all():
            return space
        if (fits.sum(0) == 1).all() and (fits.sum(1) == 1).all():
            return Labels(space.labels[x] for x in fits.argmax(0))
    raise DataError(
        f"The actions are {space}, and the log does not show which flag of {name} is for which. "
        'List the legal labels there, or give a column for each, as in "action_mask.LABEL".'
    )


def _has_rows(column: Any) -> bool:
    return isinstance(column, pa.Array | pa.ChunkedArray) or is_column(column)


def _is_word(text: str) -> bool:
    is_date = not math.isnan(seconds_of(text))
    is_odd_number = _FORMATTED_NUMBER.fullmatch(text) or text.lower() in _NO_VALUE
    return isinstance(parse_cell(text), str) and not (is_date or is_odd_number)


def _label_of(cell: Any) -> str | None:
    """Return a cell's label, or None if it is missing. A number among labels is one too."""
    label = "" if cell is None else str(cell).strip()
    return label if label and label not in _MISSING else None


def _true_labels(flags: dict[str, Any]) -> list[str] | None:
    """Return the labels whose flag is set in a row, or None if some cell is no flag or blank."""
    values = {label: parse_cell(cell) for label, cell in flags.items()}
    if not all(np.ndim(x) == 0 and x in (0, 1, None) for x in values.values()):
        return None
    return [label for label, is_legal in values.items() if is_legal]


def _listed_labels(cell: Any) -> list[str] | None:
    """Return the labels in a list, or in text such as buy|sell. None if it holds anything else."""
    if isinstance(cell, str):
        if numeric(parse_cell(cell)) is not None and "'" not in cell and '"' not in cell:
            return None
        items = re.split(r"""\s*[,;|]\s*|(?<=['"])\s+(?=['"])""", cell.strip("[]{}() "))
        cell = [item.strip("'\"") for item in items]
    if not isinstance(cell, list | tuple | np.ndarray) or not all(isinstance(x, str) for x in cell):
        return None
    return [label.strip() for label in cell if label.strip()]


def _natural_key(label: str) -> list[str]:
    """Return a sort key that puts V2 before V10."""
    return [x.zfill(20) if x.isdecimal() else x for x in re.findall(r"\d+|\D+", label)]
