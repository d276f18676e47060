"""Which settings go with `network=`, whose module takes the place of our layers."""

import warnings

from maskrl.errors import SettingsError
from maskrl.networks.actor_critic import Architecture
from maskrl.networks.user_network import UserNetwork
from maskrl.policy.model import Model
from maskrl.policy.restore import UserCode
from maskrl.training.settings import Settings

_NEED_OUR_LAYERS = {
    "memory": "it is given one observation at a time, and no state",
    "candidates": "it scores all options itself, and gets their features with the observation",
    "autoregressive": "it gives all logits at once. Rules narrow the parts without that setting",
    "mask_as_input": "it is given observations without their mask",
}
"""The settings that the user's network cannot serve, each with the reason."""


def architecture_around_network(settings: Settings, code: UserCode) -> Architecture:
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
    return Architecture(
        hidden=settings.default_hidden if settings.hidden is None else settings.hidden,
        activation=settings.activation,
        normalize_obs=settings.normalize_obs,
        has_user_network=True,
    )


def check_network(model: Model, settings: Settings) -> None:
    """Refuse a network that cannot learn, and name the settings that its outputs leave idle."""
    network = model.network.user_module
    assert isinstance(network, UserNetwork)
    if not network.parameter_use().logits:
        raise SettingsError(
            "No gradient reaches the network's parameters from its logits, so it cannot learn. "
            "Look for detach(), no_grad, requires_grad=False, or layers in a plain list."
        )
    if settings.share_encoder and not network.gives_value:
        raise SettingsError(
            "share_encoder=True, but the network gives no value, and a critic cannot reach its "
            "layers. Return (logits, value), or leave share_encoder out."
        )
    if settings.hidden is not None and network.gives_value:
        warnings.warn(
            "hidden has no effect, since network= gives both the logits and the value.",
            stacklevel=1,
        )
