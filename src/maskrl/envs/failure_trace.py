"""Attaches to an exception the seed and actions that led to it, for `maskrl replay`."""

from collections.abc import Sequence
from typing import Any

from maskrl.envs.multi_agent.group import EnvSlot
from maskrl.envs.reader import MAX_ACTION_HISTORY, Slot
from maskrl.errors import episode_place_of
from maskrl.spec.spaces import plain

ATTRIBUTE = "maskrl_trace"
"""The attribute under which an exception holds its trace."""


def attach(error: BaseException, slots: Sequence[Slot], first_index: int) -> None:
    """Give the error the trace of the episode that it names, if that can be played again.

    `slots` has one for each copy, and `first_index` is the first one's index in the whole run.
    """
    place = episode_place_of(error)
    if place is None or place.seed is None:
        return
    if place.copy >= len(slots) or place.step >= MAX_ACTION_HISTORY:
        return
    slot = slots[place.copy]
    # An error about a final observation comes when the next episode has begun.
    if place.seed == slot.previous_seed:
        actions = slot.previous_action_history
    elif place.seed == slot.seed:
        actions = slot.action_history
    else:
        return
    if len(actions) < place.step:  # An episode with very many agents keeps only its first.
        return
    if isinstance(slot, EnvSlot):
        actions = [_with_text_keys(by_agent) for by_agent in actions]
    trace = {"index": first_index + place.copy, "seed": place.seed, "actions": plain(actions)}
    setattr(error, ATTRIBUTE, trace)


def _with_text_keys(by_agent: dict[Any, Any]) -> dict[str, Any]:
    return {str(agent): action for agent, action in by_agent.items()}
