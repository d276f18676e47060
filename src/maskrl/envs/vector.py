"""A Gymnasium vector environment, under any autoreset mode, as one stream."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from maskrl.envs.make import holder_of, layers
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import DecisionBatch, Slot, read_attribute
from maskrl.envs.runner import EnvHooks, EnvRunner, EpisodeResult
from maskrl.errors import EnvError
from maskrl.spec.masks.parser import mask_rows
from maskrl.spec.spaces import describe, info_row, unstack

NEXT_STEP, SAME_STEP, DISABLED = "NextStep", "SameStep", "Disabled"


class VectorEnvRunner(EnvRunner):
    """No decision spans two episodes, and an episode's first uses the mask of its reset.

    Under next-step autoreset, a copy whose episode has ended sits out the step that resets it.
    """

    def __init__(self, env: VectorEnv, seeds: Iterator[int], watcher: EnvHooks) -> None:
        self._env = env
        self._core: Any = env.unwrapped
        # Gymnasium 1.0 has only next-step, and neither the attribute nor the key.
        mode = getattr(self._core, "autoreset_mode", env.metadata.get("autoreset_mode", NEXT_STEP))
        self._mode = getattr(mode, "value", mode)
        if self._mode not in (NEXT_STEP, SAME_STEP, DISABLED):
            raise EnvError(f"Unknown autoreset mode {mode!r}. Use gymnasium.vector.AutoresetMode.")
        self._of_singles = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._copies: list[Any] = self._core.envs if isinstance(self._core, SyncVectorEnv) else []
        reachable = self._copies or [None if self._mode == SAME_STEP else env] * env.num_envs
        super().__init__([Slot(index, one) for index, one in enumerate(reachable)], seeds, watcher)
        self._deciding = self.slots
        self._actions: list[Any] = [None] * env.num_envs
        self._before_reset: dict[int, tuple[dict[str, float], Any]] = {}
        self._attributes: dict[str, list[Any]] = {}
        self._holders: dict[str, list[Any]] = {}
        self._warned = False

    def restart(self, on_first_reset: Callable[[FirstReset], None] | None = None) -> None:
        for env in self._copies:
            env.action_space.seed(next(self._seeds))
            env.observation_space.seed(next(self._seeds))
        batch, infos = self._reset(seed=(seed := next(self._seeds)))
        observations = unstack(batch)
        if on_first_reset is not None:
            on_first_reset(self._first_reset(observations[0], info_row(infos, 0)))
        for slot in self.slots:
            slot.begin(seed + slot.index if self._of_singles else None)
        self._deciding = self.slots
        self._observe_all(self.slots, observations, infos)

    def decisions(self) -> DecisionBatch:
        if len(self._deciding) == len(self.slots):
            return self._all
        slots = np.array([slot.index for slot in self._deciding])
        return DecisionBatch(slots, self._all.features[slots], self._all.flat_mask[slots])

    def step(self, actions: list[Any]) -> tuple[list[float], list[EpisodeResult]]:
        acting = self._deciding
        for slot, action in zip(acting, actions, strict=True):
            self._actions[slot.index] = action
        batch, paid, terminated, truncated, infos = self._step()
        observations = unstack(batch)
        rewards, endings = [], []
        for row, slot in enumerate(acting):
            index, ended = slot.index, terminated[slot.index] or truncated[slot.index]
            rewards.append(self._pay(slot, paid[index]))
            if not (ended or self._wants_steps):
                continue
            obs, info, metrics = observations[index], info_row(infos, index), None
            mask = None
            if ended and self._mode == SAME_STEP:
                obs, info = self._final(slot, obs, info, terminated[index])
                metrics, mask = self._before_reset.pop(index, (None, None))
            if self._wants_steps and metrics is None:
                self._tell_step(slot, actions[row], rewards[row], obs, info)
            if ended:
                flags = terminated[index], truncated[index]
                endings.append(self._end(row, slot, obs, info, *flags, metrics, mask))

        ended_seats = [self.slots[ending.slot] for ending in endings]
        if self._mode == SAME_STEP:
            for slot in ended_seats:
                slot.begin(None)
            ended_seats = []
        waiting = {slot.index for slot in ended_seats}
        self._deciding = [slot for slot in self.slots if slot.index not in waiting]
        self._observe_all(self._deciding, observations, infos)
        if ended_seats:
            self._reset_some(ended_seats)
        return rewards, endings

    def _reset(self, **arguments: Any) -> tuple[Any, Any]:
        self._attributes.clear()
        batch, infos = self._env.reset(**arguments)
        if not isinstance(infos, Mapping):
            raise EnvError(
                f"The vector environment's infos are {describe(infos)}. Return a dict of arrays; "
                "take DictInfoToList off."
            )
        return batch, infos

    def _step(self) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        space = self._env.single_action_space
        room: Any = create_empty_array(space, len(self.slots))
        actions = concatenate(space, self._actions, room)
        watched = self._mode == SAME_STEP and self._copies
        if watched:
            self._copies[:] = [_BeforeReset(slot, self._on_final_step) for slot in self.slots]
        try:
            return self._env.step(actions)
        except Exception as error:
            error.add_note(f"maskrl: raised by the vector step after {self.slots[0].place}.")
            raise
        finally:
            self._attributes.clear()
            if watched:
                self._copies[:] = [slot.env for slot in self.slots]

    def _reset_some(self, ended: list[Slot]) -> None:
        seeds: list[int | None] = [None] * len(self.slots)
        for slot in ended:
            if self._mode == DISABLED and self._of_singles:
                seeds[slot.index] = next(self._seeds)
            slot.begin(seeds[slot.index])
        if self._mode == DISABLED:
            chosen = np.isin(self._all.slots, [slot.index for slot in ended])
            seed: Any = seeds if self._of_singles else None
            batch, infos = self._reset(seed=seed, options={"reset_mask": chosen})
        elif not self._deciding:
            batch, *_, infos = self._step()  # Nobody else has a decision to share this step with.
        else:
            return
        self._observe_all(ended, unstack(batch), infos)
        self._deciding = self.slots

    def _observe_all(self, slots: list[Slot], observations: list[Any], infos: Any) -> None:
        for slot in slots:
            self._observe(slot, observations[slot.index], info_row(infos, slot.index), slot.index)

    def _final(self, slot: Slot, reset_obs: Any, info: Any, terminated: bool) -> tuple[Any, Any]:
        """The last observation and info of an episode that a same-step environment has reset."""
        if "final_obs" not in info:
            raise EnvError(
                "the vector environment says that it resets in the same step, but info has no "
                '"final_obs". Return it, or correct metadata["autoreset_mode"].'
            )._at(slot.place)
        obs = info["final_obs"]
        if not (terminated or self._copies or self._warned) and self._looks_reused(
            slot, obs, reset_obs
        ):
            self._warned = True
            warnings.warn(
                f"{slot.place}: the final observation equals the next episode's first. If the "
                "environment reuses its arrays, same-step autoreset has overwritten it, and cut "
                "episodes bootstrap from the wrong state. Return copies, or use next-step mode.",
                stacklevel=1,
            )
        return obs, info.get("final_info", {})

    def _looks_reused(self, slot: Slot, final: Any, first: Any) -> bool:
        rows, _ = self.spec.allocate(3)
        rows[:] = 0
        for obs, row in zip((final, first, slot.obs), rows, strict=True):
            self.spec.features.write(obs, row)
        return np.array_equal(rows[0], rows[1]) and not np.array_equal(rows[0], rows[2])

    def _on_final_step(self, slot: Slot, action: Any, result: tuple[Any, ...]) -> None:
        """Run the callbacks and read the last mask, while the copy is not yet reset."""
        obs, reward, terminated, truncated, info = result
        ahead = copy.copy(slot)
        reward = self._pay(ahead, reward)
        if self._wants_steps:
            self._tell_step(ahead, action, reward, obs, info)
        metrics = self._tell_end(ahead, obs, info, terminated, truncated)
        needs_mask = self.spec.features_need_mask and not terminated
        mask = copy.deepcopy(self._from_env(ahead, self.spec.source)) if needs_mask else None
        self._attributes.clear()
        self._before_reset[slot.index] = metrics, mask

    def _attribute_of(self, slot: Slot, name: str) -> Any:
        if name not in self._holders:
            in_copies = [holder_of(one.env, name) for one in self.slots] if self._copies else []
            self._holders[name] = [holder_of(self._env, name), *in_copies]
        whole, *copies = self._holders[name]
        if whole is None and copies:
            return read_attribute(copies[slot.index], name)
        if name not in self._attributes:  # One call serves every copy, until the next step.
            batch = list(self._core.call(name)) if whole is None else read_attribute(whole, name)
            space = self._env.single_action_space
            self._attributes[name] = mask_rows(batch, len(self.slots), space, f"env.{name}")
        return self._attributes[name][slot.index]

    def _first_reset(self, obs: Any, info: Any) -> FirstReset:
        def has(name: str) -> bool:
            # Reading a name that an async copy lacks would end its process.
            in_copies = self._of_singles and all(self._core.call("has_wrapper_attr", name))
            return in_copies or holder_of(self._env, name) is not None

        def find_layers() -> list[Any]:
            if isinstance(self._core, AsyncVectorEnv):  # A spare copy, as it builds one itself.
                with closing(self._core.env_fns[0]()) as spare:
                    return layers(self._env) + layers(spare)
            return layers(self._env) + (layers(self._copies[0]) if self._copies else [])

        spaces = self._env.single_observation_space, self._env.single_action_space
        return FirstReset(
            *spaces, obs, info, find_layers, has, partial(self._attribute_of, self.slots[0])
        )


class _BeforeReset(gym.Wrapper):
    """Stands in for a copy during one same-step `SyncVectorEnv.step`.

    That method keeps the final observation without copying it and resets at once, so this is the
    only moment to see the end of the episode.
    """

    def __init__(self, slot: Slot, on_final_step: Callable[[Slot, Any, Any], None]) -> None:
        super().__init__(slot.env)
        self._seat, self._on_final_step = slot, on_final_step

    def step(self, action: Any) -> Any:
        result = obs, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            return result
        self._on_final_step(self._seat, action, result)
        return copy.deepcopy(obs), reward, terminated, truncated, _arrays_copied(info)


def _arrays_copied(info: Any) -> Any:
    if isinstance(info, dict):
        return {key: _arrays_copied(value) for key, value in info.items()}
    return copy.copy(info) if isinstance(info, np.ndarray | list) else info
