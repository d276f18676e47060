"""Finding the mask in a log: by `mask=`, by its usual names, or inside flat observations."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space

from maskrl.data import trees
from maskrl.data.cells import parse_cell
from maskrl.data.chunk import RowErrors, Schema
from maskrl.data.column_mapping import NUMBERED, Roles
from maskrl.data.columns import as_list, fields_of
from maskrl.errors import MaskError, MaskRLError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.parser import MaskParser
from maskrl.spec.masks.source import STANDARD_NAMES, MaskArgument, MaskSource
from maskrl.spec.spaces import Keys, children, nodes

ILLEGAL_LOGIT = -1e6
"""The logged logit at or below which an option is taken to have been masked."""

_LOOK_ALIKE = re.compile(r"mask|legal|(valid|avail\w*|allow\w*|feasible)_?(action|move)", re.I)
"""Names that suggest a mask."""
_LOOK_ALIKE_STEM = re.compile(r"valid|allow\w*|avail\w*|feasible", re.I)
"""Names that suggest a mask only when they are numbered, as in "valid_0"."""
_MAX_DEPTH = 8
"""The depth to which observations are searched for a mask."""
_BLOCK_ROWS = 4096


class MaskColumn(NamedTuple):
    """The place of the mask, both in the environment and in its log."""

    source: MaskSource
    """Where a policy will look for it."""
    in_log: Literal["obs", "info", "column", "tail", "function"] | None
    """Where the log has it, or None if it has none."""
    is_guess: bool = False
    """Whether `source` is a guess, because the log does not tell where the environment has it."""

    @property
    def is_lacking(self) -> bool:
        """Whether the log has no mask, although the user has not said to do without."""
        return self.in_log is None and self.source.place != "none"


def locate_mask(
    mask: MaskArgument, roles: Roles, unused: Iterable[str], schema: Schema
) -> MaskColumn:
    """Find the mask in a policy's first chunk.

    It is where `mask=` or the schema says, or else under a standard name. If there is only
    something that looks like a mask, the user has to say whether it is one.
    """
    obs_keys = _nested_keys(_sample_of(roles["obs"].values))
    info_keys = _info_keys(roles)
    has_column = "mask" in roles
    if mask is not None:
        named = _locate_argument(mask, schema.observation_space, has_column, info_keys)
        _check_recording_has_features(schema, named.source)
        return named

    declared = schema.mask_source
    if declared is not None and not declared.masked:
        declared = None
    if declared is not None:
        located = MaskColumn(declared, "column") if has_column else _at_source(declared, info_keys)
        if located is not None:
            return located

    for keys in obs_keys + nodes(schema.observation_space, children):
        if keys[-1] in STANDARD_NAMES:
            return MaskColumn(MaskSource("obs", keys), "column" if has_column else "obs")
    if has_column:
        return MaskColumn(MaskSource("info", ("action_mask",)), "column", is_guess=True)
    for name in STANDARD_NAMES:
        if name in info_keys:
            return MaskColumn(MaskSource("info", (name,)), "info", is_guess=declared is not None)

    nested_info_keys = _nested_keys(roles["info"].values) if "info" in roles else []
    hints = _look_alike_hints(obs_keys, nested_info_keys, unused)
    if hints and schema.recorded is None:
        raise MaskError(
            'The log has no "action_mask", but has something that looks like a mask. Pass '
            f'{" or ".join(hints)} if that marks what is legal, or mask="none" to learn without.'
        )
    return MaskColumn(declared or MaskSource("absent"), None)


def offers_mask(roles: Roles) -> bool:
    """Return whether a chunk has a mask under a standard name, in a column or in its infos."""
    info_keys = _info_keys(roles)
    return "mask" in roles or any(name in info_keys for name in STANDARD_NAMES)


def flat_masks_from_lists(
    column: Any, action_space: Space | None, name: str, errors: RowErrors
) -> np.ndarray:
    """Convert a column whose rows are lists of legal actions."""
    if action_space is None:
        raise MaskError("Lists of legal actions need the action space. Pass action_space= or env=.")
    rows = as_list(column)
    parser = MaskParser(ActionSpec(action_space))
    flat_mask = np.zeros((len(rows), parser.width), np.int8)
    for row, legal_actions in enumerate(rows):
        try:
            parser.write(parse_cell(legal_actions), flat_mask[row], "the mask", listed=True)
        except MaskRLError as error:
            errors.add_row(row, name, str(error))
    return flat_mask


def find_mask_in_flat_obs(obs: np.ndarray, legal: np.ndarray) -> int | None:
    """Return where flat observations always hold `legal`, or None unless that is one place."""
    width = legal.shape[1]
    starts = list(range(obs.shape[1] - width + 1))
    for first in range(0, len(obs), _BLOCK_ROWS):
        rows = slice(first, first + _BLOCK_ROWS)
        starts = [x for x in starts if np.array_equal(obs[rows, x : x + width], legal[rows])]
    return starts[0] if len(starts) == 1 else None


def may_hide_mask(obs: np.ndarray, options: np.ndarray, width: int) -> bool:
    """Return whether some `width` columns in a row are all bits, and 1 at every logged option."""
    rows = np.arange(len(obs))
    options = options.astype(np.int64)
    is_bit = ((obs == 0) | (obs == 1)).all(0)
    return any(
        is_bit[start : start + width].all() and obs[rows, start + options].all()
        for start in range(obs.shape[1] - width + 1)
    )


def _locate_argument(
    mask: MaskArgument, space: Space | None, has_column: bool, info_keys: list[str]
) -> MaskColumn:
    """Find the mask that the user has named with `mask=`."""
    source = _parse_argument(mask, space)
    if source.place == "none":
        return MaskColumn(source, None)
    if has_column and source.place != "obs":
        return MaskColumn(source, "column")
    located = _at_source(source, info_keys)
    if located is None:
        raise MaskError(
            f"mask={mask!r} is not in the log, whose infos have {info_keys or 'nothing'}. For "
            'a column of its own, pass columns={"mask": "NAME"}.'
        )
    return located


def _check_recording_has_features(schema: Schema, source: MaskSource) -> None:
    """Refuse a `mask=` that would make a feature of the key that `record` took out as the mask."""
    recorded = schema.mask_source
    if not (schema.recorded and recorded and recorded.place == "obs"):
        return
    if (source.place, source.keys) != ("obs", recorded.keys):
        raise MaskError(
            f"This recording has its masks from {trees.dotted('obs', recorded.keys)}, and that key "
            "is not among its features. Leave mask= out, or record again with this mask=."
        )


def _parse_argument(mask: Any, space: Space | None) -> MaskSource:
    """Parse `mask=`. Without a space, the keys of "obs.KEY" are taken as they are written."""
    if space is None and isinstance(mask, str) and re.match(r"(list:)?obs\..", mask):
        return MaskSource("obs", tuple(mask.split(".")[1:]), listed=mask.startswith("list:"))
    return MaskSource.parse(mask, space)  # type: ignore[arg-type]


def _at_source(source: MaskSource, info_keys: list[str]) -> MaskColumn | None:
    """Locate a mask where its environment has it, or return None if the log lacks that place."""
    if source.place == "obs" or source.place == "tail":
        return MaskColumn(source, source.place)
    if source.function is not None:
        return MaskColumn(source, "function")
    if source.place == "info" and str(source.keys[0]).split(".")[0] in info_keys:
        return MaskColumn(source, "info")
    return None


def _look_alike_hints(
    obs_keys: list[Keys], info_keys: list[Keys], unused: Iterable[str]
) -> list[str]:
    """Return the argument that would name each key or column that looks like a mask."""
    columns = set()
    for name in unused:
        numbered = NUMBERED.fullmatch(name)
        stem = numbered["stem"] if numbered else name
        if _LOOK_ALIKE.search(name) or (numbered and _LOOK_ALIKE_STEM.fullmatch(stem)):
            columns.add(stem)
    in_obs = [trees.dotted("obs", keys) for keys in obs_keys if _LOOK_ALIKE.search(str(keys[-1]))]
    in_info = [
        trees.dotted("info", keys) for keys in info_keys if _LOOK_ALIKE.search(str(keys[-1]))
    ]
    hints = [f'mask="{name}"' for name in in_obs + in_info]
    return hints + [f'columns={{"mask": "{name}"}}' for name in sorted(columns)]


def _info_keys(roles: Roles) -> list[str]:
    return list(fields_of(roles["info"].values)) if "info" in roles else []


def _sample_of(column: Any) -> Any:
    """Return enough of a column to show its keys."""
    return column if isinstance(column, Mapping | tuple) else column[:64]


def _nested_keys(column: Any, keys: Keys = ()) -> list[Keys]:
    """Return the keys of every column inside this one, the shallowest first."""
    if len(keys) >= _MAX_DEPTH:
        return []
    nested = []
    for key, child in fields_of(column).items():
        nested.append((*keys, key))
        nested += _nested_keys(child, (*keys, key))
    return sorted(nested, key=len)
