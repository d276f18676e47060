"""Takes in one policy's chunks, checks their rows, and piles up their columns."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from maskrl.data import trees
from maskrl.data.chunk import Chunk, ErrorPolicy, RowErrors, Schema, SourceLocation
from maskrl.data.column_mapping import Joined, stacked
from maskrl.data.columns import as_list, check_finite, fields_of, length_of, to_tree
from maskrl.data.masks import ILLEGAL_LOGIT, MaskColumn, listed_as_flags
from maskrl.data.spill_array import SpillArray
from maskrl.data.trees import Tree
from maskrl.data.unflatten import conformed
from maskrl.errors import DataError
from maskrl.spec.spaces import Keys, children

Roles = dict[str, tuple[str, Any]]
_OPTIONAL = ("next_obs", "logits")


class IdEncoder:
    """Numbers for ids, in the order that they first appear."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}

    def of(self, column: Any) -> np.ndarray:
        """-1 where the id is missing."""
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iu":
            column = pa.array(column)
        if isinstance(column, pa.Array) and not pa.types.is_nested(column.type):
            coded = column.dictionary_encode()
            known = [*map(self._number, coded.dictionary.to_pylist()), -1]
            return np.array(known, np.int32)[coded.indices.fill_null(-1).to_numpy()]
        return np.array([self._number(x) for x in as_list(column)], np.int32)

    def _number(self, label: Any) -> int:
        label = label.tolist() if isinstance(label, np.generic | np.ndarray) else label
        label = label.strip() if isinstance(label, str) else label
        if label is None or label == "" or label != label:
            return -1
        key = str(label) if isinstance(label, list | dict) else label
        return self.numbers.setdefault(key, len(self.numbers))


class RowOrigins:
    """The file and row of each row that was taken in."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._places: list[tuple[SourceLocation, np.ndarray | None]] = []

    def add(self, start: int, place: SourceLocation, rows: np.ndarray | None) -> None:
        self._starts.append(start)
        self._places.append((place, rows))

    def of(self, row: int) -> str:
        index = bisect_right(self._starts, row) - 1
        (place, rows), row = self._places[index], int(row) - self._starts[index]
        return place.of(row if rows is None else int(rows[row]))

    def source_starts(self) -> list[int]:
        pairs = zip(self._starts, self._places, strict=True)
        return [start for start, (place, _) in pairs if start and not place.first_row]


class _NextFaults(RowErrors):
    """A next observation may be absent, and after termination it may be anything."""

    def __init__(self, faults: RowErrors, terminated: np.ndarray) -> None:
        self._faults, self._terminated, self.rows = faults, terminated, set()

    def add(self, rows: Iterable[int], column: str, fault: Any) -> None:
        rows = [row for row in rows if row not in self.rows]
        self._faults.add([row for row in rows if not self._terminated[row]], column, fault)
        self.rows.update(rows)

    def missing(self, rows: Iterable[int], column: str) -> None:
        self.rows.update(rows)


class TableBuilder:
    def __init__(self, declared: Schema, mask: MaskColumn, skipped: ErrorPolicy) -> None:
        self.declared, self.mask, self._skipped = declared, mask, skipped
        self.rows, self.places = 0, RowOrigins()
        self.episodes, self.agents = IdEncoder(), IdEncoder()
        self.names: dict[str, str] = {}
        """What the file calls each role."""
        self._forms: dict[str, Tree] = {}
        self._spools: dict[tuple[str, Keys], SpillArray] = defaultdict(SpillArray)

    def add(self, chunk: Chunk, roles: Roles, rows: np.ndarray | None = None) -> None:
        """`rows` are those of the chunk that are this policy's, if not all are."""
        count, faults = length_of(roles["action"][1]), RowErrors(self._skipped, chunk.place.of)
        self.names = {role: name for role, (name, _) in roles.items()} | self.names
        own = self._flags(roles, count, faults)
        own |= self._values(chunk, roles, count, faults, own["terminated"])
        for role, labels in [("episode", self.episodes), ("agent", self.agents)]:
            numbers = labels.of(roles[role][1]) if role in roles else np.full(count, -1, np.int32)
            own[role] = _of_length(numbers, count, role)
            if role in roles and own[role].max() >= 0:
                faults.missing(np.flatnonzero(own[role] < 0), roles[role][0])
        if any(own[role] is None for role in own.keys() - _OPTIONAL) or not self._fits(own, faults):
            self._skipped.rows += count
            return
        own["bad"], own["after_gap"] = (
            np.zeros(count, bool),
            self._skipped.gaps_before(chunk.place, count),
        )
        own["bad"][list(faults.rows)] = True
        self.places.add(self.rows, chunk.place, rows)
        self._pile(own if rows is None else trees.take(own, rows))

    def finish(self) -> dict[str, Tree]:
        spools = self._spools
        return {
            role: trees.rebuilt(form, lambda keys, _, role=role: spools[role, keys].finish())  # type: ignore[misc]
            for role, form in self._forms.items()
        }

    def _flags(self, roles: Roles, count: int, faults: RowErrors) -> dict[str, Any]:
        """The columns that have one number a row."""
        own = {}
        for role in roles.keys() & {"reward", "t", "terminated", "truncated", "done"}:
            name, column = roles[role]
            array = stacked(to_tree(column, name, faults), name)
            array = np.zeros(count) if array is None else array
            if not isinstance(array, np.ndarray) or array.size != len(array):
                raise DataError(
                    f"The column {name} has several values a row. Give it one; several agents get "
                    "a row each, and an agent column."
                )
            own[role] = array = _of_length(array.ravel(), count, name)
            check_finite(array, name, faults)
            if role not in ("reward", "t"):
                wrong = np.flatnonzero((array != 0) & (array != 1))
                faults.add(wrong, name, lambda row, x=array: f"{x[row]} is not true or false")  # type: ignore[misc]
        never = np.zeros(count)
        ended, cut, done = (own.pop(x, never) != 0 for x in ("terminated", "truncated", "done"))
        if "terminated" in roles:
            return own | {"terminated": ended, "truncated": (cut | done) & ~ended}
        return own | {"terminated": done & ~cut, "truncated": cut}

    def _values(
        self, chunk: Chunk, roles: Roles, count: int, faults: RowErrors, terminated: np.ndarray
    ) -> dict[str, Any]:
        sort, declared, lenient = (
            "RLlib" in chunk.format,
            self.declared,
            _NextFaults(faults, terminated),
        )
        roles = _by_key(roles, declared)
        action = self._tree(*roles["action"], faults, declared.action_space is None)
        if declared.action_space is not None and action is not None:
            action = conformed(action, declared.action_space, roles["action"][0], None, sort)
        obs, mask = self._observations(*roles["obs"], faults, sort)
        following = None
        if "next_obs" in roles:
            following, _ = self._observations(*roles["next_obs"], lenient, sort, with_mask=False)
        elif obs is not None and length_of(obs) == count + 1:
            following, obs = trees.take(obs, slice(1, None)), trees.take(obs, slice(-1))
        shapes = [{k: x.shape[1:] for k, x in trees.arrays_of(tree)} for tree in (obs, following)]
        if all(shapes) and shapes[0] != shapes[1]:
            raise DataError(
                f"The column {roles['next_obs'][0]} has the keys and shapes {shapes[1]}, but "
                f"{roles['obs'][0]} has {shapes[0]}. Correct it, or drop it."
            )
        own = {"obs": obs, "action": action, "next_obs": following}
        own["has_next"] = np.full(count, following is not None)
        own["has_next"][list(lenient.rows)] = False
        if self.mask.in_log not in ("", "tail"):
            mask = self._mask(roles, obs, count, faults) if mask is None else mask
            has_final = mask is not None and length_of(mask) == count + 1
            own["mask"] = trees.take(mask, slice(-1)) if has_final else mask
        elif "logits" in roles and not self.mask.in_log and self.mask.source.place != "none":
            logits = to_tree(roles["logits"][1], "", RowErrors(ErrorPolicy(True), str))
            is_table = isinstance(logits, np.ndarray) and logits.shape[:-1] == (count,)
            own["logits"] = logits > ILLEGAL_LOGIT if is_table else None
        for role, tree in own.items():
            for keys, array in trees.arrays_of(tree):
                _of_length(array, count, trees.dotted(self.names.get(role, role), keys))
        return own

    def _tree(self, name: str, column: Any, faults: RowErrors, may_mix: bool = False) -> Tree:
        """With `may_mix`, listed columns of whole numbers and of fractions stay apart."""
        tree = to_tree(column, name, faults)
        if (
            may_mix
            and isinstance(column, Joined)
            and len({x.dtype.kind == "f" for _, x in trees.arrays_of(tree)}) > 1
        ):
            tree = dict(zip(column.names, tree.values(), strict=True))
        tree = tree if self.declared.recorded else stacked(tree, name)
        check_finite(tree, name, faults)
        return None if any(node is None for node in _nodes(tree)) else tree

    def _observations(
        self, name: str, column: Any, faults: RowErrors, sort: bool, with_mask: bool = True
    ) -> tuple[Tree, Tree]:
        """(without the mask, the mask if it is in them)."""
        source, space, mask = self.mask.source, self.declared.observation_space, None
        keys = source.keys if source.place == "obs" else None
        if keys and source.listed and not self.declared.recorded:
            column, lists = _split_off(column, keys)
            if with_mask and lists is not None and self.mask.in_log == "obs":
                mask = listed_as_flags(lists, self.declared.action_space, name, faults)
        if (tree := self._tree(name, column, faults)) is None:
            return None, None
        if space is not None:
            tree = conformed(tree, space, name, keys, sort)
        if keys:
            mask = trees.find(tree, keys) if mask is None else mask
            if mask is None and with_mask and self.mask.in_log == "obs":
                raise DataError(
                    f"The column {trees.dotted(name, keys)} is not there. Name the mask with mask= "
                    'or columns={"mask": ...}, or pass mask="none".'
                )
            tree = trees.with_node(tree, keys, None) if trees.branches(tree) else tree
        if mask is not None and source.stacked:
            mask = trees.rebuilt(mask, lambda _, array: array[:, -1])
        return tree, mask if self.mask.in_log == "obs" else None

    def _mask(self, roles: Roles, obs: Tree, count: int, faults: RowErrors) -> Tree:
        source, where = self.mask.source, self.mask.in_log
        if where == "obs" or obs is None:
            return None
        name, column = (
            roles.get("mask", ("action_mask", None))
            if where == "column"
            else roles.get("info", ("info", None))
        )
        if where == "info":
            for key in str(source.keys[0]).split("."):
                name, column = (
                    f"{name}.{key}",
                    None if column is None else fields_of(column).get(key),
                )
        elif source.function is not None and where == "function":
            infos = {k: as_list(v) for k, v in fields_of({} if column is None else column).items()}
            name, column = (
                "obs, by the mask function",
                [
                    source.function(trees.take(obs, row), {k: v[row] for k, v in infos.items()})
                    for row in range(count)
                ],
            )
        column = [None] * count if column is None else column
        self.names["mask"] = name
        if source.listed and self.declared.recorded is None:
            return listed_as_flags(column, self.declared.action_space, name, faults)
        return self._tree(name, column, faults)

    def _fits(self, own: dict[str, Any], faults: RowErrors) -> bool:
        """Whether the chunk has the columns and shapes of those before it."""
        for role in (
            (own.keys() | self._forms.keys()) - {"bad", "after_gap", "logits"} if self.rows else ()
        ):
            now = {keys: array.shape[1:] for keys, array in trees.arrays_of(own.get(role))}
            before = {keys: x.shape for (of, keys), x in self._spools.items() if of == role}
            if now != before and not (role == "next_obs" and not (now and before)):
                keys = next(x for x in (*now, *before) if now.get(x) != before.get(x))
                shown = [f"of shape {x[keys]}" if keys in x else "absent" for x in (now, before)]
                name = trees.dotted(self.names.get(role, role), keys)
                faults.add([0], name, lambda _, x=shown: f"it is {x[0]}, and was {x[1]} before")  # type: ignore[misc]
                return False
        return True

    def _pile(self, own: dict[str, Any]) -> None:
        count = len(own["bad"])
        logits = own.pop("logits", None)
        if logits is not None and not self.rows:
            own["logits"] = logits
        elif logits is not None and "logits" in self._forms:
            own["logits"] = logits if logits.shape[1:] == self._spools["logits", ()].shape else None
        if own.get("logits") is None:
            self._forms.pop("logits", None)
        if own["next_obs"] is None and "next_obs" in self._forms:
            own["next_obs"] = own["obs"]  # A stand-in, which `has_next` rules out.
        for role, tree in own.items():
            if tree is not None:
                self._forms[role] = trees.rebuilt(tree, lambda *_: True)
            for keys, array in trees.arrays_of(tree):
                if (spool := self._spools[role, keys]).rows < self.rows:
                    blank = np.zeros((), array.dtype)
                    spool.append(np.broadcast_to(blank, (self.rows, *array.shape[1:])))
                spool.append(array)
        self.rows += count


def _by_key(roles: Roles, declared: Schema) -> Roles:
    """Listed columns that are named after a Dict's keys go to those, in whatever order."""
    roles, listed = dict(roles), {role: getattr(x, "names", []) for role, (_, x) in roles.items()}
    for role, like in [("obs", "obs"), ("next_obs", "obs"), ("action", "action")]:
        space: Any = declared.action_space if role == "action" else declared.observation_space
        if len(listed.get(role, ())) == len(listed[like]) and set(listed[like]) & set(
            children(space) or ()
        ):
            name, column = roles[role]
            roles[role] = name, dict(zip(listed[like], column.values(), strict=True))
    return roles


def _of_length(array: np.ndarray, count: int, name: str) -> np.ndarray:
    if len(array) != count:
        raise DataError(
            f"The column {name} has {len(array)} rows, and there are {count} actions. Give every "
            "column a row for each step."
        )
    return array


def _nodes(tree: Tree) -> list[Any]:
    """The leaves, including those that are None because no row had a value."""
    below = trees.branches(tree)
    return [tree] if below is None else [x for child in below.values() for x in _nodes(child)]


def _split_off(column: Any, keys: Keys) -> tuple[Any, Any]:
    """(a nested column without these keys, what was there)."""
    fields = fields_of(column)
    if str(keys[0]) not in fields:
        return column, None
    if len(keys) == 1:
        return fields, fields.pop(str(keys[0]))
    fields[str(keys[0])], found = _split_off(fields[str(keys[0])], keys[1:])
    return fields, found
