"""A trunk's forward and backward pass on NumPy arrays.

An MLP, the layers over sets and the LSTM have kernels. Other layers run under autograd.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from maskrl.engine.numba_sets import NO_PAIR_ROWS, NO_PAIRS, ArraySets, Candidates
from maskrl.engine.obs_batch import RNNStates
from maskrl.engine.scratch import Room, fresh
from maskrl.engine.torch_engine import HEAVY
from maskrl.kernels import lstm, mlp, set_encoder
from maskrl.kernels.linear import Layers
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.attention import AttentionLayer, SetTransformer
from maskrl.networks.heads import SetEncoder
from maskrl.networks.items import Items
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.trunk import Linear, Trunk

Backward = Callable[[ndarray, ndarray | None], None]
"""A function that adds to the parameters' gradients, given those at a trunk's output and at its
items, if anything read them. It may overwrite both."""


class TrunkPass(NamedTuple):
    """What a trunk has made of a batch."""

    hidden: ndarray
    candidates: Candidates | None
    backward: Backward
    """It may be called only after a pass with kept room."""


class MLPLayout(NamedTuple):
    """Where an MLP is in its network's flat weights, as `kernels.mlp` describes it."""

    weights: ndarray
    layers: ndarray
    embeddings: ndarray
    is_tanh: bool

    @classmethod
    def of(cls, network: ActorCritic, trunk: Trunk) -> "MLPLayout":
        embeddings = trunk.table_starts.numpy()
        if trunk.table is not None:
            embeddings = trunk.table.storage_offset() + trunk.table.shape[1] * embeddings
        layers = [(x.weight, x.bias) for x in cast(list[Linear], list(trunk.layers))]
        return cls(
            weights=network.weights.numpy(),
            layers=layers_of(network, layers).table,
            embeddings=embeddings,
            is_tanh=trunk.activations[0] == "tanh",
        )


def layers_of(network: ActorCritic, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Layers:
    """Find these weights and biases in the network's flat buffers."""
    table = [
        [weight.storage_offset(), 0 if bias is None else bias.storage_offset(), *weight.T.shape]
        for weight, bias in layers
    ]
    return Layers(
        network.weights.numpy(), network.gradients.numpy(), np.array(table, np.int64).reshape(-1, 4)
    )


def has_mlp_kernel(trunk: Trunk) -> bool:
    """Whether kernels can run this trunk up to its LSTM, and are the faster way to."""
    is_mlp = trunk.encoder is None and set(trunk.activations) in ({"tanh"}, {"relu"})
    return is_mlp and sum(x.numel() for x in trunk.layers.parameters()) <= HEAVY


class ArrayTrunk:
    """A trunk that takes and gives NumPy arrays."""

    def __init__(self, network: ActorCritic, trunk: Trunk) -> None:
        self._feed_forward: Callable[[ndarray, Room], TrunkPass]
        if not has_mlp_kernel(trunk):
            self._feed_forward = _AutogradLayers(trunk)
        elif trunk.sets is not None:
            self._feed_forward = _MLPOverSets(network, trunk, trunk.sets)
        elif trunk.items is None:
            self._feed_forward = _MLP(network, trunk)
        else:
            self._feed_forward = _MLPOverCandidates(network, trunk, trunk.items)
        self._width = trunk.width
        self._item_width = trunk.item_width
        self._memory = None if trunk.memory is None else _Memory(network, trunk, trunk.memory.lstm)

    def __call__(
        self,
        inputs: ndarray,
        room: Room = fresh,
        rnn_states: RNNStates = None,
        lengths: ndarray | None = None,
        next_rnn_states: RNNStates = None,
    ) -> TrunkPass:
        """Run all layers. This trunk's columns of `next_rnn_states` are filled, if it is given."""
        below = self._feed_forward(inputs, room)
        if self._memory is None:
            return below
        return self._memory(below, room, rnn_states, lengths, next_rnn_states)

    def on_rows(self, inputs: ndarray, rows: ndarray, slots: tuple[int, ...]) -> TrunkPass:
        """Run a trunk without memory on some rows. The others get zeros, and no items."""
        hidden = np.zeros((len(inputs), self._width), np.float32)
        item_rows = np.full((len(inputs), sum(slots)), set_encoder.NO_ITEM, np.int32)
        no_items = np.empty((0, self._item_width), np.float32)
        candidates = Candidates(no_items, item_rows, NO_PAIR_ROWS, NO_PAIRS, slots)
        if len(rows):
            hidden[rows], found, _ = self(inputs.take(rows, 0))
            if found is not None:
                item_rows[rows] = found.item_rows
                candidates = found._replace(item_rows=item_rows)
        return TrunkPass(hidden, candidates, _not_recorded)


def _not_recorded(d_hidden: ndarray, d_items: ndarray | None) -> None:
    raise RuntimeError("this pass was for acting, and has kept nothing")


class _AutogradLayers:
    """Any layers before the LSTM, run by PyTorch."""

    def __init__(self, trunk: Trunk) -> None:
        self._trunk = trunk

    @with_torch_defaults
    def __call__(self, inputs: ndarray, room: Room) -> TrunkPass:
        with torch.set_grad_enabled(room is not fresh):
            hidden, items = self._trunk.feed_forward(torch.from_numpy(inputs))
            candidates = None if items is None else _as_candidates(items)

        @with_torch_defaults
        @torch.enable_grad()
        def backward(d_hidden: ndarray, d_items: ndarray | None) -> None:
            if items is not None and d_items is not None:
                gradients = torch.from_numpy(d_hidden), torch.from_numpy(d_items)
                torch.autograd.backward((hidden, items.vectors.flatten(0, 1)), gradients)
            elif hidden.requires_grad:
                hidden.backward(torch.from_numpy(d_hidden))

        return TrunkPass(hidden.detach().contiguous().numpy(), candidates, backward)


def _as_candidates(items: Items) -> Candidates:
    """Lay the items of all decisions end to end, with their padding."""
    decisions, count, _ = items.vectors.shape
    firsts = np.arange(decisions) * count
    item_rows = (torch.cat(items.by_slot, 1).numpy() + firsts[:, None]).astype(np.int32)
    pair_rows, pairs = NO_PAIR_ROWS, NO_PAIRS
    if items.pairs is not None:
        pair_rows = np.arange(decisions * count) * count - firsts.repeat(count)
        pairs = items.pairs.flatten(0, 2).contiguous().numpy()
    vectors = items.vectors.detach().flatten(0, 1).contiguous().numpy()
    return Candidates(
        vectors, item_rows, pair_rows, pairs, tuple(x.shape[1] for x in items.by_slot)
    )


class _MLP:
    """An MLP, run by one kernel each way on views of the PyTorch weights."""

    def __init__(self, network: ActorCritic, trunk: Trunk) -> None:
        self._layout = MLPLayout.of(network, trunk)
        self._gradients = network.gradients.numpy()
        widths = self._layout.layers[:, 3].tolist()
        self._depth = len(widths)
        self._width = widths[-1]
        self._widest = max(widths)

    def __call__(self, inputs: ndarray, room: Room) -> TrunkPass:
        activations, hidden = self._forward(inputs, room)

        def backward(d_hidden: ndarray, d_items: ndarray | None) -> None:
            mlp.backward(inputs, *self._layout, activations, d_hidden, self._gradients)

        return TrunkPass(hidden, None, backward)

    def _backward_to_inputs(
        self, inputs: ndarray, activations: ndarray, d_hidden: ndarray, room: Room
    ) -> ndarray:
        """Go back through all layers, and return the gradient at the inputs that are numbers."""
        mlp.backward(inputs, *self._layout, activations, d_hidden, self._gradients)
        d_inputs = room("d_encoded", (len(inputs), int(self._layout.layers[0, 2])))
        mlp.input_gradient(self._layout.weights, self._layout.layers, activations, d_inputs)
        return d_inputs

    def _forward(self, inputs: ndarray, room: Room) -> tuple[ndarray, ndarray]:
        """Return all layers' activations as `kernels.mlp` keeps them, and the last one's."""
        rows = len(inputs)
        activations = room("activations", (self._depth + 1, rows * self._widest))
        mlp.forward(inputs, *self._layout, activations)
        hidden = activations[self._depth - 1, : rows * self._width]
        return activations, hidden.reshape(rows, self._width)


class _MLPOverCandidates(_MLP):
    """The candidates' encoder, and then an MLP that reads their summary."""

    def __init__(self, network: ActorCritic, trunk: Trunk, encoder: SetEncoder) -> None:
        super().__init__(network, trunk)
        linears = [x for x in encoder.embed if isinstance(x, nn.Linear)]
        self._layers = layers_of(network, [(x.weight, x.bias) for x in linears])
        self._item_width, self._item_features = linears[0].weight.shape
        self._first_column = encoder.first_column
        self._summary_width = 2 * self._item_width + 1
        self._plain_count = encoder.first_column - len(trunk.table_starts)

    def __call__(self, inputs: ndarray, room: Room) -> TrunkPass:
        rows, width = inputs.shape
        slots = (width - self._first_column) // (self._item_features + 1)
        item_rows = np.empty((rows, slots), np.int32)
        count = set_encoder.number_items(inputs, self._first_column, item_rows)
        tape = set_encoder.Tape(
            room("item features", (count, self._item_features)),
            room("item hidden", (count, self._item_width)),
            room("items", (count, self._item_width)),
        )
        encoded = room("encoded", (rows, self._first_column + self._summary_width))
        set_encoder.forward(self._layers, inputs, self._plain_count, item_rows, tape, encoded)
        activations, hidden = self._forward(encoded, room)

        def backward(d_hidden: ndarray, d_items: ndarray | None) -> None:
            d_encoded = self._backward_to_inputs(encoded, activations, d_hidden, room)
            d_items = _or_zeros(d_items, tape.items, room)
            set_encoder.backward(
                self._layers, self._plain_count, item_rows, tape, encoded, d_encoded, d_items
            )

        return TrunkPass(hidden, Candidates.of_one_set(tape.items, item_rows), backward)


class _MLPOverSets(_MLP):
    """Attention over the sets, and then an MLP that reads their summary."""

    def __init__(self, network: ActorCritic, trunk: Trunk, transformer: SetTransformer) -> None:
        super().__init__(network, trunk)
        layers: list[tuple[Tensor, Tensor | None]] = []
        for layer in cast(list[AttentionLayer], list(transformer.layers)):
            layers += [(layer.project.weight, layer.project.bias), (layer.pair_logits, None)]
            layers += [(x.weight, x.bias) for x in (layer.merge, layer.expand, layer.contract)]
        self._sets = ArraySets(transformer, layers_of(network, layers))

    def __call__(self, inputs: ndarray, room: Room) -> TrunkPass:
        encoded, candidates, sets_backward = self._sets(inputs, room)
        activations, hidden = self._forward(encoded, room)

        def backward(d_hidden: ndarray, d_items: ndarray | None) -> None:
            d_encoded = self._backward_to_inputs(encoded, activations, d_hidden, room)
            sets_backward(d_encoded, _or_zeros(d_items, candidates.items, room))

        return TrunkPass(hidden, candidates, backward)


def _or_zeros(d_items: ndarray | None, items: ndarray, room: Room) -> ndarray:
    if d_items is None:
        d_items = room("d_items", items.shape)
        d_items.fill(0)
    return d_items


class _Memory:
    """The LSTM, run by one kernel each way."""

    def __init__(self, network: ActorCritic, trunk: Trunk, module: nn.LSTM) -> None:
        self._layers = layers_of(network, recurrent_layers(module))
        self._size = module.hidden_size
        self._state_size = network.rnn_state_size
        self._first_state = 0 if trunk is network.actor else 2 * self._size

    def __call__(
        self,
        below: TrunkPass,
        room: Room,
        states: RNNStates,
        lengths: ndarray | None,
        next_states: RNNStates,
    ) -> TrunkPass:
        inputs = below.hidden
        rows, width = inputs.shape
        if states is None:
            states = np.zeros((rows, self._state_size), np.float32)
        if next_states is None:
            next_states = room("next states", states.shape)
        steps = _single_steps(rows) if lengths is None else lengths
        tape = lstm.Tape(
            room("gates", (rows, 4 * self._size)),
            room("hidden before", (rows, self._size)),
            room("cell before", (rows, self._size)),
            room("squashed cell", (rows, self._size)),
        )
        hidden = room("with memory", (rows, width + self._size))
        lstm.forward(
            self._layers, inputs, steps, states, self._first_state, tape, next_states, hidden
        )

        def backward(d_hidden: ndarray, d_items: ndarray | None) -> None:
            d_inputs = room("d_before_memory", inputs.shape)
            lstm.backward(self._layers, inputs, steps, tape, d_hidden, d_inputs)
            below.backward(d_inputs, d_items)

        return TrunkPass(hidden, below.candidates, backward)


@lru_cache(8)
def _single_steps(rows: int) -> ndarray:
    """Return the lengths of as many sequences of one row each."""
    return np.ones(rows, np.int64)


def recurrent_layers(module: nn.RNNBase) -> list[tuple[Tensor, Tensor | None]]:
    """Return an LSTM's or a GRU's layer for the input, and its layer for the state."""
    from_input, from_hidden, input_bias, hidden_bias = module.parameters()
    return [(from_input, input_bias), (from_hidden, hidden_bias)]
