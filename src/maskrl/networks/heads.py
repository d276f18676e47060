"""The head for parts that depend on each other, and for picking among candidates."""

from collections.abc import Generator
from typing import cast

import torch
from torch import Tensor, nn

from maskrl.spec.spec import PolicySpec

SHORTEST_SEQUENCE = 4
"""Fewer parts of one size are likelier a unit and a target than words, and get their own layers."""
_FIRST_GAIN = 0.01
"""Of each last layer, so that the first policy is nearly uniform."""


def item_width_for(width: int) -> int:
    """Half the decoder's, as every candidate costs that much."""
    return (width + 1) // 2


class SetEncoder(nn.Module):
    """One small network for every candidate, and a summary that ignores their order."""

    def __init__(self, first_column: int, features: int, item_width: int) -> None:
        super().__init__()
        self._first_column, self._features = first_column, features
        self.embed = nn.Sequential(
            nn.Linear(features, item_width), nn.ReLU(), nn.Linear(item_width, item_width), nn.ReLU()
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """((rows, slots, item_width), their mean, maximum and number)."""
        block = inputs[:, self._first_column :].unflatten(1, (-1, self._features + 1))
        used = block[..., -1:]
        items, count = self.embed(block[..., :-1]) * used, used.sum(1)
        return items, torch.cat(
            [items.sum(1) / count.clamp(min=1), items.amax(1), count.log1p()], 1
        )


class _Tokens(nn.Module):
    """Choices over one vocabulary. Like its siblings, it maps (rows, parts, ...) both ways."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embedding, self.out = nn.Embedding(size, width), _small(nn.Linear(width, size))

    def forward(self, states: Tensor, items: Tensor | None) -> Tensor:
        return self.out(states)

    def embed(self, values: Tensor, items: Tensor | None) -> Tensor:
        return self.embedding(values)


class _Continuous(nn.Module):
    def __init__(self, low: float, high: float, width: int) -> None:
        super().__init__()
        self._limits = low, high
        self.embedding, self.out = nn.Linear(1, width), _small(nn.Linear(width, 1))

    def forward(self, states: Tensor, items: Tensor | None) -> Tensor:
        return self.out(states)

    def embed(self, values: Tensor, items: Tensor | None) -> Tensor:
        """From the value that the environment gets, with its scale tamed."""
        return self.embedding(values.clamp(*self._limits).asinh()[..., None])


class _Pointer(nn.Module):
    """Scores every candidate against the state with the same weights (Vinyals et al. 2015)."""

    def __init__(self, extras: int, width: int) -> None:
        super().__init__()
        item_width = item_width_for(width)
        self.key, self.query = nn.Linear(item_width, item_width), nn.Linear(width, item_width)
        self.score = _small(nn.Linear(item_width, 1))
        self.extras = nn.Parameter(torch.randn(extras, item_width))
        self.embedding = nn.Linear(item_width, width)

    def forward(self, states: Tensor, items: Tensor | None) -> Tensor:
        keys = self.key(self._with_extras(items))
        return self.score(torch.relu(keys[:, None] + self.query(states)[:, :, None])).squeeze(3)

    def embed(self, values: Tensor, items: Tensor | None) -> Tensor:
        return self.embedding(self._with_extras(items).take_along_dim(values[..., None], 1))

    def _with_extras(self, items: Tensor | None) -> Tensor:
        slots = cast(Tensor, items)
        return torch.cat([slots, self.extras.expand(slots.shape[0], -1, -1)], 1)


_Group = _Tokens | _Continuous | _Pointer


class AutoregressiveHead(nn.Module):
    """A GRU reads the parts picked so far. The parts of one sequence share their layers, and know
    their position from sinusoids, so no weight grows with the sequence's length."""

    positions: Tensor

    def __init__(self, spec: PolicySpec, inputs: int, width: int) -> None:
        super().__init__()
        actions, self._order = spec.actions, spec.order
        self._discrete_count = actions.discrete_count
        groups: list[tuple[slice, _Group]] = []
        for leaf in sorted(actions.leaves, key=lambda leaf: not leaf.is_discrete):
            parts, sizes = leaf.parts, actions.sizes[leaf.parts].tolist()
            if not leaf.is_discrete:
                for number in range(parts.start, parts.stop):
                    part = actions.discrete_count + number
                    groups.append(
                        (slice(part, part + 1), _Continuous(*actions.stored_range(number), width))
                    )
            elif spec.candidates is not None and leaf is spec.candidates.leaf:
                groups.append((parts, _Pointer(spec.candidates.extras, width)))
            elif len(set(sizes)) == 1 and len(sizes) >= SHORTEST_SEQUENCE:
                groups.append((parts, _Tokens(sizes[0], width)))
            else:
                groups += [
                    (slice(x, x + 1), _Tokens(n, width)) for x, n in enumerate(sizes, parts.start)
                ]
        self._groups = groups
        self._group_of = [group for parts, group in groups for _ in range(parts.start, parts.stop)]
        self._turn_of = sorted(range(len(self._order)), key=self._order.__getitem__)
        self.groups = nn.ModuleList(group for _, group in groups)
        self.context = nn.Linear(inputs, width)
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.mix = nn.Linear(width, width)
        # Each position scales the observation's features in its own way. Without this, shared
        # layers are several times slower to learn that positions answer to different features.
        self.gate = nn.Linear(width, width)
        nn.init.normal_(self.gate.weight, std=(8 / width) ** 0.5)
        frequencies = 3 * 0.01 ** torch.linspace(0, 1, (width + 1) // 2)
        angles = torch.arange(len(self._order))[:, None] * frequencies
        self.register_buffer(
            "positions", torch.cat([angles.sin(), angles.cos()], 1)[:, :width], persistent=False
        )

    def forward(
        self, hidden: Tensor, items: Tensor | None, discrete: Tensor, continuous: Tensor
    ) -> Tensor:
        """Every part's outputs given the stored parts before it, laid out as a plain head's."""
        context = self.context(hidden)[:, None]
        before = context.new_zeros(())
        if len(self._order) > 1:
            count = self._discrete_count
            embedded = [
                group.embed(
                    discrete[:, x] if x.start < count else continuous[:, x.start - count, None],
                    items,
                )
                for x, group in self._groups
            ]
            before = nn.functional.pad(torch.cat(embedded, 1)[:, self._order[:-1]], (0, 0, 1, 0))
        states = self._advance(context, self.positions, before, None)[0][:, self._turn_of]
        return torch.cat([group(states[:, x], items).flatten(1) for x, group in self._groups], 1)

    def decode_parts(self, hidden: Tensor, items: Tensor | None) -> Generator[Tensor, Tensor, None]:
        """Yields each part's outputs in order, and is sent the value picked for it."""
        context, memory, before = self.context(hidden)[:, None], None, hidden.new_zeros(())
        for turn, part in enumerate(self._order):
            state, memory = self._advance(context, self.positions[turn], before, memory)
            values = yield self._group_of[part](state, items)[:, 0]
            before = self._group_of[part].embed(values[:, None], items)

    def _advance(
        self, context: Tensor, positions: Tensor, before: Tensor, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if len(self._order) == 1:
            return context.tanh(), None
        outputs, memory = self.recurrent(context + positions + before, memory)
        return torch.tanh(self.mix(outputs) + context * self.gate(positions)), memory


def _small(layer: nn.Linear) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, _FIRST_GAIN)
    nn.init.zeros_(layer.bias)
    return layer
