"""Imitating given probabilities and values: a search's, or an earlier policy's."""

from collections.abc import Iterable
from functools import partial

import numpy as np
from torch import Tensor

from maskrl.engine.base import Minibatch, PolicyOutputs
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics, mean_by_name
from maskrl.training.data_parallel import Compute
from maskrl.training.learner import check_step_is_finite
from maskrl.training.optimizer import Adam


class Imitation:
    """A model's optimiser steps on `imitation_loss`."""

    def __init__(
        self, model: Model, value_coef: float, max_grad_norm: float | None, compute: Compute
    ) -> None:
        self.optimizer = Adam(model.network, fused=model.fast)
        self._model = model
        self._loss = partial(imitation_loss, value_coef)
        self._derivative = partial(imitation_loss_derivative, value_coef)
        self._max_grad_norm = max_grad_norm
        self._compute = compute

    def learn_from(self, minibatches: Iterable[tuple[Minibatch, np.ndarray]], lr: float) -> Metrics:
        """Take a step for each minibatch. Each comes with its target values, of shape (rows, 1)."""
        model = self._model
        history = []
        self.optimizer.zero_grad()
        for minibatch, values in minibatches:
            metrics = self._compute.backpropagate(
                model, minibatch, values, self._loss, self._derivative
            )
            gradient_norm = self.optimizer.step(minibatch, lr, self._max_grad_norm)
            check_step_is_finite(model, minibatch, gradient_norm, metrics)
            history.append(metrics | {"gradient_norm": gradient_norm})
        return mean_by_name(history) | {"minibatches": len(history)}


def imitation_loss(
    value_coef: float, new: PolicyOutputs[Tensor], target_values: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute the loss on a minibatch, and the means to log. It is the mean of

        -sum_a pi'(a | s) log pi(a | s) + c (V(s) - z)^2,

    with pi' the policy to imitate: the minibatch's `mixture`, or else its action. So the sum is
    what the engine gives as `log_probs`.

    A change here needs the same change in `imitation_loss_derivative`.
    """
    policy_loss = -new.log_probs.mean()
    value_loss = ((new.values - target_values[:, 0]) ** 2).mean()
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss}
    return policy_loss + value_coef * value_loss, metrics | {"entropy": new.entropies.mean()}


def imitation_loss_derivative(
    value_coef: float, new: PolicyOutputs[np.ndarray], target_values: np.ndarray
) -> tuple[PolicyOutputs[np.ndarray], Metrics]:
    """Differentiate `imitation_loss` by hand, to save the cost of autograd."""
    share = 1 / len(target_values)
    errors = new.values - target_values[:, 0]
    d_log_probs = np.full_like(errors, -share)
    gradients = PolicyOutputs(d_log_probs, np.zeros_like(errors), errors * (2 * share * value_coef))
    return gradients, {
        "policy_loss": -float(new.log_probs.mean()),
        "value_loss": share * float(errors @ errors),
        "entropy": float(new.entropies.mean()),
    }
