"""Another tool's fully connected actor and critic, as a `Policy` that computes the same."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import CheckpointError, say
from maskrl.interop.pickle_access import name_of, unfaithful
from maskrl.networks.actor_critic import ACTIVATIONS, Architecture
from maskrl.policy.model import Arrays, Model
from maskrl.policy.policy import Policy
from maskrl.spec.actions import ActionSpec
from maskrl.spec.spaces import Keys, whole_range
from maskrl.spec.spec import PolicySpec

NO_LIMIT = 80.0
"""For a log of the spread that the tool does not clip. Beyond it float32 overflows."""


class Dense(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    activation: str = "linear"


class Weights:
    """Hands out a checkpoint's arrays, so that any which nothing asked for can be refused."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.left = {name: np.asarray(x) for name, x in arrays.items()}

    def layers(self, prefix: str, activation: Any = None) -> list[Dense]:
        """Those named PREFIX.weight or PREFIX.N....weight, in the order of N."""
        pattern = re.compile(rf"{re.escape(prefix)}(?:\.(\d+))?(?:\._model\.0)?\.weight")
        found = sorted((int(x[1] or 0), x[0]) for x in map(pattern.fullmatch, self.left) if x)
        if any(self.left[name].ndim == 1 for _, name in found):
            raise unfaithful("layer normalisation")
        own = _activation(activation) if found else ""
        return [
            Dense(self.left.pop(name), self.left.pop(name.removesuffix("weight") + "bias"), own)
            for _, name in found
        ]

    def check_all_used(self) -> None:
        if self.left:
            names = ", ".join(list(self.left)[:3])
            raise unfaithful(f"other layers than fully connected ones ({names})")


@dataclass
class Perceptron:
    """The last layer of each list is its head. Inputs are flat, with categories one-hot."""

    spec: PolicySpec
    inputs: Sequence[Keys]
    """The observation's leaves in the order that the first layer reads them."""
    outputs: Sequence[Keys]
    """The action's likewise. A Box has its means, then without `log_std` their spreads' logs."""
    actor: list[Dense]
    critic: list[Dense] = field(default_factory=list)
    log_std: np.ndarray | None = None
    spread_limit: float = NO_LIMIT
    is_rescaled: bool = False
    """A bounded Box's outputs run from -1 to 1."""
    as_ram: Collection[Keys] = ()
    """Leaves that are read as x / 128 - 1."""

    def policy(self) -> Policy:
        if not self.actor:
            raise CheckpointError(
                "it holds no weights for an actor. Copy the whole checkpoint again."
            )
        if any(leaf.kind == "image" for leaf in self.spec.features.leaves):
            raise unfaithful("images")
        for leaf in self.spec.actions.leaves:
            if np.any(getattr(leaf.space, "start", 0)):
                raise unfaithful(f"{leaf.space}, whose start its library ignores")
        is_plain = (
            list(self.inputs) == [()]
            and not self.as_ram
            and not self.spec.features.width - self.spec.features.number_columns.stop
        )
        if len(self.actor) == 1 >= len(self.critic) and not is_plain:  # Our first layer sorts them.
            self.actor, self.critic = (
                x and [*x, Dense(np.eye(len(x[0].bias)), 0 * x[0].bias)]
                for x in (self.actor, self.critic)
            )
        elif 1 in (len(self.actor), len(self.critic)) and not is_plain:
            raise unfaithful("keys or categories with no hidden layer in one of its two networks")
        *trunk, head = self.actor
        blank = Dense(np.zeros((1, head.weight.shape[1])), np.zeros(1))
        if not self.critic:
            say("the checkpoint has no critic, so values are 0 until PPO has trained one.")
        *critic, value = self.critic or [*trunk, blank]
        is_shared = bool(self.critic) and list(map(id, critic)) == list(map(id, trunk))
        sizes = [tuple(len(layer.bias) for layer in x) for x in (trunk, critic)]
        activations = tuple(layer.activation for layer in trunk)
        has_spread = self.log_std is None and self.spec.actions.continuous_count > 0
        architecture = Architecture(
            sizes[0],
            (trunk or critic or [blank])[0].activation,
            share_encoder=is_shared,
            normalize_obs=False,
            critic_hidden=None if sizes[0] == sizes[1] else sizes[1],
            activations=activations if len(set(activations)) > 1 else (),
            spread_limit=self.spread_limit * has_spread,
        )
        arrays = self._trunk("actor", trunk) | self._head(head)
        arrays |= {} if is_shared else self._trunk("critic", critic)
        arrays |= {"value.weight": value.weight, "value.bias": value.bias}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise CheckpointError("its weights hold NaN or Inf. Use an earlier checkpoint.")
        model = Model(self.spec, architecture)
        model.load(
            model.arrays() | {f"network.{k}": x.astype(np.float32) for k, x in arrays.items()}
        )
        return Policy(model)

    def _trunk(self, name: str, layers: list[Dense]) -> Arrays:
        arrays = {}
        for depth, layer in enumerate(layers):
            arrays[f"{name}.layers.{depth}.weight"] = layer.weight
            arrays[f"{name}.layers.{depth}.bias"] = layer.bias
        if layers:
            numbers, table, shift = self._by_feature(layers[0].weight)
            arrays |= {
                f"{name}.layers.0.weight": numbers,
                f"{name}.layers.0.bias": layers[0].bias + shift,
            }
            arrays |= {f"{name}.table": table.T} if table.size else {}
        return arrays

    def _by_feature(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """(columns for numbers, those for categories, a shift), in the order of our features."""
        leaves, sizes = {leaf.keys: leaf for leaf in self.spec.features.leaves}, []
        for leaf in (leaves[keys] for keys in self.inputs):
            low, high = (
                whole_range(leaf.space) if leaf.kind == "category" else (0, np.zeros(leaf.shape))
            )
            sizes.append(int((high - low + 1).sum()))
        if sum(sizes) != weight.shape[1]:
            raise unfaithful(f"a step that turns {sum(sizes)} features into {weight.shape[1]}")
        pieces = dict(zip(self.inputs, np.split(weight, np.cumsum(sizes)[:-1], 1), strict=True))
        shift = -sum(pieces[keys].sum(1, float) for keys in self.as_ram)
        pieces |= {keys: pieces[keys] / 128 for keys in self.as_ram}
        numbers, table = (
            np.hstack(
                [
                    weight[:, :0],
                    *(pieces[k] for k, x in leaves.items() if (x.kind == "category") == own),
                ]
            )
            for own in (False, True)
        )
        return numbers, table, shift

    def _head(self, head: Dense) -> Arrays:
        actions = self.spec.actions
        count, rows = (
            actions.continuous_count,
            np.column_stack([head.weight, head.bias]).astype(float),
        )
        if len(rows) != actions.width + count * (2 if self.log_std is None else 1):
            raise unfaithful(f"{len(rows)} outputs for {actions.space}")
        ours, spreads = (
            np.zeros((actions.width + count, rows.shape[1])),
            np.zeros((count, rows.shape[1])),
        )
        log_std = np.zeros(count) if self.log_std is None else self.log_std.astype(float)
        for leaf in map({leaf.keys: leaf for leaf in actions.leaves}.__getitem__, self.outputs):
            parts, size = leaf.parts, leaf.parts.stop - leaf.parts.start
            if leaf.is_discrete:
                first, end = actions.offsets[[parts.start, parts.stop]]
                ours[first:end], rows = np.split(rows, [end - first])
                continue
            means, rows = np.split(rows, [size])
            if self.log_std is None:
                spreads[parts], rows = np.split(rows, [size])
            ratio, shift = _to_our_units(actions, leaf.space, parts, self.is_rescaled)
            means = means * ratio[:, None]
            means[:, -1] += shift
            ours[actions.width :][parts] = means
            log_std[parts] += np.log(ratio.clip(1e-30))
        arrays = {"head.weight": ours[:, :-1], "head.bias": ours[:, -1], "log_std": log_std}
        if self.log_std is None and count:
            arrays |= {"spread.weight": spreads[:, :-1], "spread.bias": spreads[:, -1]}
        return arrays


def _to_our_units(
    actions: ActionSpec, space: spaces.Box, parts: slice, is_rescaled: bool
) -> tuple[np.ndarray, np.ndarray]:
    low, high, scale = actions.low[parts], actions.high[parts], actions.scale[parts]
    half, middle = np.ones(len(low)), np.zeros(len(low))
    if is_rescaled and space.is_bounded():
        half, middle = high / 2 - low / 2, high / 2 + low / 2
    return half / scale, (middle - actions.centre[parts]) / scale


def is_whole_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind != "f"


def _activation(given: Any) -> str:
    name = name_of(given).removeprefix("torch.nn.modules.activation.").lower()
    name = {"swish": "silu", "none": "linear", "torch.nn.modules.linear.identity": "linear"}.get(
        name, name
    )
    if name not in ACTIVATIONS:
        raise unfaithful(f"the activation {name_of(given)}")
    return name
