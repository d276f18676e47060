"""A batch of decisions in one kernel call, since separate calls cost more than their arithmetic.

It only says whether all went well. If not, the general path runs, and explains.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
from numpy import ndarray

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.normalizer import Normalizer, normalise
from maskrl.engine.numba_trunk import Layout, forward
from maskrl.engine.torch_engine import ActionSample
from maskrl.kernels import masked_head
from maskrl.kernels.jit import kernel
from maskrl.kernels.legal_sets import pack
from maskrl.networks.actor_critic import ActorCritic, Linear
from maskrl.spec.actions import ActionSpec

_NO_STORE = -1, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint32)


class FusedActor:
    """For an actor that `runs_by_hand`, under a plain head. Keeps no state between calls."""

    def __init__(self, network: ActorCritic, normalizer: Normalizer, actions: ActionSpec) -> None:
        head = cast(Linear, network.head)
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
        self, features: ndarray, flat_mask: ndarray, legal: LegalSets | None, noise: ndarray | None
    ) -> ActionSample | None:
        """Adds the rows to `legal`, if there is one."""
        count, actions = len(flat_mask), self._actions
        discrete = np.empty((count, actions.discrete_count), np.int64)
        continuous = np.empty((count, actions.continuous_count), np.float32)
        log_probs = np.empty(count, np.float32)
        store = (
            _NO_STORE if legal is None else (legal.rows, legal.starts, legal.counts, legal.words)
        )
        table = masked_head.NO_NOISE if noise is None else noise, discrete, continuous, log_probs
        if not self._step(features, flat_mask, *self._fixed, *store, 0, *table):
            return None
        if legal is not None:
            legal.rows += count
        return ActionSample(discrete, continuous, log_probs)

    def fill(
        self, features: ndarray, flat_mask: ndarray, legal: LegalSets, table: tuple[ndarray, ...]
    ) -> bool:
        """As `choose`, but in place: `table` has noise, choices, numbers and log-probabilities,
        with a row for each of `legal`. Slicing them out here would cost more than the network."""
        row = legal.rows
        if is_done := self._step(
            features,
            flat_mask,
            *self._fixed,
            row,
            legal.starts,
            legal.counts,
            legal.words,
            row,
            *table,
        ):
            legal.rows += len(flat_mask)
        return is_done


@kernel
def _step(
    features: ndarray,
    flat_mask: ndarray,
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
    discrete: ndarray,
    continuous: ndarray,
    log_probs: ndarray,
) -> bool:
    """With no store, which is a `first_set` below 0, the legal sets are kept only in here."""
    rows, widest = len(flat_mask), 0
    if first_set < 0:
        first_set = 0
        starts, counts = np.zeros(rows * len(offsets), np.int64), np.empty(rows, np.int64)
        words = np.empty(rows * (offsets[-1] // 16 + 2 * len(offsets)), np.uint32)
    inputs = np.empty(features.shape, np.float32)
    if (
        first_set + rows > len(counts)
        or normalise(features, table, features.shape[1] - len(entries), inputs) >= 0
        or pack(flat_mask, offsets, first_set, starts, counts, words) != rows
    ):
        return False
    for depth in range(len(layers)):
        widest = max(widest, layers[depth, 3])
    kept = np.empty((len(layers), rows * widest), np.float32)
    forward(inputs, weights, layers, entries, is_tanh, kept)
    return masked_head.choose(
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
        discrete[first:],
        continuous[first:],
        log_probs[first:],
    )
