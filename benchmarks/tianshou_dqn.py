"""Tianshou's masked DQN on Taxi, with the network and the updates of maskrl's defaults.

Run by `benchmarks.q_learning` with the Python of another virtual environment, after
`pip install tianshou`. It prints the seconds taken and all Q-values as JSON.
"""

import argparse
import json
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, CollectStats, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn

COPIES = 16
ROLLOUT = 256
UPDATES = 32
MINIBATCH = 128
WARMUP = 1000


class MaskInObservation(gym.Wrapper):
    def reset(self, **options: Any) -> tuple[dict, dict]:
        obs, info = self.env.reset(**options)
        return {"obs": obs, "mask": info["action_mask"].astype(bool)}, {}

    def step(self, action: int) -> tuple[dict, Any, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = {"obs": obs, "mask": info["action_mask"].astype(bool)}
        return obs, reward, terminated, truncated, {}


class Dueling(nn.Module):
    """Two hidden layers of 64 for each stream. The first looks the state up, as maskrl's does."""

    def __init__(self) -> None:
        super().__init__()
        self.advantages, self.value = (
            nn.Sequential(nn.Embedding(500, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), last)
            for last in (nn.Linear(64, 6), nn.Linear(64, 1))
        )

    def forward(self, obs: Any, state: Any = None, info: Any = None) -> tuple[torch.Tensor, None]:
        states = torch.as_tensor(obs)
        advantages = self.advantages(states)
        return self.value(states) + advantages - advantages.mean(1, keepdim=True), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("steps", type=int)
    parser.add_argument("seed", type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    np.random.seed(arguments.seed)

    envs = DummyVectorEnv([lambda: MaskInObservation(gym.make(arguments.env))] * COPIES)
    envs.seed(arguments.seed)
    network = Dueling()
    policy = DiscreteQLearningPolicy(model=network, action_space=gym.spaces.Discrete(6))
    optimizer = AdamOptimizerFactory(lr=1e-3)
    dqn = DQN(policy=policy, optim=optimizer, n_step_return_horizon=3, target_update_freq=20)
    buffer = VectorReplayBuffer(2 * arguments.steps, COPIES)
    collector = Collector[CollectStats](dqn, envs, buffer, exploration_noise=True)
    collector.reset()

    started = time.perf_counter()
    with policy_within_training_step(policy):
        for steps in range(0, arguments.steps, ROLLOUT):
            policy.set_eps_training(max(1 - 0.95 * steps / 20_000, 0.05))
            collector.collect(n_step=ROLLOUT)
            for _ in range(UPDATES * (steps + ROLLOUT >= WARMUP)):
                dqn.update(buffer, MINIBATCH)
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "q": network(np.arange(500))[0].tolist()}))


if __name__ == "__main__":
    main()
