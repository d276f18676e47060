"""`FirstStepsWatch`: the checks on a reader's first decisions, which end by themselves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from maskrl.envs.mask_detection import FirstReset, overlooked_mask
from maskrl.envs.watch.bounds import Bounds
from maskrl.envs.watch.durations import DurationSigns
from maskrl.envs.watch.layers import (
    action_changed_in_spare,
    all_layers,
    delayed_mask,
    hidden_mask,
    name_of,
)
from maskrl.envs.watch.tail import TailFlags
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

_WATCHED = 2048
"""How many decisions are watched."""
_TRACED = 256
"""For how many of those the wrappers are followed, unless there is a sign that they matter."""
_FIRST_JUDGED = 32
"""The number of decisions at which they are first judged together, and then at each doubling."""
_MANY = 128
"""The number of decisions from which a pattern that they all share is unlikely to be luck."""


class FirstStepsWatch:
    """An observer of the first decisions that one spec reads, which reports its doubts.

    It only looks at what happens anyway: it takes no step and draws no random number.
    """

    def __init__(
        self, spec: PolicySpec, first_reset: FirstReset, report: Callable[[Doubt], None]
    ) -> None:
        self.spec = spec
        self.has_seen_changed_action = False
        """Whether a wrapper has handed on another action than it got. A `WrapperTrace` sets it."""
        self._first_reset = first_reset
        self._report = report
        self._reported: set[str] = set()
        self._count = 0
        self._bounds = Bounds(spec.features)
        self._may_be_rows = bool(spec.joint.columns)
        """Whether every joint mask so far could also be padded rows."""
        self._rows_doubt: Doubt | None = None
        self._may_be_delayed = spec.source.place in ("obs", "tail")
        """Whether a wrapper that delays observations has yet to be looked for."""
        self._durations = DurationSigns() if spec.structure.duration is None else None

        doubt = None
        lacks_mask = spec.source.place == "absent" and spec.actions.width > 0
        if lacks_mask:
            doubt = hidden_mask(first_reset) or overlooked_mask(first_reset, spec)
        elif spec.source.masked and first_reset.is_remote and first_reset.has_attribute("action"):
            doubt = action_changed_in_spare(first_reset.layers, spec.source)
        if doubt is not None:
            self.report(doubt)

        may_have_tail = lacks_mask and not spec.structure.rules and doubt is None
        self.tail = TailFlags(spec.actions, may_have_tail)
        self._inner_tail = TailFlags(spec.actions, may_have_tail)
        """The same for the observations under the wrappers, which may rescale them."""
        self._is_stacked = may_have_tail and first_reset.with_stacking(MaskSource("tail")).stacked

    @property
    def is_over(self) -> bool:
        return self._count >= _WATCHED

    @property
    def wants_trace(self) -> bool:
        """Whether the environment's wrappers are still worth following."""
        if self.spec.source.place == "none" or not self.spec.actions.width:
            return False
        if self._reported & {"changed action", "hidden mask", "inner tail"}:
            return False
        has_inner_tail = self._inner_tail.has_flags and not self.tail.has_flags
        return self._count < _TRACED or self.has_seen_changed_action or has_inner_tail

    def report(self, doubt: Doubt) -> None:
        """Pass a doubt on, if it is the first of its kind."""
        if doubt.kind not in self._reported:
            self._reported.add(doubt.kind)
            self._report(doubt)

    def see_decision(
        self, slot: Any, row: np.ndarray, flat_mask: np.ndarray, innermost_obs: Any
    ) -> None:
        """Look at the decision that a slot has just been read for."""
        self._count += 1
        if self._bounds.are_finite:
            outside = self._bounds.doubt_about(row)
            if outside is not None:
                self.report(outside._replace(cause=f"{slot.place}: {outside.cause}"))
        if self._may_be_rows and flat_mask[self.spec.actions.width :].any():
            self._rows_doubt = self.spec.joint.doubt_about(flat_mask[None], self.spec.source.name)
            self._may_be_rows = self._rows_doubt is not None
        if self._may_be_delayed and _is_blank(flat_mask):
            self._may_be_delayed = False
            delayed = delayed_mask(all_layers(slot.env), slot.agent, self.spec.source)
            if delayed is not None:
                self.report(delayed)
        if self._durations is not None and (duration := self._durations.see(slot)) is not None:
            self._durations = None
            self.report(duration)
        self.tail.add(slot, slot.obs[-1] if self._is_stacked else slot.obs)
        if innermost_obs is not None:
            self._inner_tail.add(slot, innermost_obs)
        is_power_of_two = self._count & (self._count - 1) == 0
        if is_power_of_two and self._count >= _FIRST_JUDGED:
            self.judge(has_seen_many=self._count >= _MANY)

    @contextmanager
    def judging_failure(self) -> Iterator[None]:
        """Surround a step. If it raises, an illegal action may be why, so judge without delay."""
        try:
            yield
        except Exception:
            self.judge()
            raise

    def see_outcome(self, slot: Any, action: Any, reward: float, terminated: bool) -> None:
        """Look at what came of the slot's decision."""
        self.tail.add_outcome(slot, action, reward, terminated)
        self._inner_tail.add_outcome(slot, action, reward, terminated)

    def judge(self, has_seen_many: bool = True) -> None:
        """Report what the decisions so far suggest."""
        if self._rows_doubt is not None and has_seen_many:
            self.report(self._rows_doubt)
        if self.tail.looks_like_mask(has_seen_many):
            self._report_tail("tail", "the observation", "Pass")
        elif not self.tail.has_flags and self._inner_tail.looks_like_mask(has_seen_many):
            owner = f"{name_of(self._first_reset.layers[-1])}'s own observation"
            self._report_tail("inner tail", owner, "Take off the wrapper that changes it, and pass")

    def _report_tail(self, kind: str, owner: str, advice: str) -> None:
        cause = (
            f"No mask is in use, but the last {self.spec.actions.width} values of {owner} look "
            "like one: they have always been 0 or 1, and there is one for each option."
        )
        remedy = (
            f'{advice} mask="tail" if they say what is legal, with on_empty_mask= if they can all '
            'be 0. If they are features, pass mask="none".'
        )
        self.report(Doubt(kind, cause, remedy))


def _is_blank(mask: np.ndarray) -> bool:
    """Whether a row of masks allows nothing. One that is still a list always allows something."""
    flags = mask[0] if mask.dtype == object else mask
    return flags.dtype == np.float32 and not flags.any()
