"""`maskrl clone`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.cli.common import FOR_READING, command_output, parse_flags, shared_options
from maskrl.cli.settings import merge_config, setting_options, trainer_options
from maskrl.cli.values import parse_value
from maskrl.errors import SettingsError

if TYPE_CHECKING:
    from maskrl.algorithms.marwil.marwil import MARWIL


@click.command()
@click.argument("logs", nargs=-1, required=True)
@click.option(
    "--epochs",
    type=parse_value,
    metavar="N",
    help="The most passes over the logs. Default: for 3 million steps, but from 3 to 200.",
)
@click.option("--resume", is_flag=True, help="Continue the run in DIR, on the same logs.")
@trainer_options
@shared_options([*FOR_READING, "encoder", "callback", "rule", "policies", "device"])
@setting_options(MARWILSettings)
def clone(
    logs: tuple[str, ...], resume: bool, config: Path | None, as_json: bool, **flags: Any
) -> None:
    """Learn a policy from logs with MARWIL, or with --beta 0 by behaviour cloning.

    \b
    maskrl clone logs/ --out runs/clone
    maskrl clone logs/ --out runs/clone --env shop.py:Shop    takes its spaces, and evaluates
    maskrl clone logs/ --resume runs/clone                    finishes an interrupted run
    maskrl clone logs/ --resume runs/clone --epochs 5         adds that many epochs
    """
    with command_output(as_json) as report:
        values = merge_config(flags, config, resume)
        data, out = _logs_and_folder(list(logs), values.pop("out", None), resume)
        epochs = values.pop("epochs", None)
        from maskrl.algorithms.marwil.marwil import MARWIL

        if resume:
            trainer, epochs = _resumed(data, out, epochs, parse_flags(values))
        else:
            trainer = MARWIL(data, out=out, **parse_flags(values))
        with closing(trainer):
            metrics = trainer.learn(epochs).metrics
        result = {"out": out, "seed": trainer.seed, "metrics": metrics}
        best = f", that of epoch {metrics['best_epoch']:g}," if "best_epoch" in metrics else ""
        report(result, f"Saved the policy{best} in {out}")


def _logs_and_folder(names: list[str], out: Any, resume: bool) -> tuple[str | list[str], str]:
    """With --resume, the run's folder may stand among the logs in place of --out."""
    if out is None and resume:
        runs = [name for name in names if (Path(name).expanduser() / "run.json").is_file()]
        if len(runs) != 1 or len(names) < 2:
            raise SettingsError(
                "Give the logs and the folder of one run: maskrl clone LOGS --resume DIR"
            )
        out = runs[0]
        names.remove(out)
    if out is None:
        raise SettingsError("--out is missing: maskrl clone LOGS --out DIR")
    return names[0] if len(names) == 1 else names, out


def _resumed(data: Any, out: str, epochs: Any, values: dict[str, Any]) -> tuple["MARWIL", Any]:
    """An interrupted run is finished, also if its command is repeated. Otherwise --epochs adds."""
    from maskrl.algorithms.marwil.marwil import MARWIL
    from maskrl.training.saved_run import SavedRun

    saved = SavedRun(out, "MARWIL")
    with saved.reading():
        done = saved.counters["epochs"]
        planned = saved.document.get("planned_epochs", 0)
    if planned > done and epochs in (None, planned):
        epochs = planned - done
    elif epochs is None:
        raise SettingsError(f"{out} has ended after {done:,} epochs. Add more with --epochs N.")
    return MARWIL.resume(out, data, **values), epochs
