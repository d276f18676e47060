"""What is wrong with a row of flags, and what replaces an empty mask."""

from typing import Any

import numpy as np

from maskrl.errors import EmptyMaskError, MaskError, SettingsError, SpaceError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.joint import JointMasks
from maskrl.spec.masks.parser import LIST_HINT

WHEN_TRAINING = (
    ", but the episode has not ended.\nEnd the episode there, add an action that is always legal, "
    'or set on_empty_mask="allow_all" or on_empty_mask=<a fallback action>.'
)
WHEN_ACTING = (
    ".\nDo not ask for an action once the episode has ended, or pass "
    'on_empty_mask="allow_all" or on_empty_mask=<a fallback action> to this call.'
)


class MaskValidator:
    """A row has a segment for each choice, then one for each joint mask."""

    def __init__(self, actions: ActionSpec, joint: JointMasks, optional: set[int]) -> None:
        self._actions, self._joint = actions, joint
        self._segments = [*actions.offsets.tolist(), *(x.stop for x in joint.columns.values())]
        self._may_be_empty = [part for part in optional if part < actions.discrete_count]

    def invalid_rows(self, flat_mask: np.ndarray) -> list[int]:
        """The rows that `repair` has to see."""
        if not flat_mask.size:
            return []
        is_malformed = ((flat_mask != 0) & (flat_mask != 1)).any(1)
        return np.flatnonzero(is_malformed | self._empty(flat_mask).any(1)).tolist()

    def waiting(self, flat_mask: np.ndarray) -> np.ndarray:
        """Whether each row is well formed and allows no action."""
        if not flat_mask.size:
            return np.zeros(len(flat_mask), bool)
        empty: Any = self._empty(flat_mask).any(1)
        return empty & ((flat_mask == 0) | (flat_mask == 1)).all(1) if empty.any() else empty

    def repair(self, flat_mask: np.ndarray, on_empty_mask: Any, name: str, remedy: str) -> None:
        """Fill the empty segments of a refused row, or raise what is wrong with it."""
        for index in np.flatnonzero((flat_mask != 0) & (flat_mask != 1)):
            raise MaskError(
                f"{name} holds {flat_mask[index]:g} at index {index}, where 1 means legal and 0 "
                f"illegal. {_hint(flat_mask[index])}"
            )
        actions, fallback_mask = self._actions, self.fallback_mask(on_empty_mask)
        for part in np.flatnonzero(self._empty(flat_mask[None])).tolist():
            if fallback_mask is None:
                is_one_of_several = part < actions.discrete_count and actions.discrete_count > 1
                what = f"value of {actions.part_name(part)}" if is_one_of_several else "action"
                raise EmptyMaskError(f"{name} allows no {what}{remedy}")
            segment = slice(*self._segments[part : part + 2])
            flat_mask[segment] = fallback_mask[segment]

    def fallback_mask(self, on_empty_mask: Any) -> np.ndarray | None:
        """The flags that replace an empty mask, or None if that is an error."""
        actions = self._actions
        if isinstance(on_empty_mask, str) and on_empty_mask in ("error", "allow_all"):
            return None if on_empty_mask == "error" else np.ones(self._joint.width)
        try:
            discrete, _ = actions.encode(on_empty_mask)
        except SpaceError:
            discrete = np.array([-1])
        if isinstance(on_empty_mask, bool) or (discrete < 0).any():
            raise SettingsError(
                f'on_empty_mask is {on_empty_mask!r}. Give "error", "allow_all", or a fallback '
                f"action from {actions.space}."
            )
        flat_mask = np.zeros(self._joint.width)
        flat_mask[actions.offsets[:-1] + discrete] = 1
        for parts, columns in self._joint.columns.items():
            flat_mask[columns].reshape(actions.sizes[list(parts)])[tuple(discrete[list(parts)])] = 1
        return flat_mask

    def _empty(self, flat_mask: np.ndarray) -> np.ndarray:
        empty = np.add.reduceat(flat_mask, self._segments[:-1], axis=1) == 0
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
