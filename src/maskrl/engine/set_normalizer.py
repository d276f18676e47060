"""The normaliser for rows of features that end in sets."""

from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import spaces

from maskrl.engine.normalizer import CLIP, VARIANCE_FLOOR, FarValue, Normalizer
from maskrl.engine.outliers import Outlier
from maskrl.errors import Locate, nowhere
from maskrl.kernels.set_layout import FIRST_FEATURE, count_rows, gather_table, normalize_sets
from maskrl.spec.features import FeatureSpec
from maskrl.spec.sets.layout import EDGES, HEADER, ROWS, Sets


def layouts_of(sets: Sets) -> list[FeatureSpec]:
    """Return the layout of each set's rows, and then of its edges, set by set."""
    no_edges = FeatureSpec(spaces.Dict())
    return [x for member in sets.members for x in (member.row, member.edge or no_edges)]


def tables_of(sets: Sets) -> np.ndarray:
    """Return the `tables` of `kernels.set_layout`."""
    fields = []
    first_feature = 0
    for layout in layouts_of(sets):
        fields.append([layout.width, layout.category_columns.start, first_feature])
        first_feature += layout.width
    return np.array(fields, np.int64).reshape(len(sets.members), 2, -1)


class SetNormalizer(Normalizer):
    """A `Normalizer` with statistics for each set's rows, and for each graph's edges.

    Only rows that exist are counted. The coordinates of all sets share one origin and one scale, so
    distances keep their proportions.
    """

    def __init__(self, features: FeatureSpec, kinds: tuple[str, ...], sets: Sets) -> None:
        super().__init__(features, kinds)
        self._sets = sets
        self._tables = tables_of(sets)
        kinds = ("real", "count") if kinds else ()  # Also with an encoder, our layers read them.
        self._by_table = [Normalizer(layout, kinds) for layout in layouts_of(sets)]
        self._of_sets = self._joined_constants()

    @property
    def is_unfitted(self) -> bool:
        """Whether statistics are wanted and there are none at all. A set may always be empty."""
        is_wanted = super().is_unfitted or any(x.is_unfitted for x in self._by_table)
        return is_wanted and not (self.count or any(x.count for x in self._by_table))

    def apply(self, features: np.ndarray, locate: Locate = nowhere) -> np.ndarray:
        inputs = super().apply(features, locate)
        row = normalize_sets(features, len(self.mean), self._tables, self._of_sets, inputs)
        if row >= 0:
            error = self._sets.error_if_invalid(features[row])
            assert error is not None
            raise error._at(locate(row))
        return inputs

    def count_rows(self, inputs: np.ndarray) -> np.ndarray:
        """Return how many rows exist, as (decisions, sets)."""
        counts = np.empty((len(inputs), len(self._tables)), np.int64)
        count_rows(inputs, len(self.mean), self._tables, counts)
        return counts

    def constants(self) -> np.ndarray:
        """Return the constants, with the columns of each table at the end."""
        return np.hstack([super().constants(), self._of_sets])

    def statistics(self) -> tuple[np.ndarray, np.ndarray]:
        mean, std = np.hstack([super().statistics(), *(x.statistics() for x in self._by_table)])
        return mean, std

    def find_far_value(self, features: np.ndarray) -> FarValue | None:
        for normalizer, first_column, rows in self._tables_in(features):
            if (found := normalizer.find_far_value(rows)) is not None:
                return found._replace(column=first_column + found.column)
        return super().find_far_value(features)

    def update(self, features: np.ndarray) -> list[Outlier]:
        outliers = super().update(np.ascontiguousarray(features[:, : len(self.mean)]))
        for normalizer, first_column, rows in self._tables_in(features):
            for outlier in normalizer.update(np.ascontiguousarray(rows[:, :-1])):
                column = first_column + outlier.column
                outliers.append(outlier._replace(row=int(rows[outlier.row, -1]), column=column))
        self._of_sets = self._joined_constants()
        return outliers

    def _tables_in(self, features: np.ndarray) -> Iterator[tuple[Normalizer, int, np.ndarray]]:
        """Yield each table's normaliser, first column and rows. A row ends in its decision."""
        first_column = len(self.mean)
        first_features = self._tables[..., FIRST_FEATURE].ravel().tolist()
        for table, normalizer in enumerate(self._by_table):
            index, is_edges = divmod(table, 2)
            lengths = features[:, first_column + HEADER * index + (EDGES if is_edges else ROWS)]
            room = np.empty((int(lengths.sum(dtype=float)), len(normalizer.mean) + 1), np.float32)
            if count := gather_table(features, first_column, self._tables, table, room):
                yield normalizer, first_column + first_features[table], room[:count]

    def state_dict(self) -> dict[str, np.ndarray]:
        state = super().state_dict()
        for table, normalizer in enumerate(self._by_table):
            state |= {f"table{table}_{name}": x for name, x in normalizer.state_dict().items()}
        return state

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        super().load_state_dict(state)
        for table, normalizer in enumerate(self._by_table):
            names = normalizer.state_dict()
            normalizer.load_state_dict({name: state[f"table{table}_{name}"] for name in names})
        self._of_sets = self._joined_constants()

    def _joined_constants(self) -> np.ndarray:
        """Return all tables' constants side by side, with one origin and scale for coordinates."""
        constants = [normalizer.constants().copy() for normalizer in self._by_table]
        placed = [
            (self._by_table[2 * index], constants[2 * index], list(member.place))
            for index, member in enumerate(self._sets.members)
            if member.place
        ]
        counts = [normalizer.count for normalizer, _, _ in placed]
        if any(counts):
            means = np.array([x.mean[place] for x, _, place in placed])
            variances = np.array([x.variance[place] for x, _, place in placed])
            origin = np.average(means, 0, counts)
            variance = np.average(variances + (means - origin) ** 2, 0, counts).mean()
            for _, (_, _, shift, scale, clip), place in placed:
                shift[place] = origin
                scale[place] = (variance + VARIANCE_FLOOR) ** -0.5
                clip[place] = CLIP
        return np.hstack(constants)
