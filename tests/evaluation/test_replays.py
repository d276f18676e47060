"""Replays count once in an interval, and episodes that recur by chance count each time."""

import math
import random
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import maskrl
from tests.evaluation.test_multi_agent import Bids, bidder
from tests.toys import box, trainer


class Bandit(gym.Env):
    """Shows `show(env)`, and after `length` steps pays `pay(env, action)`."""

    observation_space, action_space = box(1, high=9), spaces.Discrete(2)

    def __init__(self, pay=lambda env, action: 1, show=lambda env: 0, length=1):
        self.pay, self.show, self.length, self.episode = pay, show, length, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.show(self)]), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return np.float32([self.show(self)]), over and self.pay(self, action), over, False, {}


@pytest.fixture(scope="module")
def policy():
    return trainer(Bandit).policy


def wilson(successes, trials):
    return pytest.approx(tuple(stats.binomtest(successes, trials).proportion_ci(method="wilson")))


def student(values):
    ends = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    return pytest.approx(ends, abs=1e-3)


def test_a_greedy_policy_plays_a_fixed_bot_once_from_each_seat():
    result = maskrl.evaluate(bidder(), Bids, opponent=lambda obs: 0, episodes=200)
    assert (result.wins, result.replays) == (200, 198)
    assert result.rate_intervals["wins"] == wilson(2, 2)
    assert result.by_seat["a"].rate_intervals["wins"] == wilson(1, 1)
    assert "200 episodes, 2 distinct" in repr(result) and "random_opening=" in repr(result)


def test_an_opening_that_comes_up_again_is_a_replay():
    team = bidder()
    result = maskrl.evaluate(team, Bids(rounds=2), opponent=team, random_opening=1, episodes=200)
    assert 200 - result.replays == 2 * 3 * 3 and "longer" in repr(result)


def test_replays_in_one_seat_do_not_shift_the_mean():
    rng = random.Random(0)

    def opponent(agent):
        return 0 if agent == "a" else rng.choice([1, 2])

    result = maskrl.evaluate(bidder(), Bids, opponent=opponent, episodes=100)
    assert (result.by_seat["a"].replays, result.by_seat["b"].replays) == (0, 49)
    assert result.rates["wins"] == (50 + result.by_seat["a"].wins) / 100
    low, high = result.rate_intervals["wins"]
    assert low < result.rates["wins"] < high and high - low > 0.5


def test_a_short_game_that_recurs_by_chance_counts_every_time():
    team, rng = bidder(), random.Random(0)
    for opponent in (team, "random", lambda obs: rng.randrange(3)):
        result = maskrl.evaluate(team, Bids, opponent=opponent, episodes=60)
        assert result.rate_intervals["wins"] == wilson(result.wins, 60)
        assert "distinct" not in repr(result)


@pytest.mark.parametrize(
    "env",
    [
        Bandit,
        lambda: Bandit(length=40),
        lambda: gym.vector.SyncVectorEnv([Bandit] * 3),
    ],
)
def test_one_episode_over_and_over_gives_no_interval(policy, env):
    for player in (policy, lambda obs: 0):
        result = maskrl.evaluate(player, env, episodes=9)
        assert (result.mean_return, result.replays) == (1, 8)
        assert result.interval == (-math.inf, math.inf) and "seed of reset" in repr(result)


def test_a_cycle_of_fixed_episodes_counts_once(policy):
    env = Bandit(pay=lambda env, action: env.episode % 4)
    assert maskrl.evaluate(policy, env, episodes=20).interval == student([0, 1, 2, 3])

    copies = [lambda n=n: Bandit(pay=lambda env, action: n, length=n) for n in (1, 2, 5)]
    vector = gym.vector.SyncVectorEnv(copies)
    assert maskrl.evaluate(policy, vector, episodes=12).interval == student([1, 2, 5])


@pytest.mark.parametrize(
    ("env", "deterministic"),
    [
        (Bandit(pay=lambda env, action: env.np_random.random() < 0.9), True),
        (Bandit(pay=lambda env, action: -1 - env.np_random.integers(2)), True),
        (Bandit(show=lambda env: env.np_random.integers(2)), True),
        (Bandit(show=lambda env: env.t and env.np_random.integers(2), length=2), True),
        (Bandit(pay=lambda env, action: action), False),
        (Bandit(), False),
    ],
)
def test_chance_in_the_environment_or_the_player_makes_episodes_independent(
    policy, env, deterministic
):
    result = maskrl.evaluate(policy, env, episodes=60, deterministic=deterministic)
    assert result.replays == 0
    assert result.interval == (student(result.returns) if np.ptp(result.returns) else (1, 1))


def test_differences_and_metrics_count_what_varies(policy):
    clock = count()
    env = Bandit(pay=lambda env, action: action)
    arguments = {"episodes": 20, "callbacks": lambda episode: {"same": 1, "time": next(clock)}}
    fixed = maskrl.evaluate(policy, env, baseline=lambda obs: 0, **arguments)
    assert fixed.difference.replays == 19 and fixed.interval_of("same") == (-math.inf, math.inf)
    assert fixed.interval_of("time") == student(range(20))
    difference = maskrl.evaluate(policy, env, baseline="random", **arguments).difference
    assert difference.interval == student(difference.returns)
