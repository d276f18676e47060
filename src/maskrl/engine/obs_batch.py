"""`ObsBatch`: decisions that have been read, and what is legal along given actions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.errors import Locate, MaskRLError
from maskrl.kernels.legal_sets import find_forced
from maskrl.spec.constraints.decoding import DecodingState
from maskrl.spec.masks.lists import as_flat, is_single_action
from maskrl.spec.spec import PolicySpec

RNNStates = np.ndarray | None
"""A recurrent policy's state, a row for each decision. None at the start of an episode."""


class IllegalAction(Exception):
    """A given action is not legal. The caller knows what that means for the user."""

    def __init__(self, row: int, part: int) -> None:
        super().__init__(row, part)
        self.row = row
        self.part = part


class LegalActions(NamedTuple):
    """Given actions that have been found legal, ready to be scored."""

    legal: LegalSets
    """What each part was chosen from."""
    discrete: np.ndarray
    continuous: np.ndarray
    """The actions, with a placeholder for each parameter that does not apply."""
    is_used: np.ndarray
    """(decisions, continuous parts): False for those placeholders."""


@dataclass(slots=True)
class ObsBatch:
    """A batch of decisions as `spec` has read them, with their values not yet checked."""

    spec: PolicySpec
    features: np.ndarray
    masks: np.ndarray
    """Flat masks, or a batch of listed ones."""
    observations: Sequence[Any]
    """The observations as the environment gave them, for rule functions."""
    repair: Callable[[np.ndarray], None]
    """Fills an empty row of `flat_mask` in place, or raises what is wrong with it."""
    locate: Locate
    rnn_states: RNNStates = None

    @property
    def flat_mask(self) -> np.ndarray:
        """The masks, which from now on are flat."""
        self.masks = as_flat(self.masks, self.spec.actions)
        return self.masks

    def take(self, rows: list[int] | slice) -> "ObsBatch":
        """Make a batch of these rows alone."""
        numbers = range(len(self.features))[rows] if isinstance(rows, slice) else rows
        return replace(
            self,
            features=self.features[rows],
            masks=self.masks[rows],
            observations=[self.observations[row] for row in numbers] if self.observations else (),
            locate=lambda row: self.locate(numbers[row]),
            rnn_states=None if self.rnn_states is None else self.rnn_states[rows],
        )

    def unforced_rows(self) -> np.ndarray | None:
        """Return the rows whose masks leave a choice, or None if all do."""
        actions = self.spec.actions
        if actions.continuous_count:
            return None
        if self.masks.dtype.hasobject:
            flags = [is_single_action(mask, actions) for mask in self.masks[:, 0]]
            return np.flatnonzero(np.logical_not(flags)) if any(flags) else None
        is_forced = np.empty(len(self.masks), bool)
        forced = find_forced(self.masks, self.spec.joint.deciding_segments, is_forced)
        return np.flatnonzero(~is_forced) if forced else None

    def repair_masks(self) -> int:
        """Fill the masks that are empty, or raise what is wrong. Returns how many were filled."""
        invalid_rows = self.spec.mask_validator.invalid_rows(self.flat_mask)
        for row in invalid_rows:
            try:
                self.repair(self.flat_mask[row])
            except MaskRLError as error:
                raise error._at(self.locate(row)) from None
            if self.spec.sets is not None:
                self.spec.sets.keep_existing(self.features[row], self.flat_mask[row])
        return len(invalid_rows)

    def decoding(self) -> tuple[DecodingState, int]:
        """Begin to pick these actions one part at a time. Also counts the masks repaired."""
        spec = self.spec
        empty_masks = self.repair_masks()
        decoding = DecodingState(
            spec.actions,
            spec.order,
            spec.constraints,
            self.features,
            self.flat_mask,
            self.observations,
            self.locate,
        )
        return decoding, empty_masks

    def follow(
        self, discrete: np.ndarray, continuous: np.ndarray, legal: LegalSets | None = None
    ) -> LegalActions:
        """Apply masks and rules along given actions, which must be in the action space.

        What each part was chosen from is appended to `legal`, or to a new store.

        Raises:
            IllegalAction: For the first that is found not to be legal.
        """
        actions = self.spec.actions
        if legal is None:
            legal = LegalSets(actions, len(self.features))
        if self.spec.constraints:
            decoding, _ = self.decoding()
            fault = decoding.follow_all(discrete, continuous)
            if fault is not None:
                raise IllegalAction(*fault)
            legal.append_decoded(decoding)
            is_used = ~decoding.unused[:, actions.discrete_count :]
            return LegalActions(legal, decoding.discrete, decoding.continuous, is_used)

        legal.append(self.flat_mask, self.repair, self.locate)
        is_allowed = np.take_along_axis(self.flat_mask, actions.offsets[:-1] + discrete, 1)
        if not is_allowed.all():
            raise IllegalAction(*np.argwhere(is_allowed == 0)[0].tolist())
        return LegalActions(legal, discrete, continuous, np.ones(continuous.shape, bool))
