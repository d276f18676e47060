"""The head for action parts that depend on each other, and for picking rows of sets.

Parts are numbered with the discrete ones first. A row's vector is called an item. The names
of layers and parameters are keys in checkpoints.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrl.networks.attention import SetTransformer
from maskrl.networks.items import Items
from maskrl.spec.spec import PolicySpec

MIN_SEQUENCE_PARTS = 4
"""The fewest discrete parts of one size that count as a sequence of tokens, and share layers.
Fewer are likelier a unit and a target than words."""
NEVER_LOGIT = -1000.0
"""The logit of an option that is taken only when nothing else is legal."""
_OUTPUT_GAIN = 0.01
"""The initial gain of each last layer, so small that the first policy is nearly uniform."""


def item_width_for(decoder_size: int) -> int:
    """Return the width of an item: only half the decoder's, as every candidate costs that much."""
    return (decoder_size + 1) // 2


class SetEncoder(nn.Module):
    """One small network for every candidate, and a summary that ignores their order.

    The inputs hold the candidates from `first_column` on, padded to `max_candidates`. Each has
    `feature_count` features, and then a 1 if it is real or a 0 if it is padding.
    """

    def __init__(self, first_column: int, feature_count: int, item_width: int) -> None:
        super().__init__()
        self.first_column = first_column
        self._feature_count = feature_count
        self.embed = nn.Sequential(
            nn.Linear(feature_count, item_width),
            nn.ReLU(),
            nn.Linear(item_width, item_width),
            nn.ReLU(),
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the items and their summary.

        The items are (rows, max_candidates, item_width), and 0 for padding. The summary is
        (rows, 2 * item_width + 1): their mean, their maximum and the log of 1 + their count.
        """
        candidates = inputs[:, self.first_column :].unflatten(1, (-1, self._feature_count + 1))
        is_real = candidates[..., -1:]
        items = self.embed(candidates[..., :-1]) * is_real
        count = is_real.sum(1)
        mean = items.sum(1) / count.clamp(min=1)
        return items, torch.cat([mean, items.amax(1), count.log1p()], 1)


class TokenLayers(nn.Module):
    """The layers for discrete parts over one vocabulary of `size` options."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size, width)
        self.out = _output_layer(width, size)

    def forward(self, states: Tensor) -> Tensor:
        return self.out(states)

    def embed(self, values: Tensor, items: Items | None) -> Tensor:
        return self.embedding(values)


class ContinuousLayers(nn.Module):
    """The layers for one continuous part, whose Box spans `low` to `high` in stored units."""

    def __init__(self, low: float, high: float, width: int) -> None:
        super().__init__()
        self.low = low
        self.high = high
        self.embedding = nn.Linear(1, width)
        self.out = _output_layer(width, 1)

    def forward(self, states: Tensor) -> Tensor:
        return self.out(states)

    def embed(self, values: Tensor, items: Items | None) -> Tensor:
        # The environment gets the clipped value, and asinh tames the scale of an unbounded one.
        clipped = values.clamp(self.low, self.high)
        return self.embedding(clipped.asinh()[..., None])


class PointerLayers(nn.Module):
    """The layers for all parts that pick a row of a set: a pointer (Vinyals et al. 2015).

    It scores every item against the state with the same weights. The options that come after the
    rows have learnt items, `extras`. Those in `unseen` are a last resort. If `pair_channels` is not
    0, a score also reads the item's distance and edges from the item that was picked before.
    """

    def __init__(
        self,
        extra_count: int,
        width: int,
        item_width: int,
        key_width: int,
        pair_channels: int,
        unseen: Sequence[int],
    ) -> None:
        super().__init__()
        self.unseen = tuple(unseen)
        self.key = nn.Linear(item_width, key_width)
        self.query = nn.Linear(width, key_width)
        self.score = _output_layer(key_width, 1)
        self.extras = nn.Parameter(torch.randn(extra_count, item_width))
        self.embedding = nn.Linear(item_width, width)
        self.link: nn.Parameter | None = None
        if pair_channels:
            self.link = nn.Parameter(0.5 * torch.randn(pair_channels, key_width))


class Picker(NamedTuple):
    """The pointer, as the parts of one `Pick` use it."""

    pointer: PointerLayers
    set_index: int
    extras: slice
    """Which of the pointer's `extras` are theirs."""

    def score(self, states: Tensor, items: Items, before: Tensor) -> Tensor:
        """Return the logits. `before` is (rows, parts): the item picked before each, or 0."""
        pointer = self.pointer
        keys = pointer.key(self._options(items))[:, None]  # (rows, 1, size, key width)
        joined = keys + pointer.query(states)[:, :, None]  # (rows, parts, size, key width)
        if pointer.link is not None and items.pairs is not None:
            rows = torch.arange(states.shape[0], device=states.device)[:, None, None]
            pairs = items.pairs[rows, before[..., None], self._item_of_option(items)[:, None]]
            joined = joined + pairs @ pointer.link
        logits = pointer.score(joined.relu()).squeeze(3)
        if pointer.unseen:
            extras = range(self.extras.start, self.extras.stop)
            offsets = logits.new_tensor([NEVER_LOGIT * (x in pointer.unseen) for x in extras])
            logits = logits + functional.pad(offsets, (logits.shape[2] - len(extras), 0))
        return logits

    def embed(self, values: Tensor, items: Items) -> Tensor:
        return self.pointer.embedding(_take(self._options(items), values))

    def picked_items(self, values: Tensor, items: Items) -> Tensor:
        """Return the items that (rows, parts) options stand for."""
        return self._item_of_option(items).gather(1, values)

    def _item_of_option(self, items: Items) -> Tensor:
        extra_count = self.extras.stop - self.extras.start
        return functional.pad(items.by_slot[self.set_index], (0, extra_count))

    def _options(self, items: Items) -> Tensor:
        """Return a vector for every option: (rows, slots + extras, item width)."""
        vectors = _take(items.vectors, items.by_slot[self.set_index])
        extras = self.pointer.extras[self.extras].expand(vectors.shape[0], -1, -1)
        return torch.cat([vectors, extras], 1)


_PartLayers = TokenLayers | ContinuousLayers | Picker
"""The layers between the decoder and some parts.

They map (rows, parts, width) decoder states to (rows, parts, size) logits or means. `embed` maps
the (rows, parts) values that were picked to (rows, parts, width) decoder inputs.
"""


class _PartGroup(NamedTuple):
    """Neighbouring action parts, and the layers that they share."""

    parts: slice
    layers: _PartLayers


class AutoregressiveHead(nn.Module):
    """A head in which a GRU reads the parts picked so far, and gives the outputs for the next.

    The parts of one sequence share their layers, and know their position from sinusoids, so no
    weight grows with the sequence's length.
    """

    positions: Tensor
    """The code of each position in the decoding order: (parts, width)."""

    def __init__(
        self,
        spec: PolicySpec,
        input_width: int,
        width: int,
        unseen_extras: Sequence[int] = (),
        sets: SetTransformer | None = None,
    ) -> None:
        super().__init__()
        self.order = spec.order
        self._position_of_part = sorted(range(len(self.order)), key=self.order.__getitem__)
        self._discrete_count = spec.actions.discrete_count
        picking = [part for part in self.order if any(part in x.parts for x in spec.picks)]
        self.pick_before = dict(zip(picking[1:], picking, strict=False))
        """For each part that picks a row, the latest one before it that does."""
        make_pointer = partial(
            PointerLayers,
            extra_count=sum(pick.extras for pick in spec.picks),
            width=width,
            item_width=item_width_for(width) if sets is None else sets.width,
            key_width=item_width_for(width) if sets is None else width,
            pair_channels=sets.channels if sets is not None and self.pick_before else 0,
            unseen=unseen_extras,
        )
        self.part_groups = _make_part_groups(spec, width, make_pointer)
        self.layers_of_part: list[_PartLayers] = []
        for parts, layers in self.part_groups:
            self.layers_of_part += [layers] * (parts.stop - parts.start)

        modules = [x.pointer if isinstance(x, Picker) else x for _, x in self.part_groups]
        self.groups = nn.ModuleList(dict.fromkeys(modules))
        self.context = nn.Linear(input_width, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.mix = nn.Linear(width, width)
        # Each position scales the observation's features in its own way. Without this, shared
        # layers are several times slower to learn that positions answer to different features.
        self.gate = nn.Linear(width, width)
        nn.init.normal_(self.gate.weight, std=(8 / width) ** 0.5)
        self.register_buffer("positions", _sinusoids(len(self.order), width), persistent=False)

    def forward(self, hidden: Tensor, items: Any, discrete: Tensor, continuous: Tensor) -> Tensor:
        """Return every part's outputs, given the stored values of the parts before it.

        Args:
            hidden: (rows, input_width), from the trunk.
            items: The `Items` to pick from, if there are sets.
            discrete: (rows, discrete parts).
            continuous: (rows, continuous parts).

        Returns:
            (rows, options + continuous parts), laid out as a plain head's outputs.
        """
        context = self.context(hidden)[:, None]
        previous = context.new_zeros(())
        if len(self.order) > 1:
            embedded = []
            for parts, layers in self.part_groups:
                if parts.start < self._discrete_count:
                    values = discrete[:, parts]
                else:
                    values = continuous[:, parts.start - self._discrete_count, None]
                embedded.append(layers.embed(values, items))
            # Each position reads the part picked just before it, and the first reads zeros.
            all_but_last = torch.cat(embedded, 1)[:, self.order[:-1]]
            previous = functional.pad(all_but_last, (0, 0, 1, 0))

        states, _ = self._advance(context, self.positions, previous, None)
        states = states[:, self._position_of_part]
        picked = dict(enumerate(discrete.unbind(1)))
        outputs = [
            self._outputs(range(parts.start, parts.stop), states[:, parts], items, picked)
            for parts, _ in self.part_groups
        ]
        return torch.cat([x.flatten(1) for x in outputs], 1)

    def decode_parts(self, hidden: Tensor, items: Any) -> Generator[Tensor, Tensor, None]:
        """Yield each part's (rows, size) outputs in order. Send back the (rows,) values picked."""
        context = self.context(hidden)[:, None]
        previous = hidden.new_zeros(())
        gru_state = None
        picked: dict[int, Tensor] = {}
        for position, part in enumerate(self.order):
            state, gru_state = self._advance(context, self.positions[position], previous, gru_state)
            picked[part] = yield self._outputs([part], state, items, picked)[:, 0]
            previous = self.layers_of_part[part].embed(picked[part][:, None], items)

    def hold_down(
        self, was_legal: np.ndarray, offsets: np.ndarray
    ) -> tuple[list[int], tuple[int, ...]]:
        """Make a last resort of each output that was legal in none of the parts that share it.

        Returns those options in each group's first part, and the pointer's extras among them.
        """
        options = []
        unseen_extras: tuple[int, ...] = ()
        for parts, layers in self.part_groups:
            if isinstance(layers, ContinuousLayers):
                continue
            first, end = offsets[parts.start], offsets[parts.stop]
            by_part = was_legal[first:end].reshape(parts.stop - parts.start, -1)
            unseen = np.flatnonzero(~by_part.any(0))
            if isinstance(layers, Picker):
                slots = by_part.shape[1] - (layers.extras.stop - layers.extras.start)
                unseen = unseen[unseen >= slots]
                unseen_extras += tuple((unseen - slots + layers.extras.start).tolist())
                layers.pointer.unseen = unseen_extras
            else:
                layers.out.bias[unseen.tolist()] = NEVER_LOGIT
            options += (first + unseen).tolist()
        return options, unseen_extras

    def _outputs(
        self, parts: Sequence[int], states: Tensor, items: Any, picked: dict[int, Tensor]
    ) -> Tensor:
        """Return the outputs of some parts of one group, given the values of those before."""
        layers = self.layers_of_part[parts[0]]
        if not isinstance(layers, Picker):
            return layers(states)
        before = []
        for part in parts:
            earlier = self.pick_before.get(part)
            if earlier is None:
                before.append(states.new_zeros(states.shape[0], 1, dtype=torch.long))
            else:
                picker: Any = self.layers_of_part[earlier]
                before.append(picker.picked_items(picked[earlier][:, None], items))
        return layers.score(states, items, torch.cat(before, 1))

    def _advance(
        self, context: Tensor, positions: Tensor, previous: Tensor, gru_state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the decoder's states at some positions, and the GRU's state after them.

        `context`, `positions` and `previous` broadcast to the states' (rows, positions, width).
        """
        if len(self.order) == 1:
            return context.tanh(), None
        outputs, gru_state = self.recurrent(context + positions + previous, gru_state)
        return torch.tanh(self.mix(outputs) + context * self.gate(positions)), gru_state


def _make_part_groups(
    spec: PolicySpec, width: int, make_pointer: Callable[[], PointerLayers]
) -> list[_PartGroup]:
    """Make the layers for all action parts, in the order of the parts' numbers."""
    actions = spec.actions
    pick_of_part = {part: pick for pick in spec.picks for part in pick.parts}
    pointer = None
    first_extra = 0
    groups = []
    for leaf in [leaf for leaf in actions.leaves if leaf.is_discrete]:
        parts = range(leaf.parts.start, leaf.parts.stop)
        sizes = actions.sizes[leaf.parts].tolist()
        is_sequence = len(set(sizes)) == 1 and len(sizes) >= MIN_SEQUENCE_PARTS
        if is_sequence and pick_of_part.keys().isdisjoint(parts):
            groups.append(_PartGroup(leaf.parts, TokenLayers(sizes[0], width)))
            continue
        for part, size in zip(parts, sizes, strict=True):
            pick = pick_of_part.get(part)
            if pick is None:
                groups.append(_PartGroup(slice(part, part + 1), TokenLayers(size, width)))
            elif part == pick.parts.start:
                pointer = pointer or make_pointer()
                extras = slice(first_extra, first_extra + pick.extras)
                first_extra = extras.stop
                picker = Picker(pointer, pick.set_index, extras)
                groups.append(_PartGroup(slice(part, pick.parts.stop), picker))

    for index in range(actions.continuous_count):
        part = actions.discrete_count + index
        low, high = actions.stored_range(index)
        groups.append(_PartGroup(slice(part, part + 1), ContinuousLayers(low, high, width)))
    return groups


def _take(vectors: Tensor, indices: Tensor) -> Tensor:
    """Pick (rows, n) of each row's vectors. `take_along_dim` would fix an export's batch size."""
    return vectors.gather(1, indices[..., None].expand(-1, -1, vectors.shape[2]))


def _sinusoids(length: int, width: int) -> Tensor:
    """Return a code of sines and cosines for each position: (length, width)."""
    frequencies = 3 * 0.01 ** torch.linspace(0, 1, (width + 1) // 2)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


def _output_layer(input_width: int, output_width: int) -> nn.Linear:
    layer = nn.Linear(input_width, output_width)
    nn.init.orthogonal_(layer.weight, _OUTPUT_GAIN)
    nn.init.zeros_(layer.bias)
    return layer
