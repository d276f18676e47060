"""An algorithm of your own: REINFORCE with a learnt baseline, written on `Policy.module()`.

Three of six runners are picked for a relay, and the earlier legs count most. The rule that nobody
runs twice is part of the policy, so the algorithm never hears of it.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import maskrl

LEG_WEIGHTS = np.array([3, 2, 1])


class Relay(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (6,))
    action_space = gym.spaces.MultiDiscrete([6, 6, 6])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.form = self.np_random.uniform(-1, 1, 6).astype(np.float32)
        return self.form, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        if len(set(action)) < 3:
            raise ValueError(f"a runner is picked twice in {action}")
        return self.form, float(LEG_WEIGHTS @ self.form[action]), True, False, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps

    # A trainer builds the policy for this environment and rule. It never has to learn.
    rule = maskrl.rules.NoRepeat()
    policy = maskrl.PPO(Relay, rule=rule, normalize_obs=False, seed=0).policy
    module = policy.module()
    optimizer = torch.optim.Adam(module.parameters(), lr=2e-3)
    envs = [Relay() for _ in range(250)]
    torch.manual_seed(0)

    for first in range(0, steps, len(envs)):
        observations = [env.reset(seed=first + index)[0] for index, env in enumerate(envs)]
        distribution = module(observations)
        actions = distribution.sample()
        rewards = [env.step(action)[1] for env, action in zip(envs, actions, strict=True)]

        advantages = torch.tensor(rewards) - distribution.value()
        policy_loss = -advantages.detach() * distribution.log_prob(actions)
        loss = policy_loss + 0.5 * advantages**2 - 0.05 * distribution.entropy()
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()

    players = {"policy": policy, "optimum": lambda obs: np.argsort(-obs)[:3], "random": "random"}
    for name, player in players.items():
        print(f"{name:8}", maskrl.evaluate(player, Relay, rule=rule, episodes=500))


if __name__ == "__main__":
    main()
