"""From decisions that have been read to actions, or to the score of a given action.

`Policy`, training and evaluation all act through here.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.torch_engine import ActionSample, Minibatch, RNNStates
from maskrl.errors import Locate, MaskRLError, NonFiniteNetworkError
from maskrl.policy.model import Model
from maskrl.spec.constraints.decoding import DecodingState
from maskrl.spec.spec import PolicySpec


class ObsBatch(NamedTuple):
    """Decisions as `spec` has read them, with their values not yet checked."""

    spec: PolicySpec
    features: np.ndarray
    flat_mask: np.ndarray
    observations: Sequence[Any]
    """As the environment gave them, for rule functions."""
    repair: Callable[[np.ndarray], None]
    locate: Locate
    rnn_states: RNNStates = None

    def take(self, rows: Sequence[int]) -> "ObsBatch":
        return self._replace(
            features=self.features[rows],
            flat_mask=self.flat_mask[rows],
            observations=[self.observations[row] for row in rows] if self.observations else (),
            locate=lambda row: self.locate(rows[row]),
            rnn_states=None if self.rnn_states is None else self.rnn_states[rows],
        )

    def decoding(self) -> tuple[DecodingState, int]:
        """(a walk over these decisions, how many had an empty mask that was mended)."""
        spec = self.spec
        refused = spec.mask_validator.invalid_rows(self.flat_mask)
        for row in refused:
            try:
                self.repair(self.flat_mask[row])
            except MaskRLError as error:
                raise error._at(self.locate(row)) from None
        parts = spec.actions, spec.order, spec.constraints
        return DecodingState(
            *parts, self.features, self.flat_mask, self.observations, self.locate
        ), len(refused)


def choose(
    model: Model, obs_batch: ObsBatch, legal: LegalSets, noise: np.ndarray | None
) -> tuple[ActionSample, int]:
    """Pick actions, and add to `legal` what they were picked under.

    Also returns how many of the decisions had an empty mask.
    """
    if model.one_step is not None and not obs_batch.spec.constraints:
        drawn = model.one_step.choose(obs_batch.features, obs_batch.flat_mask, legal, noise)
        if drawn is not None:
            return drawn, 0
    inputs = model.normalizer.apply(obs_batch.features, obs_batch.locate)
    try:
        if model.walks(obs_batch.spec):
            decoding, empty = obs_batch.decoding()
            return model.reference.choose_in_turn(
                inputs, decoding, legal, noise, obs_batch.rnn_states
            ), empty
        empty = legal.admit(obs_batch.flat_mask, obs_batch.repair, obs_batch.locate)
        return model.engine.choose(inputs, legal, noise, obs_batch.rnn_states), empty
    except NonFiniteNetworkError as error:
        raise error._at(obs_batch.locate(error._row)) from None


def log_prob(model: Model, obs_batch: ObsBatch, action: Any) -> float:
    """Of one action in one decision, with numbers in their Box's own units."""
    actions, engine = obs_batch.spec.actions, model.engine
    inputs, legal = model.normalizer.apply(obs_batch.features), LegalSets(actions, 1)
    discrete, continuous = actions.encode(action)
    scales = actions.scale
    if model.walks(obs_batch.spec):
        decoding, _ = obs_batch.decoding()
        if decoding.follow(discrete, continuous) is not None:
            return -math.inf
        legal.add(decoding)
        (discrete,), (continuous,), engine = decoding.discrete, decoding.continuous, model.reference
        scales = scales[~decoding.unused[0, actions.discrete_count :]]
    else:
        legal.admit(obs_batch.flat_mask, obs_batch.repair, obs_batch.locate)
        if (discrete < 0).any():
            return -math.inf
    batch = Minibatch(
        inputs, legal, np.arange(1), discrete[None], continuous[None], obs_batch.rnn_states
    )
    return float(engine.log_probs(batch)[0] - np.log(scales).sum())


def probs(model: Model, obs_batch: ObsBatch) -> np.ndarray:
    """For parts that do not depend on each other."""
    inputs = model.normalizer.apply(obs_batch.features, obs_batch.locate)
    legal = LegalSets(obs_batch.spec.actions, len(inputs))
    if model.walks(obs_batch.spec):
        decoding, _ = obs_batch.decoding()
        next(iter(decoding))
        legal.add(decoding)
    else:
        legal.admit(obs_batch.flat_mask, obs_batch.repair, obs_batch.locate)
    return model.engine.probs(inputs, legal)
