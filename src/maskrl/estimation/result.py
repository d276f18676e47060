"""`Estimate`: what a policy is worth according to a log, and how far to trust that."""

import math
from dataclasses import dataclass, field

_METHOD_NAMES = {
    "fqe": "fitted Q evaluation",
    "wpdis": "weighted per-decision importance sampling",
    "dr": "doubly robust",
}


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate:
    """The result of `estimate`. Printed, it begins with a plain sentence."""

    value: float
    """The mean return that the policy is expected to get."""
    interval: tuple[float, float]
    """A 95% interval that includes the error of fitting. Infinite where the log cannot tell."""
    logged: float
    """The mean return of the log's own episodes, with an allowance for those cut off."""
    methods: dict[str, float]
    """Each method's value: fitted Q evaluation ("fqe") and, where they are defined, weighted
    per-decision importance sampling ("wpdis") and doubly robust ("dr")."""
    problems: list[str]
    """Why the log cannot tell. With any, do not rely on `value`."""
    unseen_share: float
    """The share of decisions in which the policy does what the log never did in such a state."""
    effective_episodes: float | None
    """How many episodes importance sampling rests on, if it is defined."""
    _headline: str = field(compare=False)
    _episodes: int = field(compare=False)
    _logged_error: float = field(compare=False)
    """Half the width of the 95% interval for `logged`."""
    _notes: tuple[str, ...] = field(compare=False)

    def __repr__(self) -> str:
        low, high = self.interval
        doubt = f", {len(self.problems)} problems" if self.problems else ""
        return (
            f"Estimate({self.value:.4g}, {low:.4g} to {high:.4g}, logged {self.logged:.4g}{doubt})"
        )

    def __str__(self) -> str:
        lines = [self._sentence(), *(f"- {problem}" for problem in self.problems), ""]
        for key, value in () if math.isinf(self.interval[0]) else self.methods.items():
            role = "  (the one above)" if key == self._headline and not self.problems else ""
            lines.append(f"{_METHOD_NAMES[key]:43}{self._number(value):>10}{role}")
        lines.append(f"{'decisions unlike any in the log':43}{self.unseen_share:10.1%}")
        if self.effective_episodes is not None:
            effective = f"{self.effective_episodes:10,.0f} of {self._episodes:,}"
            lines.append(f"{'episodes that importance sampling rests on':43}{effective}")
        return "\n".join([*lines, *self._notes])

    def _sentence(self) -> str:
        logged = self._number(self.logged)
        if self.problems:
            return (
                f"This log cannot tell what the policy is worth. Its own episodes got {logged} on "
                "average."
            )
        low, high = self.interval
        if low > self.logged + self._logged_error:
            comparison = "That is better than"
        elif high < self.logged - self._logged_error:
            comparison = "That is worse than"
        else:
            comparison = "That is not clearly different from"
        return (
            f"The policy should get about {self._number(self.value)} an episode, and very likely "
            f"between {self._number(low)} and {self._number(high)}. {comparison} the {logged} in "
            "the log."
        )

    def _number(self, value: float) -> str:
        """Round to the second digit of the uncertainty."""
        width = min(self.interval[1] - self.interval[0], 2 * self._logged_error or math.inf)
        if not 1e-6 * abs(value) < width < math.inf:
            return f"{value:,.4g}"
        return f"{value:,.{max(1 - math.floor(math.log10(width)), 0)}f}"
