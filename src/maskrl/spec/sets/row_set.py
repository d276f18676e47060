"""One set of an observation: how its rows are laid out, and reading its value into tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import SpaceError
from maskrl.spec.features import FeatureLeaf, FeatureSpec
from maskrl.spec.spaces import Keys, describe, label, numeric, pick, shaped, unstack

MOST_ROWS = 4096
"""The limit on the rows of one set that exist. Attention costs their square."""
MOST_EDGES = 2**20
MOST_EDGE_FEATURES = 32
"""The limit on an edge's features, with each category counted. Every pair of rows has them."""

NO_EDGES = np.empty((0, 2), np.float32)
_GRAPH_FIELDS = ("nodes", "edges", "edge_links")


class SetValue(NamedTuple):
    """A set as one observation has it."""

    rows: np.ndarray
    """(rows, features), with any padding."""
    edges: np.ndarray
    """A row for each edge of a graph: its source, its target, and its features."""


@dataclass(frozen=True)
class RowSet:
    """A node of the observation whose rows have no order."""

    keys: Keys
    name: str
    space: Any
    row: FeatureSpec
    """The layout of one row."""
    edge: FeatureSpec | None = None
    """The layout of an edge's features, if this is a graph."""
    exists: Keys | Literal["all", "legal"] = "all"
    """Which rows exist: those with a flag at these keys, all, or those that may be picked."""
    flags_are_mask: bool = False
    place: tuple[int, ...] = ()
    """The columns of a row that are coordinates."""

    @classmethod
    def of(cls, keys: Keys, space: Any) -> "RowSet":
        """Lay out a `Sequence`, a `Graph`, or a Box: a row for each slot, or one row if flat."""
        name = label("obs", keys)
        if isinstance(space, spaces.Sequence):
            return cls(keys, name, space, FeatureSpec(space.feature_space, root=f"{name}[:]"))
        if not isinstance(space, spaces.Graph):
            return cls(keys, name, space, FeatureSpec(_row_of_box(space)))
        edge_space = spaces.Dict() if space.edge_space is None else space.edge_space
        edge = FeatureSpec(edge_space, root=f"{name}.edges[:]")
        if edge.one_hot_width > MOST_EDGE_FEATURES:
            raise SpaceError(
                f"The edges of {name} have {edge.one_hot_width:,} features or categories, and the "
                f"limit is {MOST_EDGE_FEATURES}. Give fewer, or describe a category by numbers."
            )
        return cls(keys, name, space, FeatureSpec(space.node_space, root=f"{name}.nodes[:]"), edge)

    @property
    def is_padded(self) -> bool:
        return isinstance(self.space, spaces.Box)

    @property
    def rows_name(self) -> str:
        return self.name if self.edge is None else f"{self.name}.nodes"

    def read(self, value: Any) -> SetValue:
        """Return a value of this set as tables. Checks shapes, and that edges join nodes."""
        if self.edge is not None:
            return self._read_graph(value, self.edge)
        if self.is_padded and len(self.space.shape) == 1:
            return SetValue(shaped(value, self.space.shape, self.name)[None], NO_EDGES)
        is_stacked = getattr(self.space, "stack", False)
        return SetValue(_as_table(self.row, value, self.name, is_stacked), NO_EDGES)

    def as_value(self, tables: SetValue) -> Any:
        """Undo `read`, for a `Sequence` or a `Graph`."""
        rows = self.row.unpack(tables.rows)
        if self.edge is None:
            return rows if self.space.stack else tuple(unstack(rows))
        links = tables.edges[:, :2].astype(np.int32)
        edges = self.edge.unpack(tables.edges[:, 2:]) if self.edge.width else None
        return spaces.GraphInstance(rows, edges, links if len(links) or self.edge.width else None)

    def matches(self, space: Space) -> bool:
        """Return whether a set in that space has such rows and edges, however many."""
        if type(space) is not type(self.space):
            return False
        if self.is_padded and len(space.shape or ()) != len(self.space.shape or ()):
            return False
        other = RowSet.of(self.keys, space)
        has_same_edges = self.edge is None or other.edge is None or self.edge.matches(other.edge)
        return self.row.matches(other.row) and has_same_edges

    def _read_graph(self, value: Any, edge: FeatureSpec) -> SetValue:
        if isinstance(value, Mapping) and "nodes" in value:
            value = tuple(map(value.get, _GRAPH_FIELDS))
        if not (isinstance(value, tuple | list) and len(value) == len(_GRAPH_FIELDS)):
            raise SpaceError(
                f"{self.name} is {describe(value)}. Give a gymnasium.spaces.GraphInstance."
            )
        nodes, features, links = value
        rows = _as_table(self.row, nodes, self.rows_name, is_stacked=True)
        links = self._checked_links(() if links is None else links, len(rows))
        edges = np.empty((len(links), 2 + edge.width), np.float32)
        edges[:, :2] = links
        if edge.width and (len(links) or features is not None):
            table = _as_table(edge, features, f"{self.name}.edges", is_stacked=True)
            if len(table) != len(links):
                raise SpaceError(
                    f"{self.name} has {len(table)} edges and {len(links)} edge_links. Give one "
                    "of each for every edge."
                )
            edges[:, 2:] = table
        return SetValue(rows, edges)

    def _checked_links(self, value: Any, node_count: int) -> np.ndarray:
        name = f"{self.name}.edge_links"
        links = numeric(value)
        if links is not None and links.ndim and not links.size:
            return NO_EDGES
        if links is None or links.shape[1:] != (2,):
            raise SpaceError(
                f"{name} is {describe(value)}. Give a source and a target for each edge, in the "
                "shape (edges, 2)."
            )
        if len(links) > MOST_EDGES:
            raise SpaceError(f"{name} has {len(links):,} edges. The limit is {MOST_EDGES:,}.")
        is_node = (links >= 0) & (links < node_count)
        if links.dtype.kind == "f":
            is_node &= links == np.floor(links)
        if not is_node.all():
            edge = int(is_node.all(1).argmin())
            raise SpaceError(
                f"{name}[{edge}] is {links[edge].tolist()}, but the graph has {node_count} nodes, "
                "counted from 0. Leave out the edges of nodes that are gone, and any padding."
            )
        return links


def _row_of_box(box: Any) -> spaces.Box:
    if len(box.shape) == 1:
        return box
    return spaces.Box(box.low.min(0), box.high.max(0), dtype=box.dtype)


def _as_table(layout: FeatureSpec, value: Any, name: str, is_stacked: bool) -> np.ndarray:
    """Return (rows, features). Rows with keys come one by one, or stacked under those keys."""
    if not layout.width:
        raise SpaceError(f"The rows of {name} have no features. Give them some, or use ignore=.")
    first = layout.leaves[0]
    if not first.keys:
        return _column(first, value, name)
    is_stacked = isinstance(value, Mapping) or (is_stacked and isinstance(first.keys[0], int))
    columns = []
    for leaf in layout.leaves:
        if is_stacked:
            cells = pick(value, leaf.keys, name)
        else:
            rows = enumerate(_as_rows(value, name))
            cells = [pick(row, leaf.keys, f"{name}[{index}]") for index, row in rows]
        columns.append(_column(leaf, cells, name))
    if len(set(map(len, columns))) > 1:
        raise SpaceError(
            f"The keys of {name} have {[len(x) for x in columns]} rows. Give each every row."
        )
    return np.hstack(columns)


def _column(leaf: FeatureLeaf, cells: Any, name: str) -> np.ndarray:
    """Return one leaf of every row as (rows, its size), or name the first row that does not fit."""
    array = cells if type(cells) is np.ndarray and cells.dtype.kind in "biuf" else numeric(cells)
    if array is not None and array.ndim and array.shape[1:] == leaf.shape:
        return array if array.ndim == 2 else array.reshape(len(array), leaf.size)
    rows = enumerate(_as_rows(cells, name))
    fitted = [shaped(x, leaf.shape, label(f"{name}[{index}]", leaf.keys)) for index, x in rows]
    return np.array(fitted, np.float32).reshape(len(fitted), leaf.size)


def _as_rows(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return value
    raise SpaceError(f"{name} is {describe(value)}. Give its rows, or an empty tuple for none.")
