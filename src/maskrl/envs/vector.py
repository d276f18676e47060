"""The runner for a Gymnasium vector environment, under any autoreset mode."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from maskrl.envs.make import holder_of, layers
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import DecisionBatch, Reading, Slot, read_attribute
from maskrl.envs.runner import EnvHooks, EnvRunner, EpisodeResult
from maskrl.envs.watch.wrappers import Who, WrapperTrace
from maskrl.errors import EnvError, note_raised_by_step
from maskrl.spec.masks.parser import mask_rows
from maskrl.spec.rows import content_of
from maskrl.spec.spaces import as_numpy, describe, info_row, unstack

# The values of `gymnasium.vector.AutoresetMode`, which Gymnasium 1.0 lacks.
NEXT_STEP = "NextStep"
SAME_STEP = "SameStep"
DISABLED = "Disabled"


class VectorEnvRunner(EnvRunner):
    """A runner for one vector environment, with a slot for each of its copies.

    No decision spans two episodes, and an episode's first uses the mask of its reset. So under
    next-step autoreset, a copy whose episode has ended sits out the step that resets it.
    """

    def __init__(self, env: VectorEnv, seeds: Iterator[int], hooks: EnvHooks) -> None:
        self._env = env
        self._unwrapped: Any = env.unwrapped
        self._mode = _autoreset_mode(env)
        self._wraps_single_envs = isinstance(self._unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._copies: list[Any] = []
        """A `SyncVectorEnv`'s own list of its copies. Those of other kinds cannot be reached."""
        if isinstance(self._unwrapped, SyncVectorEnv):
            self._copies = self._unwrapped.envs
        stand_in = None if self._mode == SAME_STEP else env  # See `EpisodeEnd.env`.
        slot_envs = self._copies or [stand_in] * env.num_envs
        slots = [Slot(index, slot_env) for index, slot_env in enumerate(slot_envs)]
        super().__init__(slots, seeds, hooks)
        self._due = self.slots
        self._actions: list[Any] = [None] * env.num_envs
        """Each copy's latest action. One that sits out a step repeats it, and it is ignored."""
        self._before_reset: dict[int, tuple[dict[str, float], Any]] = {}
        """The metrics and last mask of each copy that same-step autoreset has just reset."""
        self._attribute_rows: dict[str, list[Any]] = {}
        """An attribute's value for each copy, by its name. It holds until the next step."""
        self._holders: dict[str, list[Any]] = {}
        """The layer that has an attribute in the vector environment, and then in each copy."""
        self._has_warned = False
        self._trace: WrapperTrace | None = None

    def restart(self, on_first_reset: Callable[[FirstReset], None] | None = None) -> None:
        for env in self._copies:
            env.action_space.seed(next(self._seeds))
            env.observation_space.seed(next(self._seeds))
        seed = next(self._seeds)
        batch, infos = self._reset_env(seed=seed)
        observations = unstack(batch, self._env.single_observation_space)
        if on_first_reset is not None:
            on_first_reset(self._first_reset(observations[0], info_row(infos, 0)))
        for slot in self.slots:
            slot.begin_episode(seed + slot.index if self._wraps_single_envs else None)
        self._due = self.slots
        self._observe_all(self.slots, observations, infos)

    def decisions(self) -> DecisionBatch:
        if len(self._due) == len(self.slots):
            return self._rows
        slots = np.array([slot.index for slot in self._due])
        return DecisionBatch(slots, self._rows.features[slots], self._rows.masks[slots])

    def step(self, actions: list[Any]) -> tuple[list[float], list[EpisodeResult]]:
        acting = self._due
        for slot, action in zip(acting, actions, strict=True):
            self._actions[slot.index] = action
        batch, *outcomes, infos = self._step_env()
        raw_rewards, terminated, truncated = map(as_numpy, outcomes)
        observations = unstack(batch, self._env.single_observation_space)
        rewards = []
        episodes = []
        reads_values = self.duration is not None or self.costs is not None
        for row, slot in enumerate(acting):
            index = slot.index
            ended = terminated[index] or truncated[index]
            rewards.append(self._count_step(slot, raw_rewards[index]))
            if self._watch is not None:
                self._watch.see_outcome(slot, actions[row], rewards[row], terminated[index])
            if not (ended or self._wants_steps or reads_values):
                continue
            obs = observations[index]
            info = info_row(infos, index)
            metrics = None
            env_mask = None
            if ended and self._mode == SAME_STEP:
                obs, info = self._final_obs_and_info(slot, obs, info, terminated[index])
                metrics, env_mask = self._before_reset.pop(index, (None, None))
            if reads_values:
                self._read_step_values(slot, obs, info)
            if self._wants_steps and metrics is None:  # With metrics, it has been reported.
                self._report_step(slot, actions[row], rewards[row], obs, info)
            if ended:
                episode = self._end_episode(
                    row, slot, obs, info, terminated[index], truncated[index], metrics, env_mask
                )
                episodes.append(episode)

        to_reset = [self.slots[episode.slot] for episode in episodes]
        if self._mode == SAME_STEP:  # The environment has reset them already.
            for slot in to_reset:
                slot.begin_episode(None)
            to_reset = []
        sitting_out = {slot.index for slot in to_reset}
        self._due = [slot for slot in self.slots if slot.index not in sitting_out]
        self._observe_all(self._due, observations, infos)
        if to_reset:
            self._reset_ended(to_reset)
        return rewards, episodes

    def read_again(self, slots: list[Any]) -> dict[Slot, list[Reading]]:
        self._attribute_rows.clear()
        return super().read_again(slots)

    def _reset_env(self, **arguments: Any) -> tuple[Any, Any]:
        self._attribute_rows.clear()
        with nullcontext() if self._trace is None else self._trace.resetting():
            batch, infos = self._env.reset(**arguments)
        if not isinstance(infos, Mapping):
            raise EnvError(
                f"The vector environment's infos are {describe(infos)}. Return a dict of arrays; "
                "take DictInfoToList off."
            )
        return batch, infos

    def _step_env(self) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the vector environment with each copy's latest action."""
        space = self._env.single_action_space
        empty_batch: Any = create_empty_array(space, len(self.slots))
        actions = concatenate(space, self._actions, empty_batch)
        intercepts_resets = self._mode == SAME_STEP and self._copies
        if intercepts_resets:
            self._copies[:] = [_FinalStepHook(slot, self._on_final_step) for slot in self.slots]
        try:
            if self._watch is None or self._trace is None:
                return self._env.step(actions)
            with self._watch.judging_failure(), self._trace.stepping():
                return self._env.step(actions)
        except Exception as error:
            note_raised_by_step(error, "the vector step", self.slots[0].place)
            raise
        finally:
            self._attribute_rows.clear()
            if intercepts_resets:
                self._copies[:] = [slot.env for slot in self.slots]

    def _reset_ended(self, ended: list[Slot]) -> None:
        """Begin these slots' next episodes, now or, under next-step autoreset, in the next step."""
        seeds: list[int | None] = [None] * len(self.slots)
        for slot in ended:
            if self._mode == DISABLED and self._wraps_single_envs:
                seeds[slot.index] = next(self._seeds)
            slot.begin_episode(seeds[slot.index])
        if self._mode == DISABLED:
            reset_mask = np.isin(self._rows.slots, [slot.index for slot in ended])
            seed: Any = seeds if self._wraps_single_envs else None
            batch, infos = self._reset_env(seed=seed, options={"reset_mask": reset_mask})
        elif not self._due:  # Nobody else has a decision to share the resetting step with.
            batch, *_, infos = self._step_env()
        else:
            return
        self._observe_all(ended, unstack(batch, self._env.single_observation_space), infos)
        self._due = self.slots

    def _observe_all(self, slots: list[Slot], observations: list[Any], infos: Any) -> None:
        for slot in slots:
            self._observe(slot, observations[slot.index], info_row(infos, slot.index), slot.index)

    def _final_obs_and_info(
        self, slot: Slot, reset_obs: Any, info: Any, terminated: bool
    ) -> tuple[Any, Any]:
        """Return the last observation and info of an episode that same-step autoreset has left."""
        if "final_obs" not in info:
            raise EnvError(
                "the vector environment says that it resets in the same step, but info has no "
                '"final_obs". Return it, or correct metadata["autoreset_mode"].'
            )._at(slot.place)
        final_obs = info["final_obs"]
        # A terminal observation is not used, and `_FinalStepHook` copies those that it can reach.
        needs_check = not (terminated or self._copies or self._has_warned)
        if needs_check and self._looks_overwritten(slot, final_obs, reset_obs):
            self._has_warned = True
            warnings.warn(
                f"{slot.place}: the final observation equals the next episode's first. If the "
                "environment reuses its arrays, same-step autoreset has overwritten it, and cut "
                "episodes bootstrap from the wrong state. Return copies, or use next-step mode.",
                stacklevel=1,
            )
        return final_obs, info.get("final_info", {})

    def _looks_overwritten(self, slot: Slot, final_obs: Any, reset_obs: Any) -> bool:
        """Whether the final observation equals the one after it, but not the one before it."""
        rows, _ = self.spec.allocate(3)
        rows[:] = 0
        final, following, preceding = (
            content_of(self.spec.read_without_mask(obs, row))
            for obs, row in zip((final_obs, reset_obs, slot.obs), rows, strict=True)
        )
        return final == following != preceding

    def _on_final_step(self, slot: Slot, action: Any, result: tuple[Any, ...]) -> None:
        """Run the hooks and read the last mask, while the copy is not yet reset."""
        obs, reward, terminated, truncated, info = result
        stepped = copy.copy(slot)  # `step` counts this step for the slot itself, later.
        reward = self._count_step(stepped, reward)
        if self._wants_steps:
            self._report_step(stepped, action, reward, obs, info)
        self._keep_final_mask(slot, obs, info, terminated)
        metrics = self._report_episode_end(stepped, obs, info, terminated, truncated)
        env_mask = None
        if self.spec.features_need_mask and not terminated:
            env_mask = copy.deepcopy(self._env_mask(stepped, self.spec.source))
        self._attribute_rows.clear()
        self._before_reset[slot.index] = metrics, env_mask

    def _read_final_mask(self, slot: Slot, obs: Any, info: Any) -> np.ndarray | None:
        """Return None for a copy out of reach that has been reset: its mask is the next one's."""
        has_been_reset = self._mode == SAME_STEP and not self._copies
        if has_been_reset and self.spec.source.place == "env":
            return None
        return super()._read_final_mask(slot, obs, info)

    def _action_space_of(self, slot: Slot) -> gym.Space | None:
        is_passed_on = self._env.single_action_space is self._unwrapped.single_action_space
        return slot.env.action_space if self._copies and is_passed_on else None

    def _trace_of(self, slot: Slot) -> tuple[WrapperTrace, Who]:
        if self._trace is None:
            self._trace = WrapperTrace(self._env, copies=self._copies)
        return self._trace, slot.index

    def _end_watch(self) -> None:
        super()._end_watch()
        self._trace = None

    def _attribute_of(self, slot: Slot, name: str) -> Any:
        if name not in self._holders:
            in_copies = [holder_of(x.env, name) for x in self.slots] if self._copies else []
            self._holders[name] = [holder_of(self._env, name), *in_copies]
        vector_holder, *copy_holders = self._holders[name]
        if vector_holder is None and copy_holders:
            return read_attribute(copy_holders[slot.index], name)
        if name not in self._attribute_rows:  # One call serves every copy, until the next step.
            if vector_holder is None:
                batch = list(self._unwrapped.call(name))
            else:
                batch = read_attribute(vector_holder, name)
            space = self._env.single_action_space
            self._attribute_rows[name] = mask_rows(batch, len(self.slots), space, f"env.{name}")
        return self._attribute_rows[name][slot.index]

    def _first_reset(self, obs: Any, info: Any) -> FirstReset:
        return FirstReset(
            observation_space=self._env.single_observation_space,
            action_space=self._env.single_action_space,
            obs=obs,
            info=info,
            find_layers=self._find_layers,
            has_attribute=self._has_attribute,
            read_attribute=partial(self._attribute_of, self.slots[0]),
            place=self.slots[0].place,
            watch=self.watch,
            is_remote=isinstance(self._unwrapped, AsyncVectorEnv),
        )

    def _has_attribute(self, name: str) -> bool:
        # Reading a name that an async copy lacks would end its process.
        if self._wraps_single_envs and all(self._unwrapped.call("has_wrapper_attr", name)):
            return True
        return holder_of(self._env, name) is not None

    def _find_layers(self) -> list[Any]:
        """Return the vector environment's layers, and then those of one copy if there is any."""
        if isinstance(self._unwrapped, AsyncVectorEnv):  # A spare copy, as it builds one itself.
            with closing(self._unwrapped.env_fns[0]()) as spare:
                return layers(self._env) + layers(spare)
        if self._copies:
            return layers(self._env) + layers(self._copies[0])
        return layers(self._env)


def _autoreset_mode(env: VectorEnv) -> str:
    # Gymnasium 1.0 has only next-step, and neither the attribute nor the key.
    in_metadata = env.metadata.get("autoreset_mode", NEXT_STEP)
    mode = getattr(env.unwrapped, "autoreset_mode", in_metadata)
    value = getattr(mode, "value", mode)
    if value not in (NEXT_STEP, SAME_STEP, DISABLED):
        raise EnvError(f"Unknown autoreset mode {mode!r}. Use gymnasium.vector.AutoresetMode.")
    return value


class _FinalStepHook(gym.Wrapper):
    """A wrapper that stands in for a copy during one same-step `SyncVectorEnv.step`.

    That method keeps the final observation without copying it and resets at once, so this is the
    only moment to see the end of the episode.
    """

    def __init__(self, slot: Slot, on_final_step: Callable[[Slot, Any, Any], None]) -> None:
        super().__init__(slot.env)
        self._slot = slot
        self._on_final_step = on_final_step

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        obs, reward, terminated, truncated, info = result
        if not (terminated or truncated):
            return result
        self._on_final_step(self._slot, action, result)
        return copy.deepcopy(obs), reward, terminated, truncated, _copy_arrays(info)


def _copy_arrays(info: Any) -> Any:
    """Copy the arrays and lists in an info, and share all else."""
    if isinstance(info, dict):
        return {key: _copy_arrays(value) for key, value in info.items()}
    return copy.copy(info) if isinstance(info, np.ndarray | list) else info
