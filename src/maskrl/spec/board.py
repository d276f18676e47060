"""An observation that is a board, how the actions lie on it, and its symmetries."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from maskrl.spec.spec import PolicySpec

TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mirror": lambda grid: grid[..., ::-1],
    "flip": lambda grid: grid[..., ::-1, :],
    "half_turn": lambda grid: grid[..., ::-1, ::-1],
    "transpose": lambda grid: grid.swapaxes(-1, -2),
    "antitranspose": lambda grid: grid[..., ::-1, ::-1].swapaxes(-1, -2),
    "quarter_turn": lambda grid: grid[..., ::-1].swapaxes(-1, -2),
}
"""The ways to turn a board over or round, on an array whose last axes are rows and columns."""


class Symmetry(NamedTuple):
    """Another view of a decision: entry i of each is entry `[i]` of the original."""

    features: np.ndarray
    options: np.ndarray

    def then(self, other: "Symmetry") -> "Symmetry":
        """Return the composition: this view, followed by the other."""
        return Symmetry(self.features[other.features], self.options[other.options])


class Board(NamedTuple):
    """The one array of an observation that has rows and columns.

    Saved weights rely on how it is found, so a change needs a new format.
    """

    columns: np.ndarray
    """Where each entry is in a row of features: (planes, rows, columns)."""
    actions: Literal["cells", "columns", "rows"] | None
    """What the actions are. One more may follow them, such as a pass."""

    @classmethod
    def of(cls, spec: PolicySpec) -> "Board | None":
        """Return the spec's board, or None if it has none, several, or sets."""
        grids = [x for x in spec.features.leaves if len(x.shape) in (2, 3) and x.kind != "category"]
        if len(grids) != 1 or spec.picks or spec.sets:
            return None
        (leaf,) = grids
        columns = np.arange(leaf.columns.start, leaf.columns.stop).reshape(leaf.shape)
        layouts = [columns[None]] if columns.ndim == 2 else [columns, columns.transpose(2, 0, 1)]
        count = spec.actions.width if spec.actions.discrete_count == 1 else 0
        for layout in layouts:
            if count - layout[0].size in (0, 1):
                return cls(layout, "cells")
        # Planes are along the axis that differs from two equal ones, or else along the shortest.
        layout = min(layouts, key=lambda x: (x.shape[1] != x.shape[2], x.shape[0]))
        _, height, width = layout.shape
        if count == width:
            return cls(layout, "columns")
        return cls(layout, "rows" if count == height else None)

    def symmetry(self, name: str, spec: PolicySpec) -> Symmetry | None:
        """Return one of `TRANSFORMS`, or None if the board or the actions have no such view."""
        _, height, width = self.columns.shape
        cells = TRANSFORMS[name](np.arange(height * width).reshape(height, width))
        if cells.shape != (height, width) or self.actions is None:
            return None
        moved = {"cells": cells.ravel(), "columns": cells[0] % width, "rows": cells[:, 0] // width}
        order = moved[self.actions]
        if len(set(order.tolist())) < len(order):
            return None
        options = np.append(order, np.arange(len(order), spec.actions.width))
        features = np.arange(spec.width)
        features[self.columns] = TRANSFORMS[name](self.columns)
        if spec.mask_copy:
            features[spec.features.mask_columns] = spec.features.mask_columns.start + options
        return Symmetry(features, options)
