"""Joint masks, over several parts at once. Each form becomes an array with an axis a part."""

import math
from collections.abc import Mapping, Sequence
from operator import length_hint
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError
from maskrl.spec.actions import MAX_OPTIONS, ActionSpec
from maskrl.spec.constraints.compiled_rules import CompiledRules
from maskrl.spec.doubt import Doubt
from maskrl.spec.spaces import Keys, children, describe, numeric, pick

Parts = tuple[int, ...]
"""The discrete parts that a joint mask covers, in ascending order."""


class AmbiguousMask(MaskError):
    """A mask with several readings, among which a setting or a rule has to decide."""


class UnexpectedJointMask(MaskError):
    """A joint mask for which the flat mask has no room. Whoever can make room catches this."""

    parts: Parts


class JointMasks:
    """The layout and parser of the joint masks in a flat mask.

    They follow the entries of the single parts, each flattened with its axes in ascending order of
    parts.

    Args:
        actions: The action space's layout.
        compiled_rules: The order and `Table` rules, which say what a mask's axes are.
        covered: The parts of each joint mask to make room for.
        is_joint: The setting `joint_mask`.
        trained_axes: The axes that joint masks had in training, where sizes may not tell later.
    """

    def __init__(
        self,
        actions: ActionSpec,
        compiled_rules: CompiledRules,
        covered: Sequence[Parts],
        is_joint: bool | None,
        trained_axes: Sequence[list[int]] = (),
    ) -> None:
        self._trained_axes = trained_axes
        self._actions = actions
        self._compiled_rules = compiled_rules
        self.is_joint = is_joint
        self.columns: dict[Parts, slice] = {}
        """Where each joint mask is in the flat mask."""
        self.as_read: dict[Parts, list[int]] = {}
        """Each joint mask's axes as the user's mask had them, for telling the user."""
        self._known_axes: dict[Any, list[int]] = {}
        """The axes of the arrays that were seen before, by their keys, shape and dtype."""
        self._from_arrays: set[Parts] = set()
        """The joint masks that came as one array over all their parts, and not as a list."""
        self._list_lengths: dict[Parts, set[int]] = {}
        """For those that came as lists, the first two numbers of actions that they have had."""
        self._listed_by_part: set[Parts] = set()
        """The parts that a joint mask could cover, but that have come with a list each."""
        self.width = actions.width
        """The length of the whole flat mask."""
        for parts in covered:
            self.columns[parts] = slice(self.width, self.width + self._checked_size(parts))
            self.width = self.columns[parts].stop
        alone = sorted(set(range(actions.discrete_count)).difference(*covered))
        segments = [(x.start, x.stop) for x in self.columns.values()]
        segments += [(actions.offsets[part], actions.offsets[part + 1]) for part in alone]
        self.deciding_segments = np.array(segments, np.int64).reshape(-1, 2)
        """(first, end) in the flat mask of each joint mask, and of each part outside those."""

    def write(
        self, space: Space, keys: Keys, mask: Any, flat_mask: np.ndarray, name: str, listed: bool
    ) -> bool:
        """Write `mask` if it is a joint mask over the parts under `keys`. Returns if it is."""
        form = (keys, mask.shape, mask.dtype) if type(mask) is np.ndarray and not listed else None
        if form in self._known_axes:
            self._write_array(self._known_axes[form], mask, flat_mask, name)
            return True
        leaves = self._actions.discrete_leaves_under(keys)
        parts = self._actions.parts_in(leaves)
        if len(parts) < 2 or isinstance(mask, Mapping):
            return False
        if listed:
            entries = list(mask) if isinstance(mask, set | frozenset | list | tuple) else mask
            if isinstance(entries, list) and entries and isinstance(entries[0], Mapping):
                paths = [leaf.keys[len(keys) :] for leaf in leaves]
                entries = [np.hstack([pick(x, path, name) for path in paths]) for x in entries]
            else:
                parts = self._axes(parts, None, name)
            self._write_list(parts, entries, flat_mask, name)
            return True

        array = numeric(mask)
        sizes = self._actions.sizes[parts].tolist()
        if array is None or sorted(array.shape) != sorted(sizes):
            return False
        # Only the keys of a Dict excuse axes that are not in the space's order.
        has_keys = any(isinstance(key, str) for leaf in leaves for key in leaf.keys[len(keys) :])
        if list(array.shape) != sizes and not (has_keys and len(leaves) > 1):
            return False
        if sizes == [2, 2] and not isinstance(space, spaces.Dict):
            is_rows = isinstance(mask, tuple) or isinstance(space, spaces.MultiBinary)
            is_known = any(sorted(axes) == parts for axes in self._trained_axes)
            if self.is_joint is None and not (is_rows or is_known):
                raise AmbiguousMask(
                    f"{name} has shape (2, 2), which for {space} could be a table of legal pairs "
                    "or a row for each part. Set joint_mask=True or joint_mask=False."
                )
            if not (self.is_joint or is_known):
                return False
        if self.is_joint is False:
            return False
        axes = self._axes(parts, array.shape, name)
        self._write_array(axes, array, flat_mask, name)
        self._from_arrays.add(tuple(parts))
        if form is not None and mask.dtype != object:
            self._known_axes[form] = axes
        return True

    @property
    def trained_axes(self) -> list[list[int]]:
        """The parts along the axes of each joint mask, as the first masks had them."""
        return list(self._trained_axes or self.as_read.values())

    @property
    def has_seen_list_for_each(self) -> bool:
        """Whether a mask has had a list for each of some parts that a joint mask could cover."""
        return bool(self._listed_by_part)

    def supported_options(self, flat_masks: np.ndarray) -> np.ndarray:
        """Return (rows, options): those with a flag of their own, and one in each joint mask."""
        actions = self._actions
        options = flat_masks[:, : actions.width] != 0
        for parts, columns in self.columns.items():
            tables = flat_masks[:, columns].reshape(-1, *actions.sizes[list(parts)])
            for axis, part in enumerate(parts, 1):
                others = tuple(x for x in range(1, tables.ndim) if x != axis)
                options[:, actions.offsets[part] : actions.offsets[part + 1]] &= tables.any(others)
        return options

    def axes_of(self, mask: np.ndarray) -> list[int] | None:
        """Return the part along each axis, if such an array was a joint mask over all parts."""
        return self._known_axes.get(((), mask.shape, mask.dtype))

    def are_lists_by_part(self, parts: range, lists: Any) -> bool:
        """Return whether as many lists as there are parts are one for each, and not whole actions.

        Where they are square, `joint_mask` has to decide.
        """
        if self.is_joint or tuple(parts) in self.columns:
            return are_sets(lists)
        if self.is_joint is False or math.prod(self._actions.sizes[parts].tolist()) > MAX_OPTIONS:
            return not isinstance(lists[0], Mapping)
        if any(np.isscalar(x) or isinstance(x, Mapping) for x in lists):
            return False
        if all(not isinstance(x, set | frozenset) and length_hint(x) == len(parts) for x in lists):
            if tuple(parts) in self._listed_by_part:
                raise AmbiguousMask(
                    f"the mask has {len(parts)} lists of {len(parts)}, which could be whole "
                    "actions, but an earlier one had a list for each part. Give a set for each "
                    "part, or train with joint_mask=False."
                )
            return False
        self._listed_by_part.add(tuple(parts))
        return True

    def write_indexed(self, part: int, array: np.ndarray, flat_mask: np.ndarray, name: str) -> bool:
        """Write `array` if it has a mask of `part` for each option of another part.

        Returns whether it has.
        """
        actions = self._actions
        if array.ndim != 2 or array.shape[1] != actions.sizes[part]:
            return False
        order = self._compiled_rules.order
        if part in self._compiled_rules.indexed_by:
            others = [self._compiled_rules.indexed_by[part]]
        else:
            others = [x for x in order if x < actions.discrete_count and x != part]
        others = [axes[0] for axes in self._trained_axes if axes[1:] == [part]] or others
        fitting = [x for x in others if actions.sizes[x] == len(array)]
        if len(fitting) > 1:
            # Prefer those picked earlier, provided that the user also lists them earlier.
            users_order = self._in_users_order([*fitting, part])
            if users_order:
                earlier = [x for x in fitting if order.index(x) < order.index(part)]
                if earlier and set(earlier) <= set(users_order[: users_order.index(part)]):
                    fitting = earlier
        if len(fitting) > 1:
            raise AmbiguousMask(
                f"{name} has {len(array)} rows, so it could be indexed by "
                f"{' or '.join(map(actions.part_name, fitting))}. Say which with "
                "rule=rules.Table(part, by=...)."
            )
        if not fitting:
            return False
        self._write_array([fitting[0], part], array, flat_mask, name)
        return True

    def doubt_about(self, flat_masks: np.ndarray, name: str) -> Doubt | None:
        """Return a doubt if a joint mask could have had a row for each part in all decisions."""
        for parts, lengths in self._list_lengths.items():
            if self.is_joint is None and lengths == {len(parts)}:
                return Doubt(
                    "padded rows",
                    f"{name} is read as a list of {len(parts)} legal actions, but so far it could "
                    "also be a list of legal values for each part.",
                    "Set joint_mask=False if it is that, or joint_mask=True for whole actions.",
                )
        for parts in self._from_arrays:
            if self.is_joint is None and self._could_be_padded_rows(parts, flat_masks):
                shape = tuple(self._actions.sizes[self.as_read[parts]].tolist())
                return Doubt(
                    "padded rows",
                    f"{name} has shape {shape} and is read as a table of legal pairs, but so far "
                    "it could also be a row for each part, padded with zeros.",
                    "Set joint_mask=False if it has such rows, or joint_mask=True for a table.",
                )
        return None

    def _could_be_padded_rows(self, parts: Parts, flat_masks: np.ndarray) -> bool:
        """Return whether these joint masks over `parts` all make sense as a row for each part.

        Where one of two parts has two options, a row for each part that is padded with zeros has
        the shape of their table. Only a flag in the padding, or a row with none, tells them apart.
        """
        axes = self.as_read[parts]
        sizes = self._actions.sizes
        if len(axes) != 2 or not sizes[axes[0]] == 2 < sizes[axes[1]]:
            return False
        tables = flat_masks[:, self.columns[parts]].reshape(-1, *sizes[list(parts)])
        rows = tables if axes == list(parts) else tables.swapaxes(1, 2)
        padding = rows[:, parts.index(axes[0]), 2:]
        rows = rows[rows.any((1, 2))]  # An empty mask fits either reading.
        return bool(len(rows) and rows.any(2).all() and not padding.any())

    def _axes(self, parts: list[int], shape: tuple[int, ...] | None, name: str) -> list[int]:
        """Return the part along each axis, or with no shape in each entry of a listed action."""
        sizes = self._actions.sizes
        for known in self._trained_axes:
            if sorted(known) == parts and shape in (None, tuple(sizes[known])):
                return known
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
        """Return the parts in the order that the user wrote them in, or None if that is unknown.

        It is the space's order, or that of `order=` where Gymnasium may have sorted the keys.
        """
        paths = [
            leaf.keys
            for leaf in self._actions.discrete_leaves
            if any(leaf.parts.start <= x < leaf.parts.stop for x in parts)
        ]
        if not _may_be_sorted(self._actions.space, paths):
            return sorted(parts)
        if not self._compiled_rules.named.issuperset(parts):
            return None
        return [part for part in self._compiled_rules.order if part in parts]

    def _write_list(self, parts: list[int], entries: Any, flat_mask: np.ndarray, name: str) -> None:
        """Write a list of legal actions, each with a value for each of `parts`."""
        starts = self._actions.starts[parts]
        sizes = self._actions.sizes[parts]
        array = numeric(entries)
        if array is not None and array.shape == (0,):
            array = array.reshape(0, len(parts))
        if array is None or array.ndim != 2 or array.shape[1] != len(parts) or array.dtype == bool:
            raise MaskError(
                f"{name} is {describe(entries)}. Give a list of legal actions, each with "
                f"{len(parts)} values, or a list of legal values for each part. If the first mask "
                "could be either, set joint_mask=False for the second."
            )
        lengths = self._list_lengths.setdefault(tuple(sorted(parts)), set())
        if len(lengths) < 2:
            lengths.add(len(array))
        is_padding = ((array == -1) & (starts >= 0)).all(1)
        options = array[~is_padding] - starts
        outside = ~((options >= 0) & (options < sizes) & (np.floor(options) == options)).all(1)
        if outside.any():
            raise MaskError(
                f"{name} lists {(options[outside][0] + starts).tolist()}, which is not in "
                f"{self._actions.space}. List only actions in the space; pad with rows of -1."
            )
        self._checked_size(parts)
        joint_mask = np.zeros(sizes, bool)
        joint_mask[tuple(options.astype(np.int64).T)] = True
        self._write_array(parts, joint_mask, flat_mask, name)

    def _write_array(
        self, axes: list[int], joint_mask: np.ndarray, flat_mask: np.ndarray, name: str
    ) -> None:
        """Combine a joint mask, with these parts along its axes, with what is in its columns."""
        parts = tuple(sorted(axes))
        if parts not in self.columns:
            error = UnexpectedJointMask(
                f"{name} is a joint mask, which the first mask was not. Keep to one form."
            )
            error.parts = parts
            raise error
        self.as_read[parts] = axes
        transposed = joint_mask.transpose([axes.index(part) for part in parts])
        flat_mask[self.columns[parts]] *= transposed.ravel()

    def _checked_size(self, parts: Sequence[int]) -> int:
        """Return the number of entries of a joint mask over these parts, unless it is too many."""
        entries = math.prod(self._actions.sizes[list(parts)].tolist())
        if entries > MAX_OPTIONS:
            raise MaskError(
                f"A joint mask over {self._actions.name_of(parts)} has {entries:,} entries, and "
                f"the limit is {MAX_OPTIONS:,}. Give a list of legal values for each part, or say "
                "what is legal with rule=."
            )
        return entries


def are_sets(mask: Any) -> bool:
    """Return whether a mask is a sequence of sets, among which None may stand for a free part."""
    if not isinstance(mask, list | tuple):
        return False
    has_sets_alone = all(x is None or isinstance(x, set | frozenset) for x in mask)
    return has_sets_alone and any(x is not None for x in mask)


def _may_be_sorted(space: Space, paths: list[Keys]) -> bool:
    """Return whether any of these paths diverge at a Dict whose keys are in alphabetical order."""
    subspaces = children(space) or {}
    branches = {path[0] for path in paths if path}
    diverges_at_dict = isinstance(space, spaces.Dict) and len(branches) > 1
    if diverges_at_dict and list(subspaces) == sorted(subspaces, key=str):
        return True
    for key in branches:
        remainders = [path[1:] for path in paths if path[0] == key]
        if _may_be_sorted(subspaces[key], remainders):
            return True
    return False
