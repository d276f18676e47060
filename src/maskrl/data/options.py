"""A table with a row for each option offered and a `chosen` flag, turned into candidates."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from maskrl.data import trees
from maskrl.data.cells import parse_cell
from maskrl.data.chunk import (
    Chunk,
    ErrorPolicy,
    RowErrors,
    RowOrigins,
    Schema,
    SourceLocation,
    Warn,
    naming_source,
)
from maskrl.data.column_mapping import (
    END_ROLES,
    OPTION_NAMES,
    PROBABILITY_ROLES,
    ListedColumns,
    NamesByRole,
    assign_roles,
    normalized_name,
    roles_named_by,
)
from maskrl.data.columns import as_list, check_finite, length_of, to_tree
from maskrl.data.table_builder import IdEncoder
from maskrl.errors import DataError, Locate, say

_ID_NAME = re.compile(r"(^|_)(id|index|idx|no|number)$|^(option|candidate|unnamed.*|)$")
_FLAG_ROLES = (*END_ROLES, "start")
_COPIED_ROLES = ("episode", "agent", "policy", "t", "clock", "reward", *PROBABILITY_ROLES)
"""The roles that a decision takes from its chosen row."""
_MAX_PADDED_VALUES = 2**28


def with_options_grouped(
    chunks: Iterator[Chunk], names_by_role: NamesByRole, error_policy: ErrorPolicy, warn: Warn
) -> tuple[Iterable[Chunk], NamesByRole]:
    """Return chunks with a row for each decision, and what is left to say of their columns.

    A log that has an action column, or no `chosen` flag, stays as it is.
    """
    first = next(chunks, None)
    if first is None:
        return [], names_by_role
    roles = roles_named_by(first.columns, names_by_role)
    if "chosen" not in names_by_role and ("action" in roles or "chosen" not in roles):
        if "decision" in names_by_role:
            raise DataError('Name the flag of the option taken too: columns={"chosen": "NAME"}.')
        return chain([first], chunks), names_by_role
    with naming_source(first.location.source):
        table = _OptionTable(first, names_by_role, error_policy)
    for chunk in chain([first], chunks):
        with naming_source(chunk.location.source):
            table.add(chunk)
    return [table.decisions(warn)], {}


class _OptionTable:
    """The options of a whole log, since those of one decision may be anywhere in it."""

    def __init__(self, first: Chunk, names_by_role: NamesByRole, error_policy: ErrorPolicy) -> None:
        self._error_policy = error_policy
        self._format = first.format
        self._names_by_role = dict(names_by_role)
        self._names_by_role["action"] = self._take_name("chosen", first) or ""
        self._decision_name = self._take_name("decision", first)
        self._unused: list[str] = []
        if "obs" not in names_by_role:
            self._names_by_role["obs"] = self._usual_features(first)

        self._origins = RowOrigins()
        self._keys = IdEncoder()
        self._blocks: dict[str, list[np.ndarray]] = {}
        """The parsed features, flags and decision of each option, with an array for each chunk."""
        self._cells: dict[str, list[Any]] = {}
        """The unparsed columns of `_COPIED_ROLES`."""
        self._feature_names: list[str] = []
        self._rows = 0

    def add(self, chunk: Chunk) -> None:
        roles, unused = assign_roles(chunk.columns, self._names_by_role)
        self._unused = [x for x in unused if x != self._decision_name and x not in self._cells]
        errors = RowErrors(self._error_policy, chunk.location.of)
        count = length_of(roles["action"].values)

        blocks = {"features": self._features(roles["obs"].name, roles["obs"].values, errors)}
        for role in roles.keys() & {"action", "mask", *_FLAG_ROLES}:
            blocks[role] = _flags(roles[role].name, roles[role].values, errors)
        parts = [as_list(roles[x].values) for x in ("episode", "agent") if x in roles]
        keys = zip(*parts, self._decision_ids(chunk, roles, errors), strict=True)
        blocks["decision"] = self._keys.encode([tuple(map(str, key)) for key in keys])
        blocks["bad"] = np.isin(np.arange(count), list(errors.rows))

        cells = {x: as_list(roles[x].values) for x in _COPIED_ROLES if x in roles}
        if "clock" in cells:
            cells[roles["clock"].name] = cells.pop("clock")
        if self._rows and {*blocks, *cells} != {*self._blocks, *self._cells}:
            raise DataError("it has other columns than the options before it. Read them apart.")
        for role, block in blocks.items():
            self._blocks.setdefault(role, []).append(block)
        for name, values in cells.items():
            self._cells.setdefault(name, []).extend(values)
        self._origins.add(self._rows, chunk.location, None)
        self._rows += count

    def decisions(self, warn: Warn) -> Chunk:
        """Return a row for each decision, in the order in which they first appear."""
        arrays = {role: np.concatenate(blocks) for role, blocks in self._blocks.items()}
        kept_rows = self._without_copies(arrays, warn)
        arrays = {role: array[kept_rows] for role, array in arrays.items()}
        decision = arrays["decision"]
        by_decision = np.argsort(decision, kind="stable")
        starts = np.searchsorted(decision[by_decision], np.arange(decision.max() + 1))
        first_rows = by_decision[starts]
        position = np.empty(len(decision), np.int64)
        position[by_decision] = np.arange(len(decision)) - starts[decision[by_decision]]
        slots = int(position.max()) + 1

        chosen_rows = np.flatnonzero(arrays["action"])
        times_chosen = np.bincount(decision[chosen_rows], minlength=len(starts))

        def locate(decision: int) -> str:
            return self._origins.of(kept_rows[first_rows[decision]])

        errors = RowErrors(self._error_policy, locate)
        errors.add(
            np.flatnonzero(times_chosen > 1),
            str(self._names_by_role["action"]),
            lambda row: f"{times_chosen[row]} options of this decision are chosen, and not one",
        )
        is_bad = np.bincount(decision, arrays["bad"]) > 0
        is_bad[list(errors.rows)] = True

        actions = np.full(len(starts), slots)
        actions[decision[chosen_rows]] = position[chosen_rows]
        none_chosen = np.flatnonzero((times_chosen == 0) & ~is_bad)
        masks = np.zeros((len(starts), slots + bool(len(none_chosen))), np.int8)
        masks[decision, position] = arrays.get("mask", True)
        masks[:, slots:] = 1
        if len(none_chosen):
            warn(
                f"In {len(none_chosen):,} decisions no option is chosen, the first at "
                f'{locate(none_chosen[0])}. So a last action after the candidates means "none of '
                'them".'
            )

        taken_rows = first_rows.copy()
        if len(none_chosen) and "reward" in self._cells:  # It may be on any of their rows.
            rewards = self._cells["reward"]
            for row in np.flatnonzero(times_chosen[decision] == 0)[::-1]:
                reward = parse_cell(rewards[kept_rows[row]])
                if reward not in (None, 0) and reward == reward:
                    taken_rows[decision[row]] = row
        taken_rows[decision[chosen_rows]] = chosen_rows
        columns: dict[str, Any] = {
            name: [cells[row] for row in kept_rows[taken_rows]]
            for name, cells in self._cells.items()
        }
        if "policy" in columns:
            columns["policy_id"] = columns.pop("policy")
        for role in arrays.keys() & set(_FLAG_ROLES):
            columns["is_first" if role == "start" else role] = (
                np.bincount(decision, arrays[role]) > 0
            )
        columns |= {name: None for name in self._unused if name not in columns}
        columns["obs"] = self._observations(arrays, position, first_rows, locate, warn)
        columns["action"] = actions
        columns["action_mask"] = masks
        return Chunk(
            columns,
            SourceLocation("the table of options", locate=locate),
            f"{self._format} of options",
            Schema(candidates="obs.candidates"),
            bad_rows=np.flatnonzero(is_bad),
        )

    def _without_copies(self, arrays: dict[str, np.ndarray], warn: Warn) -> np.ndarray:
        """Return the rows that remain when each decision that is logged again is kept once.

        One with n chosen rows is logged n times if all its options come n times over.
        """
        decision = arrays["decision"]
        times_chosen = np.bincount(decision, arrays["action"]).astype(np.int64)
        rows = np.flatnonzero(times_chosen[decision] > 1)
        values = np.column_stack([decision[rows], arrays["action"][rows], arrays["features"][rows]])
        _, option, counts = np.unique(values, axis=0, return_inverse=True, return_counts=True)
        order = np.argsort(option.ravel(), kind="stable")
        rows, option = rows[order], option.ravel()[order]
        kept, left_over = np.divmod(counts[option], times_chosen[decision[rows]])
        is_copy = np.arange(len(rows)) - np.searchsorted(option, option) >= kept
        copies = rows[is_copy & ~np.isin(decision[rows], decision[rows[left_over > 0]])]
        if len(copies):
            warn(
                f"{len(copies):,} duplicate rows were left out, the first at "
                f"{self._origins.of(copies.min())}. They repeat a decision under its own id."
            )
        return np.delete(np.arange(self._rows), copies)

    def _observations(
        self,
        arrays: dict[str, np.ndarray],
        position: np.ndarray,
        first_rows: np.ndarray,
        locate: Locate,
        warn: Warn,
    ) -> dict[str, np.ndarray]:
        """Split the features into candidates, and the context that a decision's options share."""
        features, decision = arrays["features"], arrays["decision"]
        is_valid = ~np.isin(decision, decision[arrays["bad"]])
        is_context = (features == features[first_rows][decision])[is_valid].all(0)
        if is_context.all():
            raise DataError(
                f"None of {self._feature_names[:30]} differs between the options of a decision. "
                'Name the columns that describe an option with columns={"obs": [...]}.'
            )
        shape = len(first_rows), int(position.max()) + 1, int((~is_context).sum())
        if np.prod(shape) > max(_MAX_PADDED_VALUES, 20 * features.size):
            raise DataError(
                f"{locate(decision[position.argmax()])}: its decision has {shape[1]:,} "
                "options, and all others would be padded to that. Check the column that tells "
                "decisions apart."
            )
        obs = {"candidates": np.zeros(shape, np.float32)}
        obs["candidates"][decision, position] = features[:, ~is_context]
        names = np.array(self._feature_names)
        said = f'each row of obs["candidates"] is an option\'s {", ".join(names[~is_context])}'
        if is_context.any():
            obs["context"] = features[first_rows][:, is_context]
            said += f', and obs["context"] is {", ".join(names[is_context])}'
        say(f"{said}.")

        gives_away = ((features != 0) == arrays["action"][:, None]).all(0)
        if gives_away.any():
            warn(
                f"{', '.join(names[gives_away])} is 0 but for the chosen options, so it is likely "
                'an outcome. List what is known beforehand with columns={"obs": [...]}.'
            )
        return obs

    def _take_name(self, role: str, chunk: Chunk) -> str | None:
        given = self._names_by_role.pop(role, None)
        if given is not None and (not isinstance(given, str) or given not in chunk.columns):
            raise DataError(f"columns= names {given!r}, which is not among {list(chunk.columns)}.")
        by_name = {normalized_name(name): name for name in chunk.columns}
        return given or next((by_name[x] for x in OPTION_NAMES[role].split() if x in by_name), None)

    def _usual_features(self, chunk: Chunk) -> list[str]:
        """Return the columns named as observations, or else all of numbers that are no ids."""
        named = [x for x in chunk.columns if roles_named_by([x], self._names_by_role) == {"obs"}]
        if named:
            return named
        roles, unused = assign_roles(chunk.columns, self._names_by_role | {"obs": []})
        clock = roles["clock"].name if "clock" in roles else None
        # What only its name makes a probability may as well be a fact about the option.
        if self._names_by_role.keys().isdisjoint(PROBABILITY_ROLES):
            unused |= {roles[role].name: None for role in PROBABILITY_ROLES if role in roles}
        return [
            name
            for name, column in chunk.columns.items()
            if name.partition(".")[0] in unused
            and name not in (self._decision_name, clock)
            and not _is_id(name, column)
            and _is_mostly_numbers(column)
        ]

    def _decision_ids(self, chunk: Chunk, roles: dict[str, Any], errors: RowErrors) -> list[Any]:
        when = roles.get("t") or roles.get("clock")
        name = self._decision_name or (when and when.name)
        if name not in chunk.columns:
            raise DataError(
                "Nothing says which options belong to one decision. Name that column with "
                'columns={"decision": "NAME"}.'
            )
        ids = as_list(chunk.columns[name])
        errors.add_missing([row for row, x in enumerate(ids) if parse_cell(x) is None], name)
        return ids

    def _features(self, name: str, column: Any, errors: RowErrors) -> np.ndarray:
        if isinstance(column, ListedColumns):
            named = dict(zip(column.names, column.values(), strict=True))
        else:
            named = {name: column}
        arrays: dict[str, np.ndarray] = {}
        for column_name, values in named.items():
            tree = to_tree(values, column_name, errors)
            check_finite(tree, column_name, errors)
            arrays |= {trees.dotted(column_name, keys): x for keys, x in trees.arrays_of(tree)}
        names = [
            key if array.ndim == 1 else f"{key}.{index}"
            for key, array in arrays.items()
            for index in range(array[0].size)
        ]
        if not names or (self._rows and names != self._feature_names):
            raise DataError(
                f"its options have the features {names}. Name the same columns of numbers for "
                'all of the log with columns={"obs": [...]}.'
            )
        self._feature_names = names
        return np.nan_to_num(
            np.hstack([trees.by_row(x) for x in arrays.values()], dtype=np.float32)
        )


def _flags(name: str, column: Any, errors: RowErrors) -> np.ndarray:
    """Parse a column of true and false, in which a blank is false."""
    cells = [parse_cell(cell) for cell in as_list(column)]
    cells = [0 if cell is None or cell != cell else cell for cell in cells]
    bad_rows = [row for row, cell in enumerate(cells) if cell not in (0, 1)]
    errors.add(bad_rows, name, lambda row: f"{cells[row]!r} is not true or false")
    return np.array([cell == 1 for cell in cells], bool)


def _is_id(name: str, column: Any) -> bool:
    """Return whether a column is named like an id and, unlike a price index, has no fractions."""
    if isinstance(column, dict) or not _ID_NAME.search(normalized_name(name)):
        return False
    cells = map(parse_cell, as_list(column[:1000]))
    return not any(isinstance(cell, float) and cell % 1 > 0 for cell in cells)


def _is_mostly_numbers(column: Any) -> bool:
    """Return whether most cells are numbers. An outcome of the chosen options is mostly blank."""
    if isinstance(column, dict):
        return True
    cells = [parse_cell(cell) for cell in as_list(column[:1000])]
    numbers = [x for x in cells if isinstance(x, int | float | list | np.number | np.bool_)]
    return sum(x == x for x in numbers) > 0.8 * len(cells)
