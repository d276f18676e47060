"""What every new policy takes from its log before it learns: statistics, and options never seen."""

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.policy.model import Model
from maskrl.policy.unseen import hold_down
from maskrl.training.odd_values import OddValueWarnings

MIN_VARIANCE = 1e-12


class LogStatistics:
    """One pass over a log's windows, which leaves its statistics in a new model."""

    def __init__(self, model: Model, gamma: float, warn_of: OddValueWarnings) -> None:
        self._model = model
        self._gamma = gamma
        self._warn_of = warn_of
        self._times_legal = np.zeros(model.spec.actions.width, np.int64)

    def add(self, window: Rollout) -> Rollout:
        """Count a window, and pass it on."""
        self._warn_of.first_rollout(self._model, window, self._gamma)
        window.legal.tally(len(window), self._times_legal)
        self._warn_of.features(self._model.normalizer.update(window.features), window.locate)
        return window

    def finish(self) -> None:
        """End the pass, and hold down the options that were never legal."""
        model = self._model
        self._warn_of.unseen_features(model.normalizer)
        self._unscale_constant_features()
        unseen = hold_down(model, self._times_legal > 0)
        if unseen and not model.spec.structure.rules:  # A rule may well forbid an option for good.
            self._warn_of.unseen_options(model.spec.actions, unseen)

    def _unscale_constant_features(self) -> None:
        """Give a variance of 1 to the features that never varied in the log.

        They would otherwise be magnified without limit once they do.
        """
        state = self._model.normalizer.state_dict()
        for name, values in state.items():
            if name.endswith("variance"):
                values[values < MIN_VARIANCE] = 1.0
        self._model.normalizer.load_state_dict(state)
