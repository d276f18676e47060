"""Workers as processes on this machine.

Each new process imports this, so like `server` it imports nothing heavy.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from types import ModuleType
from typing import Any

from maskrl.workers.protocol import Status, WorkerDied
from maskrl.workers.server import StopWorker, WorkerServer

_CONTEXT = multiprocessing.get_context("spawn")
"""A fork would copy the trainer's threads and locks, and Windows has none."""
_HEARTBEAT_SECONDS = 0.25
"""The time between two statuses from a busy worker."""
_GRACE_SECONDS = 3.0
"""The time for an orphan to close its environments, and for a killed process to go."""
_EXIT_POLL_SECONDS = 0.005
"""The time between two looks at whether a process has ended."""
_MAIN_MODULE_LOCK = threading.Lock()
"""The lock that is held while `__main__` is swapped out."""


class ProcessBackend:
    """The `WorkerBackend` that spawns a process for each worker."""

    resource_timeout = None
    """None, since a process never waits for resources."""

    def start(self, index: int) -> "ProcessHandle":
        return ProcessHandle(index)

    def share(self, request: bytes) -> bytes:
        return request

    def describe_resources(self) -> str:
        return ""


class ProcessHandle:
    """The `WorkerHandle` of a process.

    A thread does the talking, so that a frozen process cannot block the trainer on a full pipe.
    """

    def __init__(self, index: int) -> None:
        self._pipe, worker_pipe = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(
            target=_serve, args=(worker_pipe,), name=f"maskrl worker {index}", daemon=True
        )
        self._status: Status | None = None
        # Spawn would run the user's script again. What it defines is sent by value in its place.
        with _MAIN_MODULE_LOCK, worker_pipe:
            main_module = sys.modules["__main__"]
            sys.modules["__main__"] = ModuleType("__main__")
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main_module

    def submit(self, message: bytes) -> Future[bytes]:
        future: Future[bytes] = Future()
        threading.Thread(target=self._exchange, args=(message, future), daemon=True).start()
        return future

    def status(self) -> Status | None:
        return self._status

    def ask_to_stop(self, is_busy: bool) -> None:
        if is_busy:
            self._process.terminate()
        else:
            self._pipe.close()

    def wait_or_kill(self, seconds: float) -> None:
        if self._exit_code(seconds) is None:
            self._process.kill()
            self._exit_code(_GRACE_SECONDS)

    def _exit_code(self, seconds: float) -> int | None:
        """Wait up to `seconds` for the process to end. Returns None if it still runs.

        `join` would not do. It returns early, with no exit code, if another thread has just reaped
        the process: the one that talks to it, or any that starts or lists processes.
        """
        deadline = time.monotonic() + seconds
        while self._process.exitcode is None and time.monotonic() < deadline:
            time.sleep(_EXIT_POLL_SECONDS)
        return self._process.exitcode

    def _exchange(self, message: bytes, future: Future[bytes]) -> None:
        """Send the message, and read statuses until the reply comes or the process dies."""
        with suppress(EOFError, OSError):
            self._pipe.send_bytes(message)
            # A child of the worker may hold the pipe open after the worker's death.
            while self._pipe.poll(1) or self._exit_code(0) is None:
                if not self._pipe.poll():
                    continue
                received = self._pipe.recv()
                if isinstance(received, bytes):
                    future.set_result(received)
                    return
                self._status = received
        future.set_exception(WorkerDied(f"exit code {self._exit_code(1)}"))


def _serve(pipe: Any) -> None:
    """Answer messages until the pipe closes. This is the main function of a worker's process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGTERM, _raise_stop)
    # An environment may start processes of its own, which a daemon is not allowed to.
    multiprocessing.current_process().daemon = False
    send_lock = threading.Lock()
    is_busy = threading.Event()
    server = WorkerServer()

    def heartbeat() -> None:
        """Send statuses while the worker is busy, and end the process once its parent is gone."""
        parent: Any = multiprocessing.parent_process()
        while parent.is_alive():
            parent.join(_HEARTBEAT_SECONDS)
            with send_lock, suppress(OSError):
                if is_busy.is_set():
                    pipe.send(server.status())
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os._exit(1)

    with closing(server), suppress(EOFError, ConnectionError):
        threading.Thread(target=heartbeat, daemon=True).start()
        while True:
            message = pipe.recv_bytes()
            is_busy.set()
            reply = server.handle(message)
            with send_lock:
                is_busy.clear()
                pipe.send(reply)


def _raise_stop(*_: object) -> None:
    raise StopWorker(1)
