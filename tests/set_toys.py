"""Small environments whose observations hold sets. Each raises on an illegal action."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.toys import box


class Nearest(gym.Env):
    """Pick the free row that is nearest to a busy one, or "wait" if none is free. That pays 1.

    A row is (x, y, whether it is the busy one). `form` is "padded", "sequence" or "dicts".
    `spoil(env, obs)` may change an observation.
    """

    def __init__(self, form="padded", slots=6, length=4, spoil=None):
        self.form, self.slots, self.length, self.spoil = form, slots, length, spoil
        self.action_space = spaces.Discrete(slots + 1)
        rows = {
            "padded": {"rows": box(slots, 3), "present": spaces.MultiBinary(slots)},
            "sequence": {"rows": spaces.Sequence(box(3), stack=True)},
            "dicts": {"rows": spaces.Sequence(spaces.Dict(at=box(2), busy=spaces.Discrete(2)))},
        }[form]
        self.observation_space = spaces.Dict(**rows, action_mask=spaces.MultiBinary(slots + 1))

    @staticmethod
    def settings(form="padded"):
        own = (
            {"entities": {"obs.rows": "obs.present"}} if form == "padded" else {"extra_actions": 1}
        )
        place = "at" if form == "dicts" else [0, 1]
        return {"candidates": "obs.rows", "coordinates": {"obs.rows": place}, **own}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        assert self.mask[action]
        reward = float(action == self.best)
        self.t += 1
        return self.draw(), reward, False, self.t == self.length, {}

    def draw(self):
        rng = self.np_random
        count = rng.integers(self.slots + 1)
        used = rng.permutation(self.slots)[:count] if self.form == "padded" else np.arange(count)
        rows = np.full((self.slots, 3), np.nan, np.float32)
        rows[used] = rng.random((count, 3)) * [1, 1, 0]
        self.mask = np.zeros(self.slots + 1, np.int8)
        self.mask[-1], self.best = 1, self.slots
        if count:
            busy, *free = rng.permutation(used)
            rows[busy, 2], self.mask[free] = 1, 1
            self.best = min(
                free, key=lambda x: np.hypot(*(rows[x] - rows[busy])[:2]), default=self.best
            )
        obs = {"rows": rows[:count], "action_mask": self.mask.copy()}
        if self.form == "padded":
            obs |= {"rows": rows, "present": np.isin(range(self.slots), used).astype(np.int8)}
        if self.form == "dicts":
            obs["rows"] = tuple({"at": row[:2], "busy": int(row[2])} for row in rows[:count])
        return self.spoil(self, obs) if self.spoil else obs


def pick_best(env):
    return int(env.best)


class Follow(gym.Env):
    """One node is marked, and has one edge of kind 1 among others of kind 0. Pick its target."""

    def __init__(self, nodes=6, spoil=None):
        self.nodes, self.spoil = nodes, spoil
        self.action_space = spaces.Discrete(nodes)
        self.observation_space = spaces.Graph(box(1), spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        assert action < self.count
        reward = float(action == self.best)
        return self.draw(), reward, True, False, {}

    def draw(self):
        self.count = self.np_random.integers(3, self.nodes + 1)
        marked, self.best, other, *_ = self.np_random.permutation(self.count)
        links = np.array([[marked, self.best], [marked, other], [other, marked]])
        graph = spaces.GraphInstance(
            np.eye(self.count, dtype=np.float32)[:, [marked]], np.array([1, 0, 1]), links
        )
        return self.spoil(graph) if self.spoil else graph


class Queue(gym.Env):
    """A queue that grows by `growth` rows each step, and is only context. Name its sum's sign."""

    observation_space = spaces.Dict(queue=spaces.Sequence(box(1)), note=spaces.Text(5))
    action_space = spaces.Discrete(2)

    def __init__(self, growth=7):
        self.growth = growth

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        self.t += 1
        reward = float(action == self.best)
        return self.draw(), reward, False, self.t == 6, {}

    def draw(self):
        self.best = self.np_random.integers(2)
        rows = self.np_random.random((self.t * self.growth, 1), np.float32) * (2 * self.best - 1)
        return {"queue": tuple(rows), "note": "hello"}


class Crews:
    """Two agents with RLlib's interface, each with a `Nearest` of its own."""

    possible_agents: ClassVar = ["a", "b"]

    def __init__(self, form="dicts"):
        self.envs = {agent: Nearest(form, slots=12) for agent in self.possible_agents}
        self.observation_space = self.envs["a"].observation_space
        self.action_space = self.envs["a"].action_space

    def get_agent_ids(self):
        return self.possible_agents

    def reset(self, *, seed=None, options=None):
        envs = enumerate(self.envs.items())
        return {agent: env.reset(seed=seed + index)[0] for index, (agent, env) in envs}, {}

    def step(self, actions):
        results = {agent: env.step(actions[agent]) for agent, env in self.envs.items()}
        observations, rewards = ({k: x[i] for k, x in results.items()} for i in range(2))
        return observations, rewards, {"__all__": False}, {"__all__": results["a"][3]}, {}
