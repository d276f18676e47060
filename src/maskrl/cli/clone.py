"""`maskrl clone`."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import FOR_READING, reporting, shared_options, with_code
from maskrl.cli.settings import merged, setting_options, trainer_options
from maskrl.cli.values import value_of
from maskrl.errors import SettingsError
from maskrl.learn.settings import MARWILSettings


@click.command()
@click.argument("logs", nargs=-1, required=True)
@click.option(
    "--epochs",
    type=value_of,
    metavar="N",
    help="The most passes over the logs. Default: for 3 million steps, but from 3 to 200.",
)
@trainer_options
@shared_options([*FOR_READING, "encoder", "callback", "rule", "policies", "device"])
@setting_options(MARWILSettings)
def clone(logs: tuple[str, ...], config: Path | None, as_json: bool, **flags: Any) -> None:
    """Learn a policy from logs with MARWIL, or with --beta 0 by behaviour cloning.

    \b
    maskrl clone logs/ --out runs/clone
    maskrl clone logs/ --out runs/clone --env shop.py:Shop    takes its spaces, and evaluates
    """
    with reporting(as_json) as report:
        values = merged(flags, config)
        if "out" not in values:
            raise SettingsError("--out is missing: maskrl clone LOGS --out DIR")
        from maskrl.learn.marwil import MARWIL

        epochs = values.pop("epochs", None)
        with closing(MARWIL(logs[0] if len(logs) == 1 else logs, **with_code(values))) as trainer:
            metrics = trainer.learn(epochs).metrics
        result = {"out": values["out"], "seed": trainer.seed, "metrics": metrics}
        best = f", that of epoch {metrics['best_epoch']:g}," if "best_epoch" in metrics else ""
        report(result, f"Saved the policy{best} in {values['out']}")
