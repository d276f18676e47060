"""`maskrl train`."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from maskrl.cli.common import reporting, shared_options, with_code
from maskrl.cli.values import pairs_of, read_config, sizes_of, value_of
from maskrl.errors import SettingsError
from maskrl.learn.settings import PPOSettings, kind_of, unknown_setting
from maskrl.spec.arguments import whole_number

if TYPE_CHECKING:
    from maskrl.learn.ppo import PPO


def _option(setting: Field) -> Callable[..., Any]:
    flag, kind, text = setting.name.replace("_", "-"), kind_of(setting), setting.metadata["help"]
    if setting.default is not None:
        text += f" Default: {setting.default}."
    if kind is bool:
        return click.option(f"--{flag}/--no-{flag}", help=text)
    if get_origin(kind) is Literal or kind is str:
        choice = click.Choice(get_args(kind)) if get_args(kind) else str
        return click.option(f"--{flag}", type=choice, help=text)
    if get_origin(kind) is tuple:
        return click.option(f"--{flag}", type=sizes_of, metavar="N,N", help=text)
    metavar = {int: "N", float: "X"}.get(kind, "VALUE")
    return click.option(f"--{flag}", type=value_of, metavar=metavar, help=text)


def _setting_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for setting in reversed(fields(PPOSettings)):
        command = _option(setting)(command)
    return command


@click.command()
@click.argument("names", nargs=-1, metavar="ENV")
@click.option("--steps", type=value_of, metavar="N", help="Decisions to train for.")
@click.option("--out", metavar="DIR", help="The folder for checkpoints and metrics.jsonl.")
@click.option("--resume", is_flag=True, help="Continue the run in DIR.")
@click.option(
    "--config", type=Path, metavar="FILE", help="Settings as TOML, YAML or JSON. Flags win."
)
@click.option("--seed", type=int, metavar="N", help="Default: drawn at random, and recorded.")
@click.option("--eval-env", metavar="ENV", help="Evaluate here, and keep the best in DIR/best.")
@click.option(
    "--eval-opponent",
    metavar="PLAYER",
    help="A folder, random, or module:name. Default: random in a zero-sum game.",
)
@click.option("--progress/--no-progress", help="Default: shown.")
@shared_options
@_setting_options
def train(
    names: tuple[str, ...], resume: bool, config: Path | None, as_json: bool, **flags: Any
) -> None:
    """Train a policy with PPO.

    \b
    maskrl train Taxi-v4 --steps 500000 --out runs/taxi
    maskrl train --resume runs/taxi                  finishes an interrupted run
    maskrl train --resume runs/taxi --steps 100000   adds that many steps
    """
    with reporting(as_json) as report:
        values = _merged(flags, config)
        env, out = _env_and_folder(list(names), values, resume)
        steps = values.pop("steps", None)
        steps = None if steps is None else whole_number("--steps", steps, 1)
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


def _merged(flags: dict[str, Any], config: Path | None) -> dict[str, Any]:
    """The file's values, overridden by the flags that were given."""
    values = {} if config is None else read_config(config)
    for name in values.keys() - flags.keys():
        raise unknown_setting(name, list(flags)).at(str(config))
    source = click.get_current_context().get_parameter_source
    given = {name: x for name, x in flags.items() if source(name) is ParameterSource.COMMANDLINE}
    if "env_config" in given:
        from_file = values.get("env_config")
        from_file = from_file if isinstance(from_file, dict) else {}
        given["env_config"] = from_file | pairs_of("--env-config", given["env_config"])
    return values | given


def _env_and_folder(names: list[str], values: dict[str, Any], resume: bool) -> tuple[Any, str]:
    env, out = values.pop("env", None), values.pop("out", None)
    if resume and names and (out is None or len(names) > 1):
        out = names.pop(0 if Path(names[0]).is_dir() else -1)
    if len(names) > 1:
        raise SettingsError(f"Expected one environment, but got {' '.join(names)}.")
    env = names[0] if names else env
    if out is None or (env is None and not resume):
        usage = "--resume DIR" if resume else "ENV --steps N --out DIR"
        raise SettingsError(f"{'DIR' if out is None else 'ENV'} is missing: maskrl train {usage}")
    return env, str(out)


def _started(env: Any, out: str, steps: int | None, values: dict[str, Any]) -> tuple["PPO", int]:
    if steps is None:
        raise SettingsError("--steps is missing. Say how long to train, such as --steps 500000.")
    from maskrl.learn.ppo import PPO

    return PPO(env, out=out, **{"total_steps": steps, **values}), steps


def _resumed(env: Any, out: str, steps: int | None, values: dict[str, Any]) -> tuple["PPO", int]:
    """An interrupted run is finished, also if its command is repeated. Otherwise --steps adds."""
    from maskrl.learn.ppo import PPO
    from maskrl.policy import store

    folder = Path(out).expanduser()
    saved = store.read_document(folder, "run")
    with store.understanding(folder, "run"):
        done, planned = saved["counts"]["steps"], saved["settings"]["total_steps"] or 0
    if planned > done and steps in (None, planned):
        steps = planned - done
    elif steps is None:
        raise SettingsError(f"{out} has finished its {done:,} steps. Add more with --steps N.")
    return PPO.resume(out, env, **{"total_steps": max(planned, done + steps), **values}), steps
