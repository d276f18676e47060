"""Resuming a run that learns from a log."""

import json

import numpy as np
import pytest
from torch import nn

import maskrl
from tests.cli.commands import result_of, run
from tests.team_toys import Picks
from tests.toys import Pick, same_weights

SMALL = {"seed": 0, "progress": False, "hidden": (8,)}


@pytest.fixture
def log(tmp_path):
    maskrl.record("random", Pick, tmp_path / "log", episodes=40)
    return tmp_path / "log"


def logged_epochs(folder):
    lines = (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["epochs"] for line in lines]


def interrupt_after(epochs):
    class Interrupt(maskrl.Callback):
        def on_update(self, trainer, metrics):
            if metrics["epochs"] == epochs:
                raise KeyboardInterrupt

    return [Interrupt()]


@pytest.mark.parametrize("algorithm", [maskrl.MARWIL, maskrl.BC])
@pytest.mark.parametrize("settings", [{}, {"fast": False}, {"memory": "lstm"}, {"lr": 0.3}])
def test_a_resumed_run_is_the_run_that_never_stopped(algorithm, settings, log, tmp_path):
    settings = SMALL | settings | {"patience": 100}
    whole = algorithm(log, **settings).learn(7)
    algorithm(log, out=tmp_path / "run", **settings).learn(4)
    resumed = algorithm.resume(tmp_path / "run", log, progress=False).learn(3)

    assert same_weights(resumed.policy, whole.policy)
    assert resumed.metrics["policy_loss"] == whole.metrics["policy_loss"]
    assert same_weights(maskrl.load(tmp_path / "run"), whole.policy)
    assert resumed.steps == whole.steps and resumed.seed == 0
    assert logged_epochs(tmp_path / "run") == [1, 2, 3, 4, 5, 6, 7]


def test_it_goes_on_from_the_last_epoch_and_remembers_the_best(tmp_path):
    rng = np.random.default_rng(0)
    noise = {"obs": rng.normal(size=(200, 20)), "action": rng.integers(4, size=200)}
    noise["done"] = np.ones(200)
    settings = {"seed": 0, "progress": False, "patience": 100, "lr": 0.01}
    first = maskrl.BC(noise, out=tmp_path, **settings).learn(6)
    assert first.metrics["best_epoch"] < 6

    resumed = maskrl.BC.resume(tmp_path, noise, progress=False)
    assert same_weights(resumed.policy, first.policy)
    metrics = resumed.learn(1).metrics
    assert metrics["best_epoch"] == first.metrics["best_epoch"]
    assert metrics["policy_loss"] == maskrl.BC(noise, **settings).learn(7).metrics["policy_loss"]


def test_a_team_resumes(tmp_path):
    maskrl.record("random", Picks((3, 5)), tmp_path / "log", episodes=30)
    data = maskrl.read_dataset(tmp_path / "log")
    whole = maskrl.MARWIL(data, **SMALL).learn(4).policy
    maskrl.MARWIL(data, out=tmp_path / "run", **SMALL).learn(2)
    resumed = maskrl.MARWIL.resume(tmp_path / "run", data, progress=False).learn(2).policy
    assert all(same_weights(resumed[name], whole[name]) for name in ("agent_0", "agent_1"))


def test_the_log_is_read_as_it_was_before(tmp_path):
    table = {"sensors": np.eye(3)[[0, 1, 2] * 10], "chosen": [0, 1, 2] * 10, "done": np.ones(30)}
    columns = {"obs": "sensors", "action": "chosen"}
    maskrl.BC(table, columns=columns, mask="none", out=tmp_path, **SMALL).learn(1)
    assert maskrl.BC.resume(tmp_path, table, progress=False).learn(1).metrics["epochs"] == 2


def test_code_is_passed_again_and_the_best_policy_is_kept(log, tmp_path):
    def encoder():
        return nn.Linear(6, 4)

    folder = tmp_path / "run"
    first = maskrl.MARWIL(log, env=Pick, encoder=encoder, out=folder, **SMALL).learn(2)
    with pytest.raises(maskrl.MaskRLError, match="encoder"):
        maskrl.MARWIL.resume(folder, log, env=Pick, progress=False)
    with pytest.raises(maskrl.MaskRLError, match="env="):
        maskrl.MARWIL.resume(folder, log, encoder=encoder, progress=False)
    resumed = maskrl.MARWIL.resume(folder, log, env=Pick, encoder=encoder, progress=False)
    assert same_weights(resumed.best_policy, first.best_policy)
    assert "eval/return" in resumed.learn(1).metrics


def test_settings_may_change_unless_they_shape_the_networks(log, tmp_path):
    maskrl.MARWIL(log, out=tmp_path / "run", **SMALL).learn(1)
    with pytest.raises(maskrl.SettingsError, match="hidden"):
        maskrl.MARWIL.resume(tmp_path / "run", log, hidden=(9,))
    branch = maskrl.MARWIL.resume(tmp_path / "run", log, out=tmp_path / "branch", lr=1e-5)
    assert branch.learn(1).metrics["lr"] == 1e-5
    assert logged_epochs(tmp_path / "run") == [1]


def test_another_log_is_warned_about(log, tmp_path):
    maskrl.MARWIL(log, out=tmp_path / "run", **SMALL).learn(2)
    maskrl.record("random", Pick, tmp_path / "newer", episodes=40, seed=99)
    with pytest.warns(UserWarning, match="not the one that this run has learnt from"):
        resumed = maskrl.MARWIL.resume(tmp_path / "run", tmp_path / "newer", progress=False)
    assert resumed.learn(1).metrics["best_epoch"] == 3


def test_each_trainer_points_to_the_one_that_made_a_run(log, tmp_path):
    maskrl.MARWIL(log, out=tmp_path / "clone", **SMALL).learn(1)
    maskrl.PPO(Pick, out=tmp_path / "ppo", **SMALL).learn(1)
    with pytest.raises(maskrl.CheckpointError, match=r"MARWIL\.resume"):
        maskrl.PPO.resume(tmp_path / "clone", Pick)
    with pytest.raises(maskrl.CheckpointError, match=r"PPO\.resume"):
        maskrl.MARWIL.resume(tmp_path / "ppo", log)


def test_the_command_finishes_an_interrupted_run_and_then_adds_epochs(log, tmp_path):
    folder = tmp_path / "run"
    clone = maskrl.MARWIL(log, out=folder, callbacks=interrupt_after(2), patience=100, **SMALL)
    with pytest.raises(KeyboardInterrupt):
        clone.learn(5)

    assert result_of("clone", log, "--resume", folder)["metrics"]["epochs"] == 5
    assert same_weights(maskrl.load(folder), maskrl.MARWIL(log, **SMALL).learn(5).policy)
    assert "Add more with --epochs" in run("clone", log, "--resume", folder).output
    result_of("clone", log, "--out", folder, "--resume", "--epochs", 2)
    assert logged_epochs(folder) == [1, 2, 3, 4, 5, 6, 7]
    assert "LOGS --resume DIR" in run("clone", "--resume", folder).output
