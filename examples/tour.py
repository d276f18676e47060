"""The travelling salesman, from coordinates alone: train on 20 cities, and plan tours of 50."""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl

SETS = {
    "entities": {"obs.cities": "obs.present"},
    "candidates": "obs.cities",
    "coordinates": {"obs.cities": [0, 1]},
}


class Tour(gym.Env):
    """Visit random points of the unit square and return to the first. A step costs its length.

    A city is (x, y, whether the salesman is there, whether he began there). The others that he has
    visited no longer matter, and are left out.
    """

    def __init__(self, cities: int = 20) -> None:
        self.action_space = gym.spaces.Discrete(cities)
        self.observation_space = gym.spaces.Dict(
            cities=gym.spaces.Box(0, 1, (cities, 4)),
            present=gym.spaces.MultiBinary(cities),
            action_mask=gym.spaces.MultiBinary(cities),
        )
        self.count = cities

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.points = self.np_random.random((self.count, 2), np.float32)
        self.distances = np.linalg.norm(self.points[:, None] - self.points, axis=2)
        self.unvisited = np.ones(self.count, np.int8)
        self.unvisited[0] = 0
        self.route = [0]
        return self.observe(), {}

    def step(self, city: int) -> tuple[dict, float, bool, bool, dict]:
        length = self.distances[self.route[-1], city]
        self.route.append(city)
        self.unvisited[city] = 0
        is_over = len(self.route) == self.count
        if is_over:
            length += self.distances[city, 0]
        return self.observe(), -float(length), is_over, False, {}

    def observe(self) -> dict:
        here = self.route[-1]
        cities = np.zeros((self.count, 4), np.float32)
        cities[:, :2] = self.points
        cities[here, 2] = cities[0, 3] = 1
        present = self.unvisited.copy()
        present[here] = present[0] = 1
        return {"cities": cities, "present": present, "action_mask": self.unvisited.copy()}


def nearest_neighbour(env: Tour) -> int:
    return int(np.where(env.unvisited, env.distances[env.route[-1]], np.inf).argmin())


def draw(policy: maskrl.Policy, sizes: list[int], path: Path) -> None:
    """Write a picture with one tour of each size."""
    shapes = []
    for column, size in enumerate(sizes):
        env = Tour(size)
        obs, _ = env.reset(seed=0)
        while len(env.route) < size:
            obs, *_ = env.step(policy.act(obs))
        points = env.points[env.route] * 280 + [10 + 310 * column, 10]
        corners = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
        shapes.append(
            f'<polygon points="{corners}" fill="none" stroke="#3b82c4" stroke-width="2"/>'
        )
        shapes += [f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="#d9622b"/>' for x, y in points]
    header = f'<svg xmlns="http://www.w3.org/2000/svg" width="{310 * len(sizes)}" height="300">'
    path.write_text("\n".join([header, *shapes, "</svg>\n"]), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--episodes", type=int, default=1000, help="to evaluate on")
    parser.add_argument("--out", type=Path, default="runs/tour")
    arguments = parser.parse_args()

    policy = maskrl.PPO(Tour, gamma=1, seed=0, **SETS).learn(arguments.steps).policy
    policy.save(arguments.out / "policy")
    for cities in (20, 50):
        result = maskrl.evaluate(
            policy,
            Tour,
            env_config={"cities": cities},
            episodes=arguments.episodes,
            baseline=nearest_neighbour,
        )
        print(
            f"{cities} cities: {-result.mean_return:.3f}, "
            f"and by the nearest neighbour {-result.baseline.mean_return:.3f}"
        )
    draw(policy, [20, 50], arguments.out / "tours.svg")


if __name__ == "__main__":
    main()
