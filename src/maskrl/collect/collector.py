"""The training environments, kept running from one rollout to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from maskrl.collect.callbacks import Callbacks
from maskrl.collect.rollout import Rollout, collect
from maskrl.envs import traces
from maskrl.envs.detection import FirstLook
from maskrl.envs.opening import Opened
from maskrl.envs.reader import Seat
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.envs.streams import fingerprint, stream_of, take_over
from maskrl.policy.model import Model
from maskrl.spec.spec import Spec


class Running(ABC):
    """Knows whether the episodes that are under way can go on."""

    def __init__(self, opened: Opened, seed: np.random.SeedSequence) -> None:
        self.opened = opened
        for_episodes, for_actions = seed.spawn(2)
        self._seeds, self._rng = episode_seeds(for_episodes), np.random.default_rng(for_actions)
        self._randomness = GlobalRandomness(next(self._seeds))
        self._is_sound = True
        self._left_as: bytes | None = None

    @property
    @abstractmethod
    def copies(self) -> Sequence[Seat]:
        """One for each copy of the environment."""

    def steps_taken(self) -> int:
        return sum(seat.steps for seat in self.copies)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Episodes go on from the last use, unless the user's instance may have moved since.

        Its waiting mask would then be stale, and an action picked under it could be illegal.
        """
        if self._left_as is None or self._fingerprint() != self._left_as:
            self._is_sound = False
        try:
            yield
        finally:
            self._left_as = self._fingerprint()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Around the user's code between two rollouts, which may move their instance."""
        before = self._fingerprint()
        yield
        self._is_sound &= self._fingerprint() == before

    @contextmanager
    def _stepping(self, stream: object, restart: Callable[[], None]) -> Iterator[None]:
        with self._randomness.in_force():
            if take_over(stream, self.opened) or not self._is_sound:
                self._is_sound = False
                restart()
            self._is_sound = False  # An exception can leave some copies a step ahead.
            try:
                yield
            except Exception as error:
                if not self.opened.is_vector:
                    traces.attach(error, self.copies, self.opened.first_index)
                raise
            self._is_sound = True

    def _fingerprint(self) -> bytes | None:
        return fingerprint(self.opened.envs[0]) if self.opened.borrowed else b""


class Collector(Running):
    """For one agent."""

    def __init__(
        self,
        opened: Opened,
        make_spec: Callable[[FirstLook], Spec],
        callbacks: Callbacks,
        seed: np.random.SeedSequence,
    ) -> None:
        super().__init__(opened, seed)
        self._stream = stream_of(opened, self._seeds, callbacks)
        self._stream.training = True
        with self._randomness.in_force():
            self._stream.start(make_spec)
        self._left_as = self._fingerprint()
        self.spec = self._stream.spec

    def collect(self, model: Model, size: int, tick: Callable[[int], None]) -> Rollout:
        with self._stepping(self._stream, self._stream.restart):
            return collect(model, self._stream, size, self._rng, tick)

    @property
    def copies(self) -> Sequence[Seat]:
        return self._stream.seats
