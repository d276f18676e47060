"""Getting the user's own modules to a Ray cluster's nodes, for as long as workers may start.

Ray's public interface uploads local paths only in `ray.init`, which may have been called. So this
uses the functions behind it.
"""

import inspect
import math
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

from maskrl.errors import WorkerError

_KEPT_SECONDS = 600
"""How long the cluster keeps an upload after each renewal."""
_RENEWAL_SECONDS = 60.0
"""The least time between two renewals."""


class UploadedModules:
    """The modules that have been imported and are not installed, as they were when this was made.

    Ray drops an upload that no job names after ten minutes, and a new node cannot fetch it then.
    So the packages are held here too. A replacement thus runs the same code as the other workers,
    even if the files have changed.
    """

    def __init__(self) -> None:
        self._packages = dict(map(_upload, user_module_paths()))
        self._renewed_at = -math.inf

    def runtime_env(self) -> dict[str, Any]:
        """Return a runtime environment of these modules and the job's own."""
        import ray

        if not self._packages:
            return {}
        job_modules = ray.get_runtime_context().runtime_env.get("py_modules") or []
        return {"py_modules": list(dict.fromkeys([*job_modules, *self._packages]))}

    def renew(self) -> None:
        """See to it that the cluster has the modules for the next few minutes."""
        now = time.time()  # The monotonic clock stands still while a laptop sleeps.
        if abs(now - self._renewed_at) < _RENEWAL_SECONDS:
            return
        from ray.experimental import internal_kv

        for uri, package in self._packages.items():
            internal_kv._pin_runtime_env_uri(uri, expiration_s=_KEPT_SECONDS)
            if not internal_kv._internal_kv_exists(uri):
                internal_kv._internal_kv_put(uri, package)
        self._renewed_at = now


def _upload(path: str) -> tuple[str, bytes]:
    """Upload a file or a folder. Returns its URI, and the package that Ray has made of it."""
    from ray._private.runtime_env.py_modules import upload_py_modules_if_needed as upload
    from ray.experimental.internal_kv import _internal_kv_get

    with tempfile.TemporaryDirectory() as scratch:
        # Which of these the function takes depends on Ray's version.
        options: dict[str, Any] = {"scratch_dir": scratch, "include_gitignore": True}
        accepted = inspect.signature(upload).parameters
        options = {name: value for name, value in options.items() if name in accepted}
        try:
            uploaded = upload({"py_modules": [path], "excludes": ["__pycache__"]}, **options)
        except Exception as error:
            raise WorkerError(
                f"Cannot send your module {path} to the cluster: {error}\n"
                "Move large files out of it, or install it on every node."
            ) from error
    (uri,) = uploaded["py_modules"]
    return uri, _internal_kv_get(uri)


def user_module_paths() -> list[str]:
    """Return the top-level files and packages that have been imported and are not installed."""
    stdlib = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")]
    paths = []
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("__") or name == "maskrl":
            continue
        path = _module_path(name, module)
        # Ray takes no compiled file. On Windows, Python's own lie outside the stdlib, in DLLs.
        if path is None or not (path.is_dir() or path.suffix == ".py"):
            continue
        in_site_packages = "site-packages" in path.parts or "dist-packages" in path.parts
        in_stdlib = any(path.is_relative_to(folder) for folder in stdlib)
        if not (in_site_packages or in_stdlib):
            paths.append(str(path))
    return sorted(paths)


def _module_path(name: str, module: Any) -> Path | None:
    """Return the module's folder or file, if it has one that would import under this name."""
    attributes = getattr(module, "__dict__", {})
    if attributes.get("__name__") != name:
        return None
    locations = attributes.get("__path__") or [attributes.get("__file__")]
    location = next(iter(locations), None)
    if not isinstance(location, str):
        return None
    path = Path(location).resolve()
    return path if path.stem == name and path.exists() else None
