"""Legality as data: which options each decision had, stored compactly."""

from collections.abc import Callable, Sequence

import numpy as np

from maskrl.errors import Locate, MaskRLError
from maskrl.kernels.legal_sets import SLACK, add_up, count_legal, list_columns, pack
from maskrl.kernels.option_lists import OptionLists, store
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import DecodingState

_MAX_TALLIED = 2**20
"""How many legal options `tally` lists at once."""


class LegalSets:
    """An append-only store with one set of legal options for each row and discrete part.

    A set is a run of 32-bit words: a list of its options if that is shorter than one bit for each
    option, and those bits otherwise. The run's length tells which. So memory follows the legal
    actions when they are few, and never exceeds a bit an action when they are many.
    """

    __slots__ = ("actions", "bounds", "counts", "rows", "starts", "words")

    def __init__(self, actions: ActionSpec, capacity: int) -> None:
        self.actions = actions
        self.rows = 0
        """How many rows have been stored."""
        self.starts = np.zeros(capacity * actions.discrete_count + 1, np.int64)
        """Where each set begins in `words`, and where the last one ends."""
        self.counts = np.empty(capacity, np.int64)
        """How many options each row allows, over all its parts."""
        self.bounds: np.ndarray | None = None
        """What each continuous part was drawn between, once any rule has had a say."""
        first_guess = actions.width // 16 + (capacity + 2) * actions.discrete_count
        self.words = np.empty(first_guess, np.uint32)

    @classmethod
    def from_arrays(
        cls,
        actions: ActionSpec,
        starts: np.ndarray,
        counts: np.ndarray,
        words: np.ndarray,
        bounds: np.ndarray | None,
    ) -> "LegalSets":
        """Wrap the arrays of a full store, which may be mapped from disk."""
        sets = cls(actions, 0)
        sets.rows = len(counts)
        sets.starts = starts
        sets.counts = counts
        sets.words = words
        sets.bounds = bounds
        return sets

    @classmethod
    def concatenate(cls, stores: Sequence["LegalSets"]) -> "LegalSets":
        """Join stores that are full, as `take` leaves them."""
        actions = stores[0].actions
        first_words = np.cumsum([0, *(store.starts[-1] for store in stores[:-1])])
        starts = [
            store.starts[1:] + first for store, first in zip(stores, first_words, strict=True)
        ]
        words = [store.words[: store.starts[-1]] for store in stores]
        bounds = None
        if any(store.bounds is not None for store in stores):
            bounds = np.concatenate([store.bounds_of(np.arange(store.rows)) for store in stores])
        return cls.from_arrays(
            actions,
            starts=np.concatenate([[0], *starts]),
            counts=np.concatenate([store.counts for store in stores]),
            words=np.concatenate([*words, cls(actions, 0).words]),
            bounds=bounds,
        )

    def append(
        self, flat_mask: np.ndarray, repair: Callable[[np.ndarray], None], locate: Locate
    ) -> int:
        """Add a row for each of `flat_mask`. Returns how many had to be repaired.

        A row that is malformed or has an empty part goes to `repair`, which fills it or raises.
        """
        row = self._append_valid(flat_mask)
        repaired = 0
        while row < len(flat_mask):
            try:
                repair(flat_mask[row])
            except MaskRLError as error:
                raise error._at(locate(row)) from None
            row += self._append_valid(flat_mask[row:])
            repaired += 1
        return repaired

    def append_decoded(self, decoding: DecodingState) -> None:
        """Add what the parts of a finished decoding were picked from."""
        self._keep_bounds(decoding.bounds)
        self._append_valid(decoding.legal.astype(np.float32))

    def append_lists(self, lists: OptionLists, bounds: np.ndarray) -> None:
        """Do as `append_decoded` for the decoding kernel. `bounds` has a row for each decision."""
        count = len(bounds)
        self._check_room(count)
        while not store(lists, count, self.rows, self.starts, self.counts, self.words):
            self.words = np.concatenate([self.words, self.words])
        if bounds.size:
            self._keep_bounds(bounds)
        self.rows += count

    def reserve(self, capacity: int) -> None:
        """Make room for this many rows in all."""
        more = capacity - len(self.counts)
        if more <= 0:
            return
        self.starts = np.pad(self.starts, (0, more * self.actions.discrete_count))
        self.counts = np.pad(self.counts, (0, more))
        if self.bounds is not None:
            self.bounds = np.pad(self.bounds, ((0, more), (0, 0), (0, 0)))

    def take(self, rows: np.ndarray) -> "LegalSets":
        """Make a new store with these rows alone."""
        parts = self.actions.discrete_count
        taken = LegalSets(self.actions, len(rows))
        sets = (rows[:, None] * parts + np.arange(parts)).ravel()
        lengths = self.starts[sets + 1] - self.starts[sets]
        np.cumsum(lengths, out=taken.starts[1:])
        shifts = np.repeat(self.starts[sets] - taken.starts[:-1], lengths)
        words = self.words[shifts + np.arange(len(shifts))]
        taken.words = np.concatenate([words, taken.words])
        taken.rows = len(rows)
        taken.counts = self.counts[rows]
        taken.bounds = None if self.bounds is None else self.bounds[rows]
        return taken

    def bounds_of(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows' bounds, of shape (rows, continuous parts, 2)."""
        if self.bounds is not None:
            return self.bounds[rows]
        unbounded = np.array([-np.inf, np.inf], np.float32)
        return np.tile(unbounded, (len(rows), self.actions.continuous_count, 1))

    def columns(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """List the last layer's outputs that these rows use: legal options, then means.

        Returns (segments, columns). Part p of row i has the columns from `segments[i, p]` up to
        `segments[i, p + 1]`, and the means of the continuous parts follow as one more part.
        """
        actions = self.actions
        means = actions.continuous_count
        size = count_legal(self.counts, rows) + len(rows) * means
        segments = np.empty((len(rows), actions.discrete_count + 2), np.int64)
        columns = np.empty(size + SLACK, np.uint32)
        list_columns(self.starts, self.words, actions.offsets, means, rows, segments, columns)
        return segments, columns[:size]

    def draw_options(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a legal option uniformly for each discrete part of these rows, as (rows, parts)."""
        segments, columns = self.columns(rows)
        drawn = columns[rng.integers(segments[:, :-2], segments[:, 1:-1])]
        return drawn - self.actions.offsets[:-1]

    def dense(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows as booleans, of shape (rows, options)."""
        actions = self.actions
        segments, columns = self.columns(rows)
        mask = np.zeros((len(rows), actions.width + actions.continuous_count), bool)
        mask[row_of_each_column(segments), columns] = True
        return mask[:, : actions.width]

    def tally(self, count: int, totals: np.ndarray) -> float:
        """Add to each option's total how often it is legal in the first `count` rows.

        Returns the mean entropy of a policy that is uniform over what is legal there.
        """
        entropy = 0.0
        blocks = int(self.counts[:count].sum()) // _MAX_TALLIED + 1
        for rows in np.array_split(np.arange(count), min(blocks, count)):
            segments, columns = self.columns(rows)
            add_up(columns, totals)
            entropy += float(np.log(np.diff(segments[:, :-1])).sum())
        return entropy / count

    def _keep_bounds(self, bounds: np.ndarray) -> None:
        """Store the bounds of the rows that are about to be appended."""
        if self.bounds is None:
            self.bounds = self.bounds_of(np.arange(len(self.counts)))
        self.bounds[self.rows : self.rows + len(bounds)] = bounds

    def _check_room(self, count: int) -> None:
        if self.rows + count > len(self.counts):
            raise IndexError("more rows than the store was made for")

    def _append_valid(self, flat_mask: np.ndarray) -> int:
        """Add rows up to the first that is malformed or has an empty part. Returns how many."""
        self._check_room(len(flat_mask))
        offsets = self.actions.offsets
        while True:
            added = pack(flat_mask, offsets, self.rows, self.starts, self.counts, self.words)
            if added >= 0:
                self.rows += added
                return added
            self.words = np.concatenate([self.words, self.words])


def row_of_each_column(segments: np.ndarray) -> np.ndarray:
    """Return the row that each entry of `LegalSets.columns` belongs to."""
    return np.repeat(np.arange(len(segments)), segments[:, -1] - segments[:, 0])
