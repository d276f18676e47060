"""`maskrl train`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskrl.cli.common import reporting, shared_options, with_code
from maskrl.cli.settings import merged, setting_options, trainer_options
from maskrl.cli.values import value_of
from maskrl.errors import SettingsError, say
from maskrl.learn.settings import PPOSettings
from maskrl.validation import whole_number

if TYPE_CHECKING:
    from maskrl.learn.ppo import PPO

FINE_TUNING_STEPS = 200_000


@click.command()
@click.argument("names", nargs=-1, metavar="ENV")
@click.option("--steps", type=value_of, metavar="N", help="Decisions to train for.")
@click.option("--resume", is_flag=True, help="Continue the run in DIR.")
@click.option("--workers", type=int, metavar="N", help="Processes that collect. Default: none.")
@click.option("--cluster", metavar="ADDRESS", help="auto, or a Ray cluster to run the workers on.")
@trainer_options
@shared_options()
@setting_options(PPOSettings)
def train(
    names: tuple[str, ...], resume: bool, config: Path | None, as_json: bool, **flags: Any
) -> None:
    """Train a policy with PPO.

    \b
    maskrl train Taxi-v4 --steps 500000 --out runs/taxi
    maskrl train --resume runs/taxi                  finishes an interrupted run
    maskrl train --resume runs/taxi --steps 100000   adds that many steps
    maskrl train Taxi-v4 --init runs/clone           fine-tunes, by default for 200,000 steps
                                                     into runs/clone-ppo
    """
    with reporting(as_json) as report:
        values = merged(flags, config)
        if "init" in values and resume:
            raise SettingsError("--init starts a new run, and --resume continues one. Give one.")
        if "init" in values:
            init = Path(str(values["init"]))
            beside = f"{init.resolve() if init.name in ('', '..') else init}-ppo"
            values = {"steps": FINE_TUNING_STEPS, "out": beside} | values
        env, out = _env_and_folder(list(names), values, resume)
        steps = values.pop("steps", None)
        steps = None if steps is None else whole_number("--steps", steps, 1)
        if (values.get("workers") or values.get("cluster")) and values.get("progress", True):
            say("starting the workers.")
        trainer, steps = (_resumed if resume else _started)(env, out, steps, with_code(values))
        with closing(trainer):
            trainer.learn(steps)
        result = {
            "out": out,
            "steps": trainer.steps,
            "seed": trainer.seed,
            "metrics": trainer.metrics,
        }
        report(result, f"Saved {trainer.steps:,} steps in {out}")


def _env_and_folder(names: list[str], values: dict[str, Any], resume: bool) -> tuple[Any, str]:
    env, out = values.pop("env", None), values.pop("out", None)
    if resume and names and (out is None or len(names) > 1):
        out = names.pop(0 if Path(names[0]).is_dir() else -1)
    if len(names) > 1:
        raise SettingsError(f"Expected one environment, but got {' '.join(names)}.")
    env = names[0] if names else env
    if out is None or (env is None and not resume):
        usage = "--resume DIR" if resume else "ENV --steps N --out DIR"
        raise SettingsError(
            f"{'ENV' if out else 'DIR' if resume else '--out'} is missing: maskrl train {usage}"
        )
    return env, str(out)


def _started(env: Any, out: str, steps: int | None, values: dict[str, Any]) -> tuple["PPO", int]:
    if steps is None:
        raise SettingsError("--steps is missing. Say how long to train, such as --steps 500000.")
    from maskrl.learn.ppo import PPO

    return PPO(env, out=out, **{"total_steps": steps, **values}), steps


def _resumed(env: Any, out: str, steps: int | None, values: dict[str, Any]) -> tuple["PPO", int]:
    """An interrupted run is finished, also if its command is repeated. Otherwise --steps adds."""
    from maskrl.learn.ppo import PPO
    from maskrl.learn.run import check_resumable
    from maskrl.policy import checkpoint

    folder = Path(out).expanduser()
    saved = checkpoint.read_document(folder, "run")
    with checkpoint.reporting_damage(folder, "run"):
        check_resumable(saved)
        done, planned = saved["counts"]["steps"], saved["settings"]["total_steps"] or 0
    if planned > done and steps in (None, planned):
        steps = planned - done
    elif steps is None:
        raise SettingsError(f"{out} has finished its {done:,} steps. Add more with --steps N.")
    return PPO.resume(out, env, **{"total_steps": max(planned, done + steps), **values}), steps
