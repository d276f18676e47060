"""How many threads the matrix products use while training."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import threadpoolctl
import torch

from maskrl.policy.fast_engine import FastEngine
from maskrl.policy.fast_trunk import runs_by_hand
from maskrl.policy.model import Model


@contextmanager
def thread_limit(model: Model, threads: int | None) -> Iterator[None]:
    """NumPy's and PyTorch's pools both spin while idle, so only the one that works gets threads.

    An MLP's products are so small that by default one thread is the fastest.
    """
    in_numpy = isinstance(model.engine, FastEngine) and runs_by_hand(model.network.actor)
    before = torch.get_num_threads()
    torch.set_num_threads(1 if in_numpy else threads or before)
    try:
        with _pools().limit(limits=(threads or 1) if in_numpy else 1):
            yield
    finally:
        torch.set_num_threads(before)


@cache
def _pools() -> Any:
    return threadpoolctl.ThreadpoolController().select(internal_api="openblas")
