"""Keeping the weights that did best on held-out episodes, and stopping once none do better."""

import math
from collections.abc import Mapping

import numpy as np

from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model


class EarlyStopping:
    """The best epoch of one policy so far, with its weights and its scores on held-out rows.

    Between two calls of `learn` the model holds the best weights, and the latest are kept here.
    """

    def __init__(self, model: Model, patience: int | None) -> None:
        self._model = model
        self.patience = math.inf if patience is None else patience
        self.epochs = 0
        self.best_epoch = 0
        self.best_scores: np.ndarray | None = None
        """What the learner made of each held-out row then, to compare a later epoch with."""
        self._best_weights: StateDict = {}
        self._latest_weights: StateDict = {}
        self._waiting_since = 0

    @property
    def has_stalled(self) -> bool:
        return self.best_scores is not None and self.epochs >= self._waiting_since + self.patience

    def end_epoch(self, scores: np.ndarray | None, is_best: bool) -> None:
        """Count an epoch. `scores` is None if nothing is held out."""
        self.epochs += 1
        if is_best:
            self.best_epoch = self._waiting_since = self.epochs
        if is_best and scores is not None:
            self.best_scores = scores
            self._best_weights = self._model.get_parameters()

    def use_latest(self) -> None:
        """Go on from the latest weights, with the whole patience to spend.

        If the user has changed the weights since, through `Policy.module`, theirs stand.
        """
        if self._latest_weights and not self._model_has(self._best_weights):
            self.forget_best()
        if self._latest_weights:
            self._model.set_parameters(self._latest_weights)
        self._latest_weights = {}
        self._waiting_since = self.epochs

    def use_best(self) -> None:
        if self._best_weights and not self._latest_weights:
            self._latest_weights = self._model.get_parameters()
            self._model.set_parameters(self._best_weights)

    def forget_best(self) -> None:
        """Go on from the weights that the model has, as if they were the first."""
        self.best_scores = None
        self._best_weights = {}
        self._latest_weights = {}

    def _model_has(self, weights: StateDict) -> bool:
        current = self._model.get_parameters()
        return all(np.array_equal(current[name], array) for name, array in weights.items())

    def state_dict(self) -> StateDict:
        state = {
            "epochs": np.array([self.epochs, self.best_epoch, self._waiting_since]),
            **add_prefix("best", self._best_weights),
            **add_prefix("latest", self._latest_weights),
        }
        if self.best_scores is not None:
            state["best_scores"] = self.best_scores
        return state

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self.epochs, self.best_epoch, self._waiting_since = state["epochs"].tolist()
        self.best_scores = state.get("best_scores")
        self._best_weights = strip_prefix("best", state)
        self._latest_weights = strip_prefix("latest", state)
