"""A batch of decisions in one kernel call, since separate calls cost more than their arithmetic.

It only says whether all went well. If not, the general path runs, and explains.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
from numpy import ndarray

from maskrl.policy import head_kernels
from maskrl.policy.engine import Drawn
from maskrl.policy.fast_trunk import Layout, forward
from maskrl.policy.jit import kernel
from maskrl.policy.legal import LegalSets, pack
from maskrl.policy.network import Layer, Network
from maskrl.policy.normalizer import Normalizer, normalise
from maskrl.spec.actions import ActionSpec

_NO_STORE = -1, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint32)


class OneStep:
    """For an actor that `runs_by_hand`, under a plain head. Keeps no state between calls."""

    def __init__(self, network: Network, normalizer: Normalizer, actions: ActionSpec) -> None:
        head = cast(Layer, network.head)
        last = (x.detach().numpy() for x in (head.weight, head.bias, network.log_std))
        self._fixed = (
            normalizer.table(),
            *Layout.of(network, network.actor),
            *last,
            actions.offsets,
        )
        self._actions = actions
        self._step: Callable[..., bool] = _step  # mypy cannot count unpacked arguments.

    def choose(
        self, features: ndarray, flags: ndarray, legal: LegalSets | None, noise: ndarray | None
    ) -> Drawn | None:
        """Adds the rows to `legal`, if there is one."""
        count, actions = len(flags), self._actions
        choices = np.empty((count, actions.choice_count), np.int64)
        numbers = np.empty((count, actions.number_count), np.float32)
        log_probs = np.empty(count, np.float32)
        store = (
            _NO_STORE if legal is None else (legal.rows, legal.starts, legal.counts, legal.words)
        )
        table = head_kernels.NO_NOISE if noise is None else noise, choices, numbers, log_probs
        if not self._step(features, flags, *self._fixed, *store, 0, *table):
            return None
        if legal is not None:
            legal.rows += count
        return Drawn(choices, numbers, log_probs)

    def fill(
        self, features: ndarray, flags: ndarray, legal: LegalSets, table: tuple[ndarray, ...]
    ) -> bool:
        """As `choose`, but in place: `table` has noise, choices, numbers and log-probabilities,
        with a row for each of `legal`. Slicing them out here would cost more than the network."""
        row = legal.rows
        if is_done := self._step(
            features, flags, *self._fixed, row, legal.starts, legal.counts, legal.words, row, *table
        ):
            legal.rows += len(flags)
        return is_done


@kernel
def _step(
    features: ndarray,
    flags: ndarray,
    table: ndarray,
    weights: ndarray,
    layers: ndarray,
    entries: ndarray,
    is_tanh: bool,
    weight: ndarray,
    bias: ndarray,
    log_std: ndarray,
    offsets: ndarray,
    first_set: int,
    starts: ndarray,
    counts: ndarray,
    words: ndarray,
    first: int,
    noise: ndarray,
    choices: ndarray,
    numbers: ndarray,
    log_probs: ndarray,
) -> bool:
    """With no store, which is a `first_set` below 0, the legal sets are kept only in here."""
    rows, widest = len(flags), 0
    if first_set < 0:
        first_set = 0
        starts, counts = np.zeros(rows * len(offsets), np.int64), np.empty(rows, np.int64)
        words = np.empty(rows * (offsets[-1] // 16 + 2 * len(offsets)), np.uint32)
    inputs = np.empty(features.shape, np.float32)
    if (
        first_set + rows > len(counts)
        or normalise(features, table, features.shape[1] - len(entries), inputs) >= 0
        or pack(flags, offsets, first_set, starts, counts, words) != rows
    ):
        return False
    for depth in range(len(layers)):
        widest = max(widest, layers[depth, 3])
    kept = np.empty((len(layers), rows * widest), np.float32)
    forward(inputs, weights, layers, entries, is_tanh, kept)
    return head_kernels.choose(
        kept[-1, : rows * weight.shape[1]].reshape(rows, weight.shape[1]),
        weight,
        bias,
        log_std,
        starts,
        counts,
        words,
        offsets,
        first_set,
        noise[first:],
        choices[first:],
        numbers[first:],
        log_probs[first:],
    )
