"""Return against time on 64 x 64 pairs: a joint mask here, 4,096 flat actions in sb3-contrib."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv

import maskrl
from examples.unit_then_target import Skirmish, best_shot

SIZE, ENVS, ROLLOUT = 64, 64, 2048
Learner = tuple[Callable[[], int], Any]
"""(one more rollout and update, returning the steps so far; a player to evaluate)."""


class Flat(gym.ActionWrapper):
    def __init__(self) -> None:
        super().__init__(Skirmish(SIZE))
        self.action_space = gym.spaces.Discrete(SIZE * SIZE)

    def action(self, action: int) -> tuple[int, int]:
        return divmod(int(action), SIZE)

    def action_masks(self) -> np.ndarray:
        return self.unwrapped.in_range.ravel()


def ours(seed: int) -> Learner:
    settings = {"num_envs": ENVS, "gamma": 0, "threads": 1, "seed": seed, "progress": False}
    ppo = maskrl.PPO(lambda: Skirmish(SIZE), mask="info.action_mask", **settings)
    return lambda: ppo.learn(ROLLOUT).steps, ppo.policy


def theirs(seed: int) -> Learner:
    """With the same hidden layers, batch sizes, passes and rate."""
    settings = {"batch_size": 256, "n_epochs": 4, "learning_rate": 7e-4, "gamma": 0, "seed": seed}
    model = MaskablePPO(
        "MlpPolicy", DummyVecEnv([Flat] * ENVS), n_steps=ROLLOUT // ENVS, **settings
    )

    def act(obs: np.ndarray, info: dict) -> np.ndarray:
        action, _ = model.predict(obs, action_masks=info["action_mask"].ravel(), deterministic=True)
        return np.array(divmod(int(action), SIZE))

    return lambda: model.learn(ROLLOUT, reset_num_timesteps=False).num_timesteps, act


def score(player: Any) -> float:
    return maskrl.evaluate(player, Skirmish(SIZE), episodes=50).mean_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", nargs="+", type=float, default=[15, 30, 60])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"random {score('random'):.1f}, optimum {score(best_shot):.1f}")
    for name, make in [("maskrl", ours), ("sb3-contrib", theirs)]:
        (iterate, player), spent, steps = make(arguments.seed), 0.0, 0
        for mark in arguments.seconds:
            while spent < mark:
                started = time.perf_counter()
                steps = iterate()
                spent += time.perf_counter() - started
            print(
                f"{name}: {score(player):.1f} after {spent:.0f} s and {steps:,} steps", flush=True
            )


if __name__ == "__main__":
    main()
