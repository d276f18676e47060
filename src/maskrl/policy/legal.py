"""Legality as data: which options each decision had, stored compactly."""

from collections.abc import Callable, Sequence

import numpy as np

from maskrl.errors import Locate, MaskRLError
from maskrl.policy.jit import inner, kernel
from maskrl.spec.actions import ActionSpec
from maskrl.spec.walk import Walk

SLACK = 32
"""Unpacking writes up to a word's worth of entries past the last legal one."""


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
        self.starts = np.zeros(capacity * actions.choice_count + 1, np.int64)
        self.counts = np.empty(capacity, np.int64)
        """The legal options of each row, over all its choices."""
        self.bounds: np.ndarray | None = None
        """What each number was drawn between, once any rule has had a say."""
        self.words = np.empty(
            actions.width // 16 + (capacity + 2) * actions.choice_count, np.uint32
        )

    def admit(self, flags: np.ndarray, mend: Callable[[np.ndarray], None], locate: Locate) -> int:
        """Add rows of flags. One that is malformed or has an empty part goes to `mend`, which
        repairs it in place or raises. Returns how many were repaired."""
        row, mended = self._append(flags), 0
        while row < len(flags):
            try:
                mend(flags[row])
            except MaskRLError as error:
                raise error._at(locate(row)) from None
            row += self._append(flags[row:])
            mended += 1
        return mended

    def add(self, walk: Walk) -> None:
        """Add what the parts of a finished walk were picked under."""
        if self.bounds is None:
            self.bounds = self.bounds_of(np.arange(len(self.counts)))
        self.bounds[self.rows : self.rows + walk.size] = walk.bounds
        self._append(walk.legal.astype(np.float32))

    def reserve(self, capacity: int) -> None:
        """Make room for this many rows in all."""
        if (more := capacity - len(self.counts)) > 0:
            self.starts = np.pad(self.starts, (0, more * self.actions.choice_count))
            self.counts = np.pad(self.counts, (0, more))
            if self.bounds is not None:
                self.bounds = np.pad(self.bounds, ((0, more), (0, 0), (0, 0)))

    def take(self, rows: np.ndarray) -> "LegalSets":
        """A new store with these rows alone."""
        taken, parts = LegalSets(self.actions, len(rows)), self.actions.choice_count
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
        return np.tile(unbounded, (len(rows), self.actions.number_count, 1))

    def _append(self, flags: np.ndarray) -> int:
        """Add rows up to the first that is malformed or has an empty part. Returns how many."""
        if self.rows + len(flags) > len(self.counts):
            raise IndexError("more rows than the store was made for")
        while (
            added := pack(
                flags, self.actions.offsets, self.rows, self.starts, self.counts, self.words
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
        size = _total(self.counts, rows) + len(rows) * actions.number_count
        bounds = np.empty((len(rows), actions.choice_count + 2), np.int64)
        columns = np.empty(size + SLACK, np.uint32)
        list_columns(
            self.starts, self.words, actions.offsets, actions.number_count, rows, bounds, columns
        )
        return bounds, columns[:size]

    def tally(self, count: int) -> tuple[np.ndarray, float]:
        """Of the first rows: (how often each option was legal, the mean of the most entropy)."""
        actions, logs = self.actions, 0.0
        totals = np.zeros(actions.width + actions.number_count, np.int64)
        pieces = int(self.counts[:count].sum()) // 2**20 + 1
        for rows in np.array_split(np.arange(count), min(pieces, count)):
            bounds, columns = self.columns(rows)
            totals += np.bincount(columns, minlength=len(totals))
            logs += float(np.log(np.diff(bounds[:, :-1])).sum())
        return totals[: actions.width], logs / count

    def dense(self, rows: np.ndarray) -> np.ndarray:
        """These rows as booleans of shape (rows, options)."""
        bounds, columns = self.columns(rows)
        flags = np.zeros((len(rows), self.actions.width + self.actions.number_count), bool)
        flags[np.repeat(np.arange(len(rows)), bounds[:, -1] - bounds[:, 0]), columns] = True
        return flags[:, : self.actions.width]


@kernel
def pack(
    flags: np.ndarray,
    offsets: np.ndarray,
    first_row: int,
    starts: np.ndarray,
    counts: np.ndarray,
    words: np.ndarray,
) -> int:
    """Returns the number of rows stored, or -1 if `words` is too short."""
    parts = len(offsets) - 1
    end = starts[first_row * parts]
    for row in range(len(flags)):
        total = 0
        for part in range(parts):
            values = flags[row, offsets[part] : offsets[part + 1]]
            length = (len(values) + 31) // 32
            if end + 2 * length > len(words):
                return -1
            ones, zeros = _count(values)
            if ones == 0 or ones + zeros != len(values):
                return row
            if ones < length:
                _write_list(values, words[end:])
                end += ones
            else:
                _write_bits(values, words[end : end + length])
                end += length
            starts[(first_row + row) * parts + part + 1] = end
            total += ones
        counts[first_row + row] = total
    return len(flags)


@kernel
def _total(counts: np.ndarray, rows: np.ndarray) -> int:
    total = 0
    for row in rows:
        total += counts[row]
    return total


@inner
def _count(values: np.ndarray) -> tuple[int, int]:
    # Counting in float32 keeps the loop at full SIMD width, and is exact up to 2**24.
    ones, zeros = np.float32(0), np.float32(0)
    for i in range(len(values)):
        ones += np.float32(values[i] == np.float32(1))
        zeros += np.float32(values[i] == np.float32(0))
    return int(ones), int(zeros)


@inner
def _write_list(values: np.ndarray, out: np.ndarray) -> None:
    bits, found = values.view(np.uint32), 0
    whole = len(values) // 16 * 16
    for block in range(0, whole, 16):
        any_set = np.uint32(0)
        for i in range(16):
            any_set |= bits[np.uint64(block + i)]
        if any_set:
            for i in range(block, block + 16):
                out[found] = i
                found += values[np.uint64(i)] != 0
    for i in range(whole, len(values)):
        out[found] = i
        found += values[i] != 0


@inner
def _write_bits(values: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):
        word, block = 0, values[32 * index : 32 * index + 32]
        for i in range(len(block)):
            word |= int(block[i] != 0) << i
        out[index] = word


@kernel
def list_columns(
    starts: np.ndarray,
    words: np.ndarray,
    offsets: np.ndarray,
    number_count: int,
    rows: np.ndarray,
    bounds: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Fill `bounds` and `columns` as `LegalSets.columns` describes them."""
    parts, end = len(offsets) - 1, 0
    for i in range(len(rows)):
        for part in range(parts):
            bounds[i, part] = end
            first, size = offsets[part], offsets[part + 1] - offsets[part]
            start, stop = starts[rows[i] * parts + part], starts[rows[i] * parts + part + 1]
            if stop - start < (size + 31) // 32:
                for index in range(start, stop):
                    columns[end] = first + words[index]
                    end += 1
                continue
            for index in range(stop - start):
                word = int(words[start + index])
                for bit in range(min(32, size - 32 * index)):
                    # Always writing and moving on only past a set bit avoids a random branch.
                    columns[np.uint64(end)] = first + 32 * index + bit
                    end += (word >> bit) & 1
        bounds[i, parts] = end
        for number in range(number_count):
            columns[end] = offsets[parts] + number
            end += 1
        bounds[i, parts + 1] = end
