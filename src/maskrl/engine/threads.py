"""The threads of an update: PyTorch's, and one more that runs a critic's kernels."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from maskrl.engine.base import Engine

Result = TypeVar("Result")


@contextmanager
def training_threads(engines: Sequence[Engine], threads: int | None) -> Iterator[None]:
    """Apply the setting `threads` while these engines train."""
    available = torch.get_num_threads()
    for_torch = max((engine.torch_threads(threads, available) for engine in engines), default=1)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, available)
        torch.set_num_threads(for_torch)
        for engine in engines:
            stack.enter_context(engine.own_threads(threads or available))
        yield


class BackgroundThread:
    """One more thread, which starts when it is first given work and sleeps between jobs.

    It is no executor, whose locks Ctrl-C can leave held, and which refuses work once the main
    thread has returned.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="maskrl", daemon=True)

    def submit(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Start the work. Returns a function that waits for its result, or raises what it did."""
        if self._thread.ident is None:
            self._thread.start()
        replies: SimpleQueue[Any] = SimpleQueue()
        self._jobs.put((work, replies))

        def result() -> Result:
            value, error = replies.get()
            if error is not None:
                raise error
            return value

        return result

    def close(self) -> None:
        """End the thread. Waits for work under way, since that writes to the network's buffers."""
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _serve(self) -> None:
        for work, replies in iter(self._jobs.get, None):
            try:
                replies.put((work(), None))
            except BaseException as error:
                replies.put((None, error))
