"""Slots, and reading their observations and masks into rows. An error here names its place."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from maskrl.envs.action_space_guard import ActionSpaceGuard
from maskrl.envs.gym_compat import is_reset_signature_error, reset
from maskrl.envs.make import layers, unwrapped
from maskrl.envs.mask_detection import FirstReset, masks_differ
from maskrl.envs.watch.watch import FirstStepsWatch
from maskrl.envs.watch.wrappers import Who, WrapperTrace
from maskrl.errors import (
    EnvError,
    EpisodePlace,
    MaskError,
    MaskRLError,
    NonFiniteError,
    note_raised_by,
)
from maskrl.spec.doubt import Doubt, warn_of
from maskrl.spec.fast_read import reader_into
from maskrl.spec.masks.lists import as_editable
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.rows import put
from maskrl.spec.spaces import describe, numeric
from maskrl.spec.spec import PolicySpec

MAX_ACTION_HISTORY = 100_000
"""How many of an episode's actions are kept for reproducing a failure."""
MAX_REWARD = 3e38
"""The size that a reward must stay below, to be finite in float32."""
_TWINS_ALWAYS_COMPARED = 2048
"""For this many observations, masks that the environment gives twice are compared every time."""
_TWINS_COMPARED_EVERY = 61
"""The interval at which they are compared after that."""
_LATE_MASK_KEYS = (*STANDARD_NAMES, "legal_actions", "valid_actions", "legal_moves")
"""The keys of `info` that must not appear later if the first reset showed no mask."""
_REWARD_REMEDY = "Look for a division by zero or an overflow where the environment computes it."


@dataclass(slots=True, eq=False)
class Slot:
    """The maker of one sequence of decisions: a copy of the environment, or an agent in one."""

    index: int
    """Which copy of the environment."""
    env: Any
    steps: int = 0
    """The steps taken in all episodes."""
    length: int = 0
    """The steps taken in this episode."""
    total_reward: float = 0.0
    seed: int | None = None
    episode: int = 0
    """The number of this episode, in the order in which a runner's episodes began."""
    obs: Any = None
    info: Any = None
    notes: dict[str, Any] = field(default_factory=dict)
    """What the user's callbacks keep about this episode."""
    rnn_state: np.ndarray | None = None
    """What a recurrent policy remembers of this episode."""
    agent: Any = None
    """The agent's id, or None for a whole copy."""
    action_history: list[Any] = field(default_factory=list)
    """This episode's actions, up to `MAX_ACTION_HISTORY`."""
    previous_seed: int | None = None
    previous_action_history: list[Any] = field(default_factory=list)
    trace: WrapperTrace | None = None
    """What follows a whole copy's wrappers while its decisions are watched."""
    final_mask: np.ndarray | None = None
    """With `keeps_final_masks`: the flat mask where its latest episode was truncated, if any."""

    def begin_episode(self, seed: int | None) -> None:
        self.previous_seed = self.seed
        self.previous_action_history = self.action_history
        self.seed = seed
        self.action_history = []
        self.length = 0
        self.total_reward = 0.0
        self.notes = {}
        self.rnn_state = None

    @property
    def whole(self) -> "Slot":
        """The slot of the whole copy, which has the episode's seed and length."""
        return self

    @property
    def place(self) -> EpisodePlace:
        """Where the slot is now, for an error."""
        return EpisodePlace.of(self.index, self.steps, self.length, self.seed)


class DecisionBatch(NamedTuple):
    """The slots that must decide now, a row for each. The arrays are valid until the next step."""

    slots: np.ndarray
    """Positions in `ObsReader.slots`."""
    features: np.ndarray
    masks: np.ndarray
    """Flat masks, or a batch of listed ones, which `as_flat` converts."""


class Reading(NamedTuple):
    """One slot's decision, in arrays of its own."""

    features: np.ndarray
    mask: np.ndarray


class ObsReader(ABC):
    """A set of slots whose observations are all read by one spec, into rows that it reuses."""

    spec: PolicySpec
    slots: list[Any]
    is_watched = False
    """Whether `watch` has been called."""
    keeps_final_masks = False
    """Whether to read what was legal where an episode is truncated. The owner may set it."""
    _watch: FirstStepsWatch | None = None
    """None once the first decisions are past."""

    @abstractmethod
    def decisions(self) -> DecisionBatch:
        """Return the decisions that are due."""

    @abstractmethod
    def _attribute_of(self, slot: Any, name: str) -> Any:
        """Return an attribute of the slot's environment, or its result if it is a method."""

    @abstractmethod
    def _action_space_of(self, slot: Any) -> Space | None:
        """Return the slot's action space as it is now, or None if that is out of reach."""

    @abstractmethod
    def _trace_of(self, slot: Any) -> tuple[WrapperTrace, Who]:
        """Return the trace that is to follow the slot's next step, and who the slot is in it."""

    def watch(
        self, spec: PolicySpec, first_reset: FirstReset, report: Callable[[Doubt], None]
    ) -> FirstStepsWatch:
        """Look for likely mistakes in the first decisions from now on, and `report` them."""
        self.is_watched = True
        self._report = report  # type: ignore[method-assign, assignment]
        self._watch = FirstStepsWatch(spec, first_reset, report)
        return self._watch

    @property
    def is_being_watched(self) -> bool:
        return self._watch is not None

    def show_to_watch(self, slot: Slot, features: np.ndarray, flat_mask: np.ndarray) -> None:
        """Let the watch, if there still is one, see a decision that has been read."""
        watch = self._watch
        if watch is None:
            return
        trace, who = self._trace_of(slot)
        watch.see_decision(slot, features, flat_mask, trace.innermost_obs.pop(who, None))
        if watch.is_over:
            self._end_watch()
        else:
            trace.expect(who, watch)

    def _end_watch(self) -> None:
        self._watch = None
        for slot in self.slots:
            slot.trace = None

    def _report(self, doubt: Doubt) -> None:
        """Warn of a doubt, where no `watch` has named another receiver."""
        warn_of(doubt)

    def read_again(self, slots: list[Any]) -> dict[Slot, list[Reading]]:
        """Return each slot's decision as it reads now, from each place that gives its mask."""
        readings: dict[Slot, list[Reading]] = {slot: [] for slot in slots}
        for spec in (self.spec, *self._twin_specs):
            room = self.spec.allocate_for_sampling(len(slots))
            for slot, features, flat_mask in zip(slots, *room, strict=True):
                try:
                    env_mask = self._env_mask(slot, spec.source)
                    features = spec.read(slot.obs, slot.info, features, flat_mask, env_mask)
                    self._keep_in_action_space(slot, flat_mask)
                except MaskRLError as error:
                    raise error._at(slot.place) from None
                readings[slot].append(Reading(features, flat_mask))
        return readings

    def write_row(self, row: int, reading: Reading) -> None:
        self._rows.masks[row] = reading.mask
        self._write_features(row, reading.features)

    def _write_features(self, rows: int | slice, values: np.ndarray) -> None:
        """Write rows of features. If sets have outgrown the room, all rows move."""
        features = put(self._rows.features, rows, values)
        if features is not self._rows.features:
            self._set_rows(features, self._rows.masks)

    def _set_spec(self, spec: PolicySpec) -> None:
        self.spec = spec
        self._twin_specs = [spec.with_mask_source(twin) for twin in spec.source.twins]
        self._observation_count = 0
        self._expects_no_mask = spec.source.place == "absent" and spec.actions.width > 0
        self._space_guard: ActionSpaceGuard | None = None
        self._until_space_check = 1

    def _allocate_rows(self, count: int) -> None:
        self._set_rows(*self.spec.allocate_for_sampling(count))

    def _set_rows(self, features: np.ndarray, flat_mask: np.ndarray) -> None:
        self._rows = DecisionBatch(np.arange(len(features)), features, flat_mask)
        self._row_readers = [
            reader_into(self.spec, *room) for room in zip(features, flat_mask, strict=True)
        ]

    def _observe(self, slot: Slot, obs: Any, info: Any, row: int) -> None:
        """Read an observation and its mask into `row`, as the slot's next decision."""
        slot.obs = obs
        slot.info = info
        try:
            source = self.spec.source
            env_mask = self._env_mask(slot, source) if source.place == "env" else None
            longer_row = self._row_readers[row](obs, info, env_mask)
            if longer_row is not None:
                self._write_features(row, longer_row)
            if self._twin_specs:
                self._compare_twins(slot, row)
            if self._expects_no_mask and info:
                _refuse_late_mask(info)
        except MaskRLError as error:
            raise error._at(slot.place) from None
        except Exception as error:
            if self.spec.source.function is not None:
                note_raised_by(error, "the mask function", slot.place)
            raise
        self._until_space_check -= 1
        if not self._until_space_check:
            self._until_space_check = self._keep_in_action_space(slot, self._rows.masks[row])
        if self._watch is not None:
            self.show_to_watch(slot, self._rows.features[row], self._rows.masks[row])

    def _keep_in_action_space(self, slot: Slot, flat_mask: np.ndarray) -> int:
        """Narrow a mask to the current action space. Returns when to do so next; 0 for never."""
        space = self._action_space_of(slot)
        if space is None:
            return 0
        if self._space_guard is None:
            declared = getattr(type(unwrapped(slot.env)), "action_space", None)
            self._space_guard = ActionSpaceGuard(self.spec.actions, isinstance(declared, property))
        if self._space_guard.has_changed and not self.spec.source.masked:
            # No mask has overwritten what was ruled out last time.
            as_editable(flat_mask, self.spec.actions).fill(1)
            (spare_features,), _ = self.spec.allocate(1)
            self.spec.read(slot.obs, slot.info, spare_features, flat_mask)
        return self._space_guard.narrow(slot.index, space, flat_mask, self._report)

    def _final_features(self, slot: Slot, obs: Any, info: Any, env_mask: Any = None) -> np.ndarray:
        """Return the features to bootstrap from. `env_mask` is one read before an autoreset."""
        (features,), (flat_mask,) = self.spec.allocate_for_sampling(1)
        try:
            if not self.spec.features_need_mask:
                return self.spec.read_without_mask(obs, features)
            try:
                if env_mask is None:
                    env_mask = self._env_mask(slot, self.spec.source)
                return self.spec.read(obs, info, features, flat_mask, env_mask, is_decision=False)
            except MaskError:  # An episode's end needs no mask, if sets or Q-learning do without.
                sets = self.spec.sets
                needs_mask = sets is None or self.spec.mask_copy or sets.exist_by_mask
                if needs_mask and not (self.keeps_final_masks and self.spec.mask_copy):
                    raise
                flat_mask.fill(1)
                self.spec.features.write(obs, features)
                return self.spec.write_after_mask(obs, flat_mask, features, mask_name=None)
        except MaskRLError as error:
            raise error._at(slot.place) from None

    def _read_final_mask(self, slot: Slot, obs: Any, info: Any) -> np.ndarray | None:
        """Return the flat mask of a truncated episode's last observation, if it has a valid one.

        No action is asked for there, so an environment need not be able to give any.
        """
        (features,), flat_masks = self.spec.allocate(1)
        with suppress(Exception):
            env_mask = self._env_mask(slot, self.spec.source)
            self.spec.read(obs, info, features, flat_masks[0], env_mask, is_decision=False)
            if not self.spec.mask_validator.invalid_rows(flat_masks):
                return flat_masks[0]
        return None

    def _env_mask(self, slot: Slot, source: MaskSource) -> Any:
        """Return the mask if its source is an attribute of the environment, or else None."""
        if source.place != "env":
            return None
        try:
            mask = self._attribute_of(slot, str(source.keys[0]))
        except MaskRLError:
            raise
        except Exception as error:
            note_raised_by(error, source.name, slot.place)
            raise
        if mask is None:
            raise MaskError(f"{source.name} gave None. Give a mask for every decision.")
        return mask

    def _compare_twins(self, slot: Slot, row: int) -> None:
        """Check that the environment's other masks still agree with the one in use.

        First states often allow everything, so masks that agreed then may still differ.
        """
        self._observation_count += 1
        count = self._observation_count
        if count > _TWINS_ALWAYS_COMPARED and count % _TWINS_COMPARED_EVERY != 0:
            return
        (features,), (flat_mask,) = self.spec.allocate(1)
        for twin in self._twin_specs:
            twin.read(slot.obs, slot.info, features, flat_mask, self._env_mask(slot, twin.source))
            if not np.array_equal(flat_mask, self._rows.masks[row], equal_nan=True):
                raise masks_differ([self.spec.source, twin.source])


def seeded_reset(slot: Slot, seed: int) -> Any:
    """Start an episode in the slot's environment. Returns what its `reset` does."""
    slot.begin_episode(seed)
    try:
        if slot.trace is None:
            return reset(slot.env, seed)
        with slot.trace.resetting():
            return reset(slot.env, seed)
    except Exception as error:
        if isinstance(error, TypeError) and is_reset_signature_error(error, layers(slot.env)):
            raise EnvError(
                f"{error}. Define it as reset(self, *, seed=None, options=None), or take its "
                "wrappers off."
            )._at(slot.place) from error
        note_raised_by(error, "reset", slot.place)
        raise


def copy_action(action: Any) -> Any:
    """Return a copy for the history, since `step` may change what it is given."""
    if type(action) is int:
        return action
    if isinstance(action, dict):
        return {key: copy_action(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(copy_action, action))
    return action.copy() if isinstance(action, np.ndarray) else action


def read_attribute(holder: Any, name: str) -> Any:
    """Return an attribute, or its result if it is a method."""
    value = getattr(holder, name)
    return value() if callable(value) else value


def checked_reward(reward: Any) -> float:
    """Return the reward as a float, refusing all but one number that is finite in float32."""
    if not isinstance(reward, float | int | np.floating | np.integer):
        array = numeric(reward)
        if array is None or array.size != 1:
            raise EnvError(f"the reward is {describe(reward)}. Return one number.")
        reward = array.item()
    reward = float(reward)
    if -MAX_REWARD < reward < MAX_REWARD:
        return reward
    # `check_env` tells these two apart by the line that raises.
    if math.isnan(reward):
        raise NonFiniteError(f"the reward is NaN. {_REWARD_REMEDY}")
    raise NonFiniteError(f"the reward is {reward} (not finite in float32). {_REWARD_REMEDY}")


def _refuse_late_mask(info: Mapping[str, Any]) -> None:
    for key in _LATE_MASK_KEYS:
        if key in info:
            raise MaskError(
                f'info["{key}"] appeared, but the first reset gave none, so no mask is in use. '
                'Return it from reset too, or pass mask="none" to ignore it.'
            )
