"""`Rollout`: the decisions that one policy learns from, whether collected or logged."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import RNNStates
from maskrl.errors import Locate, nowhere
from maskrl.spec import rows
from maskrl.spec.spec import PolicySpec


class Values(NamedTuple):
    """A critic's predictions for a rollout."""

    decisions: np.ndarray
    bootstrap: np.ndarray
    """One for each row of `bootstrap_features`."""


@dataclass(kw_only=True)
class Rollout:
    """One policy's decisions in the order they were made, a row each."""

    slots: np.ndarray
    """Which copy of the environment, or which agent, decided. One slot's rows are in sequence."""
    features: np.ndarray
    """The observations without their masks, not yet normalised."""
    legal: LegalSets
    discrete: np.ndarray
    continuous: np.ndarray
    """The actions, as `ActionSpec` encodes them."""
    log_probs: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    """Whether the episode ended with this decision, by termination or by truncation."""
    bootstrap_rows: np.ndarray
    """The decisions after which a trajectory stops without terminating: by truncation, or because
    the rollout is full."""
    bootstrap_features: np.ndarray
    """What was observed after each of those."""
    durations: np.ndarray | None = None
    """With `duration=`: the time from each decision to its slot's next."""
    costs: np.ndarray | None = None
    """With `limits=`: what each decision has added to each limited value, (rows, limits)."""
    empty_masks: int = 0
    locate: Locate = nowhere
    """Names a row's place in a log. Collected rows have none."""

    # With memory: the recurrent state before each decision, and before each bootstrap observation.
    rnn_states: RNNStates = None
    bootstrap_rnn_states: RNNStates = None

    # For a replay buffer: whole flat masks, as `pack_masks` gives them.
    masks: np.ndarray | None = None
    bootstrap_masks: np.ndarray | None = None
    """All zero where nothing is known to be legal."""
    is_bootstrap_known: np.ndarray | None = None
    """In a log: False where it lacks that observation, and the step's own stands in."""

    search: np.ndarray | None = None
    """For AlphaZero: each decision's `SearchRecord`."""

    # For a central critic: what it sees beside the features, with the agent's number last.
    global_states: np.ndarray | None = None
    bootstrap_global_states: np.ndarray | None = None
    central_values: Values | None = None
    """What that critic has made of them."""

    def __len__(self) -> int:
        return len(self.slots)

    def discounts(self, gamma: float) -> np.ndarray:
        """Return what all that follows each decision is multiplied by."""
        return np.full(len(self), gamma) if self.durations is None else gamma**self.durations

    @classmethod
    def concatenate(cls, rollouts: Sequence["Rollout"]) -> "Rollout":
        """Join rollouts end to end. No two may have a slot in common."""
        arrays = {
            name: _join(name, [getattr(rollout, name) for rollout in rollouts])
            for name, value in vars(rollouts[0]).items()
            if isinstance(value, np.ndarray)
        }
        first_rows = np.cumsum([0, *map(len, rollouts[:-1])])
        bootstrap_counts = [len(rollout.bootstrap_rows) for rollout in rollouts]
        arrays["bootstrap_rows"] += np.repeat(first_rows, bootstrap_counts)
        return replace(
            rollouts[0],
            legal=LegalSets.concatenate([rollout.legal for rollout in rollouts]),
            empty_masks=sum(rollout.empty_masks for rollout in rollouts),
            **arrays,  # type: ignore[arg-type]
        )


def pack_masks(flat_masks: np.ndarray) -> np.ndarray:
    """Return flat masks with a bit for each entry."""
    return np.packbits(flat_masks != 0, axis=-1)


def packed_if_sound(spec: PolicySpec, flat_masks: np.ndarray) -> np.ndarray:
    """Pack masks that have not been checked yet. One that is empty or malformed becomes zeros."""
    packed = pack_masks(flat_masks)
    packed[spec.mask_validator.invalid_rows(flat_masks)] = 0
    return packed


def stack_masks(masks: Collection[np.ndarray | None], like: np.ndarray) -> np.ndarray:
    """Make one array of single packed masks, with zeros for each None."""
    stacked = np.zeros((len(masks), like.shape[1]), np.uint8)
    for row, mask in zip(stacked, masks, strict=True):
        if mask is not None:
            row[:] = mask
    return stacked


def _join(name: str, arrays: list[np.ndarray]) -> np.ndarray:
    has_sets = name in ("features", "bootstrap_features")
    return rows.concatenate(arrays) if has_sets else np.concatenate(arrays)
