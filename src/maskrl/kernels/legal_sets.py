"""Packing flat masks into the words of `LegalSets`, and listing the legal options again."""

import numpy as np

from maskrl.kernels.jit import inner, kernel

SLACK = 32
"""Unpacking writes up to a word's worth of entries past the last legal one."""


@kernel
def pack(
    flat_mask: np.ndarray,
    offsets: np.ndarray,
    first_row: int,
    starts: np.ndarray,
    counts: np.ndarray,
    words: np.ndarray,
) -> int:
    """Store rows from `first_row` on, up to the first that is malformed or has an empty part.

    Returns the number of rows stored, or -1 if `words` is too short.
    """
    parts = len(offsets) - 1
    end = starts[first_row * parts]
    for row in range(len(flat_mask)):
        total = 0
        for part in range(parts):
            values = flat_mask[row, offsets[part] : offsets[part + 1]]
            length = (len(values) + 31) // 32
            if end + 2 * length > len(words):
                return -1
            ones, zeros = count_flags(values)
            if ones == 0 or ones + zeros != len(values):
                return row
            if ones < length:
                write_list(values, words[end:])
                end += ones
            else:
                _write_bits(values, words[end : end + length])
                end += length
            starts[(first_row + row) * parts + part + 1] = end
            total += ones
        counts[first_row + row] = total
    return len(flat_mask)


@kernel
def count_legal(counts: np.ndarray, rows: np.ndarray) -> int:
    """Count the legal options of these rows."""
    total = 0
    for row in rows:
        total += counts[row]
    return total


@kernel
def add_up(columns: np.ndarray, totals: np.ndarray) -> None:
    """Add one to the total of each of these columns, unless it has none."""
    for column in columns:
        if column < len(totals):
            totals[column] += 1


@inner
def count_flags(values: np.ndarray) -> tuple[int, int]:
    """Count the ones and the zeros."""
    # Counting in float32 keeps the loop at full SIMD width, and is exact up to 2**24.
    ones, zeros = np.float32(0), np.float32(0)
    for i in range(len(values)):
        ones += np.float32(values[i] == np.float32(1))
        zeros += np.float32(values[i] == np.float32(0))
    return int(ones), int(zeros)


@inner
def write_list(values: np.ndarray, out: np.ndarray) -> None:
    """Write the positions of the ones, skipping blocks that have none."""
    bits = values.view(np.uint32)
    count = 0
    whole = len(values) // 16 * 16
    for block in range(0, whole, 16):
        any_set = np.uint32(0)
        for i in range(16):
            any_set |= bits[np.uint64(block + i)]
        if any_set:
            for i in range(block, block + 16):
                out[count] = i
                count += values[np.uint64(i)] != 0
    for i in range(whole, len(values)):
        out[count] = i
        count += values[i] != 0


@inner
def _write_bits(values: np.ndarray, out: np.ndarray) -> None:
    """Write a bit for each value."""
    for index in range(len(out)):
        block = values[32 * index : 32 * index + 32]
        word = 0
        for i in range(len(block)):
            word |= int(block[i] != 0) << i
        out[index] = word


@kernel
def list_columns(
    starts: np.ndarray,
    words: np.ndarray,
    offsets: np.ndarray,
    continuous_count: int,
    rows: np.ndarray,
    segments: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Fill `segments` and `columns` as `LegalSets.columns` describes them."""
    parts = len(offsets) - 1
    end = 0
    for i in range(len(rows)):
        for part in range(parts):
            segments[i, part] = end
            first = offsets[part]
            size = offsets[part + 1] - offsets[part]
            start = starts[rows[i] * parts + part]
            stop = starts[rows[i] * parts + part + 1]
            is_list = stop - start < (size + 31) // 32
            if is_list:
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
        segments[i, parts] = end
        for index in range(continuous_count):
            columns[end] = offsets[parts] + index
            end += 1
        segments[i, parts + 1] = end


@kernel
def find_forced(flat_mask: np.ndarray, segments: np.ndarray, is_forced: np.ndarray) -> int:
    """Mark the rows with exactly one flag in each (first, end) of `segments`. Returns how many."""
    forced = 0
    for row in range(len(flat_mask)):
        flags = 1
        for segment in range(len(segments)):
            flags = 0
            for column in range(segments[segment, 0], segments[segment, 1]):
                flags += flat_mask[row, column] != 0
                if flags > 1:
                    break
            if flags != 1:
                break
        is_forced[row] = flags == 1
        forced += flags == 1
    return forced
