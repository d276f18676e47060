"""What the commands share: the flags that name code, and how results and mistakes come out."""

import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from maskrl.cli.values import pairs_of, value_of
from maskrl.errors import MaskRLError, say

INTERRUPTED = 130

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
}
FOR_PLAYING = [name for name in _OPTIONS if name not in ("column", "skip-bad")]
FOR_READING = ["env", "env-config", "mask", "column", "skip-bad", "json"]


def shared_options(names: Sequence[str] = FOR_PLAYING) -> Callable[..., Any]:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(names):
            command = _OPTIONS[name](command)
        return command

    return decorate


def with_code(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, with the code that they name as "module:Name" imported."""
    from maskrl.envs.importing import import_object
    from maskrl.spec.rules import as_rules

    def all_named(names: Any) -> list[Any]:
        return [
            import_object(str(x)) for x in (names if isinstance(names, list | tuple) else [names])
        ]

    values = dict(values)
    if "encoder" in values:
        values["encoder"] = import_object(str(values["encoder"]))
    if "callbacks" in values:
        values["callbacks"] = all_named(values["callbacks"])
    if "rule" in values:
        found = [x() if isinstance(x, type) else x for x in all_named(values["rule"])]
        values["rule"] = [rule for x in found for rule in as_rules(x)]
    if ":" in (mask := str(values.get("mask"))) and not mask.startswith(("list:", "obs.", "info.")):
        values["mask"] = import_object(mask)
    if isinstance(policies := values.get("policies"), str):
        parsed = value_of(policies)
        if "=" in policies and not isinstance(parsed, dict):
            parsed = pairs_of("--policies", tuple(policies.split(",")))
        values["policies"] = (
            parsed
            if isinstance(parsed, dict)
            else import_object(policies)
            if ":" in policies
            else policies
        )
    if "frozen" in values:
        given = values["frozen"]
        players = given if isinstance(given, dict) else pairs_of("--frozen", given)
        values["frozen"] = {name: player_of(str(who)) for name, who in players.items()}
    if isinstance(columns := values.get("columns"), list | tuple):
        pairs = [str(text).partition("=") for text in columns]
        values["columns"] = {
            role: name.split(",") if "," in name else name for role, _, name in pairs
        }
    for name in values.keys() & {"opponent", "eval_opponent", "baseline"}:
        values[name] = player_of(str(values[name]))
    return values


def player_of(text: str) -> Any:
    """A controller as "module:name"; a folder or "random" stays as it is."""
    from maskrl.envs.importing import import_object

    if ":" not in text or Path(text).expanduser().exists():
        return text
    return found() if isinstance(found := import_object(text), type) else found


@contextmanager
def reporting(as_json: bool) -> Iterator[Callable[[Mapping[str, Any], str], None]]:
    """Yields a function that prints the result. A user's mistake becomes one message."""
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
        except (MaskRLError, KeyboardInterrupt) as error:
            is_mistake = isinstance(error, MaskRLError)
            headline = f"{_public_name(error)}: {error}" if is_mistake else "Interrupted."
            # Closing environments after Ctrl-C can raise it again, hiding the first one's notes.
            notes = [x for one in (error.__context__, error) for x in getattr(one, "__notes__", [])]
            click.echo("\n".join([headline, *notes]), err=True)
            sys.exit(1 if is_mistake else INTERRUPTED)


def _public_name(error: BaseException) -> str:
    return next(x.__name__ for x in type(error).__mro__ if x.__module__ == MaskRLError.__module__)
