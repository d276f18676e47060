"""Reads what a seat is shown into rows, and says where when that fails."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from maskrl.envs.gym_compat import reset
from maskrl.envs.mask_detection import masks_differ
from maskrl.errors import EnvError, MaskError, MaskRLError, NonFiniteError
from maskrl.spec.fast_read import reader_into
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.spaces import describe, numeric
from maskrl.spec.spec import PolicySpec

MAX_ACTION_HISTORY = 100_000


@dataclass(slots=True, eq=False)
class Slot:
    """Whoever makes one sequence of decisions: a copy of the environment, or an agent in one."""

    index: int
    env: Any
    steps: int = 0
    length: int = 0
    total_reward: float = 0.0
    seed: int | None = None
    obs: Any = None
    info: Any = None
    notes: dict[str, Any] = field(default_factory=dict)
    rnn_state: np.ndarray | None = None
    """What a recurrent policy remembers of this episode."""
    agent: Any = None
    action_history: list[Any] = field(default_factory=list)
    """This episode's actions, up to `MAX_ACTION_HISTORY`."""
    before: tuple[int | None, list[Any]] = (None, [])
    """The seed and trail of the episode before."""

    def begin(self, seed: int | None) -> None:
        self.before, self.action_history = (self.seed, self.action_history), []
        self.seed, self.length, self.total_reward, self.notes = seed, 0, 0.0, {}
        self.rnn_state = None

    @property
    def place(self) -> str:
        episode = "its episode" if self.seed is None else f"the episode with seed {self.seed}"
        within = f"step {self.length} of" if self.length else "the reset of"
        return f"environment {self.index}, step {self.steps} ({within} {episode})"


class DecisionBatch(NamedTuple):
    """Who must decide now. The arrays have a row for each and are valid until the next step."""

    slots: np.ndarray
    features: np.ndarray
    flat_mask: np.ndarray


class ObsReader(ABC):
    """Seats that are all read by one spec. `DecisionBatch.slots` are positions in `slots`."""

    spec: PolicySpec
    slots: list[Any]

    @abstractmethod
    def decisions(self) -> DecisionBatch: ...

    @abstractmethod
    def _attribute_of(self, slot: Any, name: str) -> Any:
        """An attribute of the seat's environment, or its method's result."""

    def _bind(self, spec: PolicySpec) -> None:
        self.spec, self._observed = spec, 0
        self._twins = [spec.with_mask_source(twin) for twin in spec.source.twins]
        self._expects_none = spec.source.place == "absent" and spec.actions.width > 0

    def _make_room(self, count: int) -> None:
        self._all = DecisionBatch(np.arange(count), *self.spec.allocate(count))
        rows = zip(self._all.features, self._all.flat_mask, strict=True)
        self._reads = [reader_into(self.spec, *row) for row in rows]

    def _observe(self, slot: Slot, obs: Any, info: Any, row: int) -> None:
        """Make this the seat's next decision."""
        slot.obs, slot.info = obs, info
        try:
            source = self.spec.source
            from_env = self._from_env(slot, source) if source.place == "env" else None
            self._reads[row](obs, info, from_env)
            if self._twins:
                self._compare_twins(slot, row)
            if self._expects_none and info:
                _refuse_late_mask(info)
        except MaskRLError as error:
            raise error._at(slot.place) from None
        except Exception as error:
            if self.spec.source.function is not None:
                error.add_note(f"maskrl: raised by the mask function in {slot.place}.")
            raise

    def _final_features(self, slot: Slot, obs: Any, info: Any, from_env: Any = None) -> np.ndarray:
        """What to bootstrap from. `from_env` is a mask that was read before a reset."""
        (final,), (flat_mask,) = self.spec.allocate(1)
        try:
            if self.spec.features_need_mask:
                if from_env is None:
                    from_env = self._from_env(slot, self.spec.source)
                self.spec.read(obs, info, final, flat_mask, from_env)
            else:
                self.spec.features.write(obs, final)
        except MaskRLError as error:
            raise error._at(slot.place) from None
        return final

    def _from_env(self, slot: Slot, source: MaskSource) -> Any:
        """The mask if it is in the environment, else None."""
        if source.place != "env":
            return None
        try:
            mask = self._attribute_of(slot, str(source.keys[0]))
        except Exception as error:
            if not isinstance(error, MaskRLError):
                error.add_note(f"maskrl: raised by {source.name} in {slot.place}.")
            raise
        if mask is None:
            raise MaskError(f"{source.name} gave None. Give a mask for every decision.")
        return mask

    def _compare_twins(self, slot: Slot, row: int) -> None:
        """First states often allow everything, so masks that agreed then may still differ."""
        self._observed += 1
        if self._observed > 2048 and self._observed % 61:
            return
        (features,), (flat_mask,) = self.spec.allocate(1)
        for twin in self._twins:
            twin.read(slot.obs, slot.info, features, flat_mask, self._from_env(slot, twin.source))
            if not np.array_equal(flat_mask, self._all.flat_mask[row], equal_nan=True):
                raise masks_differ([self.spec.source, twin.source])


def seeded_reset(slot: Slot, seed: int) -> Any:
    """Start an episode in the seat's environment. Returns what its `reset` does."""
    slot.begin(seed)
    try:
        return reset(slot.env, seed)
    except Exception as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
            raise EnvError(
                f"{error}. Define it as reset(self, *, seed=None, options=None), or take its "
                "wrappers off."
            )._at(slot.place) from error
        error.add_note(f"maskrl: raised by reset in {slot.place}.")
        raise


def kept(action: Any) -> Any:
    """A copy, since `step` may change what it is given."""
    if type(action) is int:
        return action
    if isinstance(action, dict):
        return {key: kept(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(kept, action))
    return action.copy() if isinstance(action, np.ndarray) else action


def read_attribute(holder: Any, name: str) -> Any:
    value = getattr(holder, name)
    return value() if callable(value) else value


def checked_reward(reward: Any) -> float:
    if not isinstance(reward, float | int | np.floating | np.integer):
        array = numeric(reward)
        if array is None or array.size != 1:
            raise EnvError(f"the reward is {describe(reward)}. Return one number.")
        reward = array.item()
    if not -3e38 < (reward := float(reward)) < 3e38:
        shown = "NaN" if math.isnan(reward) else f"{reward} (not finite in float32)"
        raise NonFiniteError(
            f"the reward is {shown}. Look for a division by zero or an overflow where the "
            "environment computes it."
        )
    return reward


def _refuse_late_mask(info: Mapping[str, Any]) -> None:
    for name in (*STANDARD_NAMES, "legal_actions", "valid_actions", "legal_moves"):
        if name in info:
            raise MaskError(
                f'info["{name}"] appeared, but the first reset gave none, so no mask is in use. '
                'Return it from reset too, or pass mask="none" to ignore it.'
            )
