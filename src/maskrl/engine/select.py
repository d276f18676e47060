"""Choosing the engine for a network. No other code makes that choice."""

import warnings
from functools import cache

from maskrl.engine.base import Engine
from maskrl.engine.normalizer import Normalizer
from maskrl.engine.torch_engine import TorchEngine
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.heads import AutoregressiveHead, item_width_for
from maskrl.networks.trunk import Linear
from maskrl.spec.spec import PolicySpec


def select_engine(
    network: ActorCritic, normalizer: Normalizer, spec: PolicySpec, decoder_size: int, fast: bool
) -> Engine:
    """Build the fastest engine that can run this network. Without `fast`, the one in PyTorch."""
    cost_per_logit = item_width_for(decoder_size) if spec.picks else 1
    if fast and _has_kernels(network) and _products_compile():
        from maskrl.engine.numba_engine import NumbaEngine

        return NumbaEngine(network, normalizer, spec.actions, cost_per_logit)
    return TorchEngine(network, normalizer, cost_per_logit)


def _has_kernels(network: ActorCritic) -> bool:
    """Whether `NumbaEngine` can run this network: its last layers are ours, and none is frozen."""
    has_own_head = isinstance(network.head, Linear | AutoregressiveHead) and network.spread is None
    parameters = network.named_parameters()
    return has_own_head and all(x.requires_grad or ".encoder." in name for name, x in parameters)


@cache
def _products_compile() -> bool:
    """Try the matrix product, which alone among the kernels rests on Numba's and LLVM's insides."""
    try:
        from maskrl.kernels import gemm

        gemm.check()
    except Exception as error:
        warnings.warn(
            f"maskrl's CPU kernels do not work with this Numba ({type(error).__name__}: "
            f"{str(error).strip()[:200]}). PyTorch takes over, which is several times slower. "
            "Install the numba of maskrl's constraints.txt, or pass fast=False to accept this.",
            stacklevel=1,
        )
        return False
    return True
