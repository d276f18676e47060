"""Notices when episodes that are compared as the same one are not."""

import warnings
from typing import Any

from maskrl.collect.contest import Entrant
from maskrl.envs.reader import Decisions, Reader
from maskrl.spec.spaces import plain

_STEPS = 3


class Repeats:
    """A `Contest.on_decisions`. One seed and one set of first actions must lead to one state."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, ...], int] = {}
        self._has_warned = False

    def __call__(self, entrant: Entrant, seats: Reader, due: Decisions, actions: list[Any]) -> None:
        for position, row in zip(due.seats, due.features, strict=True):
            seat = seats.seats[position]
            table = getattr(seat, "table", seat)
            if table.length >= _STEPS or self._has_warned:
                continue
            key = table.seed, seat.agent, len(row), repr(plain(table.trail))
            state = hash((row.tobytes(), seat.total_reward))
            if self._seen.setdefault(key, state) != state:
                self._has_warned = True
                warnings.warn(
                    f"Seed {table.seed} gave two different episodes, so the scores that are "
                    "compared also differ by luck. `maskrl check` says what to mend.",
                    stacklevel=2,
                )
