"""`Architecture`: the sizes and kinds of a policy's layers. Its fields are keys in checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from maskrl.spec.spec import PolicySpec

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    # These come only with imported checkpoints.
    "leakyrelu": functional.leaky_relu,
    "relu6": functional.relu6,
    "selu": functional.selu,
    "mish": functional.mish,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "linear": torch.clone,
}
"""The activation functions, by their names in an `Architecture`."""


@dataclass(frozen=True)
class Architecture:
    """The settings that, with a `PolicySpec` and the user's module, fix all but the weights."""

    hidden: tuple[int, ...]
    """The width of each hidden layer."""
    activation: str = "tanh"
    share_encoder: bool = False
    """Whether the critic reads the actor's trunk, and has none of its own."""
    normalize_obs: bool = True
    autoregressive: bool = False
    decoder_size: int = 128
    """The width of an `AutoregressiveHead`."""
    memory_size: int = 0
    """The size of the LSTM; 0 for none."""
    pools_candidates: bool = True
    """Whether the greedy choice weighs all candidates together against each option without
    features. Policies in format 1 take the likeliest single option."""
    unseen_extras: tuple[int, ...] = ()
    """The options after the candidates that a clone's log never allowed, counted from 0."""
    has_user_network: bool = False
    """Whether the user's module gives the logits. `hidden` is then for a critic, if it has none."""
    attention_size: int = 0
    """The width of a `SetTransformer`; 0 for none."""
    attention_layers: int = 0
    board_blocks: int = 0
    """The residual blocks of a `BoardTower`; 0 for none."""
    board_channels: int = 0
    is_sampled: bool = False
    """Whether the policy draws its action by default, as an equilibrium must."""

    # What imported checkpoints may need.
    critic_hidden: tuple[int, ...] | None = None
    """The widths of the critic's hidden layers, if they differ from `hidden`."""
    activations: tuple[str, ...] = ()
    """An activation for each hidden layer, if they differ."""
    spread_limit: float = 0.0
    """The most that the observation can add to or take from `log_std`; 0 for a constant std."""
    fixed_obs_filter: bool = False
    """Whether observations are standardised by another tool's statistics, which never change."""
    weight_noise: bool = False
    """Whether the standard deviation is that of noise on the head's weights, as under gSDE
    (Raffin et al., 2021). The weights of `spread` are then the noise's log standard deviations."""

    def to_json(self, spec: PolicySpec) -> dict[str, Any]:
        """Return the fields to save. Those that format 1 lacks are left out unless they matter."""
        fields = asdict(self)
        if not (self.pools_candidates and any(pick.extras for pick in spec.picks)):
            del fields["pools_candidates"]
        if not self.unseen_extras:
            del fields["unseen_extras"]
        if not self.fixed_obs_filter:
            del fields["fixed_obs_filter"]
        if not self.has_user_network:
            del fields["has_user_network"]
        if not self.weight_noise:
            del fields["weight_noise"]
        if not self.attention_size:
            del fields["attention_size"], fields["attention_layers"]
        if not self.board_blocks:
            del fields["board_blocks"], fields["board_channels"]
        if not self.is_sampled:
            del fields["is_sampled"]
        return fields

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Architecture":
        """Rebuild a saved architecture, whose tuples JSON has made lists."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in data.items()
        }
        fields.setdefault("pools_candidates", False)
        architecture = cls(**fields)
        unknown = {architecture.activation, *architecture.activations} - ACTIVATIONS.keys()
        if unknown:
            raise ValueError(f"unknown activation {min(unknown, key=str)!r}")
        return architecture
