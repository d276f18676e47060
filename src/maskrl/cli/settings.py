"""Settings as flags, and merged with a config file."""

from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource

from maskrl.cli.values import parse_pairs, parse_sizes, parse_value
from maskrl.errors import SettingsError
from maskrl.interop.config_files import read_config
from maskrl.training.setting_fields import kind_of, unknown_setting
from maskrl.training.settings import Settings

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


def declaring_options(*names: str) -> Callable[..., Any]:
    """Make a decorator that adds a flag for each of these of the trainers' settings."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for setting in reversed([x for x in fields(Settings) if x.name in names]):
            command = _option(setting)(command)
        return command

    return decorate


playing_options = declaring_options("on_empty_mask", "binary_mask", "order", "joint_mask")
"""The settings that say what is legal, for a command that does not train."""


def trainer_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags for the arguments that every trainer takes."""
    for option in reversed(_TRAINER_OPTIONS):
        command = option(command)
    return command


def setting_options(settings: type[Settings]) -> Callable[..., Any]:
    """Make a decorator that adds a flag for each of these settings."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for setting in reversed(fields(settings)):
            command = _option(setting)(command)
        return command

    return decorate


def merge_config(flags: dict[str, Any], config: Path | None, resume: bool) -> dict[str, Any]:
    """Return a trainer's values: the config file's, overridden by the flags that were given."""
    values = {} if config is None else read_config(config)
    unknown = [name for name in values if name not in flags]
    if unknown:
        raise unknown_setting(unknown[0], list(flags))._at(str(config))

    source = click.get_current_context().get_parameter_source
    given = {name: x for name, x in flags.items() if source(name) is ParameterSource.COMMANDLINE}
    if "env_config" in given:
        from_file = values.get("env_config")
        from_file = from_file if isinstance(from_file, dict) else {}
        given["env_config"] = from_file | parse_pairs("--env-config", given["env_config"])
    values |= given
    if resume and "init" in values:
        raise SettingsError("--init starts a new run, and --resume continues one. Give one.")
    return values


def _option(setting: Field) -> Callable[..., Any]:
    flag = setting.name.replace("_", "-")
    kind = kind_of(setting)
    text = setting.metadata["help"]
    if setting.default is not None:
        text += f" Default: {setting.default}."
    if kind is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text)
    if get_origin(kind) is Literal or kind is str:
        choice = click.Choice(get_args(kind)) if get_args(kind) else str
        return click.option(f"--{flag}", type=choice, help=text)
    if get_origin(kind) is tuple:
        return click.option(f"--{flag}", type=parse_sizes, metavar="N,N", help=text)
    metavar = {int: "N", float: "X"}.get(kind, "VALUE")
    return click.option(f"--{flag}", type=parse_value, metavar=metavar, help=text)
