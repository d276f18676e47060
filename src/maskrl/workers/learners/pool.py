"""`ReplicaPool`: the trainer's connection to the other learners. It never hangs."""

import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from maskrl.errors import WorkerError
from maskrl.workers.learners.collectives import (
    TRAINER,
    Collectives,
    ConnectionLost,
    host_rendezvous,
)
from maskrl.workers.learners.replica import Replica
from maskrl.workers.pool import error_of_failure
from maskrl.workers.process_backend import ProcessBackend
from maskrl.workers.protocol import Failure, WorkerBackend, WorkerDied, WorkerHandle
from maskrl.workers.ray_backend import RayBackend

_POLL_SECONDS = 0.25
"""The longest time between two checks on the learners that have not replied."""
_NOTICE_SECONDS = 5.0
"""The time that a learner's death may take to be reported, and a collective to fail after it."""
_LEAST_START_SECONDS = 300.0
"""The fewest seconds that a learner gets to import PyTorch, or to compile a new model's kernels."""
_DEBUG_HINT = "To debug it in your own process, leave learners out."
_START_HINT = "This was while the learners were starting, so nothing has been learnt or lost."
_RESUME_HINT = "Call learn again or resume the run, with as many learners as you like."


class LearnerConfig(NamedTuple):
    """How many learners there are, where they run, and how long they are waited for."""

    size: int
    """The trainer's own process is one of them."""
    cluster: str | None
    device: torch.device
    """The trainer's."""
    threads: int
    """Of each."""
    timeout: float
    cluster_timeout: float


class ReplicaPool:
    """The learners of ranks 1 and up, as processes on this machine or as Ray actors.

    Requests and replies go as they do to rollout workers, which is what tells of a death. Weights
    and gradients go by collectives. Those cannot be interrupted, so a thread runs each while the
    trainer watches the learners and the clock. After any error, the pool is only fit to be closed.
    """

    def __init__(self, config: LearnerConfig) -> None:
        self._config = config
        self._backend = _backend(config)
        self._open = _OpenResources()
        self._handles = self._open.handles
        self._pending: dict[int, Future[bytes]] = {}
        self._replies: dict[int, Any] = {}
        self._patience = config.timeout
        self._advice = _START_HINT
        # It also runs when the pool is garbage-collected, and at exit before daemons are ended.
        self._finalize = Finalize(self, self._open.close, exitpriority=10)
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        self._advice = _RESUME_HINT

    def close(self) -> None:
        """Stop all learners."""
        self._finalize()

    def submit(self, requests: Sequence[bytes], may_compile: bool = False) -> None:
        """Send each learner its request, without waiting."""
        timeout = self._config.timeout
        self._patience = max(timeout, _LEAST_START_SECONDS) if may_compile else timeout
        self._replies = {}
        for (rank, handle), request in zip(self._handles.items(), requests, strict=True):
            self._pending[rank] = handle.submit(self._backend.share(request))

    def broadcast(self, tensor: Tensor) -> None:
        assert self._open.collectives is not None
        self._run_collective(partial(self._open.collectives.broadcast, tensor))

    def sum(self, tensor: Tensor) -> None:
        assert self._open.collectives is not None
        self._run_collective(partial(self._open.collectives.sum, tensor))

    def replies(self) -> list[Any]:
        """Wait for the replies to the latest requests, and return them in order of rank."""
        self._watch(None)
        return [self._replies[rank] for rank in self._handles]

    # Starting

    def _start(self) -> None:
        config = self._config
        on_cluster = config.cluster is not None
        rendezvous, store = host_rendezvous(config.size, on_cluster, self._open.rendezvous)

        builders = []
        for rank in range(1, config.size):
            self._handles[rank] = self._backend.start(rank)
            builder = partial(Replica, rank, _device_of(rank, config), config.threads)
            builders.append(pickle.dumps(builder))
        self.submit(builders, may_compile=True)
        self._wait_for_room()
        self.replies()

        self.submit([pickle.dumps(rendezvous)] * len(builders), may_compile=True)
        seconds = 2 * self._patience  # So that the watch, which can say more, ends first.
        connect = partial(Collectives, rendezvous, store, TRAINER, config.device, seconds)
        collectives = self._open.collectives = self._run_collective(connect)
        self.replies()
        if not collectives.uses_nccl:  # gloo is done with it, and a killed trainer leaves no file.
            self._open.rendezvous.close()

    def _wait_for_room(self) -> None:
        """Wait until each learner has been heard from, on a backend that queues them."""
        seconds = self._backend.resource_timeout
        if seconds is None:
            return
        deadline = time.monotonic() + seconds
        while unheard := [x for x in self._pending if self._handles[x].status() is None]:
            if time.monotonic() > deadline:
                raise WorkerError(
                    f"{len(unheard)} of {self._config.size} learners have found no room in "
                    f"{seconds:g} seconds. {self._backend.describe_resources()} Ask for fewer "
                    "learners or threads."
                )
            self._receive(None)

    # Waiting

    def _run_collective(self, call: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        self._open.thread = threading.Thread(target=run, daemon=True)
        self._open.thread.start()
        self._watch(future)
        if (loss := future.exception()) is not None:
            self._explain(loss)
        return future.result()

    def _watch(self, collective: Future[Any] | None) -> None:
        """Wait for the collective, or without one for all replies."""
        deadline = time.monotonic() + self._patience
        while self._pending if collective is None else not collective.done():
            if time.monotonic() > deadline:
                raise self._timeout_error()
            self._receive(collective)

    def _receive(self, collective: Future[Any] | None) -> None:
        """Wait a moment for a reply or the collective. Raises if a learner has died or failed."""
        futures = [*self._pending.values(), *([] if collective is None else [collective])]
        wait(futures, _POLL_SECONDS, FIRST_COMPLETED)
        loss = None
        for rank in [rank for rank, future in self._pending.items() if future.done()]:
            try:
                reply = pickle.loads(self._pending.pop(rank).result())
            except WorkerDied as death:
                raise WorkerError(
                    f"Learner {rank} died ({death}). A lack of memory or a lost node is the usual "
                    f"cause. {self._advice}"
                ) from None
            if isinstance(reply, Failure):
                raise error_of_failure(reply, f"Learner {rank}", _DEBUG_HINT)
            if isinstance(reply, ConnectionLost):
                loss = reply
            self._replies[rank] = reply
        if loss is not None:
            self._explain(loss)

    def _explain(self, loss: BaseException) -> NoReturn:
        """Raise for a failed collective: with its cause, if a learner soon tells that."""
        deadline = time.monotonic() + _NOTICE_SECONDS
        while self._pending and time.monotonic() < deadline:
            self._receive(None)
        raise WorkerError(f"The learners have lost their connection ({loss}). {self._advice}")

    def _timeout_error(self) -> WorkerError:
        ranks = ", ".join(map(str, self._pending))
        who = f"Learner {ranks}" if len(self._pending) == 1 else f"One of the learners {ranks}"
        return WorkerError(
            f"{who} has not answered for {self._patience:g} seconds. If a "
            f"minibatch really takes that long, raise learner_timeout. {self._advice}"
        )


def _backend(config: LearnerConfig) -> WorkerBackend:
    if config.cluster is None:
        return ProcessBackend()
    gpus = {"GPU": 1} if config.device.type == "cuda" else {}
    return RayBackend(config.cluster, config.cluster_timeout, {"CPU": config.threads, **gpus})


def _device_of(rank: int, config: LearnerConfig) -> str:
    """Each learner has its own GPU: the one that Ray shows it, or the next after the trainer's."""
    if config.device.type == "cpu":
        return "cpu"
    if config.cluster is not None:
        return "cuda:0"
    return f"cuda:{(config.device.index + rank) % torch.cuda.device_count()}"


@dataclass
class _OpenResources:
    """What a pool has to close. It is apart from the pool, so that a dropped pool is collected."""

    handles: dict[int, WorkerHandle] = field(default_factory=dict)
    rendezvous: ExitStack = field(default_factory=ExitStack)
    collectives: Collectives | None = None
    thread: threading.Thread | None = None
    """The one that runs the latest collective."""

    def close(self) -> None:
        for handle in self.handles.values():
            handle.wait_or_kill(0)  # A replica holds nothing that is worth waiting for.
        if self.collectives is not None:
            self.collectives.abort()
            # A sum under way writes to the gradients. It fails now that its peers are gone.
            if self.thread is not None and self.thread.is_alive():
                self.thread.join(_NOTICE_SECONDS)
        self.collectives = None
        self.rendezvous.close()
