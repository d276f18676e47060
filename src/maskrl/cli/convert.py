"""`maskrl convert`: turns an RLlib config into settings."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import command_output, shared_options
from maskrl.errors import SettingsError


@click.command()
@click.argument("config", type=Path)
@click.option("--out", type=Path, metavar="FILE", help="Write the settings as JSON, for --config.")
@click.option("--algorithm", metavar="NAME", help="PPO, MARWIL or BC. Default: by the config.")
@shared_options(["json"])
def convert(config: Path, out: Path | None, algorithm: str | None, as_json: bool) -> None:
    """Turn an RLlib config in JSON or YAML into settings, and account for each of its keys."""
    with command_output(as_json) as report:
        from maskrl.interop.rllib.config import from_rllib_config

        converted = from_rllib_config(config, algorithm=algorithm)
        if out is not None:
            settings = dict(converted.settings)
            if converted.algorithm == "BC":  # `maskrl clone` runs MARWIL, which this makes BC.
                settings["beta"] = 0
            _write_new_file(out, settings)
        report(asdict(converted), str(converted))


def _write_new_file(path: Path, settings: dict[str, Any]) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(settings, indent=1, default=str) + "\n")
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error}. Name a new file.") from error
