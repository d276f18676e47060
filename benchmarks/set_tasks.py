"""Vehicle routing and the job shop, as sets."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ROUTES = {
    "entities": {"obs.stops": "obs.present"},
    "candidates": "obs.stops",
    "coordinates": {"obs.stops": [0, 1]},
}
SHOP = {"entities": {"obs.jobs": "obs.unfinished"}, "candidates": "obs.jobs"}
BEST_KNOWN = (1231, 1244, 1218, 1175, 1224, 1238, 1227, 1217, 1274, 1241)
"""The optimal makespans of Taillard's ta01 to ta10."""


class Routes(gym.Env):
    """CVRP as in Kool et al. 2019: uniform points, demands from 1 to 9, and a capacity of 30.

    A stop is (x, y, demand, whether the vehicle is there, whether it is the depot).
    """

    CUSTOMERS = 20
    CAPACITY = 30
    action_space = spaces.Discrete(CUSTOMERS + 1)
    observation_space = spaces.Dict(
        stops=spaces.Box(0, 9, (CUSTOMERS + 1, 5)),
        present=spaces.MultiBinary(CUSTOMERS + 1),
        load=spaces.Box(0, CAPACITY, (1,)),
        action_mask=spaces.MultiBinary(CUSTOMERS + 1),
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.stops = np.zeros((self.CUSTOMERS + 1, 5), np.float32)
        points = self.stops[:, :2] = self.np_random.random((self.CUSTOMERS + 1, 2))
        self.distances = np.linalg.norm(points[:, None] - points, axis=2)
        self.stops[1:, 2] = self.np_random.integers(1, 10, self.CUSTOMERS)
        self.stops[0, 3:] = 1
        self.here = 0
        self.left = self.CUSTOMERS
        self.load = float(self.CAPACITY)
        return self.observe(), {}

    def step(self, stop: int) -> tuple[dict, float, bool, bool, dict]:
        length = self.distances[self.here, stop]
        self.load = self.load - self.stops[stop, 2] if stop else self.CAPACITY
        self.stops[self.here, 3] = self.stops[stop, 2] = 0
        self.stops[stop, 3] = 1
        self.here = stop
        self.left -= stop > 0
        if not self.left:
            length += self.distances[stop, 0]
        return self.observe(), -float(length), not self.left, False, {}

    def observe(self) -> dict:
        demands = self.stops[:, 2]
        present = demands > 0
        legal = present & (demands <= self.load)
        legal[0] = self.here > 0
        present[0] = present[self.here] = True
        load = np.array([self.load], np.float32)
        return {"stops": self.stops.copy(), "present": present, "load": load, "action_mask": legal}


class Shop(gym.Env):
    """A job shop in which a job's next operation is appended at its earliest start.

    The mask keeps schedules active (Giffler and Thompson 1960), among which is an optimal one. A
    step costs what it adds to a smooth estimate of the makespan, and the costs add up to that.
    """

    SIZE = 15
    FEATURES = 15
    action_space = spaces.Discrete(SIZE)
    observation_space = spaces.Dict(
        jobs=spaces.Box(-np.inf, np.inf, (SIZE, FEATURES)),
        unfinished=spaces.MultiBinary(SIZE),
        ahead=spaces.Box(-np.inf, np.inf, (2,)),
        action_mask=spaces.MultiBinary(SIZE),
    )

    def __init__(self, path: Path | None = None) -> None:
        """Without a file in Taillard's form, each episode is a shop drawn as he drew his."""
        self.table = None if path is None else np.loadtxt(path, int, skiprows=1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        size, rng = self.SIZE, self.np_random
        if self.table is None:
            machines = rng.permuted(np.tile(np.arange(size), (size, 1)), axis=1)
            minutes = rng.integers(1, 100, (size, size))
        else:
            machines, minutes = self.table[:, ::2], self.table[:, 1::2]
        # A finished job goes on to a machine that does not exist, for no time.
        self.machines = np.pad(machines, ((0, 0), (0, 3)), constant_values=size).ravel()
        self.minutes = np.pad(minutes, ((0, 0), (0, 3))).ravel().astype(float)
        self.next = np.arange(size) * (size + 3)
        self.operations_left = np.full(size, size)
        self.job_free = np.zeros(size)
        self.job_work = minutes.sum(1).astype(float)
        self.machine_free = np.zeros(size + 1)
        self.machine_work = np.bincount(self.machines, self.minutes)
        return self.observe(), {}

    def step(self, job: int) -> tuple[dict, float, bool, bool, dict]:
        machine, minutes = self.machines[self.next[job]], self.minutes[self.next[job]]
        self.job_free[job] = self.machine_free[machine] = self.starts[job] + minutes
        self.job_work[job] -= minutes
        self.machine_work[machine] -= minutes
        self.next[job] += 1
        self.operations_left[job] -= 1
        before = self.estimate
        obs = self.observe()
        return obs, float(before - self.estimate), not obs["unfinished"].any(), False, {}

    @property
    def makespan(self) -> float:
        return float(self.job_free.max())

    def observe(self) -> dict:
        unfinished = self.operations_left > 0
        first, second, third = (self.machines[self.next + x] for x in range(3))
        minutes = self.minutes[self.next]
        starts = self.starts = np.maximum(self.job_free, self.machine_free[first])
        ends = starts + minutes
        soonest = np.where(unfinished, ends, np.inf).argmin()
        legal = unfinished & (first == first[soonest]) & (starts < ends[soonest])

        now = starts.min(where=unfinished, initial=ends[soonest])
        job_ends = starts + self.job_work
        machine_ends = np.maximum(self.machine_free, now) + self.machine_work
        bounds = np.append(job_ends, machine_ends[:-1])
        bound = bounds.max()
        softness = 0.1 * (bound - now)
        self.estimate = bound
        if softness:
            self.estimate += softness * np.log(np.exp((bounds - bound) / softness).sum())

        queued = np.bincount(first, minutes, self.SIZE + 1)
        features = [
            minutes,
            starts - now,
            starts - starts.min(where=legal, initial=ends[soonest]),
            starts - self.job_free,
            self.job_work,
            self.operations_left,
            job_ends - bound,
            machine_ends[first] - bound,
            queued[first] - minutes,
            self.minutes[self.next + 1],
            np.maximum(self.machine_free[second] - ends, -200),
            machine_ends[second] - bound,
            queued[second],
            self.minutes[self.next + 2],
            machine_ends[third] - bound,
        ]
        return {
            "jobs": np.array(features, np.float32).T,
            "unfinished": unfinished,
            "ahead": np.array([bound - now, self.estimate - bound], np.float32),
            "action_mask": legal,
        }


def most_work_remaining(env: Shop, mask: np.ndarray) -> int:
    """The rule, among the legal jobs that can start first."""
    can_start = mask & (env.starts == env.starts[mask].min())
    return int(np.where(can_start, env.job_work, -1).argmax())


def taillards_shops() -> list[Path]:
    from JSSEnv import envs

    return [Path(envs.__file__).parent / "instances" / f"ta{x:02}" for x in range(1, 11)]
