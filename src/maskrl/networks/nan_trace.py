"""Finds the layer behind a NaN or Inf. Runs only once a cheap guard has tripped."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maskrl.errors import NonFiniteNetworkError
from maskrl.networks.actor_critic import ActorCritic

_DIVERGED = "Training may have diverged: lower lr, and keep normalize_obs and normalize_reward on."
_IN_ENCODER = "Look there for a log, root or division that can meet 0 or a negative number."


def non_finite_output(network: ActorCritic, inputs: np.ndarray) -> NonFiniteNetworkError:
    """The error that names the first layer whose output on `inputs` is not finite."""
    faults: list[str] = []
    rows = [0]

    def watch(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not _finite(output):
            where = "output of" if _finite(args) else "input to"
            faults.append(f"The {where} layer {_named(name, module)} is NaN or Inf")
        if not _finite(output) and isinstance(output, Tensor) and len(output) == len(inputs):
            rows.append(int((~output.isfinite()).nonzero()[0, 0]))

    layers = list(network.named_modules())[1:]
    hooks = [module.register_forward_hook(partial(watch, name)) for name, module in layers]
    try:
        with torch.no_grad():
            network(torch.from_numpy(inputs).to(network.log_std.device))
    finally:
        for hook in hooks:
            hook.remove()
    if not faults:
        # Nothing recurs: the encoder depends on more than its input, or the spread overflowed.
        suspect = "encoder" if network.actor.encoder is not None else "head or log_std"
        faults.append(f"The output of the network's {suspect} was NaN or Inf")
    remedy = _IN_ENCODER if "encoder" in faults[0] else _DIVERGED
    error = NonFiniteNetworkError(f"{faults[0]}, although the observation is finite. {remedy}")
    error._row = rows[-1]
    return error


def non_finite_gradient(network: ActorCritic, inputs: np.ndarray) -> NonFiniteNetworkError:
    """The error that names the layer where the gradient just computed stops being finite."""
    with torch.no_grad():
        if not _finite(network(torch.from_numpy(inputs).to(network.log_std.device))):
            return non_finite_output(network, inputs)
    # Gradients flow backwards, so the last such parameter is nearest to the cause.
    spoilt = [name for name, p in network.named_parameters() if not _finite(p.grad)]
    name = spoilt[-1] if spoilt else "the network"
    remedy = _IN_ENCODER if "encoder" in name else _DIVERGED
    return NonFiniteNetworkError(f"The gradient of {_short(name)} is NaN or Inf. {remedy}")


def _finite(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, Tensor) or bool(value.isfinite().all())


def _short(name: str) -> str:
    return name.replace("encoder.module", "encoder")


def _named(name: str, module: nn.Module) -> str:
    return f"{_short(name)} ({type(module).__name__})"
