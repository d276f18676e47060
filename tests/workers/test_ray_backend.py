"""A real two-node Ray cluster on loopback."""

import importlib
import io
import os
import re
import runpy
import shutil
import signal
import socket
import sys
import time
import zipfile
from pathlib import Path
from unittest import mock

import pytest

import maskrl
from benchmarks.ray_loopback import cluster_on_loopback
from examples.history import write_history
from maskrl.workers import ray_modules
from maskrl.workers.ray_backend import RayBackend
from tests.toys import Pick, same_weights, trainer, weights
from tests.training.test_data_parallel import assert_same_to_rounding

pytestmark = [
    pytest.mark.xdist_group("cluster"),
    pytest.mark.skipif(os.name != "posix", reason="needs POSIX"),
]
EXAMPLES = Path(__file__).parents[2] / "examples"
UPLOAD_SECONDS = "RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S"


def test_an_unreachable_cluster_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(maskrl.WorkerError, match=f"Cannot reach a Ray cluster at '{address}'"):
            trainer(Pick, cluster=address, cluster_timeout=3)
    with pytest.raises(maskrl.WorkerError, match="refused"):
        trainer(Pick, cluster=address)


@pytest.fixture(scope="module")
def cluster():
    with cluster_on_loopback(head_cpus=2) as cluster:
        yield cluster


def test_training_survives_a_killed_actor_and_a_lost_node(cluster, tmp_path, monkeypatch):
    """The environment's module is nowhere that a node could import it from.

    Ray's own hold on the upload has ended by the time that the last node fetches it.
    """
    monkeypatch.setenv(UPLOAD_SECONDS, "5")
    (tmp_path / "far_env.py").write_text("from tests.toys import Pick\nclass Far(Pick): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    RayBackend(cluster.address, 90, None)  # Joins now, so as not to join at the node that is lost.
    env, node = importlib.import_module("far_env").Far, cluster.add_node(num_cpus=1)

    def where(episode):
        import ray

        is_far = ray.get_runtime_context().get_node_id() == node_id
        is_shipped = "runtime_resources" in sys.modules["far_env"].__file__
        return {f"pid{episode.index}": os.getpid(), "far": is_far, "shipped": is_shipped}

    node_id, settings = (
        node.node_id,
        {"num_envs": 3, "rollout_steps": 100, "lr": 0.01, "cluster_timeout": 90},
    )
    with trainer(env, cluster=cluster.address, workers=3, callbacks=where, **settings) as ppo:
        metrics = ppo.learn(300).metrics
        assert (metrics["custom/far"], metrics["custom/shipped"]) == (pytest.approx(1 / 3), 1)
        os.kill(int(metrics["custom/pid0"]), signal.SIGKILL)
        with pytest.warns(UserWarning, match="Worker 0 died"):
            assert ppo.learn(300).metrics["worker_restarts"] == 1
        cluster.remove_node(node, allow_graceful=False)
        with pytest.warns(UserWarning, match="died"):
            metrics = ppo.learn(3000).metrics  # With no room for a third, two go on.
        assert (
            metrics["dropped_rollouts"] == 2
            and metrics["custom/far"] == 0
            and metrics["return"] > 4
        )
        # On one machine the nodes share what they have fetched.
        fetched = Path(cluster.head_node.get_runtime_env_dir_path())
        (far_env,) = fetched.glob("py_modules_files/*/far_env.py")
        shutil.rmtree(far_env.parent)
        cluster.add_node(num_cpus=1, resources={"far": 1})
        for _ in range(3000):
            if all(f"custom/pid{i}" in ppo.learn(1).metrics for i in range(3)):
                break
        else:
            pytest.fail("the third worker never came back")


@pytest.fixture
def ray(cluster):
    import ray

    ray.init(cluster.address, ignore_reinit_error=True)
    if "far" not in ray.cluster_resources():
        cluster.add_node(num_cpus=1, resources={"far": 1})
    return ray


def test_a_cluster_without_the_resources_says_so(ray):
    with pytest.raises(maskrl.WorkerError, match=r"no room in 2 seconds.*0 of 0 GPU"):
        trainer(Pick, cluster="auto", workers=1, worker_resources={"GPU": 1}, cluster_timeout=2)


def test_a_dropped_upload_comes_back_as_it_was_first_sent(ray, tmp_path, monkeypatch):
    from ray.experimental.internal_kv import _internal_kv_get

    module = tmp_path / "shop.py"
    module.write_text("PRICE = 1\n")
    monkeypatch.setattr(ray_modules, "user_module_paths", lambda: [str(module)])
    monkeypatch.setenv(UPLOAD_SECONDS, "2")
    modules = ray_modules.UploadedModules()
    (uri,) = modules.runtime_env()["py_modules"]
    module.write_text("PRICE = 2\n")
    deadline = time.monotonic() + 30
    while _internal_kv_get(uri) is not None:
        assert time.monotonic() < deadline, "Ray kept the upload"
        time.sleep(0.1)
    modules.renew()
    assert zipfile.ZipFile(io.BytesIO(_internal_kv_get(uri))).read("shop.py") == b"PRICE = 1\n"


def test_no_cluster_is_started_after_a_shutdown(ray):
    backend = RayBackend("auto", 5, None)
    ray.shutdown()
    with mock.patch.object(ray, "init", side_effect=AssertionError("a cluster was started")):
        for call in (lambda: backend.share(b""), lambda: backend.start(0)):
            with pytest.raises(maskrl.WorkerError, match="Ray has been shut down"):
                call()


def test_a_ray_dataset_is_read_in_order(ray):
    rows = [
        {"obs": [float(t), 0.0], "action": t % 2, "reward": t, "done": t % 5 == 4}
        for t in range(40)
    ]
    data = maskrl.read_dataset(
        ray.data.from_items(rows, override_num_blocks=7).map(lambda row: row)
    )
    assert data.returns.tolist() == [10 + 25 * episode for episode in range(8)]


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_tune_example(ray, tmp_path, monkeypatch, capsys):
    run_example(
        "tune_sweep.py", "--steps", 4096, "--trials", 2, "--out", tmp_path, monkeypatch=monkeypatch
    )
    folder = re.search(r"the best is in (\S+)", capsys.readouterr().out)[1]
    assert maskrl.load(folder).action_space.n == 2


def test_job_3_runs_whole_on_a_remote_node(ray, tmp_path, monkeypatch):
    write_history(tmp_path / "logs" / "a.json", 1000)
    arguments = (tmp_path / "logs").as_uri(), "--out", tmp_path / "run", "--resource", "far"
    run_example("remote_clone.py", *arguments, monkeypatch=monkeypatch)
    assert maskrl.evaluate(tmp_path / "run", "examples.history:Queue").mean_return > -5.5


def test_a_learner_on_another_node_gives_the_same_update_and_its_loss_is_an_error(
    cluster, ray, tmp_path
):
    """Only the new node has room for a learner with three threads."""
    node = cluster.add_node(num_cpus=3)
    shared = {"cluster": "auto", "workers": 0, "learners": 2, "cluster_timeout": 90}
    alone = trainer(Pick)
    before = weights(alone.policy)
    with trainer(Pick, **shared, threads=3, out=tmp_path) as together:
        assert_same_to_rounding(before, alone.learn(1), together.learn(1))
        before = weights(together.policy)
        cluster.remove_node(node, allow_graceful=False)
        with pytest.raises(maskrl.WorkerError, match=r"Learner 1 died|lost their connection"):
            together.learn(1)
    assert same_weights(before, maskrl.load(tmp_path))

    with pytest.raises(maskrl.WorkerError, match=r"1 of 2 learners have found no room in 1 s"):
        trainer(Pick, **shared | {"cluster_timeout": 1}, threads=3)
