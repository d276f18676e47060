"""Reading the sets at the end of rows of features, as `spec/sets/layout.py` lays them out.

A *table* is a set's rows, or its edges. `tables` describes both for each set: (sets, 2, fields).
"""

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import kernel, per_row

HEADER = 3
ROWS, SLOTS, EDGES = range(HEADER)
LEAD = 2
EXISTS, IS_LEGAL = range(LEAD)
"""These are repeated here, since only a change in this folder compiles the kernels anew."""

OF_ROWS, OF_EDGES = np.arange(2)  # For a plain int, Numba would compile a kernel anew.
WIDTH, NUMBERS, FIRST_FEATURE = range(3)
"""A table's fields: its features, how many of those are no categories, and where they begin among
the features of all tables."""


@per_row
def length_of(row: ndarray, first_column: int, index: int, is_edges: int | np.integer) -> int:
    """Return how many rows or edges a set has in this row of features, with any padding."""
    return int(row[first_column + HEADER * index + (EDGES if is_edges else ROWS)])


@kernel
def normalize_sets(
    features: ndarray, first_column: int, tables: ndarray, constants: ndarray, out: ndarray
) -> int:
    """Do as `normalize` from `first_column` on. Padding becomes zero, whatever it holds."""
    least, most = constants[0], constants[1]
    shift, scale, clip = constants[2], constants[3], constants[4]
    for decision in range(len(features)):
        row, inputs = features[decision], out[decision]
        at = first_column + HEADER * len(tables)
        for i in range(first_column, len(row)):
            inputs[i] = row[i] if i < at else 0
        is_valid = True
        for index in range(len(tables)):
            for is_edges in range(2):
                width, numbers, first = tables[index, is_edges]
                for _ in range(length_of(row, first_column, index, is_edges)):
                    if is_edges or row[at + EXISTS] != 0:
                        is_valid &= is_edges == 1 or row[at + EXISTS] == 1
                        for i in range(LEAD):
                            inputs[at + i] = row[at + i]
                        for i in range(width):
                            k = np.uint64(first + i)
                            column = np.uint64(at + LEAD + i)
                            value = row[column]
                            is_valid &= (value >= least[k]) & (value <= most[k])
                            is_valid &= (i < numbers) | (value == np.floor(value))
                            standard = (value - shift[k]) * scale[k]
                            inputs[column] = min(max(standard, -clip[k]), clip[k])
                    at += LEAD + width
        if not is_valid:
            return decision
    return -1


@kernel
def gather_table(
    features: ndarray, first_column: int, tables: ndarray, wanted: int, out: ndarray
) -> int:
    """Copy the rows that exist of table number `wanted`, each followed by its decision's number.

    Returns how many there are.
    """
    count = 0
    for decision in range(len(features)):
        row = features[decision]
        at = first_column + HEADER * len(tables)
        for table in range(wanted + 1):
            index, is_edges = table // 2, table % 2
            width = tables[index, is_edges, WIDTH]
            for _ in range(length_of(row, first_column, index, is_edges)):
                if table == wanted and (is_edges or row[at + EXISTS] != 0):
                    for i in range(width):
                        out[count, i] = row[at + LEAD + i]
                    out[count, width] = decision
                    count += 1
                at += LEAD + width
    return count


@kernel
def count_rows(inputs: ndarray, first_column: int, tables: ndarray, counts: ndarray) -> None:
    """Fill (decisions, sets) `counts` with the rows that exist."""
    for decision in range(len(inputs)):
        row = inputs[decision]
        at = first_column + HEADER * len(tables)
        for index in range(len(tables)):
            count = 0
            for _ in range(length_of(row, first_column, index, OF_ROWS)):
                count += row[at + EXISTS] != 0
                at += LEAD + tables[index, 0, WIDTH]
            counts[decision, index] = count
            at += length_of(row, first_column, index, OF_EDGES) * (LEAD + tables[index, 1, WIDTH])
