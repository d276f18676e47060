"""Settings as flags, and merged with a config file."""

from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from maskrl.cli.values import pairs_of, sizes_of, value_of
from maskrl.interop.config_files import read_config
from maskrl.learn.setting_fields import kind_of, unknown_setting
from maskrl.learn.settings import Settings

_TRAINER_OPTIONS = [
    click.option("--out", metavar="DIR", help="The folder for checkpoints and metrics.jsonl."),
    click.option("--init", metavar="DIR", help="A trained policy to start from."),
    click.option(
        "--config", type=Path, metavar="FILE", help="Settings as TOML, YAML or JSON. Flags win."
    ),
    click.option("--seed", type=int, metavar="N", help="Default: drawn at random, and recorded."),
    click.option("--eval-env", metavar="ENV", help="Evaluate here, and keep the best in DIR/best."),
    click.option(
        "--eval-opponent",
        metavar="PLAYER",
        help="A folder, random, or module:name. Default for PPO: random in a zero-sum game.",
    ),
    click.option("--progress/--no-progress", help="Default: shown."),
]


def playing_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The settings that say what is legal, for commands that do not train."""
    names = "on_empty_mask", "binary_mask", "order", "joint_mask"
    for setting in reversed([x for x in fields(Settings) if x.name in names]):
        command = _option(setting)(command)
    return command


def trainer_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_TRAINER_OPTIONS):
        command = option(command)
    return command


def setting_options(settings: type[Settings]) -> Callable[..., Any]:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for setting in reversed(fields(settings)):
            command = _option(setting)(command)
        return command

    return decorate


def merged(flags: dict[str, Any], config: Path | None) -> dict[str, Any]:
    """The file's values, overridden by the flags that were given."""
    values = {} if config is None else read_config(config)
    for name in values.keys() - flags.keys():
        raise unknown_setting(name, list(flags))._at(str(config))
    source = click.get_current_context().get_parameter_source
    given = {name: x for name, x in flags.items() if source(name) is ParameterSource.COMMANDLINE}
    if "env_config" in given:
        from_file = values.get("env_config")
        from_file = from_file if isinstance(from_file, dict) else {}
        given["env_config"] = from_file | pairs_of("--env-config", given["env_config"])
    return values | given


def _option(setting: Field) -> Callable[..., Any]:
    flag, kind, text = setting.name.replace("_", "-"), kind_of(setting), setting.metadata["help"]
    if setting.default is not None:
        text += f" Default: {setting.default}."
    if kind is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text)
    if get_origin(kind) is Literal or kind is str:
        choice = click.Choice(get_args(kind)) if get_args(kind) else str
        return click.option(f"--{flag}", type=choice, help=text)
    if get_origin(kind) is tuple:
        return click.option(f"--{flag}", type=sizes_of, metavar="N,N", help=text)
    metavar = {int: "N", float: "X"}.get(kind, "VALUE")
    return click.option(f"--{flag}", type=value_of, metavar=metavar, help=text)
