"""Where a log has its mask."""

import re
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from maskrl.data import trees
from maskrl.data.chunk import RowErrors, Schema
from maskrl.data.column_mapping import NUMBERED
from maskrl.data.columns import as_list, fields_of, parsed
from maskrl.errors import MaskError, MaskRLError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.parser import MaskParser
from maskrl.spec.masks.source import STANDARD_NAMES, MaskArgument, MaskSource
from maskrl.spec.spaces import Keys, children, nodes

ILLEGAL_LOGIT = -1e6
_LOOK_ALIKE = re.compile(r"mask|legal|(valid|avail\w*|allow\w*|feasible)_?(action|move)", re.I)
_STEM = re.compile(r"valid|allow\w*|avail\w*|feasible", re.I)
"""Of numbered columns."""


class MaskColumn(NamedTuple):
    source: MaskSource
    """Where a policy will look for it."""
    in_log: str
    """"obs", "info", "column", "tail", "function", or "" for nowhere."""
    is_guess: bool = False
    """The log does not tell where the environment has it."""


def locate_mask(
    mask: MaskArgument,
    roles: dict[str, tuple[str, Any]],
    unused: dict[str, Any],
    declared: Schema,
) -> MaskColumn:
    obs_keys = _keys_of(roles["obs"][1])
    info_keys = list(fields_of(roles["info"][1])) if "info" in roles else []
    source = declared.source if mask is None else _parsed(mask, declared.observation_space)
    if source is not None and (source.masked or mask is not None):
        if source.place == "none":
            return MaskColumn(source, "")
        if "mask" in roles and (mask is None or source.place != "obs"):
            return MaskColumn(source, "column")
        if source.place in ("obs", "tail") or source.function is not None:
            return MaskColumn(source, source.place)
        if source.place == "info" and str(source.keys[0]).split(".")[0] in info_keys:
            return MaskColumn(source, "info")
        if mask is not None:
            raise MaskError(
                f"mask={mask!r} is not in the log, whose infos have {info_keys or 'nothing'}. For "
                'a column of its own, pass columns={"mask": "NAME"}.'
            )
    own = source if source is not None and source.masked else None
    for keys in obs_keys + nodes(declared.observation_space, children):
        if keys[-1] in STANDARD_NAMES:
            return MaskColumn(MaskSource("obs", keys), "column" if "mask" in roles else "obs")
    if "mask" in roles:
        return MaskColumn(MaskSource("info", ("action_mask",)), "column", is_guess=True)
    for name in STANDARD_NAMES:
        if name in info_keys:
            return MaskColumn(MaskSource("info", (name,)), "info", is_guess=own is not None)
    hints = [f'mask="{trees.dotted("obs", x)}"' for x in obs_keys if _LOOK_ALIKE.search(str(x[-1]))]
    hints += [f'mask="info.{key}"' for key in info_keys if _LOOK_ALIKE.search(key)]
    stems = {x[1] for x in map(NUMBERED.fullmatch, unused) if x and _STEM.fullmatch(x[1])}
    stems |= {
        x[1] if (x := NUMBERED.fullmatch(name)) else name
        for name in unused
        if _LOOK_ALIKE.search(name)
    }
    hints += [f'columns={{"mask": "{name}"}}' for name in sorted(stems)]
    if hints and declared.recorded is None:
        raise MaskError(
            'The log has no "action_mask", but has something that looks like a mask. Pass '
            f'{" or ".join(hints)} if that marks what is legal, or mask="none" to learn without.'
        )
    return MaskColumn(own or MaskSource("absent"), "")


def offers_mask(roles: dict[str, tuple[str, Any]]) -> bool:
    in_info = fields_of(roles["info"][1]) if "info" in roles else {}
    return "mask" in roles or any(name in in_info for name in STANDARD_NAMES)


def listed_as_flags(
    column: Any, action_space: Space | None, name: str, faults: RowErrors
) -> np.ndarray:
    if action_space is None:
        raise MaskError("Lists of legal actions need the action space. Pass action_space= or env=.")
    rows, mask_parser = as_list(column), MaskParser(ActionSpec(action_space))
    flat_mask = np.zeros((len(rows), mask_parser.width), np.int8)
    for row, listed in enumerate(rows):
        try:
            mask_parser.write(parsed(listed), flat_mask[row], "the mask", listed=True)
        except MaskRLError as error:
            faults.add([row], name, lambda _, message=str(error): message)  # type: ignore[misc]
    return flat_mask


def proven_start(obs: np.ndarray, legal: np.ndarray) -> int | None:
    """The one place in flat observations that always holds what the logged logits allowed."""
    width = legal.shape[1]
    starts = list(range(obs.shape[1] - width + 1))
    for first in range(0, len(obs), 4096):
        rows = slice(first, first + 4096)
        starts = [x for x in starts if np.array_equal(obs[rows, x : x + width], legal[rows])]
    return starts[0] if len(starts) == 1 else None


def may_hide_mask(obs: np.ndarray, discrete: np.ndarray, width: int) -> bool:
    """Whether some run of columns is all zeros and ones, and is 1 at every logged action."""
    sample, discrete = obs[:4096], discrete[:4096].astype(np.int64)
    is_bit = ((sample == 0) | (sample == 1)).all(0)
    return any(
        is_bit[start : start + width].all()
        and sample[np.arange(len(sample)), start + discrete].all()
        for start in range(sample.shape[1] - width + 1)
    )


def _parsed(mask: Any, space: Space | None) -> MaskSource:
    """Without a space, the keys of "obs.KEY" are taken as they are written."""
    if space is None and isinstance(mask, str) and re.match(r"(list:)?obs\..", mask):
        return MaskSource("obs", tuple(mask.split(".")[1:]), mask.startswith("list:"))
    return MaskSource.parse(mask, space)  # type: ignore[arg-type]


def _keys_of(column: Any, keys: Keys = ()) -> list[Keys]:
    found = []
    for key, child in fields_of(column).items() if len(keys) < 8 else ():
        found += [(*keys, key), *_keys_of(child, (*keys, key))]
    return sorted(found, key=len)
