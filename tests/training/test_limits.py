"""`limits=`, on a task whose best policy within the limit is known."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.training.multiplier import Multiplier
from tests.toys import box, trainer

QUIET = {"progress": False, "seed": 0}


class Offers(gym.Env):
    """Ten offers, each worth a uniform share of `unit`. Taking one costs 1, and any step `floor`.

    With a limit of 3, the best is to take those above 0.7, for a return of 2.55 units.
    """

    observation_space = box(1, low=0)
    action_space = spaces.Discrete(2)

    def __init__(self, unit=1.0, floor=0.0, is_total=False):
        self.unit, self.floor, self.is_total = unit, floor, is_total

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.total = 0
        self.offer = self.np_random.random(1, np.float32)
        return self.offer, {}

    def step(self, action):
        reward = float(action * self.offer[0] * self.unit)
        self.t += 1
        self.total += action + self.floor
        self.offer = self.np_random.random(1, np.float32)
        cost = self.total if self.is_total else action + self.floor
        return self.offer, reward, self.t == 10, False, {"taken": cost} if cost else {}


def greedy_cost_and_return(policy):
    offers = np.linspace(0, 1, 1001, dtype=np.float32)
    taken = policy.act_batch(offers[:, None])
    return 10 * taken.mean(), 10 * (taken * offers).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", [partial(Offers, 1000), Offers(0.01)], ids=["factory", "instance"])
def test_the_greedy_policy_holds_the_limit_in_any_units(env):
    ppo = maskrl.PPO(env, limits={"info.taken": 3}, **QUIET).learn(80_000)
    cost, mean_return = greedy_cost_and_return(ppo.policy)
    assert cost <= 3.05 and mean_return > 2.1


def test_a_slack_limit_costs_nothing():
    ppo = trainer(Offers, limits={"info.taken": 11}).learn(3000)
    assert ppo.metrics["limit/info.taken/multiplier"] == 0
    assert greedy_cost_and_return(ppo.policy)[0] > 9


def test_the_multiplier_is_logged_and_saved(tmp_path):
    ppo = trainer(partial(Offers, floor=1), limits={"info.taken": 5}, out=tmp_path)
    with pytest.warns(UserWarning, match="does not hold: the policy has about 1"):
        ppo.learn(2000)
    logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    resumed = maskrl.PPO.resume(tmp_path, partial(Offers, floor=1), progress=False)
    assert resumed._limits.metrics().items() <= logged.items()
    assert logged["limit/info.taken/multiplier"] > 0
    with pytest.warns(UserWarning) as caught:
        resumed.learn(16_000)
    assert "limit of 5 on info.taken looks out of reach" in str(caught[0].message)


def test_a_best_policy_is_within_the_limits():
    env = partial(Offers, floor=1)
    with pytest.warns(UserWarning, match="does not hold"):
        assert trainer(env, eval_env=env, limits={"info.taken": 5}).learn(1).best_policy is None


def test_a_key_that_no_step_has_and_a_running_total():
    with pytest.raises(maskrl.EnvError, match=r"info\.takn, which no step has had.*'taken'"):
        trainer(partial(Offers, floor=1), limits={"info.takn": 3}).learn(1)
    with pytest.warns(UserWarning, match="running total"):
        trainer(partial(Offers, floor=1, is_total=True), limits={"info.taken": 999}).learn(1)


@pytest.mark.parametrize("limits", [3, {"taken": 3}, {"info.taken": "3"}, {"info.taken": np.nan}])
def test_limits_that_are_none_are_refused(limits):
    with pytest.raises(maskrl.SettingsError, match="limits"):
        trainer(Offers, limits=limits)


def test_a_modest_excess_takes_the_penalty_past_the_reward_only_slowly():
    def weight_after(mean):
        multiplier = Multiplier(limit=8)
        for _ in range(30):
            multiplier.update(mean + np.tile([-10, 10], 4))
        return multiplier.weight

    assert 1 < weight_after(11) < 2 and weight_after(40) == pytest.approx(100)
