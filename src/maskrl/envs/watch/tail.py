"""Tells a mask that nobody has named, at the end of a flat observation, from binary features."""

from typing import Any

import numpy as np

from maskrl.spec.actions import ActionSpec
from maskrl.spec.spaces import numeric

_WIDE = 8
"""The number of flags from which it is no coincidence that there is just one for each option."""
_MANY_IF_WIDE = 64
"""The observations after which that is reason enough."""
_SIGNIFICANT = 4.0
"""The standard errors by which two means must differ. They are compared several times."""
_RARE = 0.001
"""The expected count below which something that is seen all the same is no accident."""
_FEWEST_OUTCOMES = 8
"""How many actions are needed with a flag, and how many without, to compare them."""


class TailFlags:
    """The last values of a run of observations, one for each option, while all are 0 or 1."""

    def __init__(self, actions: ActionSpec, is_wanted: bool) -> None:
        self._is_open = is_wanted and actions.width > 1
        """Whether no observation has ruled a mask out yet."""
        self._actions = actions
        self._rows: list[np.ndarray] = []
        """The flags, after up to as many of the values before them."""
        self._pending: dict[Any, np.ndarray] = {}
        """The flags of the decision that each slot is about to make."""
        self._outcomes: dict[bool, list[tuple[float, bool]]] = {False: [], True: []}
        """Each step's reward and whether it terminated, by whether its action had a flag."""

    @property
    def has_flags(self) -> bool:
        """Whether there have been observations, and all have ended in flags."""
        return self._is_open and bool(self._rows)

    def add(self, slot: Any, obs: Any) -> None:
        """Take note of the flat observation on which a slot decides next."""
        if not self._is_open:
            return
        width = self._actions.width
        values = None if isinstance(obs, tuple) else numeric(obs)
        is_flat = values is not None and values.ndim == 1 and len(values) > width
        if values is None or not is_flat or not _is_binary(values[-width:]):
            self._is_open = False
            return
        row = values[-2 * width :].astype(np.float32)
        self._rows.append(row)
        self._pending[slot] = row[-width:]

    def add_outcome(self, slot: Any, action: Any, reward: float, terminated: bool) -> None:
        """Take note of what came of the slot's action."""
        flags = self._pending.pop(slot, None)
        if flags is not None and flags.any():
            options, _ = self._actions.encode(action)
            has_flag = bool(flags[self._actions.offsets[:-1] + options].all())
            self._outcomes[has_flag].append((reward, bool(terminated)))

    def could_be_mask(self) -> bool:
        """Whether the observations end in flags that do not encode changing categories."""
        if not self.has_flags:
            return False
        flags = self._stacked()[:, -self._actions.width :]
        return bool((flags == flags[0]).all()) or not _is_one_hot(flags)

    def looks_like_mask(self, has_seen_many: bool) -> bool:
        """Whether the flags are more likely a mask than features.

        They are if actions without a flag fare as illegal ones do. Failing that, there must be
        just one flag for each option, and a few must also behave as masks do.
        """
        if not self.has_flags:
            return False
        width = self._actions.width
        before, flags = np.hsplit(self._stacked(), [-width])
        if flags.all() or _is_one_hot(flags):
            return False
        fare_worse = self._unflagged_fare_worse()
        if fare_worse is not None:
            return fare_worse
        if _ends_in_loose_flag(before) and not _go_blank_together(flags, before):
            return False
        if width >= _WIDE:
            return has_seen_many or len(flags) >= _MANY_IF_WIDE
        empty_share = (np.add.reduceat(flags, self._actions.offsets[:-1], 1) == 0).any(1).mean()
        rewards = {reward for outcomes in self._outcomes.values() for reward, _ in outcomes}
        rewards_tell_nothing = len(rewards) < 2
        is_rarely_empty = empty_share == 0 or (rewards_tell_nothing and empty_share < 0.5)
        return has_seen_many and bool(is_rarely_empty)

    def _stacked(self) -> np.ndarray:
        return np.stack(self._rows)

    def _unflagged_fare_worse(self) -> bool | None:
        """Whether actions without a flag are punished or ignored. None if steps do not tell."""
        if min(map(len, self._outcomes.values())) < _FEWEST_OUTCOMES:
            return None
        unflagged = np.array(self._outcomes[False])
        flagged = np.array(self._outcomes[True])
        difference = unflagged.mean(0) - flagged.mean(0)
        error = np.sqrt(unflagged.var(0) / len(unflagged) + flagged.var(0) / len(flagged))
        rewards_differ, ends_differ = np.abs(difference) > _SIGNIFICANT * error + 1e-9
        if rewards_differ:
            are_ignored = not unflagged[:, 0].any()
            return bool(difference[0] < 0 or are_ignored)
        return True if ends_differ and difference[1] > 0 else None


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _is_one_hot(flags: np.ndarray) -> bool:
    """Whether the columns are one-hot groups side by side. The first may be part of a group."""
    ones = np.zeros(len(flags))
    for column in flags.T[::-1]:
        ones += column
        if ones.max() > 1:
            return False
        if ones.all() and not column.all():  # A constant 1 is an action that is always legal.
            ones[:] = 0
    return True


def _go_blank_together(flags: np.ndarray, before: np.ndarray) -> bool:
    """Whether just these flags are sometimes all 0, which independent ones would hardly ever be."""
    is_blank = ~flags.any(1)
    chance = np.prod(1 - flags[~is_blank].mean(0))
    return bool(chance * len(flags) < _RARE and before[is_blank, -1].any())


def _ends_in_loose_flag(values: np.ndarray) -> bool:
    """Whether the last column is a flag that varies, and is not the end of a one-hot group."""
    last = values[:, -1]
    if not _is_binary(last) or (last == last[0]).all():
        return False
    is_flag = np.logical_and.accumulate(((values == 0) | (values == 1)).all(0)[::-1])
    ones = np.cumsum(values[:, ::-1][:, is_flag], 1)
    return not (ones == 1).all(0).any()
