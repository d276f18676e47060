"""`ReplayBuffer`: transitions for Q-learning, each with the whole mask of its next state."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from maskrl.buffers.rollout import Rollout, pack_masks
from maskrl.engine.legal_sets import LegalSets
from maskrl.errors import nowhere
from maskrl.policy.checkpoint import StateDict
from maskrl.spec import rows as feature_rows
from maskrl.spec.actions import ActionSpec
from maskrl.spec.spec import PolicySpec

MOST_SAVED_BYTES = 2**26
"""How much of a buffer a checkpoint holds: its newest states."""
_MOST_FEATURE_BYTES = 2**30
_TERMINAL = -1
"""What follows a decision that terminates its episode."""
_UNKNOWN = -2
"""What follows the last step of a log that stops without its next observation."""
_MAX_DENSE = 2**22
"""The most entries of flat masks that are unpacked at once."""
_SPARE = 1.125
"""The oldest states leave once there are this many times too many, so that moving is rare."""


class States(NamedTuple):
    """Some observations, as the engine reads them."""

    features: np.ndarray
    flat_mask: np.ndarray
    """Zeros where nothing is known to be legal."""


class Transitions(NamedTuple):
    """Some decisions, and what came of each within a few steps."""

    states: States
    discrete: np.ndarray
    rewards: np.ndarray
    """The discounted sum over those steps."""
    discounts: np.ndarray
    """What the next state's value is multiplied by. 0 after termination."""
    next_states: States
    is_known: np.ndarray
    """False where a log does not say what followed."""


class MaskStore:
    """Flat masks as `LegalSets` keeps them, so that their memory follows the legal actions."""

    def __init__(self, width: int) -> None:
        self.width = width
        # A set must not be empty and a mask may be, so each gets one more entry that is always on.
        self._sets = LegalSets(ActionSpec(spaces.Discrete(width + 1)), 0)

    @property
    def block_rows(self) -> int:
        """How many masks may be asked for at once."""
        return max(_MAX_DENSE // self.width, 1)

    @property
    def nbytes(self) -> int:
        return self._sets.words.nbytes + self._sets.starts.nbytes + self._sets.counts.nbytes

    def append(self, packed_masks: np.ndarray) -> None:
        needed = self._sets.rows + len(packed_masks)
        if needed > len(self._sets.counts):
            self._sets.reserve(needed + needed // 2)
        for first in range(0, len(packed_masks), self.block_rows):
            block = packed_masks[first : first + self.block_rows]
            flags = np.unpackbits(block, 1, self.width + 1).astype(np.float32)
            flags[:, -1] = 1
            self._sets.append(flags, lambda row: None, nowhere)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self._sets.dense(rows)[:, :-1].astype(np.float32)

    def packed(self, rows: np.ndarray) -> np.ndarray:
        blocks = np.array_split(rows, len(rows) // self.block_rows + 1)
        return np.concatenate([pack_masks(self._sets.dense(x)[:, :-1]) for x in blocks])

    def keep(self, rows: np.ndarray) -> None:
        self._sets = self._sets.take(rows)

    def truncate(self, size: int) -> None:
        self._sets.rows = size


def default_capacity(spec: PolicySpec, most: int) -> int:
    return min(most, _MOST_FEATURE_BYTES // (4 * spec.width + 1))


class ReplayBuffer:
    """The latest states of one policy's trajectories, each linked to the one after it.

    A state is stored once. It is a decision, or what a trajectory stopped at without terminating.
    Links point forward, so the oldest states can leave at any time.
    """

    def __init__(self, spec: PolicySpec, capacity: int, target_columns: int = 0) -> None:
        """With `target_columns`, each decision is stored with so many numbers to learn."""
        self.size = 0
        self.masks = MaskStore(spec.mask_parser.width)
        self._capacity = capacity
        self._columns: dict[str, np.ndarray] = {
            "features": np.empty((0, spec.width), np.float32),
            "discrete": np.empty((0, spec.actions.discrete_count), np.int64),
            "rewards": np.empty(0, np.float32),
            "durations": np.empty(0, np.float32),
            "following": np.empty(0, np.int64),
            "is_decision": np.empty(0, bool),
            "is_greedy": np.empty(0, bool),
        }
        if target_columns:
            self._columns["targets"] = np.empty((0, target_columns), np.float32)

    @classmethod
    def of(cls, spec: PolicySpec, rollout: Rollout) -> "ReplayBuffer":
        """Make a buffer in which the rollout's decisions have the rows that they have there."""
        buffer = cls(spec, len(rollout))
        buffer.add(rollout)
        return buffer

    def add(self, rollout: Rollout, targets: np.ndarray | None = None) -> None:
        """Append a rollout that has its masks: first its decisions, then where they stop short."""
        assert rollout.masks is not None and rollout.bootstrap_masks is not None
        count = len(rollout)
        stops = len(rollout.bootstrap_rows)
        following = np.empty(count, np.int64)
        by_slot = np.argsort(rollout.slots, kind="stable")
        following[by_slot] = self.size + np.roll(by_slot, -1)
        following[rollout.dones] = _TERMINAL
        following[rollout.bootstrap_rows] = self.size + count + np.arange(stops)
        if rollout.is_bootstrap_known is not None:
            following[rollout.bootstrap_rows[~rollout.is_bootstrap_known]] = _UNKNOWN

        decisions = {
            "discrete": rollout.discrete,
            "rewards": rollout.rewards,
            "durations": 1 if rollout.durations is None else rollout.durations,
            "following": following,
            "is_decision": True,
            "is_greedy": rollout.log_probs == 0 if len(rollout.log_probs) else True,
        }
        if targets is not None:
            decisions["targets"] = targets
        end = self.size + count + stops
        self._reserve(end)
        for name, values in decisions.items():
            self._columns[name][self.size : self.size + count] = values
            self._columns[name][self.size + count : end] = 0
        features = feature_rows.concatenate([rollout.features, rollout.bootstrap_features])
        rows = slice(self.size, end)
        self._columns["features"] = feature_rows.put(self._columns["features"], rows, features)
        self.masks.append(np.concatenate([rollout.masks, rollout.bootstrap_masks]))
        self.size = end

    def sample(self, count: int, rng: np.random.Generator, newest: int | None = None) -> np.ndarray:
        """Draw the rows of so many decisions, uniformly and with replacement."""
        first = 0 if newest is None else max(self.size - newest, 0)
        rows = rng.integers(first, self.size, size=count)
        while len(misses := np.flatnonzero(~self._columns["is_decision"][rows])):
            rows[misses] = rng.integers(first, self.size, size=len(misses))
        return rows

    def transitions(self, rows: np.ndarray, gamma: float, n_step: int) -> Transitions:
        """Follow each of these decisions for up to `n_step` steps.

        It stops early at the end of what is known, and before an action that was exploration, whose
        rewards say nothing about the greedy policy.
        """
        columns = self._columns
        rewards = columns["rewards"][rows].astype(float)
        discounts = gamma ** columns["durations"][rows].astype(float)
        reached = columns["following"][rows]
        for _ in range(n_step - 1):
            goes_on = (reached >= 0) & columns["is_greedy"][reached.clip(0)]
            goes_on &= columns["following"][reached.clip(0)] != _UNKNOWN
            steps = reached[goes_on]
            rewards[goes_on] += discounts[goes_on] * columns["rewards"][steps]
            discounts[goes_on] *= gamma ** columns["durations"][steps].astype(float)
            reached[goes_on] = columns["following"][steps]

        has_next = reached >= 0
        return Transitions(
            states=self.states(rows),
            discrete=columns["discrete"].take(rows, 0),
            rewards=rewards,
            discounts=discounts * has_next,
            next_states=self.states(np.where(has_next, reached, rows)),
            is_known=reached != _UNKNOWN,
        )

    def drop_oldest(self) -> None:
        """Come back down to the capacity, if the buffer is well over it."""
        if self.size > _SPARE * self._capacity:
            kept = self._newest(self._capacity)
            for name, values in kept.items():
                self._columns[name][: self._capacity] = values
            self.masks.keep(np.arange(self.size - self._capacity, self.size))
            self.size = self._capacity

    def back_up(self) -> Callable[[], None]:
        """Make room, and return a function that undoes all that is added from now on."""
        self.drop_oldest()
        size = self.size

        def roll_back() -> None:
            self.size = size
            self.masks.truncate(size)

        return roll_back

    def state_dict(self, max_bytes: int) -> StateDict:
        """Copy the newest states, as many as fit."""
        row_bytes = sum(x[:1].nbytes for x in self._columns.values()) + self.masks.width // 8 + 1
        count = min(self.size, max_bytes // row_bytes)
        state = {name: values.copy() for name, values in self._newest(count).items()}
        masks = self.masks.packed(np.arange(self.size - count, self.size))
        return state | {"masks": masks, "mask_width": np.array(self.masks.width)}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Fill an empty buffer. It stays empty if the run goes on with other numbers of rows."""
        if state["mask_width"] != self.masks.width or not state["is_decision"].any():
            return
        self._columns = {name: state[name].copy() for name in self._columns}
        self.masks.append(state["masks"])
        self.size = len(state["masks"])

    def targets(self, rows: np.ndarray) -> np.ndarray:
        return self._columns["targets"].take(rows, 0)

    def states(self, rows: np.ndarray) -> States:
        return States(self._columns["features"].take(rows, 0), self.masks.take(rows))

    def _newest(self, count: int) -> dict[str, np.ndarray]:
        first = self.size - count
        columns = {name: column[first : self.size] for name, column in self._columns.items()}
        following = columns["following"]
        return columns | {"following": np.where(following > 0, following - first, following)}

    def _reserve(self, size: int) -> None:
        if size > len(self._columns["rewards"]):
            room = max(min(2 * size, int(_SPARE * self._capacity) + size - self.size), size)
            for name, column in self._columns.items():
                self._columns[name] = np.empty((room, *column.shape[1:]), column.dtype)
                self._columns[name][: self.size] = column[: self.size]
