"""Masks over several parts at once. Each form becomes a table with an axis for each part."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError
from maskrl.spec.actions import MOST_OPTIONS, ActionSpec
from maskrl.spec.constraints.compiled_rules import CompiledRules
from maskrl.spec.spaces import Keys, children, describe, numeric, pick

Parts = tuple[int, ...]


class AmbiguousMask(MaskError):
    """A mask with several readings, among which a setting or a rule has to decide."""


class UnexpectedJointMask(MaskError):
    """A joint mask for which the row of flags has no room. Whoever can make room catches this."""

    parts: Parts


class JointMasks:
    """The tables follow the parts' own flags in a row, each with its axes in the parts' order."""

    def __init__(
        self,
        actions: ActionSpec,
        compiled_rules: CompiledRules,
        tables: Sequence[Parts],
        is_joint: bool | None,
    ) -> None:
        self._actions, self._plan, self._is_joint = actions, compiled_rules, is_joint
        self.columns: dict[Parts, slice] = {}
        self.as_read: dict[Parts, list[int]] = {}
        """Each table's axes as the user's mask had them, for telling the user."""
        self._axes_of: dict[Any, list[int]] = {}
        self.width = actions.width
        for parts in tables:
            self.columns[parts] = slice(self.width, self.width + self._entries(parts))
            self.width = self.columns[parts].stop

    def write(
        self, space: Space, keys: Keys, mask: Any, flat_mask: np.ndarray, name: str, listed: bool
    ) -> bool:
        """Write `mask` if it is a joint mask over the choices under `keys`. Returns whether."""
        seen = (keys, mask.shape, mask.dtype) if type(mask) is np.ndarray and not listed else None
        if seen in self._axes_of:
            self._put(self._axes_of[seen], mask, flat_mask, name)
            return True
        leaves = [x for x in self._actions.leaves if x.is_discrete and x.keys[: len(keys)] == keys]
        parts = [part for leaf in leaves for part in range(leaf.parts.start, leaf.parts.stop)]
        if len(parts) < 2 or isinstance(mask, Mapping):
            return False
        if listed:
            entries = list(mask) if isinstance(mask, set | frozenset | list | tuple) else mask
            if isinstance(entries, list) and entries and isinstance(entries[0], Mapping):
                below = [leaf.keys[len(keys) :] for leaf in leaves]
                entries = [np.hstack([pick(x, way, name) for way in below]) for x in entries]
            else:
                parts = self._axes(parts, None, name)
            self._write_list(parts, entries, flat_mask, name)
            return True

        array, sizes = numeric(mask), self._actions.sizes[parts].tolist()
        if array is None or sorted(array.shape) != sorted(sizes):
            return False
        has_keys = any(isinstance(key, str) for leaf in leaves for key in leaf.keys[len(keys) :])
        if list(array.shape) != sizes and not (has_keys and len(leaves) > 1):
            return False
        if sizes == [2, 2] and not isinstance(space, spaces.Dict):
            is_rows = isinstance(mask, tuple) or isinstance(space, spaces.MultiBinary)
            if self._is_joint is None and not is_rows:
                raise AmbiguousMask(
                    f"{name} has shape (2, 2), which for {space} could be a table of legal pairs "
                    "or a row for each part. Set joint_mask=True or joint_mask=False."
                )
            if not self._is_joint:
                return False
        if self._is_joint is False:
            return False
        self._put(axes := self._axes(parts, array.shape, name), array, flat_mask, name)
        if seen is not None and mask.dtype != object:
            self._axes_of[seen] = axes
        return True

    def write_indexed(self, part: int, array: np.ndarray, flat_mask: np.ndarray, name: str) -> bool:
        """Write `array` if it has a row of this part's flags for each value of another part."""
        actions, order = self._actions, self._plan.order
        if array.ndim != 2 or array.shape[1] != actions.sizes[part]:
            return False
        others = [x for x in order if x < actions.discrete_count and x != part]
        if part in self._plan.indexed_by:
            others = [self._plan.indexed_by[part]]
        fitting = [x for x in others if actions.sizes[x] == len(array)]
        if len(fitting) > 1 and (known := self._in_users_order([*fitting, part])):
            earlier = [x for x in fitting if order.index(x) < order.index(part)]
            fitting = (
                earlier if earlier and set(earlier) <= set(known[: known.index(part)]) else fitting
            )
        if len(fitting) > 1:
            raise AmbiguousMask(
                f"{name} has {len(array)} rows, so it could be indexed by "
                f"{' or '.join(map(actions.part_name, fitting))}. Say which with "
                "rule=rules.Table(part, by=...)."
            )
        if fitting:
            self._put([fitting[0], part], array, flat_mask, name)
        return bool(fitting)

    def _axes(self, parts: list[int], shape: Parts | None, name: str) -> list[int]:
        """Which part each axis, or each entry of a listed action, is."""
        sizes = self._actions.sizes
        if shape is not None and len(set(shape)) == len(shape):
            return sorted(parts, key=lambda part: shape.index(sizes[part]))
        axes = self._in_users_order(parts)
        if axes is None or shape not in (None, tuple(sizes[axes])):
            raise MaskError(
                f"{name} covers {self._actions.name_of(parts)}, but does not show in which order. "
                "Where Gymnasium has sorted the keys, list them as the mask has them in "
                "order=[...]. Otherwise give the mask in the order of the space."
            )
        return axes

    def _in_users_order(self, parts: list[int]) -> list[int] | None:
        """As the space has them, or where its keys may have been sorted as `order` does."""
        leaves = [
            x
            for x in self._actions.leaves
            if x.is_discrete and any(x.parts.start <= part < x.parts.stop for part in parts)
        ]
        if not _may_be_sorted(self._actions.space, [leaf.keys for leaf in leaves]):
            return sorted(parts)
        is_named = self._plan.named.issuperset(parts)
        return [part for part in self._plan.order if part in parts] if is_named else None

    def _write_list(self, parts: list[int], entries: Any, flat_mask: np.ndarray, name: str) -> None:
        starts, sizes = self._actions.starts[parts], self._actions.sizes[parts]
        array = numeric(entries)
        if array is not None and array.shape == (0,):
            array = array.reshape(0, len(parts))
        if array is None or array.ndim != 2 or array.shape[1] != len(parts) or array.dtype == bool:
            raise MaskError(
                f"{name} is {describe(entries)}. Give a list of legal actions, each with "
                f"{len(parts)} values."
            )
        options = array[~((array == -1) & (starts >= 0)).all(1)] - starts
        outside = ~((options >= 0) & (options < sizes) & (np.floor(options) == options)).all(1)
        if outside.any():
            raise MaskError(
                f"{name} lists {(options[outside][0] + starts).tolist()}, which is not in "
                f"{self._actions.space}. List only actions in the space; pad with rows of -1."
            )
        self._entries(parts)
        table = np.zeros(sizes, bool)
        table[tuple(options.astype(np.int64).T)] = True
        self._put(parts, table, flat_mask, name)

    def _put(self, parts: list[int], table: np.ndarray, flat_mask: np.ndarray, name: str) -> None:
        key = tuple(sorted(parts))
        if key not in self.columns:
            error = UnexpectedJointMask(
                f"{name} is a joint mask, which the first mask was not. Keep to one form."
            )
            error.parts = key
            raise error
        self.as_read[key] = parts
        flat_mask[self.columns[key]] *= table.transpose([parts.index(part) for part in key]).ravel()

    def _entries(self, parts: Sequence[int]) -> int:
        entries = math.prod(self._actions.sizes[list(parts)].tolist())
        if entries > MOST_OPTIONS:
            raise MaskError(
                f"A joint mask over {self._actions.name_of(parts)} has {entries:,} entries, and "
                f"the limit is {MOST_OPTIONS:,}. Say what is legal with rule= instead."
            )
        return entries


def _may_be_sorted(space: Space, ways: list[Keys]) -> bool:
    """Whether any of these leaves part ways at a Dict whose keys are in alphabetical order."""
    below = children(space) or {}
    taken = {way[0] for way in ways if way}
    if isinstance(space, spaces.Dict) and len(taken) > 1 and list(below) == sorted(below, key=str):
        return True
    return any(_may_be_sorted(below[key], [x[1:] for x in ways if x[0] == key]) for key in taken)
