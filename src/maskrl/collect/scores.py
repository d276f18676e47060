"""`Evaluation`: the returns of some episodes, and how sure one can be of them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_NORMAL = 1.959964
"""The 97.5% quantile."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`, with an entry for each episode in the lists."""

    returns: list[float]
    lengths: list[int]
    seeds: list[int | None]
    """What each `reset` was given; None where a vector environment reset itself."""
    metrics: dict[str, float]
    """The mean of each custom metric, over the episodes that have it."""
    outcomes: list[int] = field(default_factory=list)
    """Against an opponent: 1 for a win, 0 for a draw and -1 for a loss."""
    by_seat: dict[Any, "Evaluation"] = field(default_factory=dict)
    """With several agents: each one's own results, over the episodes that it was evaluated in."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval for the mean return; unbounded for one episode."""
        count = len(self.returns)
        if count < 2:
            return -math.inf, math.inf
        half = _student_t(count - 1) * float(np.std(self.returns, ddof=1)) / math.sqrt(count)
        return self.mean_return - half, self.mean_return + half

    @property
    def wins(self) -> int:
        return self.outcomes.count(1)

    @property
    def draws(self) -> int:
        return self.outcomes.count(0)

    @property
    def losses(self) -> int:
        return self.outcomes.count(-1)

    @property
    def rates(self) -> dict[str, float]:
        """The shares of "wins", "draws" and "losses". Empty without an opponent."""
        return {name: hits / len(self.outcomes) for name, hits in self._counts().items()}

    @property
    def rate_intervals(self) -> dict[str, tuple[float, float]]:
        """Wilson's 95% interval for each of `rates`."""
        return {name: _wilson(hits, len(self.outcomes)) for name, hits in self._counts().items()}

    def _counts(self) -> dict[str, int]:
        counts = {"wins": self.wins, "draws": self.draws, "losses": self.losses}
        return counts if self.outcomes else {}

    def __repr__(self) -> str:
        low, high = self.interval
        metrics = "".join(f", {name} {value:.4g}" for name, value in self.metrics.items())
        rates = "".join(
            f", {name} {self.rates[name]:.1%} ({100 * least:.1f} to {100 * most:.1f})"
            for name, (least, most) in self.rate_intervals.items()
        )
        return (
            f"mean return {self.mean_return:.2f} (95% interval {low:.2f} to {high:.2f}, "
            f"{len(self.returns)} episodes){rates}{metrics}"
        )


def _wilson(hits: int, count: int) -> tuple[float, float]:
    middle = hits + _NORMAL**2 / 2
    half = _NORMAL * math.sqrt(hits * (count - hits) / count + _NORMAL**2 / 4)
    total = count + _NORMAL**2
    return max((middle - half) / total, 0.0), min((middle + half) / total, 1.0)


def _student_t(degrees: int) -> float:
    """The 97.5% quantile. With t = sqrt(degrees) tan(x), the density of x is cos(x)^(degrees-1)."""
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 20_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    angle = np.interp(0.95, np.cumsum(density) / density.sum(), angles[1:])
    return math.sqrt(degrees) * math.tan(angle)
