"""A batch of decisions being made one part at a time, under constraints that narrow as they go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from maskrl.errors import DeadEndError, Locate, RuleError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.rules import Rule

Narrow = Callable[[int], None]
"""A function that narrows what is legal for the part about to be picked.

It is called for every part, in order.
"""

_ROUNDING = 1e-4
"""The distance, relative to the size of its bounds, by which a logged value may exceed them."""


class Constraint(ABC):
    """A rule or joint mask, compiled for one action space.

    It never changes, and is shared by all decisions. What it has to remember from one part to the
    next lives in the function that `start` returns.
    """

    compiled_from: Sequence[Rule] = ()
    """The rules that it enforces. `CompiledRules` refuses a rule that no constraint lists here."""

    @abstractmethod
    def start(self, decoding: "DecodingState") -> Narrow:
        """Apply what is known before any part is picked, and return what narrows each part."""


class DecodingState:
    """A batch of decisions whose parts are being picked in `order`.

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
        size = len(flat_mask)
        self.size = size
        self.actions = actions
        self.order = order
        self.locate = locate
        self.features = features
        self.observations = observations
        """The observations as the environment gave them, for rule functions."""
        self.flat_mask = flat_mask != 0
        """A boolean copy of the flat masks: each part's options, then the joint masks."""
        self.legal = self.flat_mask[:, : actions.width]
        """A view of the options alone."""
        self.bounds = np.empty((size, actions.continuous_count, 2), np.float32)
        """The (low, high) of each continuous part. They are infinite for a Gaussian one."""
        self.bounds[..., 0] = np.where(actions.squashed, actions.low, -np.inf)
        self.bounds[..., 1] = np.where(actions.squashed, actions.high, np.inf)
        self.discrete = np.zeros((size, actions.discrete_count), np.int64)
        self.continuous = np.zeros((size, actions.continuous_count), np.float32)
        self.unused = np.zeros((size, len(order)), bool)
        """The parameters that do not apply: any value given for them stands for the placeholder."""
        self.settled = np.zeros((size, len(order)), bool)
        """The unused parameters and padding, on which rule functions have no say."""
        self.picked_count = 0
        """The number of parts that have been picked."""
        self._narrows = [constraint.start(self) for constraint in constraints]

    def __iter__(self) -> Iterator[int]:
        """Yield each part once its legal set is final. The caller then fills in its value."""
        for part in self.order:
            for narrow in self._narrows:
                narrow(part)
            self._check_not_empty(part)
            yield part
            self.picked_count += 1

    def options(self, part: int) -> np.ndarray:
        """Return a view of which options of a discrete part are legal: (rows, options)."""
        return self.legal[:, self.actions.offsets[part] : self.actions.offsets[part + 1]]

    def range(self, part: int) -> np.ndarray:
        """Return a view of a continuous part's bounds: (rows, 2)."""
        return self.bounds[:, part - self.actions.discrete_count]

    def values(self, part: int) -> np.ndarray:
        """Return what was picked for a part, as the environment will see it."""
        actions = self.actions
        if part < actions.discrete_count:
            return self.discrete[:, part] + actions.starts[part]
        column = part - actions.discrete_count
        return actions.in_own_units(self.continuous[:, column], column)

    def follow(self, discrete: np.ndarray, continuous: np.ndarray) -> int | None:
        """Decode along one given action, and return its first illegal part, if it has one.

        No rule is asked about the parts after that.
        """
        try:
            for part in self:
                is_unused = self.unused[0, part]
                if part < len(discrete):
                    options = self.options(part)[0]
                    option = options.argmax() if is_unused else discrete[part]
                    self.discrete[0, part] = option
                    if option < 0 or not options[option]:
                        return part
                else:
                    column = part - len(discrete)
                    low, high = self.range(part)[0]
                    value = low if is_unused else continuous[column]
                    self.continuous[0, column] = value
                    if not low <= value <= high:
                        return part
        except DeadEndError:
            return self.order[self.picked_count]
        return None

    def follow_all(self, discrete: np.ndarray, continuous: np.ndarray) -> tuple[int, int] | None:
        """Decode along logged actions, and return the (row, part) of the first that is illegal.

        A continuous value within rounding of its bound counts as on it.
        """
        discrete_count = discrete.shape[1]
        for part in self:
            is_unused = self.unused[:, part]
            if part < discrete_count:
                options = self.options(part)
                self.discrete[:, part] = np.where(is_unused, options.argmax(1), discrete[:, part])
                is_legal = options[np.arange(self.size), self.discrete[:, part]]
            else:
                column = part - discrete_count
                bounds = self.range(part)
                logged = continuous[:, column]
                clipped = logged.clip(bounds[:, 0], bounds[:, 1])
                self.continuous[:, column] = clipped
                finite_bounds = np.nan_to_num(bounds, posinf=0, neginf=0)
                tolerance = _ROUNDING * np.abs(finite_bounds).max(1, initial=1)
                is_legal = is_unused | (np.abs(logged - clipped) <= tolerance)
            if not is_legal.all():
                return int(is_legal.argmin()), part
        return None

    def _check_not_empty(self, part: int) -> None:
        """Raise if some decision has no legal value left for this part."""
        actions = self.actions
        if part < actions.discrete_count:
            has_option = self.options(part).any(1)
            if not has_option.all():
                row = int(has_option.argmin())
                picked = self.order[: self.picked_count]
                chosen = tuple(self.values(earlier)[row].item() for earlier in picked)
                raise DeadEndError(
                    f"nothing is legal for {actions.part_name(part)} after choosing {chosen}. "
                    "Make the rules and the mask allow only values that can be completed."
                )._at(self.locate(row))
        elif actions.squashed[part - actions.discrete_count]:
            low, high = self.range(part).T
            is_valid = (low <= high) & np.isfinite(high - low)
            if not is_valid.all():
                row = int(is_valid.argmin())
                raise RuleError(
                    f"the bounds of {actions.part_name(part)} are {low[row]:g} to {high[row]:g}. "
                    "They must be finite, and low must not be above high."
                )._at(self.locate(row))
