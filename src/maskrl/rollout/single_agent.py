"""Collecting rollouts from environments with one agent."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import numpy as np
from gymnasium.vector import SyncVectorEnv

from maskrl.buffers.rollout import Rollout
from maskrl.engine.base import ActionBuffer
from maskrl.envs.make import unwrapped
from maskrl.envs.outside_use import UseDetector
from maskrl.envs.ownership import make_runner
from maskrl.envs.reader import Reading, Slot
from maskrl.envs.runner import EnvHooks, EpisodeResult
from maskrl.envs.step_values import Costs, Duration
from maskrl.policy.group import SINGLE_AGENT
from maskrl.policy.model import Model
from maskrl.rollout.collector import (
    DEFAULT_ROLLOUT,
    CollectResult,
    EpisodeSummary,
    OnProgress,
    Opponent,
)
from maskrl.rollout.local import LocalCollector, Readings
from maskrl.rollout.players import keep_rnn_states, obs_batch_of
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.rows import put, stack

_PROGRESS_EVERY = 16
"""Decisions between reports of progress."""


def default_rollout_steps(copies: int) -> int:
    return math.ceil(DEFAULT_ROLLOUT / copies)


class _RolloutBuffer:
    """Room for one rollout, which everything is copied into.

    Small arrays that outlive their step would pin the heap between its large temporaries, and with
    a wide action memory would grow by the gigabyte.
    """

    def __init__(self, model: Model, noise: np.ndarray) -> None:
        capacity = len(noise)
        self.actions = ActionBuffer(model.spec.actions, noise)
        self.slots = np.empty(capacity, np.int64)
        self.features = np.empty((capacity, model.spec.width), np.float32)
        self.rnn_states = np.empty((capacity, model.network.rnn_state_size), np.float32)
        self.next_rnn_states = np.empty_like(self.rnn_states)
        self.rewards: list[float] = []
        self.episodes: dict[int, EpisodeResult] = {}
        """The episodes that ended, by the row of their last decision."""
        self._cuts: dict[int, np.ndarray] = {}
        """The features to bootstrap from, by the last row of an episode that was abandoned."""

    def cut(self, due_slots: np.ndarray, due_features: np.ndarray) -> None:
        """End these slots' episodes early. They bootstrap from the decisions that were due next."""
        self._cuts |= self._running(due_slots, due_features)

    def _running(self, due_slots: np.ndarray, due_features: np.ndarray) -> dict[int, np.ndarray]:
        """Return the features of the due decisions that continue an episode, by its last row."""
        size = self.actions.legal.rows
        last_rows = np.full(max(self.slots[:size].max(), due_slots.max(initial=0)) + 1, -1)
        np.maximum.at(last_rows, self.slots[:size], np.arange(size))
        return {
            row: features
            for row, features in zip(last_rows[due_slots].tolist(), due_features, strict=True)
            if row >= 0 and row not in self.episodes and row not in self._cuts
        }

    def to_rollout(self, due_slots: np.ndarray, due_features: np.ndarray) -> Rollout:
        """Close the rollout. Running episodes bootstrap from the decisions that are due next."""
        size = self.actions.legal.rows
        slots = self.slots[:size]
        dones = np.zeros(size, bool)
        dones[[*self.episodes, *self._cuts]] = True

        bootstraps = {
            row: episode.final_features
            for row, episode in self.episodes.items()
            if episode.final_features is not None
        }
        bootstraps |= self._cuts | self._running(due_slots, due_features)
        bootstrap_rows = np.array(list(bootstraps), np.int64)

        has_memory = self.rnn_states.shape[1] > 0
        return Rollout(
            slots=slots,
            features=self.features[:size],
            legal=self.actions.legal,
            discrete=self.actions.discrete[:size],
            continuous=self.actions.continuous[:size],
            log_probs=self.actions.log_probs[:size],
            rewards=np.array(self.rewards),
            dones=dones,
            bootstrap_rows=bootstrap_rows,
            bootstrap_features=stack(bootstraps.values(), self.features.shape[1]),
            empty_masks=self.actions.empty_masks,
            rnn_states=self.rnn_states[:size] if has_memory else None,
            bootstrap_rnn_states=self.next_rnn_states[bootstrap_rows] if has_memory else None,
        )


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
            rollout = buffer.to_rollout(due.slots, due.features)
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
        buffer = _RolloutBuffer(model, model.noise(self._rng, size + len(runner.slots) - 1))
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

            next_rnn_states = model.engine.sample_into(obs, actions)
            if next_rnn_states is not None:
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
                following = runner.decisions()
                features = following.features.copy()
                is_restarted = np.isin(following.slots, list(self._restart_used()))
                buffer.cut(following.slots[is_restarted], features[is_restarted])

            if first % _PROGRESS_EVERY < end - first:
                on_progress(end)
            previous = due
            first = end
        return buffer

    def _start(self, hooks: EnvHooks) -> None:
        copies = self._env_set.size
        self.step_multiple = copies * (self._config.rollout_steps or default_rollout_steps(copies))
        self._runner = make_runner(self._env_set, self._seeds, hooks)
        self._runner.training = True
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
