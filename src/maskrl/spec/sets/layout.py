"""`Sets`: all sets of an observation, written at the end of its row of features.

After the other features comes a header with three numbers for each set: its rows, the options that
stand for a row, and its edges. Then, set by set, come its rows and its edges. A row is whether it
exists, whether it may be picked, and its features. An edge is its two ends and its features.
Padding is copied as it is, and dropped when a batch is normalised.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError, MaskRLError, SpaceError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.joint import JointMasks
from maskrl.spec.picks import Pick
from maskrl.spec.sets.row_set import MOST_ROWS, RowSet
from maskrl.spec.spaces import Keys, children, describe, label, nodes, numeric, pick, with_node

HEADER = 3
ROWS, SLOTS, EDGES = range(HEADER)
"""The numbers in a set's header."""
LEAD = 2
"""How many columns come before the features of a row, or of an edge."""
EXISTS, IS_LEGAL = range(LEAD)

_FIRST_GUESS = 8
"""How many rows of a `Sequence` there is room for at first, unless the action can pick more."""


class MissingRowAllowed(MaskError):
    """A mask that lets the action pick a row which the set does not have."""

    row: str
    """Words for the first such row."""


class Block(NamedTuple):
    """Views of one set's rows and edges in a row of features, each with its leading columns."""

    rows: np.ndarray
    edges: np.ndarray


class Sets:
    """The layout of an observation's sets, and of the action parts that pick from them.

    Args:
        first_column: Where the header begins.
        shows_legality: Whether a row says if it may be picked.
    """

    def __init__(
        self,
        members: list[RowSet],
        picks: list[Pick],
        actions: ActionSpec,
        joint: JointMasks,
        first_column: int,
        shows_legality: bool,
    ) -> None:
        self.members = members
        self.picks = picks
        self.first_column = first_column
        self.shows_legality = shows_legality
        self._actions = actions
        self._joint = joint
        self.slots = [0] * len(members)
        """How many options stand for a row of each set. 0 if nothing picks from it."""
        for found in picks:
            self.slots[found.set_index] = found.slots
        self._picking_parts = [
            [part for found in picks if found.set_index == index for part in found.parts]
            for index in range(len(members))
        ]
        self._offsets = actions.offsets.tolist()
        self._first_row = first_column + HEADER * len(members)

        self.width = self._first_row
        """The length of a row of features to begin with."""
        for member, slots in zip(members, self.slots, strict=True):
            rows = member.space.shape[0] if member.is_padded else max(slots, _FIRST_GUESS)
            self.width += rows * (LEAD + member.row.width)

    @property
    def exist_by_mask(self) -> bool:
        """Whether only the mask tells some set's rows from its padding."""
        return any(member.exists == "legal" for member in self.members)

    def write(
        self, obs: Any, flat_mask: np.ndarray | None, row: np.ndarray, mask_name: str | None
    ) -> np.ndarray:
        """Write an observation's sets. Returns the row, or a longer copy if they need one.

        Args:
            flat_mask: None only where the features do not depend on it.
            mask_name: What to call a mask that allows a row which does not exist. With None, such
                options are taken out of the mask.
        """
        values = [member.read(pick(obs, member.keys, "obs")) for member in self.members]
        end = self._first_row
        for rows, edges in values:
            end += rows.size + LEAD * len(rows) + edges.size
        if end > len(row):
            row = np.pad(row, (0, end + end // 2 - len(row)))
        row[end:] = 0

        tables = [] if flat_mask is None else self._tables(flat_mask)
        header = self.first_column
        end = self._first_row
        for index, (rows, edges) in enumerate(values):
            member = self.members[index]
            count = len(rows)
            row[header + ROWS] = count
            row[header + SLOTS] = self.slots[index]
            row[header + EDGES] = len(edges)
            header += HEADER

            first, end = end, end + rows.size + LEAD * count
            block = row[first:end].reshape(count, LEAD + member.row.width)
            block[:, LEAD:] = rows
            block[:, EXISTS] = _flags(member, obs, count) if type(member.exists) is tuple else 1
            block[:, IS_LEGAL] = 0
            if self.slots[index] and flat_mask is not None:
                self._write_legality(index, block, flat_mask, tables, mask_name)
            if count > MOST_ROWS and (existing := np.count_nonzero(block[:, EXISTS])) > MOST_ROWS:
                raise SpaceError(
                    f"{member.name} has {existing:,} rows, and the limit is {MOST_ROWS:,}. Show "
                    "only those that matter now, such as the nearest."
                )
            if len(edges):
                first, end = end, end + edges.size
                row[first:end] = edges.ravel()
        return row

    def write_empty(self, row: np.ndarray) -> None:
        """Write sets that have no rows."""
        row[self.first_column :] = 0
        row[self.first_column + SLOTS : self._first_row : HEADER] = self.slots

    def blocks(self, row: np.ndarray) -> Iterator[Block]:
        """Yield each set of a row that has been written."""
        header = row[self.first_column : self._first_row].astype(np.int64).reshape(-1, HEADER)
        end = self._first_row
        for member, (rows, _, edges) in zip(self.members, header.tolist(), strict=True):
            row_width = LEAD + member.row.width
            edge_width = LEAD + (member.edge.width if member.edge else 0)
            first, middle = end, end + rows * row_width
            end = middle + edges * edge_width
            yield Block(
                row[first:middle].reshape(rows, row_width),
                row[middle:end].reshape(edges, edge_width),
            )

    def error_if_invalid(self, row: np.ndarray) -> MaskRLError | None:
        """Return the error for the first value that is not finite, or not in its space."""
        for member, (rows, edges) in zip(self.members, self.blocks(row), strict=True):
            is_flag = (rows[:, EXISTS] == 0) | (rows[:, EXISTS] == 1)
            if not is_flag.all() and isinstance(member.exists, tuple):
                index = int(is_flag.argmin())
                return SpaceError(
                    f"{label('obs', member.exists, (index,))} is {rows[index, EXISTS]:g}. Give 1 "
                    f"for a row of {member.name} that exists, and 0 for padding."
                )
            bad = member.row.are_invalid(rows[:, LEAD:]) & (rows[:, EXISTS] != 0)
            if bad.any():
                index = int(bad.argmax())
                return member.row.error_for(rows[index, LEAD:], f"{member.rows_name}[{index}]")
            if member.edge is not None and (bad := member.edge.are_invalid(edges[:, LEAD:])).any():
                index = int(bad.argmax())
                return member.edge.error_for(edges[index, LEAD:], f"{member.name}.edges[{index}]")
        return None

    def keep_existing(self, row: np.ndarray, flat_mask: np.ndarray) -> None:
        """Take the rows that do not exist out of a repaired mask, if that leaves any option."""
        blocks = list(self.blocks(row))
        for found in self.picks:
            flags = self._flags_by_part(found, flat_mask)
            kept = flags.copy()
            kept[:, : found.slots] *= _for_slots(blocks[found.set_index].rows, found.slots)
            if kept.any(1).all():
                flags[:] = kept

    def allow_all(self, flat_mask: np.ndarray) -> None:
        """Undo what `write` has taken out of a mask that nothing else rewrites."""
        for found in self.picks:
            self._flags_by_part(found, flat_mask)[:] = 1

    def fit(self, space: Space) -> bool:
        """Return whether that observation space has these sets, with room for what is picked."""
        present = {(), *nodes(space, children)}
        for member, slots in zip(self.members, self.slots, strict=True):
            if not present.issuperset(hidden_keys([member])):
                return False
            node: Any = pick(space, member.keys, "obs")
            if not member.matches(node) or (slots and member.is_padded and node.shape[0] != slots):
                return False
        return True

    def resized(self, space: Space, slots: tuple[int, ...]) -> Space:
        """Return the observation space in which each pick's padded set has so many slots."""
        for found, count in zip(self.picks, slots, strict=True):
            member = self.members[found.set_index]
            if not member.is_padded:
                continue
            space = with_node(space, member.keys, _with_slots(member, count))
            if isinstance(member.exists, tuple):
                space = with_node(space, member.exists, spaces.MultiBinary(count))
                for other in self.members:  # Sets that share their flags have as many rows.
                    if other.exists == member.exists and other is not member:
                        space = with_node(space, other.keys, _with_slots(other, count))
        return space

    def _tables(self, flat_mask: np.ndarray) -> list[tuple[tuple[int, ...], np.ndarray]]:
        """Return the parts of each joint mask, and the combinations that their own flags leave."""
        offsets = self._offsets
        tables = []
        for parts, columns in self._joint.columns.items():
            allowed = flat_mask[offsets[parts[0]] : offsets[parts[0] + 1]]
            for part in parts[1:]:
                allowed = allowed[..., None] * flat_mask[offsets[part] : offsets[part + 1]]
            tables.append((parts, allowed * flat_mask[columns].reshape(allowed.shape)))
        return tables

    def _write_legality(
        self,
        index: int,
        block: np.ndarray,
        flat_mask: np.ndarray,
        tables: list[tuple[tuple[int, ...], np.ndarray]],
        mask_name: str | None,
    ) -> None:
        """Mark the rows of a set that may be picked. See `write` for those that do not exist."""
        member = self.members[index]
        slots = self.slots[index]
        if member.is_padded and len(block) != slots:
            raise SpaceError(
                f"{member.name} has {len(block)} rows, where the action picks among {slots}. Pad "
                "every observation to that many."
            )
        exists = _for_slots(block, slots)
        is_legal = None
        for part in self._picking_parts[index]:
            flags = flat_mask[self._offsets[part] : self._offsets[part] + slots]
            if mask_name is None:
                flags *= exists
            allowed = flags > 0
            for parts, table in tables:
                if part in parts:
                    others = tuple(axis for axis, other in enumerate(parts) if other != part)
                    allowed &= np.logical_or.reduce(table, others)[:slots]
            is_missing = allowed > exists
            if np.count_nonzero(is_missing):
                row = f"row {is_missing.argmax()} of {member.name}"
                error = MissingRowAllowed(
                    f"{mask_name} allows {self._actions.part_name(part)} to pick {row}, which "
                    f"does not exist. {_remedy_for_missing(member)}"
                )
                error.row = row
                raise error
            is_legal = allowed if is_legal is None else is_legal | allowed
        assert is_legal is not None
        if member.exists == "legal":
            block[:, EXISTS] = is_legal
        if self.shows_legality:
            block[:slots, IS_LEGAL] = is_legal[: len(block)]

    def _flags_by_part(self, found: Pick, flat_mask: np.ndarray) -> np.ndarray:
        offsets = self._actions.offsets
        flags = flat_mask[offsets[found.parts.start] : offsets[found.parts.stop]]
        return flags.reshape(len(found.parts), -1)


def hidden_keys(members: list[RowSet]) -> list[Keys]:
    """Return the nodes of the observation that hold these sets, or their flags."""
    flags = [member.exists for member in members if isinstance(member.exists, tuple)]
    return [*(member.keys for member in members), *flags]


def _with_slots(member: RowSet, count: int) -> spaces.Box:
    row: Any = member.row.space
    low, high = (np.broadcast_to(x, (count, *row.shape)) for x in (row.low, row.high))
    return spaces.Box(low, high, dtype=row.dtype)


def _flags(member: RowSet, obs: Any, count: int) -> np.ndarray:
    """Return the flags of a padded set's rows. Where they are the mask, it may have more."""
    keys: Any = member.exists
    value = pick(obs, keys, "obs")
    flags = value if type(value) is np.ndarray and value.dtype.kind in "biuf" else numeric(value)
    if flags is not None and flags.shape == (count,):
        return flags
    is_long_mask = member.flags_are_mask and flags is not None and flags.size > count
    if flags is None or not (flags.shape == (count, 1) or is_long_mask):
        raise SpaceError(
            f"{label('obs', keys)} is {describe(value)}, and {member.name} has {count} rows. Give "
            "a flag for each."
        )
    return flags.ravel()[:count]


def _for_slots(block: np.ndarray, slots: int) -> np.ndarray:
    """Return whether each of the first `slots` rows exists."""
    if len(block) == slots:
        return block[:, EXISTS] != 0
    exists = np.zeros(slots, bool)
    exists[: len(block)] = block[:slots, EXISTS]
    return exists


def _remedy_for_missing(member: RowSet) -> str:
    if isinstance(member.exists, tuple):
        return f"Mask it, or set its flag in {label('obs', member.exists)}."
    return (
        "Mask it, or correct which set that part picks from in candidates. If the value means "
        'something else, such as "wait", count it in extra_actions.'
    )
