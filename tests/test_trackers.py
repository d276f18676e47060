"""The examples for MLflow and Optuna, against their real local stores."""

import runpy

import pytest

import maskrl
from tests.test_manual import ROOT, run_example
from tests.toys import Pick, trainer


def test_mlflow_gets_settings_metrics_and_how_each_run_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    run_example("tracking.py", "--steps", 1, monkeypatch=monkeypatch)
    example = runpy.run_path(str(ROOT / "examples/tracking.py"))

    def fail(episode):
        raise maskrl.EnvError("It broke.")

    with pytest.raises(maskrl.EnvError, match="It broke"):
        trainer(Pick, callbacks=[example["LogToMLflow"](), fail]).learn(1)

    failed, finished = example["mlflow"].search_runs(output_format="list")
    assert (failed.info.status, finished.info.status) == ("FAILED", "FINISHED")
    assert finished.data.params["seed"] == "0" and finished.data.metrics["updates"] == 1


def test_optuna_scores_trials_and_can_prune_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example("tuning.py", "--steps", 1, "--trials", 2, monkeypatch=monkeypatch)
    example = runpy.run_path(str(ROOT / "examples/tuning.py"))
    optuna = example["optuna"]
    pruner = optuna.pruners.ThresholdPruner(lower=501)  # CartPole gives 500 at most.
    study = optuna.load_study(study_name="ppo", storage="sqlite:///optuna.db", pruner=pruner)
    study.optimize(lambda trial: example["objective"](trial, steps=10**9), n_trials=1)

    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "PRUNED"]
    assert all(len(trial.intermediate_values) == 1 for trial in study.trials)
