"""The action heads on NumPy arrays: their outputs at the legal options, and the way back."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from maskrl.engine.base import Minibatch
from maskrl.engine.numba_sets import Candidates
from maskrl.engine.numba_trunk import TrunkPass, layers_of, recurrent_layers
from maskrl.engine.scratch import Room
from maskrl.kernels import decoder as decoder_kernels
from maskrl.kernels import masked_head
from maskrl.kernels.decoder import GRU, POINTS, Decoder
from maskrl.kernels.linear import Layers
from maskrl.kernels.pointer import Gradients, Pointer
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.heads import (
    NEVER_LOGIT,
    AutoregressiveHead,
    ContinuousLayers,
    Picker,
    PointerLayers,
)
from maskrl.networks.trunk import Linear
from maskrl.spec.actions import ActionSpec

HeadBackward = Callable[[ndarray], ndarray | None]
"""A function that goes on from gradients that have replaced a head's outputs.

It fills the array that it is given with the gradient at the trunk's output, and returns the one at
the items, if there are any.
"""

_TAPE_FLOATS = 2**22
"""How many floats a decoder keeps for its backward pass, unless that leaves too few rows."""
_LEAST_ROWS = 128
_MAX_OPTIONS = 2**22
"""About the most legal options that a decoder scores at once."""


class Parameter(NamedTuple):
    """A parameter and its gradient, as arrays that share their memory with PyTorch's."""

    value: ndarray
    gradient: ndarray

    @classmethod
    def of(cls, parameter: Tensor) -> "Parameter":
        return cls(parameter.detach().numpy(), cast(Tensor, parameter.grad).numpy())


class LinearHead:
    """One linear layer with an output for every option."""

    def __init__(self, network: ActorCritic, head: Linear) -> None:
        self.weight = Parameter.of(head.weight)
        self.bias = Parameter.of(head.bias)
        self._layer = layers_of(network, [(head.weight, head.bias)])

    def __call__(
        self,
        trunk: TrunkPass,
        batch: Minibatch,
        segments: ndarray,
        columns: ndarray,
        out: ndarray,
        room: Room,
    ) -> HeadBackward:
        """Fill `out` with the outputs at `columns`, which are as `LegalSets.columns` gives them."""
        hidden = trunk.hidden
        weight, d_weight = self.weight
        bias, d_bias = self.bias
        if len(columns) > masked_head.DENSE_SHARE * len(segments) * len(bias):
            forward, backward = masked_head.dense_linear, masked_head.dense_linear_backward
        else:
            forward, backward = masked_head.sparse_linear, masked_head.sparse_linear_backward
        forward(hidden, weight, bias, segments, columns, out)
        return lambda d_hidden: backward(
            hidden, weight, segments, columns, out, d_hidden, d_weight, d_bias
        )

    def split(self, batch: Minibatch) -> list[Minibatch]:
        """Return the pieces in which to score a batch."""
        return [batch]

    def last_layers(self, actions: ActionSpec) -> tuple[Layers, ndarray]:
        """Return the layer cut into one for each part, and which that is for each."""
        first_weight, first_bias, fan_in, _ = self._layer.table[0].tolist()
        edges = np.append(actions.offsets, actions.width + 1 + np.arange(actions.continuous_count))
        table = [
            [first_weight + first * fan_in, first_bias + first, fan_in, size]
            for first, size in zip(edges, np.diff(edges), strict=False)
        ]
        return self._layer._replace(table=np.array(table, np.int64)), np.arange(len(table))


class DecoderHead:
    """An `AutoregressiveHead`."""

    def __init__(self, network: ActorCritic, head: AutoregressiveHead) -> None:
        layers = [
            _weight_and_bias(head.context),
            *recurrent_layers(head.recurrent),
            _weight_and_bias(head.mix),
            _weight_and_bias(head.gate),
        ]
        last_layers = []
        ranges = []
        self._pointer: PointerLayers | None = None
        for parts, group in head.part_groups:
            last_layer = POINTS if isinstance(group, Picker) else len(layers)
            last_layers += [last_layer] * (parts.stop - parts.start)
            if isinstance(group, Picker):
                pointer = self._pointer = group.pointer
                linears = pointer.key, pointer.query, pointer.score, pointer.embedding
                tables = [(x, None) for x in (pointer.extras, pointer.link) if x is not None]
                self._pointer_layers = layers_of(
                    network, [*map(_weight_and_bias, linears), *tables]
                )
            else:
                layers += [_weight_and_bias(group.out), _weight_and_bias(group.embedding)]
            if isinstance(group, ContinuousLayers):
                ranges.append((group.low, group.high))

        self._head = head
        self._parts_by_slots: dict[tuple[int, ...], ndarray] = {}
        self._layers = layers_of(network, layers)
        self._last_layers = np.array(last_layers, np.int64)
        self._ranges = np.array(ranges, np.float32).reshape(-1, 2)
        self._order = np.array(head.order, np.int64)
        self._positions = head.positions.contiguous().numpy()
        self._extra_logits: dict[tuple[int, ...], ndarray] = {}
        self.max_rows = max(_TAPE_FLOATS // (9 * self._positions.size), _LEAST_ROWS)
        """How many decisions to score at once."""

    def __call__(
        self,
        trunk: TrunkPass,
        batch: Minibatch,
        segments: ndarray,
        columns: ndarray,
        out: ndarray,
        room: Room,
    ) -> HeadBackward:
        """Do as `LinearHead`, along the batch's actions."""
        rows = len(segments)
        spans = np.empty((len(self._order), rows, 2), np.int64)
        options = room("options", columns.shape).view(np.uint32)
        decoder_kernels.list_options(segments, columns, batch.legal.actions.offsets, spans, options)
        decoder, gru = self.with_room(room, len(self._order), rows)
        pointer = self.pointer(trunk.candidates, room)
        arrays = trunk.hidden, batch.discrete, batch.continuous, spans, options, out
        decoder_kernels.forward(decoder, gru, pointer, *arrays)

        def backward(d_hidden: ndarray) -> ndarray | None:
            if pointer is None:
                decoder_kernels.backward(decoder, gru, None, None, *arrays, d_hidden)
                return None
            d_items = room("d_items", (len(pointer.keys), pointer.items.shape[1]))
            d_pointer = Gradients(d_items, room("d_keys", pointer.keys.shape))
            for gradient in d_pointer:
                gradient.fill(0)
            decoder_kernels.backward(decoder, gru, pointer, d_pointer, *arrays, d_hidden)
            return d_pointer.items[: len(pointer.items)]

        return backward

    def split(self, batch: Minibatch) -> list[Minibatch]:
        """Return pieces that are small enough to keep their positions and their legal options."""
        options = int(batch.legal.counts[batch.rows].sum()) + 1
        return batch.split(min(self.max_rows, _MAX_OPTIONS * len(batch.rows) // options + 1))

    def last_layers(self, actions: ActionSpec) -> tuple[Layers, ndarray]:
        """Return the layers, and which of them is each part's last."""
        return self._layers, self._last_layers

    def with_room(self, room: Room, positions: int, rows: int) -> tuple[Decoder, GRU | None]:
        """Return the kernels' arguments, with room to keep this many positions and rows."""
        width = self._positions.shape[1]
        decoder = Decoder(
            self._layers,
            self._order,
            self._last_layers,
            context=room("context", (rows, width)),
            states=room("states", (positions, rows, width)),
        )
        if len(self._order) == 1:
            return decoder, None
        return decoder, GRU(
            self._positions,
            self._ranges,
            scales=room("scales", self._positions.shape),
            inputs=room("inputs", (positions, rows, width)),
            gates=room("gates", (positions, rows, 3 * width)),
            from_hidden=room("from hidden", (positions, rows, 3 * width)),
            hidden=room("hidden", (positions, rows, width)),
        )

    def pointer(self, candidates: Candidates | None, room: Room) -> Pointer | None:
        """Return the kernels' argument for these candidates."""
        if self._pointer is None or candidates is None:
            return None
        unseen = self._pointer.unseen  # A clone sets it after its engine has been built.
        if unseen not in self._extra_logits:
            is_unseen = np.isin(np.arange(len(self._pointer.extras)), unseen)
            self._extra_logits[unseen] = np.float32(NEVER_LOGIT) * is_unseen
        extra_logits = self._extra_logits[unseen]
        items, item_rows, pair_rows, pairs, slots = candidates
        keys = room("keys", (len(items) + 1 + len(extra_logits), self._pointer.key.out_features))
        parts = self._pointer_parts(slots)
        return Pointer(
            self._pointer_layers, extra_logits, parts, items, item_rows, pair_rows, pairs, keys
        )

    def _pointer_parts(self, slots: tuple[int, ...]) -> ndarray:
        """Return `Pointer.parts`, for sets with these numbers of slots."""
        if slots not in self._parts_by_slots:
            parts = np.zeros((len(self._order), 4), np.int64)
            for part, picker in enumerate(self._head.layers_of_part):
                if isinstance(picker, Picker):
                    index = picker.set_index
                    before = self._head.pick_before.get(part, -1)
                    parts[part] = sum(slots[:index]), slots[index], picker.extras.start, before
            self._parts_by_slots[slots] = parts
        return self._parts_by_slots[slots]


def _weight_and_bias(layer: nn.Linear | nn.Embedding) -> tuple[Tensor, Tensor | None]:
    return layer.weight, getattr(layer, "bias", None)
