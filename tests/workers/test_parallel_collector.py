import dataclasses
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from maskrl import rules
from maskrl.training.optimizer import Adam
from tests.team_toys import Duel, Picks
from tests.toys import Fixed, Pick, box, same_weights, trainer, weights

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def workers():
    return {x.pid for x in multiprocessing.active_children() if "maskrl" in x.name}


@pytest.mark.spawn
def test_workers_learn_persist_repeat_resume_and_end(tmp_path):
    def env(index):
        made = Pick(offset=1000)
        made.lock, made.index = threading.Lock(), index
        return made

    def about(episode):
        assert episode.index == episode.env.index
        own = {"pid": os.getpid(), "seed": episode.env.seeds[0], "threads": torch.get_num_threads()}
        return {f"{name}{episode.index}": value for name, value in own.items()}

    settings = {"workers": 2, "num_envs": 5, "rollout_steps": 50, "lr": 0.01, "callbacks": about}
    with trainer(env, out=tmp_path, **settings) as ppo:
        pids, metrics = workers(), ppo.learn(2500).metrics
        assert (ppo.steps, metrics["worker_restarts"]) == (2500, 0) and metrics["return"] > 3.5
        assert {metrics[f"custom/pid{i}"] for i in range(5)} == pids == workers() and len(pids) == 2
        assert len({metrics[f"custom/seed{i}"] for i in range(5)}) == 5
        assert metrics["custom/threads4"] == 1 and weights(ppo.policy)["normalizer.count"] == 2500
    assert not workers()
    with trainer(env, **settings) as again:
        assert same_weights(again.learn(1000).learn(1500).policy, ppo.policy)
    with maskrl.PPO.resume(tmp_path, env, workers=1, lr=0, progress=False) as resumed:
        metrics = resumed.learn(1).metrics  # Stale statistics would show as a distance.
        assert metrics["kl"] < 1e-9 and metrics["return"] > 3.5


@pytest.mark.parametrize("env", [Pick, Picks])
def test_the_workers_of_a_dropped_trainer_end_at_once(env):
    gc.disable()  # It must not take the collector of reference cycles.
    try:
        policy = trainer(env, workers=1).learn(1).policy
        assert policy is not None and not workers()
    finally:
        gc.enable()


def test_files_that_a_worker_never_closed_are_flushed_at_its_end(tmp_path):
    class Logs(Pick):
        def step(self, action):
            if not hasattr(self, "file"):
                self.file = (tmp_path / "env.txt").open("wb")
            self.file.write(b"s")
            return super().step(action)

    class Notes(maskrl.Callback):
        def on_step(self, step):
            if not hasattr(self, "file"):
                self.file = (tmp_path / "callback.txt").open("w")
            self.file.write("s")

    with trainer(Logs, workers=1, num_envs=1, rollout_steps=4, callbacks=Notes()) as ppo:
        ppo.learn(1)
    assert [(tmp_path / x).read_text() for x in ("env.txt", "callback.txt")] == ["ssss"] * 2


@pytest.mark.parametrize("mode", ["w", "w+", "a+"])
def test_a_file_that_is_open_for_writing_is_not_sent(mode, tmp_path):
    with (
        (tmp_path / "notes.txt").open(mode) as file,
        pytest.raises(maskrl.SettingsError, match=r"callbacks cannot be sent.*notes.txt"),
    ):
        trainer(Pick, workers=1, callbacks=lambda episode: print(episode.length, file=file))


def test_workers_build_no_learners():
    def optimizers(episode):
        return {"optimizers": sum(type(x) is Adam for x in gc.get_objects())}

    settings = {"num_envs": 1, "rollout_steps": 5, "callbacks": optimizers}
    assert trainer(Pick, **settings).learn(1).metrics["custom/optimizers"] > 0
    with trainer(Pick, workers=1, **settings) as ppo:
        assert ppo.learn(1).metrics["custom/optimizers"] == 0


def test_a_vector_environment_with_rules_memory_and_an_encoder():
    action = spaces.Dict(order=spaces.MultiDiscrete([4] * 3), spend=box(1, low=0, high=5))

    def env():
        return gym.vector.SyncVectorEnv([lambda: Fixed(box(2, low=0, high=3), action)] * 2)

    rule = [rules.NoRepeat("order"), rules.Bounds("spend", high="obs.0"), lambda obs, chosen: None]
    with trainer(
        env, workers=2, rule=rule, memory="lstm", encoder=lambda: nn.Linear(2, 4), lr=0
    ) as ppo:
        assert ppo.learn(200).metrics["kl"] < 1e-8 and ppo.steps >= 200


def test_a_team_with_a_central_critic_and_a_frozen_controller():
    names = {"agent_0": "a", "agent_1": "b", "agent_2": "script"}
    frozen = {"script": lambda env, agent: env.best[agent]}
    settings = {"policies": names, "frozen": frozen, "critic": "central", "lr": 0.01}
    with trainer(lambda: Picks((3, 5, 4)), workers=2, **settings) as ppo:
        assert ppo.learn(8000).metrics["return"] > 13.5 and list(ppo.policy) == ["a", "b"]


def test_self_play_with_a_policy_that_only_workers_have_met(tmp_path):
    class Uneven(Duel):
        def observation_space(self, agent):
            return spaces.Discrete(3 if agent == "A" else 4)

    settings = {"policies": lambda agent: agent.lower(), "self_play": True, "pool_every": 500}
    with trainer(Uneven, workers=2, out=tmp_path, lr=0.02, **settings) as ppo:
        assert list(ppo.policy) == ["a"]
        ppo.learn(5000)
    team = maskrl.load(tmp_path)
    assert [team.act({"B": shown})["B"] for shown in (0, 1)] == [0, 1]


@posix_only
@pytest.mark.spawn
def test_a_killed_worker_is_replaced_until_the_limit():
    with trainer(Pick, workers=2, lr=0.01, max_restarts=1) as ppo:
        os.kill(first := min(workers()), signal.SIGKILL)
        with pytest.warns(UserWarning, match=r"died \(exit code -9\).*1 of max_restarts=1"):
            metrics = ppo.learn(3072).metrics
        assert (metrics["worker_restarts"], metrics["dropped_rollouts"], ppo.steps) == (1, 1, 3072)
        assert metrics["return"] > 4 and len(workers() - {first}) == 2
        os.kill(min(workers()), signal.SIGKILL)
        with pytest.raises(maskrl.WorkerError, match="max_restarts=1 is used up"):
            ppo.learn(1)
    assert not workers()


def test_the_users_exception_arrives_at_once_with_its_traceback():
    def divides(env, obs, reward):
        return obs, 1 / 0

    def env(index):
        return Pick(spoil=divides if index else lambda *_: time.sleep(1e6))

    with trainer(env, workers=2, num_envs=2) as ppo, pytest.raises(ZeroDivisionError) as caught:
        ppo.learn(1)
    assert isinstance(caught.value, maskrl.WorkerError) and not workers()
    assert all(
        x in str(caught.value) for x in ("Worker 1", "in divides", "division by zero", "workers=0")
    )


def test_a_factory_finds_an_id_that_was_registered_here_and_sys_exit_is_an_error(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Quits-v0", lambda: Pick(spoil=lambda *_: sys.exit(0)))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with (
        trainer(lambda: gym.make("Quits-v0", disable_env_checker=True), workers=1) as ppo,
        pytest.raises(maskrl.WorkerError, match="SystemExit: 0"),
    ):
        ppo.learn(1)


def test_an_id_for_a_stock_environment_is_sent_too_and_one_that_cannot_be_is_refused(monkeypatch):
    short = dataclasses.replace(gym.spec("CartPole-v1"), id="Short-v0", max_episode_steps=3)
    lock = threading.Lock()
    locked = dataclasses.replace(short, id="Locked-v0", entry_point=lambda: lock and Pick())
    for spec in (short, locked):
        monkeypatch.setitem(gym.registry, spec.id, spec)
    with trainer(lambda: gym.make("Short-v0"), workers=1) as ppo:
        assert ppo.learn(1).metrics["length"] == 3
    with pytest.raises(maskrl.SettingsError, match="env cannot be sent to a worker"):
        trainer("Locked-v0", workers=1)


@pytest.mark.spawn
def test_a_nan_keeps_its_class_and_a_stuck_step_shows_where():
    def spoil(env, obs, reward):
        while env.steps == 20:
            time.sleep(1)
        return obs, np.nan if env.n == 3 else reward

    with (
        trainer(lambda: Pick(n=3, spoil=spoil), workers=1) as ppo,
        pytest.raises(maskrl.NonFiniteError, match="worker 0: environment 0, step 1 "),
    ):
        ppo.learn(1)
    with trainer(lambda: Pick(spoil=spoil), workers=1, worker_timeout=3) as ppo:
        with pytest.raises(maskrl.WorkerError, match=r"(?s)stuck for 3 seconds.*in spoil"):
            ppo.learn(10_000)
        assert ppo.steps == 256 and not workers()


def test_what_cannot_work_is_refused():
    lock = threading.Lock()
    for env, keywords, message in [
        (Pick(), {}, "env is one instance"),
        (Pick, {"num_envs": 1}, "at least one each"),
        (Pick, {"callbacks": lambda episode: {"held": lock.locked()}}, "callbacks cannot be sent"),
    ]:
        with pytest.raises(maskrl.SettingsError, match=message):
            trainer(env, workers=2, **keywords)


SCRIPT = """
import multiprocessing, signal, sys, time
import gymnasium as gym
import maskrl
from tests.toys import Pick

class Slow(Pick):
    def step(self, action):
        time.sleep(1e6 * (self.steps > 150))
        return super().step(action)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
gym.register("Slow-v0", "__main__:Slow")
ppo = maskrl.PPO("Slow-v0", workers=2, progress=False).learn(1)
print(*(x.pid for x in multiprocessing.active_children()), flush=True)
ppo.learn(int(sys.argv[1]))
"""


@posix_only
@pytest.mark.parametrize("how", [None, "SIGINT", "SIGKILL"])
def test_no_worker_outlives_a_script_that_has_no_main_guard(how, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    }
    command = [sys.executable, script, "1" if how else "0"]
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, start_new_session=True
    ) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        if how:
            time.sleep(0.5)
            (os.killpg if how == "SIGINT" else os.kill)(parent.pid, getattr(signal, how))
        assert parent.wait(60) == (-getattr(signal, how) if how else 0) and len(pids) == 2
    deadline = time.monotonic() + 30
    while any(
        x.pid in pids and x.info["status"] != "zombie" for x in psutil.process_iter(["status"])
    ):
        assert time.monotonic() < deadline
        time.sleep(0.1)
