"""Converts another tool's fully connected actor and critic to a `Policy` that computes the same."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import CheckpointError, say
from maskrl.interop.obs_filter import ObsFilter, flat_width
from maskrl.interop.pickle_access import name_of, unsupported
from maskrl.networks.architecture import ACTIVATIONS, Architecture
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.policy.weight_budget import WeightBudget
from maskrl.spec.actions import ActionLeaf, ActionSpec
from maskrl.spec.spaces import Keys
from maskrl.spec.spaces import leaves as leaves_of
from maskrl.spec.spec import PolicySpec

WIDEST_LOG_STD = 80.0
"""The limit on a log standard deviation that its tool does not clip. Beyond, float32 overflows."""

_ACTIVATION_ALIASES = {
    "swish": "silu",
    "none": "linear",
    "torch.nn.modules.linear.identity": "linear",
}


class DenseLayer(NamedTuple):
    """A fully connected layer of another tool."""

    weight: np.ndarray
    """Shape (outputs, inputs)."""
    bias: np.ndarray
    activation: str = "linear"


class CheckpointWeights:
    """A checkpoint's arrays by name, each taken once, so that any left over can be refused."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._unused = {name: np.asarray(array) for name, array in arrays.items()}

    def unused_names(self) -> list[str]:
        return list(self._unused)

    def take(self, name: str) -> np.ndarray | None:
        """Take the array of this name, if there is one."""
        return self._unused.pop(name, None)

    def take_layers(self, prefix: str, activation: Any = None) -> list[DenseLayer]:
        """Take the layers named PREFIX.weight or PREFIX.N....weight, in the order of N."""
        pattern = re.compile(rf"{re.escape(prefix)}(?:\.(\d+))?(?:\._model\.0)?\.weight")
        numbered = []
        for name in self._unused:
            if match := pattern.fullmatch(name):
                numbered.append((int(match[1] or 0), name))
        weight_names = [name for _, name in sorted(numbered)]
        if any(self._unused[name].ndim == 1 for name in weight_names):
            raise unsupported("layer normalisation")

        layers = []
        for name in weight_names:
            activation_name = _activation_name(activation)
            weight = self._unused.pop(name)
            bias = self._unused.pop(name.removesuffix("weight") + "bias")
            layers.append(DenseLayer(weight, bias, activation_name))
        return layers

    def check_all_used(self) -> None:
        if self._unused:
            names = ", ".join(self.unused_names()[:3])
            raise unsupported(f"other layers than fully connected ones ({names})")


@dataclass
class ImportedMLP:
    """Another tool's actor and critic, and how that tool lays out their inputs and outputs.

    The input is one flat vector, with categories one-hot.
    """

    spec: PolicySpec
    input_order: Sequence[Keys]
    """The observation's leaves, in the order in which the first layer reads them."""
    output_order: Sequence[Keys]
    """The action's leaves, in the order in which the last layer gives them. A Box has its means
    and then, if there is no `log_std`, its log standard deviations."""
    actor: list[DenseLayer]
    """The hidden layers, and last the head."""
    critic: list[DenseLayer] = field(default_factory=list)
    """The same for the value, or empty. Layers shared with the actor are the same objects."""
    log_std: np.ndarray | None = None
    """The log standard deviations, if they do not depend on the observation."""
    log_std_limit: float = WIDEST_LOG_STD
    """How far from 0 the head's log standard deviations may be."""
    noise_log_std: np.ndarray | None = None
    """Under gSDE, the log standard deviation of the noise on each of the head's weights."""
    rescales_actions: bool = False
    """Whether a bounded Box's outputs run from -1 to 1."""
    obs_filter: ObsFilter = field(default_factory=dict)
    """What the tool does to the observation's leaves before the first layer."""

    def to_policy(self) -> Policy:
        """Build the policy that gives the same action distributions and values."""
        self._check_supported()
        actor, critic = self._with_first_hidden_layer()
        *actor_trunk, head = actor
        if critic:
            *critic_trunk, value_head = critic
            is_shared = list(map(id, critic_trunk)) == list(map(id, actor_trunk))
        else:
            say("the checkpoint has no critic, so values are 0 until PPO has trained one.")
            critic_trunk = actor_trunk
            value_head = DenseLayer(np.zeros((1, head.weight.shape[1])), np.zeros(1))
            is_shared = False
        architecture = self._architecture(actor_trunk, critic_trunk, is_shared)

        arrays = self._trunk_arrays("actor", actor_trunk) | self._head_arrays(head)
        if not is_shared:
            arrays |= self._trunk_arrays("critic", critic_trunk)
        arrays["value.weight"] = value_head.weight
        arrays["value.bias"] = value_head.bias
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise CheckpointError("its weights hold NaN or Inf. Use an earlier checkpoint.")

        imported = {f"network.{name}": array.astype(np.float32) for name, array in arrays.items()}
        if self.obs_filter:
            imported |= self._normalizer_arrays()
        with WeightBudget(imported):
            model = Model(self.spec, architecture)
        model.load_state_dict(model.state_dict() | imported)
        return Policy(model)

    def _check_supported(self) -> None:
        if not self.actor:
            raise CheckpointError(
                "it holds no weights for an actor. Copy the whole checkpoint again."
            )
        if any(leaf.kind == "image" for leaf in self.spec.features.leaves):
            raise unsupported("images")

    def _with_first_hidden_layer(self) -> tuple[list[DenseLayer], list[DenseLayer]]:
        """Return the actor and the critic, each with a hidden layer if the inputs need one.

        Only our first hidden layer can reorder inputs and embed categories. A network that is
        just a head therefore becomes that layer, followed by a head that changes nothing.
        """
        features = self.spec.features
        has_categories = features.width > features.dense_columns.stop
        is_one_vector = list(self.input_order) == [()]
        if is_one_vector and not has_categories and not self.obs_filter:
            return self.actor, self.critic
        if len(self.actor) == 1 and len(self.critic) <= 1:
            return _with_identity_head(self.actor), _with_identity_head(self.critic)
        if len(self.actor) == 1 or len(self.critic) == 1:
            raise unsupported("keys or categories with no hidden layer in one of its two networks")
        return self.actor, self.critic

    def _architecture(
        self, actor_trunk: list[DenseLayer], critic_trunk: list[DenseLayer], is_shared: bool
    ) -> Architecture:
        actor_sizes = tuple(len(layer.bias) for layer in actor_trunk)
        critic_sizes = tuple(len(layer.bias) for layer in critic_trunk)
        activations = tuple(layer.activation for layer in actor_trunk)
        hidden_layers = actor_trunk or critic_trunk
        return Architecture(
            hidden=actor_sizes,
            activation=hidden_layers[0].activation if hidden_layers else "linear",
            share_encoder=is_shared,
            normalize_obs=False,
            critic_hidden=None if critic_sizes == actor_sizes else critic_sizes,
            activations=activations if len(set(activations)) > 1 else (),
            spread_limit=self.log_std_limit if self._head_gives_std else 0.0,
            fixed_obs_filter=bool(self.obs_filter),
            weight_noise=self.noise_log_std is not None,
        )

    @property
    def _head_gives_std(self) -> bool:
        return self.log_std is None and self.spec.actions.continuous_count > 0

    def _trunk_arrays(self, name: str, layers: list[DenseLayer]) -> StateDict:
        """Return the hidden layers' weights under our names."""
        arrays: StateDict = {}
        for depth, layer in enumerate(layers):
            if depth == 0:
                arrays |= self._first_layer_arrays(name, layer)
            else:
                arrays[f"{name}.layers.{depth}.weight"] = layer.weight
                arrays[f"{name}.layers.{depth}.bias"] = layer.bias
        return arrays

    def _first_layer_arrays(self, name: str, layer: DenseLayer) -> StateDict:
        """Put the layer's columns in our features' order, with categories as an embedding."""
        columns = self._columns_by_leaf(layer.weight)

        leaves = self.spec.features.leaves
        shift = np.zeros(len(layer.bias))
        for leaf in leaves:
            leaf_filter = self.obs_filter.get(leaf.keys)
            if leaf_filter is None:
                continue
            if leaf.kind == "category":
                # A one-hot input is 0 or 1, so its filter f is the line f(0) + (f(1) - f(0)) x.
                shift += columns[leaf.keys] @ leaf_filter.apply(0)
                slope = leaf_filter.apply(1) - leaf_filter.apply(0)
                columns[leaf.keys] = columns[leaf.keys] * slope
            else:
                # Our normaliser subtracts the mean as a float32. This adds what that rounds off.
                shift += columns[leaf.keys] @ leaf_filter.apply(np.float32(leaf_filter.mean))

        numeric = [columns[leaf.keys] for leaf in leaves if leaf.kind != "category"]
        one_hot = [columns[leaf.keys] for leaf in leaves if leaf.kind == "category"]
        no_columns = layer.weight[:, :0]
        arrays = {
            f"{name}.layers.0.weight": np.hstack([no_columns, *numeric]),
            f"{name}.layers.0.bias": layer.bias + shift,
        }
        embedding = np.hstack([no_columns, *one_hot]).T
        if embedding.size:
            arrays[f"{name}.table"] = embedding
        return arrays

    def _normalizer_arrays(self) -> StateDict:
        """Return the filter of all leaves but categories as the state of a `FixedNormalizer`."""
        features = self.spec.features
        mean = np.zeros(features.width)
        variance = np.ones(features.width)
        clip = np.full(features.width, np.inf, np.float32)
        for leaf in features.leaves:
            leaf_filter = self.obs_filter.get(leaf.keys)
            if leaf_filter is not None and leaf.kind != "category":
                mean[leaf.columns] = leaf_filter.mean
                variance[leaf.columns] = leaf_filter.std**2
                clip[leaf.columns] = leaf_filter.clip
        return {"normalizer.mean": mean, "normalizer.variance": variance, "normalizer.clip": clip}

    def _columns_by_leaf(self, weight: np.ndarray) -> dict[Keys, np.ndarray]:
        """Split a first layer's weight into the columns that read each leaf of the observation."""
        leaves = {leaf.keys: leaf for leaf in self.spec.features.leaves}
        widths = [flat_width(leaves[keys].space) for keys in self.input_order]
        if sum(widths) != weight.shape[1]:
            raise unsupported(f"a step that turns {sum(widths)} features into {weight.shape[1]}")
        columns = np.split(weight, np.cumsum(widths)[:-1], axis=1)
        return dict(zip(self.input_order, columns, strict=True))

    def _head_arrays(self, head: DenseLayer) -> StateDict:
        """Put the head's rows in our order, logits before means, and in our units."""
        actions = self.spec.actions
        continuous_count = actions.continuous_count
        std_count = continuous_count if self._head_gives_std else 0

        # Each row is one output's weights and then its bias.
        unread = np.column_stack([head.weight, head.bias]).astype(float)
        if len(unread) != actions.width + continuous_count + std_count:
            raise unsupported(f"{len(unread)} outputs for {actions.space}")
        logit_rows = np.zeros((actions.width, unread.shape[1]))
        mean_rows = np.zeros((continuous_count, unread.shape[1]))
        std_rows = np.zeros((std_count, unread.shape[1]))
        log_std = np.zeros(continuous_count) if self.log_std is None else self.log_std.astype(float)

        leaves = {leaf.keys: leaf for leaf in actions.leaves}
        for keys in self.output_order:
            leaf = leaves[keys]
            parts = leaf.parts
            if leaf.is_discrete:
                start, stop = actions.offsets[[parts.start, parts.stop]]
                logit_rows[start:stop], unread = np.split(unread, [stop - start])
                continue
            size = parts.stop - parts.start
            means, unread = np.split(unread, [size])
            if self._head_gives_std:
                std_rows[parts], unread = np.split(unread, [size])
            factor, shift = change_of_units(actions, leaf, self.rescales_actions)
            mean_rows[parts] = means * factor[:, None]
            mean_rows[parts, -1] += shift
            log_std[parts] += np.log(factor.clip(1e-30))

        rows = np.vstack([logit_rows, mean_rows])
        arrays = {"head.weight": rows[:, :-1], "head.bias": rows[:, -1], "log_std": log_std}
        if self._head_gives_std:
            arrays["spread.weight"] = std_rows[:, :-1]
            arrays["spread.bias"] = std_rows[:, -1]
        elif self.noise_log_std is not None:
            arrays["spread.weight"] = self.noise_log_std
        return arrays


def check_action_space(space: Space) -> None:
    """Refuse an action space in which the other tool does not act as a policy here would."""
    for _, leaf in leaves_of(space, "action"):
        if is_integer_box(leaf):
            raise unsupported("a Box of whole numbers as an action")
        if np.any(getattr(leaf, "start", 0)):
            raise unsupported(f"{leaf}, whose start its library ignores")


def is_integer_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind != "f"


def _with_identity_head(layers: list[DenseLayer]) -> list[DenseLayer]:
    if not layers:
        return layers
    bias = layers[-1].bias
    return [*layers, DenseLayer(np.eye(len(bias)), 0 * bias)]


def change_of_units(
    actions: ActionSpec, leaf: ActionLeaf, rescales_actions: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the factor and the shift that take the tool's outputs for a Box to our units."""
    low = actions.low[leaf.parts]
    high = actions.high[leaf.parts]
    if rescales_actions and leaf.space.is_bounded():
        tool_scale = high / 2 - low / 2
        tool_centre = high / 2 + low / 2
    else:
        tool_scale = np.ones(len(low))
        tool_centre = np.zeros(len(low))
    scale = actions.scale[leaf.parts]
    centre = actions.centre[leaf.parts]
    return tool_scale / scale, (tool_centre - centre) / scale


def _activation_name(activation: Any) -> str:
    """Return our name for an activation, which the tool gives as a name, a class or None."""
    name = name_of(activation).removeprefix("torch.nn.modules.activation.").lower()
    name = _ACTIVATION_ALIASES.get(name, name)
    if name not in ACTIVATIONS:
        raise unsupported(f"the activation {name_of(activation)}")
    return name
