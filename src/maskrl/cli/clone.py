"""`maskrl clone`: learns a policy from logs."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import click

import maskrl
from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.algorithms.q_learning.settings import CQLSettings
from maskrl.cli.common import FOR_READING, command_output, parse_flags, runs_among, shared_options
from maskrl.cli.estimate import estimate_to_json
from maskrl.cli.settings import merge_config, setting_options, take_algorithm, trainer_options
from maskrl.cli.values import parse_value
from maskrl.errors import MaskRLError, SettingsError, say

ALGORITHMS = {"MARWIL": MARWILSettings, "CQL": CQLSettings}


@click.command()
@click.argument("logs", nargs=-1, required=True)
@click.option(
    "--epochs",
    type=parse_value,
    metavar="N",
    help="The most passes over the logs. Default: for 3 million steps, but from 3 to 200.",
)
@click.option(
    "--resume", is_flag=True, help="Continue the run in the folder that follows, or in --out."
)
@click.option(
    "--estimate/--no-estimate",
    default=None,
    help="Without an environment, end by estimating the policy's return. Default: on.",
)
@trainer_options
@shared_options([*FOR_READING, "encoder", "network", "callback", "rule", "policies", "device"])
@setting_options(ALGORITHMS)
def clone(
    logs: tuple[str, ...], resume: bool, config: Path | None, as_json: bool, **flags: Any
) -> None:
    """Learn a policy from logs with MARWIL or CQL, or with --beta 0 by behaviour cloning.

    \b
    maskrl clone logs/ --out runs/clone
    maskrl clone logs/ --out runs/clone --env shop.py:Shop    takes its spaces, and evaluates
    maskrl clone logs/ --out runs/cql --algorithm cql
    maskrl clone logs/ --resume runs/clone                    finishes an interrupted run
    maskrl clone logs/ --resume runs/clone --epochs 5         adds that many epochs
    """
    with command_output(as_json) as report:
        values = merge_config(flags, config, resume)
        names = list(logs)
        out = values.pop("out", None)
        run = _take_run_folder(names, out) if resume else None
        out = out or run
        if out is None:
            raise SettingsError("--out is missing: maskrl clone LOGS --out DIR")
        data = names[0] if len(names) == 1 else names
        epochs = values.pop("epochs", None)
        wants_estimate = values.pop("estimate", True)
        algorithm = take_algorithm(values, ALGORITHMS, run)
        trainer_class = getattr(maskrl, algorithm)

        if run is not None:
            epochs = _epochs_to_add(run, algorithm, epochs)
            trainer = trainer_class.resume(run, data, out=out, **parse_flags(values))
        else:
            trainer = trainer_class(data, out=out, **parse_flags(values))
        with closing(trainer):
            metrics = trainer.learn(epochs).metrics
        result = {"out": out, "seed": trainer.seed, "metrics": metrics}
        best = f", that of epoch {metrics['best_epoch']:g}," if "best_epoch" in metrics else ""
        text = f"Saved the policy{best} in {out}"
        if wants_estimate and trainer._evaluator.env_set is None:
            if values.get("progress", True):
                say("the policy is saved. Estimating its return from the logs; Ctrl-C skips that.")
            entries, sentences = _estimate_or_why_not(trainer)
            result |= entries
            text += f"\n\n{sentences}"
        report(result, text)


def _estimate_or_why_not(trainer: Any) -> tuple[dict[str, Any], str]:
    """Return what the logs say of the new policy, as JSON and as text. This never fails a clone."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Those about the logs have been given.
            estimate = maskrl.estimate(trainer.policy, trainer._dataset)
    except (Exception, KeyboardInterrupt) as error:
        reason = str(error) if isinstance(error, MaskRLError) else repr(error)
        return {"estimate": None, "no_estimate": reason}, f"No estimate of its return: {reason}"
    caveat = "The policy has learnt from these logs, which flatters it. Check it on later ones."
    return {"estimate": estimate_to_json(estimate)}, f"{estimate}\n{caveat}"


def _take_run_folder(names: list[str], out: str | None) -> str:
    """Take the folder of the run to resume from among the logs. If it is not there, it is --out."""
    runs = runs_among(names)
    if not runs and out is not None:
        return out
    if len(runs) != 1 or len(names) < 2:
        raise SettingsError(
            "Give the logs and the folder of one run: maskrl clone LOGS --resume DIR"
        )
    names.remove(runs[0])
    return runs[0]


def _epochs_to_add(run: str, algorithm: str, epochs: Any) -> Any:
    """Return None to finish an interrupted run, also if the command that began it is repeated."""
    from maskrl.training.saved_run import SavedRun

    saved = SavedRun(run, algorithm)
    with saved.reading():
        done = saved.counters["epochs"]
        first, end = saved.document.get("planned_epochs", (0, 0))
    if done < end and epochs in (None, end - first):
        return None
    if epochs is None:
        raise SettingsError(f"{run} has ended after {done:,} epochs. Add more with --epochs N.")
    return epochs
