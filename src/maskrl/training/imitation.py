"""The loss for imitating given probabilities and values: a search's, or an earlier policy's."""

import numpy as np
from torch import Tensor

from maskrl.engine.base import PolicyOutputs
from maskrl.report.metrics import Metrics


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
