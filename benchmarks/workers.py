"""Steps a second with workers, on an environment that burns or sleeps in each step.

The sizes are those of the "small" workload: 16 copies, 128 steps each.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import maskrl
from benchmarks.contestants import CONTESTANTS
from benchmarks.speed import race, row, time_training
from benchmarks.workloads import WORKLOADS, Lookup


def burning(turns: int) -> None:
    """Two workers, beside one process and the peers with two workers each."""
    size = replace(WORKLOADS["small"], burn=1e-3)
    makers = {name: partial(make, size, workers=2) for name, make in CONTESTANTS.items()}
    makers["sb3-contrib, 16 processes"] = partial(CONTESTANTS["sb3-contrib"], size, workers=16)
    makers["one process"] = partial(CONTESTANTS["maskrl"], size)
    print(f"| burning | {' | '.join(makers)} | times each of the others |")
    print(row("1 ms", race(makers, time_training, turns, 4), list(makers)), flush=True)


def sleeping(turns: int) -> None:
    print("\n| sleeping | 16 workers | one process | times |")
    for seconds in (1e-3, 5e-3):
        make = partial(CONTESTANTS["maskrl"], replace(WORKLOADS["small"], sleep=seconds))
        rates = race({"maskrl": partial(make, workers=16), "one": make}, time_training, turns, 3)
        print(row(f"{1000 * seconds:g} ms", rates, list(rates)), flush=True)


def limits() -> None:
    """What the learner spends on each step, whatever the number of workers."""
    print("\n| workload | bytes a step | learner, µs a step | workers at 1 ms a step |")
    for name in ("small", "medium", "wide"):
        size, steps = WORKLOADS[name], 40_000
        settings = {
            "hidden": (size.hidden,) * 2,
            "minibatch_size": size.minibatch,
            "epochs": size.epochs,
        }
        with maskrl.PPO(
            Lookup, env_config={"workload": size}, workers=1, progress=False, **settings
        ) as ppo:
            first, started = ppo.learn(1).steps, time.process_time()
            metrics = ppo.learn(steps).metrics
            cost = (time.process_time() - started) / (ppo.steps - first)
        print(
            f"| {name} | {metrics['bytes_per_step']:.0f} | {1e6 * cost:.1f} | {1e-3 / cost:.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    turns = parser.parse_args().turns
    burning(turns)
    sleeping(turns)
    limits()


if __name__ == "__main__":
    main()
