"""Steps a second for collection plus update, beside sb3-contrib and RLlib, and two yardsticks.

For each workload, every library is set up and warmed in a process of its own. They then take
turns, so that a slow spell of the machine falls on all of them. The median turn counts.
"""

import argparse
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib.metadata import version

from benchmarks.ceilings import jax_program, matrix_products
from benchmarks.contestants import CONTESTANTS, Contestant, threads
from benchmarks.workloads import WORKLOADS

ALL = CONTESTANTS | {"JAX": jax_program, "products": matrix_products}
Maker = Callable[[], AbstractContextManager[Contestant]]

# Each contestant's process keeps its trainer here between turns.
_open = ExitStack()
_mine: list[Contestant] = []


def set_up(make: Maker, pins: bool) -> None:
    import torch

    if pins and hasattr(
        os, "sched_setaffinity"
    ):  # XLA sizes its pools by the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads() :])
    torch.set_num_threads(threads())
    _mine.append(_open.enter_context(make()))
    _mine[0].iterate()


def tear_down() -> None:
    _open.close()


def time_training(seconds: float) -> float:
    iterate = _mine[0].iterate
    first = last = iterate()
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        last = iterate()
    return (last - first) / (time.perf_counter() - started)


def time_acting(seconds: float) -> float:
    act, calls, started = _mine[0].act, 0, time.perf_counter()
    while act is not None and time.perf_counter() - started < seconds:
        for _ in range(20):
            act()
        calls += 20
    return calls / (time.perf_counter() - started)


def race(
    makers: dict[str, Maker],
    timer: Callable[[float], float],
    turns: int,
    seconds: float,
    threads: int = 1,
) -> dict[str, list[float]]:
    """Each library's rate in each turn."""
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(threads)
    with ExitStack() as stack:
        processes = {}
        for library, make in makers.items():
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            processes[library] = stack.enter_context(pool)
            stack.callback(pool.submit, tear_down)
            pool.submit(set_up, make, "JAX" in makers).result()
        rates: dict[str, list[float]] = {library: [] for library in makers}
        for _ in range(turns):
            for library, pool in processes.items():
                rates[library].append(pool.submit(timer, seconds).result())
    return rates


def row(name: str, rates: dict[str, list[float]], libraries: list[str]) -> str:
    cells = [f"{statistics.median(rates[x]):,.0f}" if x in rates else "" for x in libraries]
    for peer in libraries[1:]:
        ratios = [a / b for a, b in zip(rates["maskrl"], rates.get(peer, []), strict=False)]
        spread = ratios and f"{statistics.median(ratios):.3g} ({min(ratios):.3g}-{max(ratios):.3g})"
        cells.append(spread or "")
    return "| " + " | ".join([name, *cells]) + " |"


def main() -> None:
    names, peers = [*WORKLOADS, "act"], list(ALL)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="the least for one turn")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    libraries = ["maskrl", *arguments.peers]
    packages = [
        "torch",
        "numpy",
        *(x.replace("RLlib", "ray") for x in libraries if x != "products"),
    ]
    print(f"Python {platform.python_version()},", ", ".join(f"{x} {version(x)}" for x in packages))
    headings = ["a second", *libraries, *(f"times {peer}" for peer in arguments.peers)]
    print("\n| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    for name in arguments.workloads:
        size, timer, racing = WORKLOADS.get(name), time_training, libraries
        if name == "act":  # The others have no one-call inference to time.
            size, timer = WORKLOADS["small"], time_acting
            racing = [library for library in libraries if library in ("maskrl", "sb3-contrib")]
        makers = {library: partial(ALL[library], size) for library in racing}
        rates = race(makers, timer, arguments.turns, arguments.seconds, arguments.threads)
        print(row(name, rates, libraries), flush=True)


if __name__ == "__main__":
    main()
