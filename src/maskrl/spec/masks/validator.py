"""Checks on the values in a flat mask, and the repair of an empty one."""

from typing import Any

import numpy as np

from maskrl.errors import EmptyMaskError, MaskError, SettingsError, SpaceError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.joint import JointMasks
from maskrl.spec.masks.lists import are_all_listed, as_flat
from maskrl.spec.masks.parser import LIST_HINT

WHEN_TRAINING = (
    ", but the episode has not ended.\nEnd the episode there, add an action that is always legal, "
    'or set on_empty_mask="allow_all" or on_empty_mask=<a fallback action>.'
)
"""The end of the message for an empty mask in a running environment."""


class MaskValidator:
    """A checker of flat masks, which have a segment for each discrete part and each joint mask.

    A row is invalid if it holds anything but 0 and 1, or if a segment allows nothing. Only the
    segments of `optional` parts may be empty.
    """

    def __init__(self, actions: ActionSpec, joint: JointMasks, optional: set[int]) -> None:
        self._actions = actions
        self._joint = joint
        joint_ends = [columns.stop for columns in joint.columns.values()]
        self._segment_edges = [*actions.offsets.tolist(), *joint_ends]
        self._may_be_empty = [part for part in optional if part < actions.discrete_count]

    def invalid_rows(self, flat_mask: np.ndarray) -> list[int]:
        """Return the rows of a batch that `repair` has to see."""
        if not flat_mask.size:
            return []
        is_malformed = ((flat_mask != 0) & (flat_mask != 1)).any(1)
        return np.flatnonzero(is_malformed | self._empty_segments(flat_mask).any(1)).tolist()

    def empty_rows(self, flat_mask: np.ndarray) -> np.ndarray:
        """Return whether each row of a batch is well formed and allows no action."""
        if not flat_mask.size or are_all_listed(flat_mask):
            return np.zeros(len(flat_mask), bool)
        flat_mask = as_flat(flat_mask, self._actions)
        is_empty: Any = self._empty_segments(flat_mask).any(1)
        if not is_empty.any():
            return is_empty
        return is_empty & ((flat_mask == 0) | (flat_mask == 1)).all(1)

    def repair(
        self,
        flat_mask: np.ndarray,
        on_empty_mask: Any,
        name: str,
        remedy: str,
        hint: str | None = None,
    ) -> None:
        """Fill the empty segments of an invalid row, or raise what is wrong with it.

        An error calls the mask `name`, and for an empty one ends with `remedy`. For a value other
        than 0 and 1 it ends with `hint`, by default a guess at what was meant.
        """
        malformed = np.flatnonzero((flat_mask != 0) & (flat_mask != 1))
        if len(malformed):
            index = malformed[0]
            raise MaskError(
                f"{name} holds {flat_mask[index]:g} at index {index}, where 1 means legal and 0 "
                f"illegal. {hint or _hint(flat_mask[index])}"
            )
        fallback_mask = self.fallback_mask(on_empty_mask)
        for segment in np.flatnonzero(self._empty_segments(flat_mask[None])).tolist():
            if fallback_mask is None:
                raise EmptyMaskError(f"{name} allows no {self._subject_of(segment)}{remedy}")
            first, end = self._segment_edges[segment : segment + 2]
            flat_mask[first:end] = fallback_mask[first:end]

    def fallback_mask(self, on_empty_mask: Any) -> np.ndarray | None:
        """Return the flat mask that replaces an empty one, or None if that is an error."""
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
            joint_mask = flat_mask[columns].reshape(actions.sizes[list(parts)])
            joint_mask[tuple(discrete[list(parts)])] = 1
        return flat_mask

    def _empty_segments(self, flat_mask: np.ndarray) -> np.ndarray:
        """Return (rows, segments), true where a segment is empty and must not be."""
        is_empty = np.add.reduceat(flat_mask, self._segment_edges[:-1], axis=1) == 0
        is_empty[:, self._may_be_empty] = False
        return is_empty

    def _subject_of(self, segment: int) -> str:
        """Name what a segment allows: values of one part among several, or else whole actions."""
        count = self._actions.discrete_count
        if segment < count and count > 1:
            return f"value of {self._actions.part_name(segment)}"
        return "action"


def _hint(value: float) -> str:
    """Guess from a value that is neither 0 nor 1 what the user meant, and say what to do."""
    if value < -1:
        return "For a mask that is added to logits, give mask == 0."
    if np.isfinite(value) and value % 1:
        return (
            "If a wrapper rescales observations, take it off: normalize_obs does that and leaves "
            "the mask alone."
        )
    return LIST_HINT
