"""A stream of decisions: batches of "these must decide now", from one-agent environments."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from maskrl.envs.detection import FirstLook
from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.reader import Reader, Seat, checked_reward
from maskrl.errors import MaskRLError
from maskrl.spec.spec import Spec


class Watcher(Protocol):
    @property
    def wants_steps(self) -> bool: ...

    def step(self, step: Step) -> None: ...

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]: ...


class Ending(NamedTuple):
    row: int
    """Which of the decisions just made ended its episode."""
    seat: int
    seed: int | None
    total_reward: float
    length: int
    metrics: dict[str, float]
    final_features: np.ndarray | None
    """What to bootstrap from if the episode was cut short; None if it terminated."""
    place: str


class Stream(Reader):
    """Call `start` once, then alternate `decisions` and `step`."""

    seats: list[Seat]

    def __init__(self, seats: list[Seat], seeds: Iterator[int], watcher: Watcher) -> None:
        self.training = False
        self.seats, self._seeds, self._watcher = seats, seeds, watcher
        self._wants_steps = watcher.wants_steps

    def start(self, make_spec: Callable[[FirstLook], Spec]) -> None:
        """Reset every environment. The spec is made as soon as the first has shown itself."""

        def bind(look: FirstLook) -> None:
            self._bind(make_spec(look))
            self._make_room(len(self.seats))

        self.restart(bind)

    @abstractmethod
    def restart(self, on_first_look: Callable[[FirstLook], None] | None = None) -> None:
        """Abandon the running episodes and reset every environment."""

    @abstractmethod
    def step(self, actions: list[Any]) -> tuple[list[float], list[Ending]]:
        """Apply an action for each decision. Returns their rewards, and the episodes that ended."""

    def _pay(self, seat: Seat, reward: Any) -> float:
        """Count a step and check its reward."""
        seat.steps += 1
        seat.length += 1
        if type(reward) is not float or not -3e38 < reward < 3e38:
            try:
                reward = checked_reward(reward)
            except MaskRLError as error:
                raise error._at(seat.place) from None
        seat.total_reward += reward
        return reward

    def _tell_step(self, seat: Seat, action: Any, reward: float, obs: Any, info: Any) -> None:
        self._watcher.step(Step(action=action, reward=reward, **self._about(seat, obs, info)))

    def _end(
        self,
        row: int,
        seat: Seat,
        obs: Any,
        info: Any,
        terminated: bool,
        truncated: bool,
        metrics: dict[str, float] | None = None,
        from_env: Any = None,
    ) -> Ending:
        """Close the seat's episode. The last two arguments are for what was had before a reset."""
        if metrics is None:
            metrics = self._tell_end(seat, obs, info, terminated, truncated)
        final, place = None, ""
        if not terminated:
            final, place = self._final_features(seat, obs, info, from_env), seat.place
        return Ending(
            row, seat.index, seat.seed, seat.total_reward, seat.length, metrics, final, place
        )

    def _tell_end(
        self, seat: Seat, obs: Any, info: Any, terminated: bool, truncated: bool
    ) -> dict[str, float]:
        return self._watcher.episode_end(
            EpisodeEnd(
                seed=seat.seed,
                total_reward=seat.total_reward,
                length=seat.length,
                terminated=bool(terminated),
                truncated=bool(truncated),
                **self._about(seat, obs, info),
            )
        )

    def _about(self, seat: Seat, obs: Any, info: Any) -> dict[str, Any]:
        whose = {"env": seat.env, "index": seat.index, "training": self.training}
        return whose | {"observation": obs, "info": info, "notes": seat.notes}
