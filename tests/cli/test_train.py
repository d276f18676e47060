import json
import os
import signal
import subprocess
import sys
import time

import pytest

import maskrl
from benchmarks.taxi import taxi_id
from tests.cli.commands import SMALL, result_of, run

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def settings_of(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def start_training(folder, **popen_arguments):
    """Start an endless run, which saves after every update, in a process of its own."""
    command = ["train", taxi_id(), "--steps", "1e9", "--out", str(folder), "--save-seconds", "0"]
    return subprocess.Popen([sys.executable, "-m", "maskrl", *command, *SMALL], **popen_arguments)


def wait_for_updates(folder, process, count):
    deadline = time.monotonic() + 180
    metrics = folder / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= count):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_train_prints_plain_lines_and_eval_scores_beside_random(tmp_path):
    output = run("train", taxi_id(), "--steps", 500, "--out", tmp_path, *SMALL).stdout
    last = output.splitlines()[-2]
    assert all(x in last for x in ("512/512", "return", "steps/s", "left", "% legal"))
    assert "\x1b" not in output and "\r" not in output
    assert settings_of(tmp_path)["total_steps"] == 500

    result = result_of("eval", tmp_path, "--episodes", 3)
    assert (
        result["returns"] == maskrl.evaluate(maskrl.load(tmp_path), taxi_id(), episodes=3).returns
    )
    assert result["random"]["returns"] == maskrl.evaluate("random", taxi_id(), episodes=3).returns
    assert "random legal" in run("eval", tmp_path, "--episodes", 1).stdout


def test_resume_finishes_an_interrupted_run_and_otherwise_adds(tmp_path):
    for name, command in [("a", []), ("b", [taxi_id(), "--steps", 256, "--out"])]:
        maskrl.PPO(taxi_id(), out=tmp_path / name, rollout_steps=4, total_steps=256).learn(64)
        assert result_of("train", "--resume", *command, tmp_path / name)["steps"] == 256
    assert "has finished" in run("train", "--resume", tmp_path / "a").stderr
    assert result_of("train", "--resume", tmp_path / "a", "--steps", 64)["steps"] == 320
    assert settings_of(tmp_path / "a")["total_steps"] == 320


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.toml", "lr = 3e-4\nhidden = [4]\nepochs = 9\nnormalize-obs = false", "utf-8"),
        ("a.yaml", "lr: 3e-4\r\nhidden: [4]\r\nepochs: 9\r\nnormalize_obs: false", "utf-8-sig"),
        ("a.json", '{"lr": 3e-4, "hidden": [4], "epochs": 9, "normalize_obs": false}', "utf-16"),
    ],
)
def test_settings_come_from_a_file_and_flags_win(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    flags = ["--config", tmp_path / name, "--epochs", 1, "--rollout-steps", 2]
    result_of("train", "CartPole-v1", "--steps", 1, "--out", tmp_path / "run", *flags)
    expected = {"lr": 3e-4, "hidden": [4], "epochs": 1, "normalize_obs": False}
    assert expected.items() <= settings_of(tmp_path / "run").items()


def test_a_killed_run_loads_and_resumes(tmp_path):
    with start_training(tmp_path, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for_updates(tmp_path, process, 5)
            for _ in range(30):  # It saves after every update, so these race with the writer.
                assert maskrl.load(tmp_path).act(0, mask=[0, 1, 0, 0, 0, 0]) == 1
        finally:
            process.kill()
    steps = maskrl.PPO.resume(tmp_path, progress=False).learn(1).steps
    rows = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["steps"] for row in rows] == list(range(64, steps + 1, 64))


@posix_only
def test_a_terminal_gets_a_live_bar_and_ctrl_c_saves(tmp_path):
    terminal, other_end = os.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}

    def with_ctrl_c():  # A shell starts background jobs with the signal ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_training(
        tmp_path, env=env, stdout=other_end, stderr=subprocess.PIPE, preexec_fn=with_ctrl_c
    ) as process:
        os.close(other_end)
        try:
            shown = b""
            while shown.count(b"% legal") < 2:
                shown += os.read(terminal, 4096)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
            os.close(terminal)
    assert b"\r\x1b[2K" in shown and b"steps/s" in shown
    assert process.returncode == 130 and "Traceback" not in errors
    assert f"saved {maskrl.PPO.resume(tmp_path).steps:,} steps" in errors


def test_a_run_is_resumed_into_another_folder_and_stays_as_it_was(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    run("train", taxi_id(), "--steps", 500, "--out", first, *SMALL)
    before = (first / "run.json").read_bytes()
    run("train", "--resume", first, "--steps", 500, "--out", second)
    assert json.loads((second / "run.json").read_text())["counts"]["steps"] == 1024
    assert (first / "run.json").read_bytes() == before
