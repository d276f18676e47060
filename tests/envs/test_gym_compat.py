import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.toys import Pick, trainer


class OldGym(Pick):
    def __init__(self):
        super().__init__("method", truncate=True)

    def reset(self):
        return super().reset()[0]

    def step(self, action):
        obs, reward, _, truncated, _ = super().step(action)
        return obs, reward, truncated, {"TimeLimit.truncated": truncated}


def test_a_reset_without_seed_or_info_and_a_step_of_four_are_accepted():
    def on_end(episode):
        return {"truncated": episode.truncated and not episode.terminated}

    assert trainer(OldGym, callbacks=on_end).learn(1).metrics["custom/truncated"] == 1
    assert maskrl.evaluate("random", OldGym) == maskrl.evaluate(
        "random", gym.wrappers.OrderEnforcing(OldGym())
    )


def test_an_older_environment_under_a_time_limit_keeps_its_kind_of_generator():
    class Old(gym.Env):
        observation_space, action_space = spaces.Discrete(9), spaces.Discrete(2)

        def __init__(self):
            self.np_random = np.random.RandomState()

        def reset(self):
            return self.np_random.randint(9)

        def step(self, action):
            return self.reset(), 1.0, False, {}

    result = maskrl.check_env(lambda: gym.wrappers.TimeLimit(Old(), 10), steps=100, seconds=30)
    assert result.problems == [] and result.found["episodes"] == 9


class NoOptions(Pick):
    def reset(self, seed=None):
        return super().reset(seed=seed)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_reset_that_lacks_a_keyword_which_its_wrapper_passes_is_explained(depth):
    env = NoOptions()
    for _ in range(depth):
        env = gym.Wrapper(env)
    with pytest.raises(maskrl.EnvError, match=r"'options'\. Define it as reset\(self"):
        trainer(env)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper], ids=["bare", "wrapped"])
def test_a_wrong_keyword_inside_reset_is_not_blamed_on_its_signature(wrap):
    class Buggy(Pick):
        def reset(self, *, seed=None, options=None):
            return super().reset(sed=seed)

    with pytest.raises(TypeError, match="'sed'") as caught:
        trainer(wrap(Buggy()))
    assert "raised by reset in environment 0" in caught.value.__notes__[0]


def test_search_steps_copies_of_an_old_environment():
    """Looking one step ahead finds the action that pays, in each of the five steps."""
    search = maskrl.Search(trainer(OldGym).policy, simulations=32, gamma=0, seed=0)
    assert maskrl.evaluate(search, OldGym, episodes=3).mean_return == 5
