"""From rows of raw features to what the networks read, with the guard on their values."""

from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from maskrl.errors import Locate, nowhere
from maskrl.kernels.jit import kernel
from maskrl.spec.features import FeatureSpec

CLIP = 10.0
VARIANCE_FLOOR = 1e-8
"""Saved weights rely on both, so a change needs a new format."""


class Normalizer:
    """Standardises some columns by running statistics, which only `update` changes.

    Images are scaled to [0, 1], categories are counted from 0, and flags and
    the copy of the mask pass as they are.
    """

    def __init__(self, features: FeatureSpec, kinds: tuple[str, ...]) -> None:
        self._features = features
        # Rows: least, most, shift, scale, clip. One array, since each argument slows a call.
        self._table = np.zeros((5, features.width), np.float32)
        least, most, shift, scale, clip = self._table
        least[:], most[:], scale[:], clip[:] = features.least, features.most, 1, np.inf
        self._tracked = np.zeros(features.width, bool)
        for leaf in features.leaves:
            self._tracked[leaf.columns] = leaf.kind in kinds
            if leaf.kind == "image":
                scale[leaf.columns] = 1 / 255
        shift[features.category_columns] = least[features.category_columns]
        clip[self._tracked] = CLIP
        self.count = 0
        self.mean, self.variance = np.zeros(features.width), np.ones(features.width)

    @property
    def needs_data(self) -> bool:
        return self.count == 0 and bool(self._tracked.any())

    def apply(self, features: np.ndarray, locate: Locate = nowhere) -> np.ndarray:
        """The networks' input. Raises if a value is not finite or not a valid category."""
        inputs = np.empty(features.shape, np.float32)
        bad_row = normalise(features, self._table, self._features.category_columns.start, inputs)
        if bad_row >= 0:
            raise self._features.fault(features[bad_row])._at(locate(bad_row))
        return inputs

    def table(self) -> np.ndarray:
        """Rows of least, most, shift, scale and clip, with a column for each feature."""
        return self._table

    def update(self, features: np.ndarray) -> None:
        """Merge a batch into the statistics (Chan, Golub and LeVeque's pairwise update)."""
        if not self._tracked.any():
            return
        mean, variance = np.zeros_like(self.mean), np.zeros_like(self.mean)
        _moments(features, mean, variance)
        share = len(features) / (self.count + len(features))
        delta = mean - self.mean
        variance = (1 - share) * (self.variance + share * delta**2) + share * variance
        self._set(self.count + len(features), self.mean + share * delta, variance)

    def state(self) -> dict[str, np.ndarray]:
        return {"count": np.array(self.count), "mean": self.mean, "variance": self.variance}

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        self._set(int(state["count"].item()), state["mean"].copy(), state["variance"].copy())

    def _set(self, count: int, mean: np.ndarray, variance: np.ndarray) -> None:
        self.count, self.mean, self.variance = count, mean, variance
        self._table[2, self._tracked] = self.mean[self._tracked]
        self._table[3, self._tracked] = (self.variance[self._tracked] + VARIANCE_FLOOR) ** -0.5


class CandidateNormalizer(Normalizer):
    """Also standardises the block of candidates, by statistics over those in use in any slot."""

    def __init__(self, features: FeatureSpec, kinds: tuple[str, ...], item_features: int) -> None:
        super().__init__(features, kinds)
        item = spaces.Tuple([spaces.Box(-np.inf, np.inf, (item_features,)), spaces.MultiBinary(1)])
        self._items, self._item_width = Normalizer(FeatureSpec(item), kinds), item_features + 1

    @property
    def needs_data(self) -> bool:
        return super().needs_data or self._items.needs_data

    def apply(self, features: np.ndarray, locate: Locate = nowhere) -> np.ndarray:
        others, items = self._split(features)
        block = self._items.apply(items).reshape(len(features), features.shape[1] - others.shape[1])
        return np.hstack([super().apply(others, locate), block])

    def table(self) -> np.ndarray:
        """With the columns of one candidate at the end."""
        return np.hstack([self._table, self._items.table()])

    def update(self, features: np.ndarray) -> None:
        others, items = self._split(features)
        super().update(others)
        if items[:, -1].any():
            self._items.update(items[items[:, -1] == 1])

    def state(self) -> dict[str, np.ndarray]:
        return super().state() | {f"items_{k}": v for k, v in self._items.state().items()}

    def load(self, state: Mapping[str, np.ndarray]) -> None:
        super().load(state)
        self._items.load({name: state[f"items_{name}"] for name in self._items.state()})

    def _split(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        others, block = map(np.ascontiguousarray, np.split(features, [len(self.mean)], axis=1))
        return others, block.reshape(-1, self._item_width)


@kernel
def normalise(features: np.ndarray, table: np.ndarray, first_category: int, out: np.ndarray) -> int:
    """Returns the first row that is not sound, or -1."""
    least, most, shift, scale, clip = table[0], table[1], table[2], table[3], table[4]
    for row in range(len(features)):
        values, inputs, sound = features[row], out[row], True
        for i in range(len(values)):
            value = values[i]
            sound &= (value >= least[i]) & (value <= most[i])
            inputs[i] = min(max((value - shift[i]) * scale[i], -clip[i]), clip[i])
        for i in range(first_category, len(values)):
            sound &= values[i] == np.floor(values[i])
        if not sound:
            return row
    return -1


@kernel
def _moments(features: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
    for row in range(len(features)):
        for i in range(len(mean)):
            mean[i] += features[row, i]
    for i in range(len(mean)):
        mean[i] /= len(features)
    for row in range(len(features)):
        for i in range(len(mean)):
            variance[i] += (features[row, i] - mean[i]) ** 2
    for i in range(len(mean)):
        variance[i] /= len(features)
