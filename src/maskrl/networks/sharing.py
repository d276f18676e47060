"""Second networks over an `ActorCritic`'s weights, for users' own optimisers."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.trunk import Linear


class SharedParameter(nn.Parameter):
    """A parameter that stays in its place: `parameter.data = x` copies the values of x there.

    Polyak averaging and `vector_to_parameters` assign so, which would part it from the policy.
    """

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        super().data.copy_(values.detach())


class InputMajorLinear(nn.Module):
    """A hidden layer whose weight has a row for each input, as it lies in memory.

    So the parameter is contiguous, which L-BFGS and `parameters_to_vector` need.
    """

    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self.weight = SharedParameter(layer.weight.data.T)
        self.bias = SharedParameter(layer.bias.data)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self.bias, inputs, self.weight)


@with_torch_defaults
def alias(network: ActorCritic) -> ActorCritic:
    """Make a network over the same memory, with gradients of its own.

    The trainers rely on each gradient being a view of one flat buffer, which an optimiser's
    `zero_grad` would undo.
    """
    replacements = _unchanged(network)
    for parameter in network.parameters():
        replacements[id(parameter)] = SharedParameter(parameter.data, parameter.requires_grad)
    for trunk in network.trunks():
        for layer in trunk.layers:
            assert isinstance(layer, Linear)
            replacements[id(layer)] = InputMajorLinear(layer)
    other = copy.deepcopy(network, replacements)
    # TorchScript modules copy their parameters, whatever the replacements say.
    originals = dict(network.named_parameters())
    for name, parameter in other.named_parameters():
        if not isinstance(parameter, SharedParameter):
            parameter.data = originals[name].data
    return other


def snapshot_heads(network: ActorCritic) -> ActorCritic:
    """Make a network whose layers after the trunks keep the weights that they have now.

    Gradients flow through those copies to the parameters.
    """
    replacements = _unchanged(network)
    for trunk in network.trunks():
        replacements[id(trunk)] = trunk
    for name, parameter in network.named_parameters():
        if not name.startswith(("actor.", "critic.")):
            replacements[id(parameter)] = parameter.clone()
    return copy.deepcopy(network, replacements)


def _unchanged(network: ActorCritic) -> dict[int, Any]:
    """Return a memo with which `deepcopy` shares the tensors that are no parameters."""
    return {id(x): x for x in (*network.buffers(), network.weights, network.gradients)}
