"""BC, MARWIL and fine-tuning with default settings, on scripted logs of mixed quality.

Each seed has its own log. The dip is the most that fine-tuning loses of the clone's lead over a
random legal player, with the greedy policy scored on the same episodes after every update.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl
from benchmarks.taxi import taxi_id
from examples.history import Queue, write_history
from examples.ship import Ship, write_log


def mixed(env: Any, skilled: Callable[[Any], int], episodes: int, noises: list[float]) -> Any:
    """Writes a log in which each share of the episodes has one rate of random legal actions."""

    def write(folder: Path, seed: int) -> None:
        rng = np.random.default_rng(seed)
        for index, noise in enumerate(noises):

            def controller(obs: Any, mask: np.ndarray, noise: float = noise) -> int:
                return rng.choice(np.flatnonzero(mask)) if rng.random() < noise else skilled(obs)

            own = {"episodes": episodes // len(noises), "seed": 1000 * (seed + 1) + index}
            maskrl.record(controller, env, folder / f"{index}.parquet", **own)

    return write


def balance(obs: np.ndarray) -> int:
    return int(obs @ [0.05, 0.15, 1, 0.4] > 0)


def habit_or_balance(folder: Path, seed: int) -> None:
    """Most episodes follow the pole's angle alone, and fall within a hundred steps."""
    mixed("CartPole-v1", lambda obs: int(obs[2] > 0), 120, [0.1])(folder / "habit", seed)
    mixed("CartPole-v1", balance, 80, [0.2, 0.6])(folder / "skilled", seed)


def taxi_log(folder: Path, seed: int) -> None:
    """A third each of a good, a careless and a random driver. The route is by value iteration."""
    moves = gym.make(taxi_id()).unwrapped.P  # type: ignore[attr-defined]
    table = np.array([[moves[state][action][0] for action in range(6)] for state in range(500)])
    values = np.zeros((500, 6))
    for _ in range(50):
        values = table[..., 2] + (1 - table[..., 3]) * values.max(1)[table[..., 1].astype(int)]
    mixed(taxi_id(), lambda obs: int(values[obs].argmax()), 900, [0.1, 0.6, 1])(folder, seed)


TASKS: dict[str, tuple[Any, Callable[[Path, int], None], int]] = {
    "queue": (Queue, lambda path, seed: write_history(path / "a.json", 4000, seed), 500),
    "Taxi": (taxi_id(), taxi_log, 100),
    "CartPole": ("CartPole-v1", habit_or_balance, 20),
    "ship": (Ship, lambda path, seed: write_log(path / "a.parquet", 300, seed), 50),
}


def fine_tuned(clone: Any, env: Any, episodes: int, steps: int, seed: int) -> tuple[float, float]:
    """(the last return, the dip)."""
    first, random = (
        maskrl.evaluate(x, env, episodes=episodes).mean_return for x in (clone, "random")
    )
    with maskrl.PPO(env, init=clone, seed=seed, progress=False) as ppo:
        scores = [first]
        while ppo.steps < steps:
            scores.append(maskrl.evaluate(ppo.learn(1).policy, env, episodes=episodes).mean_return)
    return scores[-1], (first - min(scores)) / (first - random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    print("| task | seed | log | BC | MARWIL | then PPO | dip |\n" + "|---" * 7 + "|")
    for name in arguments.tasks:
        env, write, episodes = TASKS[name]
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), seed)
                data = maskrl.read_dataset(folder)
            clones = [
                x(data, seed=seed, progress=False).learn().policy
                for x in (maskrl.BC, maskrl.MARWIL)
            ]
            scores = [maskrl.evaluate(x, env, episodes=episodes).mean_return for x in clones]
            last, dip = fine_tuned(clones[1], env, episodes, arguments.steps, seed)
            cells = " | ".join(f"{x:.2f}" for x in (data.returns.mean(), *scores, last))
            print(f"| {name} | {seed} | {cells} | {dip:.0%} |", flush=True)


if __name__ == "__main__":
    main()
