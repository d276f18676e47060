"""Compares rows of features with the bounds that the observation space declares."""

from typing import Any

import numpy as np

from maskrl.spec.doubt import Doubt
from maskrl.spec.features import FeatureSpec

_TOLERANCE = 1e-6
"""How far a value may lie outside its bound, relative to it, to allow for rounding."""
_UNBOUNDED = 3e38
"""The size from which a bound counts as infinite. It still fits in float32."""


class Bounds:
    """The declared range of each feature. Categories have none here: theirs is enforced anyway."""

    def __init__(self, features: FeatureSpec) -> None:
        self._features = features
        self._low = np.full(features.width, -np.inf, np.float32)
        self._high = np.full(features.width, np.inf, np.float32)
        for leaf in features.leaves:
            if leaf.kind != "category":  # A MultiBinary space has no `low` and `high`.
                self._low[leaf.columns] = _widened(getattr(leaf.space, "low", 0), direction=-1)
                self._high[leaf.columns] = _widened(getattr(leaf.space, "high", 1), direction=1)
        self.are_finite = bool((self._low > -_UNBOUNDED).any() or (self._high < _UNBOUNDED).any())
        """Whether any value could lie outside."""

    def doubt_about(self, row: np.ndarray) -> Doubt | None:
        """Return a doubt if a finite value of the row lies outside its space."""
        row = row[: self._features.width]
        is_outside = (row < self._low) | (row > self._high)
        if not np.count_nonzero(is_outside) or not np.isfinite(row).all():
            return None
        column = int(is_outside.argmax())
        finding = describe_feature(self._features, row, column)
        return Doubt(
            "outside its space",
            f"{finding}, which is not in {self._features.leaf_at(column).space}.",
            "Correct the value or the space.",
        )


def describe_feature(features: FeatureSpec, row: np.ndarray, column: int) -> str:
    """Return words for one value of a row, such as `obs[2] is 7`."""
    return f"{features.name_of(column)} is {row[column]:g}"


def _widened(bound: Any, direction: int) -> np.ndarray:
    """Return a space's bound as a flat array, moved by the tolerance and kept finite."""
    values = np.ravel(bound).astype(float)
    moved = values + direction * _TOLERANCE * (np.abs(values) + 1)
    return moved.clip(-_UNBOUNDED, _UNBOUNDED)
