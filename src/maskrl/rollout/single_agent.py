"""Collecting rollouts from environments with one agent."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import SyncVectorEnv

from maskrl.buffers.rollout import Rollout, pack_masks, packed_if_sound, stack_masks
from maskrl.engine.base import ActionBuffer
from maskrl.envs.make import unwrapped
from maskrl.envs.make_runner import make_runner
from maskrl.envs.outside_use import UseDetector
from maskrl.envs.reader import DecisionBatch, Reading, Slot
from maskrl.envs.runner import EnvHooks, EpisodeResult
from maskrl.envs.step_values import Costs, Duration
from maskrl.policy.group import SINGLE_AGENT
from maskrl.policy.model import Model
from maskrl.rollout.collector import (
    CollectResult,
    EpisodeSummary,
    OnProgress,
    Opponent,
)
from maskrl.rollout.exploration import act_epsilon_greedily
from maskrl.rollout.local import LocalCollector, Readings
from maskrl.rollout.players import keep_rnn_states, obs_batch_of
from maskrl.spec.masks.lists import as_flat
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.rows import put, stack

_PROGRESS_EVERY = 16
"""Decisions between reports of progress."""


class _Bootstrap(NamedTuple):
    """What follows the last decision of a trajectory that stops short."""

    features: np.ndarray
    packed_mask: np.ndarray | None


class _RolloutBuffer:
    """Room for one rollout, which everything is copied into.

    Small arrays that outlive their step would pin the heap between its large temporaries, and with
    a wide action memory would grow by the gigabyte.
    """

    def __init__(self, model: Model, noise: np.ndarray, keeps_masks: bool) -> None:
        capacity = len(noise)
        self._spec = model.spec
        self.actions = ActionBuffer(model.spec.actions, noise)
        self.slots = np.empty(capacity, np.int64)
        self.features = np.empty((capacity, model.spec.width), np.float32)
        self.rnn_states = np.empty((capacity, model.network.rnn_state_size), np.float32)
        self.next_rnn_states = np.empty_like(self.rnn_states)
        self.masks = (
            pack_masks(model.spec.allocate(1)[1]).repeat(capacity, 0) if keeps_masks else None
        )
        self.search: list[Any] = []
        self.rewards: list[float] = []
        self.episodes: dict[int, EpisodeResult] = {}
        """The episodes that ended, by the row of their last decision."""
        self._cuts: dict[int, _Bootstrap] = {}
        """What to bootstrap from, by the last row of an episode that was abandoned."""

    def following(self, due: DecisionBatch) -> dict[int, _Bootstrap]:
        """Copy the decisions that are due, by their slots."""
        masks: Any = [None] * len(due.slots)
        if self.masks is not None:
            masks = packed_if_sound(self._spec, as_flat(due.masks, self._spec.actions))
        bootstraps = map(_Bootstrap, due.features.copy(), masks)
        return dict(zip(due.slots.tolist(), bootstraps, strict=True))

    def cut(self, following: dict[int, _Bootstrap]) -> None:
        """End these slots' episodes early. They bootstrap from the decisions that were due next."""
        self._cuts |= self._running(following)

    def _running(self, following: dict[int, _Bootstrap]) -> dict[int, _Bootstrap]:
        """Return those of the due decisions that continue an episode, by its last row."""
        size = self.actions.legal.rows
        last_rows = np.full(max(self.slots[:size].max(), *following, 0) + 1, -1)
        np.maximum.at(last_rows, self.slots[:size], np.arange(size))
        by_row = zip(last_rows[list(following)].tolist(), following.values(), strict=True)
        return {
            row: bootstrap
            for row, bootstrap in by_row
            if row >= 0 and row not in self.episodes and row not in self._cuts
        }

    def to_rollout(self, due: DecisionBatch) -> Rollout:
        """Close the rollout. Running episodes bootstrap from the decisions that are due next."""
        size = self.actions.legal.rows
        slots = self.slots[:size]
        dones = np.zeros(size, bool)
        dones[[*self.episodes, *self._cuts]] = True

        bootstraps = {
            row: _Bootstrap(
                episode.final_features,
                None if episode.final_mask is None else pack_masks(episode.final_mask),
            )
            for row, episode in self.episodes.items()
            if episode.final_features is not None
        }
        bootstraps |= self._cuts | self._running(self.following(due))
        bootstrap_rows = np.array(list(bootstraps), np.int64)
        bootstrap_features = [x.features for x in bootstraps.values()]

        has_memory = self.rnn_states.shape[1] > 0
        rollout = Rollout(
            slots=slots,
            features=self.features[:size],
            legal=self.actions.legal,
            discrete=self.actions.discrete[:size],
            continuous=self.actions.continuous[:size],
            log_probs=self.actions.log_probs[:size],
            rewards=np.array(self.rewards),
            dones=dones,
            bootstrap_rows=bootstrap_rows,
            bootstrap_features=stack(bootstrap_features, self.features.shape[1]),
            empty_masks=self.actions.empty_masks,
            search=np.concatenate(self.search) if self.search else None,
            rnn_states=self.rnn_states[:size] if has_memory else None,
            bootstrap_rnn_states=self.next_rnn_states[bootstrap_rows] if has_memory else None,
        )
        if self.masks is not None:
            rollout.masks = self.masks[:size]
            masks = [x.packed_mask for x in bootstraps.values()]
            rollout.bootstrap_masks = stack_masks(masks, like=self.masks)
        return rollout


class SingleAgentCollector(LocalCollector):
    """The collector for one agent, in copies of a single environment or in a vector environment."""

    @property
    def env_slots(self) -> Sequence[Slot]:
        return self._runner.slots

    def collect(self, opponent: Opponent | None, on_progress: OnProgress) -> CollectResult:
        model = self._policies.group.trainable()[SINGLE_AGENT]
        with self._stepping():
            buffer = self._fill(model, on_progress)
            due = self._runner.decisions()
            model.normalizer.apply(due.features, obs_batch_of(self._runner, due).locate)
            rollout = buffer.to_rollout(due)
        values = np.array(self._runner.step_values)
        if self._runner.duration is not None:
            rollout.durations = values[:, 0]
        if self._runner.costs is not None:
            rollout.costs = values[:, 1:]
        episodes = [
            EpisodeSummary(episode.total_reward, episode.length, episode.metrics)
            for episode in buffer.episodes.values()
        ]
        return CollectResult({SINGLE_AGENT: rollout}, episodes, len(rollout))

    def _fill(self, model: Model, on_progress: OnProgress) -> _RolloutBuffer:
        """Observe, sample and step, until the rollout is full.

        It has `step_multiple` decisions; more only if the last batch of them does not fit exactly.
        """
        runner = self._runner
        runner.step_values = []
        size = self.step_multiple
        noise = model.noise(self._rng, size + len(runner.slots) - 1)
        buffer = _RolloutBuffer(model, noise, keeps_masks=self._config.keeps_masks)
        actions = buffer.actions
        decode = model.spec.actions.decode
        rnn_state_size = model.network.rnn_state_size
        used_by_callback = self._use_detector.used

        # A runner may refill the same arrays at each step. A batch of only those stays valid.
        has_lists = runner.decisions().masks.dtype == object
        batch_is_arrays = not (rnn_state_size or runner.spec.constraints or has_lists)
        previous = None

        first = 0
        while first < size:
            due = runner.decisions()
            if due is not previous or not batch_is_arrays:
                obs = obs_batch_of(runner, due, rnn_state_size)
            end = first + len(due.slots)
            rows = slice(first, end)
            buffer.slots[rows] = due.slots
            buffer.features = put(buffer.features, rows, due.features)

            if self.search_actor is not None and buffer.masks is not None:
                slots = [runner.slots[index] for index in due.slots]
                sample = self.search_actor.act(SINGLE_AGENT, slots, obs, actions.legal)
                actions.write(rows, sample)
                buffer.search.append(sample.search)
                buffer.masks[rows] = pack_masks(obs.flat_mask)
            elif buffer.masks is not None:
                actions.write(rows, act_epsilon_greedily(model, obs, self._rng, actions.legal))
                buffer.masks[rows] = pack_masks(obs.flat_mask)
            elif (next_rnn_states := model.engine.sample_into(obs, actions)) is not None:
                buffer.rnn_states[rows] = obs.rnn_states
                buffer.next_rnn_states[rows] = next_rnn_states
                keep_rnn_states(runner, due, next_rnn_states)

            chosen = decode(actions.discrete[rows], actions.continuous[rows])
            if end < size:
                rewards, episodes = runner.step(chosen)
            else:
                with self._keeping_originals():
                    rewards, episodes = runner.step(chosen)
            buffer.rewards += rewards
            for episode in episodes:
                buffer.episodes[first + episode.row] = episode
                _check_final_observation(model, episode)
            if used_by_callback:
                following = buffer.following(runner.decisions())
                restarted = self._restart_used()
                buffer.cut({slot: x for slot, x in following.items() if slot in restarted})

            if first % _PROGRESS_EVERY < end - first:
                on_progress(end)
            previous = due
            first = end
        return buffer

    def _start(self, hooks: EnvHooks) -> None:
        copies = self._env_set.size
        self.step_multiple = copies * self._config.steps_for(copies)
        self._runner = make_runner(self._env_set, self._seeds, hooks)
        self._runner.training = True
        self._runner.keeps_final_masks = self._config.epsilon_greedy
        self._originals = UseDetector(self._env_set)
        with self._keeping_originals():
            self._runner.start(partial(self._policies.spec_for, SINGLE_AGENT))
        duration = self._runner.spec.structure.duration
        self._runner.duration = None if duration is None else Duration(duration)
        self._runner.costs = Costs(self._config.limited) if self._config.limited else None

    def _restart(self) -> None:
        with self._keeping_originals():
            self._runner.restart()

    def _restart_copies(self, indices: set[int]) -> set[int]:
        with self._keeping_originals():
            return self._runner.restart_copies(indices)

    def _keeping_originals(self) -> AbstractContextManager[None]:
        """Keep what the copies in a `SyncVectorEnv` hand out. It passes on only duplicates."""
        is_sync = isinstance(unwrapped(self._env_set.envs[0]), SyncVectorEnv)
        return self._originals.running() if is_sync else nullcontext()

    def _read_again(self) -> Readings:
        runner = self._runner
        readings = runner.read_again([runner.slots[index] for index in runner.decisions().slots])
        for slot, of_slot in readings.items():
            original = self._originals.results.get(slot.index)
            if original is not None and runner.spec.source.place != "env":
                (features,), (flat_mask,) = runner.spec.allocate_for_sampling(1)
                with suppress(Exception):  # A vector wrapper may have given it another form.
                    runner.spec.read(original[0], original[-1], features, flat_mask)
                    of_slot.append(Reading(of_slot[0].features, flat_mask))
        return readings

    def _reading_runs_code(self) -> bool:
        source = self._runner.spec.source
        return any(x.place in ("env", "function") for x in (source, *source.twins))

    def _mask_source_of(self, slot: Slot) -> MaskSource:
        return self._runner.spec.source

    def _replace_decisions(self, readings: dict[Slot, Reading]) -> None:
        for slot, reading in readings.items():
            self._runner.write_row(slot.index, reading)


def _check_final_observation(model: Model, episode: EpisodeResult) -> None:
    """Raise now, while its place is known, if what is bootstrapped from is not valid."""
    if episode.final_features is not None:
        model.normalizer.apply(episode.final_features[None], lambda row: episode.place)
