"""SIGTERM and SIGHUP during a run: first the checkpoint, and then the process ends as it would."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from maskrl.errors import say

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REPEAT_SECONDS = 2.0
"""A signal that follows another sooner is the same request. A closing terminal sends two."""


class Terminated(SystemExit):
    """The exception that unwinds a run after one of the signals, as Ctrl-C's does."""


class Termination:
    """The handler that turns a signal into `Terminated`, and ends the process once that is over.

    A signal that the user handles or ignores is left alone, as are all outside the main thread.
    """

    def __init__(self) -> None:
        self._process_id = os.getpid()
        self._received: int | None = None
        self._raised_at = -math.inf
        self._is_held = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Handle the signals in the block. If one arrives, the process ends by it afterwards."""
        taken = list(filter(_would_end_the_process, _SIGNALS))
        error = None
        try:
            for number in taken:
                signal.signal(number, self._handle)
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            for number in taken:
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL)
            if self._received is not None:
                _report(self._received, error)
                _end_by(self._received)
            del error  # It refers to this frame.

    def hold(self) -> None:
        """Raise for no signal from here on, since the run is being saved for the last time."""
        self._is_held = True

    def raise_if_received(self) -> None:
        """Raise for a signal that has arrived. The user's code may have swallowed the first."""
        if self._received is not None:
            self._raised_at = time.monotonic()
            raise Terminated(128 + self._received)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._process_id:  # A forked child has inherited this handler.
            _end_by(number)
        self._received = self._received or number
        if not self._is_held and time.monotonic() > self._raised_at + _REPEAT_SECONDS:
            self.raise_if_received()


def _would_end_the_process(number: int) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    # `signal.getsignal` does not know of a handler that C code has set.
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
    return prototype(("PyOS_getsig", ctypes.pythonapi))(number) is None


def _report(number: int, error: BaseException | None) -> None:
    """Say what Python will have no time to: any other error, and what was saved."""
    with suppress(OSError, ValueError):  # After SIGHUP the terminal may be gone.
        if isinstance(error, Exception):
            traceback.print_exception(error)
        else:
            sys.stderr.writelines(f"{note}\n" for note in getattr(error, "__notes__", ()))
        say(f"ended by {signal.Signals(number).name}.")
        sys.stderr.flush()
        sys.stdout.flush()


def _end_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise Terminated(128 + number)  # A container's first process is not ended by default.
