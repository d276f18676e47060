"""`maskrl record`."""

from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import player_of, reporting, shared_options, with_code
from maskrl.cli.eval_common import as_plain, recorded_env
from maskrl.cli.settings import playing_options
from maskrl.cli.values import pairs_of
from maskrl.errors import SettingsError

_FOR_LOADING = {"encoder", "rule", "mask", "policies", "frozen", "device"}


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
@click.option("--sample", is_flag=True, help="Draw actions in place of taking the likeliest.")
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Cut episodes here.")
@click.option("--overwrite", is_flag=True, help="Replace a recording at PATH.")
@playing_options
@shared_options()
def record(
    player: str,
    names: tuple[str, ...],
    out: str,
    sample: bool,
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
    with reporting(as_json) as report:
        from maskrl.evaluation import record
        from maskrl.interop.load import load

        if len(names) + (env is not None) > 1:
            raise SettingsError("Expected one environment: maskrl record PLAYER ENV --out PATH")
        values = with_code({name: x for name, x in flags.items() if x is not None and x != ()})
        who, env = player_of(player), names[0] if names else env
        config = pairs_of("--env-config", env_config) if env_config else None
        if isinstance(who, str) and who != "random":
            who = load(who, **{name: values.pop(name) for name in values.keys() & _FOR_LOADING})
            env, config, _ = recorded_env(Path(player).expanduser(), env, config)
        if env is None:
            raise SettingsError("ENV is missing: maskrl record PLAYER ENV --out PATH")
        result = record.record(who, env, out, env_config=config, deterministic=not sample, **values)
        report({"out": out, **as_plain(result)}, f"Recorded in {out}: {result}")
