"""MARWIL's loss and its gradients, as pure functions of arrays."""

import math
from typing import NamedTuple

import numpy as np

REPORTED = ("policy_loss", "value_loss", "entropy", "log_likelihood")


class Coefficients(NamedTuple):
    beta: float
    max_weight: float
    value: float
    entropy: float


def weights_of(advantages: np.ndarray, squared_norm: float, c: Coefficients) -> np.ndarray:
    exponents = advantages * (c.beta / (math.sqrt(squared_norm) + 1e-8))
    return np.exp(np.minimum(exponents, math.log(c.max_weight)))


def marwil_loss(
    log_probs: np.ndarray,
    entropies: np.ndarray,
    advantages: np.ndarray,
    squared_norm: float,
    c: Coefficients,
) -> tuple[list[float], tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """(the means named in `REPORTED`, the gradients at log-probabilities, entropies and values).

    After Wang et al. (2018), "Exponentially Weighted Imitation Learning for Batched Historical
    Data". With A = R - V and c^2 a running mean of A^2, the loss is the mean of

        -min(exp(beta A / c), max_weight) log pi(a | s) + c_v A^2 - c_h H,

    where no gradient flows through the weight.
    """
    share, weights = 1 / len(log_probs), weights_of(advantages, squared_norm, c)
    sums = -weights @ log_probs, advantages @ advantages, entropies.sum(), log_probs.sum()
    gradients = (
        weights * -share,
        np.full_like(entropies, -share * c.entropy),
        advantages * (-2 * share * c.value),
    )
    return [share * float(x) for x in sums], gradients
