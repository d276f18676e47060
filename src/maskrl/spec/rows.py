"""Rows of features that differ in length.

A row that ends in sets is as long as its observation needs. Zeros at its end mean nothing, so rows
of any lengths make one array. Without sets, all rows have one length, and these are plain copies.
"""

from collections.abc import Collection, Sequence

import numpy as np


def widened(rows: np.ndarray, width: int) -> np.ndarray:
    """Return the rows with at least this width: the same array if they have it."""
    missing = width - rows.shape[1]
    return rows if missing <= 0 else np.pad(rows, ((0, 0), (0, missing)))


def put(rows: np.ndarray, where: int | slice | np.ndarray, values: np.ndarray) -> np.ndarray:
    """Write `values` into some rows. Returns the array, or a wider copy if they need one."""
    width = values.shape[-1]
    if width == rows.shape[1]:
        rows[where] = values
        return rows
    rows = widened(rows, width)
    rows[where, :width] = values
    rows[where, width:] = 0
    return rows


def stack(rows: Collection[np.ndarray], least_width: int) -> np.ndarray:
    """Make one array of single rows, of which there may be none."""
    stacked = np.zeros((len(rows), max([least_width, *map(len, rows)])), np.float32)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked


def concatenate(batches: Sequence[np.ndarray]) -> np.ndarray:
    """Join arrays of rows end to end."""
    width = max(batch.shape[1] for batch in batches)
    return np.concatenate([widened(batch, width) for batch in batches])


def content_of(row: np.ndarray) -> bytes:
    """Return bytes that are equal for equal observations, whatever room their rows have."""
    return row.tobytes().rstrip(b"\0")
