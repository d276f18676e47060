"""Sampling by the decoding kernel: its room, its masks, and rule functions between its stages."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from maskrl.engine import numba_rules
from maskrl.engine.base import ActionSample
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.numba_heads import DecoderHead, LinearHead
from maskrl.engine.numba_trunk import TrunkPass
from maskrl.engine.obs_batch import ObsBatch
from maskrl.engine.scratch import Scratch
from maskrl.kernels import decoding, option_lists
from maskrl.kernels.masked_head import NO_NOISE
from maskrl.kernels.ready_rules import Picks
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.spec.constraints.decoding import DecodingState
from maskrl.spec.masks.lists import are_all_listed
from maskrl.spec.spec import PolicySpec

_MAX_ROWS = 64
_MAX_OPTIONS = 2**24
"""The most decisions in one call, and the most options that they may have together. Room for all
of those is reserved, but only that for the legal ones is ever touched."""

_NO_FLAT_MASK = np.empty((0, 0), np.float32)

_decode: Callable[..., bool] = decoding.decode  # mypy cannot count unpacked arguments.


def max_rows_of(spec: PolicySpec) -> int:
    """Return how many decisions a `KernelSampler` takes at once."""
    return min(max(_MAX_OPTIONS // (spec.joint.width + 1), 1), _MAX_ROWS)


class KernelSampler:
    """All that the decoding kernel needs for one spec. It serves one thread at a time."""

    def __init__(
        self, spec: PolicySpec, network: ActorCritic, head: LinearHead | DecoderHead
    ) -> None:
        actions = spec.actions
        rows = max_rows_of(spec)
        parts = len(spec.order)
        largest = int(actions.sizes.max(initial=1))
        self._is_optional = np.isin(range(parts), list(spec.compiled_rules.optional))
        self._has_functions = any(isinstance(x, numba_rules.FUNCTIONS) for x in spec.constraints)
        self._decoder_head = head if isinstance(head, DecoderHead) else None
        self._room = Scratch()

        self._lists = option_lists.OptionLists(
            offsets=actions.offsets,
            given=np.empty((rows, actions.discrete_count, 2), np.int64),
            current=np.empty((rows, actions.discrete_count, 2), np.int64),
            pool=np.empty(2 * rows * (actions.width + parts), np.uint32),
            used=np.zeros(1, np.int64),
            marks=np.zeros(largest, bool),
        )
        unbounded = np.array([-np.inf, np.inf], np.float32)
        self._picks = Picks(
            order=np.array(spec.order, np.int64),
            discrete=np.zeros((rows, actions.discrete_count), np.int64),
            continuous=np.zeros((rows, actions.continuous_count), np.float32),
            bounds=np.tile(unbounded, (rows, actions.continuous_count, 1)),
            unused=np.zeros((rows, parts), bool),
            settled=np.zeros((rows, parts), bool),
            log_probs=np.zeros(rows, np.float32),
        )
        last_layers = decoding.Head(
            *head.last_layers(actions),
            log_std=network.log_std.detach().numpy(),
            is_squashed=actions.squashed,
            extras=np.array(network.extras, np.int64),
            room=np.empty((2, largest), np.float32),
        )
        decoder = (
            head.with_room(self._room, 1, rows) if isinstance(head, DecoderHead) else [None] * 2
        )
        joint = numba_rules.joint_masks_of(spec, rows)
        rules = numba_rules.rules_of(spec, rows)
        self._arguments = last_layers, self._lists, self._picks, *decoder, joint, rules
        self._stage_count = 2 * parts

    def sample(
        self, obs: ObsBatch, trunk: TrunkPass, noise: ndarray | None, legal: LegalSets | None
    ) -> ActionSample | None:
        """Pick an action for each decision. Returns None if the reference has a fault to name."""
        pointer = self._decoder_head and self._decoder_head.pointer(trunk.candidates, self._room)
        empty_masks = 0
        if not self._run(obs, trunk.hidden, pointer, noise):
            empty_masks = obs.repair_masks()
            if not (empty_masks and self._run(obs, trunk.hidden, pointer, noise)):
                return None

        picks = self._picks
        rows = len(obs.features)
        if legal is not None:
            legal.append_lists(self._lists, picks.bounds[:rows])
        return ActionSample(
            picks.discrete[:rows].copy(),
            picks.continuous[:rows].copy(),
            picks.log_probs[:rows].copy(),
            empty_masks=empty_masks,
        )

    def _run(self, obs: ObsBatch, hidden: ndarray, pointer: Any, noise: ndarray | None) -> bool:
        """Read the masks, and run all stages. Returns whether all went well."""
        if are_all_listed(obs.masks):
            listed = obs.masks[:, 0]
            counts = np.array([len(columns) for columns in listed], np.int64)
            option_lists.read_columns(np.concatenate(listed), counts, self._lists)
            flat_mask = _NO_FLAT_MASK
        else:
            flat_mask = obs.flat_mask
            if not option_lists.read_flags(flat_mask, self._is_optional, self._lists):
                return False

        noise = NO_NOISE if noise is None else noise
        arguments = *self._arguments, pointer, obs.features, flat_mask, hidden, noise
        if not self._has_functions:
            return _decode(*arguments, decoding.NO_FLAGS, 0, self._stage_count)
        return self._run_with_functions(obs, arguments)

    @with_torch_defaults
    @torch.no_grad()
    def _run_with_functions(self, obs: ObsBatch, arguments: tuple[Any, ...]) -> bool:
        if not _decode(*arguments, decoding.NO_FLAGS, 0, 1):
            return False
        state = _FunctionState(obs, self._picks)
        for stage in range(1, self._stage_count, 2):
            end = min(stage + 2, self._stage_count)
            if not _decode(*arguments, state.ask_functions(stage // 2), stage, end):
                return False
        return True


class _FunctionState(DecodingState):
    """What rule functions see of the kernel's decoding. Their flags are handed on to it."""

    def __init__(self, obs: ObsBatch, picks: Picks) -> None:
        spec = obs.spec
        size = self.size = len(obs.features)
        self.actions = spec.actions
        self.order = spec.order
        self.locate = obs.locate
        self.features = obs.features
        self.observations = obs.observations
        self.discrete = picks.discrete[:size]
        self.continuous = picks.continuous[:size]
        self.bounds = picks.bounds[:size]
        self.settled = picks.settled[:size]
        self.picked_count = 0
        self._allowed = decoding.NO_FLAGS
        functions = [x for x in spec.constraints if isinstance(x, numba_rules.FUNCTIONS)]
        self._narrows = [function.start(self) for function in functions]

    def options(self, part: int) -> ndarray:
        if self._allowed is decoding.NO_FLAGS:
            self._allowed = np.ones((self.size, self.actions.sizes[part]), bool)
        return self._allowed

    def ask_functions(self, position: int) -> ndarray:
        """Return the flags that the functions leave for the part at a position."""
        self.picked_count = position
        self._allowed = decoding.NO_FLAGS
        for narrow in self._narrows:
            narrow(self.order[position])
        return self._allowed
