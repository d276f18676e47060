"""The network over sets: every row attends to every other, by content, distance and edges.

It is a transformer (Vaswani et al. 2017) without positions, so the order of rows cannot matter. The
other features are one more token, which comes first. There is no normalisation layer, which would
blur magnitudes such as distances (Luo et al. 2023, arXiv:2310.07985).

What two rows have in common is a *pair*: their distance, and the edges between them. It is added to
the logits of attention, and each head also averages it, as it does the values. So a head that finds
the current city gives every other city its distance from there.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrl.networks.items import Items, SetBatch
from maskrl.spec.features import FeatureSpec
from maskrl.spec.sets.layout import Sets

HEADS = 8
"""Feature `i` of a query, key or value belongs to head `i % HEADS`, so the heads fill a vector."""

_DISTANCE_SLOPES = (0.0, 0.0, 0.0, -0.5, -1.0, -1.5, -2.0, -3.0)
"""Each head's first logit for a distance of one standard deviation: from global to very near."""
_NEIGHBOUR_LOGIT = 5.0
"""What an edge adds at first, in the heads that start as message passing."""
_SELF_LOGIT = -3.0
"""A row has its own features anyway, and would otherwise be its own nearest neighbour."""


class RowEmbedding(nn.Module):
    """A linear layer on numbers, plus a vector for each category.

    `table` has a row for the bias, for each number, and then for each value of each category.
    """

    category_rows: Tensor

    def __init__(self, number_count: int, category_sizes: Sequence[int], width: int) -> None:
        super().__init__()
        self.number_count = number_count
        sizes = torch.tensor(list(category_sizes), dtype=torch.long)
        first_rows = 1 + number_count + sizes.cumsum(0) - sizes
        self.register_buffer("category_rows", first_rows, persistent=False)
        self.table = nn.Parameter(torch.empty(1 + number_count + int(sizes.sum()), width))
        nn.init.normal_(self.table, std=0.7 * (1 + number_count + len(sizes)) ** -0.5)

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., numbers + categories) to (..., width)."""
        count = self.number_count
        embedded = self.table[0] + features[..., :count] @ self.table[1 : 1 + count]
        if not len(self.category_rows):
            return embedded
        rows = features[..., count:].long() + self.category_rows
        return embedded + functional.embedding(rows, self.table).sum(-2)


class AttentionLayer(nn.Module):
    """Attention, and then a hidden layer for each token. Both add to their input."""

    def __init__(self, width: int, pair_logits: Tensor) -> None:
        """`pair_logits` is (channels + 1, HEADS). Its last row is for a token and itself."""
        super().__init__()
        self.project = _linear(width, 3 * width, gain=1.0)
        self.pair_logits = nn.Parameter(pair_logits.clone())
        self.merge = _linear(width + HEADS * (len(pair_logits) - 1), width, gain=0.5)
        self.expand = _linear(width, 2 * width, gain=1.0)
        self.contract = _linear(2 * width, width, gain=0.5)

    def forward(self, tokens: Tensor, exists: Tensor, pairs: Tensor | None) -> Tensor:
        """Map (decisions, tokens, width) to the same. `exists` is boolean."""
        # Each is (decisions, HEADS, tokens, width / HEADS).
        by_head = self.project(tokens).unflatten(2, (3, -1, HEADS)).permute(2, 0, 4, 1, 3)
        queries, keys, values = by_head.unbind(0)
        logits = queries @ keys.mT * queries.shape[3] ** -0.5
        position = torch.arange(tokens.shape[1], device=tokens.device)
        logits = logits + (position[:, None] == position) * self.pair_logits[-1, :, None, None]
        if pairs is not None:
            logits = logits + (pairs @ self.pair_logits[:-1]).permute(0, 3, 1, 2)
        weights = logits.masked_fill(~exists[:, None, None], -torch.inf).softmax(3)

        mixed = (weights @ values).permute(0, 2, 3, 1)
        if pairs is not None:
            mixed = torch.cat([mixed, pairs.mT @ weights.permute(0, 2, 3, 1)], 2)
        tokens = tokens + self.merge(mixed.flatten(2))
        return tokens + self.contract(self.expand(tokens).relu())


class SetTransformer(nn.Module):
    """The layers from the rows of all sets to a vector for each, and a summary.

    Args:
        context: The embedding of the other features, which is also added to every row's.
        encoded_widths: For the sets whose rows the user's encoder has made vectors of, their width.
    """

    def __init__(
        self, sets: Sets, context: RowEmbedding, depth: int, encoded_widths: Mapping[int, int]
    ) -> None:
        super().__init__()
        self.sets = sets
        self.width = context.table.shape[1]
        self.context = context
        self.rows = nn.ModuleList()
        for index, member in enumerate(sets.members):
            numbers, categories = member.row.category_columns.start, member.row.category_sizes
            if index in encoded_widths:
                numbers, categories = encoded_widths[index], categories[:0]
            self.rows.append(RowEmbedding(1 + numbers, categories.tolist(), self.width))
        pair_logits = _first_pair_logits(sets)
        self.channels = len(pair_logits) - 1
        """The length of a pair: a distance, and for each graph an edge in and an edge out."""
        self.layers = nn.ModuleList(AttentionLayer(self.width, pair_logits) for _ in range(depth))
        self.summary_width = self.width + len(sets.members) * (self.width + 1)

    def forward(
        self, context: Tensor, batches: list[SetBatch], encoded: Mapping[int, Tensor]
    ) -> tuple[Items, Tensor]:
        """Return the items, and the summary: the first token, and each set's mean and log size."""
        first_token = self.context(context)[:, None]
        pieces = [first_token]
        for index, (batch, embed) in enumerate(zip(batches, self.rows, strict=True)):
            rows = torch.where(batch.exists[..., None] > 0, encoded.get(index, batch.rows), 0)
            pieces.append(first_token + embed(torch.cat([batch.is_legal[..., None], rows], 2)))
        tokens = torch.cat(pieces, 1)
        is_row = functional.pad(torch.cat([batch.exists for batch in batches], 1), (1, 0))
        exists = functional.pad(is_row[:, 1:], (1, 0), value=1.0) > 0
        pairs = self._pairs(batches) if self.channels else None
        for layer in self.layers:
            tokens = layer(tokens, exists, pairs)

        vectors = tokens * is_row[..., None]
        summary = [tokens[:, 0]]
        by_slot = []
        first = 1
        for batch in batches:
            end = first + batch.rows.shape[1]
            count = batch.exists.sum(1, keepdim=True)
            summary += [vectors[:, first:end].sum(1) / count.clamp(min=1), (1 + count).log()]
            by_slot.append(torch.where(batch.row_of_slot > 0, batch.row_of_slot + first - 1, 0))
            first = end
        return Items(vectors, tuple(by_slot), pairs), torch.cat(summary, 1)

    def _pairs(self, batches: list[SetBatch]) -> Tensor:
        """Return (decisions, tokens, tokens, channels), with the token that attends first."""
        members = self.sets.members
        channels = []
        if any(member.place for member in members):
            channels.append(_distances([x.place for x in members], batches))
        sizes = [batch.rows.shape[1] for batch in batches]
        for index, (member, batch) in enumerate(zip(members, batches, strict=True)):
            if member.edge is not None:
                outgoing = _edge_table(member.edge, batch)
                around = 1 + sum(sizes[:index]), sum(sizes[index + 1 :])
                both = torch.cat([outgoing.transpose(1, 2), outgoing], 3)
                channels.append(functional.pad(both, (0, 0, *around, *around)))
        return torch.cat(channels, 3)


def _distances(places: list[tuple[int, ...]], batches: list[SetBatch]) -> Tensor:
    """Return (decisions, tokens, tokens, 1), with 0 where either token has no place."""
    axes = max(map(len, places))
    points = []
    has_place = []
    for place, batch in zip(places, batches, strict=True):
        points.append(batch.rows[..., list(place or [0] * axes)])
        has_place.append(batch.exists * float(bool(place)))
    point = functional.pad(torch.cat(points, 1), (0, 0, 1, 0))
    flag = functional.pad(torch.cat(has_place, 1), (1, 0))
    distances = (point[:, :, None] - point[:, None]).square().sum(3).sqrt()
    return (distances * flag[:, :, None] * flag[:, None])[..., None]


def _edge_table(layout: FeatureSpec, batch: SetBatch) -> Tensor:
    """Return (decisions, sources, targets, channels): a 1 and the features, summed over edges."""
    numbers = layout.category_columns.start
    pieces = [batch.edge_exists[..., None], batch.edges[..., :numbers]]
    for column, size in enumerate(layout.category_sizes.tolist(), numbers):
        pieces.append(batch.edges[..., column, None] == torch.arange(size).to(batch.edges))
    features = torch.cat([x.float() for x in pieces], 2) * batch.edge_exists[..., None]
    decisions, nodes, _ = batch.rows.shape
    cells = (batch.links[..., :1] * nodes + batch.links[..., 1:]).expand_as(features)
    table = features.new_zeros(decisions, nodes * nodes, features.shape[2])
    return table.scatter_add(1, cells, features).reshape(decisions, nodes, nodes, table.shape[2])


def _first_pair_logits(sets: Sets) -> Tensor:
    """Start some heads on what is near, some on edges in and some on edges out."""
    rows = []
    if any(member.place for member in sets.members):
        rows.append(torch.tensor([_DISTANCE_SLOPES]))
    for member in sets.members:
        for heads in ([1, 3, 4], [2, 3, 5]) if member.edge is not None else ():
            logits = torch.zeros(1 + member.edge.one_hot_width, HEADS)  # type: ignore[union-attr]
            logits[0, heads] = _NEIGHBOUR_LOGIT
            rows.append(logits)
    return torch.cat([*rows, torch.full((1, HEADS), _SELF_LOGIT)])


def _linear(input_width: int, output_width: int, gain: float) -> nn.Linear:
    layer = nn.Linear(input_width, output_width)
    nn.init.normal_(layer.weight, std=gain * input_width**-0.5)
    nn.init.zeros_(layer.bias)
    return layer
