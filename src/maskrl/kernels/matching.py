"""`NoRepeat`'s look-ahead: which values can be taken so that each later position still gets one."""

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import inner
from maskrl.kernels.option_lists import OptionLists, current, given_count, given_option, keep

_NOBODY = -1


@inner
def keep_spare_values(
    lists: OptionLists, row: int, part: int, later: ndarray, is_picked: ndarray
) -> None:
    """Narrow a part to the values that the `later` parts can do without.

    A later part with more free values than there are later parts gets one whatever happens. The
    others are matched to values, by augmenting paths.
    """
    values = np.empty((len(later), len(later) + 1), np.int64)
    counts = np.zeros(len(later), np.int64)
    scarce = 0
    for other in later:
        count = 0
        for index in range(given_count(lists, row, other)):
            values[scarce, count] = given_option(lists, row, other, index)
            count += not is_picked[values[scarce, count]]
            if count > len(later):
                break
        counts[scarce] = count
        scarce += count <= len(later)
    if not scarce:
        return

    holder_of = np.empty(len(is_picked), np.int64)
    holder_of.fill(_NOBODY)
    value_of = np.empty(scarce, np.int64)
    for position in range(scarce):
        if not _assign(position, values, counts, holder_of, value_of):
            lists.current[row, part, 1] = current(lists, row, part)[0]
            return

    # A matched value is spare if its position can move to a spare one.
    is_needed = np.zeros(len(is_picked), np.bool_)
    for value in value_of:
        is_needed[value] = True
    has_changed = True
    while has_changed:
        has_changed = False
        for position in range(scarce):
            for value in values[position, : counts[position]]:
                if not is_needed[value_of[position]]:
                    break
                if not is_needed[value]:
                    is_needed[value_of[position]] = False
                    has_changed = True
    keep(lists, row, part, is_needed, np.bool_(False))


@inner
def _assign(
    new: int, values: ndarray, counts: ndarray, holder_of: ndarray, value_of: ndarray
) -> bool:
    """Find a value for one more position, moving earlier ones if need be. Returns whether."""
    queue = np.empty(new + 1, np.int64)
    wanted_by = np.empty(new + 1, np.int64)  # Who would take each position's value.
    wanted_by.fill(_NOBODY)
    queue[0] = new
    head, end = 0, 1
    while head < end:
        position = queue[head]
        head += 1
        for value in values[position, : counts[position]]:
            holder = holder_of[value]
            if holder == _NOBODY:
                free = value
                while position != _NOBODY:
                    holder_of[free] = position
                    free, value_of[position] = value_of[position], free
                    position = wanted_by[position]
                return True
            if wanted_by[holder] == _NOBODY:
                wanted_by[holder] = position
                queue[end] = holder
                end += 1
    return False
