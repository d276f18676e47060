import json
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest

import maskrl
from maskrl.training.optimizer import Adam
from tests.toys import Pick, learner_state, same_weights, trainer


def logged(folder, name):
    return [json.loads(line)[name] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def resume(folder, env=Pick, **settings):
    return maskrl.PPO.resume(folder, env, progress=False, **settings)


@pytest.mark.parametrize("fast", [True, False])
def test_resuming_restores_everything_that_learning_depends_on(fast, tmp_path):
    first = trainer(Pick, out=tmp_path, total_steps=1024, lr=0.01).learn(512)
    second = resume(tmp_path, fast=fast)
    assert same_weights(second.policy, first.policy)
    assert same_weights(learner_state(second), learner_state(first))
    assert second.learn(512).steps == 1024
    assert logged(tmp_path, "steps") == [256, 512, 768, 1024]
    assert logged(tmp_path, "lr") == pytest.approx([0.01, 0.00775, 0.0055, 0.00325])


def test_a_rate_given_after_the_schedule_has_ended_applies(tmp_path):
    trainer(Pick, out=tmp_path, total_steps=100).learn(100)
    assert resume(tmp_path, lr=1e-4).learn(1).metrics["lr"] == 1e-4


def test_a_resumed_run_plays_new_episodes(tmp_path):
    trainer(first := Pick(), out=tmp_path).learn(64)
    resume(tmp_path, second := Pick()).learn(64)
    assert not set(first.seeds) & set(second.seeds)


def test_only_a_registered_id_is_reopened_unasked(tmp_path):
    gym.register("ResumedPick-v0", Pick)
    trainer("ResumedPick-v0", env_config={"n": 3}, out=tmp_path / "id").learn(1)
    assert resume(tmp_path / "id", None).learn(1).policy.action_space.n == 3
    trainer("tests.toys:Pick", env_config={"n": 3}, out=tmp_path / "code").learn(1)
    with pytest.raises(maskrl.CheckpointError, match=r"tests\.toys:Pick.*--env"):
        resume(tmp_path / "code", None)
    assert resume(tmp_path / "code", Pick).policy.action_space.n == 3


def test_a_config_that_json_cannot_hold_is_asked_for(tmp_path):
    config = {"offset": np.ones(6)}
    trainer(Pick, env_config=config, out=tmp_path).learn(1)
    with pytest.raises(maskrl.CheckpointError, match="Pass env_config again"):
        resume(tmp_path)
    assert resume(tmp_path, env_config=config).steps == 256


def test_a_resume_that_cannot_work_is_refused(tmp_path):
    trainer(Pick, out=tmp_path).learn(1)
    with pytest.raises(maskrl.SettingsError, match="hidden cannot change"):
        resume(tmp_path, hidden=(8,))
    with pytest.raises(maskrl.SpaceError, match="action space"):
        resume(tmp_path, Pick(n=4))


def test_another_run_is_never_overwritten_unasked(tmp_path):
    early = trainer(Pick, out=tmp_path, seed=2)
    old = trainer(Pick, out=tmp_path, eval_env=Pick).learn(512)
    before = contents(tmp_path)
    for attempt in (lambda: trainer(Pick, out=tmp_path), lambda: early.learn(1)):
        with pytest.raises(maskrl.CheckpointError, match="overwrite=True"):
            attempt()
    new = trainer(Pick, out=tmp_path, overwrite=True, seed=1)
    assert contents(tmp_path) == before

    new.learn(1)
    assert same_weights(maskrl.load(tmp_path), new.policy) and logged(tmp_path, "steps") == [256]
    assert not (tmp_path / "best" / "policy.json").exists()
    with pytest.raises(maskrl.CheckpointError, match="Another trainer has written"):
        old.learn(1)


def test_two_trainers_cannot_write_at_once(tmp_path):
    class Intruder(maskrl.Callback):
        def on_update(self, trainer, metrics):
            with pytest.raises(maskrl.CheckpointError, match="is writing"):
                resume(tmp_path).learn(1)

    assert trainer(Pick, out=tmp_path, callbacks=Intruder()).learn(1).steps == 256


def test_resuming_into_another_folder_leaves_the_first(tmp_path):
    trainer(Pick, out=tmp_path / "a").learn(1)
    before = contents(tmp_path / "a")
    resume(tmp_path / "a", out=tmp_path / "b").learn(1)
    assert contents(tmp_path / "a") == before and resume(tmp_path / "b").steps == 512


def test_rows_logged_after_the_last_checkpoint_are_dropped_on_resume(tmp_path):
    class Killed(maskrl.Callback):
        def on_update(self, trainer, metrics):
            if metrics["updates"] == 3:
                shutil.copytree(tmp_path / "live", tmp_path / "killed", ignore=lambda *_: [".lock"])

    trainer(Pick, out=tmp_path / "live", callbacks=Killed(), save_seconds=1e9).learn(768)
    with (tmp_path / "killed" / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 10')
    resume(tmp_path / "killed").learn(1)
    assert logged(tmp_path / "killed", "steps") == [256, 512]


def test_ctrl_c_in_mid_update_saves_the_last_whole_update(tmp_path, monkeypatch):
    expected, step = trainer(Pick).learn(512), Adam.step

    def interrupted(self, *args):
        if self.steps == 140:
            raise KeyboardInterrupt
        return step(self, *args)

    monkeypatch.setattr(Adam, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer(Pick, out=tmp_path).learn(10_000)
    resumed = resume(tmp_path)
    assert resumed.steps == 512 and same_weights(resumed.policy, expected.policy)
    assert same_weights(learner_state(resumed), learner_state(expected))


def test_ctrl_c_at_any_line_leaves_weights_counts_and_log_in_step(tmp_path):
    def interrupt_at(target):
        lines = 0

        def trace(frame, event, arg):
            nonlocal lines
            if not frame.f_code.co_filename.endswith(
                ("ppo.py", "trainer.py", "online.py", "learner.py", "run_folder.py")
            ):
                return None
            lines += event == "line"
            if lines == target:
                raise KeyboardInterrupt
            return trace

        return trace

    previous, interrupted = sys.gettrace(), 0
    for target in range(20, 500, 3):
        folder = tmp_path / str(target)
        ppo = trainer(Pick(), out=folder, epochs=1, save_seconds=0).learn(16)
        sys.settrace(interrupt_at(target))
        try:
            ppo.learn(32)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(previous)
        saved = resume(folder, Pick())
        assert learner_state(saved)["learner.adam.steps"] * 16 == saved.steps == ppo.steps
        assert logged(folder, "steps") == list(range(16, ppo.steps + 1, 16))
    assert interrupted == 160


def test_the_config_is_kept_when_the_environment_comes_from_another_factory(tmp_path):
    trainer(Pick, env_config={"length": 8}, out=tmp_path, hidden=None).learn(1)
    resume(tmp_path, Pick(length=8)).learn(1)
    resumed = resume(tmp_path, lambda **config: Pick(**config), hidden=(64, 64))
    assert resumed.learn(1).metrics["length"] == 8


def test_the_best_policy_moves_with_the_run_and_is_scored_anew(tmp_path):
    first = trainer(Pick, eval_env=lambda: Pick(length=50), out=tmp_path / "a", lr=1e-5).learn(1)
    moved = resume(tmp_path / "a", eval_env=Pick, out=tmp_path / "b", lr=0.01).learn(0)
    assert same_weights(maskrl.load(tmp_path / "b" / "best"), first.best_policy)
    moved.learn(3000)
    assert same_weights(maskrl.load(tmp_path / "b" / "best"), moved.policy)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_fault_in_the_metrics_file_does_not_cost_the_weights(is_interrupted, tmp_path):
    class Block(maskrl.Callback):
        def on_update(self, trainer, metrics):
            if metrics["steps"] == 30:
                (tmp_path / "metrics.jsonl").unlink()
                (tmp_path / "metrics.jsonl").mkdir()
                if is_interrupted:
                    raise KeyboardInterrupt

    ppo = trainer(Pick(), rollout_steps=10, out=tmp_path, callbacks=[Block()])
    with pytest.raises(KeyboardInterrupt if is_interrupted else maskrl.CheckpointError):
        ppo.learn(100)
    assert maskrl.PPO.resume(tmp_path, Pick).steps == ppo.steps == (30 if is_interrupted else 40)
