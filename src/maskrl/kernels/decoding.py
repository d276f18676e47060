"""Picking an action's parts one at a time, from the trunk's output to the last part in one call.

This is `TorchEngine.sample_autoregressive` with its `DecodingState`. An argument that a policy has
no use for is None, and Numba then leaves its code out.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels import decoder as decoder_kernels
from maskrl.kernels import joint_masks, linear, ready_rules, squashed_gaussian
from maskrl.kernels import pointer as pointing
from maskrl.kernels.decoder import GRU, POINTS, Decoder
from maskrl.kernels.jit import inner, kernel
from maskrl.kernels.joint_masks import JointMasks
from maskrl.kernels.linear import Layers
from maskrl.kernels.masked_head import inverse_cdf
from maskrl.kernels.option_lists import OptionLists, current, keep
from maskrl.kernels.pointer import Pointer
from maskrl.kernels.ready_rules import Picks, Rules
from maskrl.kernels.simd_math import exp

NO_FLAGS = np.empty((0, 0), bool)
"""The `allowed` with which `decode` narrows nothing."""


class Head(NamedTuple):
    """The last layer of each part, and what else turns its outputs into a pick."""

    layers: Layers
    last_layers: ndarray
    """As in `Decoder`."""
    log_std: ndarray
    is_squashed: ndarray
    extras: ndarray
    """As in `ActorCritic`."""
    room: ndarray
    """(2, the largest part's size), for one part's logits and probabilities."""


@kernel
def decode(
    head: Head,
    lists: OptionLists,
    picks: Picks,
    decoder: Decoder | None,
    gru: GRU | None,
    joint: JointMasks | None,
    rules: Rules | None,
    pointer: Pointer | None,
    features: ndarray,
    flat_mask: ndarray,
    hidden: ndarray,
    noise: ndarray,
    allowed: ndarray,
    first_stage: int,
    end_stage: int,
) -> bool:
    """Run some stages. Each position has two: narrowing its part, and then picking it.

    Rule functions have their say between the two. Returns only whether all went well.

    Args:
        lists: What `read_flags` or `read_columns` has left.
        features: The observations before normalisation, which may hold bounds.
        hidden: The trunk's output.
        noise: As in `masked_head.sample`.
        allowed: (rows, options) flags that narrow the first part to be picked, or `NO_FLAGS`.
    """
    rows = len(hidden)
    if first_stage == 0:
        picks.log_probs.fill(0)
        if joint is not None and not joint_masks.start(joint, flat_mask):
            return False
        if rules is not None:
            ready_rules.start(rules, lists, picks, features)
        if decoder is not None:
            decoder_kernels.begin(decoder, gru, pointer, hidden)

    for stage in range(first_stage, end_stage):
        position = stage // 2
        part = picks.order[position]
        if stage % 2 == 0:
            if joint is not None:
                for row in range(rows):
                    joint_masks.narrow(joint, lists, row, picks.order, position, picks.discrete)
            if rules is not None:
                ready_rules.narrow(rules, lists, picks, features, part)
            continue

        for row in range(len(allowed)):
            keep(lists, row, part, allowed[row], np.bool_(True))
        if rules is not None:
            for row in range(rows):
                if picks.unused[row, part]:
                    ready_rules.set_placeholder(rules, lists, picks, row, part)
        states = hidden
        if decoder is not None:
            states = decoder_kernels.advance(
                decoder, gru, pointer, position, picks.discrete[:rows], picks.continuous[:rows]
            )
        if part >= picks.discrete.shape[1]:
            is_picked = _draw_numbers(head, picks, part, states, noise)
        else:
            is_picked = _pick_options(head, lists, picks, pointer, part, states, noise)
        if not is_picked:
            return False
    return True


@inner
def _pick_options(
    head: Head,
    lists: OptionLists,
    picks: Picks,
    pointer: Pointer | None,
    part: int,
    states: ndarray,
    noise: ndarray,
) -> bool:
    layer = head.last_layers[part]
    rows = len(states)
    if pointer is not None and layer == POINTS:
        states = pointing.make_queries(pointer, states)
    first_extra = lists.offsets[part + 1] - lists.offsets[part] - head.extras[part]
    for row in range(rows):
        first, end = current(lists, row, part)
        options = lists.pool[first:end]
        logits = head.room[0, : len(options)]
        probs = head.room[1, : len(options)]
        if layer != POINTS:
            linear.some_outputs(head.layers, layer, states[row], options, logits)
        elif pointer is not None:
            pointing.logits(pointer, picks.discrete, row, part, states, options, logits)
        if not (len(options) and _softmax(logits, probs)):
            return False

        k = inverse_cdf(probs, 0, len(probs), noise[row, part]) if len(noise) else -1
        if k < 0:
            k = _greedy(options, logits, probs, lists.offsets[-1] if len(noise) else first_extra)
        picks.discrete[row, part] = options[k]
        picks.log_probs[row] += logits[k]
    return True


@inner
def _softmax(logits: ndarray, probs: ndarray) -> bool:
    """Turn logits into log-probabilities in place, and fill `probs`. False if any is not finite."""
    is_finite = True
    top = logits[0]
    for k in range(len(logits)):
        is_finite &= abs(logits[k]) < np.inf
        top = max(top, logits[k])
    for k in range(len(logits)):
        logits[k] -= top
    exp(logits, probs)
    total = 0.0
    for k in range(len(probs)):
        total += probs[k]
    log_total = np.log(float32(total))
    for k in range(len(probs)):
        logits[k] -= log_total
        probs[k] *= float32(1 / total)
    return is_finite


@inner
def _greedy(options: ndarray, log_probs: ndarray, probs: ndarray, first_extra: int) -> int:
    """Find the likeliest option before `first_extra`, unless a later one beats all of those."""
    best = best_extra = -1
    pooled = float32(0)
    for k in range(len(options)):
        if options[k] < first_extra:
            pooled += probs[k]
            best = k if best < 0 or log_probs[k] > log_probs[best] else best
        elif best_extra < 0 or log_probs[k] > log_probs[best_extra]:
            best_extra = k
    return best_extra if best_extra >= 0 and probs[best_extra] > pooled else best


@inner
def _draw_numbers(head: Head, picks: Picks, part: int, states: ndarray, noise: ndarray) -> bool:
    column = part - picks.discrete.shape[1]
    log_std = head.log_std[column]
    means = np.empty((len(states), 1), float32)
    only_output = np.zeros(1, np.uint32)
    for row in range(len(states)):
        linear.some_outputs(
            head.layers, head.last_layers[part], states[row], only_output, means[row]
        )
        mean = means[row, 0]
        low, high = picks.bounds[row, column, 0], picks.bounds[row, column, 1]
        z = mean + noise[row, part] * np.exp(log_std) if len(noise) else mean
        value = squashed_gaussian.value_at(z, low, high)
        is_sound = not head.is_squashed[column] or 0 <= high - low < np.inf
        if not (is_sound and abs(mean) < np.inf and abs(value) < np.inf):
            return False
        picks.continuous[row, column] = value
        picks.log_probs[row] += squashed_gaussian.log_density(value, mean, log_std, low, high)
    return True
