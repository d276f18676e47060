"""`maskrl train`: learns a policy in an environment."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

import maskrl
from maskrl.algorithms.alphazero.settings import AlphaZeroSettings
from maskrl.algorithms.ppo.settings import PPOSettings
from maskrl.algorithms.q_learning.settings import DQNSettings
from maskrl.cli.common import command_output, parse_flags, runs_among, shared_options
from maskrl.cli.settings import merge_config, setting_options, take_algorithm, trainer_options
from maskrl.cli.values import parse_value
from maskrl.errors import SettingsError, say
from maskrl.validation import whole_number

ALGORITHMS = {"PPO": PPOSettings, "DQN": DQNSettings, "AlphaZero": AlphaZeroSettings}
FINE_TUNING_STEPS = 200_000


@click.command()
@click.argument("names", nargs=-1, metavar="ENV")
@click.option("--steps", type=parse_value, metavar="N", help="Decisions to train for.")
@click.option(
    "--resume", is_flag=True, help="Continue the run in the folder that follows, or in --out."
)
@click.option("--workers", type=int, metavar="N", help="Processes that collect. Default: none.")
@click.option(
    "--pool-player",
    "pool_players",
    multiple=True,
    metavar="PLAYER",
    help="With --self-play: module:name or random, to meet as well. Repeatable.",
)
@trainer_options
@shared_options()
@setting_options(ALGORITHMS)
def train(
    names: tuple[str, ...], resume: bool, config: Path | None, as_json: bool, **flags: Any
) -> None:
    """Train a policy in an environment.

    \b
    maskrl train Taxi-v4 --steps 500000 --out runs/taxi
    maskrl train Taxi-v4 --algorithm dqn --steps 100000 --out runs/taxi
    maskrl train --resume runs/taxi                  finishes an interrupted run
    maskrl train --resume runs/taxi --steps 100000   adds that many steps
    maskrl train Taxi-v4 --init runs/clone           fine-tunes, by default for 200,000 steps
                                                     into runs/clone-ppo
    """
    with command_output(as_json) as report:
        values = merge_config(flags, config, resume)
        if "init" in values:
            algorithm = str(values.get("algorithm") or "ppo")
            values = _fine_tuning_defaults(Path(str(values["init"])), algorithm) | values
        positional = list(names)
        run = _take_run_to_copy(positional) if resume and flags["out"] else None
        env, out = _env_and_folder(positional, values, resume)
        run = run or out
        algorithm = take_algorithm(values, ALGORITHMS, run if resume else None)
        steps = values.pop("steps", None)
        if steps is not None:
            steps = whole_number("--steps", steps, 1)
        has_workers = values.get("workers") or values.get("cluster")
        if has_workers and values.get("progress", True):
            say("starting the workers.")
        open_run = partial(_resumed, run) if resume else _started
        trainer, steps = open_run(algorithm, env, out, steps, parse_flags(values))
        with closing(trainer):
            trainer.learn(steps)
        result = {
            "out": out,
            "steps": trainer.steps,
            "seed": trainer.seed,
            "metrics": trainer.metrics,
        }
        report(result, f"Saved {trainer.steps:,} steps in {out}")


def _fine_tuning_defaults(init: Path, algorithm: str) -> dict[str, Any]:
    """Return the steps, and a folder beside that of `--init`."""
    named = init.resolve() if init.name in ("", "..") else init
    return {"steps": FINE_TUNING_STEPS, "out": f"{named}-{algorithm.lower()}"}


def _take_run_to_copy(names: list[str]) -> str | None:
    """Take from the positional arguments a run that is to go on in the folder of --out."""
    runs = runs_among(names)
    if not runs:
        return None
    names.remove(runs[0])
    return runs[0]


def _env_and_folder(names: list[str], values: dict[str, Any], resume: bool) -> tuple[Any, str]:
    """Take these two out of `values`, or from the positional arguments."""
    env = values.pop("env", None)
    out = values.pop("out", None)
    if resume and names and (out is None or len(names) > 1):
        out = names.pop(0 if Path(names[0]).is_dir() else -1)
    if len(names) > 1:
        raise SettingsError(f"Expected one environment, but got {' '.join(names)}.")
    if names:
        env = names[0]

    if resume and out is None:
        raise SettingsError("DIR is missing: maskrl train --resume DIR")
    if not resume and (env is None or out is None):
        missing = "ENV" if out else "--out"
        raise SettingsError(f"{missing} is missing: maskrl train ENV --steps N --out DIR")
    return env, str(out)


def _started(
    algorithm: str, env: Any, out: str, steps: int | None, values: dict[str, Any]
) -> tuple[Any, int]:
    """Return a new trainer, and the steps to train for."""
    if steps is None:
        raise SettingsError("--steps is missing. Say how long to train, such as --steps 500000.")
    return getattr(maskrl, algorithm)(env, out=out, **{"total_steps": steps, **values}), steps


def _resumed(
    run: str, algorithm: str, env: Any, out: str, steps: int | None, values: dict[str, Any]
) -> tuple[Any, int]:
    """Return the resumed trainer, and the steps to train for.

    An interrupted run is finished, also if its command is repeated. Otherwise --steps adds.
    """
    from maskrl.training.saved_run import SavedRun

    saved = SavedRun(run, algorithm)
    done = saved.steps
    with saved.reading():
        planned = saved.document["settings"]["total_steps"] or 0
    if planned > done and steps in (None, planned):
        steps = planned - done
    elif steps is None:
        raise SettingsError(f"{run} has finished its {done:,} steps. Add more with --steps N.")
    values = {"total_steps": max(planned, done + steps), **values}
    return getattr(maskrl, algorithm).resume(run, env, out=out, **values), steps
