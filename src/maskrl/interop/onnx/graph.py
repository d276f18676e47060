"""A policy's greedy step as one module: raw observations and masks in, actions out."""

import copy
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskrl.engine.torch_engine import is_decoded
from maskrl.interop.onnx.constraints import (
    JointMasks,
    TensorDecodingState,
    check_exportable,
    start_constraints,
    supported_options,
)
from maskrl.interop.onnx.inputs import (
    EMPTY,
    MASK,
    STATE_IN,
    STATE_OUT,
    InputSpec,
    Length,
    tensor_name,
    total_of,
)
from maskrl.interop.onnx.sets import set_inputs
from maskrl.networks.distributions import ActionDistribution, MaskedCategorical, SquashedGaussian
from maskrl.networks.items import SetBatch
from maskrl.networks.trunk import TrunkOutput
from maskrl.policy.policy import Policy
from maskrl.spec.spaces import Keys, pick
from maskrl.spec.spec import PolicySpec


class _GreedyAction(NamedTuple):
    """The greedy action of each row, in stored units, and whether it is legal."""

    discrete: Tensor
    continuous: Tensor
    is_legal: Tensor


class Graph(nn.Module):
    """The module that is traced for export: normalisation, networks, masks and the greedy action.

    A graph cannot raise. Where `Policy.act` would, it sets the output `empty_mask`, gives actions
    that are outside the space, and leaves the recurrent state as it was.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        spec = policy._model.spec
        check_exportable(spec)
        self.spec = spec
        self._picks_in_turn = is_decoded(policy._model.network, spec)
        self.network = copy.deepcopy(policy._model.network).cpu()
        self.network.requires_grad_(False).eval()
        constants = policy._model.normalizer.constants()
        self._normalization = _per_column(constants, spec)
        self.sets = set_inputs(spec, constants)
        rnn_state_size = self.network.rnn_state_size

        self.inputs = _observation_inputs(spec)
        """The inputs by name, in the order in which `forward` takes them."""
        for of_set in self.sets:
            self.inputs |= of_set.inputs()
        self.joint_axes: dict[str, list[int]] = {}
        """The name of each joint mask's input, and the parts along its axes."""
        self._add_mask_inputs()
        if rnn_state_size:
            self.inputs[STATE_IN] = InputSpec((rnn_state_size,))

        taken = {*self.inputs, EMPTY, STATE_OUT}
        names = [tensor_name(leaf.keys, "action") for leaf in spec.actions.leaves]
        self.action_names = [f"action.{name}" if name in taken else name for name in names]
        """The name of each action leaf's output."""
        self.output_names = [*self.action_names, EMPTY]
        if STATE_IN in self.inputs:
            self.output_names.append(STATE_OUT)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        feed = dict(zip(self.inputs, tensors, strict=True))
        flat_mask = self.flat_mask(feed)
        features = self._features(feed, flat_mask)
        least, most, shift, scale, clip = self._normalization
        is_valid = ((features >= least) & (features <= most)).all(1)
        is_valid = is_valid & ((flat_mask == 0) | (flat_mask == 1)).all(1)
        normalized = ((features - shift) * scale).clamp(-clip, clip)
        normalized = torch.where(is_valid[:, None], normalized, 0)
        options, joint_masks = self._masks(feed)
        sets, are_sets_valid = self._read_sets(feed, options, joint_masks)
        for is_set_valid in are_sets_valid:
            is_valid = is_valid & is_set_valid
        actor, critic = self.network.read(normalized, feed.get(STATE_IN), None, False, sets or None)

        if self._picks_in_turn:
            action = self._pick_in_turn(actor, features, options, joint_masks)
        else:
            action = self._pick_at_once(actor, features, flat_mask != 0)
        has_no_action = ~(is_valid & action.is_legal)

        outputs = [*self._action_outputs(action, has_no_action), has_no_action]
        rnn_states = self.network.next_rnn_states(actor, critic)
        if rnn_states is not None:
            outputs.append(torch.where(has_no_action[:, None], feed[STATE_IN], rnn_states))
        return tuple(outputs)

    def flat_mask(self, feed: dict[str, Tensor]) -> Tensor:
        """Join the mask inputs into flat masks. With no discrete part, they are a column of 1."""
        if self.spec.source.masked and MASK not in self.joint_axes:
            pieces = [feed[MASK].flatten(1).float()]
        else:
            rows = next(iter(feed.values())).shape[0]
            pieces = [torch.ones(rows, sum(self._sizes(feed)) if self.spec.actions.width else 1)]
        for name, axes in self.joint_axes.items():
            ascending = (1 + np.argsort(axes)).tolist()
            pieces.append(feed[name].permute(0, *ascending).flatten(1))
        return torch.cat(pieces, 1)

    def _sizes(self, feed: dict[str, Tensor]) -> list[int]:
        """Return how many options each discrete part has, with as many rows as the sets have."""
        sizes = self.spec.actions.sizes.tolist()
        for found in self.spec.picks if self.sets else ():
            for part in found.parts:
                sizes[part] = self.sets[found.set_index].table(feed).shape[1] + found.extras
        return sizes

    def _masks(self, feed: dict[str, Tensor]) -> tuple[dict[int, Tensor], JointMasks]:
        """Return the flags of each discrete part, and each joint mask by its parts."""
        sizes = self._sizes(feed)
        rows = next(iter(feed.values())).shape[0]
        options = {}
        for part, first in enumerate(list(accumulate(sizes, initial=0))[:-1]):
            if self.spec.source.masked and MASK not in self.joint_axes:
                options[part] = feed[MASK].flatten(1).narrow(1, first, sizes[part]) != 0
            else:
                options[part] = torch.ones(rows, sizes[part]) > 0
        joint_masks = {
            tuple(sorted(axes)): feed[name].permute(0, *(1 + np.argsort(axes)).tolist()) != 0
            for name, axes in self.joint_axes.items()
        }
        return options, joint_masks

    def _read_sets(
        self, feed: dict[str, Tensor], options: dict[int, Tensor], joint_masks: JointMasks
    ) -> tuple[list[SetBatch], list[Tensor]]:
        """Return the sets, normalised, and checks that each have a flag for each decision.

        This mirrors `Sets.write`. Without masks, rows that do not exist are taken out of `options`.
        """
        spec = self.spec
        batches = []
        checks = []
        for index, of_set in enumerate(self.sets):
            rows = of_set.table(feed)
            count = rows.shape[1]
            parts = [part for x in spec.picks if x.set_index == index for part in x.parts]
            legal = None
            for part in parts:
                allowed = supported_options(part, options, joint_masks)[:, :count]
                legal = allowed if legal is None else legal | allowed
            exists = of_set.exists(feed, rows, legal)
            if legal is not None and spec.source.masked:
                checks.append((exists | ~legal).all(1))
            if not spec.source.masked:
                for part in parts:
                    options[part] = torch.cat([exists, options[part][:, count:]], 1)
            if legal is not None and spec.sets is not None and spec.sets.shows_legality:
                shown = exists & legal
            else:
                shown = torch.zeros_like(exists)
            batch, is_valid = of_set.batch(feed, rows, exists, shown)
            batches.append(batch)
            checks.append(is_valid)
        return batches, checks

    def _add_mask_inputs(self) -> None:
        """Add the mask and the joint masks. A lone joint mask over all parts is the mask."""
        spec = self.spec
        actions = spec.actions
        joint_parts = spec.structure.tables
        mask_is_joint = len(joint_parts) == 1 and len(joint_parts[0]) == actions.discrete_count
        lengths: list[Length] = actions.sizes.tolist()
        for found in spec.picks if self.sets else ():
            for part in found.parts:
                lengths[part] = total_of([self.sets[found.set_index].rows, found.extras])
        if spec.source.masked and not mask_is_joint:
            self.inputs.setdefault(MASK, InputSpec((total_of(lengths),)))
        for index, parts in enumerate(joint_parts):
            name = MASK if mask_is_joint else f"joint_mask_{index}"
            axes = sorted(parts, key=spec.order.index)
            self.joint_axes[name] = axes
            self.inputs[name] = InputSpec(tuple(lengths[part] for part in axes))

    def _features(self, feed: dict[str, Tensor], flat_mask: Tensor) -> Tensor:
        """Join the inputs into rows of raw features, as `PolicySpec.read` lays them out."""
        spec = self.spec
        by_first_column = {-1: flat_mask[:, :0]} if self.sets else {}  # There may be no others.
        for leaf in spec.features.leaves:
            value = feed[tensor_name(leaf.keys, "obs")].float()
            # The slice drops a mask at the tail.
            value = value[..., : leaf.shape[-1]] if leaf.shape else value[:, None]
            by_first_column[leaf.columns.start] = value.flatten(1)
        if spec.mask_copy:
            by_first_column[spec.features.mask_columns.start] = flat_mask[:, : spec.mask_copy]
        candidates = spec.candidates
        if candidates is not None:
            count = candidates.max_candidates
            leaf_mask = flat_mask[:, candidates.mask_columns]
            mask_by_part = leaf_mask.unflatten(1, (-1, count + candidates.extras))
            in_use = mask_by_part[..., :count].amax(1)[..., None]
            values = torch.where(in_use > 0, feed[tensor_name(candidates.keys, "obs")], 0)
            by_first_column[spec.features.width] = torch.cat([values, in_use], 2).flatten(1)
        return torch.cat([by_first_column[first] for first in sorted(by_first_column)], 1)

    def _initial_bounds(self, features: Tensor) -> Tensor:
        """Return (rows, continuous parts, 2): a squashed part's Box, and else infinite bounds."""
        actions = self.spec.actions
        low = np.where(actions.squashed, actions.low, -np.inf)
        high = np.where(actions.squashed, actions.high, np.inf)
        bounds = torch.tensor(np.stack([low, high], 1).astype(np.float32))
        return bounds.expand(features.shape[0], -1, -1)

    def _pick_at_once(self, actor: TrunkOutput, features: Tensor, legal: Tensor) -> _GreedyAction:
        """Pick parts that do not depend on each other."""
        actions = self.spec.actions
        outputs = self.network.outputs(actor)
        log_std = self.network.log_stds(actor)
        is_legal = outputs.isfinite().all(1)
        bounds = self._initial_bounds(features)
        distribution = ActionDistribution(actions, outputs, legal, log_std, bounds)
        discrete, continuous = distribution.sample(None)
        if actions.discrete_count:
            columns = discrete + torch.tensor(actions.offsets[:-1])
            is_legal = is_legal & legal.gather(1, columns).all(1)
        return _GreedyAction(discrete, continuous, is_legal)

    def _pick_in_turn(
        self, actor: TrunkOutput, features: Tensor, options: dict[int, Tensor], joint: JointMasks
    ) -> _GreedyAction:
        """Pick the parts one at a time, under the constraints."""
        spec = self.spec
        actions = spec.actions
        count = actions.discrete_count
        bounds = self._initial_bounds(features)
        decoding = TensorDecodingState.initial(actions, features, options, joint, bounds)
        narrows = start_constraints(spec, decoding)
        decoder = self.network.decode_parts(actor, actions, spec.order)
        checks = []
        picked = None
        for part in spec.order:
            for narrow in narrows:
                narrow(part)
            output = next(decoder) if picked is None else decoder.send(picked)
            if part < count:
                legal = decoding.options[part]
                extras = self.network.extras[part]
                categorical = MaskedCategorical(output[:, None], legal[:, None], extras)
                picked = categorical.sample(None)[:, 0]
                checks.append(legal.gather(1, picked[:, None])[:, 0])
            else:
                low, high = decoding.low[part], decoding.high[part]
                part_bounds = torch.stack([low, high], 1)[:, None]
                log_std = self.network.log_std[part - count]
                picked = SquashedGaussian(output, log_std, part_bounds).sample(None)[:, 0]
                checks.append(low <= high)
            checks.append(output.isfinite().all(1))
            decoding.picked[part] = picked

        values = [decoding.picked[part] for part in sorted(decoding.picked)]
        # The features stand in for a kind of part that the action lacks, which nothing reads.
        discrete = torch.stack(values[:count], 1) if count else features
        continuous = torch.stack(values[count:], 1) if actions.continuous_count else features
        return _GreedyAction(discrete, continuous, torch.stack(checks, 1).all(1))

    def _action_outputs(self, action: _GreedyAction, has_no_action: Tensor) -> list[Tensor]:
        """Return each action leaf in its own units. No action is option -1, or NaN."""
        actions = self.spec.actions
        discrete = action.discrete
        if actions.discrete_count:
            discrete = torch.where(has_no_action[:, None], -1, discrete)
            discrete = discrete + torch.tensor(actions.starts)
        continuous = action.continuous
        if actions.continuous_count:
            centre = torch.tensor(actions.centre.astype(np.float32))
            scale = torch.tensor(actions.scale.astype(np.float32))
            low = torch.tensor(_rounded_inwards(actions.low, direction=1))
            high = torch.tensor(_rounded_inwards(actions.high, direction=-1))
            continuous = (centre + scale * continuous).clamp(low, high)
            continuous = torch.where(has_no_action[:, None], torch.nan, continuous)
        outputs = []
        for leaf in actions.leaves:
            values = discrete if leaf.is_discrete else continuous
            outputs.append(values[:, leaf.parts].reshape(-1, *leaf.space.shape))
        return outputs


def _observation_inputs(spec: PolicySpec) -> dict[str, InputSpec]:
    """Return an input for each leaf of the observation that holds features or candidates."""
    dtypes: dict[Keys, type] = {
        leaf.keys: np.int64 if leaf.kind == "category" else np.float32
        for leaf in spec.features.leaves
    }
    if spec.candidates is not None:
        dtypes[spec.candidates.keys] = np.float32
    inputs = {}
    for keys, dtype in dtypes.items():
        space = pick(spec.observation_space, keys, "obs")
        inputs[tensor_name(keys, "obs")] = InputSpec(space.shape, dtype)
    return inputs


def _per_column(constants: np.ndarray, spec: PolicySpec) -> Tensor:
    """Widen the normaliser's constants to a whole row, by repeating those of one candidate."""
    width = spec.features.width
    max_candidates = spec.candidates.max_candidates if spec.candidates else 0
    of_candidates = np.tile(constants[:, width:], max_candidates)
    return torch.tensor(np.hstack([constants[:, :width], of_candidates]))


def _rounded_inwards(bounds: np.ndarray, direction: int) -> np.ndarray:
    """Round bounds to float32, up (1) or down (-1), so that a Box of float64 contains them."""
    with np.errstate(all="ignore"):
        nearest = bounds.astype(np.float32)
        is_outside = direction * (nearest - bounds) < 0
        return np.where(is_outside, np.nextafter(nearest, np.float32(direction * np.inf)), nearest)
