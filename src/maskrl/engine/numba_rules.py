"""A spec's constraints as the arrays that the decoding kernel reads."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy import ndarray

from maskrl.kernels.joint_masks import JointMasks
from maskrl.kernels.ready_rules import Automata, Conditions, NoRepeats, Ranges, Rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.dependencies import (
    BoundsConstraint,
    JointMaskConstraint,
    ObservedBound,
    OnlyIfConstraint,
    PlaceholderConstraint,
)
from maskrl.spec.constraints.functions import BatchedFunctionConstraint, FunctionConstraint
from maskrl.spec.constraints.sequences import DFAConstraint, NoRepeatConstraint
from maskrl.spec.spec import PolicySpec

FUNCTIONS = (BatchedFunctionConstraint, FunctionConstraint)
"""The constraints that run in Python, between the kernel's stages."""
_READY = (OnlyIfConstraint, DFAConstraint, NoRepeatConstraint, BoundsConstraint)

Kind = TypeVar("Kind")


def has_kernels_for(spec: PolicySpec) -> bool:
    """Whether the decoding kernel knows every constraint. If not, the reference has to sample."""
    known = (*FUNCTIONS, *_READY, JointMaskConstraint, PlaceholderConstraint)
    return all(isinstance(constraint, known) for constraint in spec.constraints)


def joint_masks_of(spec: PolicySpec, rows: int) -> JointMasks | None:
    """Return the joint masks, if there are any, with room for this many decisions."""
    if not spec.joint.columns:
        return None
    strides = np.zeros((len(spec.joint.columns), len(spec.order)), np.int64)
    for of_mask, parts in zip(strides, spec.joint.columns, strict=True):
        sizes = spec.actions.sizes[list(parts)]
        of_mask[list(parts)] = sizes.prod() // sizes.cumprod()
    return JointMasks(
        columns=np.array([(x.start, x.stop) for x in spec.joint.columns.values()], np.int64),
        strides=strides,
        cells=np.empty((rows, spec.joint.width), np.uint32),
        counts=np.empty((rows, len(strides)), np.int64),
    )


def rules_of(spec: PolicySpec, rows: int) -> Rules | None:
    """Return the ready rules, if there are any, with room for this many decisions."""
    if not any(isinstance(constraint, _READY) for constraint in spec.constraints):
        return None

    def of_kind(kind: type[Kind]) -> list[Kind]:
        return [constraint for constraint in spec.constraints if isinstance(constraint, kind)]

    no_repeats = of_kind(NoRepeatConstraint)
    return Rules(
        _conditions(of_kind(OnlyIfConstraint), spec.actions),
        _automata(of_kind(DFAConstraint), rows),
        NoRepeats(
            parts=_stacked([x.parts for x in no_repeats], 1, np.int64, fill=-1),
            looks_ahead=np.array([x.looks_ahead for x in no_repeats], bool),
            must_match=np.empty((rows, len(no_repeats)), bool),
        ),
        _ranges(of_kind(BoundsConstraint), spec.actions),
    )


def _conditions(rules: list[OnlyIfConstraint], actions: ActionSpec) -> Conditions:
    return Conditions(
        parts=_table([(part, rule.when) for rule in rules for part in rule.parts], 2, np.int64),
        applies=_stacked([rule.applies for rule in rules for _ in rule.parts], 1, bool),
        zeros=PlaceholderConstraint(actions).zeros,
    )


def _automata(rules: list[DFAConstraint], rows: int) -> Automata:
    token_starts = []
    tokens = np.empty(0, np.uint32)
    for rule in rules:
        leads_on = rule.transitions >= 0
        token_starts.append(len(tokens) + np.append(0, leads_on.sum(1).cumsum()))
        tokens = np.append(tokens, leads_on.nonzero()[1].astype(np.uint32))
    transitions = [rule.class_transitions.T % len(rule.accept) for rule in rules]
    viable = _stacked([rule.viable_unmasked for rule in rules], 2, bool)
    return Automata(
        parts=_stacked([rule.parts for rule in rules], 1, np.int64, fill=-1),
        ends=_table([(rule.finished, rule.pad) for rule in rules], 2, np.int64),
        classes=_stacked([rule.classes for rule in rules], 1, np.uint32),
        transitions=_stacked(transitions, 2, np.uint32),
        token_starts=_stacked(token_starts, 1, np.int64),
        tokens=tokens,
        viable_unmasked=viable,
        viable=np.empty((rows, *viable.shape), bool),
        states=np.empty((rows, len(rules)), np.int64),
    )


def _ranges(rules: list[BoundsConstraint], actions: ActionSpec) -> Ranges:
    columns: list[list[int]] = []
    fixed = []
    totals = []
    for rule in rules:
        if rule.is_total:
            totals.append((len(columns), len(columns) + len(rule.parts)))
        for index, part in enumerate(rule.parts):
            columns.append([part - actions.discrete_count, -1, -1])
            fixed.append([0.0, 0.0])
            for side, bound in enumerate((rule.low, rule.high)):
                # A bound has one value for each part, or one for all.
                if isinstance(bound, ObservedBound):
                    features = range(bound.columns.start, bound.columns.stop)
                    columns[-1][1 + side] = features[index % len(features)]
                else:
                    fixed[-1][side] = bound.values[index % len(bound.values)]
    box = np.where(actions.squashed, [actions.low, actions.high], [[-np.inf], [np.inf]])
    return Ranges(
        box=np.ascontiguousarray(box.T, np.float32),
        columns=_table(columns, 3, np.int64),
        fixed=_table(fixed, 2, float),
        totals=_table(totals, 2, np.int64),
    )


def _table(rows: Sequence[Any], width: int, dtype: type) -> ndarray:
    return np.array(rows, dtype).reshape(-1, width)


def _stacked(arrays: Sequence[Any], ndim: int, dtype: type, fill: int = 0) -> ndarray:
    """Stack arrays of `ndim` axes, each padded to the largest shape."""
    shape = np.max([(0,) * ndim, *map(np.shape, arrays)], 0)
    stack = np.full((len(arrays), *shape), fill, dtype)
    for padded, array in zip(stack, arrays, strict=True):
        padded[tuple(map(slice, np.shape(array)))] = array
    return stack
