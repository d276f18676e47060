"""Joint masks and ready rules as tensor operations, for an exported graph.

Acting narrows NumPy arrays in place, which cannot be traced. Each function here mirrors a narrower
of `Plan.constraints`, in the same order, and every export is checked against those.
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
from maskrl.spec.constraints.sequences import AllDifferent, DFAConstraint
from maskrl.spec.spec import PolicySpec

Narrow = Callable[[int], None]
_MOST_SEARCHED = 10


@dataclass
class TensorDecodingState:
    """A `Walk` whose entries are replaced, never changed. Everything is by part."""

    features: Tensor
    options: dict[int, Tensor]
    tables: dict[tuple[int, ...], Tensor]
    low: dict[int, Tensor]
    high: dict[int, Tensor]
    picked: dict[int, Tensor] = field(default_factory=dict)
    unused: dict[int, Tensor] = field(default_factory=dict)
    settled: dict[int, Tensor] = field(default_factory=dict)


def check_exportable(spec: PolicySpec) -> None:
    for rule in spec.structure.rules:
        if not isinstance(rule, rules.Ready):
            raise RuleError(
                f"The rule {rules.to_json(rule)['name']} is Python code, which a graph cannot "
                "hold. Train with a joint mask or ready rules in its place, or serve with "
                "maskrl.load."
            )
    for one in spec.constraints if spec.source.masked else ():
        if isinstance(one, AllDifferent) and one.looks_ahead and len(one.parts) > _MOST_SEARCHED:
            raise RuleError(
                "Under masks, NoRepeat searches ahead for a value for each later position, which a "
                f"graph can do for at most {_MOST_SEARCHED} positions. Serve with maskrl.load."
            )


def narrows(spec: PolicySpec, turn: TensorDecodingState) -> list[Narrow]:
    compiled_rules, given = spec.compiled_rules, spec.structure.rules
    conditions = [x for x in given if isinstance(x, rules.OnlyIf)]
    conditions.sort(key=lambda x: -compiled_rules.order.index(spec.actions.find(x.when)[0]))
    found = [_parameter(spec, turn, rule) for rule in conditions]
    found += [_joint(turn)] * bool(turn.tables)
    found += [_grammar(x, turn) for x in spec.constraints if isinstance(x, DFAConstraint)]
    found += [_distinct(x, turn) for x in spec.constraints if isinstance(x, AllDifferent)]
    found += [_bounded(spec, turn, x) for x in given if isinstance(x, rules.Bounds)]
    return [*found, _placeholders(spec, turn)]


def _one_hot(discrete: Tensor, size: int) -> Tensor:
    return discrete[:, None] == torch.arange(size)


def _parameter(spec: PolicySpec, turn: TensorDecodingState, rule: rules.OnlyIf) -> Narrow:
    actions = spec.actions
    parts, (when,) = actions.find(rule.part), actions.find(rule.when)
    applies = torch.tensor(
        np.isin(actions.starts[when] + np.arange(actions.sizes[when]), rule._values)
    )
    for part in (x for x in parts if x in turn.options):
        turn.options[when] = turn.options[when] & (turn.options[part].any(1)[:, None] | ~applies)

    def narrow(part: int) -> None:
        if part in parts:
            unused = ~(_one_hot(turn.picked[when], len(applies)) & applies).any(1)
            unused = unused | turn.unused.get(when, unused) | turn.unused.get(part, unused)
            turn.unused[part] = turn.settled[part] = unused

    return narrow


def _placeholders(spec: PolicySpec, turn: TensorDecodingState) -> Narrow:
    actions = spec.actions

    def narrow(part: int) -> None:
        if (unused := turn.unused.get(part)) is None:
            return
        if part in turn.options:
            options = turn.options[part]
            first = _one_hot(options.float().argmax(1), options.shape[1])
            turn.options[part] = (first & unused[:, None]) | (options & ~unused[:, None])
            return
        number, low, high = part - actions.discrete_count, turn.low[part], turn.high[part]
        nearest = np.clip(0, actions.low[number], actions.high[number])
        value = torch.full_like(low, (nearest - actions.centre[number]) / actions.scale[number])
        turn.low[part], turn.high[part] = (
            torch.where(unused, value.clamp(low, high), x) for x in (low, high)
        )

    return narrow


def _joint(turn: TensorDecodingState) -> Narrow:
    def narrow(part: int) -> None:
        if turn.picked and not any(part in parts for parts in turn.tables):
            return
        for parts, table in list(turn.tables.items()) * len(turn.tables):
            others = [[x + 1 for x in range(len(parts)) if x != axis] for axis in range(len(parts))]
            for own, rest in zip(parts, others, strict=True):
                options = turn.options[own]
                if own in turn.picked:
                    options = _one_hot(turn.picked[own], options.shape[1])
                for axis in rest:
                    options = options.unsqueeze(axis)
                table = table & options
            for own, rest in zip(parts, others, strict=True):
                turn.options[own] = table.float().amax(rest) > 0

    return narrow


def _grammar(grammar: DFAConstraint, turn: TensorDecodingState) -> Narrow:
    parts, table = grammar.sentence.parts, torch.tensor(grammar.table % len(grammar.table))
    accept, is_finished = torch.tensor(grammar.accept), torch.arange(len(table)) == grammar.finished
    viable = [accept.float().expand(turn.features.shape[0], -1)]
    for part in reversed(parts[1:]):
        reach = (viable[0][:, table] * turn.options[part][:, None]).amax(2)
        viable.insert(0, torch.where(is_finished, accept.float(), reach))
    states = [torch.zeros(turn.features.shape[0], dtype=torch.long)]

    def narrow(part: int) -> None:
        if part in parts:
            if position := parts.index(part):
                states[0] = table[states[0], turn.picked[parts[position - 1]]]
            finished = states[0] == grammar.finished
            padding = finished[:, None] & (torch.arange(table.shape[1]) == grammar.pad)
            in_reach = viable[position].gather(1, table[states[0]]) > 0
            turn.options[part] = (turn.options[part] | padding) & in_reach
            turn.settled[part] = finished | turn.settled.get(part, finished)

    return narrow


def _distinct(distinct: AllDifferent, turn: TensorDecodingState) -> Narrow:
    """By Hall's theorem, a value can be spared unless some k later positions would be left with
    fewer than k values between them."""
    masks = torch.stack([turn.options[part] for part in distinct.parts], 1).float()

    def narrow(part: int) -> None:
        if part not in distinct.parts:
            return
        position, free = distinct.parts.index(part), torch.ones_like(turn.options[part])
        for earlier in distinct.parts[:position]:
            free = free & ~_one_hot(turn.picked[earlier], free.shape[1])
        options = turn.options[part] & (
            free | turn.settled[part][:, None] if part in turn.settled else free
        )
        if (
            distinct.looks_ahead
            and 0 < (later := len(distinct.parts) - position - 1) < _MOST_SEARCHED
        ):
            subsets = torch.tensor(list(product([0.0, 1.0], repeat=later)))
            values = (subsets @ (masks[:, position + 1 :] * free[:, None])).clamp(max=1)
            left = values.sum(2, keepdim=True) - values - subsets.sum(1)[:, None]
            options = options & (left.amin(1) >= 0)
        turn.options[part] = options

    return narrow


def _bounded(spec: PolicySpec, turn: TensorDecodingState, rule: rules.Bounds) -> Narrow:
    parts = spec.compiled_rules.parts_of(rule.part, is_discrete=False)

    def read(bound: Any, default: float) -> Tensor:
        if isinstance(bound, str):
            return turn.features[:, spec.features.columns_of(bound)].expand(-1, len(parts))
        values = torch.tensor(np.ravel(default if bound is None else bound), dtype=torch.float32)
        return values.expand(1, len(parts))

    lows, highs = read(rule.low, -np.inf), read(rule.high, np.inf)
    for index, part in enumerate(parts):
        turn.low[part] = turn.low[part].maximum(lows[:, index])
        turn.high[part] = (
            turn.high[part] if rule.total else turn.high[part].minimum(highs[:, index])
        )

    def narrow(part: int) -> None:
        if rule.total and part in parts:
            index, total, low = parts.index(part), highs[:, 0].double(), turn.low[part].double()
            taken = [turn.picked[x] for x in parts[:index]] + [
                turn.low[x] for x in parts[index + 1 :]
            ]
            room = total - sum(x.double() for x in taken)
            safe = (room - len(parts) * 2.0**-23 * total.abs()).maximum(low)
            room = safe if index else torch.where(room >= low, safe, room)
            turn.high[part] = turn.high[part].minimum(room.float())

    return narrow
