"""What is wrong with a row of flags, and what replaces an empty mask."""

from typing import Any

import numpy as np

from maskrl.errors import EmptyMaskError, MaskError, SettingsError, SpaceError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.joint_masks import JointMasks
from maskrl.spec.mask_forms import LIST_HINT

WHEN_TRAINING = (
    ", but the episode has not ended.\nEnd the episode there, add an action that is always legal, "
    'or set on_empty_mask="allow_all" or on_empty_mask=<a fallback action>.'
)
WHEN_ACTING = (
    ".\nDo not ask for an action once the episode has ended, or pass "
    'on_empty_mask="allow_all" or on_empty_mask=<a fallback action> to this call.'
)


class MaskGuard:
    """A row has a segment for each choice, then one for each joint mask."""

    def __init__(self, actions: ActionSpec, joint: JointMasks, optional: set[int]) -> None:
        self._actions, self._joint = actions, joint
        self._segments = [*actions.offsets.tolist(), *(x.stop for x in joint.columns.values())]
        self._may_be_empty = [part for part in optional if part < actions.choice_count]

    def refused_rows(self, flags: np.ndarray) -> list[int]:
        """The rows that `mend` has to see."""
        if not flags.size:
            return []
        is_malformed = ((flags != 0) & (flags != 1)).any(1)
        return np.flatnonzero(is_malformed | self._empty(flags).any(1)).tolist()

    def waiting(self, flags: np.ndarray) -> np.ndarray:
        """Whether each row is well formed and allows no action."""
        if not flags.size:
            return np.zeros(len(flags), bool)
        empty: Any = self._empty(flags).any(1)
        return empty & ((flags == 0) | (flags == 1)).all(1) if empty.any() else empty

    def mend(self, flags: np.ndarray, on_empty_mask: Any, name: str, remedy: str) -> None:
        """Fill the empty segments of a refused row, or raise what is wrong with it."""
        for index in np.flatnonzero((flags != 0) & (flags != 1)):
            raise MaskError(
                f"{name} holds {flags[index]:g} at index {index}, where 1 means legal and 0 "
                f"illegal. {_hint(flags[index])}"
            )
        actions, stand_in = self._actions, self.stand_in(on_empty_mask)
        for part in np.flatnonzero(self._empty(flags[None])).tolist():
            if stand_in is None:
                is_one_of_several = part < actions.choice_count and actions.choice_count > 1
                what = f"value of {actions.part_name(part)}" if is_one_of_several else "action"
                raise EmptyMaskError(f"{name} allows no {what}{remedy}")
            segment = slice(*self._segments[part : part + 2])
            flags[segment] = stand_in[segment]

    def stand_in(self, on_empty_mask: Any) -> np.ndarray | None:
        """The flags that replace an empty mask, or None if that is an error."""
        actions = self._actions
        if isinstance(on_empty_mask, str) and on_empty_mask in ("error", "allow_all"):
            return None if on_empty_mask == "error" else np.ones(self._joint.width)
        try:
            choices, _ = actions.encode(on_empty_mask)
        except SpaceError:
            choices = np.array([-1])
        if isinstance(on_empty_mask, bool) or (choices < 0).any():
            raise SettingsError(
                f'on_empty_mask is {on_empty_mask!r}. Give "error", "allow_all", or a fallback '
                f"action from {actions.space}."
            )
        flags = np.zeros(self._joint.width)
        flags[actions.offsets[:-1] + choices] = 1
        for parts, columns in self._joint.columns.items():
            flags[columns].reshape(actions.sizes[list(parts)])[tuple(choices[list(parts)])] = 1
        return flags

    def _empty(self, flags: np.ndarray) -> np.ndarray:
        empty = np.add.reduceat(flags, self._segments[:-1], axis=1) == 0
        empty[:, self._may_be_empty] = False
        return empty


def _hint(value: float) -> str:
    if value < -1:
        return "For a mask that is added to logits, give mask == 0."
    if np.isfinite(value) and value % 1:
        return (
            "If a wrapper rescales observations, take it off: normalize_obs does that and leaves "
            "the mask alone."
        )
    return LIST_HINT
