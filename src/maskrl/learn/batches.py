"""Cuts a rollout into minibatches: of single decisions, or for memory of consecutive ones."""

import sys
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from maskrl.engine.numba_engine import NumbaEngine
from maskrl.engine.torch_engine import Minibatch
from maskrl.networks.heads import item_width_for
from maskrl.policy.model import Model
from maskrl.rollout.rollout import Rollout

_MOST_LOGITS = 2**21
"""In one pass of the PyTorch path, which keeps about a dozen tensors of that size."""


def most_rows(model: Model) -> int:
    """For `Batches.pieces`."""
    if isinstance(model.engine, NumbaEngine):
        return sys.maxsize
    per_option = item_width_for(model.architecture.decoder_size) if model.spec.candidates else 1
    return max(_MOST_LOGITS // ((model.spec.actions.width + 1) * per_option), 1)


class Batches:
    def __init__(self, rollout: Rollout, inputs: np.ndarray, size: int, longest_run: int) -> None:
        self._rollout, self._inputs = rollout, inputs
        self._count = -(-len(rollout) // size)
        self._runs = None if rollout.rnn_states is None else _runs(rollout, min(longest_run, size))

    def epoch(self, rng: np.random.Generator) -> Iterator[Minibatch]:
        """Of nearly equal sizes, so that a few left-over rows do not get a step of their own."""
        if self._runs is None:
            order = rng.permutation(len(self._rollout))
            size, more = divmod(len(order), self._count)
            for start, end in pairwise(i * size + min(i, more) for i in range(self._count + 1)):
                yield self.take(order[start:end])
            return
        order = rng.permutation(len(self._runs))
        for group in np.array_split(order, min(self._count, len(order))):
            runs = [self._runs[index] for index in group]
            yield self.take(np.concatenate(runs), np.array([len(run) for run in runs]))

    def pieces(self, batch: Minibatch, most_rows: int) -> list[Minibatch]:
        """The batch in parts of about this many rows, with no run cut in two."""
        if len(batch.rows) <= most_rows:
            return [batch]
        lengths = np.ones(len(batch.rows), np.int64) if batch.lengths is None else batch.lengths
        starts = np.concatenate([[0], lengths.cumsum()])
        cuts = [*np.unique(starts[:-1] // most_rows, return_index=True)[1], len(lengths)]
        return [
            self.take(
                batch.rows[starts[a] : starts[b]], None if batch.lengths is None else lengths[a:b]
            )
            for a, b in pairwise(cuts)
        ]

    def take(self, rows: np.ndarray, lengths: np.ndarray | None = None) -> Minibatch:
        rollout = self._rollout
        action = rollout.discrete.take(rows, 0), rollout.continuous.take(rows, 0)
        rnn_states = None if rollout.rnn_states is None else rollout.rnn_states.take(rows, 0)
        return Minibatch(
            self._inputs.take(rows, 0), rollout.legal, rows, *action, rnn_states, lengths
        )


def _runs(rollout: Rollout, longest: int) -> list[np.ndarray]:
    """Rows that follow each other within one seat's episode."""
    rows = np.argsort(rollout.slots, kind="stable")
    stops = rollout.ended[rows[:-1]] | (np.diff(rollout.slots[rows]) != 0)
    return [
        episode[start : start + longest]
        for episode in np.split(rows, np.flatnonzero(stops) + 1)
        for start in range(0, len(episode), longest)
    ]
