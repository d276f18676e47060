"""From a rollout's rewards to advantages, and the scale that rewards are divided by."""

import math
from typing import NamedTuple

import numpy as np

from maskrl.buffers.rollout import Rollout, Values
from maskrl.kernels import returns

_LONE_OUTLIER = 1000.0
"""A lone first reward is forgotten if it makes the scale this many times that of the next ones."""


class RewardOutliers(NamedTuple):
    """Which rewards are outliers.

    A reward's weight is what it alone adds to the sum of squares of discounted sums of rewards.
    """

    weight: float
    """An outlier weighs this many times as much as all smaller rewards together."""
    share: float
    rows: int
    """Such rewards are the task's own if they fill more than this share, and this many rows."""


def generalized_advantages(
    rollout: Rollout, rewards: np.ndarray, values: Values, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Compute GAE (Schulman et al. 2016, arXiv:1506.02438): A_t = d_t + gamma lambda A_t+1.

    d_t = r_t + gamma V_t+1 - V_t. V_t+1 is 0 after termination, and the bootstrap value where a
    trajectory was truncated or the rollout was full. Where steps have durations, gamma is raised to
    each step's, as in a semi-Markov process. Lambda stays one for each decision.
    """
    stops = rollout.dones.copy()
    stops[rollout.bootstrap_rows] = True
    final_values = np.zeros(len(rollout))
    final_values[rollout.bootstrap_rows] = values.bootstrap
    advantages = np.empty(len(rollout))
    returns.gae(
        rollout.slots,
        int(rollout.slots.max()) + 1,
        rewards,
        values.decisions,
        stops,
        final_values,
        rollout.discounts(gamma),
        gae_lambda,
        advantages,
    )
    return advantages


class RewardNormalizer:
    """The root mean square of discounted sums of rewards, over the whole run.

    Unlike their standard deviation, it is not near 0 when every reward is the same.
    """

    def __init__(self) -> None:
        self.count = 0.0
        self.mean_square = 0.0
        self._sums = np.zeros(0)
        """Each slot's discounted sum, in the episode that it is in."""
        self._lone_reward: float | None = None
        """The first reward other than 0, for as long as there is no second to compare it with."""

    @property
    def scale(self) -> float:
        return math.sqrt(self.mean_square) or 1.0

    @property
    def squares(self) -> float:
        """The sum of the squares so far."""
        return self.count * self.mean_square

    def update(self, rollout: Rollout, gamma: float) -> None:
        new_slots = max(int(rollout.slots.max()) + 1 - len(self._sums), 0)
        self._sums = np.concatenate([self._sums, np.zeros(new_slots)])
        if not self.mean_square and np.count_nonzero(rollout.rewards) == 1:
            self._lone_reward = float(rollout.rewards.sum())
        squares = returns.discounted_squares(
            rollout.slots, rollout.rewards, rollout.dones, rollout.discounts(gamma), self._sums
        )
        self.count += len(rollout)
        self.mean_square += (squares - len(rollout) * self.mean_square) / self.count

    def forget_lone_outlier(self, rollout: Rollout, gamma: float) -> float | None:
        """Judge a lone first reward once a rollout has others. Returns it if it was forgotten."""
        if self._lone_reward is None or not rollout.rewards.any():
            return None
        reward, self._lone_reward = self._lone_reward, None
        if self.squares <= _LONE_OUTLIER**2 * _discounted_squares(rollout, rollout.rewards, gamma):
            return None
        self.mean_square = 0.0
        self._sums[:] = 0
        return reward


def pull_in_rewards(
    rollout: Rollout, gamma: float, squares_before: float, outliers: RewardOutliers
) -> np.ndarray:
    """Return the rewards with their outliers pulled in, or the same array if there are none.

    An outlier is cut to weigh as much as all smaller rewards together, with `squares_before` for
    those of earlier rollouts. So it still stands out in its own update. Each time that it recurs
    it doubles that sum, until it is no outlier any more.
    """
    rewards = rollout.rewards
    discount = gamma if rollout.durations is None else float(rollout.discounts(gamma).mean())
    most_reach = len(rollout) if discount == 1 else 1 / (1 - discount**2)
    if float(np.abs(rewards).max()) ** 2 * most_reach <= outliers.weight * squares_before:
        return rewards

    reach = _reach(rollout, gamma, most_reach)
    weights = rewards.astype(float) ** 2 * reach
    may_be_outliers = max(int(outliers.share * len(rollout)), outliers.rows)
    heaviest = np.argsort(weights)[-may_be_outliers:]
    without_heaviest = rewards.copy()
    without_heaviest[heaviest] = 0
    squares = squares_before + _discounted_squares(rollout, without_heaviest, gamma)
    for rank, row in enumerate(heaviest):
        if 0 < outliers.weight * squares < weights[row]:
            rows = heaviest[rank:]
            pulled_in = rewards.copy()
            pulled_in[rows] = np.copysign(np.sqrt(squares / reach[rows]), rewards[rows])
            return pulled_in
        squares += weights[row]
    return rewards


def _reach(rollout: Rollout, gamma: float, most: float) -> np.ndarray:
    """Return 1 + gamma^2 + gamma^4 + ... for each row, with a term for each left in its episode."""
    goes_on = ~rollout.dones[rollout.bootstrap_rows]
    values = Values(np.zeros(len(rollout), np.float32), goes_on * most)
    return generalized_advantages(rollout, np.ones(len(rollout)), values, gamma**2, 1.0)


def _discounted_squares(rollout: Rollout, rewards: np.ndarray, gamma: float) -> float:
    """Return the sum of squares of the discounted sums of these rewards alone."""
    sums = np.zeros(int(rollout.slots.max()) + 1)
    return returns.discounted_squares(
        rollout.slots, rewards, rollout.dones, rollout.discounts(gamma), sums
    )
