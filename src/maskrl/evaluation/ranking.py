"""Elo ratings from a round robin, with intervals."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

from maskrl.evaluation.result import Z_95, Evaluation, effective_count

_ELO = 400 / math.log(10)
"""The points for which the odds of winning grow by a factor of e."""


class Rating(NamedTuple):
    """One player's Elo, counted from the mean of all, with its 95% interval."""

    elo: float
    interval: tuple[float, float]
    score: float
    """Its wins and half its draws, as a share of its games."""
    payoff: float
    """Its mean return, over the matches in which it had the one seat."""


def rate(matches: Mapping[tuple[int, int], Evaluation], count: int) -> list[Rating]:
    """Fit Bradley and Terry's model to the matches between so many players, by Newton's method.

    In the match (i, j), i has one seat and j the others. Each pair meets both ways.

    A game and its replays count as one. Each pair gets one more draw, so that a player who has
    never lost has a finite rating. The intervals come from the likelihood's curvature.
    """
    games = np.zeros((count, count))
    points = np.zeros((count, count))
    payoffs: list[list[float]] = [[] for _ in range(count)]
    for (first, second), result in matches.items():
        distinct = effective_count(result._labels)
        score = result.rates["wins"] + result.rates["draws"] / 2
        games[[first, second], [second, first]] += distinct
        points[[first, second], [second, first]] += distinct * np.array([score, 1 - score])
        payoffs[first].append(result.mean_return)
    scores = points.sum(1) / games.sum(1)
    points += (games > 0) / 2
    games += games > 0

    strengths = np.zeros(count)
    for _ in range(100):
        chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
        weights = games * chances * (1 - chances)
        covariance = np.linalg.pinv(np.diag(weights.sum(1)) - weights, rcond=1e-10)
        strengths += (covariance @ (points - games * chances).sum(1)).clip(-1, 1)
        strengths -= strengths.mean()

    elos = _ELO * strengths
    margins = Z_95 * _ELO * np.sqrt(covariance.diagonal())
    means = [fmean(returns) for returns in payoffs]
    rows = zip(elos.tolist(), margins.tolist(), scores.tolist(), means, strict=True)
    return [Rating(elo, (elo - x, elo + x), score, payoff) for elo, x, score, payoff in rows]
