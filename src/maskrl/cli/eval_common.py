"""What the commands that play share: the environment of a run, and scores as JSON."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from maskrl.errors import CheckpointError

if TYPE_CHECKING:
    from maskrl.evaluation.result import Evaluation

search_option = click.option(
    "--search",
    type=click.IntRange(1),
    metavar="N",
    help="Let a saved policy search, with N simulations for each decision.",
)


class RunEnv(NamedTuple):
    """The environment in which to play a saved policy."""

    env: Any
    config: Any
    is_zero_sum: bool
    """Whether the run found its agents to be playing against each other."""


def env_of_run(folder: Path, env: str | None, config: Any) -> RunEnv:
    """Return `env` and `config`, with what is None filled in from the run that saved `folder`."""
    from maskrl.envs.env_record import reopen
    from maskrl.policy import checkpoint

    run_folder = folder.resolve().parent if folder.resolve().name == "best" else folder
    if folder.resolve().parent.name == "earlier" and not (folder / "run.json").is_file():
        run_folder = folder.resolve().parents[1]
    has_run = (run_folder / "run.json").is_file()
    run = checkpoint.read_document(run_folder, "run") if has_run else {}
    if not run.get("env"):
        if env is None:
            raise CheckpointError(f"{folder} names no environment. Pass --env to play it in.")
        return RunEnv(env, config, is_zero_sum=False)
    with checkpoint.reporting_damage(run_folder, "run"):
        env, config = reopen(run["env"], env, config, "--env")
        return RunEnv(env, config, is_zero_sum=run.get("contest", False))


def evaluation_to_json(evaluation: "Evaluation") -> dict[str, Any]:
    """Return an evaluation in values that JSON can hold. An unbounded interval's ends are None."""
    result = {
        "mean_return": evaluation.mean_return,
        "interval": [end if math.isfinite(end) else None for end in evaluation.interval],
        "episodes": len(evaluation.returns),
        "replays": evaluation.replays,
        "returns": evaluation.returns,
        "metrics": evaluation.metrics,
    }
    if evaluation._notes:
        result["notes"] = list(evaluation._notes)
    if evaluation.outcomes:
        result |= {
            "wins": evaluation.wins,
            "draws": evaluation.draws,
            "losses": evaluation.losses,
            "rates": evaluation.rates,
            "rate_intervals": evaluation.rate_intervals,
        }
    if evaluation.by_seat:
        by_seat = evaluation.by_seat.items()
        result["by_seat"] = {str(seat): evaluation_to_json(x) for seat, x in by_seat}
    return result
