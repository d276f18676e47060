"""The constraints on a sequence of tokens: an automaton, an end token, no repeats."""

from dataclasses import dataclass

import numpy as np

from maskrl.errors import RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import Constraint, DecodingState, Narrow
from maskrl.spec.spaces import describe, numeric


@dataclass(frozen=True)
class TokenSpan:
    """Discrete parts over one vocabulary, in the order in which they are picked."""

    name: str
    parts: tuple[int, ...]
    start: int
    """The first token's value."""
    size: int
    """The number of tokens in the vocabulary."""

    @classmethod
    def of(cls, actions: ActionSpec, parts: list[int]) -> "TokenSpan":
        """Return the span of these parts, which have to share a vocabulary."""
        name = actions.name_of(parts)
        vocabularies = {(int(actions.starts[x]), int(actions.sizes[x])) for x in parts}
        if len(vocabularies) != 1:
            raise RuleError(
                f"{name} is not a sequence over one vocabulary, such as MultiDiscrete([V] * L). "
                "Name one with the rule's part=."
            )
        start, size = vocabularies.pop()
        return cls(name=name, parts=tuple(parts), start=start, size=size)

    def option(self, token: int) -> int:
        """Return a token's option, counted from 0."""
        if token not in range(self.start, self.start + self.size):
            raise RuleError(f"The token {token!r} is not a value of {self.name}. Give one that is.")
        return int(token) - self.start


class DFAConstraint(Constraint):
    """An `Automaton` rule, an `EndToken` rule or both, as one deterministic finite automaton.

    It allows the tokens from which an accepting state is still in reach. It has two states more
    than the user's: finished, to which the end token leads, and last of all dead, which a
    transition of -1 indexes by itself.
    """

    def __init__(
        self, span: TokenSpan, automaton: rules.Automaton | None, end: rules.EndToken | None
    ) -> None:
        self.compiled_from = [rule for rule in (automaton, end) if rule is not None]
        self.parts = span.parts
        self._positions = {part: position for position, part in enumerate(span.parts)}
        if automaton is None:  # One state, which accepts everything.
            transitions = np.zeros((1, span.size), np.int64)
            accept = np.ones(1, bool)
        else:
            transitions, accept = _checked_automaton(automaton, span)

        state_count = len(transitions)
        self.finished = state_count
        """The state after the end token."""
        self.accept = np.append(accept, [end is not None, False])
        """Whether a sequence may stop in each state."""
        self.transitions = np.vstack([transitions, np.full((2, span.size), -1)])
        """The next state, by (state, token)."""
        self.pad = 0
        """The option that follows the end token."""
        if end is not None:
            end_option = span.option(end.token)
            self.pad = end_option if end.pad is None else span.option(end.pad)
            may_end = accept | self.accept[transitions[:, end_option]]
            self.transitions[:, self.pad] = -1
            self.transitions[:state_count, end_option] = np.where(may_end, self.finished, -1)
            self.transitions[self.finished, self.pad] = self.finished
            if end.required:
                self.accept[:state_count] = False

        # Looking ahead needs only classes of tokens that act alike, and those are usually few.
        self.class_transitions, classes = np.unique(self.transitions, axis=1, return_inverse=True)
        classes = self.classes = classes.ravel()
        self._tokens_by_class = np.argsort(classes, kind="stable")
        sorted_classes = classes[self._tokens_by_class]
        self._class_starts = np.searchsorted(sorted_classes, range(classes.max() + 1))

        all_legal = [np.ones((1, span.size), bool)] * len(span.parts)
        self.viable_unmasked = np.concatenate(self._viable_states(all_legal))
        """By (position, state): whether acceptance is in reach if no mask interferes."""
        if not self.viable_unmasked[0, 0]:
            raise RuleError(
                f"The automaton accepts no sentence of length {len(span.parts)} for "
                f"{span.name}. Check its transitions and accepting states, or allow shorter "
                "sentences with rules.EndToken."
            )

    def start(self, decoding: DecodingState) -> Narrow:
        parts = self.parts
        rows = np.arange(decoding.size)[:, None]
        viable = self._viable_states([decoding.options(part) for part in parts])
        states = np.zeros(decoding.size, np.int64)

        def narrow(part: int) -> None:
            position = self._positions.get(part)
            if position is None:
                return
            if position:
                states[:] = self.transitions[states, decoding.discrete[:, parts[position - 1]]]
            is_finished = states == self.finished
            options = decoding.options(part)
            options[is_finished, self.pad] = True
            options &= viable[position + 1][rows, self.transitions[states]]
            decoding.settled[:, part] |= is_finished

        return narrow

    def _viable_states(self, masks: list[np.ndarray]) -> list[np.ndarray]:
        """Return the states from which acceptance is in reach under each position's mask.

        There is an array of (rows, states) for each position, and one for the end.
        """
        viable = [np.tile(self.accept, (len(masks[0]), 1))]
        for mask in reversed(masks):
            by_class = mask[:, self._tokens_by_class]
            legal_classes = np.logical_or.reduceat(by_class, self._class_starts, axis=1)
            leads_to_viable = viable[-1][:, self.class_transitions]  # (rows, states, classes)
            is_viable = (leads_to_viable & legal_classes[:, None]).any(2)
            is_viable[:, self.finished] = self.accept[self.finished]  # Padding is always legal.
            viable.append(is_viable)
        return viable[::-1]


def _checked_automaton(
    automaton: rules.Automaton, span: TokenSpan
) -> tuple[np.ndarray, np.ndarray]:
    """Return an automaton's transitions, and whether each state accepts."""
    transitions = numeric(automaton.transitions)
    if transitions is None or transitions.shape[1:] != (span.size,) or not len(transitions):
        shown = describe(automaton.transitions if transitions is None else transitions)
        raise RuleError(
            f"The automaton's transitions are {shown}, but "
            f"{span.name} needs the shape (states, {span.size}): a column for every token."
        )
    states = range(len(transitions))
    is_set = isinstance(automaton.accept, set | frozenset)
    accepting = numeric(list(automaton.accept) if is_set else automaton.accept)
    if (
        accepting is None
        or accepting.ndim != 1
        or accepting.dtype == bool
        or not np.isin(accepting, states).all()
        or not np.isin(transitions, [-1, *states]).all()
    ):
        raise RuleError(
            f"The automaton for {span.name} has states 0 to {len(states) - 1}. Each transition "
            "must be one of those or -1, and accept a list of those."
        )
    return transitions.astype(np.int64), np.isin(states, accepting)


class NoRepeatConstraint(Constraint):
    """A `NoRepeat` rule: it allows the values that have not been picked yet."""

    def __init__(self, rule: rules.NoRepeat, span: TokenSpan, can_end: bool) -> None:
        if len(span.parts) > span.size and not can_end:
            raise RuleError(
                f"NoRepeat cannot fill the {len(span.parts)} positions of {span.name} "
                f"from {span.size} values. Shorten it, or add rules.EndToken."
            )
        self.compiled_from = [rule]
        self.parts = span.parts
        self.looks_ahead = not can_end
        """Whether it leaves each later position a value. A sequence that can end needs none."""
        self._positions = {part: position for position, part in enumerate(span.parts)}

    def start(self, decoding: DecodingState) -> Narrow:
        masks = np.stack([decoding.options(part) for part in self.parts], 1)
        is_free = np.ones_like(masks[:, 0])
        rows = np.arange(decoding.size)
        # Where all positions share one mask, no value is better kept for later than another.
        uneven_rows = np.flatnonzero((masks != masks[:, :1]).any((1, 2)) & self.looks_ahead)

        def narrow(part: int) -> None:
            position = self._positions.get(part)
            if position is None:
                return
            if position:
                is_free[rows, decoding.discrete[:, self.parts[position - 1]]] = False
            options = decoding.options(part)
            options &= is_free | decoding.settled[:, part, None]
            if len(uneven_rows):
                later = masks[uneven_rows, position + 1 :] & is_free[uneven_rows, None]
                # If the i-th scarcest position has over i values, any one value can be spared.
                is_tight = (np.sort(later.sum(2)) <= np.arange(1, later.shape[1] + 1)).any(1)
                for row, allowed in zip(uneven_rows[is_tight], later[is_tight], strict=True):
                    options[row] &= _can_be_spared(allowed)

        return narrow


def _can_be_spared(allowed: np.ndarray) -> np.ndarray:
    """Return whether, without each value, every position can still get a value of its own.

    `allowed` is (positions, values). This is bipartite matching by augmenting paths.
    """
    position_of: dict[int, int] = {}

    def assign(position: int, tried: set[int]) -> bool:
        values = np.flatnonzero(allowed[position]).tolist()
        for value in sorted(values, key=position_of.__contains__):  # Unmatched values first.
            if value not in tried:
                tried.add(value)
                if value not in position_of or assign(position_of[value], tried):
                    position_of[value] = position
                    return True
        return False

    if not all(assign(position, set()) for position in range(len(allowed))):
        return np.zeros(allowed.shape[1], bool)

    # A matched value is spare if its position can move to a spare one.
    matched = list(position_of)
    positions = list(position_of.values())
    is_spare = np.ones(allowed.shape[1], bool)
    is_spare[matched] = False
    while True:
        is_freed = (allowed[positions] & is_spare).any(1) & ~is_spare[matched]
        if not is_freed.any():
            return is_spare
        is_spare[matched] |= is_freed
