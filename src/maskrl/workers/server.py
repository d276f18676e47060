"""The worker's end of its connection, in a process or a Ray actor: bytes in, bytes out.

This imports nothing heavy, so that a worker answers and limits its threads before PyTorch loads.
"""

import gc
import importlib
import io
import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import cloudpickle

from maskrl.workers.protocol import Failure, Status

_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_STACK_DEPTH = 6
"""How many frames of a stuck worker's stack are reported."""


class StopWorker(SystemExit):
    """The exit of a worker that was told to end, unlike an environment's call of `sys.exit`."""


class WorkerServer:
    """The host of one worker, which unpickles its requests and pickles its replies.

    The first message is a function that returns the worker: an object with `run(request)`,
    `steps()` and `close()`. Each later message is a request.
    """

    def __init__(self) -> None:
        os.environ.update(dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"))
        self._worker: Any = None
        self._worker_thread = threading.get_ident()
        self._last_progress: tuple[int, ...] = ()

    def handle(self, message: bytes) -> bytes:
        """Return the pickled reply: None to the first message, and a `Failure` on an error."""
        self._worker_thread = threading.get_ident()
        try:
            if self._worker is None:
                _import_libraries()
                make_worker = pickle.loads(message)
                self._worker = make_worker()
                return pickle.dumps(None)
            reply = self._worker.run(pickle.loads(message))
            return cloudpickle.dumps(reply)
        except StopWorker:
            raise
        except (Exception, SystemExit) as error:
            failure = Failure(
                pickled_class=_pickled_class(error),
                message=str(error),
                traceback=traceback.format_exc(),
                # This is `failure_trace.ATTRIBUTE`, whose module is too heavy to import here.
                trace=getattr(error, "maskrl_trace", None),
            )
            return pickle.dumps(failure)

    def status(self) -> Status:
        """Report how far the worker has got. Another thread calls this while `handle` runs."""
        # While the worker starts, each import counts as progress.
        imports = len(sys.modules)
        steps = 0 if self._worker is None else self._worker.steps()
        progress = (imports, steps)
        is_stalled = progress == self._last_progress
        self._last_progress = progress

        frame = sys._current_frames().get(self._worker_thread) if is_stalled else None
        stack = "".join(traceback.format_stack(frame, _STACK_DEPTH)) if frame else ""
        return Status(progress, stack)

    def close(self) -> None:
        try:
            if self._worker is not None:
                self._worker.close()
        finally:
            _flush_open_files()


def _import_libraries() -> None:
    """Import PyTorch and the kernels, and hide their objects from the garbage collector.

    Walking through those would cost a second at the start and another at the end.
    """
    gc.disable()
    try:
        importlib.import_module("maskrl.policy.model")
        gc.freeze()
    finally:
        gc.enable()


def _flush_open_files() -> None:
    """Flush what the user's code has left open. A callback has no hook here in which to close it.

    At exit, Python may drop the buffer of a file that is in a reference cycle.
    """
    for value in gc.get_objects():
        if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(OSError, ValueError):  # It is closed, or its reader has gone.
                value.flush()


def _pickled_class(error: BaseException) -> bytes | None:
    """Pickle the error's class, unless that fails or it is an exit that would end the trainer."""
    if isinstance(error, Exception):
        with suppress(Exception):
            return cloudpickle.dumps(type(error))
    return None
