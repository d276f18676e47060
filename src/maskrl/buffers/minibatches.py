"""Cutting a rollout into minibatches: of single decisions, or for memory of sequences."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.engine.base import Engine, Minibatch


class MinibatchSampler:
    """A rollout with its normalised `inputs`, to be passed over in random minibatches."""

    def __init__(self, rollout: Rollout, inputs: np.ndarray, size: int, max_length: int) -> None:
        """`size` is the most rows in a minibatch, and `max_length` the most in a sequence."""
        self.inputs = inputs
        self._rollout = rollout
        self._count = math.ceil(len(rollout) / size)
        self._sequences = None
        if rollout.rnn_states is not None:
            self._sequences = _sequences(rollout, min(max_length, size))
        self._is_forced = None
        actions = rollout.legal.actions
        if rollout.rnn_states is None and not actions.continuous_count:
            is_forced = rollout.legal.counts[: len(rollout)] == actions.discrete_count
            self._is_forced = is_forced if is_forced.any() else None

    def epoch(self, rng: np.random.Generator) -> Iterator[Minibatch]:
        """Yield every decision once.

        The minibatches have nearly equal sizes, so that a few left-over rows do not get an
        optimiser step of their own.
        """
        if self._sequences is None:
            order = rng.permutation(len(self._rollout))
            size, larger = divmod(len(order), self._count)
            starts = (index * size + min(index, larger) for index in range(self._count + 1))
            for start, end in pairwise(starts):
                yield self.take(order[start:end])
            return
        order = rng.permutation(len(self._sequences))
        for indices in np.array_split(order, min(self._count, len(order))):
            sequences = [self._sequences[index] for index in indices]
            lengths = np.array([len(sequence) for sequence in sequences])
            yield self.take(np.concatenate(sequences), lengths)

    def take(self, rows: np.ndarray, lengths: np.ndarray | None = None) -> Minibatch:
        rollout = self._rollout
        return Minibatch(
            self.inputs.take(rows, 0),
            rollout.legal,
            rows,
            rollout.discrete.take(rows, 0),
            rollout.continuous.take(rows, 0),
            None if rollout.rnn_states is None else rollout.rnn_states.take(rows, 0),
            lengths,
            None if self._is_forced is None else self._is_forced.take(rows),
        )

    def log_probs(self, engine: Engine) -> np.ndarray:
        """Score every action of the rollout with this engine's network."""
        log_probs = np.empty(len(self._rollout), np.float32)
        for batch in self.epoch(np.random.default_rng(0)):
            log_probs[batch.rows] = engine.log_probs(batch)
        return log_probs


def _sequences(rollout: Rollout, max_length: int) -> list[np.ndarray]:
    """Find the runs of rows that follow each other within one slot's episode."""
    rows = np.argsort(rollout.slots, kind="stable")
    is_last = rollout.dones[rows[:-1]] | (np.diff(rollout.slots[rows]) != 0)
    episodes = np.split(rows, np.flatnonzero(is_last) + 1)
    return [
        episode[start : start + max_length]
        for episode in episodes
        for start in range(0, len(episode), max_length)
    ]
