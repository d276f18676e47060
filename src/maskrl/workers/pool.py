"""Keeps workers running: gives each the same order, replaces the lost, and never waits for ever."""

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
from maskrl.workers.server import Failure, WorkerDied, WorkerHandle

_POLL, _TO_CLOSE = 0.25, 5.0
_TO_START = 60.0
"""The least that a starting worker may stand still, as it may have kernels to compile."""
_FOR_ROOM = 5.0
"""Seconds that a rollout waits for a replacement to find room, before it goes on without."""
_DEBUG = "To debug it in your own process, set workers=0."


@dataclass
class _Member:
    index: int
    starts: int = 0
    handle: WorkerHandle | None = None
    future: Future[bytes] | None = None
    is_ready: bool = False
    progress: Any = None
    moved_at: float = 0.0
    is_reported: bool = False


class WorkerPool:
    """`place` is `Processes` or a `Cluster`. `builder(index, starts)` gives a first message."""

    def __init__(
        self,
        place: Any,
        size: int,
        builder: Callable[[int, int], bytes],
        timeout: float,
        max_restarts: int,
    ) -> None:
        self._place, self._timeout, self._max_restarts = place, timeout, max_restarts
        self._members = [_Member(index) for index in range(size)]
        self.restarts = self.dropped = self.bytes_received = 0
        # Also when the trainer is collected, and at exit before daemons are terminated.
        self.close = Finalize(self, _stop, (self._members,), exitpriority=10)
        self._builder = builder
        try:
            self.gather(None)
        except BaseException:
            self.close()
            raise

    def gather(
        self, order: bytes | None, tick: Callable[[], None] = lambda: None
    ) -> dict[int, Any]:
        """The replies by worker, in order. With no order, waits until all have started."""
        shared = None if order is None else self._place.share(order)
        replies: dict[int, Any] = {}
        try:
            while True:
                left = [x for x in self._members if x.index not in replies]
                waiting = [x for x in left if not self._advance(x, shared, replies)]
                if all(replies and self._is_dispensable(x) for x in waiting):
                    return dict(sorted(replies.items()))
                futures = [x.future for x in waiting if x.future is not None]
                if not wait(futures, _POLL, FIRST_COMPLETED).done:
                    tick()
                for member in waiting:
                    self._check_moving(member)
        except BaseException:
            # A reply that came later would have been made with old weights.
            _stop([x for x in self._members if x.future is not None])
            raise

    def _advance(self, member: _Member, order: Any, replies: dict[int, Any]) -> bool:
        """Returns whether this worker has nothing more to do for the order."""
        if member.future is not None and member.future.done():
            future, member.future = member.future, None
            try:
                content = future.result()
            except WorkerDied as lost:
                self._bury(member, lost)
            else:
                if isinstance(reply := pickle.loads(content), Failure):
                    _stop([member])
                    error = _as_error(reply, member.index)
                    setattr(error, failure_trace.ATTRIBUTE, reply.trace)
                    raise error
                if member.is_ready:
                    replies[member.index] = reply
                    self.bytes_received += len(content)
                    return True
                member.is_ready = True
        if member.future is None:
            if member.handle is None:
                message = self._builder(member.index, member.starts)
                member.handle, member.starts = self._place.start(member.index), member.starts + 1
                member.future, member.progress = member.handle.submit(message), None
            elif order is None:
                return True
            else:
                member.future = member.handle.submit(order)
            member.moved_at = time.monotonic()
        return False

    def _bury(self, member: _Member, lost: WorkerDied) -> None:
        was_ready, what = member.is_ready, f"Worker {member.index} died ({lost})"
        _stop([member])
        if not was_ready and member.starts == 1:
            raise WorkerError(f"{what} while starting. {_DEBUG}")
        if self.restarts >= self._max_restarts:
            raise WorkerError(
                f"{what}, and max_restarts={self._max_restarts} is used up. A crash in the "
                f"environment or a lack of memory is the usual cause. {_DEBUG}"
            )
        self.restarts, self.dropped = self.restarts + 1, self.dropped + was_ready
        warnings.warn(
            f"{what}. Its rollout is dropped, and it is replaced ({self.restarts} of "
            f"max_restarts={self._max_restarts}).",
            stacklevel=1,
        )

    def _lacks_room(self, member: _Member) -> bool:
        return (
            self._place.wait_for_room is not None
            and not member.is_ready
            and member.progress is None
        )

    def _is_dispensable(self, member: _Member) -> bool:
        is_late = time.monotonic() - member.moved_at > _FOR_ROOM
        return self._lacks_room(member) and is_late

    def _check_moving(self, member: _Member) -> None:
        assert member.handle is not None and member.future is not None
        now, status = time.monotonic(), member.handle.status()
        if status is not None and status.progress != member.progress:
            member.progress, member.moved_at, member.is_reported = status.progress, now, False
        if member.future.done():
            return
        if self._lacks_room(member):
            if now - member.moved_at > self._place.wait_for_room and not member.is_reported:
                self._report_no_room(member)
            return
        if now - member.moved_at > (limit := max(self._timeout, _TO_START * (not member.is_ready))):
            where = f", in\n{status.stack}" if status and status.stack else ".\n"
            raise WorkerError(
                f"Worker {member.index} has been stuck for {limit:g} seconds{where}If the "
                f"environment is only slow, raise worker_timeout. {_DEBUG}"
            )

    def _report_no_room(self, member: _Member) -> None:
        count = sum(map(self._lacks_room, self._members))
        fault = (
            f"{count} of {len(self._members)} workers have found no room in "
            f"{self._place.wait_for_room:g} seconds. {self._place.lack()}"
        )
        if member.starts == 1 or count == len(self._members):
            raise WorkerError(
                f"{fault} Ask for fewer workers, or raise cluster_timeout if the cluster is "
                "growing."
            )
        member.is_reported = True
        warnings.warn(f"{fault} Training goes on with the others meanwhile.", stacklevel=1)


def _stop(members: Iterable[_Member]) -> None:
    running = [(x, x.handle) for x in members if x.handle is not None]
    for member, handle in running:
        handle.ask_to_stop(is_busy=member.future is not None)
    deadline = time.monotonic() + _TO_CLOSE
    for member, handle in running:
        handle.end(max(deadline - time.monotonic(), 0))
        member.handle, member.future, member.is_ready = None, None, False


def _as_error(failure: Failure, index: int) -> BaseException:
    """Ours keep their class. The user's becomes a `WorkerError` that is of its own class too."""
    message = f"Worker {index} raised:\n\n{failure.traceback}\n{_DEBUG}"
    with suppress(Exception):
        kind = pickle.loads(failure.kind or b"")
        if issubclass(kind, MaskRLError):
            error = kind(f"worker {index}: {failure.message}\n{_DEBUG}")
            error.__cause__ = WorkerError(message)
            return error
        plain = {name: getattr(Exception, name) for name in ("__init__", "__str__")}
        return type("WorkerError", (WorkerError, kind), plain | {"__module__": "maskrl"})(message)
    return WorkerError(message)
