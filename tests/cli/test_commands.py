import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import maskrl
from benchmarks.taxi import taxi_id
from maskrl.cli.main import main

SMALL = ["--num-envs", "2", "--rollout-steps", "32", "--hidden", "8,8"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def result_of(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def settings_of(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def start(folder, **streams):
    command = ["train", taxi_id(), "--steps", "1e9", "--out", str(folder), "--save-seconds", "0"]
    return subprocess.Popen([sys.executable, "-m", "maskrl", *command, *SMALL], **streams)


def wait_for_updates(folder, process, count):
    deadline, metrics = time.monotonic() + 180, folder / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= count):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_help_and_import_load_neither_pytorch_nor_ray():
    code = (
        "import sys, maskrl; from maskrl.cli.main import main;"
        "main(['train', '--help'], standalone_mode=False);"
        "assert not {'torch', 'ray', 'numba'} & set(sys.modules)"
    )
    assert b"--entropy-coef" in subprocess.check_output([sys.executable, "-c", code])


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


def test_code_is_named_by_flags_and_never_imported_unasked(tmp_path):
    source = tmp_path / "my_shop.py"
    source.write_text(
        "from tests.toys import Pick\nimport torch\n"
        "def net(): return torch.nn.LazyLinear(4)\n"
        "def legal(obs, info): return info['ok']\n"
        "def late(episode): return {'t': episode.env.t}\n"
    )
    out, env = tmp_path / "run", f"{source}:Pick"
    code = [
        "--encoder",
        f"{source}:net",
        "--mask",
        f"{source}:legal",
        "--callback",
        f"{source}:late",
    ]
    config = ["--env-config", "where=info.ok", "--env-config", '{"length": 3}']
    trained = result_of("train", env, "--steps", 1, "--out", out, *config, *code, *SMALL)
    assert trained["metrics"]["custom/t"] == 3
    for command in (["eval", out], ["train", "--resume", out, "--steps", 1]):
        refusal = run(*command, *code)
        assert refusal.exit_code == 1 and env in refusal.stderr and "--env" in refusal.stderr
        assert 3 in result_of(*command, *code, "--env", env)["metrics"].values()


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


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train Nope-v0 --steps 1 --out run", "Cannot open 'Nope-v0'"),
        ("train CartPole-v1 --out run", "--steps is missing"),
        ("train CartPole-v1 --steps 1", "--out DIR"),
        ("train CartPole-v1 --steps many --out run", "whole number"),
        ("train CartPole-v1 --steps 1 --out run --gamma 2", "at most 1"),
        ("train CartPole-v1 --steps 1 --out run --gama 1", "--gamma"),
        ("train CartPole-v1 --steps 1 --out run --env-config 3", "KEY=VALUE"),
        ("train CartPole-v1 --steps 1 --out run --config typo.toml", "Did you mean 'gamma'"),
        ("train CartPole-v1 --steps 1 --out run --config twice.yaml", "given twice"),
        ("train CartPole-v1 --steps 1 --out run --config absent.json", "Cannot read"),
        ("train CartPole-v1 --steps 1 --out typo.toml", "is a file"),
        ("train --resume run", "does not exist"),
        ("eval .", "holds twice.yaml, typo.toml"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("typo.toml").write_text("gama = 1")
    Path("twice.yaml").write_text("lr: 1\nlr: 2")
    result = run(*arguments.split())
    assert result.exit_code != 0 and words in result.stderr and not Path("run").exists()


def test_rules_and_memory_are_flags(tmp_path):
    env, rule = "examples.sentence:Poet", "examples.sentence:GRAMMAR"
    flags = ["--rule", rule, "--memory", "lstm", *SMALL]
    result_of("train", env, "--steps", 1, "--out", tmp_path, *flags)
    assert result_of("eval", tmp_path, "--env", env, "--episodes", 2)["random"]["episodes"] == 2


def test_a_killed_run_loads_and_resumes(tmp_path):
    with start(tmp_path, stdout=subprocess.DEVNULL) as process:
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

    streams = {"stdout": other_end, "stderr": subprocess.PIPE, "preexec_fn": with_ctrl_c}
    with start(tmp_path, env=env, **streams) as process:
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


def test_a_game_trains_resumes_and_is_scored_by_seat(tmp_path):
    flags = ["--self-play", "--eval-episodes", 4, *SMALL]
    trained = result_of("train", "classic/tictactoe-v3", "--steps", 100, "--out", tmp_path, *flags)
    assert result_of("train", "--resume", tmp_path, "--steps", 1)["steps"] == trained["steps"] + 64
    result = result_of("eval", tmp_path, "--episodes", 10)
    assert result["wins"] + result["draws"] + result["losses"] == 10
    assert [own["episodes"] for own in result["by_seat"].values()] == [5, 5]
    text = run("eval", tmp_path, "--opponent", tmp_path / "best", "--seat", "player_2").stdout
    assert "as player_2" in text and "as player_1" not in text


def test_a_team_takes_its_mapping_and_frozen_players_from_flags(tmp_path):
    env, mapping = "tests.team_toys:Picks", '{"agent_0": "own", "agent_1": "bot"}'
    flags = ["--policies", mapping, "--frozen", "bot=random", *SMALL]
    metrics = result_of("train", env, "--steps", 1, "--out", tmp_path, *flags)["metrics"]
    assert list(maskrl.load(tmp_path)) == ["own"] and "policy/bot/return" in metrics
    assert "random" in result_of("eval", tmp_path, "--env", env, "--episodes", 2)


def test_record_inspect_clone_and_fine_tune(tmp_path):
    logs, clone, env = tmp_path / "logs", tmp_path / "clone", "tests.toys:Pick"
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


def test_columns_and_bad_rows_from_the_command_line(tmp_path):
    (log := tmp_path / "log.csv").write_text("a,b,move,done\n1,2,0,0\n3,x,1,0\n5,6,1,1\n")
    columns = ["--column", "obs=a,b", "--column", "action=move"]
    refused = run("inspect", log, *columns)
    assert refused.exit_code == 1 and "row 1 (line 3)" in refused.stderr
    assert result_of("inspect", log, *columns, "--skip-bad")["skipped"] == 1
    cloned = run("clone", log, *columns, "--skip-bad", "--beta", 0, "--out", tmp_path / "run")
    assert cloned.exit_code == 0 and "maskrl: warning: Skipped 1 bad rows" in cloned.stderr


def test_only_a_run_that_compiles_says_so(tmp_path):
    script = """
from maskrl.learn.optimizer import _norm
from maskrl.report.progress import progress_display
import numpy as np

with progress_display(True, 0, 1) as display:
    _norm(np.ones(3, np.float32))
    print(display.seconds_compiling() > 0)
"""
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    cold, warm = (
        subprocess.run(
            [sys.executable, "-c", script], env=variables, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert "compiling" in cold.stderr and cold.stdout.strip() == "True"
    assert "compiling" not in warm.stderr and warm.stdout.strip() == "False"
