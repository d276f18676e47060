"""A policy's greedy step as one module: raw observations and masks in, actions out."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from maskrl.interop.onnx.constraints import TensorDecodingState, check_exportable, narrows
from maskrl.networks.actor_critic import TrunkOutput
from maskrl.networks.distributions import ActionDistribution, MaskedCategorical, SquashedGaussian
from maskrl.policy.policy import Policy
from maskrl.spec.spaces import Keys, pick

MASK, STATE_IN, STATE_OUT, EMPTY = "action_mask", "state_in", "state_out", "empty_mask"


class InputSpec(NamedTuple):
    """An input, without its batch axis."""

    shape: tuple[int, ...]
    dtype: type = np.float32


def name_of(keys: Keys, root: str) -> str:
    """Dict keys joined by dots. A Tuple's positions come after `root`."""
    return ".".join(map(str, keys if keys and isinstance(keys[0], str) else (root, *keys)))


def _inwards(bounds: np.ndarray, sign: int) -> np.ndarray:
    """As float32 that a Box of float64 still contains."""
    with np.errstate(all="ignore"):
        near = bounds.astype(np.float32)
        return np.where(
            sign * (near - bounds) < 0, np.nextafter(near, np.float32(sign * np.inf)), near
        )


class Graph(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.spec = spec = policy._spec
        check_exportable(spec)
        self._walks, self.network = (
            policy._model.walks(spec),
            copy.deepcopy(policy._model.network).cpu(),
        )
        self.network.requires_grad_(False).eval()
        table, own = policy._model.normalizer.table(), spec.features.width
        max_candidates = spec.candidates.max_candidates if spec.candidates else 0
        self._table = torch.tensor(
            np.hstack([table[:, :own], np.tile(table[:, own:], max_candidates)])
        )

        self.ports: dict[str, InputSpec] = {}
        for keys in [x.keys for x in spec.features.leaves] + (
            [spec.candidates.keys] if spec.candidates else []
        ):
            space = pick(spec.observation_space, keys, "obs")
            is_category = any(x.keys == keys and x.kind == "category" for x in spec.features.leaves)
            self.ports[name_of(keys, "obs")] = InputSpec(
                space.shape, np.int64 if is_category else np.float32
            )
        self.table_axes: dict[str, list[int]] = {}
        """Each joint mask's input, and the parts along its axes."""
        tables, actions = spec.structure.tables, spec.actions
        is_whole = len(tables) == 1 and len(tables[0]) == actions.discrete_count
        if spec.source.masked and not is_whole:
            self.ports.setdefault(MASK, InputSpec((actions.width,)))
        for index, parts in enumerate(tables):
            name = MASK if is_whole else f"joint_mask_{index}"
            self.table_axes[name] = axes = sorted(parts, key=spec.order.index)
            self.ports[name] = InputSpec(tuple(actions.sizes[axes].tolist()))
        if self.network.rnn_state_size:
            self.ports[STATE_IN] = InputSpec((self.network.rnn_state_size,))
        names = [name_of(leaf.keys, "action") for leaf in actions.leaves]
        taken = {*self.ports, EMPTY, STATE_OUT}
        self.action_names = [f"action.{name}" if name in taken else name for name in names]
        self.output_names = [*self.action_names, EMPTY, *[STATE_OUT] * (STATE_IN in self.ports)]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, actions = dict(zip(self.ports, tensors, strict=True)), self.spec.actions
        flat_mask = self.flat_mask(given)
        features = self._features(given, flat_mask)
        least, most, shift, scale, clip = self._table
        is_sound = ((features >= least) & (features <= most)).all(1)
        is_sound = is_sound & ((flat_mask == 0) | (flat_mask == 1)).all(1)
        inputs = ((features - shift) * scale).clamp(-clip, clip)
        readings = self.network.read(
            torch.where(is_sound[:, None], inputs, 0), given.get(STATE_IN), None, False
        )
        discrete, continuous, is_legal = (self._in_turn if self._walks else self._at_once)(
            readings[0], features, flat_mask != 0
        )
        has_none = ~(is_sound & is_legal)

        centre, scale, low, high = torch.tensor(
            np.array(
                [
                    actions.centre,
                    actions.scale,
                    _inwards(actions.low, 1),
                    _inwards(actions.high, -1),
                ],
                np.float32,
            )
        )
        discrete = (
            torch.where(has_none[:, None], -1, discrete) + torch.tensor(actions.starts)
            if actions.discrete_count
            else discrete
        )
        if actions.continuous_count:
            continuous = torch.where(
                has_none[:, None], torch.nan, (centre + scale * continuous).clamp(low, high)
            )
        outputs = [
            (discrete if x.is_discrete else continuous)[:, x.parts].reshape(-1, *x.space.shape)
            for x in actions.leaves
        ]
        if (rnn_states := self.network.next_rnn_states(*readings)) is None:
            return *outputs, has_none
        return *outputs, has_none, torch.where(has_none[:, None], given[STATE_IN], rnn_states)

    def flat_mask(self, given: dict[str, Tensor]) -> Tensor:
        """As `Spec` lays them out. With no discrete part there is one, which is set."""
        rows, width = next(iter(given.values())).shape[0], self.spec.actions.width
        is_given = self.spec.source.masked and MASK not in self.table_axes
        pieces = [given[MASK].flatten(1).float() if is_given else torch.ones(rows, max(width, 1))]
        for name, axes in self.table_axes.items():
            pieces.append(given[name].permute(0, *(1 + np.argsort(axes)).tolist()).flatten(1))
        return torch.cat(pieces, 1)

    def _features(self, given: dict[str, Tensor], flat_mask: Tensor) -> Tensor:
        spec, pieces = self.spec, {}
        for leaf in spec.features.leaves:
            value = given[name_of(leaf.keys, "obs")].float()
            value = value[..., : leaf.shape[-1]] if leaf.shape else value[:, None]  # Less a tail.
            pieces[leaf.columns.start] = value.flatten(1)
        if spec.mask_copy:
            pieces[spec.features.mask_columns.start] = flat_mask[:, : spec.mask_copy]
        if (candidates := spec.candidates) is not None:
            first, end = spec.actions.offsets[
                [candidates.leaf.parts.start, candidates.leaf.parts.stop]
            ].tolist()
            by_part = flat_mask[:, first:end].unflatten(
                1, (-1, candidates.max_candidates + candidates.extras)
            )
            used = by_part[..., : candidates.max_candidates].amax(1)[..., None]
            items = torch.where(used > 0, given[name_of(candidates.keys, "obs")], 0)
            pieces[spec.features.width] = torch.cat([items, used], 2).flatten(1)
        return torch.cat([pieces[start] for start in sorted(pieces)], 1)

    def _bounds(self, features: Tensor) -> Tensor:
        actions = self.spec.actions
        ends = np.where(actions.squashed, [actions.low, actions.high], [[-np.inf], [np.inf]])
        return torch.tensor(np.float32(ends.T)).expand(features.shape[0], -1, -1)

    def _at_once(
        self, actor: TrunkOutput, features: Tensor, legal: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        actions, outputs = self.spec.actions, self.network.outputs(actor)
        log_std, is_legal = self.network.log_stds(actor), outputs.isfinite().all(1)
        discrete, continuous = ActionDistribution(
            actions, outputs, legal, log_std, self._bounds(features)
        ).sample(None)
        if actions.discrete_count:
            is_legal = is_legal & legal.gather(
                1, discrete + torch.tensor(actions.offsets[:-1])
            ).all(1)
        return discrete, continuous, is_legal

    def _in_turn(
        self, actor: TrunkOutput, features: Tensor, legal: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        spec, actions, bounds = self.spec, self.spec.actions, self._bounds(features)
        count, offsets = actions.discrete_count, actions.offsets.tolist()
        turn = TensorDecodingState(
            features,
            {part: legal[:, offsets[part] : offsets[part + 1]] for part in range(count)},
            {
                k: legal[:, x].unflatten(1, actions.sizes[list(k)].tolist())
                for k, x in spec.joint.columns.items()
            },
            *(
                {count + x: bounds[:, x, side] for x in range(actions.continuous_count)}
                for side in (0, 1)
            ),
        )
        rules, source = narrows(spec, turn), self.network.decode_parts(actor, actions, spec.order)
        checks, picked = [], None
        for part in spec.order:
            for narrow in rules:
                narrow(part)
            output = next(source) if picked is None else source.send(picked)
            if part < count:
                picked = MaskedCategorical(output[:, None], turn.options[part][:, None]).sample(
                    None
                )[:, 0]
                checks.append(turn.options[part].gather(1, picked[:, None])[:, 0])
            else:
                ends = torch.stack([turn.low[part], turn.high[part]], 1)[:, None]
                picked = SquashedGaussian(output, self.network.log_std[part - count], ends).sample(
                    None
                )[:, 0]
                checks.append(turn.low[part] <= turn.high[part])
            checks.append(output.isfinite().all(1))
            turn.picked[part] = picked
        values = [turn.picked[part] for part in sorted(turn.picked)]
        discrete, continuous = (
            torch.stack(x, 1) if x else features for x in (values[:count], values[count:])
        )
        return discrete, continuous, torch.stack(checks, 1).all(1)
