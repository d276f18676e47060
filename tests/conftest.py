import gc

import pytest
import torch

from benchmarks.ray_loopback import ray_on_loopback

# With PyTorch, Numba and Ray loaded, each full collection is slow, so they are made rarer.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run side by side, and threads that wait for a core spin."""
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def ray():
    with ray_on_loopback(cpus=2):
        import ray

        yield ray
