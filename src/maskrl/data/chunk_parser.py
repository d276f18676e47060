"""From the columns of one chunk, as its file holds them, to checked arrays for each role."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import Space

from maskrl.data import trees
from maskrl.data.cells import seconds_of
from maskrl.data.chunk import RowErrors, Schema
from maskrl.data.column_mapping import (
    PROBABILITY_ROLES,
    ListedColumns,
    NamedColumn,
    Roles,
    normalized_name,
    stack_numbered,
)
from maskrl.data.columns import as_list, check_finite, fields_of, length_of, to_tree
from maskrl.data.durations import as_numbers
from maskrl.data.labels import LabelCoder
from maskrl.data.masks import ILLEGAL_LOGIT, MaskColumn, flat_masks_from_lists
from maskrl.data.plain_arrow import plain, to_numpy
from maskrl.data.row_order import ABSOLUTE_TIME
from maskrl.data.sets import SetColumn, with_numbers_for_sets
from maskrl.data.trees import Tree
from maskrl.data.unflatten import conform
from maskrl.errors import DataError
from maskrl.spec.masks.source import MaskFunction
from maskrl.spec.spaces import Keys, children, numeric


class ChunkParser:
    """The parser of one chunk's rewards, episode ends, actions, observations and masks.

    A fault in single rows goes to `errors`, and those rows get a stand-in. A fault in a whole
    column is raised.
    """

    def __init__(
        self,
        roles: Roles,
        schema: Schema,
        mask_column: MaskColumn,
        is_rllib: bool,
        earlier_names: dict[str, str],
        labels: Mapping[str, LabelCoder],
        sets: Mapping[Keys, SetColumn],
        errors: RowErrors,
    ) -> None:
        self._labels = labels
        self._sets = sets
        self._roles = _match_listed_to_keys(roles, schema)
        self._schema = schema
        self._mask_column = mask_column
        self._is_rllib = is_rllib
        self._errors = errors
        self._mask_in_next_obs: Tree = None
        self._count = length_of(roles["action"].values)
        self.names = {role: column.name for role, column in roles.items()} | earlier_names
        """The name of each role's column in the log."""

    def parse(self) -> dict[str, Tree]:
        """Return a tree for each role. It is None if no row has a usable value."""
        columns: dict[str, Tree] = {}
        if "reward" in self._roles:
            columns["reward"] = self._scalars("reward")
        if "t" in self._roles:
            seconds = self._seconds("t")
            is_dates = 2 * np.isfinite(seconds).sum() > self._count
            columns["t"] = self._checked_dates(seconds) if is_dates else self._scalars("t")
        elif "clock" in self._roles:
            columns["clock"] = self._clock()
        if "start" in self._roles:
            columns["start"] = self._booleans("start")
        columns["terminated"], columns["truncated"] = self._episode_ends()

        action = self._actions()
        obs, obs_mask = self._observations(self._roles["obs"], self._errors, wants_mask=True)
        obs, next_obs, has_next = self._transitions(obs, columns["terminated"])
        for role in self._roles.keys() & set(PROBABILITY_ROLES):  # Only `estimate` judges them.
            columns[role] = as_numbers(self._roles[role].values, self._count)
        columns |= {"obs": obs, "action": action, "next_obs": next_obs, "has_next": has_next}

        # A mask at the tail of the observations is sliced off later, from the whole column.
        if self._mask_column.in_log not in (None, "tail"):
            columns["mask"], next_mask = self._masks(obs, obs_mask)
            if next_mask is not None:
                columns["next_mask"] = next_mask
        elif self._mask_column.is_lacking and "logits" in self._roles:
            columns["logits"] = self._legal_by_logits()

        for role, tree in columns.items():
            for keys, array in trees.arrays_of(tree):
                check_length(array, self._count, trees.dotted(self.names.get(role, role), keys))
        return columns

    def _seconds(self, role: str) -> np.ndarray:
        """Parse a column of dates or times. It is NaN where a row has none."""
        values = self._roles[role].values
        is_flat = not isinstance(values, Mapping | tuple) and len(values) == self._count
        if not is_flat or all(math.isnan(seconds_of(cell)) for cell in as_list(values[:16])):
            return np.full(self._count, math.nan)
        return np.array([seconds_of(cell) for cell in as_list(values)])

    def _checked_dates(self, seconds: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(np.isnan(seconds))
        self._errors.add(
            rows, self._roles["t"].name, lambda _: "it is no date like 2024-03-01 10:00"
        )
        return np.nan_to_num(seconds)

    def _clock(self) -> np.ndarray:
        """Parse a column that is named like a time. The user did not name it, so no row is bad."""
        name, values = self._roles["clock"]
        numbers = None if isinstance(values, Mapping | tuple) else _numbers_or_none(values)
        if numbers is None or numbers.shape != (self._count,):
            return self._seconds("clock")
        is_timestamp = normalized_name(name) == "timestamp" or numbers.min() > ABSOLUTE_TIME
        return numbers.astype(float) if is_timestamp else np.full(self._count, math.nan)

    def _scalars(self, role: str, errors: RowErrors | None = None) -> np.ndarray:
        """Parse a column that has one number a row."""
        name, values = self._roles[role]
        errors = errors or self._errors
        array = stack_numbered(to_tree(values, name, errors), name)
        if array is None:
            array = np.zeros(self._count)
        if not isinstance(array, np.ndarray) or array.size != len(array):
            raise DataError(
                f"The column {name} has several values a row. Give it one; several agents get "
                "a row each, and an agent column."
            )
        array = array.ravel()
        check_length(array, self._count, name)
        check_finite(array, name, errors)
        return array

    def _booleans(self, role: str) -> np.ndarray:
        """Parse a column of true and false. One that is absent is all false.

        So are the blanks in a column that never says false.
        """
        if role not in self._roles:
            return np.zeros(self._count, bool)
        errors = _BlankErrors(self._errors)
        array = self._scalars(role, errors)
        blanks = sorted(errors.blanks)
        if np.delete(array, blanks).all():
            array = np.where(np.isin(np.arange(self._count), blanks), 0, array)
        else:
            self._errors.add_missing(blanks, self._roles[role].name)
        self._errors.add(
            np.flatnonzero((array != 0) & (array != 1)),
            self._roles[role].name,
            lambda row: f"{array[row]} is not true or false",
        )
        return array != 0

    def _episode_ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `terminated` and `truncated`, with "done" standing for whichever is left open."""
        terminated = self._booleans("terminated")
        truncated = self._booleans("truncated")
        done = self._booleans("done")
        if "terminated" in self._roles:
            return terminated, (truncated | done) & ~terminated
        return done & ~truncated, truncated

    def _actions(self) -> Tree:
        column = self._roles["action"]
        space = self._schema.action_space
        if space is None:
            column = self._without_labels("action", column, self._errors)
        actions = self._tree(column, self._errors, keep_kinds_apart=space is None)
        if space is None or actions is None:
            return actions
        return conform(actions, space, column.name, mask_keys=None, sort_keys=self._is_rllib)

    def _observations(
        self, column: NamedColumn, errors: RowErrors, wants_mask: bool
    ) -> tuple[Tree, Tree]:
        """Return observations without their masks, and the masks if the log has them there.

        Unless it `wants_mask`, there need be none, and their faults are passed over.
        """
        source = self._mask_column.source
        mask_keys = source.keys if source.place == "obs" else None
        wants_mask = wants_mask and self._mask_column.in_log == "obs"

        mask = None
        if mask_keys and self._labels["action"].is_one_label:
            rest, legal = _split_off(column.values, mask_keys)
            column = NamedColumn(column.name, rest)
            if wants_mask and legal is not None:
                mask = self._masks_over_labels(trees.dotted(column.name, mask_keys), legal)
        elif mask_keys and self._has_legal_lists:
            # The lists differ in length, so they cannot be parsed along with the rest.
            rest, lists = _split_off(column.values, mask_keys)
            column = NamedColumn(column.name, rest)
            if lists is not None and self._mask_column.in_log == "obs":
                mask_errors = errors if wants_mask else RowErrors.silent()
                action_space = self._schema.action_space
                mask = flat_masks_from_lists(lists, action_space, column.name, mask_errors)

        space = self._schema.observation_space
        if space is None:
            column = self._without_labels("obs", column, errors)
        elif self._sets:
            column = self._without_sets(column, errors)
            space = with_numbers_for_sets(space, self._sets)
        obs = self._tree(column, errors)
        if obs is None:
            return None, None
        if space is not None:
            obs = conform(obs, space, column.name, mask_keys, sort_keys=self._is_rllib)
        if not mask_keys:
            return obs, None

        if mask is None and self._mask_column.in_log == "obs":
            mask = (
                _find_mask(obs, mask_keys, column.name)
                if wants_mask
                else trees.find(obs, mask_keys)
            )
        if source.stacked:
            mask = trees.map_arrays(mask, lambda keys, frames: frames[:, -1])
        if trees.branches(obs):
            obs = trees.with_node(obs, mask_keys, None)
        return obs, mask

    def _transitions(self, obs: Tree, terminated: np.ndarray) -> tuple[Tree, Tree, np.ndarray]:
        """Return each step's observation, its next observation, and whether it has a next one.

        Next observations come from a column, or from there being one observation more than
        there are actions.
        """
        next_obs = None
        next_errors = _NextObsErrors(self._errors, terminated)
        if "next_obs" in self._roles:
            column = self._roles["next_obs"]
            next_obs, mask = self._observations(column, next_errors, wants_mask=False)
            self._mask_in_next_obs = _blanked(mask, next_errors.rows)
            self._check_same_shapes(obs, next_obs)
        elif self._has_final_row(obs):
            next_obs = trees.take(obs, slice(1, None))
            obs = trees.take(obs, slice(-1))
        has_next = np.full(self._count, next_obs is not None)
        has_next[list(next_errors.rows)] = False
        return obs, next_obs, has_next

    def _check_same_shapes(self, obs: Tree, next_obs: Tree) -> None:
        shapes = trees.row_shapes(obs)
        next_shapes = trees.row_shapes(next_obs)
        if shapes and next_shapes and shapes != next_shapes:
            raise DataError(
                f"The column {self._roles['next_obs'].name} has the keys and shapes {next_shapes}, "
                f"but {self._roles['obs'].name} has {shapes}. Correct it, or drop it."
            )

    def _masks(self, obs: Tree, obs_mask: Tree) -> tuple[Tree, Tree]:
        """Return each step's mask, and the one after it if the log has those.

        `obs_mask` is what was taken out of the observations.
        """
        if self._mask_column.in_log == "obs" or obs is None:
            mask = obs_mask
        else:
            mask = self._separate_masks(obs)
        if self._has_final_row(mask):
            mask, next_mask = trees.take(mask, slice(-1)), trees.take(mask, slice(1, None))
        else:
            next_mask = self._next_mask_column()
        is_alike = mask is not None and trees.row_shapes(next_mask) == trees.row_shapes(mask)
        return mask, next_mask if is_alike and not self._labels["action"].is_one_label else None

    def _next_mask_column(self) -> Tree:
        """Parse the masks after each step. They may be missing, and are then zeros."""
        if "next_mask" not in self._roles or self._labels["action"].is_one_label:
            return self._mask_in_next_obs
        name, values = self._roles["next_mask"]
        errors = RowErrors.silent()
        masks = None
        with suppress(DataError):
            if self._has_legal_lists:
                masks = flat_masks_from_lists(values, self._schema.action_space, name, errors)
            else:
                masks = self._tree(NamedColumn(name, values), errors)
        if masks is None or length_of(masks) != self._count:
            return None
        return _blanked(masks, errors.rows)

    def _separate_masks(self, obs: Tree) -> Tree:
        """Parse masks that are in a column of their own, in the infos, or a function's results."""
        in_log = self._mask_column.in_log
        function = self._mask_column.source.function
        if in_log == "column":
            name, values = self._roles.get("mask", NamedColumn("action_mask", None))
        elif function is not None:
            name, values = self._masks_by_function(function, obs)
        else:
            name, values = self._masks_in_infos()
        if values is None:
            values = [None] * self._count
        self.names["mask"] = name
        if self._labels["action"].is_one_label:
            return self._masks_over_labels(name, values)
        if self._has_legal_lists:
            return flat_masks_from_lists(values, self._schema.action_space, name, self._errors)
        return self._tree(NamedColumn(name, values), self._errors)

    def _without_labels(self, role: str, column: NamedColumn, errors: RowErrors) -> NamedColumn:
        return column._replace(values=self._labels[role].encode(column.values, column.name, errors))

    def _without_sets(self, column: NamedColumn, errors: RowErrors) -> NamedColumn:
        """Hand each set to its `SetColumn`, and put the numbers of its values in its place."""
        values = column.values
        for keys, set_column in self._sets.items():
            name = trees.dotted(column.name, keys)
            rest, cells = _split_off(values, keys) if keys else (None, values)
            if cells is None and errors is not self._errors:  # No step has a next observation.
                cells = [None] * self._count
            if cells is None:
                raise DataError(
                    f"The column {name} is not there. Give it a list of rows for each step, or "
                    "pass the space or environment that the log was made with."
                )
            numbers = set_column.add(cells, name, errors)
            values = trees.with_node(rest, tuple(map(str, keys)), numbers)
        return column._replace(values=values)

    def _masks_over_labels(self, name: str, values: Any) -> Tree:
        """Parse masks that name the actions' labels, or else are plain flags."""
        legal_sets = self._labels["action"].encode_legal_sets(values, name, self._errors)
        if legal_sets is None:
            return self._tree(NamedColumn(name, values), self._errors)
        return legal_sets

    def _masks_in_infos(self) -> NamedColumn:
        name, values = self._roles.get("info", NamedColumn("info", None))
        for key in str(self._mask_column.source.keys[0]).split("."):
            name = f"{name}.{key}"
            values = None if values is None else fields_of(values).get(key)
        return NamedColumn(name, values)

    def _masks_by_function(self, function: MaskFunction, obs: Tree) -> NamedColumn:
        fields = fields_of(self._roles["info"].values) if "info" in self._roles else {}
        infos = {key: as_list(column) for key, column in fields.items()}
        masks = []
        for row in range(self._count):
            info = {key: column[row] for key, column in infos.items()}
            masks.append(function(trees.take(obs, row), info))
        return NamedColumn("obs, by the mask function", masks)

    def _legal_by_logits(self) -> np.ndarray | None:
        """Return which options the logged logits left open, or None if they cannot tell."""
        logits = to_tree(self._roles["logits"].values, "", RowErrors.silent())
        if isinstance(logits, np.ndarray) and logits.shape[:-1] == (self._count,):
            return logits > ILLEGAL_LOGIT
        return None

    def _tree(self, column: NamedColumn, errors: RowErrors, keep_kinds_apart: bool = False) -> Tree:
        """Parse a column into finite arrays, or return None if a part has no value in any row.

        Listed columns become one vector. With `keep_kinds_apart` they stay a dict if some hold
        whole numbers and others fractions.
        """
        name, values = column
        tree = to_tree(values, name, errors)
        if keep_kinds_apart and isinstance(values, ListedColumns) and _mixes_kinds(tree):
            tree = dict(zip(values.names, tree.values(), strict=True))
        if not self._schema.recorded:
            tree = stack_numbered(tree, name)
        check_finite(tree, name, errors)
        return None if trees.has_empty_leaf(tree) else tree

    @property
    def _has_legal_lists(self) -> bool:
        """Whether the log's masks are lists of legal actions. A recording's never are."""
        return self._mask_column.source.listed and not self._schema.recorded

    def _has_final_row(self, tree: Tree) -> bool:
        """Return whether a column has an extra row, for the state after the last action."""
        return tree is not None and length_of(tree) == self._count + 1


class _NextObsErrors(RowErrors):
    """The rows that have no usable next observation.

    That may be missing, and after termination it may be anything. Other faults are passed on.
    """

    def __init__(self, errors: RowErrors, terminated: np.ndarray) -> None:
        self._errors = errors
        self._terminated = terminated
        self.rows = set()

    def add(self, rows: Iterable[int], column: str, fault: Callable[[int], str]) -> None:
        new_rows = [row for row in rows if row not in self.rows]
        self._errors.add([row for row in new_rows if not self._terminated[row]], column, fault)
        self.rows.update(new_rows)

    def add_missing(self, rows: Iterable[int], column: str) -> None:
        self.rows.update(rows)


class _BlankErrors(RowErrors):
    """The rows of a column that are blank. Other faults are passed on."""

    def __init__(self, errors: RowErrors) -> None:
        self._errors = errors
        self.blanks: set[int] = set()

    def add(self, rows: Iterable[int], column: str, fault: Callable[[int], str]) -> None:
        self._errors.add(rows, column, fault)

    def add_missing(self, rows: Iterable[int], column: str) -> None:
        self.blanks.update(map(int, rows))


def _numbers_or_none(values: Any) -> np.ndarray | None:
    column = plain(values)
    return to_numpy(column) if isinstance(column, pa.Array) else numeric(column)


class UnevenColumns(DataError):
    """A chunk's columns differ in length, so no row of it can be trusted."""


def check_length(array: np.ndarray, count: int, name: str) -> None:
    """Refuse a column that does not have a row for each of `count` actions."""
    if len(array) != count:
        raise UnevenColumns(
            f"The column {name} has {len(array)} rows, and there are {count} actions. Give every "
            "column a row for each step."
        )


def _match_listed_to_keys(roles: Roles, schema: Schema) -> Roles:
    """Give listed columns that are named after a Dict's keys to those keys, in whatever order."""
    matched = dict(roles)

    def match(role: str, keys: list[str], space: Space | None) -> None:
        if space is None or not set(keys) & set(children(space) or ()):
            return
        if len(_listed_names(roles, role)) == len(keys):
            name, listed = roles[role]
            matched[role] = NamedColumn(name, dict(zip(keys, listed.values(), strict=True)))

    obs_names = _listed_names(roles, "obs")
    match("obs", obs_names, schema.observation_space)
    match("next_obs", obs_names, schema.observation_space)  # Its columns pair up by position.
    match("action", _listed_names(roles, "action"), schema.action_space)
    return matched


def _listed_names(roles: Roles, role: str) -> list[str]:
    """Return the names that the user listed for a role, if any."""
    values = roles[role].values if role in roles else None
    return values.names if isinstance(values, ListedColumns) else []


def _mixes_kinds(tree: Tree) -> bool:
    """Return whether some arrays hold floats and others do not."""
    is_float = [array.dtype.kind == "f" for _, array in trees.arrays_of(tree)]
    return any(is_float) and not all(is_float)


def _find_mask(obs: Tree, keys: Keys, name: str) -> Tree:
    mask = trees.find(obs, keys)
    if mask is None:
        raise DataError(
            f"The column {trees.dotted(name, keys)} is not there. Name the mask with mask= "
            'or columns={"mask": ...}, or pass mask="none".'
        )
    return mask


def _blanked(masks: Tree, rows: Collection[int]) -> Tree:
    """Return the masks with zeros in these rows."""

    def blank(keys: Keys, array: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[[row for row in rows if row < len(array)]] = 0
        return array

    return trees.map_arrays(masks, blank) if rows else masks


def _split_off(column: Any, keys: Keys) -> tuple[Any, Any]:
    """Return a nested column without the one at these keys, and that one or None."""
    fields = fields_of(column)
    key = str(keys[0])
    if key not in fields:
        return column, None
    if len(keys) == 1:
        removed = fields.pop(key)
    else:
        fields[key], removed = _split_off(fields[key], keys[1:])
    return fields, removed
