"""Reads one RLlib policy's weights: an RLModule of the new API stack, or a model of the old."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
from gymnasium import Space, spaces

from maskrl.data.formats import rllib_episodes
from maskrl.errors import say
from maskrl.interop.mlp_import import (
    WIDEST_LOG_STD,
    CheckpointWeights,
    ImportedMLP,
    is_integer_box,
)
from maskrl.interop.pickle_access import (
    as_checkpoint_errors,
    fields_of,
    load_with_stand_ins,
    name_of,
    space_of,
    unsupported,
)
from maskrl.policy.policy import Policy
from maskrl.safe_pickle import plain_value
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import Keys, leaves
from maskrl.spec.spec import PolicySpec

CONSTRUCTOR_FILE = "class_and_ctor_args.pkl"
"""The file in which each part of a new-stack checkpoint has its class and its arguments."""

_DEFAULT_MODULE = re.compile(
    r"ray\.rllib\.algorithms\.[\w.]+\.(Default)?(A?PPO|IMPALA|BC|MARWIL)TorchRLModule"
)
_DEFAULT_CATALOG = re.compile(r"None|ray\.rllib\.algorithms\.[\w.]+Catalog")
_MASKING_EXAMPLE = re.compile(
    r"ray\.rllib\.examples\.[\w.]+\.(ActionMaskingTorchRLModule|TorchActionMaskModel)"
)
"""RLlib's action masking examples, for the new stack and the old."""
_OLD_STACK_POLICY = re.compile(r"(A?PPO|IMPALA|Impala|MARWIL|BC|A[23]C|PG)TorchPolicy")
_OLD_STACK_CONNECTORS = {
    "ClipActions",
    "ClipRewardAgent",
    "ConvertToNumpy",
    "ImmutableActions",
    "NormalizeActions",
    "ObsPreprocessor",
    "StateBuffer",
    "ViewRequirementAgent",
}
"""The connectors that the old stack adds by itself, without the suffix "Connector"."""


class ConnectorConfig(NamedTuple):
    """What an algorithm's connectors do to its modules' observations and actions."""

    rescales_actions: bool | None = None
    """RLlib's `normalize_actions`; None for a module that was saved by itself."""
    unflattened_space: Space | None = None
    """The environment's observation space, if a connector flattens it."""


def read_pickle(file: Path) -> Any:
    """Read one of RLlib's pickles, with stand-ins for its code."""
    with as_checkpoint_errors(file, "one of RLlib's pickles"):
        return load_with_stand_ins(file.read_bytes())


# The new API stack.


def read_new_stack_policy(folder: Path, connectors: ConnectorConfig) -> Policy:
    """Read the folder of one RLModule."""
    constructor = read_pickle(folder / CONSTRUCTOR_FILE)
    module_class = name_of(constructor["class"])
    _, kwargs = constructor["ctor_args_and_kwargs"]
    is_masked = bool(_MASKING_EXAMPLE.fullmatch(module_class))
    if not (is_masked or _DEFAULT_MODULE.fullmatch(module_class)):
        raise unsupported(f"the module {module_class}")
    catalog = name_of(kwargs.get("catalog_class"))
    if not _DEFAULT_CATALOG.fullmatch(catalog):
        raise unsupported(f"the catalog {catalog}")
    model_config = fields_of(kwargs["model_config"])
    _check_feed_forward(model_config)

    observation_space = connectors.unflattened_space or space_of(kwargs["observation_space"])
    spec = _policy_spec(observation_space, space_of(kwargs["action_space"]), is_masked)
    weights = CheckpointWeights(_read_module_state(folder))
    mlp = _new_stack_mlp(spec, weights, model_config, connectors)
    if connectors.rescales_actions is None and spec.actions.continuous_count:
        say("a lone module does not tell normalize_actions, so RLlib's default, True, is taken.")
    return mlp.to_policy()


def _new_stack_mlp(
    spec: PolicySpec,
    weights: CheckpointWeights,
    model_config: dict[str, Any],
    connectors: ConnectorConfig,
) -> ImportedMLP:
    # A head that clips its log standard deviations stores the limit beside its weights.
    clip_constants = [name for name in weights.unused_names() if name.endswith("clip_param_const")]
    for name in clip_constants:
        weights.take(name)

    # The names with a leading underscore are those of BC's module.
    activation = model_config.get("fcnet_activation", "tanh")
    shared_encoder = weights.take_layers("encoder.encoder.net.mlp", activation)
    shared_encoder += weights.take_layers("_encoder.net.mlp", activation)
    actor_encoder = weights.take_layers("encoder.actor_encoder.net.mlp", activation)
    critic_encoder = weights.take_layers("encoder.critic_encoder.net.mlp", activation)

    head_activation = model_config.get("head_fcnet_activation", "relu")
    actor_head = weights.take_layers("pi.net.mlp", head_activation)
    actor_head += weights.take_layers("_pi_head.net.mlp", head_activation)
    critic_head = weights.take_layers("vf.net.mlp", head_activation)
    log_std = weights.take("pi.log_std")
    if log_std is None:
        log_std = weights.take("_pi_head.log_std")
    weights.check_all_used()

    log_std_limit = WIDEST_LOG_STD
    if clip_constants and isinstance(spec.actions.space, spaces.Box):
        log_std_limit = min(float(model_config.get("log_std_clip_param", 20)), WIDEST_LOG_STD)
    if log_std is not None:
        log_std = log_std.clip(-log_std_limit, log_std_limit)
    return ImportedMLP(
        spec=spec,
        input_order=_flattening_order(spec.features.leaves),
        output_order=_flattening_order(spec.actions.leaves),
        actor=(actor_encoder or shared_encoder) + actor_head,
        critic=(critic_encoder or shared_encoder) + critic_head if critic_head else [],
        log_std=log_std,
        log_std_limit=log_std_limit,
        rescales_actions=connectors.rescales_actions is not False,
    )


def _read_module_state(folder: Path) -> dict[str, Any]:
    file = folder / "module_state.msgpack"
    if file.is_file():
        with as_checkpoint_errors(file, "RLlib's msgpack"):
            return msgpack.unpackb(file.read_bytes(), object_hook=rllib_episodes.decode_array)
    file = folder / "module_state.pt"  # The older name of the same pickle.
    if not file.is_file():
        file = folder / "module_state.pkl"
    return plain_value(read_pickle(file))


# The old API stack.


def read_old_stack_policy(folder: Path) -> Policy:
    """Read the folder of one policy with a ModelV2."""
    state = read_pickle(folder / "policy_state.pkl")
    saved_spec = state["policy_spec"]
    config = fields_of(saved_spec["config"])
    is_masked = bool(_MASKING_EXAMPLE.fullmatch(name_of(config["model"].get("custom_model"))))
    _check_old_stack_supported(state, config, is_masked)

    observation_space = _old_stack_space(saved_spec["observation_space"])
    action_space = _old_stack_space(saved_spec["action_space"])
    spec = _policy_spec(observation_space, action_space, is_masked)
    weights = CheckpointWeights(plain_value(state["weights"]))
    return _old_stack_mlp(spec, weights, config, is_masked).to_policy()


def _check_old_stack_supported(
    state: dict[str, Any], config: dict[str, Any], is_masked: bool
) -> None:
    model_config = config["model"]
    for name in ("custom_model", "custom_action_dist", "custom_preprocessor"):
        is_masking_example = is_masked and name == "custom_model"
        if model_config.get(name) and not is_masking_example:
            raise unsupported(f"the {name} {name_of(model_config[name])}")

    policy_class = name_of(state["policy_spec"]["policy_class"])
    if not _OLD_STACK_POLICY.fullmatch(policy_class):
        raise unsupported(f"the policy class {policy_class}")

    observation_filter = name_of(config.get("observation_filter", "NoFilter"))
    if observation_filter != "NoFilter":
        raise unsupported(f"the observation filter {observation_filter}")

    pipelines = state.get("connector_configs") or {}
    for _, connectors in pipelines.values():
        names = {name.removesuffix("Connector") for name, _ in connectors}
        unknown = names - _OLD_STACK_CONNECTORS
        if unknown:
            raise unsupported(f"the connector {min(unknown)}")

    _check_feed_forward(model_config)
    if is_masked and model_config["custom_model_config"].get("no_masking"):
        raise unsupported("no_masking")


def _old_stack_mlp(
    spec: PolicySpec, weights: CheckpointWeights, config: dict[str, Any], is_masked: bool
) -> ImportedMLP:
    complex_layers = ("flatten", "one_hot", "post_fc_stack")
    if any(name.startswith(complex_layers) for name in weights.unused_names()):
        raise unsupported("the old stack's ComplexInputNetwork")

    ram_inputs = []
    if not config.get("_disable_preprocessor_api"):
        # RLlib's preprocessor takes anything of this shape for an Atari's memory.
        observed = leaves(spec.observation_space, "obs")
        ram_inputs = [keys for keys, leaf in observed if leaf.shape == (128,)]
    if is_masked and ("action_mask",) in ram_inputs:
        raise unsupported("a mask of 128, which the old stack's preprocessor rescales")

    model_config = config["model"]
    if model_config.get("fcnet_hiddens"):
        activation = model_config.get("fcnet_activation")
    else:
        activation = model_config.get("post_fcnet_activation")
    prefix = "internal_model." if is_masked else ""
    actor_trunk = weights.take_layers(f"{prefix}_hidden_layers", activation)
    critic_trunk = weights.take_layers(f"{prefix}_value_branch_separate", activation)
    actor_head = weights.take_layers(f"{prefix}_logits")
    critic_head = weights.take_layers(f"{prefix}_value_branch")
    log_std = weights.take(f"{prefix}_append_free_log_std.log_std")
    weights.check_all_used()
    return ImportedMLP(
        spec=spec,
        input_order=_flattening_order(spec.features.leaves),
        output_order=_flattening_order(spec.actions.leaves),
        actor=actor_trunk + actor_head,
        critic=(critic_trunk or actor_trunk) + critic_head,
        log_std=log_std,
        rescales_actions=bool(config.get("normalize_actions", True)),
        ram_inputs=ram_inputs,
    )


def _old_stack_space(saved: dict[str, Any]) -> Space:
    """Rebuild a space from RLlib's description, as it was before any preprocessor."""
    description = saved.get("original_space", saved)["space"]
    space = rllib_episodes.decode_space(plain_value(description))
    if space is None:
        raise unsupported(f"a space of the kind {description['space']}")
    return space


# Both stacks.


def _check_feed_forward(model_config: dict[str, Any]) -> None:
    for name in ("use_lstm", "use_attention", "no_final_linear"):
        if model_config.get(name):
            raise unsupported(name)


def _policy_spec(observation_space: Space, action_space: Space, is_masked: bool) -> PolicySpec:
    if any(is_integer_box(leaf) for _, leaf in leaves(action_space, "action")):
        raise unsupported("a Box of whole numbers as an action")
    source = MaskSource("obs", ("action_mask",)) if is_masked else MaskSource("absent")
    spec = PolicySpec(observation_space, action_space, source)
    if is_masked and [leaf.keys for leaf in spec.features.leaves] != [("observations",)]:
        raise unsupported('other keys than "observations" and "action_mask"')
    return spec


def _flattening_order(spec_leaves: list[Any]) -> list[Keys]:
    """Return the leaves' keys in the order in which RLlib flattens Dicts, which is sorted."""
    return sorted(leaf.keys for leaf in spec_leaves)
