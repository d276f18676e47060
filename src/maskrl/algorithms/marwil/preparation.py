"""What precedes MARWIL's minibatches: a new network's scales, and a window's labels and states."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.buffers.rollout import Rollout, Values
from maskrl.networks.actor_critic import Linear
from maskrl.policy.model import Model
from maskrl.training.returns import generalized_advantages

_MIN_VARIANCE = 1e-12


@torch.no_grad()
def init_from_log(model: Model, windows: Iterable[Rollout], settings: MARWILSettings) -> None:
    """Give a new model the log's statistics, and start its outputs at the log's means."""
    actions = model.spec.actions
    network = model.network

    # The columns of these moments are the return, and then each continuous part.
    count = 0
    sums = np.zeros(1 + actions.continuous_count)
    squares = np.zeros(1 + actions.continuous_count)
    for window in windows:
        model.normalizer.update(window.features)
        columns = np.column_stack([_discounted_returns(window, settings.gamma), window.continuous])
        count += len(window)
        sums += columns.sum(0)
        squares += (columns**2).sum(0)
    means = sums / count
    variances = (squares / count - means**2).clip(_MIN_VARIANCE)
    _unscale_constant_features(model)

    model.value_scale = math.sqrt(squares[0] / count) or 1.0
    network.value.weight.mul_(0.1)
    network.value.bias.fill_(means[0] / model.value_scale)

    log_std = np.where(actions.squashed, 0, np.log(variances[1:]) / 2)
    network.log_std.copy_(torch.from_numpy(log_std.clip(settings.min_log_std)))
    if isinstance(network.head, Linear):
        action_means = np.where(actions.squashed, 0, means[1:])
        network.head.bias[actions.width :] = torch.from_numpy(action_means)


def _discounted_returns(window: Rollout, gamma: float) -> np.ndarray:
    no_values = Values(np.zeros(len(window), np.float32), np.zeros(len(window.bootstrap_rows)))
    return generalized_advantages(window, window.rewards, no_values, gamma, gae_lambda=1.0)


def _unscale_constant_features(model: Model) -> None:
    """A feature that never varied in the log would be magnified without limit once it does."""
    state = model.normalizer.state_dict()
    for name, values in state.items():
        if name.endswith("variance"):
            values[values < _MIN_VARIANCE] = 1.0
    model.normalizer.load_state_dict(state)


def smooth_labels(window: Rollout, share: float, rng: np.random.Generator) -> None:
    """In this share of the rows, swap one discrete part for a random legal option.

    A clone of a deterministic controller would otherwise grow so sure that PPO never tried anything
    else, and its flaws would stay for good.
    """
    actions = window.legal.actions
    if not actions.discrete_count:
        return
    rows = np.flatnonzero(rng.random(len(window)) < share)
    parts = rng.integers(actions.discrete_count, size=len(rows))
    segments, columns = window.legal.columns(rows)
    each = np.arange(len(rows))
    picked = columns[rng.integers(segments[each, parts], segments[each, parts + 1])]
    window.discrete[rows, parts] = picked - actions.offsets[parts]


def with_rnn_states(model: Model, window: Rollout, inputs: np.ndarray) -> Rollout:
    """Compute the recurrent state before each row. All episodes advance together, step by step."""
    before = np.zeros((len(window), model.network.rnn_state_size), np.float32)
    after = np.zeros_like(before)
    rows = np.flatnonzero(np.append(True, window.dones[:-1]))
    while len(rows):
        after[rows] = model.engine.next_rnn_states(inputs[rows], before[rows])
        rows = rows[~window.dones[rows]] + 1
        before[rows] = after[rows - 1]
    return replace(window, rnn_states=before, bootstrap_rnn_states=after[window.bootstrap_rows])
