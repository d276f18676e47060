"""The `maskrl` command. Commands import the library when they run, so `--help` is instant."""

import io
import sys

import click

from maskrl._version import __version__
from maskrl.cli.check import check
from maskrl.cli.clone import clone
from maskrl.cli.convert import convert
from maskrl.cli.estimate import estimate
from maskrl.cli.evaluate import evaluate
from maskrl.cli.export import export
from maskrl.cli.inspect import inspect
from maskrl.cli.rank import rank
from maskrl.cli.record import record
from maskrl.cli.replay import replay
from maskrl.cli.report import report
from maskrl.cli.serve import serve
from maskrl.cli.train import train


@click.group(
    commands=[
        train,
        clone,
        evaluate,
        rank,
        estimate,
        record,
        inspect,
        check,
        replay,
        report,
        export,
        serve,
        convert,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="maskrl")
def main() -> None:
    """Reinforcement learning where not every action is allowed."""
    # On Windows a pipe or a file gets a code page such as cp1252, which lacks most letters.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
