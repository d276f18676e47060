"""The forms that a mask may take, each turned into a flat mask with an entry for every option."""

from collections.abc import Collection, Mapping, Set
from operator import length_hint
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError
from maskrl.spec.actions import ActionLeaf, ActionSpec
from maskrl.spec.constraints.compiled_rules import CompiledRules
from maskrl.spec.labels import Labels
from maskrl.spec.masks import lists
from maskrl.spec.masks.joint import AmbiguousMask, JointMasks, are_sets
from maskrl.spec.spaces import Keys, as_numpy, children, describe, label, numeric, unstack

BinaryMask = Literal["pairs", "gymnasium", "may_be_on"]
"""The setting `binary_mask`: how the mask of a MultiBinary action is to be read."""

LIST_HINT = 'If it lists legal actions, name its source as "list:...", or pass act a set.'

_BIT_PAIRS = {"gymnasium": [(1, 0), (0, 1), (1, 1)], "may_be_on": [(1, 0), (1, 1)]}
"""The (off, on) pair that each value stands for in a mask with one entry a bit."""


class MaskParser:
    """A reader of the user's masks for one action space.

    Shapes are checked here. `MaskValidator` checks the values later, a batch at a time.

    Args:
        actions: The action space's layout.
        binary: The setting `binary_mask`.
        joint: The joint masks that there is room for. By default there are none.
        sequence_parts: The parts that a rule or candidates show to share a vocabulary.
    """

    def __init__(
        self,
        actions: ActionSpec,
        binary: BinaryMask = "pairs",
        joint: JointMasks | None = None,
        sequence_parts: Collection[int] = (),
    ) -> None:
        if joint is None:
            no_rules = CompiledRules(actions, rule_list=(), order=None)
            joint = JointMasks(actions, no_rules, covered=(), is_joint=None)
        self._actions = actions
        self._binary = binary
        self._joint = joint
        self._sequence_parts = sequence_parts
        self._leaves = {leaf.keys: leaf for leaf in actions.leaves}
        self._has_unequal_parts = len(set(actions.sizes.tolist())) > 1
        self.width = joint.width
        """The length of the flat mask."""
        self.vector_size = sum(map(self._flat_size, actions.discrete_leaves))
        """The length of a mask that the user gives as one vector, where a bit may be one entry."""
        self.ready_shape = (actions.width,) if self.vector_size == self.width else None
        """The shape of a mask that can be copied as it is, if there is one."""
        self._columns_by_shape: dict[tuple[int, ...], slice] = {}
        """Where an array of each shape goes, once one has been found to be copied there whole."""
        if self.ready_shape is not None:
            self._columns_by_shape[self.ready_shape] = slice(0, self.width)

    def write(self, mask: Any, flat_mask: np.ndarray, name: str, listed: bool = False) -> None:
        """Copy `mask`, which messages call `name`, into one row of a batch of masks."""
        if flat_mask.dtype.hasobject:
            flat_mask[0] = self._as_listed(mask, name, listed)
            return
        if type(mask) is not np.ndarray:
            mask = as_numpy(mask)
        is_flags = type(mask) is np.ndarray and not listed and mask.dtype.kind in "biuf"
        if is_flags and (columns := self._columns_by_shape.get(mask.shape)):
            if mask.shape == self.ready_shape:
                flat_mask[:] = mask
            else:
                flat_mask[: columns.start] = flat_mask[columns.stop :] = 1
                flat_mask[columns] = mask.ravel()
            return
        if not self._actions.discrete_leaves:
            raise MaskError(
                f"{name} cannot apply: the action space {self._actions.space} has no discrete "
                'part. Pass mask="none".'
            )
        if mask is None:
            raise MaskError(f"{name} is None. Give a mask for every decision.")
        flat_mask[:] = 1
        self._write_node(self._actions.space, (), mask, flat_mask, name, listed)
        if is_flags:
            self._learn_shape(mask)

    def is_dense(self, mask: Any) -> bool:
        """Return whether `mask` must be an entry for each action, and no list of legal actions."""
        array = numeric(mask)
        if isinstance(mask, set | frozenset) or array is None:
            return False
        if array.ndim == 2 and self._are_rows_of_flags(array):
            return True
        if array.shape != (self.vector_size,):
            is_joint_shaped = array.ndim > 1 and sorted(array.shape) == sorted(self._actions.sizes)
            is_list_shaped = array.ndim == 2 and array.shape[1] == self._actions.discrete_count
            return is_joint_shaped and (array.dtype == bool or not is_list_shaped)
        return array.dtype == bool or (len(array) > 2 and bool(np.isin(array, (0, 1)).all()))

    def _are_rows_of_flags(self, array: np.ndarray) -> bool:
        """Return whether a matrix can only be a row of flags for each part."""
        count, size = array.shape
        if self._actions.sizes.tolist() != [size] * count:
            return False
        could_be_values = size <= 2 or size == count or not np.isin(array, (0, 1)).all()
        return array.dtype == bool or not could_be_values

    def _learn_shape(self, mask: np.ndarray) -> None:
        """Remember a valid mask's shape, if it is a row for each part or a table in our order."""
        axes = self._joint.axes_of(mask)
        leaf, *others = self._actions.leaves
        if axes is not None:
            if axes == sorted(axes):
                self._columns_by_shape[mask.shape] = self._joint.columns[tuple(axes)]
        elif not others and mask.ndim > 1 and self._is_flat_or_rows(leaf, mask):
            self._columns_by_shape[mask.shape] = slice(0, self._actions.width)

    def _as_listed(self, mask: Any, name: str, listed: bool) -> np.ndarray:
        """Return a listed mask, or a flat one for all that is not plainly valid."""
        actions = self._actions
        by_part: list[Any] = [None] * actions.discrete_count
        columns = None
        if listed and mask is not None and self._find_lists(actions.space, (), mask, by_part):
            columns = lists.read_listed(by_part, actions)
        elif not listed and type(mask) is np.ndarray and mask.shape in self._columns_by_shape:
            columns = lists.read_flags(mask, actions)
        if columns is not None:
            return columns
        flat_mask = np.empty(self.width, np.float32)
        self.write(mask, flat_mask, name, listed)
        return flat_mask

    def _find_lists(self, space: Space, keys: Keys, mask: Any, by_part: list[Any]) -> bool:
        """Put each part's list into `by_part`. Returns False if the mask has another form."""
        if mask is None:
            return True
        leaves = self._actions.discrete_leaves_under(keys)
        subspaces = children(space)
        if not leaves or any(isinstance(leaf.space, Labels) for leaf in leaves):
            return False
        if subspaces is not None and isinstance(mask, Mapping):
            return bool(mask) and all(
                key in subspaces and self._find_lists(subspaces[key], (*keys, key), x, by_part)
                for key, x in mask.items()
            )
        first, end = leaves[0].parts.start, leaves[-1].parts.stop
        if subspaces is None and end - first == 1:
            by_part[first] = mask
            return True
        if not self._has_list_for_each(space, keys, mask):
            return False
        by_part[first:end] = mask
        return True

    def _has_list_for_each(self, space: Space, keys: Keys, mask: Any) -> bool:
        """Return whether `mask` lists the legal values of each of several parts under `keys`."""
        leaves = self._actions.discrete_leaves_under(keys)
        if not leaves or any(isinstance(x, str) for leaf in leaves for x in leaf.keys[len(keys) :]):
            return False  # The keys of a Dict have no order that is sure.
        parts = range(leaves[0].parts.start, leaves[-1].parts.stop)
        if len(parts) < 2 or not _is_sequence(mask, len(parts)):
            return False
        may_be_by_member = isinstance(space, spaces.Tuple) and len(space) == len(parts)
        if may_be_by_member and len({leaf.keys[len(keys)] for leaf in leaves}) < len(parts):
            return False  # Some member has no discrete part, so members and parts do not line up.
        return self._joint.are_lists_by_part(parts, mask)

    def _write_list_for_each(self, keys: Keys, mask: Any, flat_mask: np.ndarray, name: str) -> None:
        actions = self._actions
        first = actions.discrete_leaves_under(keys)[0].parts.start
        columns = lists.read_listed([*[None] * first, *mask], actions)
        if columns is not None and all(values is not None for values in mask):
            flat_mask[actions.offsets[first] : actions.offsets[first + len(mask)]] = 0
            flat_mask[columns] = 1
            return
        for position, values in enumerate(mask):
            if values is not None:
                self._write_list(first + position, values, flat_mask, f"{name}[{position}]")

    def _write_node(
        self, space: Space, keys: Keys, mask: Any, flat_mask: np.ndarray, name: str, listed: bool
    ) -> None:
        """Write the mask of the subspace at `keys`. None leaves all of it legal."""
        if isinstance(space, Labels) and (flags := space.flags_of(mask, name)) is not mask:
            mask, listed = flags, False
        listed = listed or isinstance(mask, set | frozenset)
        if (listed or are_sets(mask)) and self._has_list_for_each(space, keys, mask):
            self._write_list_for_each(keys, mask, flat_mask, name)
            return
        if mask is None or self._joint.write(space, keys, mask, flat_mask, name, listed):
            return
        may_be_padded = self._has_unequal_parts and not listed
        if may_be_padded and self._write_padded_rows(keys, mask, flat_mask, name):
            return
        subspaces = children(space)
        if subspaces is None:
            self._write_leaf(self._leaves[keys], mask, flat_mask, name, listed)
            return

        leaves = self._actions.discrete_leaves_under(keys)
        sizes = [self._flat_size(leaf) for leaf in leaves]
        array = None if isinstance(mask, Mapping) else numeric(mask)
        if array is not None and array.shape == (sum(sizes),) and not listed:
            for leaf, piece in zip(leaves, np.split(array, np.cumsum(sizes)), strict=False):
                self._write_leaf(leaf, piece, flat_mask, name, listed)
            return

        if isinstance(space, spaces.Tuple) and _is_sequence(mask, len(subspaces)) and not listed:
            mask = dict(enumerate(mask))
        if not isinstance(mask, Mapping) or not mask or not set(mask) <= set(subspaces):
            if isinstance(space, spaces.Dict):
                forms = f"a dict with any of the keys {list(subspaces)}"
            else:
                forms = f"a tuple of {len(subspaces)}, with None for a part that is free"
            if not listed:
                forms += f", a flat array of {sum(sizes)}, or a joint mask over all keys"
            raise MaskError(f"{name} is {describe(mask)}. For {space}, give {forms}.")
        for key, child in mask.items():
            child_name = label(name, (key,))
            self._write_node(subspaces[key], (*keys, key), child, flat_mask, child_name, listed)

    def _write_leaf(
        self, leaf: ActionLeaf, mask: Any, flat_mask: np.ndarray, name: str, listed: bool
    ) -> None:
        """Write the mask of one leaf, in the first of the forms that fits it."""
        if not leaf.is_discrete:
            raise MaskError(
                f"{name} masks {label('action', leaf.keys)}, which is continuous. "
                "Leave that part out of the mask, or give None for it."
            )
        offsets = self._actions.offsets
        parts = range(leaf.parts.start, leaf.parts.stop)
        is_single = len(parts) == 1
        if is_single and listed:
            self._write_list(parts[0], mask, flat_mask, name)
            return

        array = numeric(mask)
        if array is not None:
            target = flat_mask[offsets[parts.start] : offsets[parts.stop]]
            if not listed and self._has_one_entry_a_bit(leaf, array):
                target[:] = self._bit_pairs(array, name)
                return
            if not listed and self._is_flat_or_rows(leaf, array):
                target[:] = array.ravel()
                return
            if is_single and self._joint.write_indexed(parts[0], array, flat_mask, name):
                return
            if self._is_one_vocabulary(leaf, array, listed):
                target.reshape(len(parts), -1)[:] = array
                return

        pieces = None if listed else _by_element(mask, leaf.space.shape)
        if pieces is None:
            message = f"{name} is {describe(mask)}. {self._accepted_forms(leaf, listed)}"
            if is_single and array is not None and array.ndim == 1:
                message += f" {LIST_HINT}"
            raise MaskError(message)
        for position, (part, piece) in enumerate(zip(parts, pieces, strict=True)):
            if piece is not None:
                self._write_part(part, piece, flat_mask, f"{name}[{position}]")

    def _write_part(self, part: int, mask: Any, flat_mask: np.ndarray, name: str) -> None:
        """Write the mask of one element of a leaf."""
        array = numeric(mask)
        if array is not None and self._joint.write_indexed(part, array, flat_mask, name):
            return
        first, end = self._actions.offsets[part : part + 2]
        if array is None or array.shape != (end - first,):
            raise MaskError(
                f"{name} is {describe(mask)}, but {self._actions.part_name(part)} has "
                f"{end - first} options. Give one flag for each. {LIST_HINT}"
            )
        flat_mask[first:end] = array

    def _write_padded_rows(self, keys: Keys, mask: Any, flat_mask: np.ndarray, name: str) -> bool:
        """Write `mask` if it has a zero-padded row for each part under `keys`. Returns whether."""
        leaves = self._actions.discrete_leaves_under(keys)
        rows = numeric(mask) if leaves and _has_rows_of_one_length(mask) else None
        if rows is None or not self._is_padded_rows(leaves, rows):
            return False
        first_part = leaves[0].parts.start
        for part, row in enumerate(rows, first_part):
            first, end = self._actions.offsets[part : part + 2]
            if row[end - first :].any():
                raise MaskError(
                    f"{name} is read as a row for each part, but row {part - first_part} has a "
                    f"flag beyond the {end - first} options of {self._actions.part_name(part)}. "
                    "Pad with zeros. A table of legal combinations has an axis for each part, in "
                    "the order of the space, and needs joint_mask left out or True."
                )
            flat_mask[first:end] = row[: end - first]
        return True

    def _write_list(self, part: int, mask: Any, flat_mask: np.ndarray, name: str) -> None:
        """Write a list of one part's legal values, in which -1 is padding unless it is a value."""
        start = int(self._actions.starts[part])
        size = int(self._actions.sizes[part])
        array = numeric(list(mask) if isinstance(mask, Set) else mask)
        if array is None or array.ndim != 1:
            raise MaskError(
                f"{name} is {describe(mask)}. Give a list of legal actions, as numbers."
            )
        looks_dense = len(array) == size > 2 and np.isin(array, (0, 1)).all()
        if looks_dense or (array.dtype == bool and len(array)):
            raise MaskError(
                f'{name} holds flags, not a list of legal actions. Take "list:" out of mask=.'
            )
        values = array[array != -1] if start >= 0 else array
        options = values - np.int64(start)
        outside = ~((options >= 0) & (options < size) & (np.floor(options) == options))
        if outside.any():
            raise MaskError(
                f"{name} lists {options[outside][0] + start}, but "
                f"{self._actions.part_name(part)} runs from {start} to {start + size - 1}. "
                "List only actions in the space; pad with -1 if the length is fixed."
            )
        target = flat_mask[self._actions.offsets[part] : self._actions.offsets[part + 1]]
        target[:] = 0
        target[options.astype(np.int64)] = 1

    def _is_flat_or_rows(self, leaf: ActionLeaf, array: np.ndarray) -> bool:
        """Return whether `array` has a leaf's options end to end, or in a row for each part."""
        sizes = self._actions.sizes[leaf.parts]
        has_rows = len(set(sizes)) == 1 and array.shape == (*leaf.space.shape, sizes[0])
        return has_rows or array.shape == (sizes.sum(),)

    def _is_padded_rows(self, leaves: list[ActionLeaf], array: np.ndarray) -> bool:
        """Return whether `array` has a row for each of these leaves' parts, whose sizes differ."""
        sizes = self._actions.sizes[leaves[0].parts.start : leaves[-1].parts.stop].tolist()
        if len(set(sizes)) < 2 or array.shape != (len(sizes), max(sizes)):
            return False
        # It may be a table with its axes swapped, unless the user has said that it is none.
        return sorted(array.shape) != sorted(sizes) or self._joint.is_joint is False

    def _is_one_vocabulary(self, leaf: ActionLeaf, array: np.ndarray, listed: bool) -> bool:
        """Return whether `array` is one mask over the values that all parts of a leaf share."""
        actions = self._actions
        if array.ndim != 1 or (actions.sizes[leaf.parts] != len(array)).any():
            return False
        parts = range(leaf.parts.start, leaf.parts.stop)
        if all(part in self._sequence_parts for part in parts):
            return True
        has_same_values = len(set(actions.starts[leaf.parts].tolist())) == 1
        could_be_by_part = len(array) == len(parts) or isinstance(leaf.space, spaces.MultiBinary)
        return has_same_values and not (could_be_by_part or listed)

    def _has_one_entry_a_bit(self, leaf: ActionLeaf, array: np.ndarray) -> bool:
        shape = leaf.space.shape
        is_bits = isinstance(leaf.space, spaces.MultiBinary)
        return is_bits and array.shape in (shape, (int(np.prod(shape)),))

    def _bit_pairs(self, array: np.ndarray, name: str) -> np.ndarray:
        """Turn one entry a bit into two, (off, on), as `binary_mask` says."""
        if self._binary == "pairs":
            raise AmbiguousMask(
                f"{name} has one entry for each bit of a MultiBinary action, which has two "
                'readings. Set binary_mask="gymnasium" if 0 means off, 1 on and 2 free, or '
                'binary_mask="may_be_on" if 0 means off and 1 free. Two flags a bit, (off, on), '
                "need no setting."
            )
        pairs = np.array(_BIT_PAIRS[self._binary])
        values = array.ravel()
        invalid = np.flatnonzero(~np.isin(values, range(len(pairs))))
        if len(invalid):
            raise MaskError(
                f"{name} holds {values[invalid[0]]} at index {invalid[0]}, but binary_mask="
                f'"{self._binary}" takes only {list(range(len(pairs)))}. Correct either.'
            )
        return pairs[values.astype(np.int64)].ravel()

    def _flat_size(self, leaf: ActionLeaf) -> int:
        """Return a leaf's share of `vector_size`."""
        if isinstance(leaf.space, spaces.MultiBinary) and self._binary != "pairs":
            return leaf.parts.stop - leaf.parts.start
        return int(self._actions.sizes[leaf.parts].sum())

    def _accepted_forms(self, leaf: ActionLeaf, listed: bool) -> str:
        """Say which masks a leaf takes, for an error message."""
        if listed:
            return f"For {leaf.space}, give a list of legal actions."
        sizes = self._actions.sizes[leaf.parts].tolist()
        has_one_size = len(set(sizes)) == 1
        forms = [f"a flat array of shape ({self._flat_size(leaf)},)"]
        if leaf.space.shape and has_one_size:
            forms.append(f"an array of shape {(*leaf.space.shape, sizes[0])}")
        if len(sizes) > 1:
            lengths = f"length {sizes[0]}" if has_one_size else f"lengths {sizes}"
            forms.append(f"a tuple of {len(sizes)} masks of {lengths}")
        if not has_one_size:
            forms.append(f"rows padded with zeros to shape {(len(sizes), max(sizes))}")
        elif len(sizes) not in (1, sizes[0]) and not isinstance(leaf.space, spaces.MultiBinary):
            forms.append(f"one mask of shape ({sizes[0]},) for every position")
        if 1 < len(sizes) <= 4:
            forms.append(f"a joint mask of shape {tuple(sizes)}")
        return f"For {leaf.space}, give {', or '.join(forms)}."


def mask_rows(batch: Any, count: int, space: Space, name: str) -> list[Any]:
    """Return one mask for each of `count` decisions, out of a list or of arrays with a row each.

    A tuple may hold a mask for each decision, as from a vector environment's `call`, or a column
    for each part of the action.
    """
    if isinstance(batch, tuple):
        if isinstance(space, spaces.Tuple):
            part_count: int | None = len(space)
        else:
            part_count = space.shape[0] if space.shape else None
        if len(batch) == part_count == count and count > 1:
            raise MaskError(
                f"{name} is a tuple of {count}, which could hold a mask for each decision or for "
                "each part of the action. Give a list with a mask for each decision."
            )
        if len(batch) != part_count:
            batch = list(batch)
    try:
        rows = unstack(batch)
    except (TypeError, ValueError):
        rows = []
    if len(rows) != count:
        raise MaskError(f"{name} has {len(rows)} rows for {count} observations. Give one each.")
    return rows


def _has_rows_of_one_length(mask: Any) -> bool:
    """Return whether a mask may be a matrix, more quickly than converting a ragged one fails."""
    if isinstance(mask, list | tuple):
        return len({length_hint(row, -1) for row in mask}) == 1
    return getattr(mask, "ndim", 0) == 2


def _is_sequence(value: Any, length: int) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return (is_array or isinstance(value, list | tuple)) and len(value) == length


def _by_element(mask: Any, shape: tuple[int, ...]) -> list[Any] | None:
    """Return the masks in nested sequences shaped like `shape` as a flat list, or else None."""
    pieces = [mask]
    for length in shape:
        if not all(_is_sequence(piece, length) for piece in pieces):
            return None
        pieces = [child for piece in pieces for child in piece]
    if not shape or any(np.isscalar(piece) for piece in pieces):
        return None
    return pieces
