"""`maskrl record`: writes a player's episodes as logs."""

from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import (
    command_output,
    parse_flags,
    parse_player,
    passed_flags,
    shared_options,
)
from maskrl.cli.eval_common import env_of_run, evaluation_to_json, search_option
from maskrl.cli.settings import declaring_options, playing_options
from maskrl.cli.values import env_config_of
from maskrl.errors import SettingsError
from maskrl.spec.structure import DECLARATIONS

_LOAD_ARGUMENTS = (
    "encoder",
    "network",
    "rule",
    "mask",
    "policies",
    "frozen",
    "device",
    "vec_normalize",
)
"""The flags that go to `load` if the player is a saved policy, and otherwise to `record`."""


@click.command()
@click.argument("player")
@click.argument("names", nargs=-1, metavar="[ENV]")
@click.option("--out", required=True, metavar="PATH", help="A folder, or a .parquet file.")
@click.option("--episodes", type=click.IntRange(1), default=100, metavar="N", help="Default: 100.")
@click.option(
    "--seed",
    type=click.IntRange(0),
    default=1,
    metavar="N",
    help="Default: 1, so that eval's episodes are not among these.",
)
@click.option("--sample", is_flag=True, help="Draw actions in place of taking the greedy ones.")
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Cut episodes here.")
@click.option(
    "--num-envs",
    type=click.IntRange(1),
    metavar="N",
    help="Episodes to play at once. Default: up to 32, where that changes no result.",
)
@click.option("--overwrite", is_flag=True, help="Replace a recording at PATH.")
@search_option
@playing_options
@declaring_options(*DECLARATIONS, "candidates_part")
@shared_options(["vec-normalize"])
@shared_options()
def record(
    player: str,
    names: tuple[str, ...],
    out: str,
    sample: bool,
    search: int | None,
    env: str | None,
    env_config: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Write the episodes of a saved policy, a controller or the random legal player as Parquet.

    \b
    maskrl record runs/taxi --out logs/
    maskrl record shop.py:greedy shop.py:Shop --episodes 500 --out logs/
    maskrl record random Taxi-v4 --out logs/random.parquet
    """
    with command_output(as_json) as report:
        from maskrl.evaluation import record
        from maskrl.evaluation.search import Search
        from maskrl.interop.load import load

        env_names = names if env is None else (*names, env)
        if len(env_names) > 1:
            raise SettingsError("Expected one environment: maskrl record PLAYER ENV --out PATH")
        env = env_names[0] if env_names else None
        values = parse_flags(passed_flags(flags))
        who = parse_player(player)
        config = env_config_of(env_config)
        if isinstance(who, str) and who != "random":
            load_arguments = {name: values.pop(name) for name in _LOAD_ARGUMENTS if name in values}
            who = load(who, **load_arguments)
            env, config, _ = env_of_run(Path(player).expanduser(), env, config)
        if search is not None:
            who = Search(who, search)
        if "vec_normalize" in values:
            raise SettingsError("--vec-normalize is for a Stable-Baselines3 zip. Leave it out.")
        if env is None:
            raise SettingsError("ENV is missing: maskrl record PLAYER ENV --out PATH")
        result = record.record(
            who, env, out, env_config=config, deterministic=False if sample else None, **values
        )
        report({"out": out, **evaluation_to_json(result)}, f"Recorded in {out}: {result}")
