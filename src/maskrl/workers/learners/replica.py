"""What runs in every learner but the trainer: copies of the models, and nothing else.

A replica has no optimiser and no statistics. It gets the trainer's weights anew with each task, so
there is no state in which it could drift from the trainer.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from maskrl.engine.base import Loss, LossDerivative, Minibatch
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import RNNStates
from maskrl.engine.threads import training_threads
from maskrl.policy.model import Model
from maskrl.workers.learners.collectives import Collectives, ConnectionLost, Rendezvous
from maskrl.workers.learners.model_sync import ModelChanges

_PATIENCE_SECONDS = 24 * 3600
"""How long a replica waits for the others. It is the trainer that decides when one is lost."""


class GradientShard(NamedTuple):
    """One learner's rows of a minibatch, with all that their loss needs."""

    batch: Minibatch
    """Its `legal` is the arrays of a `LegalSets`, so that the action space need not be sent."""
    targets: np.ndarray
    loss: Loss
    derivative: LossDerivative | None
    share: float
    """These rows' share of the minibatch."""

    @classmethod
    def of(
        cls,
        part: Minibatch,
        targets: np.ndarray,
        loss: Loss,
        derivative: LossDerivative | None,
        share: float,
    ) -> "GradientShard":
        """Cut a part of a minibatch loose from its rollout's legal sets and targets."""
        legal = part.legal.take(part.rows)
        arrays: Any = legal.starts, legal.counts, legal.words, legal.bounds
        batch = part._replace(legal=arrays, rows=np.arange(len(part.rows)))
        return cls(batch, targets.take(part.rows, 0), loss, derivative, share)

    def compute(self, model: Model) -> dict[str, float]:
        """Put these rows' share of the gradient in the model's. Returns the loss's metrics."""
        arrays: Any = self.batch.legal
        batch = self.batch._replace(legal=LegalSets.from_arrays(model.spec.actions, *arrays))
        metrics = model.engine.backpropagate(batch, self.targets, self.loss, self.derivative)
        model.network.gradients.mul_(self.share)
        return metrics


class ValueShard(NamedTuple):
    """One learner's rows for the critic to read."""

    inputs: np.ndarray
    rnn_states: RNNStates

    def compute(self, model: Model) -> np.ndarray:
        return model.engine.values(self.inputs, self.rnn_states)


class Task(NamedTuple):
    """One request to a replica."""

    changes: ModelChanges
    shard: GradientShard | ValueShard | None
    """None if there are fewer rows than learners. The replica still joins the collectives."""
    sums_gradients: bool


class Replica:
    """A learner that computes the shards which the trainer sends it."""

    _collectives: Collectives

    def __init__(self, rank: int, device: str, threads: int) -> None:
        self._rank = rank
        self._device = torch.device(device)
        self._threads = threads
        self._models: dict[int, Model] = {}
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def run(self, request: Rendezvous | Task) -> Any:
        if isinstance(request, Task):
            try:
                return self._compute(request)
            except ConnectionLost as loss:  # No failure of this learner, so it is a plain reply.
                return loss
        store = request.open_store()
        self._collectives = Collectives(request, store, self._rank, self._device, _PATIENCE_SECONDS)
        return None

    def steps(self) -> int:
        """A replica reports no progress, since the trainer times each whole task."""
        return 0

    def close(self) -> None:
        """There is nothing to close that ending the process does not."""

    def _compute(self, task: Task) -> Any:
        model = task.changes.apply(self._models, self._device)
        network = model.network
        self._collectives.broadcast(network.weights)
        if task.sums_gradients:
            network.gradients.zero_()

        result = None
        if task.shard is not None:
            with training_threads([model.engine], self._threads), np.errstate(all="ignore"):
                result = task.shard.compute(model)

        if task.sums_gradients:
            self._collectives.sum(network.gradients)
        return result
