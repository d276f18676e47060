"""`Simulator`: what tree search asks of an environment."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskrl.engine.obs_batch import ObsBatch
from maskrl.envs.mask_detection import FirstReset
from maskrl.errors import SettingsError, SpaceError
from maskrl.networks.architecture import Architecture
from maskrl.policy.model import Model
from maskrl.spec.spec import PolicySpec

ModelSource = Callable[[Any, FirstReset], Model]
"""Gives the model that decides for an agent, when the search first meets it."""


class Steps(NamedTuple):
    """What has come of one step from each of some positions."""

    positions: list[Any]
    movers: np.ndarray
    """Whose turn it is then, or a negative number where the episode is over."""
    rewards: np.ndarray
    """(steps, players)."""
    is_random: np.ndarray
    """Whether the same step might have gone another way."""
    durations: np.ndarray | float = 1.0


class Simulator(ABC):
    """An environment's rules, applied to positions that no step changes.

    Players are numbered from 0, in the order of `agents`.
    """

    agents: list[Any]
    """The agents' ids. A lone agent's is None."""
    value_range = -math.inf, math.inf
    """What a position that is not over can be worth, where the game says so."""

    def __init__(self, model_source: ModelSource) -> None:
        self._model_source = model_source
        self._models: dict[int, Model] = {}
        self._is_zero_sum = True
        self._is_common = True

    @abstractmethod
    def start(self, seed: int) -> Any:
        """Return the first position of an episode."""

    @abstractmethod
    def position_of(self, env: Any, obs: Any, info: Any, agent: Any) -> Any:
        """Return where a live environment is. That holds until it is stepped."""

    @abstractmethod
    def mover_of(self, position: Any) -> int: ...

    @abstractmethod
    def read(self, spec: PolicySpec, positions: Sequence[Any]) -> ObsBatch:
        """Return the decisions that are due in these positions."""

    @abstractmethod
    def advance(self, positions: Sequence[Any], options: list[int]) -> Steps:
        """Take an action in each position, given by its place in the action space."""

    @abstractmethod
    def _first_reset(self, position: Any) -> FirstReset:
        """Describe the decision that is due, for a policy to be fitted to it."""

    def note_rewards(self, rewards: np.ndarray) -> None:
        """Learn from (steps, players) rewards whether players win together or from each other."""
        if len(self.agents) > 1 and (self._is_zero_sum or self._is_common) and rewards.any():
            tolerance = 1e-6 * np.abs(rewards).max()
            self._is_zero_sum &= bool(np.abs(rewards.sum(1)).max() <= tolerance)
            self._is_common &= bool(np.abs(rewards - rewards[:, :1]).max() <= tolerance)

    def end_won_positions(self, steps: Steps, rows: list[int]) -> None:  # noqa: B027
        """Where that is cheap to see, end the episodes whose mover can win at once."""

    @property
    def others_share(self) -> float:
        """What the mover's value says of each other player's, by the rewards so far, or NaN."""
        if self._is_zero_sum == self._is_common:  # Neither, or no reward has told yet.
            return math.nan
        return 1.0 if self._is_common else -1 / max(len(self.agents) - 1, 1)

    def model_at(self, position: Any) -> Model:
        """Return the model of whoever is to move."""
        mover = self.mover_of(position)
        if mover not in self._models:
            model = self._model_source(self.agents[mover], self._first_reset(position))
            check_searchable(model.spec, model.architecture)
            self._models[mover] = model
        return self._models[mover]

    @property
    def only_model(self) -> Model | None:
        """The model of all players, once they are known to share one."""
        first, *others = self._models.values()
        is_shared = len(self._models) == len(self.agents) and all(x is first for x in others)
        return first if is_shared else None


def check_searchable(spec: PolicySpec, architecture: Architecture) -> None:
    actions = spec.actions
    if actions.discrete_count != 1 or actions.continuous_count:
        raise SpaceError(
            f"Search tries each of a list of actions, and {actions.space} is no single choice. "
            "Pick one part in each step, or use best_of, which samples whole episodes."
        )
    if architecture.memory_size:
        raise SettingsError(
            "Search values a position by its observation alone, and this policy has memory. "
            "Train one without, or use best_of."
        )


def in_search(row: int) -> str:
    return "a position that the search has reached"
