"""Sentences, pairs, candidates and memory, in an environment so cheap that the trainer is timed."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STATES, EPISODE_LENGTH = 16, 50
FEATURES, ITEM_FEATURES = 32, 8
COPIES, EPOCHS = 16, 4


@dataclass(frozen=True)
class Structure:
    """One structured workload."""

    kind: str
    mask_shape: tuple[int, ...]
    legal_share: float
    rollout_steps: int = 128
    minibatch: int = 256
    width: int = 64
    """Of the two hidden layers and of the LSTM. The decoder is twice as wide."""
    vocabulary: int | None = None
    """If given, a sentence's legal words come as lists, and are spread over this many."""

    def settings(self) -> dict[str, Any]:
        """Return the arguments of `maskrl.PPO`."""
        of_kind: dict[str, Any] = {
            "sentence": {"autoregressive": True},
            "pairs": {},
            "candidates": {"candidates": "obs.features"},
            "memory": {"memory": "lstm", "memory_size": self.width},
        }
        return of_kind[self.kind] | {
            "mask": "list:info.legal" if self.vocabulary else "info.action_mask",
            "num_envs": COPIES,
            "rollout_steps": self.rollout_steps,
            "minibatch_size": self.minibatch,
            "epochs": EPOCHS,
            "hidden": (self.width, self.width),
            "decoder_size": 2 * self.width,
        }

    def multiplications(self) -> float:
        """Count one step's, over its legal options: for acting, and both ways in each pass."""
        width, decoder, item = self.width, 2 * self.width, self.width
        legal = self.legal_share * math.prod(self.mask_shape)
        trunk = FEATURES * width + width * width
        if self.kind == "sentence":
            head = width * decoder + self.mask_shape[0] * 7 * decoder**2 + legal * decoder
        elif self.kind == "pairs":
            options = self.mask_shape[0] + legal / self.mask_shape[0]
            head = width * decoder + 2 * 7 * decoder**2 + options * decoder
        elif self.kind == "candidates":
            trunk = legal * (ITEM_FEATURES + item) * item + (2 * item + 1 + width) * width
            head = (width + item) * decoder + legal * (item + 1) * item
        else:
            trunk += 8 * width**2
            head = legal * 2 * width
        return (2 * trunk + head) * (1 + 3 * EPOCHS)


STANDARD = {
    "sentence": Structure("sentence", (20, 10_000), 0.004, rollout_steps=16),
    "pairs": Structure("pairs", (64, 60), 0.05),
    "candidates": Structure("candidates", (50,), 0.3),
    "memory": Structure("memory", (32,), 0.5),
}

# Sizes that nothing was tuned for.
OTHERS = {
    "short-sentence": Structure("sentence", (6, 300), 0.5, 32, minibatch=100, width=24),
    "wide-pairs": Structure("pairs", (20, 150), 0.3, minibatch=1000, width=200),
    "many-candidates": Structure("candidates", (300,), 0.1, 32, minibatch=64, width=48),
    "wide-memory": Structure("memory", (10,), 0.8, minibatch=512, width=128),
}


class Cycle(gym.Env):
    """Cycles through pre-drawn states. A step pays 1 if the action's parity is the state's."""

    def __init__(self, config: dict[str, Any]) -> None:
        size: Structure = config["structure"]
        rng = np.random.default_rng(0)
        shape = (*size.mask_shape, ITEM_FEATURES) if size.kind == "candidates" else (FEATURES,)
        self._features = rng.standard_normal((STATES, *shape), np.float32)
        masks = rng.random((STATES, *size.mask_shape)) < size.legal_share
        masks[..., 0] = True
        self._infos = [{"action_mask": mask} for mask in masks]
        self.observation_space = spaces.Dict(features=spaces.Box(-np.inf, np.inf, shape))

        *parts, options = size.mask_shape
        if size.vocabulary:
            spread = size.vocabulary // options
            self._infos = [{"legal": [spread * np.flatnonzero(x) for x in rows]} for rows in masks]
            options = size.vocabulary
        sizes = [options] * parts[0] if size.kind == "sentence" else size.mask_shape
        self.action_space = spaces.MultiDiscrete(sizes) if parts else spaces.Discrete(options)
        self._state = self._age = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state, self._age = int(self.np_random.integers(STATES)), 0
        return {"features": self._features[self._state]}, dict(self._infos[self._state])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward = float(np.ravel(action)[0] % 2 == self._state % 2)
        self._state, self._age = (5 * self._state + 1) % STATES, self._age + 1
        obs = {"features": self._features[self._state]}
        return obs, reward, self._age == EPISODE_LENGTH, False, dict(self._infos[self._state])
