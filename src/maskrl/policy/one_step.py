"""One decision in one kernel call, where separate calls would cost more than their arithmetic.

It only says whether all went well. If not, the general path runs, and explains.
"""

from typing import Any, cast

import numpy as np
from numpy import ndarray

from maskrl.policy import head_kernels
from maskrl.policy.engine import Drawn
from maskrl.policy.jit import kernel
from maskrl.policy.legal import LegalSets, pack
from maskrl.policy.network import Layer, Network
from maskrl.policy.normalizer import Normalizer, normalise
from maskrl.spec.actions import ActionSpec

_NO_NOISE = np.empty((0, 0), np.float32)


class OneStep:
    """For an actor that `runs_by_hand`, under a plain head. Keeps no state between calls."""

    def __init__(self, network: Network, normalizer: Normalizer, actions: ActionSpec) -> None:
        actor, first = network.actor, network.weights.data_ptr()
        layers = cast(list[Layer], [*actor.layers, network.head])
        table, log_std = (
            0 if x is None or not x.numel() else (x.data_ptr() - first) // 4
            for x in (actor.table, network.log_std)
        )
        # Where each is in the flat weights. The first row says all that is not about a layer.
        layout = [[table, log_std, actions.number_count, actor.activations[0] == "tanh"]]
        for layer in layers:
            starts = [
                (x.data_ptr() - first) // 4 if x.numel() else 0 for x in (layer.weight, layer.bias)
            ]
            layout.append([*starts, *layer.weight.shape])
        self._fixed = (
            normalizer.table(),
            network.weights.numpy(),
            np.array(layout, np.int64),
            actor.table_starts.numpy(),
            actions.offsets,
        )
        self._shapes = (1, actions.choice_count), (1, actions.number_count)

    def choose(
        self, features: ndarray, flags: ndarray, legal: LegalSets | None, noise: ndarray | None
    ) -> Drawn | None:
        """Adds the row to `legal`, if there is one."""
        drawn = Drawn(
            np.empty(self._shapes[0], np.int64),
            np.empty(self._shapes[1], np.float32),
            np.empty(1, np.float32),
        )
        given = features, flags, *self._fixed, _NO_NOISE if noise is None else noise, *drawn[:3]
        if legal is None:
            return drawn if _alone(*given) else None
        if legal.rows == len(legal.counts) or not _step(
            *given, legal.rows, legal.starts, legal.counts, legal.words
        ):
            return None
        legal.rows += 1
        return drawn


@kernel
def _alone(
    features: ndarray,
    flags: ndarray,
    table: ndarray,
    weights: ndarray,
    layout: ndarray,
    table_starts: ndarray,
    offsets: ndarray,
    noise: ndarray,
    choices: ndarray,
    numbers: ndarray,
    log_probs: ndarray,
) -> bool:
    starts, counts = np.zeros(len(offsets), np.int64), np.empty(1, np.int64)
    words = np.empty(offsets[-1] // 16 + 2 * len(offsets), np.uint32)
    fixed = table, weights, layout, table_starts, offsets
    return _step(
        features,
        flags,
        *fixed,
        noise,
        choices,
        numbers,
        log_probs,
        np.int64(0),
        starts,
        counts,
        words,
    )


@kernel
def _step(
    features: ndarray,
    flags: ndarray,
    table: ndarray,
    weights: ndarray,
    layout: ndarray,
    table_starts: ndarray,
    offsets: ndarray,
    noise: ndarray,
    choices: ndarray,
    numbers: ndarray,
    log_probs: ndarray,
    row: Any,
    starts: ndarray,
    counts: ndarray,
    words: ndarray,
) -> bool:
    inputs, first_category = np.empty_like(features), features.shape[1] - len(table_starts)
    if (
        normalise(features, table, first_category, inputs) >= 0
        or pack(flags, offsets, row, starts, counts, words) != 1
    ):
        return False
    first_entry, first_log_std, number_count, is_tanh = layout[0]
    hidden = inputs[0]
    for depth in range(1, len(layout) - 1):
        first_weight, first_bias, width, count = layout[depth]
        below, hidden = hidden, weights[first_bias : first_bias + width].copy()
        for unit in range(width):
            own, total = weights[first_weight + unit * count :], np.float32(0)
            for i in range(count):
                total += own[i] * below[i]
            hidden[unit] += total
        for category in range(len(table_starts) if depth == 1 else 0):
            entry = weights[
                first_entry
                + width * (table_starts[category] + int(below[first_category + category])) :
            ]
            for unit in range(width):
                hidden[unit] += entry[unit]
        for unit in range(width):
            value = hidden[unit]
            hidden[unit] = np.tanh(value) if is_tanh else (np.float32(0) if value < 0 else value)
    first_weight, first_bias, width, count = layout[-1]
    return head_kernels.choose(
        hidden.reshape(1, count),
        weights[first_weight : first_weight + width * count].reshape(width, count),
        weights[first_bias : first_bias + width],
        weights[first_log_std : first_log_std + number_count],
        starts,
        words,
        offsets,
        row,
        noise,
        choices,
        numbers,
        log_probs,
    )
