"""SIGTERM and SIGHUP during a run: first the checkpoint, and then the process ends as it would."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from maskrl.errors import say

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(SystemExit):
    """The exception that unwinds a run after one of the signals, as Ctrl-C's does."""


@contextmanager
def deferred_termination() -> Iterator[Callable[[], None]]:
    """Raise `Terminated` in the block for a signal that would end the process, and end it after.

    A signal that the user handles or ignores is left alone, as are all outside the main thread.
    Only the first one raises, so that a second cannot spoil the save. In case the user's code
    swallows that, the function that is yielded raises it again.
    """
    owner = os.getpid()
    received: list[int] = []

    def raise_if_received() -> None:
        if received:
            raise Terminated(128 + received[0])

    def handle(number: int, frame: object) -> None:
        if os.getpid() != owner:  # A forked child has inherited this handler.
            _end_by(number)
        if not received:
            received.append(number)
            raise_if_received()

    is_main_thread = threading.current_thread() is threading.main_thread()
    taken = [x for x in _SIGNALS if is_main_thread and signal.getsignal(x) == signal.SIG_DFL]
    notes: list[str] = []
    try:
        for number in taken:
            signal.signal(number, handle)
        yield raise_if_received
    except BaseException as error:
        notes = [str(error)] if isinstance(error, Exception) else getattr(error, "__notes__", [])
        raise
    finally:
        for number in taken:
            if signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL)
        if received:
            with suppress(OSError, ValueError):  # After SIGHUP the terminal may be gone.
                say(f"ended by {signal.Signals(received[0]).name}.")
                sys.stderr.writelines(f"{note}\n" for note in notes)
                sys.stderr.flush()
                sys.stdout.flush()
            _end_by(received[0])


def _end_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise Terminated(128 + number)  # A container's first process is not ended by default.
