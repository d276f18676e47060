import pytest
import torch

from benchmarks.ray_loopback import ray_on_loopback


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run side by side, and threads that wait for a core spin."""
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def ray():
    with ray_on_loopback(cpus=2):
        import ray

        yield ray
