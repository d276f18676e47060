"""Notices when episodes that are compared as the same one are not."""

import warnings
from typing import Any

from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.evaluation.config import EvalPlayer
from maskrl.spec.spaces import plain

_STEPS = 3


class DeterminismCheck:
    """A `Contest.on_decisions`. One seed and one set of first actions must lead to one state."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, ...], int] = {}
        self._has_warned = False

    def __call__(
        self, eval_player: EvalPlayer, slots: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        for position, row in zip(due.slots, due.features, strict=True):
            slot = slots.slots[position]
            env_slot = getattr(slot, "env_slot", slot)
            if env_slot.length >= _STEPS or self._has_warned:
                continue
            key = env_slot.seed, slot.agent, len(row), repr(plain(env_slot.action_history))
            state = hash((row.tobytes(), slot.total_reward))
            if self._seen.setdefault(key, state) != state:
                self._has_warned = True
                warnings.warn(
                    f"Seed {env_slot.seed} gave two different episodes, so the scores that are "
                    "compared also differ by luck. `maskrl check` says what to mend.",
                    stacklevel=2,
                )
