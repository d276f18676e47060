"""The sizes that speed is measured at, and an environment so cheap that the trainer is timed."""

import time
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np


@dataclass(frozen=True)
class Workload:
    features: int
    actions: int
    legal_share: float
    hidden: int
    """The width of both hidden layers, in the actor and in the critic."""
    envs: int
    rollout_steps: int
    minibatch: int
    epochs: int
    burn: float = 0.0
    sleep: float = 0.0
    """Seconds that each step computes for, and waits for."""

    @property
    def rollout(self) -> int:
        return self.envs * self.rollout_steps


STANDARD = {
    "single": Workload(64, 32, 0.5, 64, 1, 2048, 64, 10),
    "small": Workload(64, 32, 0.5, 64, 16, 128, 256, 4),
    "medium": Workload(142, 32, 0.5, 128, 16, 100, 800, 3),
    "wide": Workload(128, 4672, 0.007, 128, 16, 128, 512, 4),
}

# Sizes that nothing was tuned for.
OTHERS = {
    "tiny": Workload(9, 5, 0.7, 32, 4, 250, 100, 6),
    "large": Workload(300, 100, 0.3, 256, 32, 64, 512, 4),
    "wide-dense": Workload(100, 1000, 0.8, 128, 8, 128, 256, 4),
}

WORKLOADS = STANDARD | OTHERS
STATES, EPISODE_LENGTH = 256, 50


class Lookup(gym.Env):
    """Cycles through pre-drawn states. In each, one legal action pays 1 and an illegal one raises.

    The mask is offered both ways: in a Dict observation, and by `action_masks()`, which is what
    sb3-contrib reads, beside a plain Box observation if `config["flat"]` is set.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        size: Workload = config["workload"]
        rng = np.random.default_rng(0)
        self._features = rng.standard_normal((STATES, size.features), np.float32)
        self._paying = rng.integers(size.actions, size=STATES)
        self._masks = (rng.random((STATES, size.actions)) < size.legal_share).astype(np.int8)
        self._masks[range(STATES), self._paying] = 1
        self._flat = config.get("flat", False)
        self._state = self._age = 0
        self._burn, self._sleep = size.burn, size.sleep
        features = gym.spaces.Box(-np.inf, np.inf, (size.features,), np.float32)
        mask = gym.spaces.Box(0, 1, (size.actions,), np.int8)
        both = gym.spaces.Dict(observations=features, action_mask=mask)
        self.observation_space = features if self._flat else both
        self.action_space = gym.spaces.Discrete(size.actions)

    def action_masks(self) -> np.ndarray:
        return self._masks[self._state]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state, self._age = int(self.np_random.integers(STATES)), 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        if not self._masks[self._state, action]:
            raise ValueError(f"action {action} is illegal in state {self._state}")
        if self._burn:
            end = time.thread_time() + self._burn
            while time.thread_time() < end:
                pass
        if self._sleep:
            time.sleep(self._sleep)
        reward = float(action == self._paying[self._state])
        self._state, self._age = (5 * self._state + 1) % STATES, self._age + 1
        return self._observation(), reward, self._age == EPISODE_LENGTH, False, {}

    def _observation(self) -> Any:
        features = self._features[self._state]
        if self._flat:
            return features
        return {"observations": features, "action_mask": self._masks[self._state]}
