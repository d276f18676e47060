"""The actor and the critic as PyTorch modules. These own the weights on every path.

The names of modules and parameters, and the fields of `Architecture`, are keys in checkpoints. The
order in which modules are made and initialised fixes the weights that a seed gives.
"""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrl.errors import SettingsError
from maskrl.networks.anchoring import anchor_rnn
from maskrl.networks.attention import RowEmbedding, SetTransformer
from maskrl.networks.board import BoardTower, CellHead
from maskrl.networks.encoders import ImageEncoder, UserEncoder
from maskrl.networks.heads import AutoregressiveHead, SetEncoder, TokenLayers, item_width_for
from maskrl.networks.items import Items, SetBatch, unpack_sets
from maskrl.networks.recurrent import RecurrentCore
from maskrl.networks.user_module import ModuleArgument, UserModule
from maskrl.networks.user_network import OutputColumns, UserNetwork, output_layers
from maskrl.networks.user_sets import UserSetEncoder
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
"""The activation functions, by their names in an `Architecture`."""

_USER_LOG_STD_LIMIT = 80.0
"""How far from 0 the log stds of the user's network may be. Beyond, float32 overflows."""

_MOST_DENSE_ROWS = 8192
"""With more rows than this, a weight that has one for each option is a `Table`."""

_CACHE_LINE_FLOATS = 16
"""The multiple of floats at which each parameter starts in the flat buffers."""
_LEAST_NOISE_VARIANCE = 1e-6
"""What Stable-Baselines3 adds to a variance under gSDE."""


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


class TrunkOutput(NamedTuple):
    """What a trunk makes of a batch."""

    hidden: Tensor
    """The vector that a head reads: (rows, the trunk's width)."""
    items: Items | None
    """A vector for each row of the sets, if there are any."""
    rnn_states: Tensor | None
    """The LSTM's state after each row, if there is one: (rows, 2 * memory_size)."""


class Table(NamedTuple):
    """A large weight with a row for each option, of which a minibatch reads only a few."""

    weight: Tensor
    parts: slice | None
    """The action parts that share its rows, or None if it has rows for all parts in turn."""
    is_embedding: bool
    """Whether the rows that are read are those of the options picked, and not of all legal ones."""


class Linear(nn.Module):
    """A linear layer. Unlike `nn.Linear` it may have no inputs, and starts at zero."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(output_width, input_width))
        self.bias = nn.Parameter(torch.zeros(output_width))

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class Trunk(nn.Module):
    """The layers from normalised features to the vector that a head reads.

    Attributes:
        items: The encoder of `Candidates`, if there are any.
        sets: The attention over `Sets`, if there are any.
        encoder: The user's encoder or network, or else the encoder of images, if there are any.
        layers: The hidden layers. The first reads the encoder's output, the plain features and
            the summary of the sets.
        memory: The LSTM after the hidden layers, if there is one.
        table: The embeddings of categorical features, if there are any, with a row for each value
            of each. They are added to the first layer's output, which is a product with their
            one-hot codes at the cost of a look-up.
        table_starts: The first row in `table` of each categorical feature.
        cell_count: How many logits of a board's cells pass by the hidden layers, and come last.
        width: The width of the output.
        item_width: The width of a row's vector, if there are sets.
    """

    table_starts: Tensor

    def __init__(
        self, spec: PolicySpec, architecture: Architecture, module: ModuleArgument
    ) -> None:
        super().__init__()
        features = spec.features
        same_activations = [architecture.activation] * len(architecture.hidden)
        self.activations = architecture.activations or same_activations

        self.items: SetEncoder | None = None
        if spec.candidates:
            item_width = item_width_for(architecture.decoder_size)
            self.items = SetEncoder(features.width, spec.candidates.features, item_width)

        self.encoder: nn.Module | None = None
        self._plain_columns = features.dense_columns
        self._category_columns = features.category_columns
        images = [leaf for leaf in features.leaves if leaf.kind == "image"]
        if module is not None:
            if architecture.has_user_network:
                self.encoder = UserNetwork(module, spec, raw_pixels=not architecture.normalize_obs)
            elif spec.sets is not None:
                self.encoder = UserSetEncoder(module, spec)
            else:
                self.encoder = UserEncoder(module, features, spec.actions.space)
            # The user's module reads the whole observation, which leaves only a mask as input.
            self._plain_columns = features.mask_columns
            self._category_columns = slice(0, 0)
        elif architecture.board_blocks:
            self.encoder = BoardTower(spec, architecture.board_blocks, architecture.board_channels)
            self._plain_columns = slice(0, 0)
        elif images:
            self.encoder = ImageEncoder(images)

        self.sets: SetTransformer | None = None
        if spec.sets is not None:
            self.sets = self._make_transformer(spec, architecture)

        with torch.no_grad():
            trial_inputs = torch.zeros(2, spec.width)
            trial_inputs[:, features.mask_columns] = 1
            encoded, items = self._encode(trial_inputs)
        self.item_width = 0 if items is None else items.vectors.shape[2]
        self.cell_count = self.encoder.cell_count if isinstance(self.encoder, BoardTower) else 0
        widths = [encoded.shape[1] - self.cell_count, *architecture.hidden]
        self.layers = nn.ModuleList(Linear(before, after) for before, after in pairwise(widths))
        self.width = widths[-1] + architecture.memory_size + self.cell_count
        self.memory: RecurrentCore | None = None
        if architecture.memory_size:
            self.memory = RecurrentCore(widths[-1], architecture.memory_size)

        category_sizes = torch.from_numpy(self._category_sizes(spec))
        table_starts = category_sizes.cumsum(0) - category_sizes
        self.register_buffer("table_starts", table_starts, persistent=False)
        self.table: nn.Parameter | None = None
        if len(category_sizes):
            if not architecture.hidden:
                raise SettingsError(
                    "hidden=() cannot read Discrete observations. Give at least one hidden layer."
                )
            self.table = nn.Parameter(torch.zeros(int(category_sizes.sum()), widths[1]))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, spec.width) to (rows, width), with every row at the start of an episode."""
        return self.read(inputs, None, None).hidden

    def read(
        self,
        inputs: Tensor,
        rnn_states: Tensor | None,
        lengths: Tensor | None,
        sets: list[SetBatch] | None = None,
    ) -> TrunkOutput:
        """Run all layers. The arguments are those of `ActorCritic.read`."""
        hidden, items = self.feed_forward(inputs, sets)
        if self.memory is not None:
            hidden, rnn_states = self.memory(hidden, rnn_states, lengths)
        return TrunkOutput(hidden, items, rnn_states)

    def feed_forward(
        self, inputs: Tensor, sets: list[SetBatch] | None = None
    ) -> tuple[Tensor, Items | None]:
        """Run the layers before the LSTM. Also returns a vector for each row of the sets."""
        hidden, items = self._encode(inputs, sets)
        if self.cell_count:
            hidden, of_cells = hidden[:, : -self.cell_count], hidden[:, -self.cell_count :]
        for depth, layer in enumerate(self.layers):
            hidden = layer(hidden)
            if depth == 0 and self.table is not None:
                table_rows = inputs[:, self._category_columns].long() + self.table_starts
                hidden = hidden + functional.embedding(table_rows, self.table).sum(1)
            hidden = ACTIVATIONS[self.activations[depth]](hidden)
        return torch.cat([hidden, of_cells], 1) if self.cell_count else hidden, items

    def _encode(
        self, inputs: Tensor, sets: list[SetBatch] | None = None
    ) -> tuple[Tensor, Items | None]:
        """Return what the first hidden layer reads, and a vector for each row of the sets."""
        if self.sets is not None and sets is None:
            sets = unpack_sets(self.sets.sets, inputs)
        numbers, encoded_rows = self._numbers(inputs, sets)
        if self.sets is not None and sets is not None:
            context = torch.cat([numbers, inputs[:, self._category_columns]], 1)
            items, summary = self.sets(context, sets, encoded_rows)
        elif self.items is not None:
            vectors, summary = self.items(inputs)
            items = Items.in_slots(vectors)
        else:
            return numbers, None
        return torch.cat([numbers, summary], 1), items

    def _numbers(
        self, inputs: Tensor, sets: list[SetBatch] | None
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the encoder's output and the plain features, and the rows that it has encoded."""
        plain = inputs[:, self._plain_columns]
        if self.encoder is None:
            return plain, {}
        if isinstance(self.encoder, UserSetEncoder) and sets is not None:
            encoded, rows = self.encoder.read_sets(inputs, sets)
            return torch.cat([encoded, plain], 1), rows
        return torch.cat([self.encoder(inputs), plain], 1), {}

    def _category_sizes(self, spec: PolicySpec) -> np.ndarray:
        """Return the sizes of the categories that our layers read."""
        columns = self._category_columns
        return spec.features.category_sizes[: columns.stop - columns.start]

    @torch.no_grad()
    def _make_transformer(self, spec: PolicySpec, architecture: Architecture) -> SetTransformer:
        assert spec.sets is not None
        inputs = torch.zeros(2, spec.width)
        numbers, rows = self._numbers(inputs, unpack_sets(spec.sets, inputs))
        sizes = self._category_sizes(spec).tolist()
        context = RowEmbedding(numbers.shape[1], sizes, architecture.attention_size)
        widths = {index: vectors.shape[2] for index, vectors in rows.items()}
        return SetTransformer(spec.sets, context, architecture.attention_layers, widths)


class ActorCritic(nn.Module):
    """All of a policy's layers: one or two trunks, the action head and the value layer.

    With `network=`, the actor's trunk is the user's module alone, and the layers after it only
    pick from its outputs.

    Attributes:
        actor: The actor's trunk.
        head: The layers that give a logit for every option, then a mean for every continuous part.
        log_std: The log of each continuous part's standard deviation.
        spread: The layer that makes the standard deviation depend on the observation, which only
            imported checkpoints and the user's network may have.
        critic: The critic's trunk, or None if it shares the actor's.
        value: The layer from the critic's trunk to the value.
        extras: For each discrete part, how many options at its end the greedy choice weighs
            against all the candidates before them. 0 where it takes the likeliest option.
        rnn_state_size: The length of an `rnn_state`, which is the actor's and then the critic's.
        weights, gradients: The flat buffers behind all trainable parameters, after `flatten`.
        dense_size: Where the `tables` begin in those. They come last.
    """

    head: Linear | CellHead | AutoregressiveHead | OutputColumns
    critic: Trunk | None
    value: Linear | OutputColumns
    spread: Linear | OutputColumns | None

    def __init__(
        self, spec: PolicySpec, architecture: Architecture, module: ModuleArgument
    ) -> None:
        """`module` is the user's encoder or network, if there is one."""
        super().__init__()
        actions = spec.actions
        self._discrete_count = actions.discrete_count
        self._log_std_limit = architecture.spread_limit
        self._has_weight_noise = architecture.weight_noise
        trunk_count = 1 if architecture.share_encoder else 2
        self.rnn_state_size = trunk_count * 2 * architecture.memory_size

        self.extras = [0] * actions.discrete_count
        for pick in spec.picks if architecture.pools_candidates else ():
            self.extras[pick.parts.start : pick.parts.stop] = [pick.extras] * len(pick.parts)

        self.log_std = nn.Parameter(torch.zeros(actions.continuous_count))
        if architecture.has_user_network:
            self._add_layers_around(module, spec, architecture)
        else:
            self._add_layers(module, spec, architecture)
        self.weights = torch.empty(0)
        self.gradients = torch.empty(0)
        self.dense_size = 0

        # Dropout and batch statistics would make an update score an action differently from how
        # it was drawn. Recurrent layers stay in training mode, the only one cuDNN differentiates.
        self.eval()
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):
                layer.dropout = 0.0
                layer.train()
                anchor_rnn(layer)

    def _add_layers(
        self, encoder: ModuleArgument, spec: PolicySpec, architecture: Architecture
    ) -> None:
        actions = spec.actions
        self.actor = Trunk(spec, architecture, encoder)
        if architecture.autoregressive or spec.picks:
            self.head = AutoregressiveHead(
                spec,
                self.actor.width,
                architecture.decoder_size,
                architecture.unseen_extras,
                self.actor.sets,
            )
        elif self.actor.cell_count:
            self.head = CellHead(self.actor.width, self.actor.cell_count, actions.width)
        else:
            self.head = Linear(self.actor.width, actions.width + actions.continuous_count)

        self.critic = None
        if not architecture.share_encoder:
            critic_architecture = architecture
            if architecture.critic_hidden is not None:
                critic_architecture = replace(architecture, hidden=architecture.critic_hidden)
            self.critic = Trunk(spec, critic_architecture, encoder)
        self.value = Linear((self.critic or self.actor).width, 1)

        self.spread = None
        if self._log_std_limit or self._has_weight_noise:
            self.spread = Linear(self.actor.width, actions.continuous_count)

    def _add_layers_around(
        self, network: ModuleArgument, spec: PolicySpec, architecture: Architecture
    ) -> None:
        """Add the user's network, and a critic unless it gives a value."""
        self.actor = Trunk(spec, replace(architecture, hidden=()), network)
        user_network = self.user_module
        assert isinstance(user_network, UserNetwork)
        self.head, self.spread = output_layers(user_network, spec.actions, spec.actions.leaves)
        self._log_std_limit = _USER_LOG_STD_LIMIT
        # Beside the module's own log stds, this holds only a change of units.
        self.log_std.requires_grad_(not user_network.gives_log_stds)
        if user_network.gives_value:
            self.critic = None
            self.value = OutputColumns([user_network.logit_count])
        else:
            self.critic = Trunk(spec, architecture, None)
            self.value = Linear(self.critic.width, 1)

    @property
    def user_module(self) -> UserModule | None:
        """The actor's copy of the user's encoder or network, if there is one."""
        encoder = self.actor.encoder
        return encoder if isinstance(encoder, UserModule) else None

    def critic_prefixes(self) -> list[str]:
        """Return how the names start of the parameters that serve the value alone."""
        prefixes = ["critic.", "value."]
        if isinstance(self.user_module, UserNetwork):
            use = self.user_module.parameter_use()
            prefixes += [f"actor.encoder.{name}" for name in use.value - use.logits]
        return prefixes

    def has_separate_critic(self) -> bool:
        """Return whether the value can learn without a change to the actor."""
        if isinstance(self.user_module, UserNetwork):
            use = self.user_module.parameter_use()
            return use.value.isdisjoint(use.logits)
        return self.critic is not None

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's outputs and the (rows,) values, each row at the start of an episode."""
        actor, critic = self.read(inputs, None, None, with_critic=True)
        return self.outputs(actor), self.value(critic.hidden).squeeze(1)

    def read(
        self,
        inputs: Tensor,
        rnn_states: Tensor | None,
        lengths: Tensor | None,
        with_critic: bool,
        sets: list[SetBatch] | None = None,
    ) -> tuple[TrunkOutput, TrunkOutput]:
        """Return the outputs of the actor's trunk and of the critic's.

        Args:
            inputs: (rows, spec.width), normalised.
            rnn_states: (rows, rnn_state_size), or None at the start of an episode.
            lengths: As for `RecurrentCore`.
            with_critic: Whether the critic's output is needed. If not, the actor's stands in for
                it, except that a recurrent critic has to follow every step.
            sets: The sets, if they are not to be taken from the end of the inputs.
        """
        if self.critic is None or not (with_critic or self.rnn_state_size):
            actor = self.actor.read(inputs, rnn_states, lengths, sets)
            return actor, actor
        actor_states = critic_states = None
        if rnn_states is not None:
            actor_states, critic_states = rnn_states.chunk(2, 1)
        actor = self.actor.read(inputs, actor_states, lengths, sets)
        critic = self.critic.read(inputs, critic_states, lengths, sets)
        return actor, critic

    def next_rnn_states(self, actor: TrunkOutput, critic: TrunkOutput) -> Tensor | None:
        """Return the (rows, rnn_state_size) states after a `read`, or None without an LSTM."""
        if actor.rnn_states is None or critic.rnn_states is None or actor is critic:
            return actor.rnn_states
        return torch.cat([actor.rnn_states, critic.rnn_states], 1)

    def outputs(
        self, actor: TrunkOutput, discrete: Tensor | None = None, continuous: Tensor | None = None
    ) -> Tensor:
        """Return the head's logits and means: (rows, options + continuous parts).

        An autoregressive head's are those along the given action, or else the one of all zeros.
        """
        if not isinstance(self.head, AutoregressiveHead):
            return self.head(actor.hidden)
        if discrete is None or continuous is None:
            discrete = actor.hidden.new_zeros(len(actor.hidden), self._discrete_count).long()
            continuous = actor.hidden.new_zeros(len(actor.hidden), len(self.log_std))
        return self.head(actor.hidden, actor.items, discrete, continuous)

    def decode_parts(
        self, actor: TrunkOutput, actions: ActionSpec, order: Sequence[int]
    ) -> Generator[Tensor, Tensor, None]:
        """Yield each part's (rows, size) outputs in order. Send back the (rows,) values picked."""
        if isinstance(self.head, AutoregressiveHead):
            yield from self.head.decode_parts(actor.hidden, actor.items)
            return
        part_sizes = actions.sizes.tolist() + [1] * actions.continuous_count
        outputs_by_part = self.head(actor.hidden).split(part_sizes, 1)
        for part in order:
            yield outputs_by_part[part]

    def log_stds(self, actor: TrunkOutput) -> Tensor:
        """Return the log stds: (continuous parts,), or (rows, continuous parts) with `spread`."""
        if self.spread is None:
            return self.log_std
        if self._has_weight_noise:
            variances = functional.linear(actor.hidden**2, (2 * self.spread.weight).exp())
            return self.log_std + self.spread.bias + (variances + _LEAST_NOISE_VARIANCE).log() / 2
        limit = self._log_std_limit
        return self.log_std + self.spread(actor.hidden).clamp(-limit, limit)

    @torch.no_grad()
    def initialise(self, log_std: float) -> None:
        """Draw orthogonal weights, with a head so small that the first policy is nearly uniform.

        The user's module, the layers over sets, the LSTM and an autoregressive head keep the
        weights that they were made with.
        """
        for trunk in self.trunks():
            encoder = trunk.encoder
            image_modules = encoder.modules() if isinstance(encoder, ImageEncoder) else []
            for module in [*image_modules, *trunk.layers]:
                if isinstance(module, nn.Conv2d | Linear) and module.bias is not None:
                    nn.init.orthogonal_(module.weight, math.sqrt(2))
                    module.bias.zero_()
            if trunk.table is not None:
                trunk.table.normal_(std=0.2 / math.sqrt(len(trunk.table_starts)))
        if isinstance(self.head, Linear):
            nn.init.orthogonal_(self.head.weight, 0.01)
        if isinstance(self.value, Linear):
            nn.init.orthogonal_(self.value.weight)
        if self.log_std.requires_grad:
            self.log_std.fill_(log_std)

    def flatten(self) -> None:
        """Make every trainable parameter a view of `weights`, and its gradient of `gradients`."""
        trainable = self._trainable()
        self.weights = self.log_std.new_zeros(sum(map(_padded_size, trainable.values())))
        self.gradients = torch.zeros_like(self.weights)
        self.dense_size = len(self.weights) - sum(_padded_size(x.weight) for x in self.tables())
        weights = self.by_name(self.weights)
        gradients = self.by_name(self.gradients)
        for name, parameter in trainable.items():
            parameter.data = weights[name].copy_(parameter.data)
            parameter.grad = gradients[name]

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Return views of a buffer laid out like `weights`, each shaped like its parameter."""
        trainable = self._trainable()
        blocks = flat.split([_padded_size(parameter) for parameter in trainable.values()])
        # The kernels read a hidden layer's weight with a row for each input.
        transposed = {id(layer.weight) for trunk in self.trunks() for layer in trunk.layers}
        views = {}
        for (name, parameter), block in zip(trainable.items(), blocks, strict=True):
            values = block[: parameter.numel()]
            if id(parameter) in transposed:
                views[name] = values.view(parameter.T.shape).T
            else:
                views[name] = values.view(parameter.shape)
        return views

    def trunks(self) -> list[Trunk]:
        return [self.actor] if self.critic is None else [self.actor, self.critic]

    def tables(self) -> list[Table]:
        """Return the weights that are trained only in the rows that a minibatch has read."""
        tables = []
        if isinstance(self.head, Linear):
            tables.append(Table(self.head.weight, None, is_embedding=False))
        elif isinstance(self.head, AutoregressiveHead):
            for parts, layers in self.head.part_groups:
                if isinstance(layers, TokenLayers):
                    tables.append(Table(layers.embedding.weight, parts, is_embedding=True))
                    tables.append(Table(layers.out.weight, parts, is_embedding=False))
        return [x for x in tables if len(x.weight) > _MOST_DENSE_ROWS and x.weight.requires_grad]

    def _trainable(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters in the order of the flat buffers."""
        tables = {id(table.weight) for table in self.tables()}
        parameters = sorted(self.named_parameters(), key=lambda item: id(item[1]) in tables)
        return {name: x for name, x in parameters if x.requires_grad}


def _padded_size(parameter: Tensor) -> int:
    """Return the parameter's size, rounded up to whole cache lines."""
    return math.ceil(parameter.numel() / _CACHE_LINE_FLOATS) * _CACHE_LINE_FLOATS
