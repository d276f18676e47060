"""Seeds for episodes, and a private state for the global generators that environments use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import numpy as np


def episode_seeds(sequence: np.random.SeedSequence) -> Iterator[int]:
    """Return an endless iterator of seeds that are small enough for any generator."""
    rng = np.random.default_rng(sequence)
    # No Python code runs in here, so Ctrl-C cannot end it as it would a generator.
    blocks = map(rng.integers, repeat(0), repeat(2**31 - 2**16), repeat(256))
    return map(int, chain.from_iterable(blocks))


class GlobalRandomness:
    """A private state for `random` and `np.random`, in force only while environments run.

    Many environments draw from those in place of `self.np_random`. This makes them repeatable,
    and leaves the caller's generators as they were.
    """

    def __init__(self, seed: int) -> None:
        self._states: tuple[Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
        )
        self._is_in_force = False

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Put the private state in the global generators for the block, unless it is there."""
        if self._is_in_force:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python_state, numpy_state = self._states
        self._states = random.getstate(), np.random.get_state()
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        self._is_in_force = not self._is_in_force
