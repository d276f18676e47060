"""Action parts that pick a row of a set by its position, and what changes with the set's size."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.spaces import with_node


@dataclass(frozen=True)
class Pick:
    """Neighbouring parts of one action leaf, whose option `i` is row `i` of one set."""

    parts: range
    set_index: int
    name: str
    """What an error calls the set."""
    slots: int
    """How many options stand for a row."""
    extras: int
    """How many options follow those, such as "wait". They have no row."""


def picking_parts(actions: ActionSpec, name: Any) -> range | None:
    """Return the parts that a name selects, if they are of one size and can pick together.

    Without a name, those are all discrete parts.
    """
    named = actions.space_order if name is None else actions.find(name)
    parts = sorted(part for part in named if part < actions.discrete_count)
    if not parts or parts != list(range(parts[0], parts[-1] + 1)):
        return None
    leaf = actions.leaf_of(parts[0])
    is_choice = isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)
    if not is_choice or parts[-1] >= leaf.parts.stop or len(set(actions.sizes[parts])) > 1:
        return None
    return range(parts[0], parts[-1] + 1)


class Resizing:
    """The change from an action's picks to the same ones with other numbers of slots.

    A value after the slots keeps its meaning, and so moves.
    """

    def __init__(self, actions: ActionSpec, picks: Sequence[Pick], slots: Sequence[int]) -> None:
        self._actions = actions
        self._changes = [(x, new) for x, new in zip(picks, slots, strict=True) if new != x.slots]

    def action_space(self) -> Space:
        """Return the action space with the new numbers of slots."""
        actions = self._actions
        sizes = actions.sizes.copy()
        space = actions.space
        for pick, slots in self._changes:
            sizes[pick.parts] = slots + pick.extras
            leaf = actions.leaf_of(pick.parts.start)
            old = leaf.space
            new_sizes = sizes[leaf.parts]
            if isinstance(old, spaces.Discrete):
                resized: Space = spaces.Discrete(new_sizes[0], start=old.start)
            else:
                shape = old.shape
                resized = spaces.MultiDiscrete(new_sizes.reshape(shape), old.dtype, start=old.start)
            space = with_node(space, leaf.keys, resized)
        return space

    def rule(self, rule: rules.Rule) -> rules.Rule:
        """Return the rule with its action values moved. `rules.ReadyRule` marks their fields."""
        if not isinstance(rule, rules.ReadyRule):
            return rule
        if isinstance(rule, rules.Automaton) and (change := self._change_of(rule.part)):
            pick, _ = change
            raise RuleError(
                f"An Automaton fixes {pick.name} at {pick.slots} slots. Give that many."
            )
        changes: dict[str, Any] = {}
        for field in fields(rule):
            value = getattr(rule, field.name)
            part_field = field.metadata.get(rules.VALUE_OF) or field.metadata.get(rules.VALUES_OF)
            if part_field is None or value is None:
                continue
            change = self._change_of(getattr(rule, part_field))
            if change is None:
                continue
            if rules.VALUE_OF in field.metadata:
                changes[field.name] = self._moved(value, *change)
            else:
                changes[field.name] = self._all_moved(rules.as_values(value), *change)
        return replace(rule, **changes) if changes else rule

    def fallback(self, on_empty_mask: Any, resized: ActionSpec) -> Any:
        """Return `on_empty_mask`. A slot for which there is no room becomes the last one."""
        if isinstance(on_empty_mask, str):
            return on_empty_mask
        discrete, continuous = self._actions.encode(on_empty_mask)
        for pick, slots in self._changes:
            options = discrete[pick.parts]
            moved = options + slots - pick.slots
            discrete[pick.parts] = np.where(
                options >= pick.slots, moved, options.clip(max=max(slots - 1, 0))
            )
        return resized.decode(discrete[None], continuous[None])[0]

    def _change_of(self, name: rules.PartName | None) -> tuple[Pick, int] | None:
        """Return the change of a part under this name, if any has one. None names every part."""
        for pick, slots in self._changes:
            if name is None or any(part in pick.parts for part in self._actions.find(name)):
                return pick, slots
        return None

    def _moved(self, value: int, pick: Pick, slots: int) -> int:
        is_slot = value - self._actions.starts[pick.parts.start] < pick.slots
        return int(value) if is_slot else int(value) + slots - pick.slots

    def _all_moved(self, values: Sequence[int], pick: Pick, slots: int) -> list[int]:
        """Return these values, moved. If they name every slot, they go on doing so."""
        start = int(self._actions.starts[pick.parts.start])
        every_slot = set(range(start, start + pick.slots))
        if not every_slot <= set(values):
            return [self._moved(value, pick, slots) for value in values]
        extras = [self._moved(value, pick, slots) for value in values if value not in every_slot]
        return [*range(start, start + slots), *extras]
