"""How likely given actions are: under a policy, and under uniform random play.

A continuous part counts with its density, in its Box's own units.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maskrl.engine.base import Minibatch
from maskrl.engine.obs_batch import LegalActions, ObsBatch
from maskrl.networks.distributions import HALF_LOG_TAU
from maskrl.policy.model import Model
from maskrl.spec.actions import ActionSpec


def encode_all(spec: ActionSpec, actions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the discrete and the continuous parts of these actions, with a row for each."""
    discrete, continuous = zip(*map(spec.encode, actions), strict=True)
    return np.array(discrete, np.int64), np.array(continuous, np.float32)


def as_minibatch(model: Model, obs: ObsBatch, taken: LegalActions) -> Minibatch:
    """Return these decisions and their actions, ready for the model's engine to score."""
    inputs = model.normalizer.apply(obs.features, obs.locate)
    rows = np.arange(len(inputs))
    return Minibatch(inputs, taken.legal, rows, taken.discrete, taken.continuous, obs.rnn_states)


def policy_log_probs(model: Model, obs: ObsBatch, taken: LegalActions) -> np.ndarray:
    """Return the log-probabilities with which the policy gives these actions."""
    return model.engine.log_probs(as_minibatch(model, obs, taken)) - log_units(taken)


def uniform_log_probs(taken: LegalActions) -> np.ndarray:
    """Return the log-probabilities with which `draw_uniformly` gives these actions."""
    actions = taken.legal.actions
    rows = np.arange(len(taken.discrete))
    segments, _ = taken.legal.columns(rows)
    log_probs = -np.log(np.diff(segments[:, :-1])).sum(1)

    low, high = np.moveaxis(taken.legal.bounds_of(rows), 2, 0)
    is_free = taken.is_used & (low < high)
    widths = np.where(actions.squashed & is_free, high - low, 2)
    normal = -0.5 * taken.continuous**2 - HALF_LOG_TAU
    densities = np.where(actions.squashed | actions.ranged, -np.log(widths), normal)
    return log_probs + (densities * is_free).sum(1) - log_units(taken)


def log_units(taken: LegalActions) -> np.ndarray:
    """Return what a log-density loses when stored units become those of the Box."""
    return taken.is_used @ np.log(taken.legal.actions.scale)
