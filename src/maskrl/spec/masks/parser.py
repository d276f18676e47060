"""The forms that a mask may take, each turned into one flag for every option of every choice."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError
from maskrl.spec.actions import ActionLeaf, ActionSpec
from maskrl.spec.constraints.compiled_rules import CompiledRules
from maskrl.spec.masks.joint import AmbiguousMask, JointMasks
from maskrl.spec.spaces import Keys, children, describe, label, numeric, unstack

BinaryMask = Literal["pairs", "gymnasium", "may_be_on"]

LIST_HINT = 'If it lists legal actions, name its source as "list:...", or pass act a set.'

# The (off, on) flags that each value of a one-entry-a-bit mask stands for.
_BIT_FLAGS = {"gymnasium": [(1, 0), (0, 1), (1, 1)], "may_be_on": [(1, 0), (1, 1)]}


class MaskParser:
    """Reads masks for one action space.

    Shapes are checked here. That each flag is 0 or 1 is checked later, a batch at a time.
    """

    def __init__(
        self,
        actions: ActionSpec,
        binary: BinaryMask = "pairs",
        joint: JointMasks | None = None,
        sequences: Collection[int] = (),
    ) -> None:
        """`sequences` are the parts known to share a vocabulary, for which one mask may serve."""
        self._sequences = sequences
        self._joint = joint or JointMasks(actions, CompiledRules(actions, (), None), (), None)
        self.width = self._joint.width
        self._actions, self._binary = actions, binary
        self._leaves = {leaf.keys: leaf for leaf in actions.leaves}
        self._discrete = [leaf for leaf in actions.leaves if leaf.is_discrete]
        self.flat_size = sum(map(self._flat_size, self._discrete))
        """The length of a flat mask. It differs from the flags' where a bit has one entry."""
        self.ready_shape = (actions.width,) if self.flat_size == self.width else None

    def write(self, mask: Any, flat_mask: np.ndarray, name: str, listed: bool = False) -> None:
        """Copy `mask`, which messages call `name`, into one row of flags."""
        if (
            type(mask) is np.ndarray
            and mask.shape == self.ready_shape
            and not listed
            and mask.dtype.kind in "biuf"
        ):
            flat_mask[:] = mask
            return
        if not self._discrete:
            raise MaskError(
                f"{name} cannot apply: the action space {self._actions.space} has no discrete "
                'part. Pass mask="none".'
            )
        if mask is None:
            raise MaskError(f"{name} is None. Give a mask for every decision.")
        flat_mask[:] = 1
        self._write_node(self._actions.space, (), mask, flat_mask, name, listed)

    def is_flags(self, mask: Any) -> bool:
        """Whether `mask` can only be flags, and not a list of legal actions."""
        array = numeric(mask)
        if isinstance(mask, set | frozenset) or array is None:
            return False
        if array.shape != (self.flat_size,):
            is_table = array.ndim > 1 and sorted(array.shape) == sorted(self._actions.sizes)
            is_list_shaped = array.ndim == 2 and array.shape[1] == self._actions.discrete_count
            return is_table and (array.dtype == bool or not is_list_shaped)
        return array.dtype == bool or (len(array) > 2 and bool(np.isin(array, (0, 1)).all()))

    def _write_node(
        self, space: Space, keys: Keys, mask: Any, flat_mask: np.ndarray, name: str, listed: bool
    ) -> None:
        if mask is None or self._joint.write(space, keys, mask, flat_mask, name, listed):
            return
        below = children(space)
        if below is None:
            self._write_leaf(self._leaves[keys], mask, flat_mask, name, listed)
            return
        inside = [leaf for leaf in self._discrete if leaf.keys[: len(keys)] == keys]
        sizes = [self._flat_size(leaf) for leaf in inside]
        array = None if isinstance(mask, Mapping) else numeric(mask)
        if array is not None and array.shape == (sum(sizes),) and not listed:
            for leaf, piece in zip(inside, np.split(array, np.cumsum(sizes)), strict=False):
                self._write_leaf(leaf, piece, flat_mask, name, listed)
            return
        if isinstance(space, spaces.Tuple) and _is_sequence(mask, len(below)) and not listed:
            mask = dict(enumerate(mask))
        if not isinstance(mask, Mapping) or not mask or not set(mask) <= set(below):
            tree = (
                f"a dict with any of the keys {list(below)}"
                if isinstance(space, spaces.Dict)
                else f"a tuple of {len(below)}, with None for a part that is free"
            )
            flat = (
                "" if listed else f", a flat array of {sum(sizes)}, or a joint mask over all keys"
            )
            raise MaskError(f"{name} is {describe(mask)}. For {space}, give {tree}{flat}.")
        for key, child in mask.items():
            self._write_node(
                below[key], (*keys, key), child, flat_mask, label(name, (key,)), listed
            )

    def _write_leaf(
        self, leaf: ActionLeaf, mask: Any, flat_mask: np.ndarray, name: str, listed: bool
    ) -> None:
        if not leaf.is_discrete:
            raise MaskError(
                f"{name} masks {label('action', leaf.keys)}, which is continuous. "
                "Leave that part out of the mask, or give None for it."
            )
        offsets, parts = self._actions.offsets, range(leaf.parts.start, leaf.parts.stop)
        target = flat_mask[offsets[parts.start] : offsets[parts.stop]]
        array = numeric(mask)
        if len(parts) == 1 and listed:
            self._write_list(parts[0], mask, flat_mask, name)
        elif array is not None and not listed and self._has_one_entry_a_bit(leaf, array):
            target[:] = self._bit_flags(array, name)
        elif array is not None and not listed and self._is_flat_or_rows(leaf, array):
            target[:] = array.ravel()
        elif (
            len(parts) == 1
            and array is not None
            and self._joint.write_indexed(parts[0], array, flat_mask, name)
        ):
            return
        elif array is not None and self._is_one_for_all(parts, array):
            target.reshape(len(parts), -1)[:] = array
        elif not listed and (pieces := _by_element(mask, leaf.space.shape)) is not None:
            for position, (part, piece) in enumerate(zip(parts, pieces, strict=True)):
                if piece is not None:
                    self._write_part(part, piece, flat_mask, f"{name}[{position}]")
        else:
            may_be_list = array is not None and array.ndim == 1 and len(parts) == 1
            hint = f" {LIST_HINT}" * may_be_list
            raise MaskError(f"{name} is {describe(mask)}. {self._accepted(leaf, listed)}{hint}")

    def _write_part(self, part: int, mask: Any, flat_mask: np.ndarray, name: str) -> None:
        array, (first, end) = numeric(mask), self._actions.offsets[part : part + 2]
        if array is not None and self._joint.write_indexed(part, array, flat_mask, name):
            return
        if array is None or array.shape != (end - first,):
            raise MaskError(
                f"{name} is {describe(mask)}, but {self._actions.part_name(part)} has "
                f"{end - first} options. Give one flag for each."
            )
        flat_mask[first:end] = array

    def _write_list(self, part: int, mask: Any, flat_mask: np.ndarray, name: str) -> None:
        start, size = int(self._actions.starts[part]), int(self._actions.sizes[part])
        array = numeric(list(mask) if isinstance(mask, set | frozenset) else mask)
        if array is None or array.ndim != 1:
            raise MaskError(f"{name} is {describe(mask)}. Give a list of legal actions.")
        only_bits = len(array) == size > 2 and np.isin(array, (0, 1)).all()
        if only_bits or (array.dtype == bool and len(array)):
            raise MaskError(
                f'{name} holds flags, not a list of legal actions. Take "list:" out of mask=.'
            )
        options = (array[array != -1] if start >= 0 else array) - np.int64(start)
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
        sizes = self._actions.sizes[leaf.parts]
        has_rows = len(set(sizes)) == 1 and array.shape == (*leaf.space.shape, sizes[0])
        return has_rows or array.shape == (sizes.sum(),)

    def _is_one_for_all(self, parts: range, array: np.ndarray) -> bool:
        sizes = self._actions.sizes
        return all(part in self._sequences and array.shape == (sizes[part],) for part in parts)

    def _has_one_entry_a_bit(self, leaf: ActionLeaf, array: np.ndarray) -> bool:
        shape = leaf.space.shape
        is_bits = isinstance(leaf.space, spaces.MultiBinary)
        return is_bits and array.shape in (shape, (int(np.prod(shape)),))

    def _bit_flags(self, array: np.ndarray, name: str) -> np.ndarray:
        if self._binary == "pairs":
            raise AmbiguousMask(
                f"{name} has one entry for each bit of a MultiBinary action, which has two "
                'readings. Set binary_mask="gymnasium" if 0 means off, 1 on and 2 free, or '
                'binary_mask="may_be_on" if 0 means off and 1 free. Two flags a bit, (off, on), '
                "need no setting."
            )
        table, values = np.array(_BIT_FLAGS[self._binary]), array.ravel()
        wrong = np.flatnonzero(~np.isin(values, range(len(table))))
        if len(wrong):
            raise MaskError(
                f"{name} holds {values[wrong[0]]} at index {wrong[0]}, but binary_mask="
                f'"{self._binary}" takes only {list(range(len(table)))}. Correct either.'
            )
        return table[values.astype(np.int64)].ravel()

    def _flat_size(self, leaf: ActionLeaf) -> int:
        if isinstance(leaf.space, spaces.MultiBinary) and self._binary != "pairs":
            return leaf.parts.stop - leaf.parts.start
        return int(self._actions.sizes[leaf.parts].sum())

    def _accepted(self, leaf: ActionLeaf, listed: bool) -> str:
        sizes = self._actions.sizes[leaf.parts].tolist()
        if listed:
            return f"For {leaf.space}, give a list of legal actions."
        mask_parser = [f"a flat array of shape ({self._flat_size(leaf)},)"]
        if leaf.space.shape and len(set(sizes)) == 1:
            mask_parser.append(f"an array of shape {(*leaf.space.shape, sizes[0])}")
        if len(sizes) > 1:
            lengths = f"lengths {sizes}" if len(set(sizes)) > 1 else f"length {sizes[0]}"
            mask_parser.append(f"a tuple of {len(sizes)} masks of {lengths}")
        if 1 < len(sizes) <= 4:
            mask_parser.append(f"a joint mask of shape {tuple(sizes)}")
        return f"For {leaf.space}, give {', or '.join(mask_parser)}."


def mask_rows(batch: Any, count: int, space: Space, name: str) -> list[Any]:
    """One mask for each of `count` decisions, out of a list or of arrays with a row each.

    A tuple may hold a mask for each decision, as from a vector environment's `call`, or a column
    for each part of the action.
    """
    if isinstance(batch, tuple):
        parts = len(space) if isinstance(space, spaces.Tuple) else (space.shape or (None,))[0]
        if len(batch) == parts == count and count > 1:
            raise MaskError(
                f"{name} is a tuple of {count}, which could hold a mask for each decision or for "
                "each part of the action. Give a list with a mask for each decision."
            )
        if len(batch) != parts:
            batch = list(batch)
    try:
        rows = unstack(batch)
    except (TypeError, ValueError):
        rows = []
    if len(rows) != count:
        raise MaskError(f"{name} has {len(rows)} rows for {count} observations. Give one each.")
    return rows


def _is_sequence(value: Any, length: int | None = None) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return (is_array or isinstance(value, list | tuple)) and length in (None, len(value))


def _by_element(mask: Any, shape: tuple[int, ...]) -> list[Any] | None:
    """Nested sequences shaped like `shape` as a flat list of their entries, or else None."""
    pieces = [mask]
    for length in shape:
        if not all(_is_sequence(piece, length) for piece in pieces):
            return None
        pieces = [child for piece in pieces for child in piece]
    return None if not shape or any(np.isscalar(piece) for piece in pieces) else pieces
