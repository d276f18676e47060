"""How many threads the matrix products use while training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import threadpoolctl
import torch

from maskrl.policy.fast_engine import FastEngine
from maskrl.policy.fast_trunk import runs_by_hand
from maskrl.policy.model import Model

HEAVY = 1_000_000
"""With fewer weights, threads gain little, and lose a lot on a busy machine."""


@contextmanager
def thread_limit(models: Sequence[Model], threads: int | None) -> Iterator[None]:
    """NumPy's and PyTorch's pools both spin while idle, so only the one that works gets threads."""
    if not models:
        yield
        return
    model = max(models, key=lambda x: len(x.network.weights))
    trunk, before = model.network.actor, torch.get_num_threads()
    in_numpy = isinstance(model.engine, FastEngine) and runs_by_hand(trunk)
    is_heavy = sum(p.numel() for p in trunk.parameters()) > HEAVY or any(
        isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) for module in trunk.modules()
    )
    threads = threads or (before if is_heavy else 1)
    torch.set_num_threads(1 if in_numpy else threads)
    try:
        with _pools().limit(limits=threads if in_numpy else 1):
            yield
    finally:
        torch.set_num_threads(before)


@cache
def _pools() -> Any:
    return threadpoolctl.ThreadpoolController().select(internal_api="openblas")
