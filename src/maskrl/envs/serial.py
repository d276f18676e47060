"""The runner for separate copies of a Gymnasium environment."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.envs.gym_compat import malformed_reset, with_info, with_truncation
from maskrl.envs.make import holder_of, layers
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import (
    MAX_ACTION_HISTORY,
    MAX_REWARD,
    DecisionBatch,
    Slot,
    copy_action,
    read_attribute,
    seeded_reset,
)
from maskrl.envs.runner import EnvHooks, EnvRunner, EpisodeResult
from maskrl.envs.watch.wrappers import Who, WrapperTrace
from maskrl.errors import EnvError, MaskRLError, note_raised_by_step
from maskrl.spec.spaces import describe


class SerialEnvRunner(EnvRunner):
    """A runner that steps its copies one after another. Each episode gets its own seed.

    If the seeds run out, a copy rests once its episode has ended.
    """

    def __init__(
        self, envs: list[Any], seeds: Iterator[int], hooks: EnvHooks, max_steps: int | None = None
    ) -> None:
        super().__init__([Slot(index, env) for index, env in enumerate(envs)], seeds, hooks)
        self._max_steps = max_steps
        self._running = self.slots
        self._holders: dict[tuple[int, str], Any] = {}
        """The layer that has an attribute, by the copy's index and the attribute's name."""

    def restart(self, on_first_reset: Callable[[FirstReset], None] | None = None) -> None:
        for slot in self.slots:
            seed = next(self._seeds)
            # Some environments draw their states with `action_space.sample()`.
            slot.env.action_space.seed(seed)
            slot.env.observation_space.seed(seed + 1)
            obs, info = self._reset(slot, seed)
            if on_first_reset is not None:
                if slot.index == 0:
                    on_first_reset(self._first_reset(obs, info))
                else:
                    self._check_same_spaces(slot)
            self._observe(slot, obs, info, slot.index)

    def restart_copies(self, indices: set[int]) -> set[int]:
        for index in sorted(indices):
            obs, info = self._reset(self.slots[index], next(self._seeds))
            self._observe(self.slots[index], obs, info, index)
        return indices

    def wake(self) -> None:
        """Begin a new episode in each copy, when all rest and there are seeds again."""
        self._running = self.slots
        self.restart_copies({slot.index for slot in self.slots})

    def decisions(self) -> DecisionBatch:
        if self._running is self.slots:
            return self._rows
        rows = np.array([slot.index for slot in self._running], np.int64)
        return DecisionBatch(rows, self._rows.features[rows], self._rows.masks[rows])

    def step(self, actions: list[Any]) -> tuple[list[float], list[EpisodeResult]]:
        rewards = []
        episodes = []
        reads_values = self.duration is not None or self.costs is not None
        for slot, action in zip(self._running, actions, strict=True):
            if slot.length < MAX_ACTION_HISTORY:
                slot.action_history.append(action if type(action) is int else copy_action(action))
            watch = self._watch
            try:
                if watch is None:
                    result = slot.env.step(action)
                else:
                    with watch.judging_failure(), self._trace_of(slot)[0].stepping():
                        result = slot.env.step(action)
            except Exception as error:
                note_raised_by_step(error, f"step({action!r})", slot.place)
                raise
            try:
                obs, reward, terminated, truncated, info = (
                    result if len(result) == 5 else with_truncation(result)
                )
                ended = bool(terminated or truncated)
            except (TypeError, ValueError):
                raise _malformed_step(result)._at(slot.place) from None
            # The usual case of `_count_step`, whose call would cost more than this.
            if type(reward) is float and -MAX_REWARD < reward < MAX_REWARD:
                slot.steps += 1
                slot.length += 1
                slot.total_reward += reward
            else:
                reward = self._count_step(slot, reward)
            rewards.append(reward)
            if reads_values:
                self._read_step_values(slot, obs, info)
            if watch is not None:
                watch.see_outcome(slot, action, reward, terminated)
            if self._wants_steps:
                self._report_step(slot, action, reward, obs, info)
            if ended or slot.length == self._max_steps:
                truncated = truncated or not ended
                episode = self._end_episode(slot.index, slot, obs, info, terminated, truncated)
                episodes.append(episode)
                seed = next(self._seeds, None)
                if seed is None:
                    self._running = [other for other in self._running if other is not slot]
                    continue
                obs, info = self._reset(slot, seed)
            self._observe(slot, obs, info, slot.index)
        return rewards, episodes

    def _reset(self, slot: Slot, seed: int) -> tuple[Any, Any]:
        """Start an episode, and return its first observation and info."""
        slot.episode = next(self.episode_numbers)
        result = seeded_reset(slot, seed)
        obs_and_info = with_info(result, slot.env.observation_space)
        if obs_and_info is None:
            raise malformed_reset(result)._at(slot.place)
        return obs_and_info

    def _check_same_spaces(self, slot: Slot) -> None:
        try:
            self.spec.check_fits(slot.env.observation_space, slot.env.action_space)
        except MaskRLError as error:
            raise EnvError(
                f"Environment {slot.index} has the spaces {slot.env.observation_space} and "
                f"{slot.env.action_space}, unlike environment 0. Give every copy the same spaces."
            ) from error

    def _action_space_of(self, slot: Slot) -> Space:
        return slot.env.action_space

    def _trace_of(self, slot: Slot) -> tuple[WrapperTrace, Who]:
        if slot.trace is None:
            slot.trace = WrapperTrace(slot.env)
        return slot.trace, None

    def _attribute_of(self, slot: Slot, name: str) -> Any:
        holder = self._holders.get((slot.index, name))
        if holder is None:
            holder = holder_of(slot.env, name)
            self._holders[slot.index, name] = holder
        return read_attribute(holder, name)

    def _first_reset(self, obs: Any, info: Any) -> FirstReset:
        env = self.slots[0].env
        return FirstReset(
            observation_space=env.observation_space,
            action_space=env.action_space,
            obs=obs,
            info=info,
            find_layers=lambda: layers(env),
            has_attribute=lambda name: holder_of(env, name) is not None,
            read_attribute=partial(self._attribute_of, self.slots[0]),
            place=self.slots[0].place,
            watch=self.watch,
        )


def _malformed_step(result: Any) -> EnvError:
    shown = [describe(x) for x in result] if isinstance(result, tuple) else result
    return EnvError(
        "step must return (observation, reward, terminated, truncated, info), where "
        f"terminated and truncated are one boolean each, but it returned {shown}."
    )
