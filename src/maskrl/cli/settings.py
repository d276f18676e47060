"""Settings as flags, and merged with a config file."""

from collections import defaultdict
from collections.abc import Callable, Mapping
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

Algorithms = Mapping[str, type[Settings]]
"""The settings of a command's algorithms, by their public names. The first is its default."""

_TRAINER_OPTIONS = [
    click.option("--out", metavar="DIR", help="The folder for checkpoints and metrics.jsonl."),
    click.option("--init", metavar="DIR", help="A trained policy to start from."),
    click.option(
        "--config", type=Path, metavar="FILE", help="Settings as TOML, YAML or JSON. Flags win."
    ),
    click.option("--seed", type=int, metavar="N", help="Default: drawn at random, and recorded."),
    click.option(
        "--learners", type=int, metavar="N", help="Processes that share each update. Default: 1."
    ),
    click.option(
        "--cluster", metavar="ADDRESS", help="auto, or a Ray cluster for the workers and learners."
    ),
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
            command = _option(setting, _help(setting))(command)
        return command

    return decorate


playing_options = declaring_options("on_empty_mask", "binary_mask", "order", "joint_mask")
"""The settings that say what is legal, for a command that does not train."""


def trainer_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags for the arguments that every trainer takes."""
    for option in reversed(_TRAINER_OPTIONS):
        command = option(command)
    return command


def setting_options(algorithms: Algorithms) -> Callable[..., Any]:
    """Make a decorator that adds --algorithm, and a flag for each setting of any of these."""
    names = [name.lower() for name in algorithms]
    choice = click.Choice(names, case_sensitive=False)
    options = [click.option("--algorithm", type=choice, help=f"Default: {names[0]}.")]
    by_name: dict[str, dict[str, Field]] = defaultdict(dict)
    for algorithm, settings in algorithms.items():
        for setting in fields(settings):
            by_name[setting.name][algorithm] = setting
    for of_each in by_name.values():
        text = _help_for_each(of_each, is_in_all=len(of_each) == len(algorithms))
        options.append(_option(next(iter(of_each.values())), text))

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def take_algorithm(values: dict[str, Any], algorithms: Algorithms, run: str | None = None) -> str:
    """Take the algorithm out of `values`, and refuse the settings that only the others have.

    A `run` that is resumed has its own.
    """
    from maskrl.policy import checkpoint

    names = {name.lower(): name for name in algorithms}
    wanted = values.pop("algorithm", None)
    if wanted is None and run is not None:
        of_run = checkpoint.read_document(Path(run).expanduser(), "run").get("algorithm")
        wanted = of_run if str(of_run).lower() in names else None
    algorithm = names.get(str(wanted or next(iter(names))).lower())
    if algorithm is None:
        raise SettingsError(f"algorithm is {wanted!r}. Give one of {', '.join(names)}.")

    own = {setting.name for setting in fields(algorithms[algorithm])}
    for other, settings in algorithms.items():
        for setting in fields(settings):
            if setting.name in values and setting.name not in own:
                raise SettingsError(
                    f"{setting.name} is a setting of {other}, and this is a run of {algorithm}. "
                    f"Leave it out, or start one with --algorithm {other.lower()}."
                )
    return algorithm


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


def _help(setting: Field) -> str:
    default = "" if setting.default is None else f" Default: {setting.default}."
    return setting.metadata["help"] + default


def _help_for_each(by_algorithm: dict[str, Field], is_in_all: bool) -> str:
    """Name the algorithms only where they differ."""
    algorithms_by_text = defaultdict(list)
    for algorithm, setting in by_algorithm.items():
        algorithms_by_text[_help(setting)].append(algorithm)
    if is_in_all and len(algorithms_by_text) == 1:
        return next(iter(algorithms_by_text))
    return " ".join(f"{', '.join(names)}: {text}" for text, names in algorithms_by_text.items())


def _option(setting: Field, text: str) -> Callable[..., Any]:
    flag = setting.name.replace("_", "-")
    kind = kind_of(setting)
    if kind is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text)
    if get_origin(kind) is Literal or kind is str:
        choice = click.Choice(get_args(kind)) if get_args(kind) else str
        return click.option(f"--{flag}", type=choice, help=text)
    if get_origin(kind) is tuple:
        return click.option(f"--{flag}", type=parse_sizes, metavar="N,N", help=text)
    metavar = {int: "N", float: "X"}.get(kind, "VALUE")
    return click.option(f"--{flag}", type=parse_value, metavar=metavar, help=text)
