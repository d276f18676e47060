"""What a new network takes from a log before it learns: scales, and where its outputs start."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from maskrl.learn.advantages import generalized_advantages
from maskrl.learn.settings import MARWILSettings
from maskrl.networks.actor_critic import Linear
from maskrl.policy.model import Model
from maskrl.rollout.rollout import Rollout


@torch.no_grad()
def prime(model: Model, windows: Iterable[Rollout], settings: MARWILSettings) -> None:
    actions, network = model.spec.actions, model.network
    count, sums, squares = 0, *np.zeros((2, 1 + actions.continuous_count))
    for window in windows:
        model.normalizer.update(window.features)
        values, finals = np.zeros(len(window), np.float32), np.zeros(len(window.bootstrap_rows))
        returns = generalized_advantages(
            window, window.rewards, values, finals, settings.gamma, 1.0
        )
        columns = np.column_stack([returns, window.continuous])
        count, sums, squares = (
            count + len(window),
            sums + columns.sum(0),
            squares + (columns**2).sum(0),
        )
    # A feature that never varied would be magnified without limit once it does.
    model.normalizer.load(
        {
            name: np.where(value < 1e-12, 1.0, value) if name.endswith("variance") else value
            for name, value in model.normalizer.state().items()
        }
    )
    means, variances = sums / count, (squares / count - (sums / count) ** 2).clip(1e-12)
    model.value_scale = math.sqrt(squares[0] / count) or 1.0
    network.value.weight.mul_(0.1)
    network.value.bias.fill_(means[0] / model.value_scale)
    log_std = np.where(actions.squashed, 0, np.log(variances[1:]) / 2).clip(settings.min_log_std)
    network.log_std.copy_(torch.from_numpy(log_std))
    if isinstance(network.head, Linear):
        network.head.bias[actions.width :] = torch.from_numpy(means[1:] * ~actions.squashed)
