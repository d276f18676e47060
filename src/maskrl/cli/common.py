"""What the commands share: the flags that name code, and how results and mistakes come out."""

import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from maskrl.cli.values import parse_pairs, parse_value
from maskrl.errors import MaskRLError, say

_EXIT_INTERRUPTED = 130
"""The exit code after Ctrl-C: 128 plus the number of SIGINT, as shells have it."""

_OPTIONS = {
    "env": click.option(
        "--env", metavar="ENV", help="The environment: an id, module:Name or file.py:Name."
    ),
    "env-config": click.option(
        "--env-config",
        multiple=True,
        metavar="KEY=VALUE",
        help="For the environment's constructor. Repeat it, or give a JSON object.",
    ),
    "mask": click.option(
        "--mask",
        metavar="WHERE",
        help="obs.KEY, info.KEY or env.NAME, any of these after list:, tail, none, or a function "
        "as module:name. Default: detected.",
    ),
    "encoder": click.option(
        "--encoder", metavar="MODULE:NAME", help="A torch.nn.Module or a factory of one."
    ),
    "network": click.option(
        "--network", metavar="MODULE:NAME", help="The same, for a module that gives the logits."
    ),
    "callback": click.option(
        "--callback",
        "callbacks",
        multiple=True,
        metavar="MODULE:NAME",
        help="A callback. Repeatable.",
    ),
    "rule": click.option(
        "--rule", multiple=True, metavar="MODULE:NAME", help="A rule, or a list of them."
    ),
    "policies": click.option(
        "--policies",
        metavar="NAME",
        help="Which policy each agent follows: one name for all, {agent} for one each, "
        "AGENT=NAME,AGENT=NAME, or a function as module:name.",
    ),
    "frozen": click.option(
        "--frozen",
        multiple=True,
        metavar="NAME=PLAYER",
        help="A player that does not learn: a folder, random, or module:name. Repeatable.",
    ),
    "device": click.option(
        "--device", metavar="DEVICE", help="Where the networks run. Default: cpu."
    ),
    "vec-normalize": click.option(
        "--vec-normalize",
        metavar="FILE",
        help="For a Stable-Baselines3 zip: VecNormalize's pickle, or none. Default: beside it.",
    ),
    "json": click.option("--json", "as_json", is_flag=True, help="Print only the result, as JSON."),
    "column": click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="ROLE=NAME",
        help="A log's column for obs, action, reward, mask and so on. Repeatable.",
    ),
    "skip-bad": click.option(
        "--skip-bad", is_flag=True, help="Leave out bad rows, and count them."
    ),
    "normalized-actions": click.option(
        "--normalized-actions/--no-normalized-actions",
        default=None,
        help="Whether Box actions were logged from -1 to 1. Default: if RLlib's sampler did.",
    ),
}
"""The options that several commands have, by the name of their flag."""
_ABOUT_LOGS = ("column", "skip-bad", "normalized-actions")
FOR_PLAYING = [name for name in _OPTIONS if name not in (*_ABOUT_LOGS, "vec-normalize")]
"""The shared options of a command that plays in an environment."""
FOR_READING = ["env", "env-config", "mask", *_ABOUT_LOGS, "json"]
"""The shared options of a command that reads logs."""


def shared_options(names: Sequence[str] = FOR_PLAYING) -> Callable[..., Any]:
    """Return a decorator that gives a command these options, in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(names):
            command = _OPTIONS[name](command)
        return command

    return decorate


def passed_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the flags that were not passed. Click gives None for those, or () if they repeat."""
    return {name: value for name, value in flags.items() if value is not None and value != ()}


def parse_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn flags' values into the library's arguments, importing what they name as module:name."""
    parsers: dict[str, Callable[[Any], Any]] = {
        "encoder": _import,
        "network": _import,
        "callbacks": _import_each,
        "rule": _parse_rules,
        "mask": _parse_mask,
        "policies": _parse_policies,
        "frozen": _parse_frozen,
        "columns": _parse_columns,
        "opponent": parse_player,
        "eval_opponent": parse_player,
        "baseline": parse_player,
        "pool_players": lambda names: list(map(parse_player, names)),
    }
    arguments = dict(values)
    for name, parse in parsers.items():
        if name in arguments:
            arguments[name] = parse(arguments[name])
    return arguments


def parse_player(value: Any) -> Any:
    """Import a controller named as module:name. A folder or "random" stays text."""
    text = str(value)
    if ":" not in text or Path(text).expanduser().exists():
        return text
    return _instance_of(_import(text))


def _import(name: Any) -> Any:
    from maskrl.envs.importing import import_object

    return import_object(str(name))


def _import_each(names: Any) -> list[Any]:
    """Import a list of names, or the single one that a config file may have in its place."""
    if not isinstance(names, list | tuple):
        names = [names]
    return [_import(name) for name in names]


def _instance_of(imported: Any) -> Any:
    return imported() if isinstance(imported, type) else imported


def _parse_rules(names: Any) -> list[Any]:
    """Import rules. Each name may stand for a rule, a rule's class or a list of rules."""
    from maskrl.spec.rules import as_rules

    imported = [_instance_of(x) for x in _import_each(names)]
    return [rule for rules in imported for rule in as_rules(rules)]


def _parse_mask(value: Any) -> Any:
    """Import a mask function. A place such as "obs.KEY" stays text, even with a colon in it."""
    text = str(value)
    is_function = ":" in text and not text.startswith(("list:", "obs.", "info."))
    return _import(text) if is_function else value


def _parse_policies(value: Any) -> Any:
    """Parse a JSON object, AGENT=NAME pairs or a function's name. One policy's name stays text."""
    if not isinstance(value, str):
        return value
    literal = parse_value(value)
    if isinstance(literal, dict):
        return literal
    if "=" in value:
        return parse_pairs("--policies", tuple(value.split(",")))
    if ":" in value:
        return _import(value)
    return value


def _parse_frozen(value: Any) -> dict[str, Any]:
    """Parse players by name, from NAME=PLAYER texts or a config file's dict."""
    players = value if isinstance(value, dict) else parse_pairs("--frozen", value)
    return {name: parse_player(player) for name, player in players.items()}


def _parse_columns(value: Any) -> Any:
    """Parse ROLE=NAME and ROLE=NAME,NAME texts. A config file's dict stays as it is."""
    if not isinstance(value, list | tuple):
        return value
    columns: dict[str, str | list[str]] = {}
    for text in value:
        role, _, names = str(text).partition("=")
        columns[role] = names.split(",") if "," in names else names
    return columns


@contextmanager
def command_output(as_json: bool) -> Iterator[Callable[[Mapping[str, Any], str], None]]:
    """Run a command's body, and yield the function that prints its result as JSON or as text.

    A user's mistake or Ctrl-C becomes one message and an exit code. With `as_json`, whatever else
    is printed goes to standard error.
    """
    stdout = sys.stdout

    def report(result: Mapping[str, Any], text: str) -> None:
        click.echo(json.dumps(result, allow_nan=False) if as_json else text, file=stdout)

    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # As `python -m` has it, for "module:Name".
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))
        try:
            yield report
        except MaskRLError as error:
            _print_error(f"{_public_class_name(error)}: {error}", error)
            sys.exit(1)
        except KeyboardInterrupt as interrupt:
            _print_error("Interrupted.", interrupt)
            sys.exit(_EXIT_INTERRUPTED)


def _print_error(headline: str, error: BaseException) -> None:
    # Closing environments after Ctrl-C can raise it again, hiding the first one's notes.
    earlier_notes = getattr(error.__context__, "__notes__", [])
    notes = getattr(error, "__notes__", [])
    click.echo("\n".join([headline, *earlier_notes, *notes]), err=True)


def _public_class_name(error: MaskRLError) -> str:
    """Return the name of the nearest class of the error that `maskrl.errors` defines."""
    return next(x.__name__ for x in type(error).__mro__ if x.__module__ == MaskRLError.__module__)


def runs_among(names: Sequence[str]) -> list[str]:
    """Return those of a command's positional arguments that are the folders of runs."""
    return [name for name in names if (Path(name).expanduser() / "run.json").is_file()]
