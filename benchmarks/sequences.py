"""Time per step against a sentence's length, and peak memory with a large vocabulary."""

import time
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl
from benchmarks.memory import peak_megabytes


class Words(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (16,))

    def __init__(self, length: int, vocabulary: int) -> None:
        self.action_space = gym.spaces.MultiDiscrete([vocabulary] * length)
        self._mask = np.random.default_rng(0).random((length, vocabulary)) < 0.8

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.np_random.random(16, np.float32), {"action_mask": self._mask}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.zeros(16, np.float32), float(np.mean(action % 3 == 0)), True, False, {}


def alternating(vocabulary: int) -> maskrl.rules.Automaton:
    """Even and odd tokens take turns."""
    is_odd = np.arange(vocabulary) % 2 == 1
    return maskrl.rules.Automaton([np.where(is_odd, -1, 1), np.where(is_odd, 0, -1)], [0, 1])


def trainer(length: int, vocabulary: int, **settings: Any) -> maskrl.PPO:
    return maskrl.PPO(
        lambda: Words(length, vocabulary),
        mask="info.action_mask",
        rule=alternating(vocabulary),
        seed=0,
        progress=False,
        threads=1,
        **settings,
    )


def seconds_a_step(ppo: maskrl.PPO) -> float:
    before, started = ppo.steps, time.perf_counter()
    ppo.learn(1)
    return (time.perf_counter() - started) / (ppo.steps - before)


def main() -> None:
    step = seconds_a_step(trainer(32, 5000))
    print(f"L = 32, V = 5,000: {1e3 * step:.0f} ms a step, peak {peak_megabytes():.0f} MB")
    print("\n| L | ms a step | µs a token |\n|---|---|---|")
    for length in (8, 16, 40, 80):
        ppo = trainer(length, 100, rollout_steps=32)
        step = sorted(seconds_a_step(ppo) for _ in range(3))[1]
        print(f"| {length} | {1e3 * step:.2f} | {1e6 * step / length:.0f} |", flush=True)


if __name__ == "__main__":
    main()
