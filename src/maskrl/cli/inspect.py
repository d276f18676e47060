"""`maskrl inspect`."""

import warnings
from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import FOR_READING, reporting, shared_options, with_code
from maskrl.cli.values import pairs_of
from maskrl.errors import DataError
from maskrl.interop.detection import detect_format


@click.command()
@click.argument("paths", nargs=-1, required=True)
@shared_options(FOR_READING)
def inspect(paths: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Describe logs, or a checkpoint of maskrl, RLlib or sb3-contrib."""
    with reporting(as_json) as report:
        if len(paths) == 1 and detect_format(path := Path(paths[0]).expanduser())[0]:
            from maskrl.interop import summary as checkpoint

            found = checkpoint.summary_of(path)
            report(found, checkpoint.summary_text(found))
            return
        from maskrl.data.reading import read_dataset
        from maskrl.data.summary import summary_of, summary_text

        values = with_code({name: value for name, value in flags.items() if value})
        if "env_config" in values:
            values["env_config"] = pairs_of("--env-config", values["env_config"])
        try:
            with warnings.catch_warnings(action="ignore"):  # The summary lists them.
                summary = summary_of(read_dataset(paths[0] if len(paths) == 1 else paths, **values))
        except DataError as error:
            if inside := [x for x in Path(paths[0]).expanduser().glob("*") if detect_format(x)[0]]:
                error.add_note(
                    f"There is a checkpoint in {max(inside)}. To describe it, give that."
                )
            raise
        report(summary, summary_text(summary))
