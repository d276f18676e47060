"""Each kind of constraint as tensor operations, for an exported graph.

Acting narrows NumPy arrays in place, which cannot be traced. A tensor form mirrors the `start`
method of one `Constraint` class, and every export is checked against the policy's own actions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskrl.errors import RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import Constraint, Narrow
from maskrl.spec.constraints.dependencies import (
    Bound,
    BoundsConstraint,
    JointMaskConstraint,
    ObservedBound,
    OnlyIfConstraint,
    PlaceholderConstraint,
)
from maskrl.spec.constraints.sequences import DFAConstraint, NoRepeatConstraint
from maskrl.spec.spec import PolicySpec

_MAX_LOOKAHEAD = 10
"""The longest sequence over which `NoRepeat` looks ahead. It tries every subset of positions."""

_EPSILON = 2.0**-23
"""The spacing of float32 at 1."""

JointMasks = dict[tuple[int, ...], Tensor]
"""Boolean tables by their parts, each with an axis for the batch and then one for each part."""


@dataclass
class TensorDecodingState:
    """A `DecodingState` whose tensors are replaced, never changed. The dicts are by part."""

    actions: ActionSpec
    features: Tensor
    joint_masks: JointMasks
    options: dict[int, Tensor]
    low: dict[int, Tensor]
    high: dict[int, Tensor]
    picked: dict[int, Tensor] = field(default_factory=dict)
    unused: dict[int, Tensor] = field(default_factory=dict)
    settled: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def initial(
        cls,
        actions: ActionSpec,
        features: Tensor,
        options: dict[int, Tensor],
        joint_masks: JointMasks,
        bounds: Tensor,
    ) -> "TensorDecodingState":
        """Begin with these flags, and with bounds of shape (rows, continuous parts, 2)."""
        count = actions.discrete_count
        columns = range(actions.continuous_count)
        return cls(
            actions=actions,
            features=features,
            joint_masks=joint_masks,
            options=dict(options),
            low={count + column: bounds[:, column, 0] for column in columns},
            high={count + column: bounds[:, column, 1] for column in columns},
        )


def check_exportable(spec: PolicySpec) -> None:
    """Raise a `RuleError` if a graph cannot hold one of the spec's constraints."""
    for rule in spec.structure.rules:
        if not isinstance(rule, rules.ReadyRule):
            raise RuleError(
                f"The rule {rules.to_json(rule)['name']} is Python code, which a graph cannot "
                "hold. Train with a joint mask or ready rules in its place, or serve with "
                "maskrl.load."
            )
    for constraint in spec.constraints:
        if type(constraint) not in TENSOR_FORMS:
            raise RuleError(
                f"The constraint {type(constraint).__name__} has no form that a graph can hold. "
                "Train with a joint mask or other rules in its place, or serve with maskrl.load."
            )
        if (
            isinstance(constraint, NoRepeatConstraint)
            and constraint.looks_ahead
            and spec.source.masked
            and len(constraint.parts) > _MAX_LOOKAHEAD
        ):
            raise RuleError(
                "Under masks, NoRepeat searches ahead for a value for each later position, which a "
                f"graph can do for at most {_MAX_LOOKAHEAD} positions. Serve with maskrl.load."
            )


def start_constraints(spec: PolicySpec, decoding: TensorDecodingState) -> list[Narrow]:
    """Start the tensor form of each of the spec's constraints, in the spec's order."""
    return [TENSOR_FORMS[type(constraint)](constraint, decoding) for constraint in spec.constraints]


def _one_hot(discrete: Tensor, size: int) -> Tensor:
    return discrete[:, None] == torch.arange(size)


def _for_size(flags: np.ndarray, size: int) -> Tensor:
    """Return flags for a part whose first options, all alike, may have become more or fewer."""
    return torch.tensor(flags)[(torch.arange(size) + len(flags) - size).clamp(min=0)]


def supported_options(part: int, options: dict[int, Tensor], joint_masks: JointMasks) -> Tensor:
    """Return the options of a part that its own flags and each joint mask allow."""
    supported = options[part]
    for parts, joint_mask in joint_masks.items():
        if part in parts:
            supported = supported & _marginals(parts, joint_mask, options)[part]
    return supported


def _marginals(
    parts: tuple[int, ...], joint_mask: Tensor, options: dict[int, Tensor]
) -> dict[int, Tensor]:
    """Return each part's options that are in some combination which all flags allow."""
    axes = range(1, len(parts) + 1)
    other_axes = [[x for x in axes if x != axis] for axis in axes]
    for part, others in zip(parts, other_axes, strict=True):
        flags = options[part]
        for axis in others:
            flags = flags.unsqueeze(axis)
        joint_mask = joint_mask & flags
    by_part = zip(parts, other_axes, strict=True)
    return {part: joint_mask.float().amax(others) > 0 for part, others in by_part}


def _only_if(constraint: OnlyIfConstraint, decoding: TensorDecodingState) -> Narrow:
    when = constraint.when
    applies = _for_size(constraint.applies, decoding.options[when].shape[1])
    for part in constraint.parts:
        if part in decoding.options:
            has_option = decoding.options[part].any(1)
            decoding.options[when] = decoding.options[when] & (has_option[:, None] | ~applies)

    def narrow(part: int) -> None:
        if part not in constraint.parts:
            return
        is_unused = ~(_one_hot(decoding.picked[when], applies.shape[0]) & applies).any(1)
        for marked in (when, part):
            if marked in decoding.unused:
                is_unused = is_unused | decoding.unused[marked]
        decoding.unused[part] = is_unused
        decoding.settled[part] = is_unused

    return narrow


def _placeholders(constraint: PlaceholderConstraint, decoding: TensorDecodingState) -> Narrow:
    actions = decoding.actions

    def narrow(part: int) -> None:
        if part not in decoding.unused:
            return
        is_unused = decoding.unused[part]
        if part < actions.discrete_count:
            options = decoding.options[part]
            first_legal = _one_hot(options.float().argmax(1), options.shape[1])
            is_unused = is_unused[:, None]
            decoding.options[part] = (first_legal & is_unused) | (options & ~is_unused)
        else:
            low, high = decoding.low[part], decoding.high[part]
            zero = torch.full_like(low, constraint.zeros[part - actions.discrete_count])
            placeholder = zero.clamp(low, high)
            decoding.low[part] = torch.where(is_unused, placeholder, low)
            decoding.high[part] = torch.where(is_unused, placeholder, high)

    return narrow


def _joint_masks(constraint: JointMaskConstraint, decoding: TensorDecodingState) -> Narrow:
    def narrow(part: int) -> None:
        if decoding.picked and part not in constraint.parts:
            return
        # A graph cannot repeat until nothing changes. In a tree, a round for each mask is enough.
        for _ in decoding.joint_masks:
            for parts, joint_mask in decoding.joint_masks.items():
                options = {x: decoding.options[x] for x in parts}
                for picked in options.keys() & decoding.picked.keys():
                    options[picked] = _one_hot(decoding.picked[picked], options[picked].shape[1])
                decoding.options |= _marginals(parts, joint_mask, options)

    return narrow


def _dfa(constraint: DFAConstraint, decoding: TensorDecodingState) -> Narrow:
    parts = constraint.parts
    rows = decoding.features.shape[0]
    state_count, token_count = constraint.transitions.shape
    transitions = torch.tensor(constraint.transitions % state_count)  # -1 is the last state.
    accept = torch.tensor(constraint.accept).float()
    is_finished_state = torch.arange(state_count) == constraint.finished

    # After each position, (rows, states): 1 where acceptance is in reach.
    viable_after = [accept.expand(rows, -1)]
    for part in reversed(parts[1:]):
        reach = (viable_after[0][:, transitions] * decoding.options[part][:, None]).amax(2)
        viable_after.insert(0, torch.where(is_finished_state, accept, reach))
    states = torch.zeros(rows, dtype=torch.long)

    def narrow(part: int) -> None:
        nonlocal states
        if part not in parts:
            return
        position = parts.index(part)
        if position:
            states = transitions[states, decoding.picked[parts[position - 1]]]
        is_finished = states == constraint.finished
        padding = is_finished[:, None] & (torch.arange(token_count) == constraint.pad)
        in_reach = viable_after[position].gather(1, transitions[states]) > 0
        decoding.options[part] = (decoding.options[part] | padding) & in_reach
        decoding.settled[part] = is_finished | decoding.settled.get(part, is_finished)

    return narrow


def _all_different(constraint: NoRepeatConstraint, decoding: TensorDecodingState) -> Narrow:
    parts = constraint.parts
    masks = torch.stack([decoding.options[part] for part in parts], 1).float()

    def narrow(part: int) -> None:
        if part not in parts:
            return
        position = parts.index(part)
        is_free = torch.ones_like(decoding.options[part])
        for earlier in parts[:position]:
            is_free = is_free & ~_one_hot(decoding.picked[earlier], is_free.shape[1])
        allowed = is_free
        if part in decoding.settled:
            allowed = is_free | decoding.settled[part][:, None]
        options = decoding.options[part] & allowed
        later_count = len(parts) - position - 1
        if constraint.looks_ahead and 0 < later_count < _MAX_LOOKAHEAD:
            options = options & _can_be_spared(masks[:, position + 1 :] * is_free[:, None])
        decoding.options[part] = options

    return narrow


def _can_be_spared(allowed: Tensor) -> Tensor:
    """Return whether, without each value, every position can still get a value of its own.

    `allowed` is (rows, positions, values). By Hall's theorem, a value can be spared unless some k
    positions would be left with fewer than k values between them.
    """
    subsets = torch.tensor(list(product([0.0, 1.0], repeat=allowed.shape[1])))
    in_union = (subsets @ allowed).clamp(max=1)  # (rows, subsets, values)
    surplus = in_union.sum(2, keepdim=True) - in_union - subsets.sum(1)[:, None]
    return surplus.amin(1) >= 0


def _bounds(constraint: BoundsConstraint, decoding: TensorDecodingState) -> Narrow:
    parts = constraint.parts
    lows = _read_bound(constraint.low, decoding.features, len(parts))
    highs = _read_bound(constraint.high, decoding.features, len(parts))
    for index, part in enumerate(parts):
        decoding.low[part] = decoding.low[part].maximum(lows[:, index])
        if not constraint.is_total:
            decoding.high[part] = decoding.high[part].minimum(highs[:, index])

    def narrow(part: int) -> None:
        if not constraint.is_total or part not in parts:
            return
        index = parts.index(part)
        total = highs[:, 0].double()
        low = decoding.low[part].double()
        spent = [decoding.picked[earlier] for earlier in parts[:index]]
        reserved = [decoding.low[later] for later in parts[index + 1 :]]
        room = total - sum(amount.double() for amount in spent + reserved)
        safe_room = (room - len(parts) * _EPSILON * total.abs()).maximum(low)
        high = safe_room if index else torch.where(room >= low, safe_room, room)
        decoding.high[part] = decoding.high[part].minimum(high.float())

    return narrow


def _read_bound(bound: Bound, features: Tensor, count: int) -> Tensor:
    """Return a bound as (rows, count), or as (1, count) if it is fixed."""
    if isinstance(bound, ObservedBound):
        return features[:, bound.columns].expand(-1, count)
    return torch.tensor(bound.values, dtype=torch.float32).expand(1, count)


TENSOR_FORMS: dict[type[Constraint], Callable[[Any, TensorDecodingState], Narrow]] = {
    NoRepeatConstraint: _all_different,
    BoundsConstraint: _bounds,
    DFAConstraint: _dfa,
    JointMaskConstraint: _joint_masks,
    OnlyIfConstraint: _only_if,
    PlaceholderConstraint: _placeholders,
}
"""The tensor form of each kind of constraint. A subclass may narrow otherwise, so needs its own."""
