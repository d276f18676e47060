"""Masks over several parts at once. Each form becomes a table with an axis for each part."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError
from maskrl.spec.actions import MOST_OPTIONS, ActionSpec
from maskrl.spec.plan import Plan
from maskrl.spec.spaces import Keys, describe, numeric, pick

Parts = tuple[int, ...]


class UnexpectedTable(MaskError):
    """A joint mask for which the row of flags has no room. Whoever can make room catches this."""

    parts: Parts


class JointMasks:
    """The tables follow the parts' own flags in a row, each with its axes in the parts' order."""

    def __init__(
        self, actions: ActionSpec, plan: Plan, tables: Sequence[Parts], is_joint: bool | None
    ) -> None:
        self._actions, self._plan, self._is_joint = actions, plan, is_joint
        self.columns: dict[Parts, slice] = {}
        self._axes_of: dict[Any, list[int]] = {}
        self.width = actions.width
        for parts in tables:
            self.columns[parts] = slice(self.width, self.width + self._entries(parts))
            self.width = self.columns[parts].stop

    def write(
        self, space: Space, keys: Keys, mask: Any, flags: np.ndarray, name: str, listed: bool
    ) -> bool:
        """Write `mask` if it is a joint mask over the choices under `keys`. Returns whether."""
        seen = (keys, mask.shape, mask.dtype) if type(mask) is np.ndarray and not listed else None
        if seen in self._axes_of:
            self._put(self._axes_of[seen], mask, flags, name)
            return True
        leaves = [x for x in self._actions.leaves if x.discrete and x.keys[: len(keys)] == keys]
        parts = [part for leaf in leaves for part in range(leaf.parts.start, leaf.parts.stop)]
        if len(parts) < 2 or isinstance(mask, Mapping):
            return False
        if listed:
            entries = list(mask) if isinstance(mask, set | frozenset | list | tuple) else mask
            if isinstance(entries, list) and entries and isinstance(entries[0], Mapping):
                below = [leaf.keys[len(keys) :] for leaf in leaves]
                entries = [np.hstack([pick(x, way, name) for way in below]) for x in entries]
            else:
                parts = self._axes(space, parts, None, name)
            self._write_list(parts, entries, flags, name)
            return True

        array, sizes = numeric(mask), self._actions.sizes[parts].tolist()
        if array is None or sorted(array.shape) != sorted(sizes):
            return False
        if not isinstance(space, spaces.Dict) and list(array.shape) != sizes:
            return False
        if sizes == [2, 2] and not isinstance(space, spaces.Dict):
            is_rows = isinstance(mask, tuple) or isinstance(space, spaces.MultiBinary)
            if self._is_joint is None and not is_rows:
                raise MaskError(
                    f"{name} has shape (2, 2), which for {space} could be a table of legal pairs "
                    "or a row for each part. Set joint_mask=True or joint_mask=False."
                )
            if not self._is_joint:
                return False
        self._put(axes := self._axes(space, parts, array.shape, name), array, flags, name)
        if seen is not None and mask.dtype != object:
            self._axes_of[seen] = axes
        return True

    def write_indexed(self, part: int, array: np.ndarray, flags: np.ndarray, name: str) -> bool:
        """Write `array` if it has a row of this part's flags for each value of another part."""
        actions, order = self._actions, self._plan.order
        if array.ndim != 2 or array.shape[1] != actions.sizes[part]:
            return False
        others = [x for x in order if x < actions.choice_count and x != part]
        if part in self._plan.indexed_by:
            others = [self._plan.indexed_by[part]]
        fitting = [x for x in others if actions.sizes[x] == len(array)]
        fitting = [x for x in fitting if order.index(x) < order.index(part)] or fitting
        if len(fitting) > 1:
            raise MaskError(
                f"{name} has {len(array)} rows, so it could be indexed by "
                f"{' or '.join(map(actions.part_name, fitting))}. Say which with "
                "rule=rules.Table(part, by=...)."
            )
        if fitting:
            self._put([fitting[0], part], array, flags, name)
        return bool(fitting)

    def _axes(self, space: Space, parts: list[int], shape: Parts | None, name: str) -> list[int]:
        """Which part each axis is. A Dict's keys may have been sorted, so they are no guide."""
        if not isinstance(space, spaces.Dict) or len(space.spaces) == 1:
            return parts
        sizes = self._actions.sizes
        if shape is not None and len(set(shape)) == len(shape):
            return sorted(parts, key=lambda part: shape.index(sizes[part]))
        ordered = [part for part in self._plan.order if part in parts]
        if not self._plan.order_was_given or shape not in (None, tuple(sizes[ordered])):
            raise MaskError(
                f"{name} covers the keys {list(space.spaces)}, but does not show in which order. "
                "List them as the mask has them, in order=[...]."
            )
        return ordered

    def _write_list(self, parts: list[int], entries: Any, flags: np.ndarray, name: str) -> None:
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
        self._put(parts, table, flags, name)

    def _put(self, parts: list[int], table: np.ndarray, flags: np.ndarray, name: str) -> None:
        key = tuple(sorted(parts))
        if key not in self.columns:
            error = UnexpectedTable(
                f"{name} is a joint mask, which the first mask was not. Keep to one form."
            )
            error.parts = key
            raise error
        flags[self.columns[key]] *= table.transpose([parts.index(part) for part in key]).ravel()

    def _entries(self, parts: Sequence[int]) -> int:
        entries = math.prod(self._actions.sizes[list(parts)].tolist())
        if entries > MOST_OPTIONS:
            raise MaskError(
                f"A joint mask over {self._actions.name_of(parts)} has {entries:,} entries, and "
                f"the limit is {MOST_OPTIONS:,}. Say what is legal with rule= instead."
            )
        return entries
