"""Collecting rollouts from environments with one agent."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.engine.base import ActionBuffer
from maskrl.envs.ownership import make_runner
from maskrl.envs.reader import Slot
from maskrl.envs.runner import EpisodeResult
from maskrl.policy.group import SINGLE_AGENT
from maskrl.policy.model import Model
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.collector import (
    DEFAULT_ROLLOUT,
    CollectResult,
    EpisodeSummary,
    LocalCollector,
    OnProgress,
    Opponent,
)
from maskrl.rollout.players import keep_rnn_states, obs_batch_of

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

    def to_rollout(self, due_slots: np.ndarray, due_features: np.ndarray) -> Rollout:
        """Close the rollout. Running episodes bootstrap from the decisions that are due next."""
        size = self.actions.legal.rows
        slots = self.slots[:size]
        dones = np.zeros(size, bool)
        dones[list(self.episodes)] = True

        bootstraps = {
            row: episode.final_features
            for row, episode in self.episodes.items()
            if episode.final_features is not None
        }
        last_rows = np.full(max(slots.max(), due_slots.max()) + 1, -1)
        np.maximum.at(last_rows, slots, np.arange(size))
        for row, features in zip(last_rows[due_slots].tolist(), due_features, strict=True):
            if row >= 0 and not dones[row]:
                bootstraps[row] = features
        bootstrap_rows = np.array(list(bootstraps), np.int64)
        bootstrap_features = np.array(list(bootstraps.values()), np.float32)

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
            bootstrap_features=bootstrap_features.reshape(-1, self.features.shape[1]),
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
        with self._stepping(self._runner):
            buffer = self._fill(model, on_progress)
            due = self._runner.decisions()
            model.normalizer.apply(due.features, obs_batch_of(self._runner, due).locate)
            rollout = buffer.to_rollout(due.slots, due.features)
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
        size = self.step_multiple
        buffer = _RolloutBuffer(model, model.noise(self._rng, size + len(runner.slots) - 1))
        actions = buffer.actions
        decode = model.spec.actions.decode
        rnn_state_size = model.network.rnn_state_size

        # A runner may refill the same arrays at each step. A batch of only those stays valid.
        batch_is_arrays = not (rnn_state_size or runner.spec.constraints)
        previous = None

        first = 0
        while first < size:
            due = runner.decisions()
            if due is not previous or not batch_is_arrays:
                obs = obs_batch_of(runner, due, rnn_state_size)
            end = first + len(due.slots)
            rows = slice(first, end)
            buffer.slots[rows] = due.slots
            buffer.features[rows] = due.features

            next_rnn_states = model.engine.sample_into(obs, actions)
            if next_rnn_states is not None:
                buffer.rnn_states[rows] = obs.rnn_states
                buffer.next_rnn_states[rows] = next_rnn_states
                keep_rnn_states(runner, due, next_rnn_states)

            chosen = decode(actions.discrete[rows], actions.continuous[rows])
            rewards, episodes = runner.step(chosen)
            buffer.rewards += rewards
            for episode in episodes:
                buffer.episodes[first + episode.row] = episode
                _check_final_observation(model, episode)

            if first % _PROGRESS_EVERY < end - first:
                on_progress(end)
            previous = due
            first = end
        return buffer

    def _start(self, callbacks: Callbacks) -> None:
        copies = self._env_set.size
        self.step_multiple = copies * (self._config.rollout_steps or default_rollout_steps(copies))
        self._runner = make_runner(self._env_set, self._seeds, callbacks)
        self._runner.training = True
        self._runner.start(partial(self._policies.spec_for, SINGLE_AGENT))

    def _restart(self) -> None:
        self._runner.restart()


def _check_final_observation(model: Model, episode: EpisodeResult) -> None:
    """Raise now, while its place is known, if what is bootstrapped from is not valid."""
    if episode.final_features is not None:
        model.normalizer.apply(episode.final_features[None], lambda row: episode.place)
