"""MARWIL with Dict observations and Dict actions, then PPO.

A ship has to reach a buoy. The log comes from a scripted pilot who is timid with the engine and
sometimes turns the wrong way, and is a plain Parquet table that declares no spaces.
"""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet

import maskrl

TIME_LIMIT = 100


class Ship(gym.Env):
    action_space = gym.spaces.Dict(
        rotate=gym.spaces.Discrete(3), thrust=gym.spaces.Box(-1, 1, (1,))
    )
    observation_space = gym.spaces.Dict(
        buoy=gym.spaces.Box(-np.inf, np.inf, (2,)), speed=gym.spaces.Box(-1, 1, (1,))
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        # As seen from the ship, which heads along the real axis.
        self.buoy = self.np_random.uniform(2, 6) * np.exp(2j * np.pi * self.np_random.random())
        self.speed, self.t = 0.0, 0
        return self._observe(), {}

    def step(self, action: dict) -> tuple[dict, float, bool, bool, dict]:
        before, self.t = abs(self.buoy), self.t + 1
        self.speed = 0.8 * self.speed + 0.08 * float(action["thrust"][0])
        self.buoy = self.buoy * np.exp(-0.3j * (action["rotate"] - 1)) - self.speed
        has_arrived = abs(self.buoy) < 0.4
        reward = before - abs(self.buoy) - 0.1 + 2 * has_arrived
        return self._observe(), reward, has_arrived, self.t == TIME_LIMIT, {}

    def _observe(self) -> dict:
        return {
            "buoy": np.float32([self.buoy.real, self.buoy.imag]),
            "speed": np.float32([self.speed]),
        }


def write_log(path: Path, episodes: int, seed: int = 0) -> None:
    env, rng, rows = Ship(), np.random.default_rng(seed), []
    for _ in range(episodes):
        obs, done, nerve = env.reset(seed=int(rng.integers(2**31)))[0], False, rng.uniform(0.1, 0.4)
        while not done:
            bearing = np.arctan2(*obs["buoy"][::-1])
            rotate = 1 + int(bearing > 0.15) - int(bearing < -0.15)
            action = {
                "rotate": rotate if rng.random() < 0.8 else int(rng.integers(3)),
                "thrust": [float(np.clip(rng.normal(nerve, 0.15), -1, 1))],
            }
            new_obs, reward, *ends = env.step(action)
            done = bool(any(ends))
            rows.append(
                {
                    "obs": obs,
                    "actions": action,
                    "rewards": reward,
                    "new_obs": new_obs,
                    "dones": done,
                }
            )
            obs = new_obs
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--steps", type=int, default=150_000)
    parser.add_argument("--out", type=Path, default="runs/ship")
    arguments = parser.parse_args()
    write_log(arguments.out / "offline_data.parquet", arguments.episodes)

    data = maskrl.read_dataset(arguments.out / "offline_data.parquet")
    clone = maskrl.MARWIL(data, seed=0).learn(epochs=20).policy
    tuned = maskrl.PPO(Ship, init=clone, seed=0).learn(arguments.steps).policy
    print(f"log      mean return {data.returns.mean():.2f}")
    for name, player in [("random", "random"), ("MARWIL", clone), ("PPO", tuned)]:
        print(f"{name:8}", maskrl.evaluate(player, Ship, episodes=200))


if __name__ == "__main__":
    main()
