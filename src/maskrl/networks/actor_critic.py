"""The actor and the critic as PyTorch modules. These own the weights on every path."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrl.errors import SettingsError
from maskrl.networks.encoders import EncoderArgument, ImageEncoder, UserEncoder
from maskrl.networks.heads import AutoregressiveHead, SetEncoder, item_width_for
from maskrl.networks.recurrent import RecurrentCore
from maskrl.spec.actions import ActionSpec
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


@dataclass(frozen=True)
class Architecture:
    """The choices that, with a `PolicySpec` and an encoder, fix the shapes of all weights."""

    hidden: tuple[int, ...]
    activation: str = "tanh"
    share_encoder: bool = False
    normalize_obs: bool = True
    autoregressive: bool = False
    decoder_size: int = 128
    memory_size: int = 0
    """Of the LSTM; 0 for none."""

    # What imported checkpoints may need.
    critic_hidden: tuple[int, ...] | None = None
    activations: tuple[str, ...] = ()
    """One for each layer, if they differ."""
    spread_limit: float = 0.0
    """If not 0, a layer adds to `log_std`, by at most this much either way."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Architecture":
        values: dict[str, Any] = {
            k: tuple(x) if isinstance(x, list) else x for k, x in data.items()
        }
        architecture = cls(**values)
        for name in {architecture.activation, *architecture.activations} - ACTIVATIONS.keys():
            raise ValueError(f"unknown activation {name!r}")
        return architecture


class TrunkOutput(NamedTuple):
    """What a trunk makes of a batch."""

    hidden: Tensor
    items: Tensor | None
    """A vector for each candidate."""
    rnn_states: Tensor | None


class Linear(nn.Module):
    """A linear layer. Unlike `nn.Linear` it may have no inputs, and starts at zero."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class Trunk(nn.Module):
    """From normalised features to the vector that a head reads.

    Categories enter the first layer as rows of `table`, which is a product with their one-hot
    codes at the cost of a look-up.
    """

    table_starts: Tensor

    def __init__(
        self, spec: PolicySpec, architecture: Architecture, encoder: EncoderArgument
    ) -> None:
        super().__init__()
        features = spec.features
        self.activations = architecture.activations or [architecture.activation] * len(
            architecture.hidden
        )
        self.items = (
            SetEncoder(
                features.width, spec.candidates.features, item_width_for(architecture.decoder_size)
            )
            if spec.candidates
            else None
        )
        self.encoder: nn.Module | None = None
        self.continuous, self.categories = features.number_columns, features.category_columns
        if encoder is not None:
            self.encoder = UserEncoder(encoder, features)
            self.continuous, self.categories = features.mask_columns, slice(0, 0)
        elif images := [leaf for leaf in features.leaves if leaf.kind == "image"]:
            self.encoder = ImageEncoder(images)

        with torch.no_grad():
            widths = [self._joined(torch.zeros(2, spec.width))[0].shape[1], *architecture.hidden]
        self.layers = nn.ModuleList(Linear(*pair) for pair in pairwise(widths))
        self.width = widths[-1] + architecture.memory_size
        self.memory = (
            RecurrentCore(widths[-1], architecture.memory_size)
            if architecture.memory_size
            else None
        )
        sizes = torch.from_numpy(features.most[self.categories] - features.least[self.categories])
        sizes = sizes.long() + 1
        self.register_buffer("table_starts", sizes.cumsum(0) - sizes, persistent=False)
        self.table: nn.Parameter | None = None
        if len(sizes):
            if not architecture.hidden:
                raise SettingsError(
                    "hidden=() cannot read Discrete observations. Give at least one hidden layer."
                )
            self.table = nn.Parameter(torch.zeros(int(sizes.sum()), widths[1]))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.read(inputs, None, None).hidden

    def read(
        self, inputs: Tensor, rnn_states: Tensor | None, lengths: Tensor | None
    ) -> TrunkOutput:
        hidden, items = self._joined(inputs)
        for depth, layer in enumerate(self.layers):
            hidden = layer(hidden)
            if depth == 0 and self.table is not None:
                rows = inputs[:, self.categories].long() + self.table_starts
                hidden = hidden + functional.embedding(rows, self.table).sum(1)
            hidden = ACTIVATIONS[self.activations[depth]](hidden)
        if self.memory is not None:
            hidden, rnn_states = self.memory(hidden, rnn_states, lengths)
        return TrunkOutput(hidden, items, rnn_states)

    def _joined(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """(what the first layer reads, a vector for each candidate)."""
        pieces, items = [inputs[:, self.continuous]], None
        if self.encoder is not None:
            pieces.insert(0, self.encoder(inputs))
        if self.items is not None:
            items, summary = self.items(inputs)
            pieces.append(summary)
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0], items


class ActorCritic(nn.Module):
    """`head` gives a logit for every option, then a mean for every number."""

    def __init__(
        self, spec: PolicySpec, architecture: Architecture, encoder: EncoderArgument
    ) -> None:
        super().__init__()
        actions = spec.actions
        self.actor = Trunk(spec, architecture, encoder)
        self.head: Linear | AutoregressiveHead
        if architecture.autoregressive or spec.candidates is not None:
            self.head = AutoregressiveHead(spec, self.actor.width, architecture.decoder_size)
        else:
            self.head = Linear(self.actor.width, actions.width + actions.continuous_count)
        self._discrete_count = actions.discrete_count
        self.rnn_state_size = 2 * architecture.memory_size * (2 - architecture.share_encoder)
        self.log_std = nn.Parameter(torch.zeros(actions.continuous_count))
        self.critic: Trunk | None = None
        if not architecture.share_encoder:
            own = architecture.critic_hidden
            self.critic = Trunk(
                spec, architecture if own is None else replace(architecture, hidden=own), encoder
            )
        self.value = Linear((self.critic or self.actor).width, 1)
        self._spread_limit = architecture.spread_limit
        self.spread = (
            Linear(self.actor.width, actions.continuous_count) if self._spread_limit else None
        )
        self.weights = self.gradients = torch.empty(0)

        # Dropout and batch statistics would make an update score an action differently from how
        # it was drawn. Recurrent layers stay in training mode, the only one cuDNN differentiates.
        self.eval()
        for module in self.modules():
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0
                module.train()

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """(the head's outputs, values), at the start of an episode."""
        actor, critic = self.read(inputs, None, None, with_critic=True)
        return self.outputs(actor), self.value(critic.hidden).squeeze(1)

    def read(
        self, inputs: Tensor, rnn_states: Tensor | None, lengths: Tensor | None, with_critic: bool
    ) -> tuple[TrunkOutput, TrunkOutput]:
        """The actor's and the critic's. A critic with memory has to follow every step."""
        if self.critic is None or not (with_critic or self.rnn_state_size):
            return (self.actor.read(inputs, rnn_states, lengths),) * 2
        mine, theirs = (None, None) if rnn_states is None else rnn_states.chunk(2, 1)
        return self.actor.read(inputs, mine, lengths), self.critic.read(inputs, theirs, lengths)

    def next_rnn_states(self, actor: TrunkOutput, critic: TrunkOutput) -> Tensor | None:
        if actor.rnn_states is None or critic.rnn_states is None or actor is critic:
            return actor.rnn_states
        return torch.cat([actor.rnn_states, critic.rnn_states], 1)

    def outputs(
        self, actor: TrunkOutput, discrete: Tensor | None = None, continuous: Tensor | None = None
    ) -> Tensor:
        """The head's outputs along this action, or else along the one of all zeros."""
        if isinstance(self.head, Linear):
            return self.head(actor.hidden)
        if discrete is None or continuous is None:
            discrete = actor.hidden.new_zeros(len(actor.hidden), self._discrete_count).long()
            continuous = actor.hidden.new_zeros(len(actor.hidden), len(self.log_std))
        return self.head(actor.hidden, actor.items, discrete, continuous)

    def decode_parts(
        self, actor: TrunkOutput, actions: ActionSpec, order: Sequence[int]
    ) -> Generator[Tensor, Tensor, None]:
        """Yields each part's outputs in order, and is sent the value picked for it."""
        if isinstance(self.head, AutoregressiveHead):
            yield from self.head.decode_parts(actor.hidden, actor.items)
            return
        by_part = self.head(actor.hidden).split(
            actions.sizes.tolist() + [1] * actions.continuous_count, 1
        )
        for part in order:
            yield by_part[part]

    def log_stds(self, actor: TrunkOutput) -> Tensor:
        """(numbers), or (rows, numbers) where the spread depends on the observation."""
        if self.spread is None:
            return self.log_std
        return self.log_std + self.spread(actor.hidden).clamp(
            -self._spread_limit, self._spread_limit
        )

    @torch.no_grad()
    def initialise(self, log_std: float) -> None:
        """Orthogonal weights, with a head so small that the first policy is nearly uniform."""
        for trunk in filter(None, (self.actor, self.critic)):
            own = trunk.encoder.modules() if isinstance(trunk.encoder, ImageEncoder) else []
            for module in [*own, *trunk.layers]:
                if isinstance(module, nn.Conv2d | Linear) and module.bias is not None:
                    nn.init.orthogonal_(module.weight, math.sqrt(2))
                    module.bias.zero_()
            if trunk.table is not None:
                trunk.table.normal_(std=0.2 / math.sqrt(len(trunk.table_starts)))
        if isinstance(self.head, Linear):
            nn.init.orthogonal_(self.head.weight, 0.01)
        nn.init.orthogonal_(self.value.weight)
        self.log_std.fill_(log_std)

    def flatten(self) -> None:
        """Make every trainable parameter a view of `weights`, and its gradient of `gradients`."""
        trainable = self._trainable()
        if any(p.dtype != torch.float32 for p in trainable.values()):
            raise SettingsError("The encoder's weights must be float32. Call .float() on it.")
        self.weights = self.log_std.new_zeros(sum(map(_room, trainable.values())))
        self.gradients = torch.zeros_like(self.weights)
        weights, gradients = self.by_name(self.weights), self.by_name(self.gradients)
        for name, parameter in trainable.items():
            parameter.data = weights[name].copy_(parameter.data)
            parameter.grad = gradients[name]

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a buffer laid out like `weights`, each shaped like its parameter."""
        trainable = self._trainable()
        slots = flat.split([_room(p) for p in trainable.values()])
        # The kernels read a hidden layer's weight with a row for each input.
        turned = {id(x.weight) for t in (self.actor, self.critic) if t for x in t.layers}
        return {
            name: slot[: p.numel()].view(p.T.shape).T
            if id(p) in turned
            else slot[: p.numel()].view(p.shape)
            for (name, p), slot in zip(trainable.items(), slots, strict=True)
        }

    def _trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}


def _room(parameter: Tensor) -> int:
    """Its size rounded up to a cache line of 16 floats."""
    return -(-parameter.numel() // 16) * 16
