import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.envs.watch.watched import warnings_of
from tests.toys import box


class Dwindling(gym.Env):
    """Takes one of the items that are left, so there are 4, then 3, then 2."""

    observation_space = box(1)

    def __init__(self):
        self.count_left(4)

    def count_left(self, count):
        self.left = count
        self.action_space = spaces.Discrete(count)

    def reset(self, *, seed=None, options=None):
        self.count_left(4)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action < self.left
        self.count_left(self.left - 1)
        return np.zeros(1, np.float32), float(action), self.left == 1, False, {}


class Computed(Dwindling):
    def count_left(self, count):
        self.left = count

    @property
    def action_space(self):
        return spaces.Discrete(self.left)


@pytest.mark.parametrize(
    "env", [Dwindling, Computed, lambda: gym.vector.SyncVectorEnv([Computed] * 4)]
)
def test_no_action_outside_a_space_that_shrinks_is_sent(env):
    (message,) = warnings_of(env)
    assert message.startswith("action_space has changed to Discrete(3)")


def test_evaluation_and_the_checker_follow_it_too():
    with pytest.warns(match="action_space has changed"):
        assert max(maskrl.evaluate("random", Computed, episodes=200).returns) == 3 + 2 + 1
        (problem,) = maskrl.check_env(Computed, steps=30).problems
    assert "action_space has changed" in problem.cause
