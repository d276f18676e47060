"""How many threads training uses."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from maskrl.policy.fast_engine import FastEngine
from maskrl.policy.fast_trunk import HEAVY
from maskrl.policy.model import Model


@contextmanager
def thread_limit(models: Sequence[Model], threads: int | None) -> Iterator[None]:
    """PyTorch's threads spin while idle, and on a busy machine only a heavy network gains by them.

    The kernels have one helper thread, which sleeps.
    """
    before = torch.get_num_threads()
    engines = [x.engine for x in models if isinstance(x.engine, FastEngine)]
    is_heavy = any(_is_heavy(model.network.actor) for model in models)
    in_kernels = all(model.one_step is not None for model in models)
    torch.set_num_threads(1 if in_kernels else threads or (before if is_heavy else 1))
    with ThreadPoolExecutor(1, "maskrl") as helper:
        try:
            for engine in engines:
                engine.helper = helper if (threads or before) > 1 else None
            yield
        finally:
            for engine in engines:
                engine.helper = None
            torch.set_num_threads(before)


def _is_heavy(trunk: torch.nn.Module) -> bool:
    return sum(p.numel() for p in trunk.parameters()) > HEAVY or any(
        isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) for module in trunk.modules()
    )
