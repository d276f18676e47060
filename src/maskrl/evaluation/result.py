"""`Evaluation`: the returns of some episodes, and how sure one can be of them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from maskrl.errors import SettingsError
from maskrl.report.metrics import mean_by_name, student_quantile

Z_95 = 1.959964
"""The 97.5% quantile of the standard normal distribution."""
_FEW_REPLAYS = 0.1
"""The share of replays that calls for no remedy."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`, with an entry for each episode in the lists.

    Means and rates are over all episodes. In an interval, an episode and its replays count as one.
    A replay is an episode that only repeats an earlier one, with no chance involved.
    """

    returns: list[float]
    """Each episode's undiscounted return."""
    lengths: list[int]
    """Each episode's number of steps."""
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
    _originals: Sequence[Hashable] = field(default=(), compare=False)
    """A label for each episode, which it shares with its replays. Empty if none is a replay."""
    _notes: tuple[str, ...] = field(default=(), compare=False)
    """What a reader of the figures should know about how they came about."""

    @property
    def replays(self) -> int:
        """How many episodes only played an earlier one again, with no chance involved."""
        return len(self.returns) - len(set(self._labels))

    @property
    def difference(self) -> "Evaluation":
        """These returns and metrics less the baseline's, episode by episode.

        Its intervals are therefore paired, and leave out how much the episodes differ from each
        other.
        """
        baseline = self.baseline
        if baseline is None:
            raise SettingsError("There is nothing to compare with. Pass baseline= to evaluate.")
        pairs = zip(self.episode_metrics, baseline.episode_metrics, strict=True)
        episode_metrics = [_subtract_shared(left, right) for left, right in pairs]
        return Evaluation(
            returns=np.subtract(self.returns, baseline.returns).tolist(),
            lengths=np.subtract(self.lengths, baseline.lengths).tolist(),
            seeds=self.seeds,
            metrics=mean_by_name(episode_metrics),
            episode_metrics=episode_metrics,
            _originals=list(zip(self._labels, baseline._labels, strict=True)),
        )

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval for the mean return; unbounded for one episode."""
        return _student_interval(self.returns, effective_count(self._labels))

    def interval_of(self, metric: str) -> tuple[float, float]:
        """Return Student's 95% confidence interval for the mean of a custom metric."""
        if metric not in self.metrics:
            raise SettingsError(f"There is no metric {metric!r}, only {list(self.metrics)}.")
        episodes = zip(self._labels, self.episode_metrics, strict=True)
        # A metric may vary between replays, as a time does. Its values are then evidence.
        labelled = [(label, x[metric]) for label, x in episodes if metric in x]
        return _student_interval([value for _, value in labelled], effective_count(labelled))

    @property
    def wins(self) -> int:
        """The number of games won against an opponent."""
        return self.outcomes.count(1)

    @property
    def draws(self) -> int:
        """The number of games drawn against an opponent."""
        return self.outcomes.count(0)

    @property
    def losses(self) -> int:
        """The number of games lost against an opponent."""
        return self.outcomes.count(-1)

    @property
    def rates(self) -> dict[str, float]:
        """The shares of "wins", "draws" and "losses". Empty without an opponent."""
        games = len(self.outcomes)
        return {name: count / games for name, count in self._outcome_counts().items()}

    @property
    def rate_intervals(self) -> dict[str, tuple[float, float]]:
        """Wilson's 95% interval for each of `rates`."""
        games = effective_count(self._labels)
        return {name: _wilson_interval(rate, games) for name, rate in self.rates.items()}

    @property
    def _labels(self) -> Sequence[Hashable]:
        return self._originals or range(len(self.returns))

    def _noting(self, note: str) -> "Evaluation":
        return replace(self, _notes=(*self._notes, note))

    def _noting_replays(self, remedy: str) -> "Evaluation":
        if self.replays <= _FEW_REPLAYS * len(self.returns):
            return self
        return self._noting(
            f"{self.replays} of the {len(self.returns)} episodes replay an earlier one, and are no "
            f"new evidence for the intervals. {remedy}"
        )

    def _outcome_counts(self) -> dict[str, int]:
        if not self.outcomes:
            return {}
        return {"wins": self.wins, "draws": self.draws, "losses": self.losses}

    def __repr__(self) -> str:
        low, high = self.interval
        episodes = f"{len(self.returns)} episodes"
        if self.replays:
            episodes += f", {len(self.returns) - self.replays} distinct"
        text = (
            f"mean return {self.mean_return:.2f} (95% interval {low:.2f} to {high:.2f}, {episodes})"
        )
        for name, (low, high) in self.rate_intervals.items():
            text += f", {name} {self.rates[name]:.1%} ({100 * low:.1f} to {100 * high:.1f})"
        for name, value in self.metrics.items():
            text += f", {name} {value:.4g}"
        if self.baseline is not None:
            text += f"\nless the baseline: {self.difference}"
        return "\n".join([text, *self._notes])


def _subtract_shared(left: dict[str, float], right: dict[str, float]) -> dict[str, float]:
    """Return `left - right` for the metrics that both have."""
    return {name: left[name] - right[name] for name in left if name in right}


def effective_count(labels: Iterable[Hashable]) -> int:
    """Return how many independent episodes these are worth, if those with one label are one.

    This is Kish's effective sample size, with each distinct episode weighted as it is in the mean.
    It is the number of distinct episodes if they were all played equally often, and else less.
    """
    weights = Counter(labels).values()
    return round(sum(weights) ** 2 / max(sum(weight**2 for weight in weights), 1))


def _student_interval(values: list[float], count: int) -> tuple[float, float]:
    """Return Student's 95% interval for the mean of values that are worth `count` independent."""
    if count < 2:
        return -math.inf, math.inf
    mean = float(np.mean(values))
    standard_error = float(np.std(values)) / math.sqrt(count - 1)
    half_width = student_quantile(count - 1, 0.975) * standard_error
    return mean - half_width, mean + half_width


def _wilson_interval(rate: float, trials: int) -> tuple[float, float]:
    """Return Wilson's 95% score interval for a rate of success."""
    successes = rate * trials
    centre = successes + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(successes * (trials - successes) / trials + Z_95**2 / 4)
    total = trials + Z_95**2
    return max((centre - half_width) / total, 0.0), min((centre + half_width) / total, 1.0)
