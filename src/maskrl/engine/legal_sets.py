"""Legality as data: which options each decision had, stored compactly."""

from collections.abc import Callable, Sequence

import numpy as np

from maskrl.errors import Locate, MaskRLError
from maskrl.kernels.legal_sets import SLACK, count_legal, list_columns, pack
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import DecodingState


class LegalSets:
    """An append-only store with one set of legal options for each row and choice.

    A set is a run of 32-bit words: a list of its options if that is shorter than one bit for each
    option, and those bits otherwise. The run's length tells which. So memory follows the legal
    actions when they are few, and never exceeds a bit an action when they are many.
    """

    __slots__ = ("actions", "bounds", "counts", "rows", "starts", "words")

    def __init__(self, actions: ActionSpec, capacity: int) -> None:
        self.actions = actions
        self.rows = 0
        self.starts = np.zeros(capacity * actions.discrete_count + 1, np.int64)
        self.counts = np.empty(capacity, np.int64)
        """The legal options of each row, over all its choices."""
        self.bounds: np.ndarray | None = None
        """What each number was drawn between, once any rule has had a say."""
        self.words = np.empty(
            actions.width // 16 + (capacity + 2) * actions.discrete_count, np.uint32
        )

    def admit(
        self, flat_mask: np.ndarray, repair: Callable[[np.ndarray], None], locate: Locate
    ) -> int:
        """Add rows of flags. One that is malformed or has an empty part goes to `repair`, which
        repairs it in place or raises. Returns how many were repaired."""
        row, mended = self._append(flat_mask), 0
        while row < len(flat_mask):
            try:
                repair(flat_mask[row])
            except MaskRLError as error:
                raise error._at(locate(row)) from None
            row += self._append(flat_mask[row:])
            mended += 1
        return mended

    def add(self, decoding: DecodingState) -> None:
        """Add what the parts of a finished walk were picked under."""
        if self.bounds is None:
            self.bounds = self.bounds_of(np.arange(len(self.counts)))
        self.bounds[self.rows : self.rows + decoding.size] = decoding.bounds
        self._append(decoding.legal.astype(np.float32))

    def reserve(self, capacity: int) -> None:
        """Make room for this many rows in all."""
        if (more := capacity - len(self.counts)) > 0:
            self.starts = np.pad(self.starts, (0, more * self.actions.discrete_count))
            self.counts = np.pad(self.counts, (0, more))
            if self.bounds is not None:
                self.bounds = np.pad(self.bounds, ((0, more), (0, 0), (0, 0)))

    def take(self, rows: np.ndarray) -> "LegalSets":
        """A new store with these rows alone."""
        taken, parts = LegalSets(self.actions, len(rows)), self.actions.discrete_count
        sets = (rows[:, None] * parts + np.arange(parts)).ravel()
        lengths = self.starts[sets + 1] - self.starts[sets]
        np.cumsum(lengths, out=taken.starts[1:])
        shifts = np.repeat(self.starts[sets] - taken.starts[:-1], lengths)
        taken.words = np.concatenate([self.words[shifts + np.arange(len(shifts))], taken.words])
        taken.rows, taken.counts = len(rows), self.counts[rows]
        taken.bounds = None if self.bounds is None else self.bounds[rows]
        return taken

    @classmethod
    def joined(cls, stores: Sequence["LegalSets"]) -> "LegalSets":
        """Of stores that are full, as `take` leaves them."""
        whole = cls(stores[0].actions, 0)
        firsts = np.cumsum([0, *(x.starts[-1] for x in stores[:-1])])
        whole.starts = np.concatenate(
            [[0], *(x.starts[1:] + first for x, first in zip(stores, firsts, strict=True))]
        )
        whole.words = np.concatenate([*(x.words[: x.starts[-1]] for x in stores), whole.words])
        whole.counts, whole.rows = (
            np.concatenate([x.counts for x in stores]),
            sum(x.rows for x in stores),
        )
        if any(x.bounds is not None for x in stores):
            whole.bounds = np.concatenate([x.bounds_of(np.arange(x.rows)) for x in stores])
        return whole

    def bounds_of(self, rows: np.ndarray) -> np.ndarray:
        """(rows, numbers, 2)."""
        if self.bounds is not None:
            return self.bounds[rows]
        unbounded = np.array([-np.inf, np.inf], np.float32)
        return np.tile(unbounded, (len(rows), self.actions.continuous_count, 1))

    def _append(self, flat_mask: np.ndarray) -> int:
        """Add rows up to the first that is malformed or has an empty part. Returns how many."""
        if self.rows + len(flat_mask) > len(self.counts):
            raise IndexError("more rows than the store was made for")
        while (
            added := pack(
                flat_mask, self.actions.offsets, self.rows, self.starts, self.counts, self.words
            )
        ) < 0:
            self.words = np.concatenate([self.words, self.words])
        self.rows += added
        return added

    def columns(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs of the last layer that these rows use: legal options, then numbers' means.

        Returns (bounds, columns). Part p of row i has `columns[bounds[i, p] : bounds[i, p + 1]]`,
        and the means follow as one more part.
        """
        actions = self.actions
        size = count_legal(self.counts, rows) + len(rows) * actions.continuous_count
        bounds = np.empty((len(rows), actions.discrete_count + 2), np.int64)
        columns = np.empty(size + SLACK, np.uint32)
        list_columns(
            self.starts,
            self.words,
            actions.offsets,
            actions.continuous_count,
            rows,
            bounds,
            columns,
        )
        return bounds, columns[:size]

    def tally(self, count: int) -> tuple[np.ndarray, float]:
        """Of the first rows: (how often each option was legal, the mean of the most entropy)."""
        actions, logs = self.actions, 0.0
        totals = np.zeros(actions.width + actions.continuous_count, np.int64)
        pieces = int(self.counts[:count].sum()) // 2**20 + 1
        for rows in np.array_split(np.arange(count), min(pieces, count)):
            bounds, columns = self.columns(rows)
            totals += np.bincount(columns, minlength=len(totals))
            logs += float(np.log(np.diff(bounds[:, :-1])).sum())
        return totals[: actions.width], logs / count

    def dense(self, rows: np.ndarray) -> np.ndarray:
        """These rows as booleans of shape (rows, options)."""
        bounds, columns = self.columns(rows)
        flat_mask = np.zeros((len(rows), self.actions.width + self.actions.continuous_count), bool)
        flat_mask[np.repeat(np.arange(len(rows)), bounds[:, -1] - bounds[:, 0]), columns] = True
        return flat_mask[:, : self.actions.width]
