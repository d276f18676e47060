"""SIGTERM and SIGHUP save a run before they end its process."""

import faulthandler
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from torch import nn

import maskrl
from maskrl.training.run_folder import RunFolder
from tests.toys import Pick, trainer

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

SCRIPT = """
import os, signal, sys
import maskrl
from maskrl.training.run_folder import RunFolder
from tests.toys import Pick, trainer

folder, name, how = sys.argv[1:]
signal.signal(getattr(signal, name), signal.SIG_DFL)  # Under nohup, SIGHUP starts ignored.
send = lambda: os.kill(os.getpid(), getattr(signal, name))

def spoil(env, obs, reward):
    if env.steps == 45:
        if how in ("twice", "after an error"):
            save = RunFolder.save
            RunFolder.save = lambda *arguments: (send(), save(*arguments))
        if how == "after an error":
            raise ConnectionError("the simulator has gone")
        try:
            send()
        except BaseException:
            if how in ("once", "twice"):
                raise
        while how == "stuck":
            send()
    return obs, reward

trainer(Pick(spoil=spoil), rollout_steps=10, out=folder).learn(1000)
"""


@pytest.mark.parametrize(
    ("name", "how", "steps"),
    [
        ("SIGTERM", "once", 40),
        ("SIGHUP", "twice", 40),
        ("SIGTERM", "swallowed", 50),
        ("SIGTERM", "stuck", 40),
        ("SIGTERM", "after an error", 40),
    ],
)
def test_the_run_is_saved_and_the_process_ends_by_the_signal(name, how, steps, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path, name, how]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == -getattr(signal, name), done.stderr
    assert f"ended by {name}" in done.stderr and f"saved {steps} steps" in done.stderr
    assert ("the simulator has gone" in done.stderr) == (how == "after an error")
    assert maskrl.PPO.resume(tmp_path, Pick).steps == steps


WITH_LEARNERS = """
import multiprocessing, os, signal, sys
import torch
from tests.toys import Pick, trainer

folder, name = sys.argv[1:]
trainer_pid = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.

class Sends(torch.nn.Linear):
    def forward(self, x):
        if os.getpid() == trainer_pid and torch.is_grad_enabled() and os.environ.pop("ARMED", ""):
            os.killpg(0, getattr(signal, name))
        return super().forward(x)

ppo = trainer(Pick(), encoder=Sends(6, 4), rollout_steps=10, learners=2, out=folder).learn(20)
print(*(x.pid for x in multiprocessing.active_children()), flush=True)
os.environ["ARMED"] = "yes"
ppo.learn(1000)
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_to_all_learners_in_an_update_leaves_the_one_before(name, tmp_path):
    """A scheduler or a terminal signals the whole process group, which here is a new one."""
    done = subprocess.run(
        [sys.executable, "-c", WITH_LEARNERS, tmp_path, name],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=300,
    )
    assert done.returncode == -getattr(signal, name), done.stderr
    assert "saved 20 steps" in done.stderr and "WorkerError" not in done.stderr
    assert not psutil.pid_exists(int(done.stdout))
    assert maskrl.PPO.resume(tmp_path, Pick, encoder=nn.Linear(6, 4)).steps == 20


def test_a_handler_that_c_code_has_set_stays(tmp_path):
    with (tmp_path / "stacks").open("w") as stacks:
        faulthandler.register(signal.SIGHUP, stacks)
        try:
            trainer(Pick, out=tmp_path / "run").learn(1)
            signal.raise_signal(signal.SIGHUP)
        finally:
            faulthandler.unregister(signal.SIGHUP)
    assert "most recent call first" in (tmp_path / "stacks").read_text()


def test_the_users_handlers_stay_and_ours_go(tmp_path):
    heard = []

    def terminate(episode):
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        ppo = trainer(Pick(), rollout_steps=5, out=tmp_path, callbacks=terminate).learn(15)
        assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, before)
        signal.signal(signal.SIGHUP, hangup)
    assert ppo.steps == 15 and heard == [signal.SIGTERM] * 3


def test_a_run_may_learn_outside_the_main_thread(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        steps = thread.submit(trainer(Pick, out=tmp_path).learn, 1).result().steps
    assert maskrl.PPO.resume(tmp_path, Pick).steps == steps


def test_an_interruption_of_the_last_save_loses_nothing(tmp_path, monkeypatch):
    save = RunFolder.save

    def interrupted(folder, policy, document, *rest):
        if document["counts"]["steps"] == 30:
            monkeypatch.undo()
            raise KeyboardInterrupt
        save(folder, policy, document, *rest)

    monkeypatch.setattr(RunFolder, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer(Pick(), rollout_steps=10, out=tmp_path).learn(30)
    assert maskrl.PPO.resume(tmp_path, Pick).steps == 30
