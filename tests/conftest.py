import pytest

from benchmarks.ray_loopback import ray_on_loopback


@pytest.fixture(scope="module")
def ray():
    with ray_on_loopback(cpus=2):
        import ray

        yield ray
