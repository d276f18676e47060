"""The options that are legal for each part of some decisions, as sorted lists that rules narrow.

A list is made only when it is needed, so a part that no mask restricts costs nothing until then.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from maskrl.kernels.jit import kernel, per_row
from maskrl.kernels.legal_sets import count_flags, write_list

NO_LIST: Any = np.int64(-1)
"""What stands for the start of a list that has not been made."""


class OptionLists(NamedTuple):
    """Two lists for each decision and discrete part, kept as (start, end) in one pool."""

    offsets: ndarray
    """As in `ActionSpec`."""
    given: ndarray
    """(rows, parts, 2): what the mask allows. `NO_LIST` means every option."""
    current: ndarray
    """(rows, parts, 2): what is left of that. `NO_LIST` means all of it."""
    pool: ndarray
    used: ndarray
    """One number: how much of the pool is taken."""
    marks: ndarray
    """A flag for each option of the largest part. Whoever sets some clears them again."""


@kernel
def read_flags(flat_mask: ndarray, is_optional: ndarray, lists: OptionLists) -> bool:
    """Start afresh from flat masks. Returns False if one is malformed or wrongly empty."""
    offsets = lists.offsets
    end = 0
    for row in range(len(flat_mask)):
        for part in range(len(offsets) - 1):
            values = flat_mask[row, offsets[part] : offsets[part + 1]]
            ones, zeros = count_flags(values)
            if ones + zeros != len(values) or not (ones or is_optional[part]):
                return False
            if zeros:
                write_list(values, lists.pool[end:])
                _give(lists, row, part, end, end + ones)
                end += ones
            else:
                _give(lists, row, part, NO_LIST, end)
    lists.used[0] = end
    return True


@kernel
def read_columns(columns: ndarray, counts: ndarray, lists: OptionLists) -> None:
    """Start afresh from `ListedMask`s that lie end to end, and have these lengths."""
    offsets = lists.offsets
    k = end = 0
    for row in range(len(counts)):
        end += counts[row]
        for part in range(len(offsets) - 1):
            first = k
            while k < end and columns[k] < offsets[part + 1]:
                lists.pool[k] = columns[k] - offsets[part]
                k += 1
            _give(lists, row, part, first if k > first else NO_LIST, k)
    lists.used[0] = end


@kernel
def store(
    lists: OptionLists, rows: int, first_row: int, starts: ndarray, counts: ndarray, words: ndarray
) -> bool:
    """Append the current lists to the arrays of `LegalSets`. False if `words` is too short."""
    offsets = lists.offsets
    parts = len(offsets) - 1
    end = starts[first_row * parts]
    for row in range(rows):
        counts[first_row + row] = 0
        for part in range(parts):
            options = lists.pool[lists.current[row, part, 0] : lists.current[row, part, 1]]
            bit_words = (size_of(lists, part) + 31) // 32
            length = min(len(options), bit_words)
            if end + length > len(words):
                return False
            run = words[end : end + length]
            if length < bit_words:
                for k in range(length):
                    run[k] = options[k]
            else:
                run.fill(0)
                for option in options:
                    run[option >> 5] |= 1 << (option & 31)
            end += length
            starts[(first_row + row) * parts + part + 1] = end
            counts[first_row + row] += len(options)
    return True


@per_row
def size_of(lists: OptionLists, part: int) -> int:
    return lists.offsets[part + 1] - lists.offsets[part]


@per_row
def given_count(lists: OptionLists, row: int, part: int) -> int:
    first = lists.given[row, part, 0]
    return size_of(lists, part) if first == NO_LIST else lists.given[row, part, 1] - first


@per_row
def given_option(lists: OptionLists, row: int, part: int, index: int) -> int:
    first = lists.given[row, part, 0]
    return index if first == NO_LIST else lists.pool[first + index]


@per_row
def is_everything(lists: OptionLists, row: int, part: int) -> bool:
    """Whether neither the mask nor a rule has touched this part."""
    return lists.given[row, part, 0] == NO_LIST and lists.current[row, part, 0] == NO_LIST


@per_row
def current(lists: OptionLists, row: int, part: int) -> tuple[int, int]:
    """Return where a part's current list starts and ends in the pool. Makes it if need be."""
    if lists.current[row, part, 0] == NO_LIST:
        count = given_count(lists, row, part)
        options = lists.pool[new_list(lists, row, part, count) :]
        for index in range(count):
            options[index] = given_option(lists, row, part, index)
    return lists.current[row, part, 0], lists.current[row, part, 1]


@per_row
def new_list(lists: OptionLists, row: int, part: int, count: int) -> int:
    """Give a part a current list of this length, for the caller to fill. Returns its start."""
    first = lists.used[0]
    lists.used[0] += max(count, 1)  # `keep_only` needs the room.
    lists.current[row, part, 0] = first
    lists.current[row, part, 1] = first + count
    return first


@per_row
def keep(lists: OptionLists, row: int, part: int, flags: ndarray, wanted: np.bool_) -> bool:
    """Keep the options whose flag is as wanted. Returns whether any other was there."""
    first, end = current(lists, row, part)
    options = lists.pool[first:end]
    count = 0
    for k in range(len(options)):
        option = options[k]
        options[np.uint64(count)] = option
        count += flags[option] == wanted
    lists.current[row, part, 1] = first + count
    return count < len(options)


@per_row
def keep_only(lists: OptionLists, row: int, part: int, option: int) -> None:
    """Leave a part this one option, whether or not it had it."""
    first = lists.current[row, part, 0]
    if first == NO_LIST:
        first = new_list(lists, row, part, 0)
    lists.pool[first] = option
    lists.current[row, part, 1] = first + 1


@per_row
def _give(lists: OptionLists, row: int, part: int, first: int, end: int) -> None:
    lists.given[row, part, 0] = first
    lists.given[row, part, 1] = end
    lists.current[row, part, 0] = NO_LIST
