"""Resuming a run that learns from a log."""

import json

import numpy as np
import pytest
from torch import nn

import maskrl
from maskrl.training.optimizer import Adam
from tests.cli.commands import result_of, run
from tests.team_toys import Picks
from tests.toys import Pick, observations, same_weights

pytestmark = pytest.mark.filterwarnings("error:The log, a rule")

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


def test_an_interruption_within_an_epoch_leaves_no_trace(log, tmp_path, monkeypatch):
    whole = maskrl.BC(log, **SMALL).learn(5)
    step = Adam.step

    def interrupted_step(optimizer, *arguments):
        if optimizer.steps == 2 * whole.metrics["minibatches"] + 3:
            raise KeyboardInterrupt
        return step(optimizer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Adam, "step", interrupted_step)
        maskrl.BC(log, out=tmp_path / "run", **SMALL).learn(5)
    resumed = maskrl.BC.resume(tmp_path / "run", log, progress=False).learn()
    assert logged_epochs(tmp_path / "run") == [1, 2, 3, 4, 5]
    assert resumed.metrics["policy_loss"] == whole.metrics["policy_loss"]
    assert same_weights(resumed.policy, whole.policy)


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


def test_a_team_keeps_the_grouping_that_it_was_given(tmp_path):
    agents = np.tile(["x", "y", "z"], 30)
    table = {"obs": np.arange(90) % 2, "action": np.arange(90) % 2, "episode": np.arange(90) // 3}
    table |= {"agent": agents, "policy_id": np.where(agents == "x", "a", "b")}
    settings = SMALL | {"policies": {"x": "a", "y": "a", "z": "b"}}
    whole = maskrl.BC(table, **settings).learn(3).policy
    maskrl.BC(table, out=tmp_path, **settings).learn(1)
    for _ in range(2):
        resumed = maskrl.BC.resume(tmp_path, table, progress=False).learn(1).policy
    assert all(same_weights(resumed[name], whole[name]) for name in "ab")


def test_weights_that_the_user_has_changed_are_gone_on_from(log):
    clone = maskrl.BC(log, **SMALL).learn(2)
    clone.policy.module().network.value.bias.data += 100
    batch, _ = observations(Pick(), 1)
    assert clone.learn(1).policy.value(batch)[0] > 50


def test_frozen_layers_are_not_saved_again_with_each_epoch(log, tmp_path):
    def encoder():
        return nn.Sequential(nn.Linear(6, 5000).requires_grad_(False), nn.AdaptiveAvgPool1d(2))

    maskrl.BC(log, encoder=encoder, out=tmp_path / "run", **SMALL).learn(2)
    policy, run = sorted((tmp_path / "run").glob("*.safetensors"))
    assert run.stat().st_size < 1.2 * policy.stat().st_size


def test_it_evaluates_where_it_did(log, tmp_path):
    folder, long = tmp_path / "run", Pick(length=50)
    maskrl.BC(log, env=Pick, eval_env=long, out=folder, **SMALL).learn(1)
    with pytest.raises(maskrl.CheckpointError, match="eval_env="):
        maskrl.BC.resume(folder, log, env=Pick)
    with pytest.raises(maskrl.SettingsError, match="read with env="):
        maskrl.BC.resume(folder, log, eval_env=long)
    resumed = maskrl.BC.resume(folder, log, env=Pick, eval_env=long, progress=False)
    assert resumed.learn(1).metrics["eval/length"] == 50


def test_an_instance_in_between_does_not_lose_the_config(log, tmp_path):
    folder = tmp_path / "run"
    maskrl.BC(log, env=Pick, env_config={"length": 9}, out=folder, **SMALL).learn(1)
    for env in (Pick(length=9), Pick):
        resumed = maskrl.BC.resume(folder, log, env=env, progress=False)
        assert resumed.learn(1).metrics["eval/length"] == 9


def test_the_log_is_read_as_it_was_before(tmp_path):
    table = {"sensors": np.eye(3)[[0, 1, 2] * 10], "chosen": [0, 1, 2] * 10, "done": np.ones(30)}
    columns = {"obs": "sensors", "action": "chosen"}
    maskrl.BC(table, columns=columns, mask="none", out=tmp_path, **SMALL).learn(1)
    for data in (maskrl.read_dataset(table, columns=columns, mask="none"), table):
        resumed = maskrl.BC.resume(tmp_path, data, progress=False).learn(1)
    assert resumed.metrics["epochs"] == 3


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
    with pytest.raises(maskrl.SettingsError, match=r"learn\(epochs="):
        maskrl.MARWIL.resume(tmp_path / "run", log, epochs=3)
    changes = {"lr": 1e-5, "on_empty_mask": "allow_all"}
    branch = maskrl.MARWIL.resume(tmp_path / "run", log, out=tmp_path / "branch", **changes)
    assert branch.policy._model.spec.on_empty_mask == "allow_all"
    assert branch.learn(1).metrics["lr"] == 1e-5
    assert logged_epochs(tmp_path / "run") == [1]


@pytest.mark.parametrize(
    "change",
    [
        {"obs": np.ones((60, 1))},
        {"action": np.ones(60, int)},
        {"reward": np.zeros(60)},
        {"action_mask": np.tile([1, 1, 0, 1], (60, 1))},
        {"terminated": np.zeros(60), "truncated": np.ones(60)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_log_is_warned_about(change, tmp_path):
    table = {"obs": np.zeros((60, 1)), "action": np.zeros(60, int), "reward": np.ones(60)}
    table |= {"terminated": np.ones(60), "action_mask": np.tile([1, 1, 1, 0], (60, 1))}
    maskrl.MARWIL(table, out=tmp_path, **SMALL).learn(2)
    with pytest.warns(UserWarning, match="not the one that this run has learnt from"):
        resumed = maskrl.MARWIL.resume(tmp_path, table | change, progress=False)
    assert resumed.learn(1).metrics["best_epoch"] == 3


def test_each_trainer_points_to_the_one_that_made_a_run(log, tmp_path):
    maskrl.MARWIL(log, out=tmp_path / "clone", **SMALL).learn(1)
    maskrl.PPO(Pick, out=tmp_path / "ppo", **SMALL).learn(1)
    with pytest.raises(maskrl.CheckpointError, match=r"MARWIL\.resume"):
        maskrl.PPO.resume(tmp_path / "clone", Pick)
    with pytest.raises(maskrl.SettingsError, match=r"beta=1\b.*MARWIL\.resume"):
        maskrl.BC.resume(tmp_path / "clone", log)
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

    with pytest.raises(KeyboardInterrupt):
        maskrl.MARWIL.resume(folder, log, callbacks=interrupt_after(8)).learn(3)
    result_of("clone", log, "--resume", folder, "--epochs", 3, "--out", tmp_path / "branch")
    assert logged_epochs(tmp_path / "branch") == [9, 10] and logged_epochs(folder)[-1] == 8
