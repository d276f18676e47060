"""Tables of indices, which our networks would read in a way that is unlikely to be meant."""

import re
from collections.abc import Iterator

from maskrl.spec.doubt import Doubt
from maskrl.spec.features import FeatureLeaf
from maskrl.spec.spaces import dotted, integer_range, label
from maskrl.spec.spec import PolicySpec

_ABOUT_INDICES = re.compile("index|indices|idx|edge|link|adjacen|neighbo", re.I)
_MANY_VALUES = 8
_MANY_ENTRIES = 32
_MANY_CODES = 2**13
"""From here on, a table's one-hot codes are too many to be a board and its pieces."""


def doubts_about_layout(spec: PolicySpec) -> Iterator[Doubt]:
    for leaf in spec.features.leaves:
        if _is_table_of_indices(leaf):
            place = dotted(("obs", *leaf.keys))
            yield Doubt(
                "indices",
                f"{label('obs', leaf.keys)} looks like a table of indices. Its {leaf.size:,} "
                "entries are each one-hot encoded, which is slow and tells the networks little.",
                f'Drop it with ignore=["{place}"], or give the edges in a Graph space.',
            )


def _is_table_of_indices(leaf: FeatureLeaf) -> bool:
    if leaf.kind != "category" or leaf.size < _MANY_VALUES:
        return False
    low, high = integer_range(leaf.space)
    values = int((high - low).max()) + 1
    if values < _MANY_VALUES:
        return False
    if _ABOUT_INDICES.search(dotted(leaf.keys)):
        return True
    if len(leaf.shape) != 2 or leaf.size < _MANY_ENTRIES:
        return False
    return 2 in leaf.shape or (values >= _MANY_ENTRIES and values * leaf.size >= _MANY_CODES)
