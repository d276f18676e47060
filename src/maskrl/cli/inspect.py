"""`maskrl inspect`: describes logs or a checkpoint."""

import warnings
from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import FOR_READING, command_output, parse_flags, passed_flags, shared_options
from maskrl.cli.values import parse_pairs
from maskrl.errors import DataError
from maskrl.interop.detection import checkpoint_inside, detect_format


@click.command()
@click.argument("paths", nargs=-1, required=True)
@shared_options(["vec-normalize", *FOR_READING])
def inspect(paths: tuple[str, ...], as_json: bool, vec_normalize: str | None, **flags: Any) -> None:
    """Describe logs, or a checkpoint of maskrl, RLlib or sb3-contrib."""
    with command_output(as_json) as report:
        first_path = Path(paths[0]).expanduser()
        if len(paths) == 1 and detect_format(first_path).tool is not None:
            summary, text = _describe_checkpoint(first_path, vec_normalize)
        else:
            summary, text = _describe_logs(paths, flags)
        report(summary, text)


def _describe_checkpoint(path: Path, vec_normalize: str | None) -> tuple[dict[str, Any], str]:
    """Return a checkpoint's summary as JSON and as text."""
    from maskrl.interop.summary import checkpoint_summary_text, summarize_checkpoint

    summary = summarize_checkpoint(path, vec_normalize)
    return summary, checkpoint_summary_text(summary)


def _describe_logs(paths: tuple[str, ...], flags: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the logs' summary as JSON and as text."""
    from maskrl.data.reading import read_dataset
    from maskrl.data.summary import summary_of, summary_text

    values = parse_flags(passed_flags(flags))
    if "env_config" in values:
        values["env_config"] = parse_pairs("--env-config", values["env_config"])
    source = paths[0] if len(paths) == 1 else paths
    try:
        with warnings.catch_warnings(action="ignore"):  # The summary lists them.
            summary = summary_of(read_dataset(source, **values))
    except DataError as error:
        inside = checkpoint_inside(Path(paths[0]).expanduser())
        if inside is not None:
            error.add_note(f"There is a checkpoint in {inside}. To describe it, give that.")
        raise
    return summary, summary_text(summary)
