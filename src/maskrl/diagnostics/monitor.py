"""What `check_env` looks for in each decision and step, and the tallies that it keeps."""

import time
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.multi_agent.group import EnvSlot
from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.envs.step_values import Duration
from maskrl.envs.watch.bounds import Bounds, describe_feature
from maskrl.envs.watch.watch import FirstStepsWatch
from maskrl.errors import MaskRLError, SettingsError, SpaceError
from maskrl.evaluation.player import EvalPlayer
from maskrl.rollout.callbacks import Callback
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.lists import as_flat
from maskrl.spec.rows import content_of
from maskrl.spec.spaces import label, pick
from maskrl.spec.spec import PolicySpec

WILD = 1e6
"""The size from which float32 loses the differences that a policy has to see, or one reward
outweighs all others."""
_REUSE_DECISIONS = 200
"""For how many decisions the monitor looks for arrays that are changed in place."""

_Subject = Literal["observation", "reward", "duration"]


class WildValue(MaskRLError):
    """An observation or reward is finite, but too large to learn from."""


class StopCheck(Exception):
    """The signal by which a hook ends the play."""


class Sighting(NamedTuple):
    """An observation with its mask, or a reward, to be compared with that of another play."""

    content: bytes
    place: str


class EpisodeLength(NamedTuple):
    """How far the episode with a seed has got."""

    length: int
    seed: int | None


class _HandedOut(NamedTuple):
    """An array that the environment returned, and its values at that time."""

    name: str
    array: np.ndarray
    snapshot: np.ndarray


@dataclass
class PlayCounts:
    """The running totals of a check."""

    steps: int = 0
    rewarded_steps: int = 0
    decisions: int = 0
    options: int = 0
    legal_options: int = 0


class BoundsCheck:
    """A check of one spec's rows of features against the observation space."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        self._bounds = Bounds(spec.features)

    def fault(self, row: np.ndarray) -> MaskRLError | None:
        """Return what is wrong with a row, if anything: it is unusable, out of bounds or wild."""
        features = self.spec.features
        unusable = self.spec.error_if_invalid(row)
        row = row[: features.width]
        if unusable is not None:
            return unusable
        outside = self._bounds.doubt_about(row)
        if outside is not None:
            return SpaceError(str(outside))
        sizes = np.abs(row[: features.mask_columns.start])  # No category is wild.
        if sizes.max(initial=0) < WILD:
            return None
        finding = describe_feature(features, row, int(sizes.argmax()))
        return WildValue(f"{finding}, which is wildly large. Rescale it, or subtract its offset.")


class EnvMonitor(Callback):
    """The observer of a check's play, which also ends it when its steps or seconds are used up.

    It collects the faults that training would not stop for. The others are raised by the play.
    """

    def __init__(self, steps: int, seconds: float, overtime: int = 1, record: bool = False) -> None:
        """Both limits are `overtime` times as high, for as long as no episode has ended.

        With `record`, everything that is seen goes into `sightings`.
        """
        self.seconds = seconds
        self.faults: dict[tuple[type[MaskRLError], _Subject], MaskRLError] = {}
        """The first fault of each class, among observations and among rewards."""
        self.bounds_checks: dict[str, BoundsCheck] = {}
        """One for each player's spec, by the player's name."""
        self.legal_counts: dict[str, np.ndarray] = {}
        """How often each option was legal, by the player's name."""
        self.counts = PlayCounts()
        self.lengths: list[int] = []
        """The lengths of the episodes that have ended."""
        self.longest = EpisodeLength(0, None)
        """The longest episode, whether or not it has ended."""
        self.first_observations: set[int] = set()
        """Hashes of the episodes' first observations."""
        self.watches: dict[str, FirstStepsWatch] = {}
        """What training would look for too, by the player's name."""
        self.doubts: dict[str, Doubt] = {}
        """The first of each kind that the watches have reported."""
        self.reused_arrays: set[str] = set()
        """The names of the arrays that the environment changed after it had returned them."""
        self.sightings: list[Sighting] = []
        self.env_seconds = 0.0
        """The time spent between handing actions over and hearing of the step."""
        self._max_steps = steps
        self._overtime = overtime
        self._records = record
        self._started_at: float | None = None
        self._actions_sent_at: float | None = None
        self._env_slots: dict[int, Slot] = {}
        self._handed_out: dict[tuple[int, Any], list[_HandedOut]] = {}
        """The arrays of the latest decision, by copy and agent."""

    def check_decisions(
        self, player: EvalPlayer, reader: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        """Check and count a batch of decisions. This is an `EvalConfig.on_decisions`."""
        self._start_clock()
        spec = reader.spec
        if player.name not in self.bounds_checks:
            self.bounds_checks[player.name] = BoundsCheck(spec)
            self.legal_counts[player.name] = np.zeros(spec.actions.width)
        if not (self._records or reader.is_watched):
            self._start_watch(player, reader, due)
        flat_masks = as_flat(due.masks, spec.actions)
        is_legal = spec.joint.supported_options(flat_masks)
        self.legal_counts[player.name] += is_legal.sum(0)
        self.counts.decisions += len(is_legal)
        self.counts.options += is_legal.size
        self.counts.legal_options += int(is_legal.sum())
        for position, row, flat_mask in zip(due.slots, due.features, flat_masks, strict=True):
            slot = reader.slots[position]
            self._keep_fault(self.bounds_checks[player.name].fault(row), "observation", slot)
            self._tally_decision(slot, spec, row, flat_mask)
        self._actions_sent_at = time.perf_counter()

    def on_step(self, step: Step) -> None:
        if self._actions_sent_at is not None:
            self.env_seconds += time.perf_counter() - self._actions_sent_at
            self._actions_sent_at = None
        rewards = [step.reward, *step.rewards.values()]
        self.counts.steps += 1
        if any(rewards):
            self.counts.rewarded_steps += 1
        env_slot = self._env_slots.get(step.index)
        if env_slot is not None:
            self._check_duration(step, env_slot)
            largest = max(rewards, key=abs)
            if abs(largest) >= WILD:
                fault = WildValue(f"the reward is {largest:g}, which is wildly large. Rescale it.")
                self._keep_fault(fault, "reward", env_slot)
            if self._records:
                content = repr((step.reward, step.rewards)).encode()
                self.sightings.append(Sighting(content, env_slot.place))
        if self.is_over:
            raise StopCheck

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        self.lengths.append(episode.length)
        if bootstraps_from_observation(episode) and episode.index in self._env_slots:
            (bounds_check,) = self.bounds_checks.values()
            fault = bounds_check.fault(final_row(bounds_check.spec, episode))
            self._keep_fault(fault, "observation", self._env_slots[episode.index])

    @property
    def place(self) -> str:
        """The place of the first copy, or an empty string until that has decided."""
        return self._env_slots[0].place if 0 in self._env_slots else ""

    @property
    def is_over(self) -> bool:
        """Whether the steps or the seconds are used up."""
        factor = 1 if self.lengths else self._overtime
        started_at = self._start_clock()
        elapsed = time.monotonic() - started_at
        return self.counts.steps >= factor * self._max_steps or elapsed > factor * self.seconds

    def _start_clock(self) -> float:
        """Return when the clock started, which is on first use so that loading costs no time."""
        if self._started_at is None:
            self._started_at = time.monotonic()
        return self._started_at

    def _start_watch(self, player: EvalPlayer, reader: ObsReader, due: DecisionBatch) -> None:
        """Watch a reader from its first decisions on, which it has read already."""
        self.watches[player.name] = reader.watch(reader.spec, player.first_reset, self._keep_doubt)
        for position, row, flat_mask in zip(due.slots, due.features, due.masks, strict=True):
            reader.show_to_watch(reader.slots[position], row, flat_mask)

    def _check_duration(self, step: Step, env_slot: Slot) -> None:
        place = next(iter(self.bounds_checks.values())).spec.structure.duration
        try:
            if place is not None:
                Duration(place).of_step(step, has_agents=isinstance(env_slot, EnvSlot))
        except SettingsError:
            raise
        except MaskRLError as fault:
            self._keep_fault(fault, "duration", env_slot)

    def _keep_doubt(self, doubt: Doubt) -> None:
        self.doubts.setdefault(doubt.kind, doubt)

    def _tally_decision(
        self, slot: Slot, spec: PolicySpec, row: np.ndarray, flat_mask: np.ndarray
    ) -> None:
        env_slot = slot.whole
        self._env_slots[slot.index] = env_slot
        if env_slot.length > self.longest.length:
            self.longest = EpisodeLength(env_slot.length, env_slot.seed)
        if env_slot.length == 0:
            self.first_observations.add(hash(content_of(row)))
        if self._records:
            self.sightings.append(Sighting(content_of(row) + flat_mask.tobytes(), env_slot.place))
        elif self.counts.decisions < _REUSE_DECISIONS:
            self._look_for_reuse(slot, spec)

    def _keep_fault(self, fault: MaskRLError | None, subject: _Subject, slot: Slot) -> None:
        if fault is not None and (type(fault), subject) not in self.faults:
            self.faults[type(fault), subject] = fault._at(slot.place)

    def _look_for_reuse(self, slot: Slot, spec: PolicySpec) -> None:
        """Note the arrays of the slot's previous decision that have changed since."""
        key = slot.index, slot.agent
        for name, array, snapshot in self._handed_out.get(key, ()):
            if not np.array_equal(array, snapshot, equal_nan=True):
                self.reused_arrays.add(name)
        self._handed_out[key] = _arrays_of(slot, spec)


def bootstraps_from_observation(episode: EpisodeEnd) -> bool:
    """Whether this is a truncated single-agent episode, whose last observation training reads."""
    return not episode.terminated and not episode.returns


def final_row(spec: PolicySpec, episode: EpisodeEnd) -> np.ndarray:
    """Return the features of an episode's last observation, which need not have a mask."""
    row = spec.read_without_mask(episode.observation, np.zeros(spec.width, np.float32))
    if spec.sets is not None and spec.sets.exist_by_mask:
        spec.sets.write_empty(row)
    return row


def _arrays_of(slot: Slot, spec: PolicySpec) -> list[_HandedOut]:
    """Return the numeric arrays in the slot's observation and mask."""
    named = [(label("obs", x.keys), pick(slot.obs, x.keys, "obs")) for x in spec.features.leaves]
    if spec.source.place in ("obs", "info"):
        named.append((spec.source.name, spec.source.fetch(slot.obs, slot.info, 0)))
    return [
        _HandedOut(name, value, value.copy())
        for name, value in named
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    ]
