"""`WorkerPool`: sends every worker the same request, replaces the dead, and never hangs."""

import pickle
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import Any

from maskrl.envs import failure_trace
from maskrl.errors import MaskRLError, WorkerError
from maskrl.workers.protocol import Failure, WorkerBackend, WorkerDied, WorkerHandle

_POLL_SECONDS = 0.25
"""The longest time between two checks on the workers that have not replied."""
_CLOSE_SECONDS = 5.0
"""The time that workers get to close their environments before they are killed."""
_MIN_START_TIMEOUT = 60.0
"""The fewest seconds that a starting worker may stand still, as it may have kernels to compile."""
_REPLACEMENT_SECONDS = 5.0
"""The time that a rollout waits for a replacement to find resources, before it goes on without."""
_DEBUG_HINT = "To debug it in your own process, set workers=0."


@dataclass
class _WorkerState:
    """What the pool knows of the worker with one index. It carries over to a replacement."""

    index: int
    starts: int = 0
    """How many workers have been started with this index. More than 1 means a replacement."""
    handle: WorkerHandle | None = None
    """The connection to it, or None while it is not running."""
    future: Future[bytes] | None = None
    """The reply that is outstanding, if any."""
    is_ready: bool = False
    """Whether it has answered its first message, and so can take requests."""
    progress: tuple[int, ...] | None = None
    """Its latest `Status.progress`, or None if it has sent no status."""
    active_at: float = 0.0
    """When it was last sent a message or seen to progress, by `time.monotonic`."""
    has_warned: bool = False
    """Whether the user has been told that it is waiting for resources."""


class WorkerPool:
    """A fixed number of workers that each answer every request, and are replaced if they die.

    The constructor returns once all have started.

    Args:
        backend: What runs the workers.
        size: How many there are.
        builder: Returns the message that builds a worker, given its index and how many have been
            started with that index before.
        timeout: The seconds that a worker may make no progress before that is an error.
        max_restarts: How many deaths are tolerated, over all workers.

    Attributes:
        restarts: How many workers have been replaced.
        dropped: How many replies were lost with them.
        bytes_received: The total size of the replies to all requests.
        close: Stops all workers when it is called.
    """

    def __init__(
        self,
        backend: WorkerBackend,
        size: int,
        builder: Callable[[int, int], bytes],
        timeout: float,
        max_restarts: int,
    ) -> None:
        self._backend = backend
        self._builder = builder
        self._timeout = timeout
        self._max_restarts = max_restarts
        self._workers = [_WorkerState(index) for index in range(size)]
        self.restarts = 0
        self.dropped = 0
        self.bytes_received = 0
        # It also runs when the pool is garbage-collected, and at exit before daemons are ended.
        self.close = Finalize(self, _stop, (self._workers,), exitpriority=10)
        try:
            self.gather(None)
        except BaseException:
            self.close()
            raise

    def gather(
        self, request: bytes | None, tick: Callable[[], None] = lambda: None
    ) -> dict[int, Any]:
        """Send every worker the request, and return the replies in order of worker index.

        With no request, this only waits until all have started. `tick` is called now and then
        during the wait. A replacement that finds no resources is left out, if another has replied.
        """
        shared_request = None if request is None else self._backend.share(request)
        replies: dict[int, Any] = {}
        try:
            while True:
                pending = []
                for worker in self._workers:
                    if worker.index in replies:
                        continue
                    is_done = self._advance(worker, shared_request, replies)
                    if not is_done:
                        pending.append(worker)
                if not pending or (replies and all(map(self._can_go_on_without, pending))):
                    return dict(sorted(replies.items()))

                futures = [worker.future for worker in pending if worker.future is not None]
                if not wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done:
                    tick()
                for worker in pending:
                    self._check_progress(worker)
        except BaseException:
            # A reply that came later would have been made with old weights.
            _stop([worker for worker in self._workers if worker.future is not None])
            raise

    def _advance(self, worker: _WorkerState, request: Any, replies: dict[int, Any]) -> bool:
        """Take the worker's reply if it has come, and send it its next message if it is idle.

        Returns whether it has nothing more to do for this request.
        """
        if worker.future is not None and worker.future.done():
            self._receive(worker, replies)
            if worker.index in replies:
                return True
        if worker.future is not None:
            return False

        if worker.handle is None:
            self._start(worker)
        elif request is None:
            return True
        else:
            worker.future = worker.handle.submit(request)
        worker.active_at = time.monotonic()
        return False

    def _start(self, worker: _WorkerState) -> None:
        first_message = self._builder(worker.index, worker.starts)
        worker.handle = self._backend.start(worker.index)
        worker.starts += 1
        worker.future = worker.handle.submit(first_message)
        worker.progress = None

    def _receive(self, worker: _WorkerState, replies: dict[int, Any]) -> None:
        """Act on a finished future: a death, an error, the end of start-up, or a reply to keep."""
        future = worker.future
        assert future is not None
        worker.future = None
        try:
            pickled_reply = future.result()
        except WorkerDied as death:
            self._handle_death(worker, death)
            return

        reply = pickle.loads(pickled_reply)
        if isinstance(reply, Failure):
            _stop([worker])
            error = error_of_failure(reply, f"Worker {worker.index}", _DEBUG_HINT)
            setattr(error, failure_trace.ATTRIBUTE, reply.trace)
            raise error
        if worker.is_ready:
            replies[worker.index] = reply
            self.bytes_received += len(pickled_reply)
        else:
            worker.is_ready = True

    def _handle_death(self, worker: _WorkerState, death: WorkerDied) -> None:
        """Clear the way for a replacement, which `_advance` starts, or raise if none is allowed."""
        was_ready = worker.is_ready
        _stop([worker])
        problem = f"Worker {worker.index} died ({death})"
        if not was_ready and worker.starts == 1:
            raise WorkerError(f"{problem} while starting. {_DEBUG_HINT}")
        if self.restarts >= self._max_restarts:
            raise WorkerError(
                f"{problem}, and max_restarts={self._max_restarts} is used up. A crash in the "
                f"environment or a lack of memory is the usual cause. {_DEBUG_HINT}"
            )
        self.restarts += 1
        if was_ready:
            self.dropped += 1
        warnings.warn(
            f"{problem}. Its rollout is dropped, and it is replaced ({self.restarts} of "
            f"max_restarts={self._max_restarts}).",
            stacklevel=1,
        )

    def _waits_for_resources(self, worker: _WorkerState) -> bool:
        """Return whether the worker has never been heard from, on a backend that queues them."""
        return (
            self._backend.resource_timeout is not None
            and not worker.is_ready
            and worker.progress is None
        )

    def _can_go_on_without(self, worker: _WorkerState) -> bool:
        is_late = time.monotonic() - worker.active_at > _REPLACEMENT_SECONDS
        return is_late and self._waits_for_resources(worker)

    def _check_progress(self, worker: _WorkerState) -> None:
        """Note a busy worker's progress, and report it if it has made none for too long."""
        assert worker.handle is not None and worker.future is not None
        now = time.monotonic()
        status = worker.handle.status()
        if status is not None and status.progress != worker.progress:
            worker.progress = status.progress
            worker.active_at = now
            worker.has_warned = False
        if worker.future.done():
            return

        stalled_seconds = now - worker.active_at
        if self._waits_for_resources(worker):
            assert self._backend.resource_timeout is not None
            if stalled_seconds > self._backend.resource_timeout and not worker.has_warned:
                self._report_lack_of_resources(worker)
            return

        timeout = self._timeout if worker.is_ready else max(self._timeout, _MIN_START_TIMEOUT)
        if stalled_seconds > timeout:
            where = f", in\n{status.stack}" if status and status.stack else ".\n"
            raise WorkerError(
                f"Worker {worker.index} has been stuck for {timeout:g} seconds{where}If the "
                f"environment is only slow, raise worker_timeout. {_DEBUG_HINT}"
            )

    def _report_lack_of_resources(self, worker: _WorkerState) -> None:
        """Warn if the worker is a replacement and others are running, and raise otherwise."""
        waiting = [other for other in self._workers if self._waits_for_resources(other)]
        problem = (
            f"{len(waiting)} of {len(self._workers)} workers have found no room in "
            f"{self._backend.resource_timeout:g} seconds. {self._backend.describe_resources()}"
        )
        if worker.starts == 1 or len(waiting) == len(self._workers):
            raise WorkerError(
                f"{problem} Ask for fewer workers, or raise cluster_timeout if the cluster is "
                "growing."
            )
        worker.has_warned = True
        warnings.warn(f"{problem} Training goes on with the others meanwhile.", stacklevel=1)


def _stop(workers: Iterable[_WorkerState]) -> None:
    """Stop the workers. All are asked first, so that they close side by side."""
    running = [(worker, worker.handle) for worker in workers if worker.handle is not None]
    for worker, handle in running:
        handle.ask_to_stop(is_busy=worker.future is not None)
    deadline = time.monotonic() + _CLOSE_SECONDS
    for worker, handle in running:
        handle.wait_or_kill(max(deadline - time.monotonic(), 0))
        worker.handle = None
        worker.future = None
        worker.is_ready = False


def error_of_failure(failure: Failure, who: str, hint: str) -> BaseException:
    """Return the error to raise in the trainer for a worker's or a learner's failure.

    The library's errors keep their class. Any other becomes a `WorkerError` that is of its own
    class too, or a plain one if that class cannot be rebuilt here.
    """
    message = f"{who} raised:\n\n{failure.traceback}\n{hint}"
    with suppress(Exception):
        error_class = pickle.loads(failure.pickled_class or b"")
        if issubclass(error_class, MaskRLError):
            error = error_class(f"{who.lower()}: {failure.message}\n{hint}")
            error.__cause__ = WorkerError(message)
            return error
        # The class may want other arguments than a message, and print attributes made of them.
        namespace = {
            "__init__": Exception.__init__,
            "__str__": Exception.__str__,
            "__module__": "maskrl",
        }
        combined_class = type("WorkerError", (WorkerError, error_class), namespace)
        return combined_class(message)
    return WorkerError(message)
