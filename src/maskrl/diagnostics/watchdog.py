"""Interrupts an environment that stands still in this process."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from maskrl.errors import EnvError


class EnvTimeout(EnvError):
    pass


class _Alarm(BaseException):
    """Gets past an environment's `except Exception`."""


@contextmanager
def watchdog(seconds: float) -> Iterator[Callable[[], object]]:
    """Raises `EnvTimeout` unless what it yields is called within every `seconds`.

    That takes an alarm signal, so it does nothing on Windows or outside the main thread.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        last = traceback.extract_stack(frame, 1)[0]
        raise _Alarm(f"{last.filename}:{last.lineno} in {last.name}")

    rearm = partial(signal.setitimer, signal.ITIMER_REAL, min(seconds, 1e6), 1)
    handler, timer = signal.signal(signal.SIGALRM, interrupt), rearm()
    try:
        yield rearm
    except _Alarm as alarm:
        raise EnvTimeout(
            f"the environment stood still for {seconds:g} seconds, at {alarm}. Mend it, or if it "
            "is only slow, raise seconds above that."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)
