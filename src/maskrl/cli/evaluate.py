"""`maskrl eval`."""

import math
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskrl.cli.common import reporting, shared_options, with_code
from maskrl.cli.values import env_config_of
from maskrl.errors import CheckpointError

if TYPE_CHECKING:
    from maskrl.collect.evaluation import Evaluation


@click.command("eval")
@click.argument("folder", type=Path, metavar="DIR")
@click.option("--episodes", type=click.IntRange(1), default=100, metavar="N", help="Default: 100.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Default: 0.")
@click.option("--sample", is_flag=True, help="Draw actions in place of taking the likeliest.")
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Cut episodes here.")
@shared_options
def evaluate(
    folder: Path,
    episodes: int,
    seed: int,
    sample: bool,
    max_steps: int | None,
    env: str | None,
    env_config: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Score a policy beside a random legal player, on the same episodes."""
    with reporting(as_json) as report:
        from maskrl.collect.callbacks import Callbacks
        from maskrl.collect.evaluation import play
        from maskrl.collect.players import player_for, policy_spec
        from maskrl.envs.opening import open_envs
        from maskrl.interop.load import load

        values = with_code({name: value for name, value in flags.items() if value})
        callbacks = Callbacks(values.pop("callbacks", None))
        policy = load(folder, **values)
        name, config = _environment(
            folder.expanduser(), env, env_config_of(env_config) if env_config else None
        )
        with closing(open_envs(name, config, None)) as opened:
            spec = partial(policy_spec, policy, None)
            mine, random = (
                play(
                    player_for(who, not sample), opened, spec, callbacks, episodes, seed, max_steps
                )
                for who in (policy, "random")
            )
        result = {"env": name, **_as_json(mine), "random": _as_json(random)}
        report(result, f"policy        {mine}\nrandom legal  {random}")


def _environment(folder: Path, env: str | None, config: dict[str, Any] | None) -> tuple[Any, Any]:
    from maskrl.envs.record import reopen
    from maskrl.policy import store

    run = folder.resolve().parent if folder.resolve().name == "best" else folder
    if not (run / "run.json").is_file():
        if env is None:
            raise CheckpointError(f"{folder} holds a policy but no run. Pass --env to play it in.")
        return env, config
    saved = store.read_document(run, "run")
    with store.understanding(run, "run"):
        return reopen(saved["env"], env, config, "--env")


def _as_json(result: "Evaluation") -> dict[str, Any]:
    return {
        "mean_return": result.mean_return,
        "interval": [end if math.isfinite(end) else None for end in result.interval],
        "episodes": len(result.returns),
        "returns": result.returns,
        "metrics": result.metrics,
    }
