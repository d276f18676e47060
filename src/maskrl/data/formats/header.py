"""The row of a CSV file or a sheet that names its columns, below any title."""

from collections.abc import Sequence

from maskrl.data.column_mapping import NamesByRole, roles_named_by
from maskrl.data.columns import check_names_differ

MAX_HEADER_LINE = 100
"""The last line on which the header is looked for."""


def is_header(cells: Sequence[str], names_by_role: NamesByRole) -> bool:
    """Return whether a row names an action and some other role, as no title does."""
    roles = roles_named_by(cells, names_by_role)
    return len(roles) > 1 and not roles.isdisjoint(["action", "chosen"])


def column_names(cells: Sequence[str]) -> list[str]:
    """Return a name for each cell of a header."""
    check_names_differ(cell for cell in cells if cell)
    return [cell or f"unnamed {position}" for position, cell in enumerate(cells)]
