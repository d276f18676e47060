import gc
import multiprocessing.forkserver
import os
import sys
from unittest import mock

import gymnasium as gym
import pytest
import torch

from benchmarks.ray_loopback import ray_on_loopback
from maskrl.workers import process_backend
from maskrl.workers.server import _THREAD_COUNT_VARIABLES

# With PyTorch, Numba and Ray loaded, each full collection is slow, so they are made rarer.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run side by side, and threads that wait for a core spin."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def fork_server():
    """A process that has imported what every worker imports first, and none of the tests."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["maskrl.policy.model"])
    with mock.patch.dict(os.environ, dict.fromkeys(_THREAD_COUNT_VARIABLES, "1")):
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture(autouse=True)
def quick_workers(request, monkeypatch):
    """Spare each worker the seconds of importing PyTorch, unless the test is marked `spawn`."""
    if sys.platform == "linux" and not request.node.get_closest_marker("spawn"):
        monkeypatch.setattr(process_backend, "_CONTEXT", request.getfixturevalue("fork_server"))


@pytest.fixture(autouse=True)
def no_ids_of_rllib():
    """RLlib leaves ids in Gymnasium's registry, for which every later worker would import it."""
    for name in [x for x in gym.registry if x.startswith("rllib-")]:
        del gym.registry[name]


@pytest.fixture(scope="module")
def ray():
    with ray_on_loopback(cpus=2):
        import ray

        yield ray
