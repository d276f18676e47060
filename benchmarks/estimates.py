"""How near `estimate` comes to simulators that it never sees.

Each log is of a scripted rule that acts at random a third of the time. The truth is `evaluate`'s.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet

import maskrl
from benchmarks import taxi
from examples import fleet, history, ship

Rule = Callable[[Any, Any], Any]
"""A controller of `obs` and `info`."""

LOGGED_RANDOMNESS = 1 / 3


class Task(NamedTuple):
    env: Any
    rule: Rule
    at_random: Callable[[Any, Any, np.random.Generator], Any]
    players: Callable[[], dict[str, Any]]
    episodes: int
    true_episodes: int
    declarations: dict[str, Any] = {}  # noqa: RUF012
    has_propensities: bool = False


def noisy(rule: Rule, at_random: Callable[..., Any], share: float, seed: int = 0) -> Rule:
    rng = np.random.default_rng(seed)
    return lambda obs, info: at_random(obs, info, rng) if rng.random() < share else rule(obs, info)


def trained(env: Any, steps: int, **settings: Any) -> maskrl.Policy:
    return maskrl.PPO(env, seed=0, progress=False, **settings).learn(steps).policy


# The queue


def job_with_least(score: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Rule:
    def rule(obs: Any, info: Any) -> int:
        durations, weights = obs["observations"].reshape(2, -1) + 1e-9
        return int(np.where(obs["action_mask"], score(durations, weights), np.inf).argmin())

    return rule


def any_job(obs: Any, info: Any, rng: np.random.Generator) -> int:
    return int(rng.choice(np.flatnonzero(obs["action_mask"])))


def queue_players() -> dict[str, Any]:
    optimal = job_with_least(lambda durations, weights: durations / weights)
    return {
        "optimal": optimal,
        "optimal, 25% random": noisy(optimal, any_job, 0.25),
        "optimal, 60% random": noisy(optimal, any_job, 0.6),
        "shortest first": job_with_least(lambda durations, weights: durations),
        "heaviest first": job_with_least(lambda durations, weights: -weights),
        "first come": job_with_least(lambda durations, weights: 0 * weights),
        "longest first": job_with_least(lambda durations, weights: -durations),
        "PPO, 4,000 steps": trained(history.Queue, 4000),
        "PPO, 40,000 steps": trained(history.Queue, 40_000),
    }


# Taxi


def by_table(actions: np.ndarray) -> Rule:
    return lambda obs, info: int(actions[obs])


def any_move(obs: Any, info: Any, rng: np.random.Generator) -> int:
    return int(rng.choice(np.flatnonzero(info["action_mask"])))


def taxi_players() -> dict[str, Any]:
    optimal = by_table(taxi.optimal_actions())
    players = {"optimal": optimal}
    players |= {f"{x:.0%} random": noisy(optimal, any_move, x) for x in (0.2, 0.5, 0.7, 0.85)}
    return players | {
        f"PPO, {x:,} steps": trained(taxi.taxi_id(), x) for x in (30_000, 60_000, 100_000)
    }


# The ship


def pilot(thrust: float, tolerance: float = 0.15) -> Rule:
    def rule(obs: Any, info: Any) -> dict[str, Any]:
        bearing = np.arctan2(*obs["buoy"][::-1])
        rotate = 1 + int(bearing > tolerance) - int(bearing < -tolerance)
        return {"rotate": rotate, "thrust": np.float32([thrust])}

    return rule


def any_command(obs: Any, info: Any, rng: np.random.Generator) -> dict[str, Any]:
    return {"rotate": int(rng.integers(3)), "thrust": np.float32([rng.uniform(-1, 1)])}


def ship_players() -> dict[str, Any]:
    players: dict[str, Any] = {f"thrust {x}": pilot(x) for x in (0.1, 0.2, 0.4, 0.9)}
    return players | {
        "thrust 0.3, careless": pilot(0.3, tolerance=0.9),
        "thrust 0.6, 50% random": noisy(pilot(0.6), any_command, 0.5),
        "thrust 0.6, 75% random": noisy(pilot(0.6), any_command, 0.75),
        "PPO, 60,000 steps": trained(ship.Ship, 60_000),
    }


# The fleet


def pair_with_least(score: Callable[..., np.ndarray]) -> Rule:
    """The score is a function of the minutes to drive, and of each job's facts."""

    def rule(obs: Any, info: Any) -> dict[str, int]:
        vehicles, jobs = np.nonzero(info["action_mask"][:, : fleet.WAIT])
        rows = obs["jobs"][jobs]
        drive = fleet.MINUTES_A_KM * np.hypot(*(obs["vehicles"][vehicles, :2] - rows[:, :2]).T)
        best = score(drive=drive, weight=rows[:, 2], minutes=rows[:, 3], waited=rows[:, 4]).argmin()
        return {"vehicle": int(vehicles[best]), "job": int(jobs[best])}

    return rule


def any_pair(obs: Any, info: Any, rng: np.random.Generator, waits: bool = True) -> dict[str, int]:
    pairs = np.argwhere(info["action_mask"][:, : fleet.WAIT + waits])
    vehicle, job = pairs[rng.integers(len(pairs))].tolist()
    return {"vehicle": vehicle, "job": job}


NEAREST = pair_with_least(lambda drive, **_: drive)


def fleet_players() -> dict[str, Any]:
    return {
        "nearest": NEAREST,
        "nearest, 15% random": noisy(NEAREST, any_pair, 0.15),
        "nearest, 60% random": noisy(NEAREST, any_pair, 0.6),
        "weighted drive": pair_with_least(lambda drive, weight, **_: drive / weight),
        "shortest job": pair_with_least(lambda minutes, **_: minutes),
        "first come": pair_with_least(lambda drive, waited, **_: drive / 1000 - waited),
        "any pair at once": noisy(NEAREST, partial(any_pair, waits=False), 1.0),
        "PPO, 100,000 steps": trained(fleet.Fleet, 100_000, **fleet.DECLARATIONS),
    }


SHORTEST = job_with_least(lambda durations, weights: durations)
TASKS = {
    "queue": lambda: Task(history.Queue, SHORTEST, any_job, queue_players, 2000, 10_000, {}, True),
    "taxi": lambda: Task(
        taxi.taxi_id(),
        by_table(taxi.optimal_actions()),
        any_move,
        taxi_players,
        2000,
        3000,
        {},
        True,
    ),
    "ship": lambda: Task(ship.Ship, pilot(0.6), any_command, ship_players, 500, 2000),
    "fleet": lambda: Task(
        fleet.Fleet, NEAREST, any_pair, fleet_players, 250, 1000, fleet.DECLARATIONS
    ),
}


def write_log(task: Task, path: Path, seed: int) -> None:
    """Record the noisy rule, and add its probabilities if the task is to have them."""
    rule = noisy(task.rule, task.at_random, LOGGED_RANDOMNESS, seed)
    maskrl.record(rule, task.env, path, episodes=task.episodes, seed=seed, **task.declarations)
    if task.has_propensities:
        table = pyarrow.parquet.read_table(path)
        propensities = []
        for row in table.select(["obs", "action", "action_mask"]).to_pylist():
            obs, info = row["obs"], {"action_mask": np.array(row["action_mask"])}
            if isinstance(obs, dict):
                obs = {"observations": np.float32(obs["observations"]), **info}
            is_rule = row["action"] == task.rule(obs, info)
            at_random = LOGGED_RANDOMNESS / info["action_mask"].sum()
            propensities.append(at_random + (1 - LOGGED_RANDOMNESS) * is_rule)
        pyarrow.parquet.write_table(table.append_column("propensity", [propensities]), path)


class Case(NamedTuple):
    truth: float
    estimate: maskrl.Estimate


def summary(cases: dict[str, Case]) -> str:
    truths = np.array([x.truth for x in cases.values()])
    values = np.array([x.estimate.value for x in cases.values()])
    is_clear = np.array([not x.estimate.problems for x in cases.values()])
    holds = np.array(
        [x.estimate.interval[0] <= x.truth <= x.estimate.interval[1] for x in cases.values()]
    )
    errors = np.abs(values - truths) / (truths.max() - cases["random"].truth)
    correlation = np.corrcoef(truths.argsort().argsort(), values.argsort().argsort())[0, 1]
    return (
        f"error {errors.mean():.1%} of the range on average, at most {errors.max():.1%}, and "
        f"{errors[is_clear].max(initial=0):.1%} where not flagged; rank correlation "
        f"{correlation:.2f}; {holds[is_clear].sum()} of {is_clear.sum()} intervals hold the truth; "
        f"{(~is_clear).sum()} of {len(cases)} flagged"
    )


def describe(name: str, case: Case) -> str:
    result = case.estimate
    low, high = result.interval
    methods = ", ".join(f"{key} {value:.2f}" for key, value in result.methods.items())
    flag = f"  FLAGGED: {result.problems[0][:60]}" if result.problems else ""
    values = f"{case.truth:9.2f}{result.value:9.2f} ({low:.2f} to {high:.2f})"
    return f"  {name:24}{values}  {methods}{flag}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="a log for each")
    arguments = parser.parse_args()
    for name in arguments.tasks:
        task = TASKS[name]()
        players = task.players() | {"random": "random"}
        truths = {}
        for label, player in players.items():
            declarations = {} if isinstance(player, maskrl.Policy) else task.declarations
            options = {
                "episodes": task.true_episodes,
                "seed": 1234,
                "num_envs": 16,
                "deterministic": True,
            }
            truths[label] = maskrl.evaluate(player, task.env, **options, **declarations).mean_return
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                write_log(task, Path(folder) / "log.parquet", seed)
                data = maskrl.read_dataset(folder)
            started = time.perf_counter()
            cases = {x: Case(truths[x], maskrl.estimate(players[x], data)) for x in players}
            seconds = (time.perf_counter() - started) / len(cases)
            print(f"{name}, log {seed}, {seconds:.0f} s each: {summary(cases)}")
            print("\n".join(describe(*item) for item in cases.items()), flush=True)


if __name__ == "__main__":
    main()
