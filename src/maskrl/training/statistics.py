"""What an update keeps track of beside the weights: observations, and actions used."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from maskrl.buffers.minibatches import MinibatchSampler
from maskrl.buffers.rollout import Rollout
from maskrl.kernels.legal_sets import add_up
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics
from maskrl.spec.actions import ActionSpec
from maskrl.training.odd_values import OddValueWarnings


@contextmanager
def updating_obs_statistics(
    model: Model,
    rollout: Rollout,
    minibatches_of: Callable[[Rollout], MinibatchSampler],
    warn_of: OddValueWarnings,
) -> Iterator[Rollout]:
    """Keep the observation statistics still during an update, so that ratios start at exactly 1.

    The rollout is added to them afterwards. The first rollout of a run was collected without any:
    it is added beforehand, and scored again by the policy, which is still nearly uniform.
    """
    normalizer = model.normalizer
    if not normalizer.is_unfitted:
        yield rollout
        warn_of.features(normalizer.update(rollout.features), rollout.locate)
        return
    warn_of.features(normalizer.update(rollout.features), rollout.locate)
    warn_of.unseen_features(normalizer)
    yield replace(rollout, log_probs=minibatches_of(rollout).log_probs(model.engine))


def update_obs_statistics(
    model: Model, rollout: Rollout, warn_of: OddValueWarnings, gamma: float
) -> None:
    """Add a rollout to the statistics at once, for a learner that has no ratios."""
    normalizer = model.normalizer
    is_first = normalizer.is_unfitted
    warn_of.features(normalizer.update(rollout.features), rollout.locate)
    if is_first:
        warn_of.unseen_features(normalizer)
    warn_of.first_rollout(model, rollout, gamma)


class OptionCounts:
    """How often each option has been legal in a run, and how often chosen, for `maskrl report`."""

    def __init__(self, actions: ActionSpec) -> None:
        self._counts = np.zeros((2, actions.width), np.int64)

    def add(self, rollout: Rollout) -> Metrics:
        """Count a rollout. Returns the most entropy that its masks allow, if that is finite."""
        actions = rollout.legal.actions
        legal, chosen = self._counts
        max_entropy = rollout.legal.tally(len(rollout), legal)
        add_up((rollout.discrete + actions.offsets[:-1]).ravel().astype(np.uint32), chosen)
        return {} if actions.continuous_count else {"max_entropy": max_entropy}

    def state_dict(self) -> StateDict:
        return {"usage": self._counts.copy()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Counts start anew if a run is resumed with another number of candidates."""
        if "usage" in state and state["usage"].shape == self._counts.shape:
            self._counts = state["usage"].copy()
