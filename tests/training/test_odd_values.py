import warnings

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, trainer

LEARNING = {"rollout_steps": 64, "lr": 0.01, "num_envs": 4}


def spoiled(step, obs_value=None, reward_value=None):
    """Return a factory of copies of `Pick`, one of which goes wrong once."""
    is_due = [True]

    def spoil(env, obs, reward):
        if env.steps == step and is_due:
            is_due.clear()
            if obs_value is not None:
                obs["x"][2] = obs_value
            reward = reward if reward_value is None else reward_value
        return obs, reward

    return lambda: Pick(spoil=spoil)


@pytest.mark.parametrize("step", [2, 502])
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"obs_value": 999_999}, r'obs\["x"\]\[2\] is 999999, .* range of 0 to 1'),
        ({"reward_value": -1e6}, r"a reward of -1e\+06"),
    ],
)
def test_one_odd_value_is_named_and_the_policy_still_learns(step, fault, named):
    with pytest.warns(UserWarning, match=named) as heard:
        policy = trainer(spoiled(step, **fault), **LEARNING).learn(3000).policy
    assert len(heard) == 1
    assert maskrl.evaluate(policy, Pick, episodes=20).mean_return == 5


def test_fine_tuning_bounds_a_reward_too():
    policy = trainer(Pick, **LEARNING).learn(3000).policy
    with pytest.warns(UserWarning, match="a reward of"):
        ppo = trainer(spoiled(2, reward_value=1e9), init=policy, **LEARNING).learn(1000)
    assert ppo.policy._model.value_scale < 10


def test_rewards_are_as_they_come_without_a_scale():
    with warnings.catch_warnings(action="error"):
        ppo = trainer(spoiled(2, reward_value=-1e6), normalize_reward=False).learn(1)
    assert ppo.metrics["value_loss"] > 1e6


class Jobs(Fixed):
    def __init__(self):
        observation = spaces.Dict(
            jobs=box(3, 2, high=np.inf), clock=box(1), action_mask=spaces.MultiBinary(3)
        )
        super().__init__(observation, spaces.Discrete(3))

    def step(self, action):
        jobs = self.np_random.random((3, 2))
        if self.np_random.random() < 0.05:
            jobs[1, 1] = 999_999
        return {"jobs": jobs, "clock": [0], "action_mask": np.ones(3)}, 0.0, False, False, {}

    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        return self.step(0)[0], {}


def test_a_candidates_feature_is_named_once():
    with pytest.warns(UserWarning, match=r'obs\["jobs"\]\[:, 1\] is 999999') as heard:
        trainer(Jobs, candidates="obs.jobs", decoder_size=8).learn(500)
    assert len(heard) == 1


class GlitchingState(Picks):
    def state(self):
        rng = np.random.default_rng(self.best["agent_0"])
        return np.array([rng.random(), 1e7 if self.best["agent_1"] == 0 else rng.random()])


def test_the_global_state_and_the_policy_are_named():
    with pytest.warns(UserWarning, match=r"policy '\w+': env.state\(\)\[1\] is 1e\+07"):
        trainer(GlitchingState, critic="central").learn(1)


class Scaled(Pick):
    def __init__(self, scale, shift):
        super().__init__("info")
        self.observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float64)
        self.scale, self.shift = scale, shift

    def step(self, action):
        obs, info = self._draw()
        return obs, 0.0, False, False, info

    def _draw(self):
        x, info = super()._draw()
        return x.astype(float) * self.scale + self.shift, info


@pytest.mark.parametrize(
    ("scale", "shift", "named"),
    [
        (3, 1.7e9, r"obs\[0\], .* and 1 more lie near 1.7e\+09, .* steps of 128"),
        (0.01, 1e5, r"lie near 1e\+05"),
        (1e-8, 0, r"obs\[0\], .* vary by only about \de-09"),
    ],
)
def test_features_that_the_networks_cannot_see_are_named(scale, shift, named):
    with pytest.warns(UserWarning, match=named):
        trainer(lambda: Scaled(scale, shift)).learn(1)


@pytest.mark.parametrize(
    ("scale", "shift"), [(1e9, 0), (1e3, 1e6), (0, 1e6), (1e-4, 0), (1e-16, 0), (1e-7, 1)]
)
def test_large_small_and_constant_features_are_not(scale, shift):
    with warnings.catch_warnings(action="error"):
        assert trainer(lambda: Scaled(scale, shift)).learn(1).steps


def random_log(rows=4000):
    """Random play, where picking the largest of four values pays 1."""
    rng = np.random.default_rng(0)
    obs = rng.permuted(np.tile(np.arange(4.0), (rows, 1)), axis=1)
    actions = rng.integers(4, size=rows)
    rewards = 1.0 * (actions == obs.argmax(1))
    ends = np.arange(rows) % 4 == 3
    return {"obs": obs, "action": actions, "reward": rewards, "terminated": ends}


def share_right(log, **settings):
    marwil = maskrl.MARWIL(log, seed=0, progress=False, validation=0, **settings)
    obs = random_log()["obs"][:200]
    return np.mean(marwil.learn(6).policy.act_batch(obs) == obs.argmax(1))


@pytest.mark.parametrize(
    ("column", "value", "named"),
    [
        ("obs", 999_999, r"row 103: obs\[0\] is 999999"),
        ("reward", -1e6, r"row 103: a reward of -1e\+06"),
        ("reward", 2000, "row 103: a reward of 2000"),
    ],
)
def test_one_odd_row_of_a_log_is_named_and_the_rest_is_learnt(column, value, named):
    log = random_log()
    log[column][103] = value
    with pytest.warns(UserWarning, match=named) as heard:
        assert share_right(log) > 0.95
    assert len(heard) == 1


def test_a_large_reward_that_a_log_has_often_is_its_own():
    log = random_log()
    log["reward"] = 1e6 * log["reward"] - 0.01
    with warnings.catch_warnings(action="error"):
        assert share_right(log) > 0.95


def test_an_odd_continuous_action_is_named_in_its_own_units():
    obs = np.random.default_rng(0).normal(size=(500, 1))
    actions = 2 * obs
    actions[77] = 5000
    with pytest.warns(UserWarning, match=r"row 77: action\[0\] is 5000,"):
        maskrl.BC(
            {"obs": obs, "action": actions, "done": np.ones(500)}, validation=0, progress=False
        )
