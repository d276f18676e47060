"""`maskrl report`: writes an HTML page on training runs."""

from importlib.util import find_spec
from pathlib import Path

import click

from maskrl.cli.common import command_output, shared_options
from maskrl.errors import SettingsError


@click.command()
@click.argument("runs", nargs=-1, required=True, type=Path)
@click.option("--out", type=Path, metavar="FILE", help="Default: report.html in the first run.")
@click.option(
    "--each-seed", is_flag=True, help="Do not average runs that differ only in their seed."
)
@shared_options(["json"])
def report(runs: tuple[Path, ...], out: Path | None, each_seed: bool, as_json: bool) -> None:
    """Write one self-contained HTML page on a run, or on several side by side."""
    with command_output(as_json) as show:
        if find_spec("matplotlib") is None:
            raise SettingsError('A report needs Matplotlib: pip install "maskrl[report]"')
        from maskrl import files
        from maskrl.report.html import render_report
        from maskrl.report.runs import read_runs
        from maskrl.report.seeds import group_seeds

        out = (out or runs[0] / "report.html").expanduser()
        if out.exists() and out.suffix not in (".html", ".htm"):
            raise SettingsError(
                f"{out} exists, and is no .html file. Name one, such as report.html."
            )
        logs = read_runs(runs)
        content = render_report(logs if each_seed else group_seeds(logs)).encode()
        with files.writing(out.parent):
            out.parent.mkdir(parents=True, exist_ok=True)
            files.replace_file(out, content)
        show({"out": str(out)}, f"Wrote {out}")
