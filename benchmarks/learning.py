"""Final scores with default settings, over five seeds, beside the mark that each should reach."""

import argparse
import time
from dataclasses import dataclass, field
from typing import Any

import maskrl
from benchmarks.taxi import exact_return, taxi_id

SB3 = "sb3_contrib.common.envs:InvalidActionEnv"


@dataclass(frozen=True)
class Task:
    env: str
    steps: int
    mark: float
    config: dict[str, Any] = field(default_factory=dict)


TASKS = {
    "taxi": Task(taxi_id(), 500_000, 7.5),
    "discrete": Task(f"{SB3}Discrete", 20_000, 90, {"dim": 20, "n_invalid_actions": 10}),
    "multi-discrete": Task(
        f"{SB3}MultiDiscrete", 20_000, 90, {"dims": [2, 3], "n_invalid_actions": 1}
    ),
    "multi-binary": Task(f"{SB3}MultiBinary", 20_000, 90, {"dims": 3, "n_invalid_actions": 1}),
    "cartpole": Task("CartPole-v1", 100_000, 475),
    "pendulum": Task("Pendulum-v1", 300_000, -250),
}


def final_score(task: Task, seed: int, decays: bool) -> tuple[float, float]:
    """(the last policy's greedy return, the seconds that training took)."""
    started = time.perf_counter()
    total = task.steps if decays else None
    with maskrl.PPO(
        task.env, env_config=task.config, seed=seed, total_steps=total, progress=False
    ) as ppo:
        policy = ppo.learn(task.steps).policy
    seconds = time.perf_counter() - started
    if task.env == taxi_id():
        return exact_return(policy), seconds
    return maskrl.evaluate(policy, task.env, env_config=task.config).mean_return, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--decay", action="store_true", help="set total_steps, so that lr decays")
    arguments = parser.parse_args()
    print("| task | steps | mark | scores | seeds at the mark | seconds |\n" + "|---" * 6 + "|")
    for name in arguments.tasks:
        task = TASKS[name]
        runs = [final_score(task, seed, arguments.decay) for seed in arguments.seeds]
        scores, seconds = zip(*runs, strict=True)
        shown = ", ".join(f"{score:.3g}" for score in scores)
        passed = f"{sum(score >= task.mark for score in scores)} of {len(scores)}"
        median = sorted(seconds)[len(seconds) // 2]
        print(
            f"| {name} | {task.steps:,} | {task.mark} | {shown} | {passed} | {median:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
