"""`maskrl check` and `maskrl replay`."""

import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import reporting, shared_options, with_code
from maskrl.cli.settings import playing_options
from maskrl.cli.values import pairs_of
from maskrl.errors import EnvError


@click.command()
@click.argument("name", metavar="ENV")
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Default: 0.")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="The most. Default: 20,000.")
@click.option("--seconds", type=float, metavar="X", help="The most. Default: 3.")
@playing_options
@shared_options(["env-config", "mask", "rule", "json"])
def check(name: str, env_config: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Play legal actions in an environment, and say what is wrong. Exits with 1 if anything is."""
    with reporting(as_json) as report:
        from maskrl.collect.checking import check_env

        values = with_code({key: x for key, x in flags.items() if x is not None and x != ()})
        result = check_env(name, env_config=pairs_of("--env-config", env_config), **values)
        report(asdict(result), str(result))
    sys.exit(bool(result.problems))


@click.command()
@click.argument("path", type=Path)
@click.option("--pdb", "debug", is_flag=True, help="Open the debugger where the error is raised.")
@shared_options(["env", "env-config", "mask", "rule"])
def replay(
    path: Path, env: str | None, env_config: tuple[str, ...], debug: bool, **flags: Any
) -> None:
    """Repeat the episode in which training failed, from its failure.json, in this process."""
    with reporting(False):
        from maskrl.collect import replaying

        values = with_code({key: x for key, x in flags.items() if x})
        config = pairs_of("--env-config", env_config) if env_config else None
        try:
            was = replaying.replay(
                path.expanduser(), env, config, values.get("mask"), values.get("rule")
            )
        except Exception as error:
            if debug:
                import pdb

                traceback.print_exception(error)
                pdb.post_mortem(error.__traceback__)
            raise
        raise EnvError(
            "The same seed and actions did not bring the error back. Either it has been mended, or "
            "the environment depends on more than its seed, such as on random or np.random, which "
            f"all copies share. Try `maskrl check`. The error was:\n{was}"
        )
