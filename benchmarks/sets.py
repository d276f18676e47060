"""How well default settings learn dispatch, routing and scheduling in a given time.

Each run has one thread. Scores are of the greedy policy, on instances that training has not seen.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import maskrl
from benchmarks import set_tasks
from benchmarks.contestants import Contestant
from benchmarks.set_tasks import Routes, Shop
from benchmarks.speed import race, time_training
from benchmarks.structured import show
from examples import fleet, tour

UNSEEN = {"seed": 1234, "num_envs": 16}
DAYS = 1000
TOURS = 10_000


class Task(NamedTuple):
    env: Any
    settings: Callable[[], dict[str, Any]]
    score: Callable[[Any, float], str]
    """Describes a player, from this share of the usual number of instances."""
    rules: tuple[Any, ...] = ()


def fleet_result(player: Any, share: float = 1.0) -> maskrl.Evaluation:
    days = int(DAYS * share)
    return maskrl.evaluate(player, fleet.Fleet, episodes=days, callbacks=fleet.LateJobs, **UNSEEN)


def score_fleet(player: Any, share: float) -> str:
    result = fleet_result(player, share)
    return f"{-result.mean_return:.2f} hours, {result.metrics['late']:.2f} late"


def with_limit() -> dict[str, Any]:
    """A fifth fewer late jobs than the cheaper rule has."""
    results = map(fleet_result, (fleet.nearest_vehicle, fleet.weighted_shortest_time))
    limit = 0.8 * max(results, key=lambda result: result.mean_return).metrics["late"]
    print(f"the limit is {limit:.2f} late jobs")
    return fleet.DECLARATIONS | {"limits": {"info.late": limit}}


def mean_length(player: Any, env: Any, episodes: float, **config: Any) -> float:
    result = maskrl.evaluate(player, env, env_config=config, episodes=int(episodes), **UNSEEN)
    return -result.mean_return


def score_tours(player: Any, share: float) -> str:
    small = mean_length(player, tour.Tour, TOURS * share)
    large = mean_length(player, tour.Tour, 1000 * share, cities=50)
    return f"{small:.3f} on 20 cities, {large:.3f} on 50"


def score_routes(player: Any, share: float) -> str:
    return f"{mean_length(player, Routes, 5000 * share):.3f}"


def score_shops(player: Any, share: float) -> str:
    """The gap to the optimum on Taillard's ten: of the greedy schedule, and the best of 32."""
    gaps = []
    for path, optimum in zip(set_tasks.taillards_shops(), set_tasks.BEST_KNOWN, strict=True):
        best = maskrl.best_of(
            player,
            Shop(path),
            32 if isinstance(player, maskrl.Policy) else 1,
            metric="makespan",
            mode="min",
            callbacks=lambda episode: {"makespan": episode.env.makespan},
        )
        gaps.append(np.array([best.scores[0], min(best.scores)]) / optimum - 1)
    greedy, sampled = np.mean(gaps, 0)
    return f"{greedy:.1%} over the optimum, {sampled:.1%} as the best of 32"


FLEET_RULES = fleet.nearest_vehicle, fleet.weighted_shortest_time
TASKS = {
    "fleet": Task(fleet.Fleet, lambda: fleet.DECLARATIONS, score_fleet, FLEET_RULES),
    "limit": Task(fleet.Fleet, with_limit, score_fleet),
    "tour": Task(
        tour.Tour, lambda: tour.SETS | {"gamma": 1}, score_tours, (tour.nearest_neighbour,)
    ),
    "routes": Task(Routes, lambda: set_tasks.ROUTES | {"gamma": 1}, score_routes),
    "shop": Task(
        Shop, lambda: set_tasks.SHOP | {"gamma": 1}, score_shops, (set_tasks.most_work_remaining,)
    ),
}


class StopAfter(maskrl.Callback):
    """Ends training after so many seconds from its first update, which compiles the kernels."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.started: float | None = None

    def on_update(self, trainer: Any, metrics: Any) -> bool:
        self.started = self.started or time.perf_counter()
        return time.perf_counter() - self.started > self.seconds


def train(task: Task, minutes: float, **settings: Any) -> maskrl.PPO:
    stop = StopAfter(60 * minutes)
    with maskrl.PPO(task.env, callbacks=stop, threads=1, progress=False, **settings) as ppo:
        return ppo.learn(10**12)


@contextmanager
def engine(name: str, fast: bool) -> Iterator[Contestant]:
    task = TASKS[name]
    with maskrl.PPO(task.env, fast=fast, threads=1, progress=False, **task.settings()) as ppo:
        yield Contestant(lambda: ppo.learn(1).steps)


def time_engines(name: str) -> None:
    """Print the steps a second of training, with the environment's own time in them."""
    makers = {"kernels": partial(engine, name, True), "the reference": partial(engine, name, False)}
    show(name, race(makers, time_training, turns=3, seconds=1.0))


def write_tours(path: Path) -> None:
    """Write the cities of the tours that are scored, for another tool."""
    points = []

    def keep(episode: maskrl.EpisodeEnd) -> None:
        points.append(episode.env.points)

    maskrl.evaluate("random", tour.Tour, episodes=TOURS, callbacks=keep, **UNSEEN)
    np.save(path, points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=5.0, help="of training, for each run")
    parser.add_argument("--rules", action="store_true", help="also score the heuristics")
    parser.add_argument("--speed", action="store_true", help="only time the two engines")
    parser.add_argument("--write-tours", type=Path, metavar="PATH", help="only write those as .npy")
    arguments = parser.parse_args()
    if arguments.write_tours is not None:
        write_tours(arguments.write_tours)
        return
    for name in arguments.tasks:
        if arguments.speed:
            time_engines(name)
            continue
        task = TASKS[name]
        for rule in task.rules if arguments.rules else ():
            print(f"{name}, {rule.__name__}: {task.score(rule, 1)}", flush=True)
        settings = task.settings() if arguments.seeds else {}
        for seed in arguments.seeds:
            ppo = train(task, arguments.minutes, seed=seed, **settings)
            print(
                f"{name}, seed {seed}, {ppo.steps:,} steps: {task.score(ppo.policy, 1)}", flush=True
            )


if __name__ == "__main__":
    main()
