"""Notices a value in `info` that looks like the time a step took."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from maskrl.spec.doubt import Doubt
from maskrl.spec.spaces import numeric

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TELLING = {"dt", "duration", "elapsed", "sojourn", "tau", "timedelta", "deltat"}
_TIME = {"time", "t", "seconds", "secs", "minutes", "mins", "hours", "days", "ticks"}
_STEP = {"delta", "step", "taken", "passed", "advance", "advanced", "increment", "diff", "interval"}
_ABOUT_THE_COMPUTER = {"wall", "cpu", "perf", "compute", "render", "real", "episode", "total"}


@lru_cache(1024)
def is_named_like_duration(name: str) -> bool:
    """Return whether a key or a column is named like simulated time that a step has taken."""
    words = {word.lower() for word in _WORDS.findall(name)}
    is_unit = len(words) == 1 and bool(words & (_TIME - {"time", "t"}))
    is_likely = bool(words & _TELLING or (words & _TIME and words & _STEP)) or is_unit
    return is_likely and not words & _ABOUT_THE_COMPUTER


def varies_like_duration(values: np.ndarray) -> bool:
    """Return whether one episode's values are never negative, and both rise and fall."""
    changes = np.diff(values)
    return bool((values >= 0).all() and (changes > 0).any() and (changes < 0).any())


def doubt_about_duration(name: str, place: str) -> Doubt:
    """Return the doubt about the value `name`, which `duration=` would call `place`."""
    return Doubt(
        "duration",
        f"{name} looks like the time that a step takes, and it varies. gamma discounts every "
        "step alike, so a policy can gain by making more and shorter steps.",
        f'Pass duration="{place}" to discount by time, or gamma=1.',
    )


class DurationSigns:
    """The values so far, in each slot's episode, of the keys that are named like a duration."""

    def __init__(self) -> None:
        self._latest: dict[Any, dict[str, list[float]]] = {}

    def see(self, slot: Any) -> Doubt | None:
        """Look at a decision's info. Returns a doubt once some key has shown enough."""
        if not slot.whole.length:  # What a reset gives is of no step.
            self._latest.pop(slot, None)
            return None
        if not isinstance(slot.info, Mapping):
            return None
        for key in slot.info:
            if not (isinstance(key, str) and is_named_like_duration(key)):
                continue
            value = numeric(slot.info[key])
            if value is None or value.size != 1:
                continue
            values = self._latest.setdefault(slot, {}).setdefault(key, [])
            if values[-1:] != [value.item()]:
                values[:] = [*values[-2:], value.item()]
                if varies_like_duration(np.array(values, float)):
                    return doubt_about_duration(f'info["{key}"]', f"info.{key}")
        return None
