"""DQN beside Tianshou's, and CQL beside d3rlpy's and BC, by Taxi's exact return on one thread.

Each peer needs a virtual environment of its own, whose Python is given as a flag.
"""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

import maskrl
from benchmarks import taxi
from benchmarks.estimates import any_move, by_table, noisy

DQN_STEPS = 100_000
EPISODES = 600
ONE_THREAD = {"progress": False, "threads": 1}


def run_peer(python: str, script: str, *arguments: Any) -> tuple[float, np.ndarray]:
    """Return a peer's seconds and its Q-values."""
    command = [python, "-P", str(Path(__file__).with_name(script)), *map(str, arguments)]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = json.loads(printed.splitlines()[-1])
    return result["seconds"], np.array(result["q"])


def masked_return(q: np.ndarray) -> float:
    return taxi.return_of_actions(np.where(taxi.masks(), q, -np.inf).argmax(1))


def timed(trainer: Any, *amount: int) -> str:
    started = time.perf_counter()
    trainer.learn(*amount)
    return f"{taxi.exact_return(trainer.policy):.2f} in {time.perf_counter() - started:.1f} s"


def compare_dqn(seeds: int, tianshou: str | None, peer_seeds: int) -> None:
    maskrl.DQN(taxi.taxi_id(), **ONE_THREAD).learn(2000)  # Compiles the kernels.
    for seed in range(seeds):
        line = f"DQN, seed {seed}: "
        line += timed(maskrl.DQN(taxi.taxi_id(), seed=seed, **ONE_THREAD), DQN_STEPS)
        if tianshou and seed < peer_seeds:
            seconds, q = run_peer(tianshou, "tianshou_dqn.py", taxi.taxi_id(), DQN_STEPS, seed)
            line += f"; Tianshou {masked_return(q):.2f} in {seconds:.1f} s"
        print(line, flush=True)


def compare_cql(seeds: int, d3rlpy: str | None, peer_seeds: int, folder: Path) -> None:
    optimal = by_table(taxi.optimal_actions())
    for seed in range(seeds):
        for name, player in [("random", "random"), ("rule", noisy(optimal, any_move, 0.02, seed))]:
            log = folder / f"{name}-{seed}.parquet"
            maskrl.record(player, taxi.taxi_id(), log, episodes=EPISODES, seed=seed)
            line = f"log of {name}, seed {seed}: "
            line += f"CQL {timed(maskrl.CQL(log, seed=seed, **ONE_THREAD))}; "
            line += f"BC {timed(maskrl.BC(log, seed=seed, **ONE_THREAD))}"
            if d3rlpy and seed < peer_seeds:
                table = pyarrow.parquet.read_table(log).sort_by([("episode", "ascending")])
                columns = "obs", "action", "reward", "terminated", "truncated"
                np.savez(folder / "log.npz", **{x: table[x].to_numpy() for x in columns})
                seconds, q = run_peer(d3rlpy, "d3rlpy_cql.py", folder / "log.npz", seed)
                line += f"; d3rlpy {taxi.return_of_actions(q.argmax(1)):.2f} in {seconds:.1f} s"
                line += f", and {masked_return(q):.2f} with the mask put on its values"
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["dqn", "cql"])
    parser.add_argument("--peer", metavar="PYTHON", help="one that has Tianshou, or d3rlpy")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-seeds", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.algorithm == "dqn":
        compare_dqn(arguments.seeds, arguments.peer, arguments.peer_seeds)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare_cql(arguments.seeds, arguments.peer, arguments.peer_seeds, Path(folder))


if __name__ == "__main__":
    main()
