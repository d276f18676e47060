"""What the worker pool, its backends and the workers expect of each other.

Workers import this, so like `server` it imports nothing heavy.
"""

from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol


class Status(NamedTuple):
    """A busy worker's sign of life."""

    progress: tuple[int, ...]
    """Counters that change whenever the worker gets anywhere."""
    stack: str
    """Where the worker is, if it has made no progress since its last status; else empty."""


class Failure(NamedTuple):
    """The reply of a worker that has raised an exception."""

    pickled_class: bytes | None
    """The exception's class, if it can be pickled."""
    message: str
    traceback: str
    trace: Any
    """The seed and actions that led to it, if `envs.failure_trace` has attached them."""


class WorkerDied(Exception):
    """The error of a request whose worker died before it replied."""


class WorkerHandle(Protocol):
    """The trainer's end of the connection to one worker."""

    def submit(self, message: Any) -> Future[bytes]:
        """Send a message, and return the future reply, which fails with `WorkerDied` on a death.

        The first message builds the worker, and each later one is a request.
        """

    def status(self) -> Status | None:
        """Return the latest status without waiting, or None until the worker has sent one."""

    def ask_to_stop(self, is_busy: bool) -> None:
        """Tell the worker to close, without waiting. `is_busy` says that a reply is outstanding."""

    def wait_or_kill(self, seconds: float) -> None:
        """Wait this long for the worker to stop, and kill it if it has not."""


class WorkerBackend(Protocol):
    """A way to run workers: as processes on this machine, or as actors on a Ray cluster."""

    @property
    def resource_timeout(self) -> float | None:
        """The seconds that a new worker may wait for free resources; None if it never has to."""

    def start(self, index: int) -> WorkerHandle:
        """Start the worker with this index, without waiting for it."""

    def share(self, request: bytes) -> Any:
        """Return a form of the request that can be submitted to every worker cheaply."""

    def describe_resources(self) -> str:
        """Say what a worker needs and what is free, for an error about `resource_timeout`."""
