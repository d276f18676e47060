"""Keeps actions inside an `action_space` that changes while its environment runs."""

from collections.abc import Callable

import numpy as np
from gymnasium import Space, spaces

from maskrl.spec.actions import ActionSpec
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.lists import as_editable

_ALWAYS_COMPARED = 256
"""For this many decisions, the space is compared every time."""
_COMPARED_EVERY = 61
"""The interval after that, for a space that has never changed and is not computed on demand."""


class ActionSpaceGuard:
    """A comparison of an environment's current action space with the one that a policy has."""

    def __init__(self, actions: ActionSpec, is_computed: bool) -> None:
        """`is_computed` says that the space is a property, which is likely there to change."""
        self.has_changed = False
        self._actions = actions
        self._is_computed = is_computed
        self._count = 0
        self._last_equal: dict[int, Space] = {}
        """By copy, to spare comparing the same object again."""

    def narrow(
        self, copy: int, space: Space, flat_mask: np.ndarray, report: Callable[[Doubt], None]
    ) -> int:
        """Rule out the options that `space` lacks. Returns in how many decisions to look again."""
        self._count += 1
        if not self._is_unchanged(copy, space):
            is_followed = self._rule_out(ActionSpec(space), as_editable(flat_mask, self._actions))
            if not self.has_changed:
                self.has_changed = True
                report(_doubt(space, is_followed))
        is_suspect = self.has_changed or self._is_computed
        return 1 if is_suspect or self._count < _ALWAYS_COMPARED else _COMPARED_EVERY

    def _is_unchanged(self, copy: int, space: Space) -> bool:
        actions = self._actions
        if isinstance(space, spaces.Discrete):  # Some environments change its `n` in place.
            return bool(space.n == actions.width and space.start == actions.starts[0])
        if space is not self._last_equal.get(copy):
            if space != actions.space and not actions.matches(ActionSpec(space)):
                return False
            self._last_equal[copy] = space
        return True

    def _rule_out(self, current: ActionSpec, flat_mask: np.ndarray) -> bool:
        """Clear the options outside `current`. Returns whether that keeps all actions inside."""
        actions = self._actions
        if current.discrete_count != actions.discrete_count:
            return False
        for part, first in enumerate(actions.offsets[:-1]):
            options = np.arange(actions.sizes[part]) + actions.starts[part] - current.starts[part]
            is_outside = (options < 0) | (options >= current.sizes[part])
            flat_mask[first : first + len(options)][is_outside] = 0
        return np.array_equal(current.low, actions.low) and np.array_equal(
            current.high, actions.high
        )


def _doubt(space: Space, is_followed: bool) -> Doubt:
    cause = f"action_space has changed to {space}, and a policy keeps the one it was made for."
    if is_followed:
        remedy = (
            "Options that it lacks count as illegal here, but `act` does not know of them, and "
            "new ones are never chosen. Keep the space at its largest, and give a mask."
        )
    else:
        remedy = (
            "So actions may lie outside it. Keep the space at its largest, and give a mask or "
            "rule=rules.Bounds(...)."
        )
    return Doubt("action space", cause, remedy)
