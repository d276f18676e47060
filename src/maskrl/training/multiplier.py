"""The Lagrange multiplier of one limit, steered by the cost that the greedy policy shows.

It is a PI controller (Stooke et al. 2020, arXiv:2007.03964) on a logarithmic scale, so that it
finds its size in any units. Its gain falls each time that the error changes sign (Kesten 1958).
"""

import math

import numpy as np

_LEAST_WEIGHT = 0.1
_MOST_WEIGHT = 100.0
"""The range in which the penalty weighs, beside the reward. Below the first it is linear."""
_TOP_LEVEL = math.log1p(_MOST_WEIGHT / _LEAST_WEIGHT)
_EVEN_LEVEL = math.log1p(1 / _LEAST_WEIGHT)
"""Where the penalty weighs as much as the reward."""
_LEAST_HASTE = 0.1
"""The least share of the gain with which the level rises above its highest so far."""
_FIRST_GAIN = 0.5
_LEAST_GAIN = 0.04
_PROPORTIONAL_GAIN = 0.7
_KEPT_EPISODES = 128
_CHECKS_AT_TOP = 10
"""After this many checks in a row with the greatest weight, a limit counts as out of reach."""


class Multiplier:
    """What a unit of one cost takes off the reward."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.unit = 0.0
        """The multiplier at which cost and reward vary alike. 0 until some cost has been seen."""
        self._level = 0.0
        """The controller's integral term, on the logarithmic scale."""
        self._highest_level = _EVEN_LEVEL
        """Levels up to this one are reached at the full gain."""
        self._error = 0.0
        """A moving average of the error, which is between -1 and 1."""
        self._sign_changes = 0.0
        self._checks_at_top = 0.0
        self._costs = np.zeros(0)
        """What the latest greedy episodes have cost."""

    @property
    def weight(self) -> float:
        """How much the penalty counts for, beside the reward."""
        level = self._level + _PROPORTIONAL_GAIN * self._error
        return _LEAST_WEIGHT * math.expm1(min(max(level, 0), _TOP_LEVEL))

    @property
    def value(self) -> float:
        return self.weight * self.unit

    @property
    def recent_cost(self) -> float | None:
        return float(self._costs.mean()) if len(self._costs) else None

    @property
    def is_out_of_reach(self) -> bool:
        return self._checks_at_top >= _CHECKS_AT_TOP and self._costs.mean() > self.limit

    def find_unit(self, rewards: np.ndarray, costs: np.ndarray) -> None:
        """Settle `unit` from the first steps that have any cost."""
        if not self.unit and costs.any():
            self.unit = (_size(rewards) or 1.0) / _size(costs)

    def update(self, costs: np.ndarray) -> None:
        """Move by the costs of some new episodes."""
        kept = max(_KEPT_EPISODES, len(costs))
        self._costs = np.append(self._costs, costs)[-kept:]
        std = float(self._costs.std())
        # A policy goes on moving, so it aims a little under the limit.
        target = self.limit - min(0.03 * abs(self.limit), 0.3 * std) - 0.05 * std
        scale = 3 * std / math.sqrt(len(costs)) + 0.05 * abs(self.limit)
        excess = float(costs.mean()) - target
        error = min(max(excess / scale, -1), 1) if scale else float(np.sign(excess))

        if self._level > 0 and error * self._error < 0:
            self._sign_changes += 1
        self._error = (self._error + error) / 2
        gain = max(_FIRST_GAIN / (1 + self._sign_changes / 8), _LEAST_GAIN)
        if abs(self._error) > 0.9:  # That is no noise.
            gain = max(gain, _FIRST_GAIN / 2)
        level = self._level + gain * error
        if level > self._highest_level:
            # A modest excess often goes as the policy learns, and a penalty that has outgrown the
            # reward by then takes long to come down.
            lasting_excess = float(self._costs.mean()) - target
            haste = min(max(lasting_excess / scale, 0), 1) ** 2 if scale else 1
            self._highest_level += max(haste, _LEAST_HASTE) * (level - self._highest_level)
        self._level = min(max(level, 0), self._highest_level, _TOP_LEVEL)
        self._checks_at_top = self._checks_at_top + 1 if self._level == _TOP_LEVEL else 0

    def state_dict(self) -> dict[str, np.ndarray]:
        numbers = [self.unit, self._level, self._error, self._sign_changes, self._checks_at_top]
        return {
            "controller": np.array(numbers, float),
            "highest_level": np.array([self._highest_level]),
            "costs": self._costs.copy(),
        }

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        numbers = state["controller"].tolist()
        self.unit, self._level, self._error, self._sign_changes, self._checks_at_top = numbers
        self._highest_level = state["highest_level"].item()
        self._costs = state["costs"].copy()


def _size(values: np.ndarray) -> float:
    """Return how much the values vary, or if they do not, how large they are."""
    largest = float(np.abs(values).max())
    std = float(values.std())
    return std if std > 1e-6 * largest else largest
