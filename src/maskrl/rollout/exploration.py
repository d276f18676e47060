"""Epsilon-greedy acting, with which Q-learning explores."""

import numpy as np

from maskrl.engine.base import ActionSample
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import ObsBatch
from maskrl.policy.model import Model
from maskrl.policy.scripted import draw_uniformly


def act_epsilon_greedily(
    model: Model, obs: ObsBatch, rng: np.random.Generator, legal: LegalSets
) -> ActionSample:
    """Pick the greedy action, or with probability `model.epsilon` a random legal one.

    The log-probabilities are the greedy policy's: 0, or -inf for any other action. What the actions
    were picked from is appended to `legal`, and `obs` is left with its masks repaired.
    """
    count = len(obs.features)
    explorers = np.flatnonzero(rng.random(count) < model.epsilon)
    if obs.spec.constraints:  # What is legal for a part then depends on the action.
        sample = model.engine.sample(obs, None)
        greedy = sample.discrete.copy()
        if len(explorers):
            sample.discrete[explorers], _ = draw_uniformly(obs.take(explorers.tolist()), rng)
        obs.follow(sample.discrete, sample.continuous, legal)
    else:
        sample = model.engine.sample(obs, None, legal)
        greedy = sample.discrete.copy()
        if len(explorers):
            sample.discrete[explorers] = legal.draw_options(legal.rows - count + explorers, rng)
    sample.log_probs[:] = np.where((sample.discrete == greedy).all(1), 0, -np.inf)
    return sample
