"""A batch of decisions being made one part at a time, with what is legal narrowing as they go."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from maskrl.errors import DeadEndError, Locate, RuleError
from maskrl.spec.actions import ActionSpec

Narrow = Callable[[int], None]
"""Narrows what is legal for the part about to be picked. It is called for every part, in order."""
Constraint = Callable[["DecodingState"], Narrow]
"""A rule bound to an action space. It may hold state for one walk in the function it returns."""
_ROUNDING = 1e-4


class DecodingState:
    """Parts are numbered choices first, then numbers, and picked in `order`.

    When it is over, `legal` and `bounds` hold what each part was picked under. That is what gets
    stored, so an update needs no rule.
    """

    def __init__(
        self,
        actions: ActionSpec,
        order: Sequence[int],
        constraints: Sequence[Constraint],
        features: np.ndarray,
        flat_mask: np.ndarray,
        observations: Sequence[Any],
        locate: Locate,
    ) -> None:
        self.actions, self.order, self.locate = actions, order, locate
        self.features, self.observations = features, observations
        self.size = size = len(flat_mask)
        self.flat_mask = flat_mask != 0
        """Each part's flags, then the joint masks."""
        self.legal = self.flat_mask[:, : actions.width]
        self.bounds = np.empty((size, actions.continuous_count, 2), np.float32)
        self.bounds[..., 0] = np.where(actions.squashed, actions.low, -np.inf)
        self.bounds[..., 1] = np.where(actions.squashed, actions.high, np.inf)
        self.discrete = np.zeros((size, actions.discrete_count), np.int64)
        self.continuous = np.zeros((size, actions.continuous_count), np.float32)
        self.unused = np.zeros((size, len(order)), bool)
        """Parameters that do not apply: any value given for them stands for the placeholder."""
        self.settled = np.zeros((size, len(order)), bool)
        """Unused parameters and padding, on which rule functions have no say."""
        self.done = 0
        self._narrows = [constraint(self) for constraint in constraints]

    def __iter__(self) -> Iterator[int]:
        """Each part in turn, once its legal set is final. The caller then fills in its value."""
        for part in self.order:
            for narrow in self._narrows:
                narrow(part)
            self._check(part)
            yield part
            self.done += 1

    def options(self, part: int) -> np.ndarray:
        """A view of one choice's flags."""
        return self.legal[:, self.actions.offsets[part] : self.actions.offsets[part + 1]]

    def range(self, part: int) -> np.ndarray:
        """A view of one number's (low, high)."""
        return self.bounds[:, part - self.actions.discrete_count]

    def values(self, part: int) -> np.ndarray:
        """What was picked for a part, as the environment will see it."""
        actions, number = self.actions, part - self.actions.discrete_count
        if number < 0:
            return self.discrete[:, part] + actions.starts[part]
        return actions.in_own_units(self.continuous[:, number], number)

    def follow(self, discrete: np.ndarray, continuous: np.ndarray) -> int | None:
        """Walk one given action. Returns its first illegal part, beyond which no rule is asked."""
        try:
            for part in self:
                number, unused = part - len(discrete), self.unused[0, part]
                if number < 0:
                    options = self.options(part)[0]
                    self.discrete[0, part] = choice = options.argmax() if unused else discrete[part]
                    if choice < 0 or not options[choice]:
                        return part
                else:
                    low, high = self.range(part)[0]
                    self.continuous[0, number] = value = low if unused else continuous[number]
                    if not low <= value <= high:
                        return part
        except DeadEndError:
            return self.order[self.done]
        return None

    def follow_all(self, discrete: np.ndarray, continuous: np.ndarray) -> tuple[int, int] | None:
        """Walk logged actions. Returns the (row, part) of the first that is illegal.

        A number within rounding of its bound counts as on it.
        """
        for part in self:
            number, unused = part - discrete.shape[1], self.unused[:, part]
            if number < 0:
                options = self.options(part)
                self.discrete[:, part] = np.where(unused, options.argmax(1), discrete[:, part])
                is_legal = options[np.arange(self.size), self.discrete[:, part]]
            else:
                limits, given = self.range(part), continuous[:, number]
                self.continuous[:, number] = inside = given.clip(*limits.T)
                size = np.abs(np.nan_to_num(limits, posinf=0, neginf=0)).max(1, initial=1)
                is_legal = unused | (np.abs(given - inside) <= _ROUNDING * size)
            if not is_legal.all():
                return int(is_legal.argmin()), part
        return None

    def _check(self, part: int) -> None:
        actions = self.actions
        if part < actions.discrete_count:
            for row in np.flatnonzero(~self.options(part).any(1)).tolist():
                prefix = tuple(self.values(x)[row].item() for x in self.order[: self.done])
                raise DeadEndError(
                    f"nothing is legal for {actions.part_name(part)} after choosing {prefix}. "
                    "Make the rules and the mask allow only values that can be completed."
                )._at(self.locate(row))
        elif actions.squashed[part - actions.discrete_count]:
            low, high = self.range(part).T
            for row in np.flatnonzero(~((low <= high) & np.isfinite(high - low))).tolist():
                raise RuleError(
                    f"the bounds of {actions.part_name(part)} are {low[row]:g} to {high[row]:g}. "
                    "They must be finite, and low must not be above high."
                )._at(self.locate(row))
