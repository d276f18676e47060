"""The training environments, kept running from one rollout to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from maskrl.envs import failure_trace
from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.ownership import fingerprint, make_runner, take_over
from maskrl.envs.reader import Slot
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.policy.model import Model
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.rollout import Rollout, collect
from maskrl.spec.spec import PolicySpec


class Running(ABC):
    """Knows whether the episodes that are under way can go on."""

    def __init__(self, env_set: EnvSet, seed: np.random.SeedSequence) -> None:
        self.env_set = env_set
        for_episodes, for_actions = seed.spawn(2)
        self._seeds, self._rng = episode_seeds(for_episodes), np.random.default_rng(for_actions)
        self._randomness = GlobalRandomness(next(self._seeds))
        self._is_sound = True
        self._left_as: bytes | None = None

    @property
    @abstractmethod
    def copies(self) -> Sequence[Slot]:
        """One for each copy of the environment."""

    def steps_taken(self) -> int:
        return sum(slot.steps for slot in self.copies)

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
    def _stepping(self, runner: object, restart: Callable[[], None]) -> Iterator[None]:
        with self._randomness.in_force():
            if take_over(runner, self.env_set) or not self._is_sound:
                self._is_sound = False
                restart()
            self._is_sound = False  # An exception can leave some copies a step ahead.
            try:
                yield
            except Exception as error:
                if not self.env_set.is_vector:
                    failure_trace.attach(error, self.copies, self.env_set.first_index)
                raise
            self._is_sound = True

    def _fingerprint(self) -> bytes | None:
        return fingerprint(self.env_set.envs[0]) if self.env_set.borrowed else b""


class Collector(Running):
    """For one agent."""

    def __init__(
        self,
        env_set: EnvSet,
        make_spec: Callable[[FirstReset], PolicySpec],
        callbacks: Callbacks,
        seed: np.random.SeedSequence,
    ) -> None:
        super().__init__(env_set, seed)
        self._runner = make_runner(env_set, self._seeds, callbacks)
        self._runner.training = True
        with self._randomness.in_force():
            self._runner.start(make_spec)
        self._left_as = self._fingerprint()
        self.spec = self._runner.spec

    def collect(self, model: Model, size: int, tick: Callable[[int], None]) -> Rollout:
        with self._stepping(self._runner, self._runner.restart):
            return collect(model, self._runner, size, self._rng, tick)

    @property
    def copies(self) -> Sequence[Slot]:
        return self._runner.slots
