"""`Copies`: an evaluation's environment, and the further copies that it may play side by side."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from maskrl.envs.make import EnvSet, make_envs
from maskrl.envs.seeding import GlobalRandomness
from maskrl.envs.watch.layers import all_layers
from maskrl.errors import SettingsError
from maskrl.evaluation.carry_over import Name, counts, generator_states
from maskrl.validation import whole_number

MOST_BY_DEFAULT = 32
"""How many copies play at once unless `num_envs` says otherwise."""


class Copies:
    """The copies of an environment, each built as the first was.

    Args:
        env, env_config: As for `evaluate`.
        num_envs: How many the user has asked for, if they have.
        has_callbacks: Whether there are callbacks, which may expect one episode at a time.
    """

    def __init__(
        self,
        env: Any,
        env_config: Mapping[str, Any] | None,
        num_envs: int | None,
        has_callbacks: bool,
    ) -> None:
        self.asked = None if num_envs is None else whole_number("num_envs", num_envs, 1)
        self._source = env, env_config
        started = time.perf_counter()
        self.first = make_envs(env, env_config, None)
        self._seconds_to_build = time.perf_counter() - started
        self._others: list[Any] = []
        self._closing = ExitStack()
        self._closing.callback(self.first.close)

        can_be_built = not (self.first.borrowed or self.first.is_vector)
        built = self.first.envs[0] if can_be_built else None
        self._counts_as_built = counts(built)
        self._generators_as_built = set(generator_states(built))
        self.are_alike: bool | None = None
        """Whether an episode is the same on any copy. None until that has been tried."""
        if self.asked is None:
            if has_callbacks or not can_be_built or _shows_or_records(self.first.envs[0]):
                self.are_alike = False
        elif can_be_built or self.asked == self.first.size:
            self.are_alike = can_be_built and self.asked > 1
        else:
            self.close()
            raise SettingsError(
                f"num_envs={self.asked} needs copies, and {self.first.name} holds "
                f"{self.first.size}. Pass its class, id or factory, or leave num_envs out."
            )

    def count_worth_building(self, seconds_to_act: float, episodes: int) -> int:
        """Return how many to play on, if acting one decision at a time would take this long."""
        # With n copies, acting takes about 1/n of that time.
        best = math.sqrt(seconds_to_act / max(self._seconds_to_build, 1e-6))
        return min(max(int(best), len(self._others)), MOST_BY_DEFAULT, episodes)

    @property
    def count(self) -> int:
        """How many there are to play on side by side."""
        return self.asked or len(self._others)

    def changed_counts(self) -> dict[Name, int]:
        """Return those numbers and lengths in the first copy that playing has changed."""
        return dict(counts(self.first.envs[0]).items() - self._counts_as_built.items())

    def idle_generators(self) -> set[str]:
        """Return the states of the first copy's generators that playing has not touched."""
        return self._generators_as_built.intersection(generator_states(self.first.envs[0]))

    def others(self, count: int) -> EnvSet:
        """Return this many copies besides the first."""
        with GlobalRandomness(len(self._others)).in_force():
            while len(self._others) < count:
                copy = make_envs(*self._source, None)
                if copy.shares_with(replace(self.first, envs=self.first.envs + self._others)):
                    raise SettingsError(
                        f"{copy.name} gives the same environment each time, so num_envs cannot "
                        "have copies. Make it build a new one."
                    )
                self._closing.callback(copy.close)
                self._others += copy.envs
        return replace(self.first, envs=self._others[:count])

    def close(self) -> None:
        self._closing.close()


def _shows_or_records(env: Any) -> bool:
    """Whether copies would open windows, or write over each other's files."""
    for layer in all_layers(env):
        name = type(layer).__name__
        if "Monitor" in name or name.startswith("Record"):
            return True
        with suppress(Exception):
            if layer.render_mode is not None:
                return True
    return False
