"""From logs alone on the command line: `clone --algorithm cql`, `estimate`, and on with DQN."""

import pytest

from tests.cli.commands import result_of, run
from tests.estimation.test_estimate import whole_log

LADDER = "tests.algorithms.q_learning.test_cql:Ladder"


def test_a_clone_is_estimated_and_dqn_goes_on_from_it(tmp_path):
    logs, clone = tmp_path / "logs", tmp_path / "clone"
    result_of("record", "random", LADDER, "--episodes", 400, "--out", logs)
    cloned = result_of("clone", logs, "--algorithm", "cql", "--epochs", 40, "--out", clone)
    assert result_of("estimate", clone, logs) == cloned["estimate"]
    assert cloned["estimate"]["value"] == pytest.approx(-3, abs=0.2)  # (4 + 4 + 4 + 3 + 2 + 1) / 6
    assert "That is better than" in run("estimate", clone, logs).stdout

    more = result_of("clone", logs, "--resume", clone, "--epochs", 1, "--no-estimate")
    assert more["metrics"]["epochs"] == 41 and "estimate" not in more
    tuned = result_of("train", LADDER, "--algorithm", "dqn", "--init", clone, "--steps", 256)
    assert tuned["out"] == f"{clone}-dqn"
    resumed = result_of("train", LADDER, "--resume", tuned["out"], "--steps", 256)
    assert resumed["steps"] == 512 and "epsilon" in resumed["metrics"]


def test_a_clone_that_cannot_be_estimated_says_why_and_succeeds(tmp_path):
    whole_log()[:80].drop(columns="reward").to_csv(tmp_path / "log.csv", index=False)
    result = run(
        "clone", tmp_path / "log.csv", "--beta", 0, "--epochs", 1, "--out", tmp_path / "bc"
    )
    assert result.exit_code == 0 and "No estimate of its return" in result.stdout
    assert "no rewards" in result.stdout


def test_a_setting_of_another_algorithm_is_named_as_that(tmp_path):
    result = run("train", LADDER, "--steps", 1, "--n-step", 2, "--out", tmp_path)
    assert result.exit_code == 1 and "n_step is a setting of DQN" in result.stderr
