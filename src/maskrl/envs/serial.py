"""Copies of a single Gymnasium environment as one stream."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from maskrl.envs.gym_compat import with_info, with_truncation
from maskrl.envs.make import holder_of, layers
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import (
    MAX_ACTION_HISTORY,
    DecisionBatch,
    Slot,
    kept,
    read_attribute,
    seeded_reset,
)
from maskrl.envs.runner import EnvHooks, EnvRunner, EpisodeResult
from maskrl.errors import EnvError, MaskRLError
from maskrl.spec.spaces import describe


class SerialEnvRunner(EnvRunner):
    """Steps the copies in turn. Each episode gets its own seed."""

    def __init__(
        self, envs: list[Any], seeds: Iterator[int], watcher: EnvHooks, max_steps: int | None = None
    ) -> None:
        super().__init__([Slot(index, env) for index, env in enumerate(envs)], seeds, watcher)
        self._max_steps = max_steps
        self._holders: dict[tuple[int, str], Any] = {}

    def restart(self, on_first_reset: Callable[[FirstReset], None] | None = None) -> None:
        for slot in self.slots:
            # Some environments draw their states with `action_space.sample()`.
            seed = next(self._seeds)
            slot.env.action_space.seed(seed)
            slot.env.observation_space.seed(seed + 1)
            obs, info = self._reset(slot, seed)
            if on_first_reset is not None and slot.index == 0:
                on_first_reset(self._first_reset(obs, info))
            elif on_first_reset is not None:
                self._check_same_spaces(slot)
            self._observe(slot, obs, info, slot.index)

    def decisions(self) -> DecisionBatch:
        return self._all

    def step(self, actions: list[Any]) -> tuple[list[float], list[EpisodeResult]]:
        rewards, endings = [], []
        for slot, action in zip(self.slots, actions, strict=True):
            if slot.length < MAX_ACTION_HISTORY:
                slot.action_history.append(action if type(action) is int else kept(action))
            try:
                result = slot.env.step(action)
            except Exception as error:
                error.add_note(f"maskrl: raised by step({action!r}) after {slot.place}.")
                raise
            try:
                obs, reward, terminated, truncated, info = (
                    result if len(result) == 5 else with_truncation(result)
                )
                ended = bool(terminated or truncated)
            except (TypeError, ValueError):
                raise EnvError(
                    "step must return (observation, reward, terminated, truncated, info), where "
                    "terminated and truncated are one boolean each, but it returned "
                    f"{[describe(x) for x in result] if isinstance(result, tuple) else result}."
                )._at(slot.place) from None
            rewards.append(reward := self._pay(slot, reward))
            if self._wants_steps:
                self._tell_step(slot, action, reward, obs, info)
            if ended or slot.length == self._max_steps:
                truncated = truncated or not ended
                endings.append(self._end(slot.index, slot, obs, info, terminated, truncated))
                obs, info = self._reset(slot, next(self._seeds))
            self._observe(slot, obs, info, slot.index)
        return rewards, endings

    def _check_same_spaces(self, slot: Slot) -> None:
        try:
            self.spec.check_fits(slot.env.observation_space, slot.env.action_space)
        except MaskRLError as error:
            raise EnvError(
                f"Environment {slot.index} has the spaces {slot.env.observation_space} and "
                f"{slot.env.action_space}, unlike environment 0. Give every copy the same spaces."
            ) from error

    def _reset(self, slot: Slot, seed: int) -> tuple[Any, Any]:
        result = seeded_reset(slot, seed)
        if (pair := with_info(result, slot.env.observation_space)) is None:
            message = f"reset returned {describe(result)}. Return (observation, info)."
            raise EnvError(message)._at(slot.place)
        return pair

    def _attribute_of(self, slot: Slot, name: str) -> Any:
        if (holder := self._holders.get((slot.index, name))) is None:
            holder = self._holders[slot.index, name] = holder_of(slot.env, name)
        return read_attribute(holder, name)

    def _first_reset(self, obs: Any, info: Any) -> FirstReset:
        env = self.slots[0].env
        return FirstReset(
            env.observation_space,
            env.action_space,
            obs,
            info,
            find_layers=lambda: layers(env),
            has=lambda name: holder_of(env, name) is not None,
            attribute=partial(self._attribute_of, self.slots[0]),
        )
