"""A stream of decisions: batches of "these must decide now", whatever kind of environment."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from maskrl.envs.detection import FirstLook, masks_differ
from maskrl.envs.events import EpisodeEnd, Step
from maskrl.errors import EnvError, MaskError, MaskRLError, NonFiniteError
from maskrl.spec.mask_source import STANDARD_NAMES, MaskSource
from maskrl.spec.spaces import describe, numeric
from maskrl.spec.spec import Spec


class Watcher(Protocol):
    @property
    def wants_steps(self) -> bool: ...

    def step(self, step: Step) -> None: ...

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]: ...


@dataclass(slots=True)
class Seat:
    """Whoever makes one sequence of decisions: here, one copy of the environment."""

    index: int
    env: Any
    steps: int = 0
    length: int = 0
    total_reward: float = 0.0
    seed: int | None = None
    obs: Any = None
    info: Any = None
    notes: dict[str, Any] = field(default_factory=dict)
    memory: np.ndarray | None = None
    """What a recurrent policy remembers of this episode."""

    def begin(self, seed: int | None) -> None:
        self.seed, self.length, self.total_reward, self.notes = seed, 0, 0.0, {}
        self.memory = None

    @property
    def place(self) -> str:
        episode = "its episode" if self.seed is None else f"the episode with seed {self.seed}"
        within = f"step {self.length} of" if self.length else "the reset of"
        return f"environment {self.index}, step {self.steps} ({within} {episode})"


class Decisions(NamedTuple):
    """Who must decide now. The arrays have a row for each and are valid until the next step."""

    seats: np.ndarray
    features: np.ndarray
    flags: np.ndarray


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


class Stream(ABC):
    """Call `start` once, then alternate `decisions` and `step`."""

    spec: Spec

    def __init__(self, seats: list[Seat], seeds: Iterator[int], watcher: Watcher) -> None:
        self.training = False
        self.seats, self._seeds, self._watcher = seats, seeds, watcher
        self._wants_steps = watcher.wants_steps

    def start(self, make_spec: Callable[[FirstLook], Spec]) -> None:
        """Reset every environment. The spec is made as soon as the first has shown itself."""

        def bind(look: FirstLook) -> None:
            self.spec = make_spec(look)
            source = self.spec.source
            self._twins = [self.spec.reading(twin) for twin in source.twins]
            self._expects_none = source.place == "absent" and self.spec.actions.width > 0
            self._all = Decisions(np.arange(len(self.seats)), *self.spec.rows(len(self.seats)))
            self._rows = list(zip(self._all.features, self._all.flags, strict=True))

        self.restart(bind)

    @abstractmethod
    def restart(self, on_first_look: Callable[[FirstLook], None] | None = None) -> None:
        """Abandon the running episodes and reset every environment."""

    @abstractmethod
    def decisions(self) -> Decisions: ...

    @abstractmethod
    def step(self, actions: list[Any]) -> tuple[list[float], list[Ending]]:
        """Apply an action for each decision. Returns their rewards, and the episodes that ended."""

    @abstractmethod
    def _attribute_of(self, seat: Seat, name: str) -> Any:
        """An attribute of the seat's environment, or its method's result."""

    def _from_env(self, seat: Seat, source: MaskSource) -> Any:
        """The mask if it is in the environment, else None."""
        if source.place != "env":
            return None
        try:
            mask = self._attribute_of(seat, str(source.keys[0]))
        except Exception as error:
            if not isinstance(error, MaskRLError):
                error.add_note(f"maskrl: raised by {source.name} in {seat.place}.")
            raise
        if mask is None:
            raise MaskError(f"{source.name} gave None. Give a mask for every decision.")
        return mask

    def _pay(self, seat: Seat, reward: Any) -> float:
        """Count a step and check its reward."""
        seat.steps += 1
        seat.length += 1
        if type(reward) is not float:
            reward = _as_float(reward, seat)
        if not -3e38 < reward < 3e38:
            shown = "NaN" if math.isnan(reward) else f"{reward} (not finite in float32)"
            raise NonFiniteError(
                f"the reward is {shown}. Look for a division by zero or an overflow where the "
                "environment computes it."
            ).at(seat.place)
        seat.total_reward += reward
        return reward

    def _observe(self, seat: Seat, obs: Any, info: Any) -> None:
        """Make this the seat's next decision."""
        seat.obs, seat.info = obs, info
        try:
            source = self.spec.source
            from_env = self._from_env(seat, source) if source.place == "env" else None
            self.spec.read(obs, info, *self._rows[seat.index], from_env)
            if self._twins and (seat.steps * len(self.seats) < 2048 or seat.steps % 61 == 0):
                self._compare_twins(seat)
            if self._expects_none and info:
                _refuse_late_mask(info)
        except MaskRLError as error:
            raise error.at(seat.place) from None

    def _compare_twins(self, seat: Seat) -> None:
        """First states often allow everything, so masks that agreed then may still differ."""
        (features,), (flags,) = self.spec.rows(1)
        for twin in self._twins:
            twin.read(seat.obs, seat.info, features, flags, self._from_env(seat, twin.source))
            if not np.array_equal(flags, self._rows[seat.index][1], equal_nan=True):
                raise masks_differ([self.spec.source, twin.source])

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
            (final,), (flags,) = self.spec.rows(1)
            place = seat.place
            try:
                if self.spec.features_need_mask:
                    if from_env is None:
                        from_env = self._from_env(seat, self.spec.source)
                    self.spec.read(obs, info, final, flags, from_env)
                else:
                    self.spec.features.write(obs, final)
            except MaskRLError as error:
                raise error.at(place) from None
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


def read_attribute(holder: Any, name: str) -> Any:
    value = getattr(holder, name)
    return value() if callable(value) else value


def _as_float(reward: Any, seat: Seat) -> float:
    if isinstance(reward, int | np.floating | np.integer):
        return float(reward)
    array = numeric(reward)
    if array is None or array.size != 1:
        raise EnvError(f"the reward is {describe(reward)}. Return one number.").at(seat.place)
    return float(array.item())


def _refuse_late_mask(info: Mapping[str, Any]) -> None:
    for name in (*STANDARD_NAMES, "legal_actions", "valid_actions", "legal_moves"):
        if name in info:
            raise MaskError(
                f'info["{name}"] appeared, but the first reset gave none, so no mask is in use. '
                'Return it from reset too, or pass mask="none" to ignore it.'
            )
