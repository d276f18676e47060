"""Data-parallel updates: `learners=N` cuts each minibatch into N shards, one for each process.

For each minibatch, the trainer broadcasts its weights, every learner backpropagates its shard, and
the gradients are summed in the trainer. All else happens there alone: statistics, the optimiser,
early stopping, rollback and saving. So none of it can get out of step, and the result is that of
one learner up to the order of the sum.
"""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from maskrl.engine.base import Loss, LossDerivative, Minibatch
from maskrl.engine.obs_batch import RNNStates
from maskrl.errors import SettingsError
from maskrl.policy.model import Model, usable_device
from maskrl.report.metrics import Metrics
from maskrl.training.settings import Settings
from maskrl.validation import whole_number
from maskrl.workers.learners.model_sync import ModelSync, check_can_be_sent, dumps_for_learner
from maskrl.workers.learners.pool import LearnerConfig, ReplicaPool
from maskrl.workers.learners.replica import (
    GradientShard,
    Task,
    ValueShard,
)
from maskrl.workers.ray_backend import check_address

Result = TypeVar("Result")

_LEAST_VALUE_ROWS = 256
"""With fewer rows for each learner, the critic reads them sooner than its weights are sent."""
_SLOW_UPDATES = 5
"""After this many updates in a row that one learner would have made sooner, the user is told."""


class Compute:
    """Where a learner has its heavy work done. This one does it in the trainer's own process."""

    threads: int | None = None
    """How many threads the trainer takes, if the learners have to share the cores."""

    def backpropagate(
        self,
        model: Model,
        batch: Minibatch,
        targets: np.ndarray,
        loss: Loss,
        derivative: LossDerivative | None = None,
    ) -> Metrics:
        """Do as `Engine.backpropagate`. The loss must be a pure function that can be pickled."""
        return model.engine.backpropagate(batch, targets, loss, derivative)

    def values(self, model: Model, inputs: np.ndarray, rnn_states: RNNStates) -> np.ndarray:
        """Do as `Engine.values`."""
        return model.engine.values(inputs, rnn_states)

    def begin_update(self) -> None:
        """Prepare for an update. The one before it may have failed."""

    def end_update(self) -> Metrics:
        """Return what there is to log about the update's work."""
        return {}

    def close(self) -> None:
        """End any other processes."""


IN_PROCESS = Compute()


class DataParallel(Compute):
    """A `Compute` that shares the work between the trainer and other learners."""

    def __init__(self, config: LearnerConfig) -> None:
        self._config = config
        self.threads = config.threads
        self._pool: ReplicaPool | None = ReplicaPool(config)
        self._syncs: dict[Model, ModelSync] = {}
        self._compiled: set[Model] = set()
        """The models for which the other learners have had the time to compile all kernels."""
        self._seconds = 0.0
        self._own_seconds = 0.0
        """The part of `_seconds` in which the trainer was computing its own shard."""
        self._slow_updates = 0

    def backpropagate(
        self,
        model: Model,
        batch: Minibatch,
        targets: np.ndarray,
        loss: Loss,
        derivative: LossDerivative | None = None,
    ) -> Metrics:
        size = len(batch.rows)
        parts = batch.split(math.ceil(size / self._config.size))
        shares = [len(part.rows) / size for part in parts]
        shards = [
            GradientShard.of(part, targets, loss, derivative, share)
            for part, share in zip(parts[1:], shares[1:], strict=True)
        ]

        def own_shard() -> Metrics:
            metrics = model.engine.backpropagate(parts[0], targets, loss, derivative)
            model.network.gradients.mul_(shares[0])
            return metrics

        results = self._compute_together(model, own_shard, shards, sums_gradients=True)
        self._compiled.add(model)
        return {
            name: sum(share * x[name] for share, x in zip(shares, results, strict=True))
            for name in results[0]
        }

    def values(self, model: Model, inputs: np.ndarray, rnn_states: RNNStates) -> np.ndarray:
        count = self._config.size
        if len(inputs) < count * _LEAST_VALUE_ROWS:
            return model.engine.values(inputs, rnn_states)
        states = [None] * count if rnn_states is None else np.array_split(rnn_states, count)
        own, *shards = map(ValueShard, np.array_split(inputs, count), states)
        results = self._compute_together(
            model, lambda: own.compute(model), shards, sums_gradients=False
        )
        return np.concatenate(results)

    def begin_update(self) -> None:
        for sync in self._syncs.values():
            sync.begin_update()
        self._seconds = 0.0
        self._own_seconds = 0.0

    def end_update(self) -> Metrics:
        if not self._seconds:
            return {}
        exchange_share = 1 - self._own_seconds / self._seconds
        self._warn_if_slower(exchange_share)
        return {"exchange_share": exchange_share}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None
        self._syncs.clear()
        self._compiled.clear()

    def _compute_together(
        self,
        model: Model,
        own_shard: Callable[[], Result],
        shards: Sequence[GradientShard | ValueShard],
        sums_gradients: bool,
    ) -> list[Result]:
        """Return the result of the trainer's own shard, and then those of the others."""
        with self._open_pool() as pool:
            started = time.perf_counter()
            if model not in self._syncs:
                self._syncs[model] = ModelSync(len(self._syncs), model)
            changes = self._syncs[model].changes()
            padded = [*shards, *[None] * (self._config.size - 1 - len(shards))]
            requests = [dumps_for_learner(Task(changes, x, sums_gradients)) for x in padded]
            pool.submit(requests, may_compile=model not in self._compiled)
            pool.broadcast(model.network.weights)

            own_started = time.perf_counter()
            own_result = own_shard()
            self._own_seconds += time.perf_counter() - own_started

            if sums_gradients:
                pool.sum(model.network.gradients)
            results = [own_result, *pool.replies()[: len(shards)]]
            self._seconds += time.perf_counter() - started
            return results

    @contextmanager
    def _open_pool(self) -> Iterator[ReplicaPool]:
        """An error leaves the learners at different points. They end, and later start anew."""
        if self._pool is None:
            self._pool = ReplicaPool(self._config)
        try:
            yield self._pool
        except BaseException:
            self.close()
            raise

    def _warn_if_slower(self, exchange_share: float) -> None:
        if self._slow_updates >= _SLOW_UPDATES:
            return
        count = self._config.size
        is_slower = count * (1 - exchange_share) < 1
        self._slow_updates = self._slow_updates + 1 if is_slower else 0
        if self._slow_updates == _SLOW_UPDATES:
            warnings.warn(
                f"learners={count} is slower here than one learner: {exchange_share:.0%} of a "
                "minibatch's time goes to exchanging and waiting. Leave learners out, or raise "
                "minibatch_size, and see that each learner has a free core.",
                stacklevel=1,
            )


def make_compute(
    learners: Any,
    cluster: str | None,
    device: str | torch.device,
    settings: Settings,
    cluster_timeout: float,
    models: Iterable[Model] = (),
) -> Compute:
    """Check `learners=`, and start the other learners if there are any.

    `models` are those known so far. One that cannot be sent is refused before anything starts.
    """
    count = 1 if learners is None else whole_number("learners", learners, 1)
    if count == 1:
        return IN_PROCESS
    check_address(cluster)
    own_device = usable_device(device)
    _check_place(count, cluster, own_device)
    for model in models:
        check_can_be_sent(model)
    share_of_cores = 1 if cluster else max(torch.get_num_threads() // count, 1)
    threads = settings.threads or share_of_cores
    timeout = settings.learner_timeout
    return DataParallel(
        LearnerConfig(count, cluster, own_device, threads, timeout, cluster_timeout)
    )


def _check_place(count: int, cluster: str | None, device: torch.device) -> None:
    if not torch.distributed.is_available():
        raise SettingsError("learners= needs torch.distributed, which this build of PyTorch lacks.")
    if device.type not in ("cpu", "cuda"):
        raise SettingsError(f'learners= runs on "cpu" or "cuda", and device is "{device}".')
    if cluster is not None:
        if "://" in cluster:
            raise SettingsError(
                f"The learners have to reach this process, and {cluster} makes it a client from "
                'outside. Run it on a node, as `ray job submit` does, with cluster="auto".'
            )
    elif device.type == "cuda" and count > torch.cuda.device_count():
        raise SettingsError(
            f"learners={count} needs a GPU each, and this machine has {torch.cuda.device_count()}."
        )
    elif device.type == "cpu" and count > (most := 2 * (os.cpu_count() or 1) + 2):
        raise SettingsError(
            f"learners={count} is far more than this machine's {os.cpu_count()} cores, and each "
            f"loads PyTorch. Give at most {most}, or a cluster."
        )
