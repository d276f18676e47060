"""From decisions that have been read to actions, or to the score of a given action.

`Policy`, training and evaluation all act through here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskrl.errors import Locate, MaskRLError, NonFiniteNetworkError
from maskrl.policy.engine import Batch, Drawn, States
from maskrl.policy.legal import LegalSets
from maskrl.policy.model import Model
from maskrl.spec.spec import Spec
from maskrl.spec.walk import Walk


class Situation(NamedTuple):
    """Decisions as `spec` has read them, with their values not yet checked."""

    spec: Spec
    features: np.ndarray
    flags: np.ndarray
    observations: Sequence[Any]
    """As the environment gave them, for rule functions."""
    mend: Callable[[np.ndarray], None]
    locate: Locate
    states: States = None

    def take(self, rows: Sequence[int]) -> "Situation":
        return self._replace(
            features=self.features[rows],
            flags=self.flags[rows],
            observations=[self.observations[row] for row in rows] if self.observations else (),
            locate=lambda row: self.locate(rows[row]),
            states=None if self.states is None else self.states[rows],
        )

    def walk(self) -> tuple[Walk, int]:
        """(a walk over these decisions, how many had an empty mask that was mended)."""
        spec = self.spec
        refused = spec.guard.refused_rows(self.flags)
        for row in refused:
            try:
                self.mend(self.flags[row])
            except MaskRLError as error:
                raise error._at(self.locate(row)) from None
        parts = spec.actions, spec.plan.order, spec.narrowers
        return Walk(*parts, self.features, self.flags, self.observations, self.locate), len(refused)


def choose(
    model: Model, now: Situation, legal: LegalSets, noise: np.ndarray | None
) -> tuple[Drawn, int]:
    """Pick actions, and add to `legal` what they were picked under.

    Also returns how many of the decisions had an empty mask.
    """
    if model.one_step is not None and not now.spec.narrowers:
        drawn = model.one_step.choose(now.features, now.flags, legal, noise)
        if drawn is not None:
            return drawn, 0
    inputs = model.normalizer.apply(now.features, now.locate)
    try:
        if model.walks(now.spec):
            walk, empty = now.walk()
            return model.reference.choose_in_turn(inputs, walk, legal, noise, now.states), empty
        empty = legal.admit(now.flags, now.mend, now.locate)
        return model.engine.choose(inputs, legal, noise, now.states), empty
    except NonFiniteNetworkError as error:
        raise error._at(now.locate(error._row)) from None


def log_prob(model: Model, now: Situation, action: Any) -> float:
    """Of one action in one decision, with numbers in their Box's own units."""
    actions, engine = now.spec.actions, model.engine
    inputs, legal = model.normalizer.apply(now.features), LegalSets(actions, 1)
    choices, numbers = actions.encode(action)
    scales = actions.scale
    if model.walks(now.spec):
        walk, _ = now.walk()
        if walk.follow(choices, numbers) is not None:
            return -math.inf
        legal.add(walk)
        (choices,), (numbers,), engine = walk.choices, walk.numbers, model.reference
        scales = scales[~walk.unused[0, actions.choice_count :]]
    else:
        legal.admit(now.flags, now.mend, now.locate)
        if (choices < 0).any():
            return -math.inf
    batch = Batch(inputs, legal, np.arange(1), choices[None], numbers[None], now.states)
    return float(engine.log_probs(batch)[0] - np.log(scales).sum())


def probs(model: Model, now: Situation) -> np.ndarray:
    """For parts that do not depend on each other."""
    inputs = model.normalizer.apply(now.features, now.locate)
    legal = LegalSets(now.spec.actions, len(inputs))
    if model.walks(now.spec):
        walk, _ = now.walk()
        next(iter(walk))
        legal.add(walk)
    else:
        legal.admit(now.flags, now.mend, now.locate)
    return model.engine.probs(inputs, legal)
