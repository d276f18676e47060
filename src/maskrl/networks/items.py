"""What passes between the parts of a network that reads sets: their rows, and a vector for each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from maskrl.spec.sets.layout import EXISTS, HEADER, IS_LEGAL, LEAD, Sets


class SetBatch(NamedTuple):
    """One set of each decision, normalised. Where there are fewer rows or edges, they are zero."""

    rows: Tensor
    """(decisions, rows, features)."""
    exists: Tensor
    is_legal: Tensor
    """Both (decisions, rows), of 0 and 1."""
    row_of_slot: Tensor
    """(decisions, slots): which row each option stands for, counted from 1, or 0 for none."""
    links: Tensor
    """(decisions, edges, 2): each edge's source and target."""
    edges: Tensor
    """(decisions, edges, features)."""
    edge_exists: Tensor


class Items(NamedTuple):
    """A vector for each row of all sets, which a pointer picks from. Item 0 is zero: no row."""

    vectors: Tensor
    """(decisions, items, width)."""
    by_slot: tuple[Tensor, ...]
    """For each set, (decisions, slots): the item that each option stands for."""
    pairs: Tensor | None
    """(decisions, items, items, channels): distances and edges, if there are any."""

    @classmethod
    def in_slots(cls, vectors: Tensor) -> "Items":
        """Wrap the (decisions, slots, width) vectors of one padded set."""
        decisions, slots, _ = vectors.shape
        by_slot = torch.arange(1, slots + 1, device=vectors.device).expand(decisions, -1)
        return cls(functional.pad(vectors, (0, 0, 1, 0)), (by_slot,), None)

    @classmethod
    def none(cls, like: Tensor, width: int, slots: Sequence[int]) -> "Items":
        """Return as many decisions as `like` has, in which no option stands for a row."""
        by_slot = tuple(like.new_zeros(len(like), count, dtype=torch.long) for count in slots)
        return cls(like.new_zeros(len(like), 1, width), by_slot, None)

    def spread(self, decisions: Tensor, count: int) -> "Items":
        """Undo `take`: place these among `count` decisions, of which the others have no rows."""

        def placed(tensor: Tensor) -> Tensor:
            return tensor.new_zeros(count, *tensor.shape[1:]).index_copy_(0, decisions, tensor)

        pairs = None if self.pairs is None else placed(self.pairs)
        return Items(placed(self.vectors), tuple(map(placed, self.by_slot)), pairs)

    def take(self, decisions: list[int]) -> "Items":
        """Return the items of these decisions alone."""
        pairs = None if self.pairs is None else self.pairs[decisions]
        return Items(self.vectors[decisions], tuple(x[decisions] for x in self.by_slot), pairs)


def unpack_sets(sets: Sets, inputs: Tensor) -> list[SetBatch]:
    """Take the sets out of (decisions, width) inputs. Rows that exist come first."""
    first_row = sets.first_column + HEADER * len(sets.members)
    headers = inputs[:, sets.first_column : first_row].long().unflatten(1, (-1, HEADER))
    starts = headers.new_full((len(inputs),), first_row)
    batches = []
    for member, header in zip(sets.members, headers.unbind(1), strict=True):
        row_counts, slots, edge_counts = header.unbind(1)
        rows, _ = _gather(inputs, starts, row_counts, LEAD + member.row.width)
        starts = starts + row_counts * rows.shape[2]
        edge_width = LEAD + (member.edge.width if member.edge else 0)
        edges, edge_exists = _gather(inputs, starts, edge_counts, edge_width)
        starts = starts + edge_counts * edge_width

        exists = rows[..., EXISTS].long()
        slot_count = int(slots.max()) if len(slots) else 0
        row_of_slot = functional.pad(exists.cumsum(1) * exists, (0, slot_count - rows.shape[1]))
        order = exists.argsort(dim=1, descending=True, stable=True)
        rows = rows.take_along_dim(order[:, : _most(exists.sum(1)), None], 1)
        batch = SetBatch(
            rows=rows[..., LEAD:],
            exists=rows[..., EXISTS],
            is_legal=rows[..., IS_LEGAL],
            row_of_slot=row_of_slot,
            links=edges[..., :LEAD].long(),
            edges=edges[..., LEAD:],
            edge_exists=edge_exists,
        )
        batches.append(batch)
    return batches


def _gather(inputs: Tensor, starts: Tensor, counts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return each decision's table, padded to (decisions, rows, width), and which rows it has."""
    most = _most(counts)
    has_row = (torch.arange(most, device=inputs.device) < counts[:, None]).float()
    columns = starts[:, None] + torch.arange(most * width, device=inputs.device)
    values = inputs.gather(1, columns.clamp(max=inputs.shape[1] - 1))
    return values.reshape(len(inputs), most, width) * has_row[..., None], has_row


def _most(counts: Tensor) -> int:
    """Return the length to pad to. It is never 0, which spares encoders a special case."""
    return max(int(counts.max()), 1) if len(counts) else 1
