"""Learning beside sb3-contrib: the final return, and the wall time to a fixed return.

Both get the same environment and the same number of steps, first with their own defaults and then
with equal settings. The greedy policy is scored every 2,048 steps, off the clock. Two runs go at a
time, on a core each.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from scipy import stats

import maskrl
from benchmarks.penalties import Needle
from benchmarks.taxi import taxi_id
from examples.history import Queue
from examples.knapsack import Knapsack

EVERY = 2048


class Plain(gym.Wrapper):
    """Features alone, with the mask behind `action_masks()`, where both libraries find it."""

    def __init__(self, make: Callable[[], gym.Env]) -> None:
        super().__init__(make())
        if isinstance(space := self.observation_space, gym.spaces.Dict):
            self._rest = gym.spaces.Dict({k: x for k, x in space.items() if k != "action_mask"})
            self.observation_space = gym.spaces.flatten_space(self._rest)

    def action_masks(self) -> np.ndarray:
        return self._mask

    def reset(self, **keywords: Any) -> tuple[Any, dict]:
        return self._split(*self.env.reset(**keywords)), {}

    def step(self, action: Any) -> Any:
        obs, *middle, info = self.env.step(int(action))
        return self._split(obs, info), *middle, {}

    def _split(self, obs: Any, info: dict) -> Any:
        self._mask = (obs if isinstance(obs, dict) else info)["action_mask"] == 1
        return gym.spaces.flatten(self._rest, obs) if isinstance(obs, dict) else obs


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    steps: int
    target: float
    episodes: int


TASKS = {
    "queue": Task(Queue, 20 * EVERY, -5.0, 100),
    "knapsack": Task(Knapsack, 20 * EVERY, 2.0, 100),
    "needle": Task(partial(Needle, 128), 20 * EVERY, 18, 10),
    "lake": Task(lambda: Lake(), 20 * EVERY, 1.0, 1),
    "Taxi": Task(partial(gym.make, taxi_id()), 100 * EVERY, 0, 10),
}


class Lake(gym.Wrapper):
    """Gymnasium's FrozenLake, 8 x 8 and not slippery, with no moves into a wall or a hole."""

    def __init__(self) -> None:
        super().__init__(gym.make("FrozenLake8x8-v1", is_slippery=False))

    def reset(self, **keywords: Any) -> tuple[int, dict]:
        state, _ = self.env.reset(**keywords)
        return state, self._info(state)

    def step(self, action: int) -> Any:
        state, *middle, _ = self.env.step(action)
        return state, *middle, self._info(state)

    def _info(self, state: int) -> dict:
        moves = [x[0] for x in self.unwrapped.P[state].values()]
        return {
            "action_mask": np.int8(
                [to != state and (paid or not ends) for _, to, paid, ends in moves]
            )
        }


def ours(env: Any, is_equal: bool, seed: int) -> tuple[Callable[[], Any], Any]:
    """(a function that trains for `EVERY` steps, the player)."""
    equal = {"epochs": 4, "kl_coef": 0, "normalize_obs": False, "normalize_reward": False}
    ppo = maskrl.PPO(env, seed=seed, progress=False, **(equal if is_equal else {}))
    return partial(ppo.learn, EVERY), ppo.policy


def theirs(env: Any, is_equal: bool, seed: int) -> tuple[Callable[[], Any], Any]:
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    equal = {
        "n_steps": 128,
        "batch_size": 256,
        "n_epochs": 4,
        "learning_rate": 7e-4,
        "ent_coef": 0.02,
    }
    envs = DummyVecEnv([env] * (16 if is_equal else 1))
    model = MaskablePPO("MlpPolicy", envs, seed=seed, device="cpu", **(equal if is_equal else {}))

    def player(obs: Any, mask: np.ndarray) -> int:
        return int(model.predict(obs, action_masks=mask, deterministic=True)[0])

    return partial(model.learn, EVERY, reset_num_timesteps=False), player


@cache
def _warm_up(library: Any, name: str) -> None:
    """Once in each process, off the clock."""
    library(partial(Plain, TASKS[name].make), True, 0)[0]()


def run(name: str, is_equal: bool, library: Any, seed: int) -> tuple[float, float, bool]:
    """(the final return, seconds to the target or else of the whole run, whether it got there)."""
    task, clock, reached = TASKS[name], 0.0, None
    env = partial(Plain, task.make)
    _warm_up(library, name)
    train, player = library(env, is_equal, seed)
    for _ in range(task.steps // EVERY):
        started = time.perf_counter()
        train()
        clock += time.perf_counter() - started
        if (
            reached is None
            and maskrl.evaluate(player, env, episodes=task.episodes).mean_return >= task.target
        ):
            reached = clock
    final = maskrl.evaluate(player, env, episodes=5 * task.episodes, seed=1).mean_return
    return final, reached or clock, reached is not None


def half_width(values: np.ndarray) -> float:
    """Of Student's 95% interval for the mean."""
    return stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)


def shown(values: np.ndarray, digits: int) -> str:
    return f"{values.mean():.{digits}f} ± {half_width(values):.{digits}f}"


def as_ratio(logs: np.ndarray) -> str:
    """The geometric mean over seeds, with its interval."""
    return "{:.1f} ({:.1f}-{:.1f})".format(
        *np.exp(logs.mean() + half_width(logs) * np.r_[0, -1, 1])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--settings", nargs="+", choices=["default", "equal"], default=["default", "equal"]
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print(
        "| task | settings | return | sb3-contrib | p | seconds | sb3-contrib | times sooner |\n"
        + "|---" * 8
        + "|"
    )
    logs: dict[str, list[np.ndarray]] = {x: [] for x in arguments.settings}
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        futures = {
            (name, settings): [
                [pool.submit(run, name, settings == "equal", x, seed) for seed in arguments.seeds]
                for x in (ours, theirs)
            ]
            for settings, name in product(arguments.settings, arguments.tasks)
        }
        for (name, settings), both in futures.items():
            mine, other = (np.array([x.result() for x in own]).T for own in both)
            p = (
                1.0
                if np.ptp([mine[0], other[0]]) == 0
                else stats.ttest_ind(mine[0], other[0], equal_var=False).pvalue
            )
            times = [
                shown(x[1], 2) + f" ({(x[2] == 0).sum()} never)" * (not x[2].all())
                for x in (mine, other)
            ]
            cells = [name, settings, shown(mine[0], 3), shown(other[0], 3), f"{p:.2g}", *times]
            # A run that never gets there counts with its whole time, so the ratio is a bound.
            bound = {(True, True): "", (True, False): "over ", (False, True): "under "}.get(
                (mine[2].all(), other[2].all())
            )
            logs[settings].append(np.log(other[1] / mine[1]))
            cells.append("unknown" if bound is None else f"{bound}{as_ratio(logs[settings][-1])}")
            print(f"| {' | '.join(cells)} |", flush=True)
    for settings, own in logs.items():
        print(f"Times sooner over all tasks, {settings} settings: {as_ratio(np.mean(own, 0))}")


if __name__ == "__main__":
    main()
