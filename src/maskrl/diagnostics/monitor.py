"""What the checker looks for in each decision, and the tallies that it keeps."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.errors import MaskRLError, SpaceError
from maskrl.evaluation.config import EvalPlayer
from maskrl.rollout.callbacks import Callback
from maskrl.spec.spaces import label, leaves, pick
from maskrl.spec.spec import PolicySpec

WILD = 1e6
"""From here float32 loses the differences that a policy has to see, or one reward outweighs all."""
Trail = list[tuple[bytes, str]]
"""What was seen, and where."""


class WildValue(MaskRLError):
    pass


class StopCheck(Exception):
    """Ends the play."""


class BoundsCheck:
    """One spec's observations against their space."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec, self._features = spec, spec.features
        self._low, self._high = spec.features.least.copy(), spec.features.most.copy()
        for leaf in self._features.leaves:
            if leaf.kind != "category":
                for ends, name, bit in [(self._low, "low", 0), (self._high, "high", 1)]:
                    own = np.ravel(getattr(leaf.space, name, bit)).astype(float)
                    ends[leaf.columns] = (own + (2 * bit - 1) * 1e-6 * (np.abs(own) + 1)).clip(
                        -3e38, 3e38
                    )
        self._quiet = np.maximum(self._low, 1 - WILD), np.minimum(self._high, WILD - 1)
        for quiet, ends in zip(self._quiet, (self._low, self._high), strict=True):
            quiet[self._features.category_columns] = ends[self._features.category_columns]

    def fault(self, row: np.ndarray) -> MaskRLError | None:
        row, features = row[: self._features.width], self._features
        is_quiet = ((row >= self._quiet[0]) & (row <= self._quiet[1])).all()
        if is_quiet and not (row[features.category_columns] % 1).any():
            return None
        if (fault := features.unusable(row)) is not None:
            return fault
        outside = (row < self._low) | (row > self._high)
        column = int(outside.argmax() if outside.any() else np.abs(row).argmax())
        leaf = next(x for x in features.leaves if x.columns.start <= column < x.columns.stop)
        index = tuple(map(int, np.unravel_index(column - leaf.columns.start, leaf.shape)))
        value = f"{label('obs', leaf.keys, index)} is {row[column]:g}"
        if outside.any():
            return SpaceError(
                f"{value}, which is not in {leaf.space}. Correct the value or the space."
            )
        return WildValue(f"{value}, which is wildly large. Rescale it, or subtract its offset.")


class EnvMonitor(Callback):
    """Faults that training would not stop for are collected. The others are raised."""

    def __init__(self, steps: int, seconds: float, overtime: int = 1) -> None:
        """Both limits are `overtime` times as high, for as long as no episode has ended."""
        self._most, self.seconds = steps, seconds
        self._started: float | None = None
        self._overtime = overtime
        self.beginnings: set[int] = set()
        """Hashes of the episodes' first observations."""
        self.binary_tail = True
        """Whether every observation has ended in what could be a mask."""
        self.faults: dict[str, MaskRLError] = {}
        self.values: dict[str, BoundsCheck] = {}
        self.legal: dict[str, np.ndarray] = {}
        self.reused: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.lengths: list[int] = []
        self.longest: tuple[int, int | None] = 0, None
        """(the most steps of an episode, its seed)."""
        self.trail: Trail | None = None
        self.env_seconds = self._sent_at = 0.0
        self._slots: dict[int, Slot] = {}
        self._arrays: dict[Any, list[tuple[str, np.ndarray, np.ndarray]]] = {}

    def decided(
        self, eval_player: EvalPlayer, slots: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        spec, name = slots.spec, eval_player.name
        self._started = self._started or time.monotonic()  # Loading does not use up the time.
        if name not in self.values:
            self.values[name], self.legal[name] = BoundsCheck(spec), np.zeros(spec.actions.width)
        flat_mask = due.flat_mask[:, : spec.actions.width]
        self.legal[name] += flat_mask.sum(0)
        self.counts.update(
            decisions=len(flat_mask), options=flat_mask.size, legal=int(flat_mask.sum())
        )
        for position, row, own in zip(due.slots, due.features, due.flat_mask, strict=True):
            slot = slots.slots[position]
            self._slots[slot.index] = env_slot = getattr(slot, "env_slot", slot)
            self._note(self.values[name].fault(row), slot)
            self.longest = max(self.longest, (env_slot.length, env_slot.seed), key=lambda x: x[0])
            if not env_slot.length:
                self.beginnings.add(hash(row.tobytes()))
            if self.binary_tail:
                self.binary_tail = _ends_in_flags(slot.obs, spec.actions.width)
            if self.trail is not None:
                self.trail.append((row.tobytes() + own.tobytes(), env_slot.place))
            elif self.counts["decisions"] < 200:
                self._look_for_reuse(slot, spec)
        self._sent_at = time.perf_counter()

    def on_step(self, step: Step) -> None:
        now = time.perf_counter()
        self.env_seconds, self._sent_at = self.env_seconds + now - (self._sent_at or now), 0.0
        self.counts.update(steps=1, paid=any(step.rewards.values()) or bool(step.reward))
        if (slot := self._slots.get(step.index)) is not None:
            if abs(most := max([step.reward, *step.rewards.values()], key=abs)) >= WILD:
                message = f"the reward is {most:g}, which is wildly large. Rescale it."
                self._note(WildValue(message), slot)
            if self.trail is not None:
                self.trail.append((repr((step.reward, step.rewards)).encode(), slot.place))
        if self.is_over:
            raise StopCheck

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        self.lengths.append(episode.length)
        if not (episode.terminated or episode.returns) and episode.index in self._slots:
            (values,) = self.values.values()
            row = np.zeros(values.spec.width, np.float32)  # A last step need not have a mask.
            values.spec.features.write(episode.observation, row)
            self._note(values.fault(row), self._slots[episode.index])

    @property
    def place(self) -> str:
        """Of the first copy, once it has been seen."""
        return self._slots[0].place if 0 in self._slots else ""

    @property
    def is_over(self) -> bool:
        share = 1 if self.lengths else self._overtime
        self._started = self._started or time.monotonic()
        seconds = time.monotonic() - self._started
        return self.counts["steps"] >= share * self._most or seconds > share * self.seconds

    def _note(self, fault: MaskRLError | None, slot: Slot) -> None:
        if (
            fault is not None
            and (key := f"{type(fault)}{str(fault).partition(' is ')[0].partition('[')[0]}")
            not in self.faults
        ):
            self.faults[key] = fault._at(slot.place)

    def _look_for_reuse(self, slot: Slot, spec: PolicySpec) -> None:
        """An array that was handed out, and has since changed."""
        for name, array, was in self._arrays.get((slot.index, slot.agent), ()):
            if not np.array_equal(array, was, equal_nan=True):
                self.reused.add(name)
        self._arrays[slot.index, slot.agent] = [(k, x, x.copy()) for k, x in _arrays_of(slot, spec)]


def _ends_in_flags(obs: Any, width: int) -> bool:
    is_flat = isinstance(obs, np.ndarray) and obs.ndim == 1 and len(obs) > width > 1
    return is_flat and set(obs[-width:].tolist()) <= {0, 1}


def _arrays_of(slot: Slot, spec: PolicySpec) -> Iterator[tuple[str, np.ndarray]]:
    found = [(label("obs", x.keys), pick(slot.obs, x.keys, "obs")) for x in spec.features.leaves]
    if spec.source.place in ("obs", "info"):
        found.append((spec.source.name, spec.source.fetch(slot.obs, slot.info, 0)))
    return ((name, x) for name, x in found if isinstance(x, np.ndarray) and x.dtype.kind in "biuf")


def unbounded(spec: PolicySpec) -> list[str]:
    found = [("obs", x.keys, x.space) for x in spec.features.leaves]
    found += [("action", keys, leaf) for keys, leaf in leaves(spec.actions.space, "action")]
    return [
        label(root, keys)
        for root, keys, x in found
        if isinstance(x, spaces.Box) and not x.is_bounded()
    ]
