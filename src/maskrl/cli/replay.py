"""`maskrl replay`: repeats the episode in which training failed."""

import traceback
from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import command_output, parse_flags, shared_options
from maskrl.cli.values import env_config_of
from maskrl.errors import EnvError


@click.command()
@click.argument("path", type=Path)
@click.option("--pdb", "debug", is_flag=True, help="Open the debugger where the error is raised.")
@shared_options(["env", "env-config", "mask", "rule"])
def replay(
    path: Path, env: str | None, env_config: tuple[str, ...], debug: bool, **flags: Any
) -> None:
    """Repeat the episode in which training failed, from its failure.json, in this process."""
    with command_output(False):
        from maskrl.diagnostics import reproduce

        values = parse_flags({name: value for name, value in flags.items() if value})
        config = env_config_of(env_config)
        try:
            original_error = reproduce.reproduce_failure(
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
            f"all copies share. Try `maskrl check`. The error was:\n{original_error}"
        )
