"""The one way that anything in this repository starts Ray: on this machine, contacting no other."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def ray_on_loopback(cpus: int = 1) -> Iterator[None]:
    """Enter this before importing Ray, which reads some of these variables on import.

    At start-up Ray asks cloud metadata addresses where it runs, even with usage statistics off,
    unless the home folder holds a bootstrap config.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n", encoding="utf-8")
        variables = {
            "HOME": home,
            "USERPROFILE": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        with mock.patch.dict(os.environ, variables):
            import ray

            ray.init(address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)
            try:
                yield
            finally:
                ray.shutdown()
