"""From rows of raw features to the networks' inputs, with the check on their values."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from maskrl.engine.outliers import Moments, Outlier, has_many_outliers, pull_in_outliers
from maskrl.errors import Locate, nowhere
from maskrl.kernels.normalize import moments, normalize, normalize_items
from maskrl.spec.features import FeatureSpec

# Saved weights rely on both of these, so a change needs a new format.
CLIP = 10.0
VARIANCE_FLOOR = 1e-8

_FAR_STDS = 20.0
_FAR_FACTOR = 8.0
"""A far value is that many standard deviations off, and this many times the usual size."""


class FarValue(NamedTuple):
    """An input that is far outside the statistics. `column` is as in `constants`."""

    column: int
    value: float
    mean: float
    std: float


class Normalizer:
    """Running statistics that standardise some kinds of feature. Only `update` changes them.

    Images are scaled to [0, 1], and categories are counted from 0. Binary features and the copy of
    the mask pass as they are.
    """

    def __init__(self, features: FeatureSpec, kinds: tuple[str, ...]) -> None:
        """`kinds` are the kinds of feature to standardise."""
        self._features = features
        self._constants = np.zeros((5, features.width), np.float32)
        least, most, shift, scale, clip = self._constants
        least[:] = features.least
        most[:] = features.most
        scale[:] = 1
        clip[:] = np.inf

        self._is_tracked = np.zeros(features.width, bool)
        for leaf in features.leaves:
            self._is_tracked[leaf.columns] = leaf.kind in kinds
            if leaf.kind == "image":
                scale[leaf.columns] = 1 / 255
        shift[features.category_columns] = least[features.category_columns]
        clip[self._is_tracked] = CLIP

        self.count = 0
        self.mean = np.zeros(features.width)
        self.variance = np.ones(features.width)
        self._far_gaps = np.full(features.width, np.inf)
        self._streaks: dict[int, int] = {}
        """By column, how many of the latest batches in a row have had many outliers."""

    @property
    def is_unfitted(self) -> bool:
        """Whether there are features to standardise, and no statistics for them yet."""
        return self.count == 0 and bool(self._is_tracked.any())

    def apply(self, features: np.ndarray, locate: Locate = nowhere) -> np.ndarray:
        """Return the networks' inputs. Raises if a value is not finite or not a valid category."""
        inputs = np.empty(features.shape, np.float32)
        first_category = self._features.category_columns.start
        invalid_row = normalize(features, self._constants, first_category, inputs)
        if invalid_row >= 0:
            error = self._features.error_for(features[invalid_row, : len(self.mean)])
            raise error._at(locate(invalid_row))
        return inputs

    def constants(self) -> np.ndarray:
        """Return rows of least, most, shift, scale and clip, with a column for each feature.

        They are one array, since each argument slows the call of a kernel.
        """
        return self._constants

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation of each column of `constants`, or NaN for none."""
        has_statistics = self._is_tracked & (self.count > 0)
        mean, std = np.where(has_statistics, [self.mean, np.sqrt(self.variance)], np.nan)
        return mean, std

    def find_far_value(self, features: np.ndarray) -> FarValue | None:
        """Return the first value that is far outside the statistics. A 1 may be a rare flag."""
        if not self.count or not len(features):
            return None
        values = features[:, : len(self.mean)]
        is_far = np.abs(values - self.mean) > self._far_gaps
        if not is_far.any():
            return None
        row, column = np.argwhere(is_far)[0].tolist()
        std = float(np.sqrt(self.variance[column]))
        return FarValue(column, float(values[row, column]), float(self.mean[column]), std)

    def update(self, features: np.ndarray) -> list[Outlier]:
        """Merge a batch into the statistics (Chan, Golub and LeVeque's pairwise update).

        Outliers are pulled in first. Returns those that are likely mistakes.
        """
        if not self._is_tracked.any():
            return []
        batch_mean = np.zeros_like(self.mean)
        batch_variance = np.zeros_like(self.mean)
        moments(features, batch_mean, batch_variance)

        outliers = []
        streaks = {}
        for column in self._suspect_columns(len(features), batch_mean, batch_variance):
            std = np.sqrt(self.variance[column]) if self.count else 0.0
            values = features[:, column].astype(float)
            streak = self._streaks.get(column, 0)
            before = Moments(self.count, self.mean[column], std)
            outlier = pull_in_outliers(values, before, column, streak)
            if has_many_outliers(features[:, column], values):
                streaks[column] = streak + 1
            batch_mean[column] = values.mean()
            batch_variance[column] = values.var()
            if outlier is not None:
                outliers.append(outlier)
        self._streaks = streaks

        count = self.count + len(features)
        share = len(features) / count
        delta = batch_mean - self.mean
        variance = (1 - share) * (self.variance + share * delta**2) + share * batch_variance
        self._set(count, self.mean + share * delta, variance)
        return outliers

    def state_dict(self) -> dict[str, np.ndarray]:
        return {
            "count": np.array(self.count),
            "mean": self.mean.copy(),
            "variance": self.variance.copy(),
        }

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._set(int(state["count"].item()), state["mean"].copy(), state["variance"].copy())

    def _suspect_columns(self, rows: int, mean: np.ndarray, variance: np.ndarray) -> list[int]:
        """Return the columns where a batch with these moments may hold outliers.

        In the others it looks like those before, would add less than a tenth to the variance, or
        has the moments of zeros and ones. A wide one-hot encoding has rare ones in every batch.
        """
        if self.count:
            mean_square = variance + (mean - self.mean) ** 2
            is_suspect = mean_square > self.variance * max(2, 1 + 0.1 * self.count / rows)
        else:
            is_suspect = variance > 0
        is_binary = np.abs(variance - mean * (1 - mean)) <= 1e-9 * variance
        return np.flatnonzero(is_suspect & ~is_binary & self._is_tracked).tolist()

    def _set(self, count: int, mean: np.ndarray, variance: np.ndarray) -> None:
        self.count = count
        self.mean = mean
        self.variance = variance
        std = np.sqrt(variance)
        gaps = np.maximum(_FAR_STDS * std, np.maximum(_FAR_FACTOR * np.abs(mean), 1))
        self._far_gaps = np.where(self._is_tracked, gaps, np.inf)
        _, _, shift, scale, _ = self._constants
        shift[self._is_tracked] = mean[self._is_tracked]
        scale[self._is_tracked] = (variance[self._is_tracked] + VARIANCE_FLOOR) ** -0.5


class CandidateNormalizer(Normalizer):
    """A `Normalizer` for rows that end in candidates, which all share one set of statistics.

    Each candidate is its features and then a 1 if it is in use. Only those in use are counted.
    """

    def __init__(self, features: FeatureSpec, kinds: tuple[str, ...], item_features: int) -> None:
        super().__init__(features, kinds)
        item = spaces.Tuple([spaces.Box(-np.inf, np.inf, (item_features,)), spaces.MultiBinary(1)])
        self._items = Normalizer(FeatureSpec(item), kinds)
        self._item_width = item_features + 1

    @property
    def is_unfitted(self) -> bool:
        return super().is_unfitted or self._items.is_unfitted

    def apply(self, features: np.ndarray, locate: Locate = nowhere) -> np.ndarray:
        inputs = super().apply(features, locate)
        # The candidates were checked when they were read.
        normalize_items(features, len(self.mean), self._items.constants(), inputs)
        return inputs

    def constants(self) -> np.ndarray:
        """Return the constants, with the columns of one candidate at the end."""
        return np.hstack([super().constants(), self._items.constants()])

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = np.hstack([super().statistics(), self._items.statistics()])
        return mean, std

    def find_far_value(self, features: np.ndarray) -> FarValue | None:
        _, items = self._split(features)
        found = self._items.find_far_value(items[items[:, -1] == 1])
        if found is None:
            return super().find_far_value(features)
        return found._replace(column=len(self.mean) + found.column)

    def update(self, features: np.ndarray) -> list[Outlier]:
        others, items = self._split(features)
        outliers = super().update(others)
        used = np.flatnonzero(items[:, -1] == 1)
        if len(used):
            items_per_row = len(items) // len(features)
            for outlier in self._items.update(items[used]):
                row = int(used[outlier.row]) // items_per_row
                outliers.append(outlier._replace(row=row, column=len(self.mean) + outlier.column))
        return outliers

    def state_dict(self) -> dict[str, np.ndarray]:
        of_items = {f"items_{name}": array for name, array in self._items.state_dict().items()}
        return super().state_dict() | of_items

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        super().load_state_dict(state)
        of_items = {name: state[f"items_{name}"] for name in self._items.state_dict()}
        self._items.load_state_dict(of_items)

    def _split(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split rows into their other features, and the candidates with a row for each."""
        others = np.ascontiguousarray(features[:, : len(self.mean)])
        block = np.ascontiguousarray(features[:, len(self.mean) :])
        return others, block.reshape(-1, self._item_width)
