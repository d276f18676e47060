"""A state and an action as one row of a fixed length, whatever their spaces.

A set becomes a few statistics of its rows. A part that picks a row becomes that row, with its
distances from the other picks and sets. Networks learn from such rows with far less data than
attention needs, and in a fraction of its time.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from maskrl.engine.obs_batch import ObsBatch
from maskrl.networks.items import unpack_sets
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.policy.model import Model

_MOST_MASK_ENTRIES = 128
"""A mask up to this size is part of the state, since it may say what the observation does not."""


class Summary(NamedTuple):
    """Numbers and categories, with a row for each state or action."""

    numbers: np.ndarray
    categories: np.ndarray


class _Rows(NamedTuple):
    """One set of each state, padded."""

    values: Tensor
    """(states, rows, features), with categories as one-hot codes."""
    exists: Tensor
    is_legal: Tensor
    row_of_slot: Tensor
    place: list[int]


class Summarizer:
    """The summaries of one block of states, and of actions in those."""

    @with_torch_defaults
    def __init__(self, model: Model, obs: ObsBatch) -> None:
        self._spec = model.spec
        self._flat_mask = obs.flat_mask
        self._inputs = model.normalizer.apply(obs.features, obs.locate)
        self._sets = self._unpack(torch.from_numpy(self._inputs))

    def category_sizes(self) -> list[int]:
        """Return how many values each category has: those of a state, then those of an action."""
        sizes = self._spec.actions.sizes.copy()
        for pick in self._spec.picks:
            sizes[pick.parts.start : pick.parts.stop] = 1 + pick.extras
        return [*self._spec.features.category_sizes.tolist(), *sizes.tolist()]

    def of_states(self) -> Summary:
        spec = self._spec
        categories = spec.features.category_columns
        numbers = [self._inputs[:, : categories.start]]
        if spec.source.masked and spec.actions.width:
            edges = [*spec.actions.offsets[:-1], *(x.start for x in spec.joint.columns.values())]
            numbers.append(np.log1p(np.add.reduceat(self._flat_mask, edges, 1)))
            if self._flat_mask.shape[1] <= _MOST_MASK_ENTRIES and not spec.picks:
                numbers.append(self._flat_mask)
        numbers += [_statistics_of(rows).numpy() for rows in self._sets]
        return Summary(np.hstack(numbers, dtype=np.float32), self._inputs[:, categories])

    @with_torch_defaults
    def of_actions(self, discrete: np.ndarray, continuous: np.ndarray) -> Summary:
        numbers = [torch.from_numpy(np.ascontiguousarray(continuous))]
        categories = discrete.astype(np.float32)
        places = []
        states = torch.arange(len(discrete))
        for pick in self._spec.picks:
            rows = self._sets[pick.set_index]
            for part in pick.parts:
                options = torch.from_numpy(discrete[:, part].copy())
                is_row = (options < pick.slots).float()[:, None]
                index = rows.row_of_slot[states, options.clamp(max=pick.slots - 1)]
                picked = rows.values[states, (index - 1).clamp(min=0)] * is_row
                numbers.append(picked)
                categories[:, part] = (discrete[:, part] - pick.slots + 1).clip(0)
                if rows.place:
                    places.append((picked[:, rows.place], is_row))

        for (first, first_is_row), (second, second_is_row) in combinations(places, 2):
            numbers.append(
                (first - second).norm(dim=1, keepdim=True) * first_is_row * second_is_row
            )
        for place, is_row in places:
            numbers += [_distances(place, rows) * is_row for rows in self._sets if rows.place]
        return Summary(torch.cat(numbers, 1).numpy(), categories)

    def _unpack(self, inputs: Tensor) -> list[_Rows]:
        spec = self._spec
        if spec.candidates is not None:
            block = inputs[:, spec.features.width :].unflatten(
                1, (-1, spec.candidates.features + 1)
            )
            slots = torch.arange(1, block.shape[1] + 1).expand(len(block), -1)
            return [_Rows(block[..., :-1], block[..., -1], block[..., -1], slots, [])]
        if spec.sets is None:
            return []
        unpacked = []
        for member, batch in zip(spec.sets.members, unpack_sets(spec.sets, inputs), strict=True):
            first = member.row.category_columns.start
            codes = [
                functional.one_hot(batch.rows[..., first + column].long(), size)
                for column, size in enumerate(member.row.category_sizes.tolist())
            ]
            values = torch.cat([batch.rows[..., :first], *codes], 2)
            place = list(member.place)
            unpacked.append(_Rows(values, batch.exists, batch.is_legal, batch.row_of_slot, place))
        return unpacked


def _statistics_of(rows: _Rows) -> Tensor:
    """Return a set's count, sum, mean and extremes, and the count and mean of what is legal."""
    exists = rows.exists[..., None]
    is_legal = rows.is_legal[..., None]
    count = exists.sum(1)
    total = (rows.values * exists).sum(1)
    legal_mean = (rows.values * is_legal).sum(1) / is_legal.sum(1).clamp(min=1)
    least = rows.values.masked_fill(exists == 0, torch.inf).amin(1).nan_to_num(posinf=0)
    most = rows.values.masked_fill(exists == 0, -torch.inf).amax(1).nan_to_num(neginf=0)
    mean = total / count.clamp(min=1)
    return torch.cat([count, total, mean, least, most, is_legal.sum(1), legal_mean], 1)


def _distances(place: Tensor, rows: _Rows) -> Tensor:
    """Return the mean distance from a place to a set's rows, and that to the nearest other one."""
    distances = (rows.values[..., rows.place] - place[:, None]).norm(dim=2)
    mean = (distances * rows.exists).sum(1) / rows.exists.sum(1).clamp(min=1)
    others = distances.masked_fill((rows.exists == 0) | (distances == 0), torch.inf)
    return torch.stack([mean, others.amin(1).nan_to_num(posinf=0)], 1)
