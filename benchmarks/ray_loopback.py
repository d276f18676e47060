"""The one way that anything in this repository starts Ray: on this machine, contacting no other.

Import this before Ray, which reads some of these variables on import.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")


@cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """One for the process: Ray writes its token there once, and each later start reads it."""
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


@contextmanager
def _own_home() -> Iterator[None]:
    """At start-up Ray asks cloud metadata addresses where it runs, even with usage statistics off,
    unless the home folder holds a bootstrap config."""
    home = _home().name
    (Path(home) / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n", encoding="utf-8")
    with mock.patch.dict(os.environ, {"HOME": home, "USERPROFILE": home}):
        yield


@contextmanager
def ray_on_loopback(cpus: int = 1) -> Iterator[None]:
    with _own_home():
        import ray

        ray.init(address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def cluster_on_loopback(head_cpus: int) -> Iterator[Any]:
    """A `ray.cluster_utils.Cluster` with a head node, which this process has not joined."""
    with _own_home():
        import ray
        from ray.cluster_utils import Cluster

        head = {"num_cpus": head_cpus, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
