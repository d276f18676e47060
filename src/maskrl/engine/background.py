"""One more thread, which sleeps until it is given work."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class BackgroundThread:
    """Not an executor, whose locks Ctrl-C can leave held, and which refuses work once the main
    thread has returned."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="maskrl", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Returns a function that waits for the result, or raises what the work did."""
        replies: SimpleQueue[Any] = SimpleQueue()
        self._jobs.put((work, replies))

        def result() -> Result:
            value, error = replies.get()
            if error is not None:
                raise error
            return value

        return result

    def close(self) -> None:
        """Waits for work that is under way, since it writes to the network's buffers."""
        self._jobs.put(None)
        self._thread.join()

    def _serve(self) -> None:
        for work, replies in iter(self._jobs.get, None):
            try:
                replies.put((work(), None))
            except BaseException as error:
                replies.put((None, error))
