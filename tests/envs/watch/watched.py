"""What the tests of the first steps share: lenient environments, and a run's warnings."""

import warnings

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from tests.toys import box, trainer


def warnings_of(env, steps=256, **settings):
    """The messages of maskrl's own warnings in a short run."""
    settings = {"epochs": 1, "minibatch_size": 256, "num_envs": None} | settings
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with trainer(env, **settings) as ppo:
            ppo.learn(steps)
    return [str(x.message) for x in heard if "site-packages" not in x.filename]


class Doors(gym.Env):
    """An open door pays its number, and a shut one is ignored. `where` is the place of the mask.

    At the tail, `flags(rng)` may give other values than the open doors.
    """

    def __init__(self, where="info", n=4, length=5, flags=None, features=3):
        self.where, self.n, self.length, self.flags = where, n, length, flags
        self.features, self.calls, self.shut_tried = features, [], 0
        self.action_space = spaces.Discrete(n)
        self.observation_space = box(features)
        if where == "obs":
            self.observation_space = spaces.Dict(x=box(features), action_mask=box(n))
        if where == "tail":
            extra = len(flags(np.random.default_rng())) if flags else n
            self.observation_space = box(features + extra)
        if where == "method":
            self.action_masks = lambda: self.open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.calls.append("reset")
        self.t = 0
        return self._draw()

    def step(self, action):
        self.calls.append(int(action))
        self.shut_tried += not self.open[action]
        reward = float(self.open[action] * (action + 1))
        self.t += 1
        obs, info = self._draw()
        return obs, reward, self.t == self.length, False, info

    def _draw(self):
        rng = self.np_random
        self.open = np.float32(rng.random(self.n) < 0.5)
        self.open[rng.integers(self.n)] = 1
        x = rng.random(self.features, np.float32)
        if self.where == "obs":
            return {"x": x, "action_mask": self.open.copy()}, {}
        if self.where == "tail":
            return np.float32([*x, *(self.flags(rng) if self.flags else self.open)]), {}
        return x, {"action_mask": self.open.copy()} if self.where == "info" else {}


class TwoHalls(ParallelEnv):
    """Two agents, each before `Doors` of its own."""

    def __init__(self, where="info"):
        self.metadata, self.render_mode = {}, None
        self.possible_agents = ["a", "b"]
        self.halls = {agent: Doors(where) for agent in self.possible_agents}
        if where == "method":
            self.action_masks = lambda agent: self.halls[agent].open

    def observation_space(self, agent):
        return self.halls[agent].observation_space

    def action_space(self, agent):
        return self.halls[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        results = [self.halls[x].reset(seed=(seed or 0) + ord(x)) for x in self.agents]
        return tuple(dict(zip("ab", column, strict=True)) for column in zip(*results, strict=True))

    def step(self, actions):
        results = [self.halls[x].step(actions[x]) for x in "ab"]
        self.agents = [] if results[0][2] else self.agents
        return tuple(dict(zip("ab", column, strict=True)) for column in zip(*results, strict=True))
