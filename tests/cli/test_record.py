import pytest

from tests.cli.commands import result_of, run


def test_record_inspect_clone_and_fine_tune(tmp_path):
    logs = tmp_path / "logs"
    clone = tmp_path / "clone"
    env = "tests.toys:Pick"
    logged = result_of("record", "random", env, "--episodes", 300, "--out", logs)
    summary = result_of("inspect", logs)
    assert (summary["episodes"], summary["steps"], summary["problems"]) == (300, 1500, [])
    assert summary["returns"]["mean"] == pytest.approx(logged["mean_return"])
    assert summary["legal_share"] == pytest.approx(7 / 12, abs=0.02)
    assert sum(summary["action_use"]["action"].values()) == 1500
    assert "300 terminated" in run("inspect", logs).stdout
    assert result_of("clone", logs, "--out", clone, "--gamma", 0)["metrics"]["epochs"] > 1
    assert "Pass --env" in run("eval", clone).stderr
    assert result_of("eval", clone, "--env", env)["mean_return"] == 5
    assert "--init" in run("train", "--resume", clone).stderr
    tuned = result_of("train", env, "--init", clone, "--steps", 1)
    assert tuned["out"] == f"{clone}-ppo" and tuned["metrics"]["init_kl"] == 0
    again = ["record", tuned["out"], env, "--episodes", 2, "--out", logs]
    assert "--overwrite" in run(*again).stderr
    assert result_of(*again, "--overwrite")["returns"] == [5, 5]
