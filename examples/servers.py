"""Admit jobs and route them to servers: the environment and the heuristic of docs/tutorial.md."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPEEDS = np.array([1.0, 1.0, 2.0, 4.0])  # Work per minute, slowest first.
DECLINE = len(SPEEDS)


class Servers(gym.Env):
    """Each step, a job arrives. Queue it on a server that can meet its deadline, or decline it."""

    action_space = spaces.Discrete(len(SPEEDS) + 1)
    observation_space = spaces.Dict(
        backlog=spaces.Box(0, 30, (len(SPEEDS),)),  # Minutes until each server is free.
        job=spaces.Box(0, 60, (3,)),  # Its work, its price, and the minutes to its deadline.
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.backlog = np.zeros(len(SPEEDS))
        self.jobs_left = 200
        return self.next_job()

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        reward = 0.0
        if action != DECLINE:
            self.backlog[action] += self.work / SPEEDS[action]
            reward = self.price
        self.jobs_left -= 1
        obs, info = self.next_job()
        return obs, reward, False, self.jobs_left == 0, info

    def next_job(self) -> tuple[dict, dict]:
        rng = self.np_random
        self.backlog = np.maximum(self.backlog - rng.exponential(1.0), 0)
        self.work = rng.uniform(2, 30)
        self.price = self.work * rng.uniform(0.2, 2)
        deadline = rng.uniform(2, 30)
        obs = {
            "backlog": np.float32(self.backlog),
            "job": np.float32([self.work, self.price, deadline]),
        }
        in_time = self.backlog + self.work / SPEEDS <= deadline
        return obs, {"action_mask": np.append(in_time, True)}  # Declining is always legal.


BASE, SLOPE = 0.6, 0.06  # The best of a grid search, on other episodes than the comparison's.


def heuristic(obs: dict, mask: np.ndarray) -> int:
    """Take the slowest server that is in time, if the job pays enough for that server's backlog."""
    work, price, _ = obs["job"]
    pays_enough = price / work >= BASE + SLOPE * obs["backlog"]
    servers = np.flatnonzero(mask[:DECLINE] & pays_enough)
    return int(servers[0]) if len(servers) else DECLINE
