"""Runs the command line in the test's own process."""

import json

from click.testing import CliRunner

from maskrl.cli.main import main

SMALL = ["--num-envs", "2", "--rollout-steps", "32", "--hidden", "8,8"]
"""Flags that make a training run take a moment."""


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def result_of(*arguments):
    """Run a command that must succeed, and return its result from --json."""
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
