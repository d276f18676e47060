"""`Learner`, which is what an algorithm provides for each policy, and the group of a run's."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from maskrl.buffers.minibatches import MinibatchSampler
from maskrl.engine.base import Minibatch
from maskrl.errors import MaskRLError, NonFiniteNetworkError
from maskrl.networks.nan_trace import non_finite_gradient
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.group import SINGLE_AGENT, PolicyGroup, place_of
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics, merge_policy_metrics
from maskrl.training.value_scale import back_up_values


class Learner(Protocol):
    """One policy's update, with the optimiser and whatever else it keeps between two."""

    def update(self, data: Any, steps: int, rng: np.random.Generator) -> Metrics:
        """Learn from a `Rollout` that began after `steps` steps.

        An offline learner has its log already, and `data` is an `EpochProgress`.
        """

    def state_dict(self) -> StateDict:
        """Copy all that an update changes outside the model, to save it or to roll it back."""

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None: ...


MakeLearner = Callable[[str, Model, StateDict], Learner]
"""Builds a learner from a policy's name, its model, and any saved state that it is about to get."""


class LearnerGroup:
    """A learner for each policy of a run that is not frozen."""

    def __init__(self, group: PolicyGroup) -> None:
        self._group = group
        self.by_name: dict[str, Learner] = {}

    def add_missing(
        self, make_learner: MakeLearner, saved: Mapping[str, StateDict] | None = None
    ) -> None:
        """Give a learner to each policy that has none yet, with its `saved` state if it has one.

        `make_learner` is not kept. It is the trainer's method, and a reference cycle would keep the
        workers of a dropped trainer running.
        """
        for name, model in self._group.trainable().items():
            if name not in self.by_name:
                state = (saved or {}).get(name, {})
                self.by_name[name] = make_learner(name, model, state)
                if state:
                    self.by_name[name].load_state_dict(state)

    def update(self, data: Mapping[str, Any], steps: int, rng: np.random.Generator) -> Metrics:
        """Update each policy that has data."""
        metrics = {}
        for name, own_data in data.items():
            try:
                with np.errstate(all="ignore"):  # What is not finite is found, and named.
                    metrics[name] = self.by_name[name].update(own_data, steps, rng)
            except MaskRLError as error:
                raise error._at(place_of(name)) from None
        return merge_policy_metrics(metrics, include_each=len(self.by_name) > 1)

    def back_up(self) -> list[Callable[[], None]]:
        """Return for each policy a function that puts it and its learner back as they are now."""
        models = self._group.trainable()
        return [_back_up(models[name], learner) for name, learner in self.by_name.items()]

    def to_checkpoint(self) -> tuple[dict[str, Any], StateDict]:
        """Return the entries and arrays that `saved_learners` reads."""
        if not self._group.is_team:
            return {}, add_prefix("learner", self.by_name[SINGLE_AGENT].state_dict())
        arrays: StateDict = {}
        for index, learner in enumerate(self.by_name.values()):
            arrays |= add_prefix(f"learner.{index}", learner.state_dict())
        return {"learners": list(self.by_name)}, arrays


def _back_up(model: Model, learner: Learner) -> Callable[[], None]:
    """Copy everything, unless the learner has a `back_up` of its own that costs less."""
    if hasattr(learner, "back_up"):
        return learner.back_up()
    weights = model.get_weights()
    # Fine-tuning rescales the value layer, which after the user's network is not among the weights.
    undo_scale = back_up_values(model)
    state = learner.state_dict()

    def roll_back() -> None:
        model.set_weights(weights)
        undo_scale()
        learner.load_state_dict(state)

    return roll_back


def saved_learners(document: Mapping[str, Any], arrays: StateDict) -> dict[str, StateDict]:
    """Return each learner's state in a saved run, by its policy's name."""
    if "learners" not in document:
        return {SINGLE_AGENT: strip_prefix("learner", arrays)}
    names = document["learners"]
    return {name: strip_prefix(f"learner.{index}", arrays) for index, name in enumerate(names)}


def check_step_is_finite(
    model: Model, batch: Minibatch, gradient_norm: float, metrics: Metrics
) -> None:
    """Name the layer at fault, if an optimiser step's loss or gradient was not finite."""
    if not math.isfinite(gradient_norm + sum(metrics.values())):
        raise non_finite_gradient(model.network, batch.inputs)


def check_weights_are_finite(model: Model, minibatches: MinibatchSampler) -> None:
    """Try the weights that the last step has left. Those that fail must not reach a checkpoint."""
    batch = minibatches.take(np.arange(1))
    model.engine.values(batch.inputs)
    log_probs = model.engine.log_probs(batch)
    dense_weights = model.network.weights[: model.network.dense_size]
    if not (np.isfinite(log_probs).all() and math.isfinite(dense_weights.sum())):
        raise NonFiniteNetworkError("The update left weights that are NaN or Inf. Lower lr.")
