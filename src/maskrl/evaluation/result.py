"""`Evaluation`: the returns of some episodes, and how sure one can be of them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maskrl.errors import SettingsError
from maskrl.report.metrics import mean_by_name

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
    episode_metrics: list[dict[str, float]] = field(default_factory=list)
    """Each episode's custom metrics."""
    baseline: "Evaluation | None" = None
    """Another player's results on the same episodes."""

    @property
    def difference(self) -> "Evaluation":
        """These returns and metrics less the baseline's, episode by episode. So its intervals are
        paired, and leave out how much the episodes differ from each other."""
        if (other := self.baseline) is None:
            raise SettingsError("There is nothing to compare with. Pass baseline= to evaluate.")
        pairs = zip(self.episode_metrics, other.episode_metrics, strict=True)
        metrics = [{name: x[name] - y[name] for name in x if name in y} for x, y in pairs]
        return Evaluation(
            np.subtract(self.returns, other.returns).tolist(),
            np.subtract(self.lengths, other.lengths).tolist(),
            self.seeds,
            mean_by_name(metrics),
            episode_metrics=metrics,
        )

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval for the mean return; unbounded for one episode."""
        return _interval(self.returns)

    def interval_of(self, metric: str) -> tuple[float, float]:
        """The same for a custom metric's mean."""
        if metric not in self.metrics:
            raise SettingsError(f"There is no metric {metric!r}, only {list(self.metrics)}.")
        return _interval([own[metric] for own in self.episode_metrics if metric in own])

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
        ) + ("" if self.baseline is None else f"\nless the baseline: {self.difference}")


def _interval(values: list[float]) -> tuple[float, float]:
    if (count := len(values)) < 2:
        return -math.inf, math.inf
    half = _student_t(count - 1) * float(np.std(values, ddof=1)) / math.sqrt(count)
    return float(np.mean(values)) - half, float(np.mean(values)) + half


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
