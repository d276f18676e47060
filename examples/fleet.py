"""Dispatch a fleet in an event-driven SimPy simulator, from raw facts. Needs: pip install simpy"""

import argparse
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import simpy
from gymnasium import spaces

import maskrl

LAST_CALL, END_OF_DAY = 540, 720  # Minutes.
JOBS_A_DAY = 90
SIDE = 20  # Kilometres.
MINUTES_A_KM = 1.5
SKILLS = 3
LATE_AFTER = 45  # Minutes from the call until a vehicle is there.
UNSERVED = 120  # The minutes of waiting that a job left over at the end of the day counts for.
MOST_VEHICLES, MOST_JOBS = 8, 24
WAIT = MOST_JOBS

DECLARATIONS = {
    "candidates": {"vehicle": "obs.vehicles", "job": "obs.jobs"},
    "extra_actions": {"job": 1},
    "coordinates": {"obs.vehicles": [0, 1], "obs.jobs": [0, 1]},
    "duration": "info.dt",
}


@dataclass(eq=False)
class Job:
    place: np.ndarray
    skill: int
    weight: float
    minutes: float
    called_at: float


@dataclass(eq=False)
class Vehicle:
    place: np.ndarray
    """Where it is, or will be once it is free."""
    skills: np.ndarray
    free_at: float
    shift_ends: float


class Fleet(gym.Env):
    """A day of calls. Send a free vehicle to a job that it has the skill for, or wait.

    The cost is the hours that jobs wait for a vehicle, and urgent ones count threefold.
    """

    observation_space = spaces.Dict(
        vehicles=spaces.Sequence(spaces.Box(-np.inf, np.inf, (4 + SKILLS,)), stack=True),
        jobs=spaces.Sequence(spaces.Box(-np.inf, np.inf, (5 + SKILLS,)), stack=True),
        time=spaces.Box(0, END_OF_DAY, (1,)),
    )
    action_space = spaces.Dict(
        [("vehicle", spaces.Discrete(MOST_VEHICLES)), ("job", spaces.Discrete(MOST_JOBS + 1))]
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        self.simulation = simpy.Environment()
        self.change = self.simulation.event()
        self.jobs: list[Job] = []
        self.vehicles = []
        for number in range(rng.integers(5, MOST_VEHICLES + 1)):
            skills = rng.random(SKILLS) < 0.6
            skills[number % SKILLS] = True
            start, end = (0, END_OF_DAY) if number < SKILLS else [(0, 480), (120, 600)][number % 2]
            self.vehicles.append(Vehicle(SIDE * rng.random(2), skills, start, end))
            self.simulation.process(self.signal_after(start))
        self.simulation.process(self.calls())
        self.simulation.process(self.signal_after(END_OF_DAY))
        self.run_until_decision(wait=False)
        return self.observe(), {"action_mask": self.legal}

    def step(self, action: dict[str, int]) -> tuple[dict, float, bool, bool, dict]:
        before = self.simulation.now
        cost, late = 0.0, 0
        if action["job"] != WAIT:
            vehicle, job = self.vehicles[action["vehicle"]], self.jobs.pop(action["job"])
            drive = self.drive(vehicle, job)
            cost += job.weight * drive
            late += before - job.called_at <= LATE_AFTER < before + drive - job.called_at
            vehicle.place, vehicle.free_at = job.place, before + drive + job.minutes
            self.simulation.process(self.signal_after(drive + job.minutes))
        self.run_until_decision(wait=action["job"] == WAIT)

        now = self.simulation.now
        is_over = not self.legal.any()
        for job in self.jobs:
            cost += job.weight * (now - max(before, job.called_at) + UNSERVED * is_over)
            late += before <= job.called_at + LATE_AFTER < now
        info = {"action_mask": self.legal, "dt": now - before, "late": late}
        return self.observe(), -cost / 60, is_over, False, info

    def calls(self) -> Generator[simpy.Event, None, None]:
        rng = self.np_random
        while True:
            yield self.simulation.timeout(rng.exponential(LAST_CALL / JOBS_A_DAY))
            if self.simulation.now > LAST_CALL:
                return
            weight = 3.0 if rng.random() < 0.2 else 1.0
            facts = SIDE * rng.random(2), rng.integers(SKILLS), weight, rng.uniform(5, 30)
            self.jobs.append(Job(*facts, called_at=self.simulation.now))
            self.signal()

    def signal_after(self, minutes: float) -> Generator[simpy.Event, None, None]:
        yield self.simulation.timeout(minutes)
        self.signal()

    def signal(self) -> None:
        if not self.change.triggered:
            self.change.succeed()

    def run_until_decision(self, wait: bool) -> None:
        """Let time pass until some vehicle could take some job, or the day is over."""
        self.legal = np.zeros((MOST_VEHICLES, MOST_JOBS + 1), bool)
        while self.simulation.now < END_OF_DAY and (wait or not self.find_legal_pairs()):
            self.simulation.run(until=self.change)
            self.change = self.simulation.event()
            wait = False

    def find_legal_pairs(self) -> bool:
        now = self.simulation.now
        skills = [job.skill for job in self.jobs[:MOST_JOBS]]
        for row, vehicle in zip(self.legal, self.vehicles, strict=False):
            if skills and vehicle.free_at <= now + 1e-9 and now < vehicle.shift_ends:
                row[: len(skills)] = vehicle.skills[skills]
                row[WAIT] = row.any()
        return self.legal.any()

    def observe(self) -> dict:
        now = self.simulation.now
        vehicles = [
            [*x.place, max(x.free_at - now, 0), max(x.shift_ends - now, 0), *x.skills]
            for x in self.vehicles
        ]
        jobs = [
            [
                *x.place,
                x.weight,
                x.minutes,
                now - x.called_at,
                *(x.skill == i for i in range(SKILLS)),
            ]
            for x in self.jobs
        ]
        return {
            "vehicles": np.array(vehicles, np.float32),
            "jobs": np.array(jobs, np.float32).reshape(-1, 5 + SKILLS),
            "time": np.array([now], np.float32),
        }

    @staticmethod
    def drive(vehicle: Vehicle, job: Job) -> float:
        return MINUTES_A_KM * float(np.hypot(*(vehicle.place - job.place)))

    def best_pair(self, score: Any) -> dict[str, int]:
        pairs = np.argwhere(self.legal[:, :WAIT]).tolist()
        vehicle, job = min(pairs, key=lambda x: score(self.vehicles[x[0]], self.jobs[x[1]]))
        return {"vehicle": vehicle, "job": job}


def nearest_vehicle(env: Fleet) -> dict[str, int]:
    return env.best_pair(env.drive)


def weighted_shortest_time(env: Fleet) -> dict[str, int]:
    return env.best_pair(lambda vehicle, job: (env.drive(vehicle, job) + job.minutes) / job.weight)


class LateJobs(maskrl.Callback):
    def on_step(self, step: maskrl.Step) -> None:
        step.notes["late"] = step.notes.get("late", 0) + step.info["late"]

    def on_episode_end(self, episode: maskrl.EpisodeEnd) -> dict[str, float]:
        return {"late": episode.notes["late"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--days", type=int, default=500, help="to evaluate on")
    parser.add_argument("--late", type=float, help="the most late jobs a day, on average")
    arguments = parser.parse_args()

    limits = None if arguments.late is None else {"info.late": arguments.late}
    policy = maskrl.PPO(Fleet, limits=limits, seed=0, **DECLARATIONS).learn(arguments.steps).policy
    for name, player in [
        ("nearest vehicle", nearest_vehicle),
        ("weighted shortest time", weighted_shortest_time),
        ("policy", policy),
    ]:
        result = maskrl.evaluate(player, Fleet, episodes=arguments.days, callbacks=LateJobs)
        print(f"{name}: {-result.mean_return:.1f} hours, {result.metrics['late']:.1f} late jobs")


if __name__ == "__main__":
    main()
