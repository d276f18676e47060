"""What the runners of single-agent environments share: counting steps, hooks, ending episodes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import MAX_REWARD, ObsReader, Slot, checked_reward
from maskrl.envs.step_values import Costs, Duration
from maskrl.errors import MaskRLError
from maskrl.spec.spec import PolicySpec


class EnvHooks(Protocol):
    """The receiver of a runner's steps and episode ends."""

    @property
    def wants_steps(self) -> bool:
        """Whether `step` is to be called. A runner asks once."""

    def step(self, step: Step) -> None: ...

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]:
        """Take note of an episode that has ended, and return its custom metrics."""


class EpisodeResult(NamedTuple):
    """A single-agent episode that has ended."""

    row: int
    """Which of the decisions just made ended the episode."""
    slot: int
    number: int
    seed: int | None
    total_reward: float
    length: int
    metrics: dict[str, float]
    final_features: np.ndarray | None
    """What to bootstrap from if the episode was truncated; None if it terminated."""
    final_mask: np.ndarray | None
    """As `Slot.final_mask`."""
    place: str
    """Where `final_features` were read, for an error about them; empty if there are none."""


class EnvRunner(ObsReader):
    """Copies of a single-agent environment, stepped together and reset as their episodes end.

    Call `start` once, then alternate `decisions` and `step`.
    """

    slots: list[Slot]

    def __init__(self, slots: list[Slot], seeds: Iterator[int], hooks: EnvHooks) -> None:
        self.slots = slots
        self.training = False
        """What the hooks are told as `training`. The runner's owner sets it."""
        self.episode_numbers = count()
        """What the episodes are numbered by as they begin. The runner's owner may set it."""
        self.duration: Duration | None = None
        self.costs: Costs | None = None
        """What to read from each step besides its reward. The runner's owner may set them."""
        self.step_values: list[list[float]] = []
        """With either: the duration and then the costs of each step, until the owner takes them."""
        self._seeds = seeds
        self._hooks = hooks
        self._wants_steps = hooks.wants_steps

    def start(self, make_spec: Callable[[FirstReset], PolicySpec]) -> None:
        """Reset every environment. The spec is made as soon as the first has been reset."""

        def on_first_reset(first_reset: FirstReset) -> None:
            self._set_spec(make_spec(first_reset))
            self._allocate_rows(len(self.slots))

        self.restart(on_first_reset)

    @abstractmethod
    def restart(self, on_first_reset: Callable[[FirstReset], None] | None = None) -> None:
        """Abandon the running episodes and reset every environment."""

    def restart_copies(self, indices: set[int]) -> set[int]:
        """Abandon the episodes of these copies, at least. Returns the copies that were reset."""
        self.restart()
        return {slot.index for slot in self.slots}

    @abstractmethod
    def step(self, actions: list[Any]) -> tuple[list[float], list[EpisodeResult]]:
        """Apply an action for each decision. Returns their rewards, and the episodes that ended."""

    def _count_step(self, slot: Slot, reward: Any) -> float:
        """Add a step and its reward to the slot's totals. Returns the reward, checked."""
        slot.steps += 1
        slot.length += 1
        if type(reward) is not float or not -MAX_REWARD < reward < MAX_REWARD:
            try:
                reward = checked_reward(reward)
            except MaskRLError as error:
                raise error._at(slot.place) from None
        slot.total_reward += reward
        return reward

    def _read_step_values(self, slot: Slot, obs: Any, info: Any) -> None:
        try:
            duration = 1.0 if self.duration is None else self.duration.read(obs, info)
            costs = [] if self.costs is None else self.costs.read(obs, info)
        except MaskRLError as error:
            raise error._at(slot.place) from None
        self.step_values.append([duration, *costs])

    def _report_step(self, slot: Slot, action: Any, reward: float, obs: Any, info: Any) -> None:
        step = Step(
            env=slot.env,
            index=slot.index,
            training=self.training,
            action=action,
            reward=reward,
            observation=obs,
            info=info,
            notes=slot.notes,
        )
        self._hooks.step(step)

    def _report_episode_end(
        self, slot: Slot, obs: Any, info: Any, terminated: bool, truncated: bool
    ) -> dict[str, float]:
        """Tell the hooks that the slot's episode has ended. Returns their metrics."""
        episode = EpisodeEnd(
            env=slot.env,
            index=slot.index,
            training=self.training,
            seed=slot.seed,
            total_reward=slot.total_reward,
            length=slot.length,
            terminated=bool(terminated),
            truncated=bool(truncated),
            observation=obs,
            info=info,
            notes=slot.notes,
            _number=slot.episode,
        )
        return self._hooks.episode_end(episode)

    def _keep_final_mask(self, slot: Slot, obs: Any, info: Any, terminated: bool) -> None:
        is_wanted = self.keeps_final_masks and not terminated
        slot.final_mask = self._read_final_mask(slot, obs, info) if is_wanted else None

    def _end_episode(
        self,
        row: int,
        slot: Slot,
        obs: Any,
        info: Any,
        terminated: bool,
        truncated: bool,
        metrics: dict[str, float] | None = None,
        env_mask: Any = None,
    ) -> EpisodeResult:
        """Report the end of the slot's episode, and return its result.

        `metrics` and `env_mask` are for an end that was already reported, before an autoreset.
        """
        if metrics is None:
            self._keep_final_mask(slot, obs, info, terminated)
            metrics = self._report_episode_end(slot, obs, info, terminated, truncated)
        final_features = None
        place = ""
        if not terminated:
            final_features = self._final_features(slot, obs, info, env_mask)
            place = slot.place
        return EpisodeResult(
            row=row,
            slot=slot.index,
            number=slot.episode,
            seed=slot.seed,
            total_reward=slot.total_reward,
            length=slot.length,
            metrics=metrics,
            final_features=final_features,
            final_mask=slot.final_mask,
            place=place,
        )
