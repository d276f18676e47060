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

_MAX_SECONDS = 1e6
"""The longest that the timer is set to, as it overflows on a huge value."""
_REPEAT_SECONDS = 1
"""The interval at which the alarm comes again, in case the environment swallows it."""


class EnvTimeout(EnvError):
    """An environment has stood still for too long."""


class _Alarm(BaseException):
    """What the signal handler raises. It gets past an environment's `except Exception`."""


@contextmanager
def watchdog(seconds: float) -> Iterator[Callable[[], object]]:
    """Raise `EnvTimeout` unless the function that is yielded is called within every `seconds`.

    That takes an alarm signal, so it does nothing on Windows or outside the main thread.
    """
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return

    def interrupt(signal_number: int, frame: FrameType | None) -> None:
        last = traceback.extract_stack(frame, 1)[0]
        raise _Alarm(f"{last.filename}:{last.lineno} in {last.name}")

    rearm = partial(
        signal.setitimer, signal.ITIMER_REAL, min(seconds, _MAX_SECONDS), _REPEAT_SECONDS
    )
    old_handler = signal.signal(signal.SIGALRM, interrupt)
    old_timer = rearm()
    try:
        yield rearm
    except _Alarm as alarm:
        raise EnvTimeout(
            f"the environment stood still for {seconds:g} seconds, at {alarm}. Mend it, or if it "
            "is only slow, raise seconds above that."
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if old_handler is None else old_handler)
        signal.setitimer(signal.ITIMER_REAL, *old_timer)
