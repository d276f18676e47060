"""Rebuilds RLlib's own models, the default ones and its masking examples, from their weights."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from maskrl.interop.imported import ImportedPolicy
from maskrl.interop.mlp_import import (
    WIDEST_LOG_STD,
    CheckpointWeights,
    DenseLayer,
    ImportedMLP,
    check_action_space,
)
from maskrl.interop.pickle_access import fields_of, name_of, unsupported
from maskrl.policy.policy import Policy
from maskrl.policy.size_limits import MOST_UNSTORED, numbers_in
from maskrl.spec.spaces import Keys
from maskrl.spec.spec import PolicySpec

DEFAULT_MODULE = re.compile(
    r"ray\.rllib\.algorithms\.[\w.]+\.(Default)?(A?PPO|IMPALA|BC|MARWIL)TorchRLModule"
)
"""The class names of the new stack's default modules."""
_DEFAULT_CATALOG = re.compile(r"None|ray\.rllib\.algorithms\.[\w.]+Catalog")
_MASKING_EXAMPLE = re.compile(
    r"ray\.rllib\.examples\.[\w.]+\.(ActionMaskingTorchRLModule|TorchActionMaskModel)"
)
"""RLlib's action masking examples, for the new stack and the old."""
_EARLY_MASKING_EXAMPLE = re.compile(r"ray\.rllib\.examples\.[\w.]+\.TorchActionMaskRLM")
"""The masking example of the versions in which an old-stack policy could hold an RLModule."""
_MODULE_SWITCHES = (
    "_enable_rl_module_api",
    "_enable_new_api_stack",
    "enable_rl_module_and_learner",
)
"""The names, from Ray 2.6 on, of the setting that gives an old-stack policy an RLModule."""
_OLD_STACK_POLICY = re.compile(r"(A?PPO|IMPALA|Impala|MARWIL|BC|A[23]C|PG)TorchPolicy")
_FOR_TRAINING_ONLY = ("_curiosity_", "_old_encoder.", "_old_pi.")
"""How the names begin of weights that take no part in acting or in the value."""


def rebuild_module(module_class: str, kwargs: dict[str, Any], saved: ImportedPolicy) -> Policy:
    """Build the policy of an RLModule, given its class and its constructor's arguments."""
    if not (_MASKING_EXAMPLE.fullmatch(module_class) or DEFAULT_MODULE.fullmatch(module_class)):
        raise unsupported(f"the module {module_class}")
    _check_catalog(kwargs.get("catalog_class"))
    model_config = fields_of(kwargs["model_config"])
    _check_feed_forward(model_config)
    return _new_stack_mlp(saved, model_config).to_policy()


def _new_stack_mlp(saved: ImportedPolicy, model_config: dict[str, Any]) -> ImportedMLP:
    spec = _policy_spec(saved)
    weights = _weights_of(saved)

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

    earlier_name = model_config.get("post_fcnet_activation", "relu")  # Up to Ray 2.37.
    head_activation = model_config.get("head_fcnet_activation", earlier_name)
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
        rescales_actions=saved.rescales_actions,
        obs_filter=saved.obs_filter,
    )


def rebuild_model(
    policy_class: str, config: dict[str, Any], input_order: list[Keys], saved: ImportedPolicy
) -> Policy:
    """Build a policy of the old stack, whose preprocessor joins the leaves in `input_order`."""
    model_config = config["model"]
    is_masked = bool(_MASKING_EXAMPLE.fullmatch(name_of(model_config.get("custom_model"))))
    for name in ("custom_model", "custom_action_dist"):
        is_masking_example = is_masked and name == "custom_model"
        if model_config.get(name) and not is_masking_example:
            raise unsupported(f"the {name} {name_of(model_config[name])}")
    if not _OLD_STACK_POLICY.fullmatch(policy_class):
        raise unsupported(f"the policy class {policy_class}")
    _check_feed_forward(model_config)
    if is_masked and model_config["custom_model_config"].get("no_masking"):
        raise unsupported("no_masking")

    _check_modules(config)
    if "pi.net.mlp.0.weight" in saved.parameters:  # An RLModule, as PPO's is in Ray 2.6 and 2.7.
        mlp = _new_stack_mlp(saved, model_config)
    elif "logits_layer._model.0.weight" in saved.parameters:
        return _complex_input_mlp(saved, model_config).to_policy()
    else:
        mlp = _old_stack_mlp(saved, model_config, is_masked)
    if not saved.mask_source.masked:
        mlp.input_order = input_order
    return mlp.to_policy()


def custom_modules_in(config: dict[str, Any]) -> list[str]:
    """Return the RLModule classes that an old-stack config uses in place of the default."""
    classes = [fields.get("module_class") for fields in _module_specs(config)]
    names = [name_of(module_class) for module_class in classes if module_class is not None]
    return [name for name in names if not DEFAULT_MODULE.fullmatch(name)]


def _module_specs(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the fields of the config's RLModule spec and of its members, if those are in use."""
    if not any(config.get(switch) is True for switch in _MODULE_SWITCHES):
        return []
    module_spec = fields_of(config.get("rl_module_spec", config.get("_rl_module_spec")))
    by_policy = module_spec.get("module_specs")
    member_specs = by_policy.values() if isinstance(by_policy, dict) else [by_policy]
    return [module_spec, *map(fields_of, member_specs)]


def _check_modules(config: dict[str, Any]) -> None:
    for name in custom_modules_in(config):
        if not _EARLY_MASKING_EXAMPLE.fullmatch(name):
            raise unsupported(f"the module {name}")
    for fields in _module_specs(config):
        _check_catalog(fields.get("catalog_class"))


def _check_catalog(catalog_class: Any) -> None:
    if not _DEFAULT_CATALOG.fullmatch(name_of(catalog_class)):
        raise unsupported(f"the catalog {name_of(catalog_class)}")


def _old_stack_mlp(
    saved: ImportedPolicy, model_config: dict[str, Any], is_masked: bool
) -> ImportedMLP:
    spec = _policy_spec(saved)
    weights = _weights_of(saved)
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
        rescales_actions=saved.rescales_actions,
        obs_filter=saved.obs_filter,
    )


def _complex_input_mlp(saved: ImportedPolicy, model_config: dict[str, Any]) -> ImportedMLP:
    """Convert a `ComplexInputNetwork`: layers for each leaf, and then layers on their outputs."""
    spec = _policy_spec(saved)
    weights = _weights_of(saved)
    if any(name.startswith("cnn") for name in weights.unused_names()):
        raise unsupported("images")

    input_order = _flattening_order(spec.features.leaves)
    activation = model_config.get("fcnet_activation")
    branches = [
        weights.take_layers(f"flatten.{index}._hidden_layers", activation)
        or weights.take_layers(f"one_hot.{index}._hidden_layers", activation)
        for index in range(len(input_order))
    ]
    stored = numbers_in(saved.parameters)
    trunk = [_side_by_side(layers, stored) for layers in zip(*branches, strict=True)]
    post_activation = model_config.get("post_fcnet_activation", "relu")
    trunk += weights.take_layers("post_fc_stack._hidden_layers", post_activation)
    actor_head = weights.take_layers("logits_layer")
    critic_head = weights.take_layers("value_layer")

    # Each branch is saved under a second name too, and has a critic that is never called.
    for name in weights.unused_names():
        if name.startswith(("flatten_", "one_hot_")) or "._value_branch" in name:
            weights.take(name)
    weights.check_all_used()
    return ImportedMLP(
        spec=spec,
        input_order=input_order,
        output_order=_flattening_order(spec.actions.leaves),
        actor=trunk + actor_head,
        critic=trunk + critic_head,
        rescales_actions=saved.rescales_actions,
        obs_filter=saved.obs_filter,
    )


def _side_by_side(layers: Sequence[DenseLayer], stored: int) -> DenseLayer:
    """Join layers that each read their own inputs into one, whose weight is block diagonal."""
    output_count, input_count = map(sum, zip(*(x.weight.shape for x in layers), strict=True))
    if output_count * input_count > stored + MOST_UNSTORED:
        raise unsupported(f"a ComplexInputNetwork of {len(layers)} branches, too wide to join")
    weight = torch.block_diag(*(torch.tensor(layer.weight) for layer in layers)).numpy()
    bias = np.concatenate([layer.bias for layer in layers])
    return DenseLayer(weight, bias, layers[0].activation)


def _weights_of(saved: ImportedPolicy) -> CheckpointWeights:
    arrays = saved.parameters.items()
    return CheckpointWeights({k: x for k, x in arrays if not k.startswith(_FOR_TRAINING_ONLY)})


def _check_feed_forward(model_config: dict[str, Any]) -> None:
    for name in ("use_lstm", "use_attention", "no_final_linear"):
        if model_config.get(name):
            raise unsupported(name)


def _policy_spec(saved: ImportedPolicy) -> PolicySpec:
    check_action_space(saved.action_space)
    source = saved.mask_source
    if source.masked and source.keys in saved.obs_filter:
        raise unsupported("a mask that MeanStdFilter rescales, or the preprocessor as it has 128")
    spec = PolicySpec(saved.observation_space, saved.action_space, source)
    if source.masked and [leaf.keys for leaf in spec.features.leaves] != [("observations",)]:
        raise unsupported('other keys than "observations" and "action_mask"')
    return spec


def _flattening_order(spec_leaves: list[Any]) -> list[Keys]:
    """Return the leaves' keys in the order in which RLlib flattens Dicts, which is sorted."""
    return sorted(leaf.keys for leaf in spec_leaves)
