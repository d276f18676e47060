"""The actor and the critic as PyTorch modules. These own the weights on every path.

The names of modules and parameters are keys in checkpoints. The order in which modules are made and
initialised fixes the weights that a seed gives.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrl.networks.anchoring import anchor_rnn
from maskrl.networks.architecture import Architecture
from maskrl.networks.board import CellHead
from maskrl.networks.encoders import ImageEncoder
from maskrl.networks.heads import AutoregressiveHead, TokenLayers
from maskrl.networks.items import SetBatch
from maskrl.networks.trunk import Linear, Trunk, TrunkOutput
from maskrl.networks.user_module import ModuleArgument, UserModule
from maskrl.networks.user_network import OutputColumns, UserNetwork, output_layers
from maskrl.spec.actions import ActionSpec
from maskrl.spec.spec import PolicySpec

_USER_LOG_STD_LIMIT = 80.0
"""How far from 0 the log stds of the user's network may be. Beyond, float32 overflows."""

_MOST_DENSE_ROWS = 8192
"""With more rows than this, a weight that has one for each option is an `OptionTable`."""

_CACHE_LINE_FLOATS = 16
"""The multiple of floats at which each parameter starts in the flat buffers."""
_LEAST_NOISE_VARIANCE = 1e-6
"""What Stable-Baselines3 adds to a variance under gSDE."""


class OptionTable(NamedTuple):
    """A large weight with a row for each option, of which a minibatch reads only a few."""

    weight: Tensor
    parts: slice | None
    """The action parts that share its rows, or None if it has rows for all parts in turn."""
    is_embedding: bool
    """Whether the rows that are read are those of the options picked, and not of all legal ones."""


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

    def user_modules(self) -> list[nn.Module]:
        """Return each copy of the user's own module: the actor's, and then any of the critic's."""
        return [x.module for x in self.modules() if isinstance(x, UserModule)]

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

    def tables(self) -> list[OptionTable]:
        """Return the weights that are trained only in the rows that a minibatch has read."""
        tables = []
        if isinstance(self.head, Linear):
            tables.append(OptionTable(self.head.weight, None, is_embedding=False))
        elif isinstance(self.head, AutoregressiveHead):
            for parts, layers in self.head.part_groups:
                if isinstance(layers, TokenLayers):
                    tables.append(OptionTable(layers.embedding.weight, parts, is_embedding=True))
                    tables.append(OptionTable(layers.out.weight, parts, is_embedding=False))
        return [x for x in tables if len(x.weight) > _MOST_DENSE_ROWS and x.weight.requires_grad]

    def _trainable(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters in the order of the flat buffers."""
        tables = {id(table.weight) for table in self.tables()}
        parameters = sorted(self.named_parameters(), key=lambda item: id(item[1]) in tables)
        return {name: x for name, x in parameters if x.requires_grad}


def _padded_size(parameter: Tensor) -> int:
    """Return the parameter's size, rounded up to whole cache lines."""
    return math.ceil(parameter.numel() / _CACHE_LINE_FLOATS) * _CACHE_LINE_FLOATS
