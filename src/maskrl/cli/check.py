"""`maskrl check`: looks for faults in an environment by playing legal actions in it."""

import sys
from dataclasses import asdict
from typing import Any

import click

from maskrl.cli.common import command_output, parse_flags, passed_flags, shared_options
from maskrl.cli.settings import declaring_options, playing_options
from maskrl.cli.values import env_config_of
from maskrl.spec.structure import DECLARATIONS


@click.command()
@click.argument("name", metavar="ENV")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Default: 0.")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="The most. Default: 20,000.")
@click.option("--seconds", type=float, metavar="X", help="The most. Default: 3.")
@playing_options
@declaring_options(*DECLARATIONS, "candidates_part")
@shared_options(["env-config", "mask", "rule", "json"])
def check(name: str, env_config: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Play legal actions in an environment, and say what is wrong. Exits with 1 if anything is."""
    with command_output(as_json) as report:
        from maskrl.diagnostics.env_checker import check_env

        values = parse_flags(passed_flags(flags))
        result = check_env(name, env_config=env_config_of(env_config), **values)
        report(asdict(result), str(result))
    sys.exit(1 if result.problems else 0)
