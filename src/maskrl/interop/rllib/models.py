"""Reads one RLlib policy's weights: an RLModule of the new API stack, or a model of the old."""

import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
from gymnasium import Space, spaces

from maskrl.data.formats import rllib_episodes
from maskrl.errors import CheckpointError, say
from maskrl.interop.archives import AnyPath, read_file
from maskrl.interop.imported import ImportedPolicy
from maskrl.interop.mlp_import import (
    WIDEST_LOG_STD,
    CheckpointWeights,
    ImportedMLP,
    is_integer_box,
)
from maskrl.interop.obs_filter import LeafFilter, ObsFilter
from maskrl.interop.pickle_access import (
    as_checkpoint_errors,
    fields_of,
    load_with_stand_ins,
    name_of,
    other_algorithm,
    space_of,
    unsupported,
)
from maskrl.interop.rllib.filters import read_filter
from maskrl.policy.policy import Policy
from maskrl.safe_pickle import plain_value
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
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
_OTHER_ALGORITHM = re.compile(
    r"(?:^|ray\.rllib\..*\.)(?:Default)?(DQN|SimpleQ|R2D2|R?N*SAC|CQL|IQL|TQC|DDPG|TD3|QMix|DreamerV3)"
)
"""The start of the name of a module or policy class whose algorithm is not read."""
_OLD_STACK_CONNECTORS = {
    "ClipActions",
    "ClipRewardAgent",
    "ConcurrentMeanStdObservationFilterAgent",
    "ConvertToNumpy",
    "ImmutableActions",
    "MeanStdObservationFilterAgent",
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
    env_space: Space | None = None
    """The environment's observation space, if a connector flattens or filters it."""
    filter_state: dict[str, Any] | None = None
    """The state of a MeanStdFilter, if there is one."""
    filters_flattened: bool = False
    """Whether that filter comes after the flattening."""


def read_pickle(file: AnyPath) -> Any:
    """Read one of RLlib's pickles, with stand-ins for its code."""
    with as_checkpoint_errors(file, "one of RLlib's pickles"):
        return load_with_stand_ins(read_file(file))


def read_state(folder: AnyPath, stem: str) -> Any:
    """Read the state of a part of a new-stack checkpoint, in whichever form it was saved."""
    file = folder / f"{stem}.msgpack"
    if file.is_file():
        with as_checkpoint_errors(file, "RLlib's msgpack"):
            return msgpack.unpackb(
                read_file(file), object_hook=rllib_episodes.decode_array, strict_map_key=False
            )
    file = folder / f"{stem}.pt"  # The older name of the same pickle.
    if not file.is_file():
        file = folder / f"{stem}.pkl"
    return plain_value(read_pickle(file))


# The new API stack.


def read_new_stack_policy(folder: AnyPath, connectors: ConnectorConfig) -> ImportedPolicy:
    """Read the folder of one RLModule."""
    constructor = read_pickle(folder / CONSTRUCTOR_FILE)
    module_class = name_of(constructor["class"])
    _check_algorithm(module_class)
    _, kwargs = constructor["ctor_args_and_kwargs"]
    observation_space = connectors.env_space or space_of(kwargs["observation_space"])
    action_space = space_of(kwargs["action_space"])

    obs_filter: ObsFilter = {}
    if connectors.filter_state is not None:
        state = connectors.filter_state
        obs_filter = read_filter(state, observation_space, connectors.filters_flattened)
    has_numbers = any(isinstance(x, spaces.Box) for _, x in leaves(action_space, "action"))
    if connectors.rescales_actions is None and has_numbers:
        say("a lone module does not tell normalize_actions, so RLlib's default, True, is taken.")
    is_default = bool(_DEFAULT_MODULE.fullmatch(module_class))
    return ImportedPolicy(
        path=Path(str(folder)),
        parameters=read_state(folder, "module_state"),
        observation_space=observation_space,
        action_space=action_space,
        mask_source=_mask_source(observation_space, is_default),
        rebuild=partial(_rebuild_module, module_class, kwargs),
        obs_filter=obs_filter,
        rescales_actions=connectors.rescales_actions is not False,
    )


def _rebuild_module(module_class: str, kwargs: dict[str, Any], saved: ImportedPolicy) -> Policy:
    if not (_MASKING_EXAMPLE.fullmatch(module_class) or _DEFAULT_MODULE.fullmatch(module_class)):
        raise unsupported(f"the module {module_class}")
    catalog = name_of(kwargs.get("catalog_class"))
    if not _DEFAULT_CATALOG.fullmatch(catalog):
        raise unsupported(f"the catalog {catalog}")
    model_config = fields_of(kwargs["model_config"])
    _check_feed_forward(model_config)
    return _new_stack_mlp(saved, model_config).to_policy()


def _new_stack_mlp(saved: ImportedPolicy, model_config: dict[str, Any]) -> ImportedMLP:
    spec = _policy_spec(saved)
    weights = CheckpointWeights(saved.parameters)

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
        rescales_actions=saved.rescales_actions,
        obs_filter=saved.obs_filter,
    )


# The old API stack.


def read_old_stack_policy(folder: AnyPath) -> ImportedPolicy:
    """Read the folder of one policy with a ModelV2."""
    state = read_pickle(folder / "policy_state.pkl")
    saved_spec = state["policy_spec"]
    config = fields_of(saved_spec["config"])
    policy_class = name_of(saved_spec["policy_class"])
    _check_algorithm(policy_class)
    if config.get("framework", config.get("framework_str")) in ("tf", "tf2", "tfe"):
        raise unsupported(f"TensorFlow ({policy_class})")
    if config["model"].get("custom_preprocessor"):
        name = name_of(config["model"]["custom_preprocessor"])
        raise unsupported(f"the custom_preprocessor {name}")

    observation_space = _old_stack_space(saved_spec["observation_space"])
    is_default = not config["model"].get("custom_model")
    distribution = config["model"].get("custom_action_dist")
    return ImportedPolicy(
        path=Path(str(folder)),
        parameters=plain_value(state["weights"]),
        observation_space=observation_space,
        action_space=_old_stack_space(saved_spec["action_space"]),
        mask_source=_mask_source(observation_space, is_default),
        rebuild=partial(_rebuild_model, policy_class, config),
        obs_filter=_old_stack_filter(folder, state, config, observation_space),
        rescales_actions=bool(config.get("normalize_actions", True)),
        custom_distribution=name_of(distribution) if distribution else None,
    )


def _old_stack_filter(
    folder: AnyPath, state: dict[str, Any], config: dict[str, Any], space: Space
) -> ObsFilter:
    """Return what the preprocessor and then the observation filter do to the leaves."""
    has_preprocessor = not config.get("_disable_preprocessor_api")
    obs_filter = {}
    filter_state = _old_stack_filter_state(folder, state, config)
    if filter_state is not None:
        is_flattened = has_preprocessor and not isinstance(space, spaces.Box | spaces.MultiBinary)
        obs_filter = dict(read_filter(filter_state, space, is_flattened))

    for keys, leaf in leaves(space, "obs"):
        if has_preprocessor and leaf.shape == (128,):
            # The preprocessor takes this shape for an Atari's memory, and gives x / 128 - 1.
            mean, std, clip = obs_filter.get(keys, (np.zeros(128), np.ones(128), np.inf))
            obs_filter[keys] = LeafFilter(128 * (mean + 1), 128 * std, clip)
    return obs_filter


def _old_stack_filter_state(
    folder: AnyPath, state: dict[str, Any], config: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the state of the policy's MeanStdFilter, if it has one. Refuses unknown connectors."""
    filter_state = None
    for _, connectors in (state.get("connector_configs") or {}).values():
        for full_name, connector_state in connectors:
            name = full_name.removesuffix("Connector")
            if name not in _OLD_STACK_CONNECTORS:
                raise unsupported(f"the connector {name}")
            if "MeanStd" in name:
                filter_state = connector_state
    name = name_of(config.get("observation_filter", "NoFilter"))
    if filter_state is not None or name == "NoFilter":
        return filter_state
    if name not in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
        raise unsupported(f"the observation filter {name}")

    # Without connectors, the statistics are the worker's and not the policy's.
    file = folder.parent.parent / "algorithm_state.pkl"
    if not file.is_file():
        raise CheckpointError(
            f"the statistics of its {name} are in algorithm_state.pkl. Give the whole checkpoint."
        )
    return fields_of(read_pickle(file)["worker"]["filters"][folder.name])


def _rebuild_model(policy_class: str, config: dict[str, Any], saved: ImportedPolicy) -> Policy:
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
    return _old_stack_mlp(saved, config, is_masked).to_policy()


def _old_stack_mlp(saved: ImportedPolicy, config: dict[str, Any], is_masked: bool) -> ImportedMLP:
    spec = _policy_spec(saved)
    weights = CheckpointWeights(saved.parameters)
    complex_layers = ("flatten", "one_hot", "post_fc_stack")
    if any(name.startswith(complex_layers) for name in weights.unused_names()):
        raise unsupported("the old stack's ComplexInputNetwork")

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
        rescales_actions=saved.rescales_actions,
        obs_filter=saved.obs_filter,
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


def _check_algorithm(class_name: str) -> None:
    if match := _OTHER_ALGORITHM.match(class_name):
        raise other_algorithm(match[1])


def _mask_source(observation_space: Space, is_default_model: bool) -> MaskSource:
    """Return where a model finds its mask. RLlib's default models use none."""
    if isinstance(observation_space, spaces.Dict) and not is_default_model:
        for name in STANDARD_NAMES:
            if name in observation_space.spaces:
                return MaskSource("obs", (name,))
    return MaskSource("absent")


def _policy_spec(saved: ImportedPolicy) -> PolicySpec:
    if any(is_integer_box(leaf) for _, leaf in leaves(saved.action_space, "action")):
        raise unsupported("a Box of whole numbers as an action")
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
