"""A stream of decisions: batches of "these must decide now", from one-agent environments."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import ObsReader, Slot, checked_reward
from maskrl.errors import MaskRLError
from maskrl.spec.spec import PolicySpec


class EnvHooks(Protocol):
    @property
    def wants_steps(self) -> bool: ...

    def step(self, step: Step) -> None: ...

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]: ...


class EpisodeResult(NamedTuple):
    row: int
    """Which of the decisions just made ended its episode."""
    slot: int
    seed: int | None
    total_reward: float
    length: int
    metrics: dict[str, float]
    final_features: np.ndarray | None
    """What to bootstrap from if the episode was cut short; None if it terminated."""
    place: str


class EnvRunner(ObsReader):
    """Call `start` once, then alternate `decisions` and `step`."""

    slots: list[Slot]

    def __init__(self, slots: list[Slot], seeds: Iterator[int], watcher: EnvHooks) -> None:
        self.training = False
        self.slots, self._seeds, self._watcher = slots, seeds, watcher
        self._wants_steps = watcher.wants_steps

    def start(self, make_spec: Callable[[FirstReset], PolicySpec]) -> None:
        """Reset every environment. The spec is made as soon as the first has shown itself."""

        def bind(first_reset: FirstReset) -> None:
            self._bind(make_spec(first_reset))
            self._make_room(len(self.slots))

        self.restart(bind)

    @abstractmethod
    def restart(self, on_first_reset: Callable[[FirstReset], None] | None = None) -> None:
        """Abandon the running episodes and reset every environment."""

    @abstractmethod
    def step(self, actions: list[Any]) -> tuple[list[float], list[EpisodeResult]]:
        """Apply an action for each decision. Returns their rewards, and the episodes that ended."""

    def _pay(self, slot: Slot, reward: Any) -> float:
        """Count a step and check its reward."""
        slot.steps += 1
        slot.length += 1
        if type(reward) is not float or not -3e38 < reward < 3e38:
            try:
                reward = checked_reward(reward)
            except MaskRLError as error:
                raise error._at(slot.place) from None
        slot.total_reward += reward
        return reward

    def _tell_step(self, slot: Slot, action: Any, reward: float, obs: Any, info: Any) -> None:
        self._watcher.step(Step(action=action, reward=reward, **self._about(slot, obs, info)))

    def _end(
        self,
        row: int,
        slot: Slot,
        obs: Any,
        info: Any,
        terminated: bool,
        truncated: bool,
        metrics: dict[str, float] | None = None,
        from_env: Any = None,
    ) -> EpisodeResult:
        """Close the seat's episode. The last two arguments are for what was had before a reset."""
        if metrics is None:
            metrics = self._tell_end(slot, obs, info, terminated, truncated)
        final, place = None, ""
        if not terminated:
            final, place = self._final_features(slot, obs, info, from_env), slot.place
        return EpisodeResult(
            row, slot.index, slot.seed, slot.total_reward, slot.length, metrics, final, place
        )

    def _tell_end(
        self, slot: Slot, obs: Any, info: Any, terminated: bool, truncated: bool
    ) -> dict[str, float]:
        return self._watcher.episode_end(
            EpisodeEnd(
                seed=slot.seed,
                total_reward=slot.total_reward,
                length=slot.length,
                terminated=bool(terminated),
                truncated=bool(truncated),
                **self._about(slot, obs, info),
            )
        )

    def _about(self, slot: Slot, obs: Any, info: Any) -> dict[str, Any]:
        whose = {"env": slot.env, "index": slot.index, "training": self.training}
        return whose | {"observation": obs, "info": info, "notes": slot.notes}
