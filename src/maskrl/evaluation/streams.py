"""A random stream for each episode, so that a player's draws do not depend on other episodes."""

import zlib
from typing import Any

import numpy as np

from maskrl.envs.reader import DecisionBatch, ObsReader


class EpisodeStreams:
    """One player's streams. It stands in for a generator whose first axis counts decisions."""

    def __init__(self, seed: int, player: str) -> None:
        self._entropy = seed, zlib.crc32(player.encode(errors="backslashreplace"))
        self._by_copy: dict[int, tuple[int, np.random.Generator]] = {}
        """The number and the stream of each copy's latest episode."""

    def for_decisions(self, reader: ObsReader, due: DecisionBatch) -> Any:
        """Return this, ready to draw a row for each of these decisions."""
        self._reader = reader
        self._due = due
        return self

    def random(self, shape: Any, dtype: Any = float) -> np.ndarray:
        return self._draw(np.random.Generator.random, shape, dtype)

    def standard_normal(self, shape: Any, dtype: Any = float) -> np.ndarray:
        return self._draw(np.random.Generator.standard_normal, shape, dtype)

    def uniform(self, low: float, high: float, shape: Any) -> np.ndarray:
        return low + (high - low) * self.random(shape)

    def _draw(self, method: Any, shape: Any, dtype: Any) -> np.ndarray:
        values = np.empty(shape, dtype)
        for row, position in enumerate(self._due.slots.tolist()):
            slot = self._reader.slots[position].whole
            episode, stream = self._by_copy.get(slot.index, (None, None))
            if stream is None or episode != slot.episode:
                stream = np.random.default_rng([*self._entropy, slot.episode])
                self._by_copy[slot.index] = slot.episode, stream
            method(stream, dtype=dtype, out=values[row : row + 1])
        return values
