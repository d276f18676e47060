"""Workers as processes on this machine."""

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

from maskrl.workers.server import Status, Stop, WorkerDied, WorkerServer

_HEARTBEAT, _GRACE = 0.25, 3.0
"""Seconds between reports from a busy worker, and for an orphan to close its environments."""
_STARTING = threading.Lock()


class ProcessBackend:
    wait_for_room = None
    """A process never waits for a place to run."""

    def share(self, message: bytes) -> bytes:
        return message

    def start(self, index: int) -> "Process":
        return Process(index)


class Process:
    """A thread talks to it, so that a frozen process cannot block the trainer on a full pipe."""

    def __init__(self, index: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        name = f"maskrl worker {index}"
        self._process = context.Process(target=_serve, args=(far_end,), name=name, daemon=True)
        self._status: Status | None = None
        # Spawn would run the user's script again. What it defines is sent by value in its place.
        with _STARTING, far_end:
            main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
            try:
                self._process.start()
            finally:
                sys.modules["__main__"] = main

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

    def end(self, seconds: float) -> None:
        self._process.join(seconds)
        self._process.kill()
        self._process.join(_GRACE)

    def _exchange(self, message: bytes, future: Future[bytes]) -> None:
        try:
            self._pipe.send_bytes(message)
            # A child of the worker may hold the pipe open after the worker's death.
            while self._pipe.poll(1) or self._process.is_alive():
                reply = self._pipe.recv() if self._pipe.poll() else self._status
                if isinstance(reply, bytes):
                    future.set_result(reply)
                    return
                self._status = reply
        except (EOFError, OSError):
            self._process.join(1)
        future.set_exception(WorkerDied(f"exit code {self._process.exitcode}"))


def _stop(*_: object) -> None:
    raise Stop(1)


def _serve(pipe: Any) -> None:
    """Ctrl-C is the parent's to handle. An environment may start processes of its own."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop)
    multiprocessing.current_process().daemon = False
    sending, is_busy = threading.Lock(), threading.Event()

    def watch() -> None:
        parent: Any = multiprocessing.parent_process()
        while parent.is_alive():
            parent.join(_HEARTBEAT)
            with sending, suppress(OSError):
                if is_busy.is_set():
                    pipe.send(host.status())
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE)
        os._exit(1)

    with closing(WorkerServer()) as host, suppress(EOFError, ConnectionError):
        threading.Thread(target=watch, daemon=True).start()
        while True:
            message = pipe.recv_bytes()
            is_busy.set()
            reply = host.handle(message)
            with sending:
                is_busy.clear()
                pipe.send(reply)
