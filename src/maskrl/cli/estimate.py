"""`maskrl estimate`: what a policy would get, from logs alone."""

import math
from typing import TYPE_CHECKING, Any

import click

import maskrl
from maskrl.cli.common import (
    FOR_READING,
    command_output,
    parse_flags,
    parse_player,
    passed_flags,
    shared_options,
)
from maskrl.cli.settings import declaring_options
from maskrl.cli.values import env_config_of
from maskrl.errors import SettingsError
from maskrl.estimation.declarations import FOR_CONTROLLERS

if TYPE_CHECKING:
    from maskrl.estimation.result import Estimate

_OF_A_POLICY = ("encoder", "network", "vec_normalize")
"""The flags that only `load` takes."""


@click.command()
@click.argument("player", metavar="POLICY")
@click.argument("logs", nargs=-1, required=True)
@click.option("--sample", is_flag=True, help="Value the policy's draws, not its greedy actions.")
@click.option(
    "--max-steps",
    type=click.IntRange(1),
    metavar="N",
    help="Where episodes are cut. Default: the time limit of the logs or of --env.",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="For the fits. Default: 0.")
@declaring_options(*FOR_CONTROLLERS)
@shared_options(["encoder", "network", "rule", "vec-normalize", *FOR_READING])
def estimate(
    player: str,
    logs: tuple[str, ...],
    sample: bool,
    env_config: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Estimate the mean return of a saved policy, a controller or random play from logs.

    \b
    maskrl estimate runs/clone logs/
    maskrl estimate shop.py:greedy logs/ --column propensity=p
    """
    with command_output(as_json) as report:
        values = parse_flags(passed_flags(flags))
        who = parse_player(player)
        if isinstance(who, str) and who != "random":
            for_load = {x: values.pop(x) for x in (*_OF_A_POLICY, "rule") if x in values}
            if callable(values.get("mask")):
                for_load["mask"] = values["mask"]
            if for_load:  # Otherwise `estimate` loads it, and finds its run's columns too.
                who = maskrl.load(who, **for_load)
        for name in values.keys() & _OF_A_POLICY:
            raise SettingsError(f"--{name.replace('_', '-')} is for a saved policy. Leave it out.")
        data = logs[0] if len(logs) == 1 else list(logs)
        config = env_config_of(env_config)
        result = maskrl.estimate(
            who, data, deterministic=False if sample else None, env_config=config, **values
        )
        report(estimate_to_json(result), str(result))


def estimate_to_json(result: "Estimate") -> dict[str, Any]:
    """Return an estimate in values that JSON can hold. An unbounded interval's ends are None."""
    return {
        "value": result.value,
        "interval": [end if math.isfinite(end) else None for end in result.interval],
        "logged": result.logged,
        "methods": result.methods,
        "problems": result.problems,
        "unseen_share": result.unseen_share,
        "effective_episodes": result.effective_episodes,
        "notes": list(result._notes),
    }
