"""`Reservoir`: a sample of a whole run's decisions, in bounded memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.policy.checkpoint import StateDict
from maskrl.spec import rows as feature_rows
from maskrl.spec.spec import PolicySpec

_MOST_ROWS = 400_000
_MOST_BYTES = 2**26
_RATE_AFTER_HALVING = 0.7
"""More than a half, so that a decision's chance to be kept grows about as its step count does."""
_MOST_WAITING = 0.02
"""New rows join the others once they are this share of them, since that copies all."""


class Decisions(NamedTuple):
    """Some decisions, with what a network is to learn of each."""

    legal: LegalSets
    features: np.ndarray
    discrete: np.ndarray
    continuous: np.ndarray
    probs: np.ndarray
    values: np.ndarray

    @classmethod
    def concatenate(cls, blocks: Sequence["Decisions"]) -> "Decisions":
        legal, features, *others = zip(*blocks, strict=True)
        joined = LegalSets.concatenate(legal), feature_rows.concatenate(features)
        return cls(*joined, *map(np.concatenate, others))

    def take(self, rows: np.ndarray) -> "Decisions":
        return Decisions(self.legal.take(rows), *(array[rows] for array in self[1:]))


class Reservoir:
    """A random share of all decisions so far. When it is full, half of them go."""

    def __init__(self, spec: PolicySpec) -> None:
        self.kept: Decisions | None = None
        """Its arrays are replaced and never changed, so a back-up need not copy them."""
        self._actions = spec.actions
        self._waiting: list[Decisions] = []
        self._rate = 1.0

    def draw_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Say which of so many new decisions are to be added."""
        return np.flatnonzero(rng.random(count) < self._rate)

    def add(self, decisions: Decisions, rng: np.random.Generator) -> None:
        self._waiting.append(decisions)
        size = 0 if self.kept is None else len(self.kept.values)
        if sum(len(block.values) for block in self._waiting) < _MOST_WAITING * size:
            return
        kept = Decisions.concatenate(([self.kept] if self.kept else []) + self._waiting)
        self._waiting = []
        size = len(kept.values)
        if size > _MOST_ROWS or sum(array.nbytes for array in kept[1:]) > _MOST_BYTES:
            kept = kept.take(np.sort(rng.permutation(size)[: size // 2 + 1]))
            self._rate *= _RATE_AFTER_HALVING
        self.kept = kept

    def state_dict(self) -> StateDict:
        """Return the state, but for the few rows that are waiting."""
        state = {"rate": np.array(self._rate), "width": np.array(self._actions.width)}
        if self.kept is None:
            return state
        legal = self.kept.legal
        state |= dict(zip(Decisions._fields[1:], self.kept[1:], strict=True))
        state |= {"starts": legal.starts, "counts": legal.counts, "words": legal.words}
        return state if legal.bounds is None else state | {"bounds": legal.bounds}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """It starts anew if the run goes on with other numbers of rows."""
        self.kept = None
        self._waiting = []
        self._rate = 1.0
        if "values" in state and state["width"] == self._actions.width:
            sets = state["starts"], state["counts"], state["words"], state.get("bounds")
            arrays = (state[name] for name in Decisions._fields[1:])
            self.kept = Decisions(LegalSets.from_arrays(self._actions, *sets), *arrays)
            self._rate = state["rate"].item()
