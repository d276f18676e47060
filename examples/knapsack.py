"""Fill a knapsack by picking among candidates. Trained on up to 10 items, then given 50.

One network scores every item from its features, so the number of items does not matter to it.
The last action, which has no features, closes the knapsack.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl


class Knapsack(gym.Env):
    def __init__(self, slots: int = 10) -> None:
        self.slots = slots
        self.action_space = gym.spaces.Discrete(slots + 1)
        self.observation_space = gym.spaces.Dict(
            items=gym.spaces.Box(0, np.inf, (slots, 3)),
            room=gym.spaces.Box(0, np.inf, (1,)),
            action_mask=gym.spaces.MultiBinary(slots + 1),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.weights = self.np_random.integers(5, 40, self.slots)
        self.values = self.np_random.random(self.slots)
        self.left = np.arange(self.slots) < self.np_random.integers(self.slots // 2, self.slots + 1)
        self.room = int(self.np_random.integers(40, 100))
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        if action == self.slots:
            return self._observe(), 0.0, True, False, {}
        if not self.fits[action]:
            raise ValueError(f"item {action} does not fit")
        self.left[action] = False
        self.room -= self.weights[action]
        return self._observe(), self.values[action], not self.fits.any(), False, {}

    def _observe(self) -> dict:
        self.fits = self.left & (self.weights <= self.room)
        items = np.stack([self.weights, self.values, self.values / self.weights], axis=1)
        return {"items": items, "room": [self.room], "action_mask": np.append(self.fits, True)}


def greedy(env: Knapsack) -> int:
    """The most value for its weight."""
    return int(np.argmax(env.fits * env.values / env.weights))


def optimum(env: Knapsack) -> int:
    """An item of the best packing of what is left, by dynamic programming over the room."""
    best, last = np.zeros(env.room + 1), env.slots
    for item in np.flatnonzero(env.fits):
        weight = env.weights[item]
        with_item = best[: env.room + 1 - weight] + env.values[item]
        last = item if with_item[-1] > best[-1] else last
        best[weight:] = np.maximum(best[weight:], with_item)
    return int(last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150_000)
    steps = parser.parse_args().steps

    ppo = maskrl.PPO(Knapsack, candidates="obs.items", num_envs=128, gamma=1, epochs=2, seed=0)
    policy = ppo.learn(steps).policy

    players = {"policy": policy, "optimum": optimum, "greedy": greedy, "random": "random"}
    for slots in (10, 50):
        for name, player in players.items():
            result = maskrl.evaluate(player, Knapsack(slots), episodes=200)
            print(f"up to {slots} items, {name:8}", result)


if __name__ == "__main__":
    main()
