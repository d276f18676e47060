"""The seed and actions that led to an error."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from maskrl.envs.reader import MAX_ACTION_HISTORY, Slot
from maskrl.spec.spaces import plain

ATTRIBUTE = "maskrl_trace"
"""Of an exception."""
_PLACE = re.compile(
    r"environment (\d+), step \d+ \((?:step (\d+) of|the reset of) "
    r"(?:its episode|the episode with seed (\d+))\)"
)


class Where(NamedTuple):
    copy: int
    step: int
    seed: int | None


def where(error: BaseException) -> Where | None:
    """As `Slot.place` has put it into the message or a note."""
    found = _PLACE.search("\n".join([str(error), *getattr(error, "__notes__", ())]))
    return (
        Where(int(found[1]), int(found[2] or 0), int(found[3]) if found[3] else None)
        if found
        else None
    )


def attach(error: BaseException, slots: Sequence[Slot], first_index: int) -> None:
    """An error about a final observation comes when the next episode has begun."""
    place = where(error)
    if (
        place is None
        or place.seed is None
        or place.copy >= len(slots)
        or place.step >= MAX_ACTION_HISTORY
    ):
        return
    slot = slots[place.copy]
    for seed, action_history in [(slot.seed, slot.action_history), slot.before]:
        if seed == place.seed:
            is_team = hasattr(slot, "adapter")
            actions: Any = (
                [{str(k): x for k, x in step.items()} for step in action_history]
                if is_team
                else action_history
            )
            trace = {"index": first_index + place.copy, "seed": seed, "actions": plain(actions)}
            setattr(error, ATTRIBUTE, trace)
