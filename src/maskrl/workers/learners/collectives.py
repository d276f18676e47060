"""The learners' process group in `torch.distributed`: gloo on CPUs, and NCCL on GPUs.

It is a group of its own and not the default one, so a user's own distributed code is left alone.
"""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

dist: Any = torch.distributed  # Its classes exist only in builds that support it.

TRAINER = 0
"""The rank of the trainer's own process."""


class ConnectionLost(Exception):
    """A collective has failed, which is how one learner sees another's end."""


class Rendezvous(NamedTuple):
    """Where the learners find each other: in a file on one machine, or at a port on a cluster."""

    size: int
    file: str | None = None
    address: tuple[str, int] | None = None

    def open_store(self) -> Any:
        if self.address is None:
            assert self.file is not None
            return dist.FileStore(self.file, self.size)
        return dist.TCPStore(*self.address, is_master=False, use_libuv=False)

    def own_host(self) -> str:
        """Return the address at which the other learners can reach this process."""
        return "127.0.0.1" if self.address is None else _node_address()


def host_rendezvous(size: int, on_cluster: bool, resources: ExitStack) -> tuple[Rendezvous, Any]:
    """Open the trainer's store. Returns where the others find it, and the store."""
    if not on_cluster:
        folder = resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        rendezvous = Rendezvous(size, file=str(Path(folder) / "store"))
        return rendezvous, rendezvous.open_store()
    # Left to itself, the store would listen on every interface. In PyTorch 2.4, only the one
    # without libuv takes a socket.
    listener = socket.create_server((_node_address(), 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )
    return Rendezvous(size, address=(host, port)), store


class Collectives:
    """One learner's end of the group. Each call, the constructor too, waits for the others."""

    def __init__(
        self, rendezvous: Rendezvous, store: Any, rank: int, device: torch.device, seconds: float
    ) -> None:
        self._device = device
        self.uses_nccl = device.type == "cuda" and dist.is_nccl_available()
        backend = dist.ProcessGroupNCCL if self.uses_nccl else dist.ProcessGroupGloo
        if self.uses_nccl:
            options = backend.Options()
        else:
            options = backend._Options()
            options._devices = [backend.create_device(hostname=rendezvous.own_host())]
        options._timeout = timedelta(seconds=seconds)
        with _without_nccl_teardown():
            self._group = backend(store, rank, rendezvous.size, options)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite each learner's tensor with the trainer's."""
        self._run(self._group.broadcast, tensor)

    def sum(self, tensor: Tensor) -> None:
        """Add all learners' tensors to the trainer's. The others' are left with no meaning."""
        self._run(self._group.reduce, tensor)

    def abort(self) -> None:
        """Free a GPU that is waiting for a lost learner. gloo notices the loss by itself."""
        if self.uses_nccl:
            group = self._group
            abort = group.abort if hasattr(group, "abort") else group._shutdown  # PyTorch 2.4
            abort()

    def _run(self, collective: Callable[[Tensor, int], Any], tensor: Tensor) -> None:
        try:
            collective(tensor, TRAINER).wait()
        except RuntimeError as error:
            raise ConnectionLost(str(error)) from None
        if self._device.type == "cuda":  # There, `wait` only puts the work in the GPU's queue.
            torch.cuda.synchronize(self._device)


@contextmanager
def _without_nccl_teardown() -> Iterator[None]:
    """By default, NCCL's watchdog answers a lost peer by ending the process, with no checkpoint."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    if name in os.environ:
        yield
        return
    os.environ[name] = "0"
    try:
        yield
    finally:
        os.environ.pop(name, None)


def _node_address() -> str:
    import ray

    return ray.util.get_node_ip_address()
