"""A batch of decisions being made one part at a time, with what is legal narrowing as they go."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from maskrl.errors import DeadEndError, Locate, RuleError
from maskrl.spec.actions import ActionSpec

Narrow = Callable[[int], None]
"""Narrows what is legal for the part about to be picked. It is called for every part, in order."""
Narrower = Callable[["Walk"], Narrow]
"""A rule bound to an action space. It may hold state for one walk in the function it returns."""
_ROUNDING = 1e-4


class Walk:
    """Parts are numbered choices first, then numbers, and picked in `order`.

    When it is over, `legal` and `bounds` hold what each part was picked under. That is what gets
    stored, so an update needs no rule.
    """

    def __init__(
        self,
        actions: ActionSpec,
        order: Sequence[int],
        narrowers: Sequence[Narrower],
        features: np.ndarray,
        flags: np.ndarray,
        observations: Sequence[Any],
        locate: Locate,
    ) -> None:
        self.actions, self.order, self.locate = actions, order, locate
        self.features, self.observations = features, observations
        self.size = size = len(flags)
        self.flags = flags != 0
        """Each part's flags, then the joint masks."""
        self.legal = self.flags[:, : actions.width]
        self.bounds = np.empty((size, actions.number_count, 2), np.float32)
        self.bounds[..., 0] = np.where(actions.squashed, actions.low, -np.inf)
        self.bounds[..., 1] = np.where(actions.squashed, actions.high, np.inf)
        self.choices = np.zeros((size, actions.choice_count), np.int64)
        self.numbers = np.zeros((size, actions.number_count), np.float32)
        self.unused = np.zeros((size, len(order)), bool)
        """Parameters that do not apply: any value given for them stands for the placeholder."""
        self.settled = np.zeros((size, len(order)), bool)
        """Unused parameters and padding, on which rule functions have no say."""
        self.done = 0
        self._narrows = [narrower(self) for narrower in narrowers]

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
        return self.bounds[:, part - self.actions.choice_count]

    def values(self, part: int) -> np.ndarray:
        """What was picked for a part, as the environment will see it."""
        actions, number = self.actions, part - self.actions.choice_count
        if number < 0:
            return self.choices[:, part] + actions.starts[part]
        return actions.in_own_units(self.numbers[:, number], number)

    def follow(self, choices: np.ndarray, numbers: np.ndarray) -> int | None:
        """Walk one given action. Returns its first illegal part, beyond which no rule is asked."""
        try:
            for part in self:
                number, unused = part - len(choices), self.unused[0, part]
                if number < 0:
                    options = self.options(part)[0]
                    self.choices[0, part] = choice = options.argmax() if unused else choices[part]
                    if choice < 0 or not options[choice]:
                        return part
                else:
                    low, high = self.range(part)[0]
                    self.numbers[0, number] = value = low if unused else numbers[number]
                    if not low <= value <= high:
                        return part
        except DeadEndError:
            return self.order[self.done]
        return None

    def follow_all(self, choices: np.ndarray, numbers: np.ndarray) -> tuple[int, int] | None:
        """Walk logged actions. Returns the (row, part) of the first that is illegal.

        A number within rounding of its bound counts as on it.
        """
        for part in self:
            number, unused = part - choices.shape[1], self.unused[:, part]
            if number < 0:
                options = self.options(part)
                self.choices[:, part] = np.where(unused, options.argmax(1), choices[:, part])
                is_legal = options[np.arange(self.size), self.choices[:, part]]
            else:
                limits, given = self.range(part), numbers[:, number]
                self.numbers[:, number] = inside = given.clip(*limits.T)
                size = np.abs(np.nan_to_num(limits, posinf=0, neginf=0)).max(1, initial=1)
                is_legal = unused | (np.abs(given - inside) <= _ROUNDING * size)
            if not is_legal.all():
                return int(is_legal.argmin()), part
        return None

    def _check(self, part: int) -> None:
        actions = self.actions
        if part < actions.choice_count:
            for row in np.flatnonzero(~self.options(part).any(1)).tolist():
                prefix = tuple(self.values(x)[row].item() for x in self.order[: self.done])
                raise DeadEndError(
                    f"nothing is legal for {actions.part_name(part)} after choosing {prefix}. "
                    "Make the rules and the mask allow only values that can be completed."
                )._at(self.locate(row))
        elif actions.squashed[part - actions.choice_count]:
            low, high = self.range(part).T
            for row in np.flatnonzero(~((low <= high) & np.isfinite(high - low))).tolist():
                raise RuleError(
                    f"the bounds of {actions.part_name(part)} are {low[row]:g} to {high[row]:g}. "
                    "They must be finite, and low must not be above high."
                )._at(self.locate(row))
