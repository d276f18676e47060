"""What `eval` and `record` share: the environment of a run, and scores as JSON."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskrl.errors import CheckpointError

if TYPE_CHECKING:
    from maskrl.evaluation.result import Evaluation


def recorded_env(folder: Path, env: str | None, config: Any) -> tuple[Any, Any, bool]:
    """(env, env_config, whether the run found its agents to be playing against each other)."""
    from maskrl.envs.env_record import reopen
    from maskrl.policy import checkpoint

    run = folder.resolve().parent if folder.resolve().name == "best" else folder
    saved = checkpoint.read_document(run, "run") if (run / "run.json").is_file() else {}
    if not saved.get("env"):
        if env is None:
            raise CheckpointError(f"{folder} names no environment. Pass --env to play it in.")
        return env, config, False
    with checkpoint.reporting_damage(run, "run"):
        return *reopen(saved["env"], env, config, "--env"), saved.get("contest", False)


def as_plain(result: "Evaluation") -> dict[str, Any]:
    outcomes = {"wins": result.wins, "draws": result.draws, "losses": result.losses}
    outcomes_and_rates = {
        **outcomes,
        "rates": result.rates,
        "rate_intervals": result.rate_intervals,
    }
    by_seat = {str(seat): as_plain(own) for seat, own in result.by_seat.items()}
    return {
        "mean_return": result.mean_return,
        "interval": [end if math.isfinite(end) else None for end in result.interval],
        "episodes": len(result.returns),
        "returns": result.returns,
        "metrics": result.metrics,
        **(outcomes_and_rates if result.outcomes else {}),
        **({"by_seat": by_seat} if by_seat else {}),
    }
