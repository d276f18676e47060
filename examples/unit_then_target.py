"""Pick a unit, then a target within its range, under one joint mask over the pairs.

A shot earns the unit's strength plus the target's value. The mask's shape says that it is joint,
so nothing has to be configured.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl


class Skirmish(gym.Env):
    def __init__(self, size: int = 12) -> None:
        self.size = size
        self.observation_space = gym.spaces.Box(0, 1, (2, size))
        self.action_space = gym.spaces.MultiDiscrete([size, size])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.turn = 0
        return self._observe()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        unit, target = action
        if not self.in_range[unit, target]:
            raise ValueError(f"unit {unit} cannot reach target {target}")
        reward = float(self.worth[0, unit] + self.worth[1, target])
        self.turn += 1
        obs, info = self._observe()
        return obs, reward, self.turn == 10, False, info

    def _observe(self) -> tuple[np.ndarray, dict]:
        self.worth = self.np_random.random((2, self.size), np.float32)
        self.in_range = self.np_random.random((self.size, self.size), np.float32) < 0.3
        self.in_range[0, 0] = True
        return self.worth, {"action_mask": self.in_range}


def best_shot(env: Skirmish) -> np.ndarray:
    """The exact optimum, since one turn does not affect the next."""
    rewards = np.where(env.in_range, np.add.outer(*env.worth), -1)
    return np.array(divmod(rewards.argmax(), env.size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    steps = parser.parse_args().steps

    ppo = maskrl.PPO(Skirmish, num_envs=256, gamma=0, lr=2e-3, epochs=2, total_steps=steps, seed=0)
    policy = ppo.learn(steps).policy

    for name, player in [("policy", policy), ("optimum", best_shot), ("random", "random")]:
        print(f"{name:8}", maskrl.evaluate(player, Skirmish))


if __name__ == "__main__":
    main()
