"""Sets as a graph takes them: padded to any number of rows, with flags for those that exist."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from maskrl.engine.set_normalizer import layouts_of
from maskrl.interop.onnx.inputs import MASK, Free, InputSpec, Length, tensor_name
from maskrl.networks.items import SetBatch
from maskrl.spec.constraints.dependencies import OnlyIfConstraint
from maskrl.spec.constraints.sequences import DFAConstraint
from maskrl.spec.features import FeatureSpec
from maskrl.spec.sets.layout import LEAD, Sets
from maskrl.spec.sets.row_set import RowSet, SetValue
from maskrl.spec.spec import PolicySpec


class SetInput:
    """The inputs that hold one set."""

    def __init__(self, member: RowSet, fixed_rows: int | None, constants: list[np.ndarray]) -> None:
        """`constants` are the normaliser's, for its rows and for its edges."""
        self.member = member
        self._constants = constants
        name = tensor_name(member.keys, "obs")
        self.flags_name = None if member.is_padded else f"{name}.exists"
        if isinstance(member.exists, tuple):
            self.flags_name = tensor_name(member.exists, "obs")
        self._is_one_row = member.is_padded and len(member.space.shape) == 1
        self.rows: Length = Free((f"rows of {self.flags_name or name}",))
        if self._is_one_row or fixed_rows is not None:
            self.rows = fixed_rows or 1
        self.edges = Free((f"edges of {name}",))

        self._name = name
        self._row_names = _leaf_names(member.row, name if member.edge is None else f"{name}.nodes")
        self._edge_names = _leaf_names(member.edge, f"{name}.edges") if member.edge else []

    def inputs(self) -> dict[str, InputSpec]:
        member = self.member
        inputs = _leaf_inputs(member.row, self._row_names, () if self._is_one_row else (self.rows,))
        if self.flags_name is not None and not member.flags_are_mask:
            inputs[self.flags_name] = InputSpec((self.rows,))
        if member.edge is not None:
            inputs |= _leaf_inputs(member.edge, self._edge_names, (self.edges,))
            inputs[f"{self._name}.edge_links"] = InputSpec((self.edges, LEAD), np.int64)
            inputs[f"{self._name}.edge_exists"] = InputSpec((self.edges,))
        return inputs

    def table(self, feed: Mapping[str, Tensor]) -> Tensor:
        """Return the raw rows: (batch, rows, features)."""
        if self._is_one_row:
            return feed[self._row_names[0]][:, None]
        return torch.cat([_as_columns(feed[name]) for name in self._row_names], 2)

    def exists(self, feed: Mapping[str, Tensor], rows: Tensor, legal: Tensor | None) -> Tensor:
        """Return which rows exist. `legal` says which may be picked, if any part does."""
        if self.member.flags_are_mask or self.member.exists == "legal":
            flags = feed[MASK] if legal is None else legal
            return flags[:, : rows.shape[1]] != 0
        if self.flags_name is None:
            return torch.ones_like(rows[..., 0]) > 0
        return feed[self.flags_name] != 0

    def batch(
        self, feed: Mapping[str, Tensor], rows: Tensor, exists: Tensor, shown_legal: Tensor
    ) -> tuple[SetBatch, Tensor]:
        """Return the set normalised, and whether each decision's values are valid."""
        rows, is_valid = _normalized(rows, exists, self._constants[0])
        links, edges, edge_exists = rows[:, :1, :1].long(), rows[:, :1, :0], exists[:, :1]
        if self.member.edge is not None:
            links = feed[f"{self._name}.edge_links"]
            edge_exists = feed[f"{self._name}.edge_exists"] != 0
            inside = links.clamp(min=0).clamp(max=rows.shape[1] - 1)
            is_node = (inside == links) & exists.gather(1, inside.flatten(1)).reshape(links.shape)
            is_valid = is_valid & (is_node.all(2) | ~edge_exists).all(1)
            edges = links[..., :0].float()
            if self._edge_names:
                table = torch.cat([_as_columns(feed[name]) for name in self._edge_names], 2)
                edges, are_edges_valid = _normalized(table, edge_exists, self._constants[1])
                is_valid = is_valid & are_edges_valid
            links = inside
        batch = SetBatch(
            rows=rows,
            exists=exists.float(),
            is_legal=shown_legal.float(),
            row_of_slot=(1 + torch.arange(rows.shape[1])) * exists,
            links=links,
            edges=edges,
            edge_exists=edge_exists.float(),
        )
        return batch, is_valid

    def draw(self, feed: dict[str, np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Fill this set's inputs with values near those of training. Returns which rows exist."""
        member = self.member
        _draw_table(feed, member.row, self._row_names, self._constants[0], rng)
        batch, count = self.table({k: torch.tensor(feed[k]) for k in self._row_names}).shape[:2]
        exists = np.ones((batch, count), bool)
        if self.flags_name is None or member.flags_are_mask:
            return exists
        if member.is_padded:  # Sets may share their flags, so another may have drawn them.
            flags = feed[self.flags_name]
            exists = flags if flags.dtype == bool else flags > -0.4
        else:
            exists = np.arange(count) < rng.integers(count // 2, count + 1, (batch, 1))
        feed[self.flags_name] = exists
        if member.edge is not None:
            _draw_table(feed, member.edge, self._edge_names, self._constants[1], rng)
            links, edge_flags = f"{self._name}.edge_links", f"{self._name}.edge_exists"
            nodes = exists.sum(1)[:, None]
            feed[links] = rng.integers(nodes.clip(1)[..., None], size=feed[links].shape)
            feed[edge_flags] = (feed[edge_flags] > -0.4) & (nodes > 0)
        return exists

    def value(self, feed: Mapping[str, np.ndarray], row: int) -> Any:
        """Return one decision's `Sequence` or `Graph` as an environment gives it."""
        tensors = {name: torch.tensor(feed[name][row : row + 1]) for name in self.inputs()}
        rows = self.table(tensors)[0][tensors[f"{self._name}.exists"][0] != 0]
        edges = torch.zeros(0, LEAD)
        if self.member.edge is not None:
            names = [f"{self._name}.edge_links", *self._edge_names]
            edges = torch.cat([_as_columns(tensors[name]) for name in names], 2)[0]
            edges = edges[tensors[f"{self._name}.edge_exists"][0] != 0]
        return self.member.as_value(SetValue(rows.numpy(), edges.numpy()))


def set_inputs(spec: PolicySpec, constants: np.ndarray) -> list[SetInput]:
    """Return the inputs of each of a spec's sets. `constants` are its normaliser's."""
    sets = spec.sets
    if sets is None:
        return []
    ends = spec.features.width + np.cumsum([0, *(x.width for x in layouts_of(sets))])
    by_table = np.split(constants, ends, axis=1)[1:-1]
    fixed = _fixed_sets(spec, sets)
    return [
        SetInput(member, fixed.get(index), by_table[2 * index : 2 * index + 2])
        for index, member in enumerate(sets.members)
    ]


def _fixed_sets(spec: PolicySpec, sets: Sets) -> dict[int, int]:
    """Return the slots of each set whose size a rule fixes, by telling one slot from another."""
    fixed = {}
    for pick in sets.picks:
        for constraint in spec.constraints:
            tells_slots_apart = (
                isinstance(constraint, DFAConstraint) and pick.parts[0] in constraint.parts
            )
            if isinstance(constraint, OnlyIfConstraint) and constraint.when in pick.parts:
                tells_slots_apart = len(set(constraint.applies[: pick.slots].tolist())) > 1
            if tells_slots_apart:
                fixed[pick.set_index] = pick.slots
    return fixed


def _leaf_names(layout: FeatureSpec, name: str) -> list[str]:
    return [tensor_name((name, *leaf.keys), "") for leaf in layout.leaves]


def _leaf_inputs(
    layout: FeatureSpec, names: list[str], lengths: tuple[Length, ...]
) -> dict[str, InputSpec]:
    return {
        name: InputSpec(
            (*lengths, *leaf.shape), np.int64 if leaf.kind == "category" else np.float32
        )
        for name, leaf in zip(names, layout.leaves, strict=True)
    }


def _as_columns(values: Tensor) -> Tensor:
    return values.float().flatten(2) if values.ndim > 2 else values.float()[..., None]


def _normalized(table: Tensor, exists: Tensor, constants: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the table with zeros for padding and for faults, and which decisions have none."""
    least, most, shift, scale, clip = torch.tensor(constants)
    is_inside = ((table >= least) & (table <= most)).all(2)
    standard = ((table - shift) * scale).clamp(-clip, clip)
    is_valid = functional.pad((is_inside | ~exists).float(), (1, 0), value=1.0).amin(1) > 0
    return torch.where((exists & is_inside)[..., None], standard, 0), is_valid


def _draw_table(
    feed: dict[str, np.ndarray],
    layout: FeatureSpec,
    names: list[str],
    constants: np.ndarray,
    rng: np.random.Generator,
) -> None:
    for name, leaf in zip(names, layout.leaves, strict=True):
        least, most, shift, scale, _ = constants[:, leaf.columns].reshape(5, *leaf.shape)
        if leaf.kind == "category":
            feed[name] = rng.integers(least.astype(int), most.astype(int) + 1, feed[name].shape)
        else:
            values = shift + feed[name] / scale
            feed[name] = values if leaf.kind == "real" else values.round().astype(leaf.space.dtype)
