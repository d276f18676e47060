"""Every kind of environment with every kind of action: record, clone, train, resume, load, play."""

from functools import partial
from itertools import product
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import maskrl
from maskrl import rules
from tests.toys import box, same_weights, trainer

ACTIONS = {
    "plain": (spaces.Discrete(4, start=-1), (4,), None),
    "mixed": (spaces.Dict(pick=spaces.Discrete(4), spend=box(1)), (4,), None),
    "joint": (spaces.MultiDiscrete([3, 4]), (3, 4), None),
    "ruled": (spaces.MultiDiscrete([4, 4]), (8,), rules.NoRepeat()),
}
"""(the space, the shape of its mask, its rule)."""


class Strict(gym.Env):
    """Raises on an illegal action. Two of every four options are legal."""

    def __init__(self, action):
        self.kind, (self.action_space, self.shape, _) = action, ACTIONS[action]
        self.observation_space = spaces.Dict(x=box(2), action_mask=spaces.MultiBinary(self.shape))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        assert self.action_space.contains(action) and self._allows(action), (action, self.mask)
        self.t += 1
        return self._draw(), self.np_random.random(), self.t == 4, False, {}

    def _allows(self, action):
        if self.kind == "ruled":
            return self.mask[action[0]] and self.mask[4 + action[1]] and action[0] != action[1]
        if self.kind == "joint":
            return self.mask[tuple(action)]
        return self.mask[action["pick"] if self.kind == "mixed" else action + 1]

    def _draw(self):
        rows = np.resize(np.int8([1, 1, 0, 0]), self.shape).reshape(-1, 4)
        self.mask = self.np_random.permuted(rows, axis=1).reshape(self.shape)
        return {"x": self.np_random.random(2, np.float32), "action_mask": self.mask}


class Pair(ParallelEnv):
    metadata: ClassVar = {"name": "pair"}
    render_mode = None

    def __init__(self, action):
        self.possible_agents, self.envs = ["a", "b"], {x: Strict(action) for x in "ab"}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return self._by_field(self.envs[x].reset(seed=seed + i) for i, x in enumerate("ab"))

    def step(self, actions):
        result = self._by_field(self.envs[x].step(actions[x]) for x in "ab")
        self.agents = [] if result[2]["a"] else self.agents
        return result

    def _by_field(self, results):
        return tuple(dict(zip("ab", x, strict=True)) for x in zip(*results, strict=True))


ENVS = {
    "single": Strict,
    "vector": lambda action: gym.vector.SyncVectorEnv([partial(Strict, action)] * 2),
    "parallel": Pair,
    "turns": lambda action: parallel_to_aec(Pair(action)),
}
CASES = [
    *product(ENVS, ACTIONS, [None, "lstm"], ["online", "offline"], [0]),
    ("single", "ruled", "lstm", "offline", 1),
    ("vector", "mixed", None, "offline", 1),
    ("parallel", "joint", "lstm", "online", 1),
    ("turns", "plain", None, "online", 1),
]


@pytest.mark.parametrize(("kind", "action", "memory", "start", "workers"), CASES)
def test_a_combination(kind, action, memory, start, workers, tmp_path):
    env, rule = partial(ENVS[kind], action), ACTIONS[action][2]
    settings = {"hidden": (8,), "memory": memory, "rule": rule}
    if start == "offline":
        maskrl.record("random", env, tmp_path / "log", episodes=8, rule=rule)
        maskrl.MARWIL(tmp_path / "log", out=tmp_path / "clone", progress=False, **settings).learn(1)
        settings = {"hidden": None, "init": tmp_path / "clone", "warmup_steps": 0}
    size = {"num_envs": 2, "epochs": 1, "workers": workers}
    with trainer(env, out=tmp_path / "run", **size, **settings) as ppo:
        assert np.isfinite(list(ppo.learn(32).metrics.values())).all()

    loaded = maskrl.load(tmp_path / "run")
    kept, again = (
        maskrl.evaluate(x, env, episodes=4, deterministic=False, callbacks=LogActions())
        for x in (ppo.policy, loaded)
    )
    assert kept.episode_metrics == again.episode_metrics
    with maskrl.PPO.resume(tmp_path / "run", env, workers=0, progress=False) as resumed:
        assert resumed.learn(1).steps > ppo.steps
    before, after = (
        x[next(iter(x))] if isinstance(x, maskrl.Team) else x for x in (loaded, resumed.policy)
    )
    assert not same_weights(before, after)


class LogActions(maskrl.Callback):
    digest = 0

    def on_step(self, step):
        self.digest = hash((self.digest, repr(step.action))) % 10**9

    def on_episode_end(self, episode):
        return {"digest": self.digest}


@pytest.mark.parametrize(
    ("kind", "action", "workers"), [*product(ENVS, ["plain", "joint"], [0]), ("turns", "joint", 1)]
)
def test_a_combination_with_q_learning(kind, action, workers, tmp_path):
    env = partial(ENVS[kind], action)
    maskrl.record("random", env, tmp_path / "log", episodes=8)
    maskrl.CQL(tmp_path / "log", out=tmp_path / "clone", hidden=(8,), progress=False).learn(1)
    settings = {"num_envs": 2, "rollout_steps": 16, "warmup_steps": 0, "progress": False}
    folders = {"init": tmp_path / "clone", "out": tmp_path / "run"}
    with maskrl.DQN(env, workers=workers, **folders, **settings) as dqn:
        assert np.isfinite(list(dqn.learn(32).metrics.values())).all()

    kept, again = (
        maskrl.evaluate(x, env, episodes=4, callbacks=LogActions())
        for x in (dqn.policy, maskrl.load(tmp_path / "run"))
    )
    assert kept.episode_metrics == again.episode_metrics
    with maskrl.DQN.resume(tmp_path / "run", env, workers=0, progress=False) as resumed:
        assert resumed.learn(1).metrics["buffer"] > dqn.metrics["buffer"]
