"""MARWIL beside RLlib's on the same Parquet and network, and maskrl's memory on large logs.

The log has no mask, as RLlib's offline path takes none. Each measurement has its own process.
maskrl runs on one thread; RLlib's reader and connector actors may use every core.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.ray_loopback import ray_on_loopback

FEATURES, ACTIONS, EPISODE, FILE_ROWS, MINIBATCH = 32, 16, 50, 50_000, 1024


def write_log(folder: Path, steps: int, masked: bool = False) -> None:
    """In the columns of RLlib's recorder."""

    def lists(array: np.ndarray) -> pa.Array:
        return pa.ListArray.from_arrays(np.arange(len(array) + 1) * array.shape[1], array.ravel())

    rng = np.random.default_rng(0)
    for first in range(0, steps, FILE_ROWS):
        obs, rows = (
            rng.standard_normal((FILE_ROWS + 1, FEATURES), np.float32),
            first + np.arange(FILE_ROWS),
        )
        actions = obs[:-1, :ACTIONS].argmax(1)
        columns = {
            "eps_id": (rows // EPISODE).astype(str),
            "obs": lists(obs[:-1]),
            "actions": actions,
            "rewards": rng.random(FILE_ROWS),
            "new_obs": lists(obs[1:]),
            "terminateds": rows % EPISODE == EPISODE - 1,
            "truncateds": np.zeros(FILE_ROWS, bool),
        }
        if masked:
            legal = (rng.random((FILE_ROWS, ACTIONS)) < 0.5) | np.eye(ACTIONS, dtype=bool)[actions]
            columns["action_mask"] = lists(legal)
        pyarrow.parquet.write_table(pa.table(columns), folder / f"{first:09}.parquet")


@contextmanager
def ours(folder: Path, hidden: int) -> Iterator[Callable[[], int]]:
    """Yields a function that trains for a while, and returns the samples so far."""
    import maskrl

    settings = {"hidden": (hidden, hidden), "minibatch_size": MINIBATCH, "validation": 0}
    trainer = maskrl.MARWIL(folder, threads=1, seed=0, progress=False, **settings)
    yield lambda: trainer.learn(1).steps


@contextmanager
def rllib(folder: Path, hidden: int) -> Iterator[Callable[[], int]]:
    """With the raw data held in memory and, after the first, 20 updates for each call."""
    with ray_on_loopback(cpus=6):
        from ray.rllib.algorithms.marwil import MARWILConfig

        spaces = gym.spaces.Box(-np.inf, np.inf, (FEATURES,)), gym.spaces.Discrete(ACTIONS)
        algorithm = (
            MARWILConfig()
            .environment(observation_space=spaces[0], action_space=spaces[1])
            .rl_module(model_config={"fcnet_hiddens": [hidden] * 2, "vf_share_layers": False})
            .offline_data(
                input_=[str(folder)],
                materialize_data=True,
                map_batches_kwargs={"concurrency": 2, "num_cpus": 1},
                dataset_num_iters_per_learner=20,
            )
            .training(beta=1.0, train_batch_size_per_learner=MINIBATCH)
            .debugging(seed=0, log_level="ERROR")
            .build_algo()
        )

        def iterate() -> int:
            # RLlib makes each row an episode, pads it with a step that its loss masks out, and
            # counts both.
            counts = algorithm.train()["learners"]["default_policy"]
            return int(counts["num_module_steps_trained_lifetime"]) // 2

        try:
            yield iterate
        finally:
            algorithm.stop()


def timed(make: Any, folder: Path, hidden: int, seconds: float) -> tuple[float, float]:
    """(seconds from before the library's import to its first optimiser step, samples a second)."""
    import torch

    stepped: list[float] = []
    started = time.perf_counter()
    if make is ours:
        from maskrl.training.optimizer import Adam as Optimizer
    else:
        Optimizer = torch.optim.Adam
    step = Optimizer.step

    def noted(*arguments: Any, **keywords: Any) -> Any:
        result = step(*arguments, **keywords)
        stepped.append(time.perf_counter())
        return result

    Optimizer.step = noted
    with make(folder, hidden) as iterate:
        first = last = iterate()
        warm = time.perf_counter()
        while time.perf_counter() - warm < seconds:
            last = iterate()
        return stepped[0] - started, (last - first) / (time.perf_counter() - warm)


def footprint(folder: Path) -> tuple[float, float, float]:
    """(seconds to read, seconds to prepare and pass once, the most MB owned). Linux only.

    Owned memory is anonymous and shared pages. The kernel can take mapped files' pages back.
    """
    import maskrl

    peak, is_done = [0.0], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.02):
            lines = Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
            owned = [int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem"))]
            peak[0] = max(peak[0], sum(owned) * 1024 / 1e6)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    data = maskrl.read_dataset(folder)
    read = time.perf_counter()
    maskrl.MARWIL(data, seed=0, progress=False).learn(1)
    is_done.set()
    return read - started, time.perf_counter() - read, peak[0]


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, nargs="*", default=[64, 256])
    parser.add_argument("--sizes", type=int, nargs="*", default=[10**6, 10**7])
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    for hidden in arguments.hidden:
        with tempfile.TemporaryDirectory() as name:
            write_log(folder := Path(name), 100_000)
            turns = [
                [apart(timed, x, folder, hidden, 8) for x in (ours, rllib)]
                for _ in range(arguments.turns)
            ]
        for index, what in enumerate(["seconds to the first update", "samples a second"]):
            mine, theirs = (np.array([turn[who][index] for turn in turns]) for who in (0, 1))
            ratios = mine / theirs if index else theirs / mine
            print(
                f"hidden {hidden}, {what}: maskrl {np.median(mine):,.2f}, RLlib "
                f"{np.median(theirs):,.2f}, {statistics.median(ratios):.1f} times "
                f"({min(ratios):.1f}-{max(ratios):.1f})",
                flush=True,
            )
    for steps in arguments.sizes:
        with tempfile.TemporaryDirectory() as name:
            write_log(Path(name), steps, masked=True)
            reading, learning, megabytes = apart(footprint, Path(name))
        print(
            f"{steps:,} steps: read in {reading:.1f} s, one epoch in {learning:.1f} s, "
            f"{megabytes:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
