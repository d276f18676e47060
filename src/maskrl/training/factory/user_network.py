"""What a new policy with `network=` must satisfy: the settings beside it, and the module itself."""

import warnings

import torch
from torch import Tensor, nn

from maskrl.errors import SettingsError
from maskrl.networks.architecture import Architecture
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.user_module import ModuleArgument
from maskrl.networks.user_network import UserNetwork
from maskrl.policy.model import Model
from maskrl.policy.restore import UserCode
from maskrl.spec.spec import PolicySpec
from maskrl.training.settings import Settings

_NEED_OUR_LAYERS = {
    "memory": "it is given one observation at a time, and no state",
    "board_blocks": "it takes the place of all our layers",
    "candidates": "it scores all options itself, and gets their features with the observation",
    "autoregressive": "it gives all logits at once. Rules narrow the parts without that setting",
}
"""The settings that the user's network cannot serve, each with the reason."""

_PROBE_ROWS = 4
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


def architecture_around_network(
    settings: Settings, code: UserCode, spec: PolicySpec
) -> Architecture:
    """Return the architecture of a policy with `network=`, or refuse what cannot go with one."""
    if code.encoder is not None:
        raise SettingsError(
            "encoder= and network= are both given for one policy. Keep network= if your module "
            "gives the logits, and encoder= if it gives features."
        )
    for name, reason in _NEED_OUR_LAYERS.items():
        if getattr(settings, name):
            raise SettingsError(
                f"{name} cannot be combined with network=, since {reason}. Leave {name} out, or "
                "pass the layers before your logits as encoder=."
            )
    if spec.sets is not None:
        raise SettingsError(
            f"network= cannot read the set {spec.sets.members[0].name}, whose number of rows is "
            "free. Pass your module as encoder=, which may return a vector for each row."
        )
    return Architecture(
        hidden=settings.default_hidden if settings.hidden is None else settings.hidden,
        activation=settings.activation,
        normalize_obs=settings.normalize_obs,
        has_user_network=True,
    )


def settings_without_effect(model: Model) -> set[str]:
    """Return the settings of our own layers, if the user's network has left the policy none."""
    network = model.network.user_module
    if isinstance(network, UserNetwork) and network.gives_value:
        return {"hidden", "activation", "share_encoder"}
    return set()


def check_network(model: Model, settings: Settings, given: ModuleArgument) -> None:
    """Refuse a network that cannot learn, and warn of likely mistakes in one that can."""
    network = model.network.user_module
    assert isinstance(network, UserNetwork)
    if not network.parameter_use().logits:
        raise SettingsError(
            "No gradient reaches the network's parameters from its logits, so it cannot learn. "
            "Look for detach(), no_grad, requires_grad=False, or layers in a plain list."
        )
    _check_outputs(model, network)
    _warn_of_unfitted_batch_norm(network)
    if not isinstance(given, nn.Module):
        _warn_of_unsaved_state(model, network, given)
    # Where sharing is the algorithm's own default, such a network just gets a critic beside it.
    is_asked_to_share = settings.share_encoder and not type(settings).share_encoder
    if is_asked_to_share and not network.gives_value:
        raise SettingsError(
            "share_encoder=True, but the network gives no value, and a critic cannot reach its "
            "layers. Return (logits, value), or leave share_encoder out."
        )
    if settings.hidden is not None and network.gives_value:
        warnings.warn(
            "hidden has no effect, since network= gives both the logits and the value.",
            stacklevel=1,
        )


@with_torch_defaults
@torch.no_grad()
def _check_outputs(model: Model, network: UserNetwork) -> None:
    """Refuse outputs that are no function of the observation, which an update scores again."""
    inputs = _probe_inputs(model, network)
    with torch.random.fork_rng(devices=[]):
        outputs = network(inputs)
        again = network(inputs)
        first_alone = network(inputs[:1])
    if not _are_close(outputs, again):
        raise SettingsError(
            "The network gave two different outputs for the same observations, so an update could "
            "not score an action as it was drawn. Remove what it samples or remembers, and pass "
            "training=self.training to functional dropout."
        )
    if not _are_close(outputs[:1], first_alone):
        raise SettingsError(
            "The network's output for an observation depends on the others in its batch, so an "
            "update could not score an action as it was drawn. Look for batch statistics, a sum or "
            "softmax over axis 0, or an attention or RNN layer without batch_first=True."
        )
    logits = outputs[:, : network.logit_count]
    sums = logits.sum(1)
    if (logits >= 0).all() and _are_close(sums, torch.ones_like(sums)):
        warnings.warn(
            "The network's outputs look like probabilities, and are taken for logits, so the "
            "policy can never be sure of an action. Remove its last softmax.",
            stacklevel=1,
        )


@with_torch_defaults
def _warn_of_unsaved_state(model: Model, network: UserNetwork, factory: ModuleArgument) -> None:
    """Build the policy again as `load` would, and see whether it is the same."""
    loaded = Model(model.spec, model.architecture, factory, device=model.device, fast=False)
    loaded.load_state_dict(model.state_dict())
    other = loaded.network.user_module
    assert other is not None
    inputs = _probe_inputs(model, network)
    with torch.no_grad():
        is_same = _are_close(network(inputs), other(inputs))
    if not is_same:
        warnings.warn(
            "Two networks from this factory differ even with the same state_dict, so a saved "
            "policy will act differently once it is loaded. Keep each random tensor in "
            "register_buffer, and each layer in an attribute or an nn.ModuleList.",
            stacklevel=1,
        )


def _probe_inputs(model: Model, network: UserNetwork) -> Tensor:
    """Return a few rows that differ, and are small enough to serve as indices too."""
    features = model.spec.features
    inputs = network.trial_inputs(_PROBE_ROWS)
    uniforms = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0))
    has_two_values = torch.from_numpy(features.most > features.least)
    bits = uniforms.round() * has_two_values
    for leaf in features.leaves:
        values = uniforms if leaf.kind in ("real", "image") else bits
        inputs[:, leaf.columns] = values[:, leaf.columns]
    return inputs.to(model.device)


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Compare loosely, since the rounding of a product depends on the size of the batch."""
    return torch.allclose(first, second, rtol=1e-3, atol=1e-3, equal_nan=True)


def _warn_of_unfitted_batch_norm(network: UserNetwork) -> None:
    for name, layer in network.module.named_modules():
        if isinstance(layer, _BATCH_NORMS) and layer.num_batches_tracked == 0:
            warnings.warn(
                f"The network stays in eval mode, so its layer {name} ({type(layer).__name__}) "
                "gathers no statistics and normalises nothing. Use LayerNorm or GroupNorm.",
                stacklevel=1,
            )
            return
