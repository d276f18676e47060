"""How soon default settings learn sentences of 12 words out of 5,000, on one thread.

Each of 8 topics has a target sentence, and about 40 words are legal at each position. The reward is
the share of the target's words.
"""

import argparse
import time
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl

TOPICS, POSITIONS, WORDS, LEGAL = 8, 12, 5000, 40
MARK = 0.9


class Topics(gym.Env):
    observation_space = gym.spaces.Discrete(TOPICS)
    action_space = gym.spaces.MultiDiscrete([WORDS] * POSITIONS)

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self._legal = rng.integers(WORDS, size=(TOPICS, POSITIONS, LEGAL))
        self._targets = self._legal[..., 0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._topic = int(self.np_random.integers(TOPICS))
        return self._topic, {"legal": self._legal[self._topic]}

    def step(self, action: np.ndarray) -> tuple[int, float, bool, bool, dict]:
        if not (self._legal[self._topic] == action[:, None]).any(1).all():
            raise ValueError(f"{action} has a word that is illegal")
        return self._topic, float(np.mean(action == self._targets[self._topic])), True, False, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=300)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        settings = {"autoregressive": True, "threads": 1, "seed": seed, "progress": False}
        ppo = maskrl.PPO(Topics, mask="list:info.legal", **settings)
        started = time.perf_counter()
        left = {"greedy", "sampled"}
        while left and time.perf_counter() - started < arguments.seconds:
            shares = {"sampled": ppo.learn(1).metrics["return"]}
            shares["greedy"] = maskrl.evaluate(ppo.policy, Topics, deterministic=True).mean_return
            for kind in [kind for kind in left if shares[kind] >= MARK]:
                left.remove(kind)
                seconds = time.perf_counter() - started
                print(f"seed {seed}: {kind} after {seconds:.0f} s, {ppo.steps:,} steps", flush=True)
        for kind in left:
            print(f"seed {seed}: {kind} only {shares[kind]:.0%}")


if __name__ == "__main__":
    main()
