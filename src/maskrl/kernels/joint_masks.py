"""`JointMaskConstraint` on `OptionLists`. A joint mask is kept as a list of its legal cells."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import inner, per_row
from maskrl.kernels.legal_sets import count_flags, write_list
from maskrl.kernels.option_lists import OptionLists, current, keep, size_of


class JointMasks(NamedTuple):
    """The layout of all joint masks, and room for their cells."""

    columns: ndarray
    """(masks, 2): where each begins and ends in the flat mask."""
    strides: ndarray
    """(masks, parts): the step between cells along each part's axis, or 0 if it has none."""
    cells: ndarray
    """(rows, the flat mask's width): each mask's cells that are left, from its first column."""
    counts: ndarray
    """(rows, masks): how many those are."""


@inner
def start(joint: JointMasks, flat_mask: ndarray) -> bool:
    """List the legal cells. Returns False if a joint mask is malformed or empty."""
    for row in range(len(flat_mask)):
        for mask in range(len(joint.columns)):
            first, end = joint.columns[mask]
            values = flat_mask[row, first:end]
            ones, zeros = count_flags(values)
            if not ones or ones + zeros != len(values):
                return False
            write_list(values, joint.cells[row, first:])
            joint.counts[row, mask] = ones
    return True


@per_row
def narrow(
    joint: JointMasks,
    lists: OptionLists,
    row: int,
    order: ndarray,
    position: int,
    discrete: ndarray,
) -> None:
    """Keep the options of unpicked parts that some cell of each mask still supports."""
    is_due = position == 0
    for mask in range(len(joint.columns)):
        is_due |= joint.strides[mask, order[position]] > 0
    while is_due:
        has_changed = False
        for mask in range(len(joint.columns)):
            for index, part in enumerate(order):
                if joint.strides[mask, part]:
                    picked = discrete[row, part] if index < position else -1
                    _drop_cells(joint, lists, row, mask, part, picked)
            for part in order[position:]:
                if joint.strides[mask, part]:
                    has_changed |= _keep_supported(joint, lists, row, mask, part)
        is_due = has_changed and len(joint.columns) > 1


@per_row
def _drop_cells(
    joint: JointMasks, lists: OptionLists, row: int, mask: int, part: int, picked: int
) -> None:
    """Keep the cells with the option that was picked for a part, or with -1 any that is left."""
    marks = lists.marks[: size_of(lists, part)]
    if picked >= 0:
        marks[picked] = True
    else:
        first, end = current(lists, row, part)
        if end - first == len(marks):
            return
        for option in lists.pool[first:end]:
            marks[option] = True

    cells = joint.cells[row, joint.columns[mask, 0] :]
    count = 0
    for k in range(joint.counts[row, mask]):
        cell = cells[k]
        cells[np.uint64(count)] = cell
        count += marks[_option_of(cell, joint.strides[mask, part], len(marks))]
    joint.counts[row, mask] = count
    marks.fill(False)


@per_row
def _keep_supported(joint: JointMasks, lists: OptionLists, row: int, mask: int, part: int) -> bool:
    marks = lists.marks[: size_of(lists, part)]
    cells = joint.cells[row, joint.columns[mask, 0] :]
    for k in range(joint.counts[row, mask]):
        marks[_option_of(cells[k], joint.strides[mask, part], len(marks))] = True
    has_changed = keep(lists, row, part, marks, np.bool_(True))
    marks.fill(False)
    return has_changed


@per_row
def _option_of(cell: int, stride: int, size: int) -> np.uint32:
    """Return a cell's place along one axis. Division is quickest in 32 bits without a sign."""
    return np.uint32(np.uint32(np.uint32(cell) // np.uint32(stride)) % np.uint32(size))
