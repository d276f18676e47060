"""Finds the layer behind a NaN or Inf. Runs only once a cheap guard has tripped."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskrl.errors import NonFiniteNetworkError
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.user_network import UserNetwork

_DIVERGED = "Training may have diverged: lower lr, and keep normalize_obs and normalize_reward on."
_IN_ENCODER = "Look there for a log, root or division that can meet 0 or a negative number."


class _Fault(NamedTuple):
    """A point in the network where a value is not finite."""

    layer_name: str
    description: str


def non_finite_output(network: ActorCritic, inputs: np.ndarray) -> NonFiniteNetworkError:
    """Return the error that names the first layer whose output on `inputs` is not finite."""
    faults: list[_Fault] = []
    rows = [0]  # The first bad row of each bad output. The last is nearest to the actions.

    def check_layer(name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if _is_finite(output):
            return
        where = "output of" if _is_finite(args) else "input to"
        layer = f"{_display_name(network, name)} ({type(module).__name__})"
        faults.append(_Fault(name, f"The {where} layer {layer} is NaN or Inf"))
        if isinstance(output, Tensor) and len(output) == len(inputs):
            bad_positions = (~output.isfinite()).nonzero()
            rows.append(int(bad_positions[0, 0]))

    hooks = [
        module.register_forward_hook(partial(check_layer, name))
        for name, module in network.named_modules()
        if module is not network
    ]
    try:
        _forward(network, inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if not faults:
        # It did not recur: the encoder depends on more than its input, or the std overflowed.
        suspect = "encoder" if network.actor.encoder is not None else "head or log_std"
        shown = "module" if isinstance(network.user_module, UserNetwork) else suspect
        faults.append(_Fault(suspect, f"The output of the network's {shown} was NaN or Inf"))

    fault = faults[0]
    return NonFiniteNetworkError(
        f"{fault.description}, although the observation is finite. {_remedy(fault.layer_name)}",
        row=rows[-1],
    )


def non_finite_gradient(network: ActorCritic, inputs: np.ndarray) -> NonFiniteNetworkError:
    """Return the error that names the layer where the gradient just computed stops being finite."""
    if not _is_finite(_forward(network, inputs)):
        return non_finite_output(network, inputs)
    bad_names = [name for name, x in network.named_parameters() if not _is_finite(x.grad)]
    # Gradients flow backwards, so the last such parameter is nearest to the cause.
    name = bad_names[-1] if bad_names else "the network"
    return NonFiniteNetworkError(
        f"The gradient of {_display_name(network, name)} is NaN or Inf. {_remedy(name)}"
    )


@with_torch_defaults
def _forward(network: ActorCritic, inputs: np.ndarray) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        return network(torch.from_numpy(inputs).to(network.log_std.device))


def _is_finite(value: Any) -> bool:
    """Return whether every tensor in a nest of dicts, lists and tuples is finite."""
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, Tensor) or bool(value.isfinite().all())


def _remedy(layer_name: str) -> str:
    return _IN_ENCODER if "encoder" in layer_name else _DIVERGED


def _display_name(network: ActorCritic, layer_name: str) -> str:
    """Return the name without the levels around the user's module, which they never wrote."""
    if isinstance(network.user_module, UserNetwork):
        layer_name = layer_name.replace("actor.encoder.module", "actor.encoder")
        return layer_name.replace("actor.encoder", "network")
    return layer_name.replace("encoder.module", "encoder")
