"""Rescaling logged Box actions to the environment's units.

RLlib logs such an action as its policy drew it, from -1 to 1, not as the environment got it.
"""

import numpy as np
from gymnasium import Space, spaces

from maskrl.data import trees
from maskrl.data.chunk import Warn
from maskrl.data.trees import Tree
from maskrl.errors import SettingsError, say
from maskrl.spec.spaces import Keys, pick

_FAR_OUTSIDE = 3.0
"""A policy's draws stray beyond -1 and 1, but most of them not this far."""
_HOW_TO_SETTLE = "Settle it with normalized_actions=True or False (--normalized-actions)."


def in_env_units(
    actions: Tree,
    space: Space | None,
    is_sampled: np.ndarray,
    is_rllib: bool,
    normalized_actions: bool | None,
    warn: Warn,
) -> Tree:
    """Return logged actions in the environment's units.

    Args:
        space: The action space, unless nobody has declared it.
        is_sampled: For each row, whether RLlib's own sampler wrote it.
        normalized_actions: What the user has said, which holds for all rows.
    """
    if normalized_actions is False or not (normalized_actions or is_rllib):
        return actions
    if space is None:
        _check_without_space(actions, bool(is_sampled.any()), normalized_actions, warn)
        return actions
    rescaled_boxes = []

    def convert(keys: Keys, array: np.ndarray) -> np.ndarray:
        box = pick(space, keys, "action")
        if not _is_rescaled_by_rllib(box):
            return array
        if normalized_actions:
            return _unsquash(array, box)
        sampled = array[is_sampled]
        if len(sampled) and _may_be_drawn(sampled, box):
            rescaled_boxes.append(box)
            is_chosen = is_sampled.reshape(-1, *[1] * (array.ndim - 1))
            array = np.where(is_chosen, _unsquash(array, box), array)
        if not is_sampled.all() and _looks_normalized(array[~is_sampled], box):
            warn(
                f"The actions look as if they were logged from -1 to 1, as RLlib's sampler does, "
                f"but their space is {box}. They are taken as they are. {_HOW_TO_SETTLE}"
            )
        return array

    actions = trees.map_arrays(actions, convert)
    if rescaled_boxes:
        say(
            f"RLlib's sampler logs actions from -1 to 1, so they were rescaled to "
            f"{rescaled_boxes[0]}. If it ran with normalize_actions=False, pass "
            "normalized_actions=False."
        )
    return actions


def log_stretch(before: Tree, after: Tree, space: Space | None) -> np.ndarray | float:
    """Return what each row's log-density has lost, if `in_env_units` has rescaled its action."""
    if space is None or after is before:
        return 0.0
    total: np.ndarray | float = 0.0
    for keys, array in trees.arrays_of(after):
        box = pick(space, keys, "action")
        if _is_rescaled_by_rllib(box) and box.dtype.kind == "f":
            is_rescaled = trees.by_row(array != trees.find(before, keys)).any(1)
            total = total + is_rescaled * np.log(box.high / 2 - box.low / 2).sum()
    return total


def _check_without_space(
    actions: Tree, is_sampled: bool, normalized_actions: bool | None, warn: Warn
) -> None:
    if not any(x.dtype.kind == "f" and (x % 1).any() for _, x in trees.arrays_of(actions)):
        return
    if normalized_actions:
        raise SettingsError("normalized_actions=True needs the bounds. Pass env= or action_space=.")
    if is_sampled:
        warn(
            "RLlib's sampler logs Box actions from -1 to 1, and the log does not hold the "
            "environment's bounds, so a clone will act in those units. Pass env= or action_space= "
            "to rescale them, or normalized_actions=False to keep them."
        )


def _is_rescaled_by_rllib(space: Space) -> bool:
    """Whether RLlib changes this leaf's values on their way to the environment."""
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        return False
    if space.dtype.kind != "f":
        return bool(space.low.any())
    return not ((space.low == -1).all() and (space.high == 1).all())


def _unsquash(array: np.ndarray, box: spaces.Box) -> np.ndarray:
    """Rescale from RLlib's units to the Box. Whole numbers are counted from the lower bound."""
    if box.dtype.kind != "f":
        return array + box.low
    half_range = box.high / 2 - box.low / 2
    return (box.low + (array + 1) * half_range).clip(box.low, box.high)


def _may_be_drawn(array: np.ndarray, box: spaces.Box) -> bool:
    """Whether sampled values can be in RLlib's units. With normalize_actions=False they are not."""
    if box.dtype.kind != "f":
        return bool(((array >= 0) & (array <= box.high - box.low)).all())
    return bool(np.median(np.abs(array)) < _FAR_OUTSIDE)


def _looks_normalized(array: np.ndarray, box: spaces.Box) -> bool:
    """Whether values fit RLlib's units better than the Box: it is wider, or they are outside it."""
    if box.dtype.kind != "f" or np.abs(array).max() > 1.001:
        return False
    is_wider = (box.low < -1).any() or (box.high > 1).any()
    return bool(is_wider or (array < box.low).any() or (array > box.high).any())
