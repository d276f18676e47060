"""Estimators that weigh a log's episodes by how likely the policy was to act as they did."""

from typing import NamedTuple

import numpy as np

from maskrl.estimation.fitted import QFit
from maskrl.estimation.log import Log


class Weighted(NamedTuple):
    value: float
    influences: np.ndarray
    """As for `QFit`."""


class ImportanceEstimates(NamedTuple):
    per_decision: Weighted
    doubly_robust: Weighted
    effective_episodes: float
    """How many episodes the weights of whole episodes are worth (Kish's effective sample size)."""
    lost_share: float
    """The weight of the episodes that were cut off when no other was left to stand for them."""


def importance_estimates(log: Log, log_ratios: np.ndarray, fit: QFit) -> ImportanceEstimates:
    """Compute two estimates from each step's log of pi(a | s) / mu(a | s).

    Let w_t be the product of an episode's ratios up to step t, divided by its sum over episodes.
    One that is over keeps its product, and has no more rewards. Summed over episodes and steps:

    - Weighted per-decision importance sampling (Precup et al. 2000) is w_t r_t.
    - Weighted doubly robust (Thomas and Brunskill 2016, arXiv:1604.00923) is
      w_t (r_t - Q(s_t, a_t)) + w_t-1 V(s_t).

    An episode that the log cuts off passes its weight to those that are still running, as in the
    estimator of Kaplan and Meier. Once none has any weight left, all count the same again, and none
    is effective.
    """
    lengths = log.lengths.clip(max=log.horizon)
    count = len(lengths)
    weights = np.full(count, 1 / count)
    values = np.zeros(2)
    influences = np.zeros((2, count))
    has_vanished = False
    lost_share = 0.0
    for time in range(lengths.max()):
        is_running = lengths > time
        steps = np.where(is_running, log.starts + time, 0)
        before = weights
        with np.errstate(divide="ignore"):
            log_weights = np.log(before) + np.where(is_running, log_ratios[steps], 0)
        if np.isneginf(log_weights).all():
            has_vanished = True
            log_weights[is_running | log.is_whole] = 0
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()

        rewards = log.rewards[steps]
        for method, term_weights, term in [
            (0, weights, rewards),
            (1, weights, rewards - fit.q[steps]),
            (1, before, fit.v[steps]),
        ]:
            mean = term_weights @ (term * is_running)
            values[method] += mean
            influences[method] += term_weights * (term * is_running - mean)

        is_cut_off = (lengths == time + 1) & ~log.is_whole
        goes_on = lengths > time + 1
        if (passed := weights[is_cut_off].sum()) and (heirs := weights[goes_on].sum()):
            weights = weights * np.where(goes_on, 1 + passed / heirs, ~is_cut_off)
        else:
            lost_share += passed

    per_decision, doubly_robust = map(Weighted, values.tolist(), influences)
    effective = 0.0 if has_vanished else 1 / float(weights @ weights)
    return ImportanceEstimates(per_decision, doubly_robust, effective, float(lost_share))
