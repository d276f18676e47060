"""`Trunk`: the layers between a policy's inputs and its action head or value layer.

The names of modules and parameters are keys in checkpoints, and the order in which they are made
fixes the weights that a seed gives.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrl.errors import SettingsError
from maskrl.networks.architecture import ACTIVATIONS, Architecture
from maskrl.networks.attention import RowEmbedding, SetTransformer
from maskrl.networks.board import BoardTower
from maskrl.networks.encoders import ImageEncoder, UserEncoder
from maskrl.networks.heads import SetEncoder, item_width_for
from maskrl.networks.items import Items, SetBatch, unpack_sets
from maskrl.networks.recurrent import RecurrentCore
from maskrl.networks.user_module import ModuleArgument
from maskrl.networks.user_network import UserNetwork
from maskrl.networks.user_sets import UserSetEncoder
from maskrl.spec.spec import PolicySpec


class TrunkOutput(NamedTuple):
    """What a trunk makes of a batch."""

    hidden: Tensor
    """The vector that a head reads: (rows, the trunk's width)."""
    items: Items | None
    """A vector for each row of the sets, if there are any."""
    rnn_states: Tensor | None
    """The LSTM's state after each row, if there is one: (rows, 2 * memory_size)."""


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
