"""`maskrl export`: writes a saved policy as ONNX."""

from pathlib import Path
from typing import Any

import click

from maskrl.cli.common import command_output, parse_flags, shared_options
from maskrl.errors import SettingsError


@click.command()
@click.argument("folder", type=Path, metavar="DIR")
@click.argument("file", type=Path)
@click.option("--policy", "name", metavar="NAME", help="Of a team. Default: each, to its own file.")
@shared_options(["encoder", "network", "rule", "vec-normalize", "json"])
def export(folder: Path, file: Path, name: str | None, as_json: bool, **flags: Any) -> None:
    """Write a policy as one ONNX file, with normalisation, masks and the greedy choice inside."""
    with command_output(as_json) as report:
        from maskrl.interop.load import load
        from maskrl.interop.onnx.export import export_onnx
        from maskrl.policy.team import Team

        values = parse_flags({flag: value for flag, value in flags.items() if value})
        policy = load(folder, **values)
        if name is not None:
            if not isinstance(policy, Team):
                raise SettingsError(f"--policy is for a team, and {folder} holds one policy.")
            policy = policy[name]
        files = [str(path) for path in export_onnx(policy, file)]
        report({"files": files}, f"Checked in onnxruntime, and wrote {', '.join(files)}")
