"""Workers as actors on a Ray cluster that the user names or has joined. None is ever started."""

import inspect
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from maskrl.errors import SettingsError, WorkerError
from maskrl.workers.server import Status, WorkerDied, WorkerServer

_WATCH = "watch"
"""The actor's second thread, which answers while the first collects."""


class RayBackend:
    def __init__(self, address: str, seconds: float, resources: Mapping[str, float] | None) -> None:
        if find_spec("ray") is None:
            raise SettingsError('cluster= needs Ray: pip install "maskrl[ray]"')
        import ray

        self.wait_for_room = seconds
        if not ray.is_initialized():
            _check_reachable(address, seconds)
            ray.init(address=address)
        elif address != "auto" and "://" not in address:
            joined = ray.get_runtime_context().gcs_address
            if joined.rpartition(":")[2] != address.rpartition(":")[2]:
                raise WorkerError(
                    f"This process has joined the cluster at {joined}, not {address}. Pass "
                    'cluster="auto", or call ray.shutdown() first.'
                )
        self._needs = {"CPU": 1, **(resources or {})}
        needs = dict(self._needs)
        options = {
            "num_cpus": needs.pop("CPU"),
            "num_gpus": needs.pop("GPU", 0),
            "resources": needs,
        }
        own = type("Worker", (WorkerServer,), {})  # Ray marks the class that it is given.
        self._actor = ray.remote(
            concurrency_groups={_WATCH: 1}, runtime_env=_runtime_env(), **options
        )(own)

    def room(self) -> int:
        """For how many workers the cluster has free resources now."""
        import ray

        free = ray.available_resources()
        return int(min((free.get(k, 0) / x for k, x in self._needs.items() if x), default=1))

    def lack(self) -> str:
        import ray

        whole, free = ray.cluster_resources(), ray.available_resources()
        has = ", ".join(f"{free.get(k, 0):g} of {whole.get(k, 0):g} {k} free" for k in self._needs)
        return f"Each needs {self._needs}, and the cluster has {has}."

    def share(self, message: bytes) -> Any:
        import ray

        return ray.put(message)

    def start(self, index: int) -> "Actor":
        return Actor(self._actor.remote())


class Actor:
    def __init__(self, actor: Any) -> None:
        self._actor, self._closing = actor, None
        self._status: Status | None = None
        self._asked: Future[Status] | None = None

    def submit(self, message: Any) -> Future[bytes]:
        future: Future[bytes] = Future()

        def settle(done: Future[bytes]) -> None:
            if (error := done.exception()) is None:
                future.set_result(done.result())
            else:
                future.set_exception(WorkerDied(" ".join(str(error).split())[-400:]))

        self._actor.handle.remote(message).future().add_done_callback(settle)
        return future

    def status(self) -> Status | None:
        if self._asked is None or self._asked.done():
            if self._asked is not None and self._asked.exception() is None:
                self._status = self._asked.result()
            self._asked = self._actor.status.options(concurrency_group=_WATCH).remote().future()
        return self._status

    def ask_to_stop(self, is_busy: bool) -> None:
        import ray

        if ray.is_initialized() and not is_busy:  # A call would otherwise start a new cluster.
            with suppress(Exception):
                self._closing = self._actor.close.remote()

    def end(self, seconds: float) -> None:
        import ray

        if ray.is_initialized():
            with suppress(Exception):  # It may belong to a cluster that has since been left.
                ray.wait([self._closing] if self._closing else [], timeout=seconds)
                ray.kill(self._actor)


def _check_reachable(address: str, seconds: float) -> None:
    """Ray itself would retry for many minutes, and may then end the process."""
    probe = [sys.executable, "-m", "ray.scripts.scripts", "health-check", "--address", address]
    try:
        if address != "auto":
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError('give "auto", "HOST:PORT" or "ray://HOST:PORT"')
            socket.create_connection((place.hostname, place.port), seconds).close()
        if (
            "://" not in address
            and subprocess.run(probe, capture_output=True, timeout=seconds).returncode
        ):
            raise OSError("no cluster of this Ray version is running there")
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        reason = (
            f"no answer in {seconds:g} seconds"
            if isinstance(error, subprocess.TimeoutExpired)
            else error
        )
        raise WorkerError(
            f"Cannot reach a Ray cluster at {address!r}: {reason}. Start one with `ray start "
            "--head` or ray.init(), or leave cluster out to use processes on this machine."
        ) from None


def _runtime_env() -> dict[str, Any]:
    """The user's modules, beside those that the job ships already.

    Ray's public interface uploads local paths only in `ray.init`, which may have been called.
    """
    import ray
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed as upload

    if not (paths := _own_modules()):
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        given: dict[str, Any] = {"scratch_dir": scratch, "include_gitignore": True}
        accepted = inspect.signature(upload).parameters
        wanted = {"py_modules": paths, "excludes": ["__pycache__"]}
        try:
            uploaded = upload(wanted, **{k: x for k, x in given.items() if k in accepted})
        except Exception as error:
            raise WorkerError(
                f"Cannot send your modules ({', '.join(paths)}) to the cluster: {error}\n"
                "Move large files out of them, or install them on every node."
            ) from error
    of_the_job = ray.get_runtime_context().runtime_env.get("py_modules") or []
    return {"py_modules": list(dict.fromkeys([*of_the_job, *uploaded["py_modules"]]))}


def _own_modules() -> list[str]:
    """The files and packages that have been imported and are not installed."""
    installed = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")]
    found = []
    for name, module in list(sys.modules.items()):
        own = getattr(module, "__dict__", {})
        if "." in name or name.startswith("__") or name == "maskrl" or own.get("__name__") != name:
            continue
        places = own.get("__path__") or [own.get("__file__")]
        for path in (Path(x).resolve() for x in list(places)[:1] if isinstance(x, str)):
            is_installed = {"site-packages", "dist-packages"} & set(path.parts)
            if (
                path.stem == name
                and path.exists()
                and not (is_installed or any(map(path.is_relative_to, installed)))
            ):
                found.append(str(path))
    return sorted(found)
