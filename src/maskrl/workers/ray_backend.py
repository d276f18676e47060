"""Workers as actors on a Ray cluster that the user names or has joined. None is ever started."""

import socket
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from maskrl.errors import SettingsError, WorkerError
from maskrl.workers.protocol import Status, WorkerDied
from maskrl.workers.ray_modules import UploadedModules
from maskrl.workers.server import WorkerServer

_STATUS_GROUP = "watch"
"""The concurrency group of an actor's second thread, which answers while the first collects."""


class RayBackend:
    """The `WorkerBackend` that starts a Ray actor for each worker.

    Args:
        address: The cluster to join: "auto", "HOST:PORT" or "ray://HOST:PORT".
        seconds: How long to wait for the cluster to answer, and for a worker to find resources.
        resources: What each worker needs, by Ray's names. The default is one CPU.
    """

    def __init__(self, address: str, seconds: float, resources: Mapping[str, float] | None) -> None:
        if find_spec("ray") is None:
            raise SettingsError('cluster= needs Ray: pip install "maskrl[ray]"')
        import ray

        _join_cluster(address, seconds)
        self.resource_timeout = seconds
        self._needs = {"CPU": 1, **(resources or {})}
        custom_resources = dict(self._needs)
        num_cpus = custom_resources.pop("CPU")
        num_gpus = custom_resources.pop("GPU", 0)
        self._modules = UploadedModules()
        as_actor = ray.remote(
            concurrency_groups={_STATUS_GROUP: 1},
            runtime_env=self._modules.runtime_env(),
            num_cpus=num_cpus,
            num_gpus=num_gpus,
            resources=custom_resources,
        )
        # Ray marks the class that it is given, so it gets a subclass.
        self._actor_class = as_actor(type("Worker", (WorkerServer,), {}))

    def free_worker_count(self) -> int:
        """Return for how many workers the cluster has free resources at this moment."""
        import ray

        free = ray.available_resources()
        counts = [free.get(name, 0) / need for name, need in self._needs.items() if need]
        return int(min(counts, default=1))

    def start(self, index: int) -> "RayHandle":
        _check_still_joined()
        self._modules.renew()
        return RayHandle(self._actor_class.remote(), self._modules)

    def share(self, request: bytes) -> Any:
        import ray

        _check_still_joined()
        return ray.put(request)

    def describe_resources(self) -> str:
        import ray

        total = ray.cluster_resources()
        free = ray.available_resources()
        supply = ", ".join(
            f"{free.get(name, 0):g} of {total.get(name, 0):g} {name} free" for name in self._needs
        )
        return f"Each needs {self._needs}, and the cluster has {supply}."


class RayHandle:
    """The `WorkerHandle` of a Ray actor."""

    def __init__(self, actor: Any, modules: UploadedModules) -> None:
        self._actor = actor
        self._modules = modules
        self._status: Status | None = None
        self._status_call: Future[Status] | None = None
        self._close_call: Any = None

    def submit(self, message: Any) -> Future[bytes]:
        future: Future[bytes] = Future()

        def pass_on(ray_future: Future[bytes]) -> None:
            # The worker's own errors come as replies, so any of Ray's means that the actor is lost.
            error = ray_future.exception()
            if error is None:
                future.set_result(ray_future.result())
            else:
                one_line = " ".join(str(error).split())
                future.set_exception(WorkerDied(one_line[-400:]))

        self._actor.handle.remote(message).future().add_done_callback(pass_on)
        return future

    def status(self) -> Status | None:
        if self._status is None:  # It may still be waiting for a node.
            self._modules.renew()
        call = self._status_call
        if call is not None and not call.done():
            return self._status
        if call is not None and call.exception() is None:
            self._status = call.result()
        method = self._actor.status.options(concurrency_group=_STATUS_GROUP)
        self._status_call = method.remote().future()
        return self._status

    def ask_to_stop(self, is_busy: bool) -> None:
        import ray

        # Once Ray has been shut down, a call would start a new cluster.
        if ray.is_initialized() and not is_busy:
            with suppress(Exception):
                self._close_call = self._actor.close.remote()

    def wait_or_kill(self, seconds: float) -> None:
        import ray

        if ray.is_initialized():
            with suppress(Exception):  # It may belong to a cluster that has since been left.
                ray.wait([self._close_call] if self._close_call else [], timeout=seconds)
                ray.kill(self._actor)


def check_address(cluster: Any) -> None:
    """Refuse a value of `cluster=` that is no address at all."""
    if not isinstance(cluster, str | None):
        raise SettingsError(
            f'cluster is {cluster!r}. Give "auto", or an address such as "host:6379".'
        )


def _join_cluster(address: str, seconds: float) -> None:
    """Join the cluster at `address`, or check that it is the one that this process has joined."""
    import ray

    if not ray.is_initialized():
        _check_reachable(address, seconds)
        ray.init(address=address)
    elif address != "auto" and "://" not in address:
        joined_address = ray.get_runtime_context().gcs_address
        # Only the ports are compared, since one host has many names.
        if joined_address.rpartition(":")[2] != address.rpartition(":")[2]:
            raise WorkerError(
                f"This process has joined the cluster at {joined_address}, not {address}. Pass "
                'cluster="auto", or call ray.shutdown() first.'
            )


def _check_still_joined() -> None:
    """Raise if Ray has been shut down. The next call to it would start a new cluster."""
    import ray

    if not ray.is_initialized():
        raise WorkerError(
            "Ray has been shut down, and the workers with it. Call ray.shutdown() after training, "
            "or resume the run with cluster=."
        )


def _check_reachable(address: str, seconds: float) -> None:
    """Raise if no cluster answers. Ray would retry for many minutes, and may end the process."""
    has_scheme = "://" in address
    try:
        if address != "auto":
            url = urlsplit(address if has_scheme else f"//{address}")
            if not (url.hostname and url.port):
                raise ValueError('give "auto", "HOST:PORT" or "ray://HOST:PORT"')
            socket.create_connection((url.hostname, url.port), seconds).close()
        if not has_scheme:
            ray_command = [sys.executable, "-m", "ray.scripts.scripts"]
            health_check = [*ray_command, "health-check", "--address", address]
            if subprocess.run(health_check, capture_output=True, timeout=seconds).returncode:
                raise OSError("no cluster of this Ray version is running there")
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        timed_out = isinstance(error, subprocess.TimeoutExpired)
        reason = f"no answer in {seconds:g} seconds" if timed_out else error
        raise WorkerError(
            f"Cannot reach a Ray cluster at {address!r}: {reason}. Start one with `ray start "
            "--head` or ray.init(), or leave cluster out to use processes on this machine."
        ) from None
