"""The ready rules on `OptionLists`. Each does as its constraint in `spec/constraints/` does.

A kind of rule is a tuple of arrays, with a row for each rule of that kind. Where a rule is about a
sequence, `parts` lists its parts, padded with -1.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import matching
from maskrl.kernels.jit import inner, per_row
from maskrl.kernels.option_lists import (
    NO_LIST,
    OptionLists,
    current,
    given_count,
    given_option,
    is_everything,
    keep,
    keep_only,
    new_list,
    size_of,
)

_EPSILON = float(np.finfo(float32).eps)


class Picks(NamedTuple):
    """What has been decided so far. These are the arrays of `DecodingState`."""

    order: ndarray
    discrete: ndarray
    continuous: ndarray
    bounds: ndarray
    unused: ndarray
    settled: ndarray
    log_probs: ndarray


class Conditions(NamedTuple):
    """`OnlyIf` rules, with a row for each part of each."""

    parts: ndarray
    """(rules, 2): the parameter's part, and the part that it depends on."""
    applies: ndarray
    """(rules, options): whether the parameter applies under each option of the second."""
    zeros: ndarray
    """The value nearest 0 of each continuous part."""


class Automata(NamedTuple):
    """`Automaton` and `EndToken` rules. The last two arrays are room for a batch."""

    parts: ndarray
    ends: ndarray
    """(rules, 2): the state after the end token, and the token that pads."""
    classes: ndarray
    """(rules, tokens): the class of tokens that act alike."""
    transitions: ndarray
    """(rules, classes, states)."""
    token_starts: ndarray
    """(rules, states + 1): where `tokens` lists those that lead anywhere from each state."""
    tokens: ndarray
    viable_unmasked: ndarray
    """(rules, positions + 1, states): whether acceptance is in reach if no mask interferes."""
    viable: ndarray
    """(rows, rules, positions + 1, states): the same under each decision's mask."""
    states: ndarray


class NoRepeats(NamedTuple):
    """`NoRepeat` rules."""

    parts: ndarray
    looks_ahead: ndarray
    must_match: ndarray
    """Room for (rows, rules): whether a decision's masks call for looking ahead."""


class Ranges(NamedTuple):
    """`Bounds` rules, with a row for each part of each, in the order of picking."""

    box: ndarray
    """(continuous parts, 2): the bounds before any rule."""
    columns: ndarray
    """(rows of rules, 3): the continuous part, and the features that are its two bounds, or -1."""
    fixed: ndarray
    """(rows of rules, 2): the bounds that are not features."""
    totals: ndarray
    """(rules, 2): the first and the end row of each rule whose `high` bounds a sum."""


class Rules(NamedTuple):
    """All ready rules of a policy."""

    conditions: Conditions
    automata: Automata
    no_repeats: NoRepeats
    ranges: Ranges


@inner
def start(rules: Rules, lists: OptionLists, picks: Picks, features: ndarray) -> None:
    """Apply what is known before any part is picked. `features` are not normalised."""
    picks.unused[: len(features)].fill(False)
    picks.settled[: len(features)].fill(False)
    for row in range(len(features)):
        _start_conditions(rules.conditions, lists, row)
        for rule in range(len(rules.automata.parts)):
            _find_viable_states(rules.automata, rule, lists, row)
        for rule, looks_ahead in enumerate(rules.no_repeats.looks_ahead):
            parts = rules.no_repeats.parts[rule, : _length(rules.no_repeats.parts[rule])]
            rules.no_repeats.must_match[row, rule] = looks_ahead and _is_uneven(parts, lists, row)
        _start_ranges(rules.ranges, picks, features[row], row)


@inner
def narrow(rules: Rules, lists: OptionLists, picks: Picks, features: ndarray, part: int) -> None:
    """Narrow the part that is about to be picked."""
    for index in range(len(rules.conditions.parts)):
        if rules.conditions.parts[index, 0] == part:
            _mark_unused(rules.conditions, index, picks, len(features))

    for rule in range(len(rules.automata.parts)):
        position = _position_in(rules.automata.parts[rule], part)
        for row in range(len(features) if position >= 0 else 0):
            _narrow_by_automaton(rules.automata, rule, position, lists, picks, row)

    for rule in range(len(rules.no_repeats.parts)):
        parts = rules.no_repeats.parts[rule, : _length(rules.no_repeats.parts[rule])]
        position = _position_in(parts, part)
        for row in range(len(features) if position >= 0 else 0):
            must_match = rules.no_repeats.must_match[row, rule]
            _narrow_to_unpicked(parts, position, must_match, lists, picks, row)

    for rule in range(len(rules.ranges.totals)):
        first, end = rules.ranges.totals[rule]
        for index in range(first, end):
            if rules.ranges.columns[index, 0] == part - picks.discrete.shape[1]:
                for row in range(len(features)):
                    _narrow_to_total(rules.ranges, first, index, end, picks, features[row], row)


@per_row
def set_placeholder(rules: Rules, lists: OptionLists, picks: Picks, row: int, part: int) -> None:
    """Leave an unused parameter its first legal option, or the value in its range nearest 0."""
    column = part - picks.discrete.shape[1]
    if column < 0:
        first, end = current(lists, row, part)
        keep_only(lists, row, part, lists.pool[first] if end > first else 0)
        return
    bounds = picks.bounds[row, column]
    bounds.fill(min(max(rules.conditions.zeros[column], bounds[0]), bounds[1]))


@per_row
def _position_in(parts: ndarray, part: int) -> int:
    for position in range(len(parts)):
        if parts[position] == part:
            return position
    return -1


@per_row
def _length(parts: ndarray) -> int:
    count = 0
    for part in parts:
        count += part >= 0
    return count


# OnlyIf


@per_row
def _start_conditions(conditions: Conditions, lists: OptionLists, row: int) -> None:
    """Rule out the options whose parameter has no legal value, as if the mask had."""
    for index in range(len(conditions.parts)):
        part, when = conditions.parts[index, 0], conditions.parts[index, 1]
        if part >= lists.given.shape[1] or given_count(lists, row, part):
            continue
        first = lists.given[row, when, 0]
        lists.current[row, when, 0] = first  # A list that the mask gave is narrowed in place.
        lists.current[row, when, 1] = lists.given[row, when, 1]
        keep(lists, row, when, conditions.applies[index], np.bool_(False))
        lists.given[row, when, 0] = lists.current[row, when, 0]
        lists.given[row, when, 1] = lists.current[row, when, 1]
        lists.current[row, when, 0] = NO_LIST


@per_row
def _mark_unused(conditions: Conditions, index: int, picks: Picks, rows: int) -> None:
    part, when = conditions.parts[index, 0], conditions.parts[index, 1]
    for row in range(rows):
        if picks.unused[row, when] or not conditions.applies[index, picks.discrete[row, when]]:
            picks.unused[row, part] = True
            picks.settled[row, part] = True


# Automaton and EndToken


@per_row
def _find_viable_states(automata: Automata, rule: int, lists: OptionLists, row: int) -> None:
    """Work back from the end to the states from which acceptance is in reach at each position."""
    parts = automata.parts[rule, : _length(automata.parts[rule])]
    viable = automata.viable[row, rule]
    finished = automata.ends[rule, 0]
    automata.states[row, rule] = 0

    is_unmasked = True
    for position in range(len(parts), 0, -1):
        if position < len(parts):
            is_unmasked &= is_everything(lists, row, parts[position])
        if is_unmasked:
            for state in range(viable.shape[1]):
                viable[position, state] = automata.viable_unmasked[rule, position, state]
            continue

        viable[position].fill(False)
        count = given_count(lists, row, parts[position])
        for index in range(count):
            kind = automata.classes[rule, given_option(lists, row, parts[position], index)]
            if not lists.marks[kind]:
                lists.marks[kind] = True
                for state, following in enumerate(automata.transitions[rule, kind]):
                    viable[position, state] |= viable[position + 1, following]
        for index in range(count):
            token = given_option(lists, row, parts[position], index)
            lists.marks[automata.classes[rule, token]] = False
        viable[position, finished] = viable[position + 1, finished]  # Padding is always legal.


@per_row
def _narrow_by_automaton(
    automata: Automata, rule: int, position: int, lists: OptionLists, picks: Picks, row: int
) -> None:
    part = automata.parts[rule, position]
    transitions = automata.transitions[rule]
    classes = automata.classes[rule]
    state = automata.states[row, rule]
    if position:
        token = picks.discrete[row, automata.parts[rule, position - 1]]
        state = automata.states[row, rule] = transitions[classes[token], state]

    if state == automata.ends[rule, 0]:
        picks.settled[row, part] = True
        keep_only(lists, row, part, automata.ends[rule, 1])
    elif is_everything(lists, row, part):
        first, end = automata.token_starts[rule, state], automata.token_starts[rule, state + 1]
        options = lists.pool[new_list(lists, row, part, end - first) :]
        for index, token in enumerate(automata.tokens[first:end]):
            options[index] = token

    viable = automata.viable[row, rule, position + 1]
    first, end = current(lists, row, part)
    for option in lists.pool[first:end]:
        lists.pool[first] = option
        first += viable[transitions[classes[option], state]]
    lists.current[row, part, 1] = first


# NoRepeat


@inner
def _narrow_to_unpicked(
    parts: ndarray, position: int, must_match: bool, lists: OptionLists, picks: Picks, row: int
) -> None:
    """Keep the values that have not been picked, and that no later position has to have."""
    part = parts[position]
    is_picked = lists.marks[: size_of(lists, part)]
    for earlier in parts[:position]:
        is_picked[picks.discrete[row, earlier]] = True
    if not picks.settled[row, part]:
        keep(lists, row, part, is_picked, np.bool_(False))
    if must_match:
        matching.keep_spare_values(lists, row, part, parts[position + 1 :], is_picked)
    for earlier in parts[:position]:
        is_picked[picks.discrete[row, earlier]] = False


@per_row
def _is_uneven(parts: ndarray, lists: OptionLists, row: int) -> bool:
    """Whether the positions' masks differ. If not, no value is better kept for later."""
    count = given_count(lists, row, parts[0])
    for part in parts[1:]:
        if given_count(lists, row, part) != count:
            return True
        for index in range(count if count < size_of(lists, part) else 0):
            if given_option(lists, row, part, index) != given_option(lists, row, parts[0], index):
                return True
    return False


# Bounds


@per_row
def _bound(ranges: Ranges, index: int, side: int, features: ndarray) -> float:
    """Return a rule's low bound for side 0, and its high one for 1."""
    column = ranges.columns[index, 1 + side]
    return ranges.fixed[index, side] if column < 0 else float(features[column])


@per_row
def _start_ranges(ranges: Ranges, picks: Picks, features: ndarray, row: int) -> None:
    bounds = picks.bounds[row]
    for column in range(len(bounds)):
        bounds[column, 0] = ranges.box[column, 0]
        bounds[column, 1] = ranges.box[column, 1]
    for index in range(len(ranges.columns)):
        column = ranges.columns[index, 0]
        bounds[column, 0] = np.maximum(bounds[column, 0], _bound(ranges, index, 0, features))
        is_total = False
        for rule in range(len(ranges.totals)):
            is_total |= ranges.totals[rule, 0] <= index < ranges.totals[rule, 1]
        if not is_total:
            bounds[column, 1] = np.minimum(bounds[column, 1], _bound(ranges, index, 1, features))


@per_row
def _narrow_to_total(
    ranges: Ranges, first: int, index: int, end: int, picks: Picks, features: ndarray, row: int
) -> None:
    """Leave a part what the earlier ones have not spent, and the later ones do not need."""
    total = room = _bound(ranges, index, 1, features)
    for earlier in range(first, index):
        room -= picks.continuous[row, ranges.columns[earlier, 0]]
    for later in range(index + 1, end):
        room -= picks.bounds[row, ranges.columns[later, 0], 0]
    bounds = picks.bounds[row, ranges.columns[index, 0]]
    if room >= bounds[0] or index > first:
        room = np.maximum(room - (end - first) * _EPSILON * abs(total), bounds[0])
    bounds[1] = np.minimum(bounds[1], room)
