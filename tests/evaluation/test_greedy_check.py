import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.cli.commands import run
from tests.toys import box, trainer

WORSE = "greedy policy is clearly worse"


class Corridor(gym.Env):
    """Each step costs 1. The way out is one action and then the other, and all looks alike."""

    observation_space, action_space = box(1), spaces.Discrete(2)
    steps = 0
    """Of all instances."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.seen = 0, set()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Corridor.steps += 1
        self.t += 1
        self.seen.add(action)
        return np.zeros(1, np.float32), self.pay(action), len(self.seen) == 2, self.t == 10, {}

    def pay(self, action):
        return -1.0


class Lottery(Corridor):
    """One step, which pays 0 or 1 alike for both actions."""

    def step(self, action):
        Corridor.steps += 1
        return np.zeros(1, np.float32), self.np_random.integers(2, size=2)[action], True, False, {}


@pytest.fixture(scope="module")
def policy():
    return trainer(Corridor).policy


@pytest.fixture(autouse=True)
def no_other_warning():
    Corridor.steps = 0
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


def test_evaluate_says_so_and_changes_nothing_else(policy):
    ends = []
    with pytest.warns(UserWarning, match=rf"{WORSE}.* -10 against -[23].*deterministic=False"):
        result = maskrl.evaluate(policy, Corridor, episodes=20, callbacks=ends.append)
    assert len(ends) == 20 and 200 < Corridor.steps < 350
    assert result == maskrl.evaluate(policy, Corridor, episodes=20, deterministic=True)


@pytest.mark.parametrize(
    ("env", "deterministic"), [(Corridor, True), (Corridor, False), (Corridor(), None)]
)
def test_nothing_more_is_played_for_an_explicit_choice_or_on_an_instance(
    policy, env, deterministic
):
    result = maskrl.evaluate(policy, env, episodes=20, deterministic=deterministic)
    assert Corridor.steps == sum(result.lengths)


def test_luck_does_not_set_it_off_and_costs_little(policy):
    for seed in range(60):
        maskrl.evaluate(policy, Lottery, episodes=20, seed=seed)
    assert 60 * 26 <= Corridor.steps < 60 * 32


def test_a_small_gap_is_no_reason_to_warn(policy):
    class Generous(Corridor):
        def pay(self, action):
            return 100.0 * (self.t == 1) - 1

    assert maskrl.evaluate(policy, Generous, episodes=20).mean_return == 90


@pytest.mark.parametrize("fails", [False, True])
def test_sampled_episodes_that_fail_or_never_end_do_not_cost_the_result(policy, fails):
    greedy = policy.act([0])

    class Trap(Corridor):
        def step(self, action):
            obs, reward, *_ = super().step(action)
            assert not (fails and action != greedy)
            return obs, reward, self.seen == {greedy} and self.t == 10, False, {}

    assert maskrl.evaluate(policy, Trap, episodes=20).mean_return == -10
    assert Corridor.steps <= 351


@pytest.mark.parametrize("eval_env", [Corridor, Corridor()])
def test_training_says_so_once(eval_env):
    ppo = trainer(Corridor, eval_env=eval_env, num_envs=2)
    with pytest.warns(UserWarning, match=WORSE):
        ppo.learn(1)
    assert ppo.learn(1).metrics["eval/return"] == -10


def test_a_harder_eval_env_is_not_blamed_on_greedy_play():
    class Costly(Lottery):
        def step(self, action):
            return np.zeros(1, np.float32), -50.0, True, False, {}

    metrics = trainer(Corridor, eval_env=Costly, num_envs=2).learn(1).metrics
    assert metrics["return"] > -10 > metrics["eval/return"]


def test_a_clone_is_checked_too(tmp_path):
    maskrl.record("random", Corridor, tmp_path, episodes=50)
    with pytest.warns(UserWarning, match=WORSE):
        maskrl.BC(tmp_path, env=Corridor, seed=0, progress=False).learn(1)


def test_the_command_says_so_unless_it_samples(policy, tmp_path):
    policy.save(tmp_path)
    command = partial(run, "eval", tmp_path, "--env", f"{__file__}:Corridor", "--episodes", 20)
    with warnings.catch_warnings(action="always"):
        assert WORSE in command().stderr and WORSE not in command("--sample").stderr
