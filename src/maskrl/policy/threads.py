"""How many threads training uses."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import torch

from maskrl.engine.background import BackgroundThread
from maskrl.engine.numba_engine import NumbaEngine
from maskrl.engine.numba_trunk import HEAVY
from maskrl.policy.model import Model


@contextmanager
def thread_limit(models: Sequence[Model], threads: int | None) -> Iterator[None]:
    """PyTorch's threads spin while idle, and on a busy machine only a heavy network gains by them.

    The kernels have one helper thread, which sleeps.
    """
    before = torch.get_num_threads()
    if all(model.one_step is not None for model in models):
        for_torch = 1
    else:
        for_torch = threads or (before if any(_is_heavy(x.network.actor) for x in models) else 1)
    engines = [x.engine for x in models if isinstance(x.engine, NumbaEngine) and x.is_plain]
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, before)
        torch.set_num_threads(for_torch)
        if engines and (threads or before) > 1:
            helper = stack.enter_context(closing(BackgroundThread()))
            for engine in engines:
                stack.callback(setattr, engine, "helper", None)
                engine.helper = helper
        yield


def _is_heavy(trunk: torch.nn.Module) -> bool:
    return sum(p.numel() for p in trunk.parameters()) > HEAVY or any(
        isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d) for module in trunk.modules()
    )
