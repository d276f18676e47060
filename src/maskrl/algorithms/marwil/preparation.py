"""What precedes MARWIL's minibatches: a new network's scales, and a window's labels and states."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.buffers.rollout import Rollout, Values
from maskrl.engine.outliers import NO_MOMENTS, pull_in_outliers
from maskrl.networks.trunk import Linear
from maskrl.policy.model import Model
from maskrl.training.log_statistics import MIN_VARIANCE, LogStatistics
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.returns import RewardOutliers, generalized_advantages, pull_in_rewards

_REWARD_OUTLIERS = RewardOutliers(weight=30, share=0.001, rows=5)
"""Every epoch meets an outlier again, so a lighter one does harm than in PPO. And a log shows at
once whether a large reward recurs."""
_MIN_ROWS_FOR_OUTLIERS = 50
"""Fewer rows do not show what is usual."""


@torch.no_grad()
def init_from_log(
    model: Model, windows: Iterable[Rollout], settings: MARWILSettings, warn_of: OddValueWarnings
) -> None:
    """Give a new model the log's statistics, and start its outputs at the log's means."""
    actions = model.spec.actions
    network = model.network

    # The columns of these moments are the return, and then each continuous part.
    count = 0
    sums = np.zeros(1 + actions.continuous_count)
    squares = np.zeros(1 + actions.continuous_count)
    statistics = LogStatistics(model, settings.gamma if settings.reads_returns else 1, warn_of)
    for window in map(statistics.add, windows):
        window = with_rewards_pulled_in(window, settings.gamma, squares[0], warn_of)
        numbers = _numbers_pulled_in(window, warn_of)
        columns = np.column_stack([_discounted_returns(window, settings.gamma), numbers])
        count += len(window)
        sums += columns.sum(0)
        squares += (columns**2).sum(0)
    means = sums / count
    variances = (squares / count - means**2).clip(MIN_VARIANCE)
    statistics.finish()

    model.value_scale = math.sqrt(squares[0] / count) or 1.0
    if isinstance(network.value, Linear):
        network.value.weight.mul_(0.1)
    network.value.bias.fill_(means[0] / model.value_scale)

    log_std = np.where(actions.squashed, 0, np.log(variances[1:]) / 2)
    if network.log_std.requires_grad:  # If not, the user's network gives the log stds.
        network.log_std.copy_(torch.from_numpy(log_std.clip(settings.min_log_std)))
    if isinstance(network.head, Linear):
        action_means = np.where(actions.squashed, 0, means[1:])
        network.head.bias[actions.width :] = torch.from_numpy(action_means)


def with_rewards_pulled_in(
    window: Rollout, gamma: float, return_squares: float, warn_of: OddValueWarnings
) -> Rollout:
    """Return the window without rewards that outweigh a log with this sum of squared returns."""
    if len(window) < _MIN_ROWS_FOR_OUTLIERS:
        return window
    rewards = pull_in_rewards(window, gamma, return_squares, _REWARD_OUTLIERS)
    warn_of.rewards(window, rewards)
    return replace(window, rewards=rewards)


def _numbers_pulled_in(window: Rollout, warn_of: OddValueWarnings) -> np.ndarray:
    """Return the continuous parts of the actions, as their statistics should count them."""
    actions = window.legal.actions
    numbers = window.continuous.astype(float)
    for column in range(actions.continuous_count):
        outlier = pull_in_outliers(numbers[:, column], NO_MOMENTS, column)
        if outlier is not None:
            warn_of.action(actions, outlier, window.locate)
    return numbers


def _discounted_returns(window: Rollout, gamma: float) -> np.ndarray:
    no_values = Values(np.zeros(len(window), np.float32), np.zeros(len(window.bootstrap_rows)))
    return generalized_advantages(window, window.rewards, no_values, gamma, gae_lambda=1.0)


def smooth_labels(window: Rollout, share: float, rng: np.random.Generator) -> np.ndarray:
    """In this share of the rows, swap one discrete part for a random legal option.

    A clone of a deterministic controller would otherwise grow so sure that PPO never tried anything
    else, and its flaws would stay for good.

    Returns which rows were passed over, and so are a fair sample of the log.
    """
    actions = window.legal.actions
    if not actions.discrete_count:
        return np.ones(len(window), bool)
    is_swapped = rng.random(len(window)) < share
    rows = np.flatnonzero(is_swapped)
    parts = rng.integers(actions.discrete_count, size=len(rows))
    segments, columns = window.legal.columns(rows)
    each = np.arange(len(rows))
    picked = columns[rng.integers(segments[each, parts], segments[each, parts + 1])]
    window.discrete[rows, parts] = picked - actions.offsets[parts]
    return ~is_swapped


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
