"""How many rows one decision's action can pick, which may be more or fewer than in training."""

from collections.abc import Callable, Mapping
from typing import Any

from maskrl.errors import SpaceError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.joint import JointMasks
from maskrl.spec.sets.layout import Sets
from maskrl.spec.spaces import Keys, numeric, pick


def slots_in(
    sets: Sets,
    actions: ActionSpec,
    joint: JointMasks,
    obs: Any,
    mask: Any,
    report: Callable[[Doubt], None],
) -> tuple[int, ...]:
    """Return the slots of each pick: a padded set's rows, or else what the mask has room for.

    `mask` is flags, or None. Where it does not tell, the slots are as in training.
    """
    counts = []
    for found in sets.picks:
        member = sets.members[found.set_index]
        counts.append(len(member.read(pick(obs, member.keys, "obs")).rows))
    sizes: dict[int, int] = {}
    if mask is not None and not all(sets.members[x.set_index].is_padded for x in sets.picks):
        _MaskSizes(sets, actions, joint, counts, sizes).read((), mask)

    slots = []
    for found, count in zip(sets.picks, counts, strict=True):
        if not sets.members[found.set_index].is_padded:
            size = sizes.get(found.parts.start, found.slots + found.extras)
            slots.append(size - found.extras if size >= max(found.extras, 1) else found.slots)
            is_as_trained = slots[-1] == found.slots and found.parts.start in sizes
            if count > slots[-1] and not is_as_trained:
                report(_doubt_about_later_rows(found.name))
        elif count:
            slots.append(count)
        else:
            raise SpaceError(f"{found.name} has no rows. Give one slot at least, as padding.")
    return tuple(slots)


def _doubt_about_later_rows(set_name: str) -> Doubt:
    return Doubt(
        "rows that cannot be picked",
        f"{set_name} has more rows than the action can pick from here, and its later rows are "
        "only context.",
        "To pick among all, give a mask with a flag for each row, and then one for each extra "
        "action.",
    )


class _MaskSizes:
    """A walk through a mask that notes in `sizes` how many options it gives each part."""

    def __init__(
        self,
        sets: Sets,
        actions: ActionSpec,
        joint: JointMasks,
        row_counts: list[int],
        sizes: dict[int, int],
    ) -> None:
        self._actions = actions
        self._joint = joint
        self._sizes = sizes
        self._exact: dict[int, int] = {}
        """Each picking part's size, if it had an option for each row and no more."""
        self._open: set[int] = set()
        """The picking parts whose size only the mask can tell."""
        for found, count in zip(sets.picks, row_counts, strict=True):
            self._exact |= dict.fromkeys(found.parts, count + found.extras)
            if not sets.members[found.set_index].is_padded:
                self._open.update(found.parts)

    def read(self, keys: Keys, mask: Any) -> None:
        if isinstance(mask, Mapping):
            for key, child in mask.items():
                self.read((*keys, key), child)
            return
        leaves = self._actions.discrete_leaves_under(keys)
        self._read_parts(self._actions.parts_in(leaves), mask)

    def _read_parts(self, parts: list[int], mask: Any) -> None:
        array = numeric(mask)
        for axes in self._joint.trained_axes:
            is_over_parts = sorted(axes) == parts or axes[-1:] == parts
            if array is not None and array.ndim == len(axes) and is_over_parts:
                self._sizes |= zip(axes, array.shape, strict=True)
                return
        if array is not None and array.ndim == 1:
            self._read_flat(parts, len(array))
        elif len(parts) > 1 and hasattr(mask, "__len__") and len(mask) == len(parts):
            for part, child in zip(parts, mask, strict=True):
                self._read_parts([part], child)

    def _read_flat(self, parts: list[int], length: int) -> None:
        """Share out flags that lie end to end, as far as that is certain."""
        unknown = [part for part in parts if part in self._open]
        others = [part for part in parts if part not in self._open]
        length -= sum(self._exact.get(part, int(self._actions.sizes[part])) for part in others)
        if len(unknown) == 1:
            self._sizes[unknown[0]] = length
        elif length == self._actions.sizes[unknown].sum():
            return
        elif length == sum(self._exact[part] for part in unknown):
            self._sizes |= {part: self._exact[part] for part in unknown}
