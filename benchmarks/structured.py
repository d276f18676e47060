"""The speed of structured actions and memory, beside an earlier commit, a peer and the limit.

Contestants take turns as in `benchmarks.speed`. The limit is the rate at which NumPy, timed in the
same turns, would do the multiplications over the legal options and nothing else.
"""

import argparse
import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contestants, structured_workloads, workloads
from benchmarks.contestants import Contestant
from benchmarks.speed import Maker, race, time_acting, time_training
from benchmarks.structured_workloads import COPIES, EPOCHS, STANDARD, Cycle, Structure

STRUCTURES = STANDARD | structured_workloads.OTHERS
EPISODES = 100
_SIDE = 512
"""Of the square matrices that NumPy is timed on."""


@contextmanager
def maskrl(size: Structure) -> Iterator[Contestant]:
    from maskrl import PPO

    config = {"structure": size}
    with PPO(Cycle, env_config=config, threads=1, seed=0, progress=False, **size.settings()) as ppo:
        act = partial(ppo.policy.episode().act, *Cycle(config).reset(seed=0))
        yield Contestant(lambda: ppo.learn(1).steps, act)


@contextmanager
def from_source(folder: Path, make: Maker) -> Iterator[Contestant]:
    """The same contestant, with the maskrl in this folder."""
    sys.path.insert(0, str(folder))
    with make() as contestant:
        assert Path(sys.modules["maskrl"].__path__[0]).parent == folder
        yield contestant


@contextmanager
def recurrent_ppo(size: Structure) -> Iterator[Contestant]:
    """sb3-contrib's, with an LSTM each for actor and critic. It cannot mask."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    config = {"structure": size}
    model = RecurrentPPO(
        "MultiInputLstmPolicy",
        DummyVecEnv([partial(Cycle, config)] * COPIES),
        n_steps=size.rollout_steps,
        batch_size=size.minibatch,
        n_epochs=EPOCHS,
        policy_kwargs={"net_arch": [size.width] * 2, "lstm_hidden_size": size.width},
        device="cpu",
        seed=0,
    )
    obs, _ = Cycle(config).reset(seed=0)
    _, state = model.predict(obs)
    yield Contestant(
        lambda: model.learn(COPIES * size.rollout_steps, reset_num_timesteps=False).num_timesteps,
        lambda: model.predict(obs, state, deterministic=True),
    )


@contextmanager
def limit(size: Structure) -> Iterator[Contestant]:
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    out = np.empty_like(matrix)
    products = count(1)

    def multiply() -> Any:
        np.matmul(matrix, matrix.copy(), out=out)
        return next(products) * _SIDE**3 / size.multiplications()

    yield Contestant(multiply)


@contextmanager
def playing(size: Structure, by_hand: bool) -> Iterator[Contestant]:
    """`evaluate`, or the same number of episodes by a loop over `act_batch` that checks nothing."""
    from maskrl import PPO, evaluate

    config = {"structure": size}
    policy = (
        PPO(Cycle, env_config=config, seed=0, progress=False, **size.settings()).learn(4096).policy
    )
    steps = count(step=EPISODES * structured_workloads.EPISODE_LENGTH)

    def play() -> int:
        if not by_hand:
            evaluate(policy, Cycle, env_config=config, episodes=EPISODES)
            return next(steps)
        envs = [Cycle(config) for _ in range(EPISODES)]
        results: Any = [env.reset(seed=seed) for seed, env in enumerate(envs)]
        for _ in range(structured_workloads.EPISODE_LENGTH):
            actions = policy.act_batch([x[0] for x in results], [x[-1] for x in results])
            results = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        return next(steps)

    yield Contestant(play)


def unpack(commit: str, folder: Path) -> Path:
    """Write a commit's source into the folder, and return where its package is."""
    root = Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def show(name: str, rates: dict[str, list[float]]) -> None:
    """Print the first contestant's rate, and its ratio to each other's with the range."""
    (_, ours), *others = rates.items()
    cells = [f"{statistics.median(ours):,.0f} a second"]
    for other, theirs in others:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        spread = f"{statistics.median(ratios):.3g} ({min(ratios):.3g}-{max(ratios):.3g})"
        cells.append(f"{spread} times {other}")
    print(f"{name}: {', '.join(cells)}", flush=True)


def main() -> None:
    names = [*STRUCTURES, *workloads.STANDARD, "vocabulary", "evaluate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--commit", default="08fc54b", help="the one to compare with")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least for one turn")
    arguments = parser.parse_args()
    run = partial(race, turns=arguments.turns, seconds=arguments.seconds)

    with tempfile.TemporaryDirectory() as folder:
        source = unpack(arguments.commit, Path(folder))

        def beside_commit(make: Maker) -> dict[str, Maker]:
            return {"maskrl": make, arguments.commit: partial(from_source, source, make)}

        for name in arguments.workloads:
            if name in workloads.STANDARD:
                makers = beside_commit(partial(contestants.maskrl, workloads.STANDARD[name]))
                show(name, run(makers, time_training))
            elif name in STRUCTURES:
                size = STRUCTURES[name]
                makers = beside_commit(partial(maskrl, size))
                if size.kind == "memory":
                    makers["RecurrentPPO"] = partial(recurrent_ppo, size)
                show(name, run(makers | {"the limit": partial(limit, size)}, time_training))
            elif name == "vocabulary":
                sizes = [replace(STANDARD["sentence"], vocabulary=x) for x in (100_000, 10_000)]
                makers = {f"{x.vocabulary:,} words": partial(maskrl, x) for x in sizes}
                show("100,000 words", run(makers, time_training))
            else:
                size = STANDARD["candidates"]
                makers = beside_commit(partial(playing, size, False))
                makers["a loop over act_batch"] = partial(playing, size, True)
                show(name, run(makers, time_training))
                continue
            if name not in structured_workloads.OTHERS:
                show("  one act call", run(makers, time_acting))


if __name__ == "__main__":
    main()
