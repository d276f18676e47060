"""The far side of a worker, in a process or a Ray actor: bytes in, bytes out.

This imports nothing heavy, so that a worker answers and limits its threads before PyTorch loads.
"""

import os
import pickle
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import cloudpickle

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Status(NamedTuple):
    progress: tuple[int, ...]
    """Changes whenever the worker gets anywhere."""
    stack: str


class Failure(NamedTuple):
    kind: bytes | None
    """The exception's class, if it can be pickled."""
    message: str
    traceback: str
    trace: Any


class WorkerDied(Exception):
    """The worker has died."""


class Stop(SystemExit):
    """The worker was told to end, unlike an environment that calls `sys.exit`."""


class WorkerHandle(Protocol):
    """The near side."""

    def submit(self, message: Any) -> Future[bytes]:
        """The first message builds the worker. The future fails with `WorkerDied` if it dies."""

    def status(self) -> Status | None:
        """The latest that is known, without waiting. None until it has been heard from."""

    def ask_to_stop(self, is_busy: bool) -> None: ...

    def end(self, seconds: float) -> None:
        """Kill it if it has not stopped after this long."""


class WorkerServer:
    """The first message is a function that returns the worker: an object with `run(order)`,
    `steps()` and `close()`. Each later one is an order."""

    def __init__(self) -> None:
        os.environ.update(dict.fromkeys(_THREADS, "1"))
        self._worker: Any = None
        self._thread = threading.get_ident()
        self._progress: tuple[int, ...] = ()

    def handle(self, message: bytes) -> bytes:
        self._thread = threading.get_ident()
        try:
            if self._worker is None:
                self._worker = pickle.loads(message)()
                return pickle.dumps(None)
            return cloudpickle.dumps(self._worker.run(pickle.loads(message)))
        except Stop:
            raise
        except (Exception, SystemExit) as error:
            kind = None
            with suppress(Exception):
                kind = cloudpickle.dumps(type(error)) if isinstance(error, Exception) else None
            return pickle.dumps(
                Failure(
                    kind, str(error), traceback.format_exc(), getattr(error, "maskrl_trace", None)
                )
            )

    def status(self) -> Status:
        """Called from another thread. While starting, each import counts as progress."""
        progress = len(sys.modules), 0 if self._worker is None else self._worker.steps()
        frame = sys._current_frames().get(self._thread) if progress == self._progress else None
        self._progress = progress
        return Status(progress, "".join(traceback.format_stack(frame, 6)) if frame else "")

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
