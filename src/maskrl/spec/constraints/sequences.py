"""What the rules on a sequence of tokens allow: an automaton, an end token, no repeats."""

from dataclasses import dataclass

import numpy as np

from maskrl.errors import RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import DecodingState, Narrow
from maskrl.spec.spaces import describe, numeric


@dataclass(frozen=True)
class TokenSpan:
    """Choices over one vocabulary, in the order in which they are picked."""

    name: str
    parts: list[int]
    start: int
    size: int

    @classmethod
    def of(cls, actions: ActionSpec, parts: list[int], name: str) -> "TokenSpan":
        vocabularies = {(int(actions.starts[x]), int(actions.sizes[x])) for x in parts}
        if len(vocabularies) != 1:
            raise RuleError(
                f"{name} is not a sequence over one vocabulary, such as MultiDiscrete([V] * L). "
                "Name one with the rule's part=."
            )
        return cls(name, parts, *vocabularies.pop())

    def option(self, token: object) -> int:
        if token not in range(self.start, self.start + self.size):
            raise RuleError(f"The token {token!r} is not a value of {self.name}. Give one that is.")
        return int(token) - self.start  # type: ignore[call-overload]


class DFAConstraint:
    """An automaton, an end token, or both. The end token leads to one more state: finished."""

    def __init__(
        self, sentence: TokenSpan, automaton: rules.Automaton | None, end: rules.EndToken | None
    ) -> None:
        self.sentence = sentence
        self._position = {part: position for position, part in enumerate(sentence.parts)}
        if automaton is None:
            table, accept = np.zeros((1, sentence.size), np.int64), np.ones(1, bool)
        else:
            table, accept = _checked(automaton, sentence)
        # Two more states: finished, and last of all dead, which -1 then indexes by itself.
        self.finished = len(table)
        self.accept = np.append(accept, [end is not None, False])
        self.table = np.vstack([table, np.full((2, sentence.size), -1)])
        self.pad = 0
        if end is not None:
            token = sentence.option(end.token)
            self.pad = token if end.pad is None else sentence.option(end.pad)
            may_end = accept | self.accept[table[:, token]]
            self.table[:, self.pad] = -1
            self.table[: len(table), token] = np.where(may_end, self.finished, -1)
            self.table[self.finished, self.pad] = self.finished
            self.accept[: len(table)] &= not end.required

        # Looking ahead needs only classes of tokens that act alike, and those are usually few.
        self._by_class, classes = np.unique(self.table, axis=1, return_inverse=True)
        self._sorted = np.argsort(classes.ravel(), kind="stable")
        self._class_starts = np.searchsorted(
            classes.ravel()[self._sorted], range(classes.max() + 1)
        )
        free = [np.ones((1, sentence.size), bool)] * len(sentence.parts)
        if not self._viable(free)[0][0, 0]:
            raise RuleError(
                f"The automaton accepts no sentence of length {len(sentence.parts)} for "
                f"{sentence.name}. Check its transitions and accepting states, or allow shorter "
                "sentences with rules.EndToken."
            )

    def __call__(self, decoding: DecodingState) -> Narrow:
        parts, rows = self.sentence.parts, np.arange(decoding.size)[:, None]
        viable = self._viable([decoding.options(part) for part in parts])
        states = np.zeros(decoding.size, np.int64)

        def narrow(part: int) -> None:
            position = self._position.get(part)
            if position is None:
                return
            if position:
                states[:] = self.table[states, decoding.discrete[:, parts[position - 1]]]
            options, finished = decoding.options(part), states == self.finished
            options[finished, self.pad] = True
            options &= viable[position + 1][rows, self.table[states]]
            decoding.settled[:, part] |= finished

        return narrow

    def _viable(self, masks: list[np.ndarray]) -> list[np.ndarray]:
        """For each position and one more: (rows, states), true where acceptance is in reach."""
        viable = [np.tile(self.accept, (len(masks[0]), 1))]
        for mask in reversed(masks):
            classes = np.logical_or.reduceat(mask[:, self._sorted], self._class_starts, axis=1)
            viable.append((viable[-1][:, self._by_class] & classes[:, None]).any(2))
            viable[-1][:, self.finished] = self.accept[self.finished]  # Padding is always legal.
        return viable[::-1]


class AllDifferent:
    """No repeats. Unless the sequence can end early, it leaves each later position a value."""

    def __init__(self, sentence: TokenSpan, can_end: bool) -> None:
        self.parts, self.looks_ahead = sentence.parts, not can_end
        self._position = {part: position for position, part in enumerate(sentence.parts)}
        if len(sentence.parts) > sentence.size and not can_end:
            raise RuleError(
                f"NoRepeat cannot fill the {len(sentence.parts)} positions of {sentence.name} "
                f"from {sentence.size} values. Shorten it, or add rules.EndToken."
            )

    def __call__(self, decoding: DecodingState) -> Narrow:
        masks = np.stack([decoding.options(part) for part in self.parts], 1)
        free, rows = np.ones_like(masks[:, 0]), np.arange(decoding.size)
        # Where all positions share one mask, no value is better kept for later than another.
        uneven = np.flatnonzero((masks != masks[:, :1]).any((1, 2)) & self.looks_ahead)

        def narrow(part: int) -> None:
            position = self._position.get(part)
            if position is None:
                return
            if position:
                free[rows, decoding.discrete[:, self.parts[position - 1]]] = False
            options = decoding.options(part)
            options &= free | decoding.settled[:, part, None]
            if len(uneven):
                later = masks[uneven, position + 1 :] & free[uneven, None]
                # If the i-th scarcest position has over i values, any one value can be spared.
                tight = (np.sort(later.sum(2)) <= np.arange(1, later.shape[1] + 1)).any(1)
                for row, wanted in zip(uneven[tight], later[tight], strict=True):
                    options[row] &= _can_be_spared(wanted)

        return narrow


def _can_be_spared(wanted: np.ndarray) -> np.ndarray:
    """The values without which every row of `wanted` can still get a value of its own."""
    holder: dict[int, int] = {}

    def assign(position: int, tried: set[int]) -> bool:
        values = sorted(np.flatnonzero(wanted[position]).tolist(), key=holder.__contains__)
        for value in values:
            if value not in tried:
                tried.add(value)
                if value not in holder or assign(holder[value], tried):
                    holder[value] = position
                    return True
        return False

    if not all(assign(position, set()) for position in range(len(wanted))):
        return np.zeros(wanted.shape[1], bool)
    # A held value is spare if its holder can move to a spare one.
    held, holders = list(holder), list(holder.values())
    spare = np.ones(wanted.shape[1], bool)
    spare[held] = False
    while (freed := (wanted[holders] & spare).any(1) & ~spare[held]).any():
        spare[held] |= freed
    return spare


def _checked(automaton: rules.Automaton, sentence: TokenSpan) -> tuple[np.ndarray, np.ndarray]:
    table = numeric(automaton.transitions)
    if table is None or table.ndim != 2 or table.shape[1] != sentence.size or not len(table):
        given_as = describe(automaton.transitions if table is None else table)
        raise RuleError(
            f"The automaton's transitions are {given_as}, but "
            f"{sentence.name} needs the shape (states, {sentence.size}): a column for every token."
        )
    states = range(len(table))
    given = automaton.accept
    accept = numeric(list(given) if isinstance(given, set | frozenset) else given)
    is_list = accept is not None and accept.ndim == 1 and accept.dtype != bool
    if accept is None or not (
        is_list and np.isin(accept, states).all() and np.isin(table, [-1, *states]).all()
    ):
        raise RuleError(
            f"The automaton for {sentence.name} has states 0 to {len(table) - 1}. Each transition "
            "must be one of those or -1, and accept a list of those."
        )
    return table.astype(np.int64), np.isin(states, accept)
