"""Two learners beside one, with one thread each, and beside one learner with two threads."""

import argparse
import statistics
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import maskrl
from benchmarks.workloads import WORKLOADS, Lookup
from examples.tour import SETS, Tour

LOOKUP = partial(Lookup, {"workload": WORKLOADS["large"]})
NETWORKS: dict[str, tuple[Any, dict[str, Any]]] = {
    "attention": (partial(Tour, 50), {**SETS, "attention_size": 128}),
    "wide MLP": (LOOKUP, {"hidden": (1024, 1024), "minibatch_size": 2048, "epochs": 10}),
    "wide MLP, small minibatch": (LOOKUP, {"hidden": (1024, 1024), "minibatch_size": 256}),
    "default MLP": (LOOKUP, {}),
}
CONTESTANTS = {
    "one learner": {"threads": 1},
    "two learners": {"threads": 1, "learners": 2},
    "two threads": {"threads": 2},
    "two learners, two workers": {"threads": 1, "learners": 2, "workers": 2},
}


def time_one_iteration(ppo: maskrl.PPO) -> tuple[float, float]:
    """Return the seconds of the update alone, and with the collecting before it."""
    update = ppo._update
    seconds = []

    def timed_update(batch: Any) -> None:
        started = time.perf_counter()
        update(batch)
        seconds.append(time.perf_counter() - started)

    ppo._update = timed_update
    started = time.perf_counter()
    ppo.learn(1)
    whole = time.perf_counter() - started
    del ppo._update
    return seconds[0], whole


def times_as_fast(seconds: list[float], baseline: list[float]) -> str:
    ratios = [one / other for one, other in zip(baseline, seconds, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def race(name: str, turns: int) -> None:
    env, settings = NETWORKS[name]
    with ExitStack() as stack:
        trainers = {
            who: stack.enter_context(maskrl.PPO(env, seed=0, progress=False, **settings, **own))
            for who, own in CONTESTANTS.items()
        }
        for ppo in trainers.values():
            ppo.learn(1)
        updates: dict[str, list[float]] = {who: [] for who in trainers}
        wholes: dict[str, list[float]] = {who: [] for who in trainers}
        for _ in range(turns):
            for who, ppo in trainers.items():
                update, whole = time_one_iteration(ppo)
                updates[who].append(update)
                wholes[who].append(whole)

        two = trainers["two learners"]
        weights = len(two.policy._model.network.weights)
        print(
            f"{name}: {weights:,} weights, minibatches of {two.settings['minibatch_size']}, "
            f"{statistics.median(updates['one learner']):.2f} s an update, "
            f"exchange_share {two.metrics['exchange_share']:.2f}"
        )
    for who in list(CONTESTANTS)[1:]:
        of_update = times_as_fast(updates[who], updates["one learner"])
        of_whole = times_as_fast(wholes[who], wholes["one learner"])
        print(f"  {who}: the update {of_update}, with collecting {of_whole}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.networks:
        race(name, arguments.turns)


if __name__ == "__main__":
    main()
