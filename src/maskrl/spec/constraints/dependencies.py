"""The constraints that tie a part to other parts or to the state: joint masks, OnlyIf, Bounds."""

from typing import Any, NamedTuple

import numpy as np

from maskrl.errors import RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import Constraint, DecodingState, Narrow
from maskrl.spec.features import FeatureSpec
from maskrl.spec.spaces import numeric

_EPSILON = np.finfo(np.float32).eps


class JointMaskConstraint(Constraint):
    """All joint masks together: it keeps the options that some entry of each still supports.

    Repeating that until nothing changes leaves no dead end as long as the joint masks form no
    loop, which holds for a single one and for any tree of indexed parts.
    """

    def __init__(self, columns: dict[tuple[int, ...], slice]) -> None:
        self.columns = columns
        """Where each joint mask is in the flat mask, by the parts along its axes."""
        self.parts = {part for parts in columns for part in parts}

    def start(self, decoding: DecodingState) -> Narrow:
        rows = np.arange(decoding.size)
        remaining = []  # Each joint mask's unpicked parts, and its entries with an axis for each.
        for parts, columns in self.columns.items():
            sizes = decoding.actions.sizes[list(parts)]
            joint_mask = decoding.flat_mask[:, columns].reshape(decoding.size, *sizes)
            remaining.append((list(parts), joint_mask))

        def narrow(part: int) -> None:
            is_first = decoding.picked_count == 0
            if not is_first:
                # Only the slice of what was just picked still matters.
                last = decoding.order[decoding.picked_count - 1]
                for index, (parts, joint_mask) in enumerate(remaining):
                    if last in parts:
                        by_option = np.moveaxis(joint_mask, parts.index(last) + 1, 1)
                        unpicked = [x for x in parts if x != last]
                        remaining[index] = (unpicked, by_option[rows, decoding.discrete[:, last]])
            if not is_first and part not in self.parts:
                return
            while True:
                changed = False
                for parts, joint_mask in remaining:
                    changed |= _keep_supported(decoding, parts, joint_mask)
                if not changed or len(remaining) == 1:
                    return

        return narrow


def _keep_supported(decoding: DecodingState, parts: list[int], joint_mask: np.ndarray) -> bool:
    """Narrow each part to the options that a joint mask supports. Returns whether any changed."""
    axes = range(1, joint_mask.ndim)
    other_axes = [tuple(x for x in axes if x != axis) for axis in axes]
    for part, others in zip(parts, other_axes, strict=True):
        joint_mask = joint_mask & np.expand_dims(decoding.options(part), others)
    changed = False
    for part, others in zip(parts, other_axes, strict=True):
        supported = joint_mask.any(others)
        options = decoding.options(part)
        changed |= bool((options & ~supported).any())
        options &= supported
    return changed


class OnlyIfConstraint(Constraint):
    """An `OnlyIf` rule: it marks the parameter `parts` as unused unless `when` calls for them."""

    def __init__(self, rule: rules.OnlyIf, actions: ActionSpec, when: int) -> None:
        values = actions.starts[when] + np.arange(actions.sizes[when])
        equals = rules.as_values(rule.equals)
        if not equals or not np.isin(equals, values).all():
            raise RuleError(
                f"OnlyIf waits for {actions.part_name(when)} to equal {rule.equals!r}, but its "
                f"values are {values[0]} to {values[-1]}. Give one of those."
            )
        self.compiled_from = [rule]
        self.parts = actions.find(rule.part)
        self.when = when
        self.applies = np.isin(values, equals)
        """Whether the parameter applies under each option of `when`."""

    def start(self, decoding: DecodingState) -> Narrow:
        when = self.when
        for part in self.parts:  # An option whose parameter has no legal value would be a dead end.
            if part < decoding.actions.discrete_count:
                is_empty = ~decoding.options(part).any(1)
                decoding.options(when)[is_empty] &= ~self.applies

        def narrow(part: int) -> None:
            if part not in self.parts:
                return
            is_unused = ~self.applies[decoding.discrete[:, when]] | decoding.unused[:, when]
            decoding.unused[:, part] |= is_unused
            decoding.settled[:, part] |= is_unused

        return narrow


class PlaceholderConstraint(Constraint):
    """The constraint that leaves an unused parameter one value, its placeholder.

    That is its first legal option, or the value in its range nearest 0.
    """

    def __init__(self, actions: ActionSpec) -> None:
        nearest_zero = np.clip(0, actions.low, actions.high)
        self.zeros = (nearest_zero - actions.centre) / actions.scale
        """The value nearest 0 in each continuous part's Box, in stored units."""

    def start(self, decoding: DecodingState) -> Narrow:
        actions = decoding.actions

        def narrow(part: int) -> None:
            rows = np.flatnonzero(decoding.unused[:, part])
            if part < actions.discrete_count:
                options = decoding.options(part)
                first_legal = options[rows].argmax(1)
                options[rows] = False
                options[rows, first_legal] = True
            else:
                zero = self.zeros[part - actions.discrete_count]
                bounds = decoding.range(part)
                low, high = bounds[rows].T
                bounds[rows] = np.clip(zero, low, high)[:, None]

        return narrow


class ObservedBound(NamedTuple):
    """A bound that is read from the observation."""

    columns: slice

    def read(self, features: np.ndarray) -> np.ndarray:
        return features[:, self.columns]


class FixedBound(NamedTuple):
    """A bound that is the same in every state."""

    values: np.ndarray

    def read(self, features: np.ndarray) -> np.ndarray:
        return np.tile(self.values, (len(features), 1))


Bound = ObservedBound | FixedBound
"""One side of a `Bounds` rule. From raw features it reads (rows, 1) or (rows, parts)."""


class BoundsConstraint(Constraint):
    """A `Bounds` rule: it narrows the range of the continuous `parts`, or that of their sum."""

    def __init__(
        self, rule: rules.Bounds, actions: ActionSpec, features: FeatureSpec, parts: list[int]
    ) -> None:
        name = actions.name_of(parts)
        self.compiled_from = [rule]
        self.parts = parts
        self.is_total = rule.total
        """Whether `high` bounds the sum of the parts, and not each of them."""
        self.low = _compile_bound(rule.low, -np.inf, features, name, len(parts))
        high_count = 1 if rule.total else len(parts)
        self.high = _compile_bound(rule.high, np.inf, features, name, high_count)
        self._columns = [part - actions.discrete_count for part in parts]

    def start(self, decoding: DecodingState) -> Narrow:
        columns = self._columns
        lows = decoding.bounds[..., 0]
        lows[:, columns] = np.maximum(lows[:, columns], self.low.read(decoding.features))
        if not self.is_total:
            highs = decoding.bounds[..., 1]
            highs[:, columns] = np.minimum(highs[:, columns], self.high.read(decoding.features))

        def narrow(part: int) -> None:
            if not self.is_total or part not in self.parts:
                return
            index = self.parts.index(part)
            total = self.high.read(decoding.features)[:, 0]
            spent = decoding.continuous[:, columns[:index]].sum(1, dtype=float)
            reserved = lows[:, columns[index + 1 :]].sum(1, dtype=float)
            room = total - spent - reserved
            # Keep back enough for rounding that the sum fits in whichever order it is added.
            safe_room = room - len(columns) * _EPSILON * np.abs(total)
            bounds = decoding.range(part)
            low = bounds[:, 0]
            # A total that is too small shows at the first part. Later it can only be rounding.
            fits = (room >= low) | (index > 0)
            high = np.where(fits, np.maximum(safe_room, low), room)
            bounds[:, 1] = np.minimum(bounds[:, 1], high)

        return narrow


def _compile_bound(
    bound: Any, default: float, features: FeatureSpec, name: str, count: int
) -> Bound:
    """Resolve one side of a `Bounds` rule, which has to hold one value or `count`."""
    if isinstance(bound, str):
        columns = features.columns_of(bound)
        if columns is not None and columns.stop - columns.start in (1, count):
            return ObservedBound(columns)
    else:
        values = numeric(default if bound is None else bound)
        if values is not None and values.size in (1, count):
            return FixedBound(values.ravel())
    amount = f"one value or {count}" if count > 1 else "one value"
    raise RuleError(
        f"A bound of {name} is {bound!r}. Give a number, or a place in {features.space} such as "
        f'"obs.KEY" or "obs.3" that holds {amount}. '
        "For a bound that is not observed, return it from a rule function."
    )
