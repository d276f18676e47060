"""Reads one RLlib policy's files: an RLModule of the new API stack, or a policy of the old."""

import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.data.formats import rllib_episodes
from maskrl.errors import CheckpointError, say
from maskrl.interop.archives import AnyPath, parent_of, read_file
from maskrl.interop.imported import ImportedPolicy, mask_in_observation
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
from maskrl.interop.rllib.models import (
    DEFAULT_MODULE,
    custom_modules_in,
    rebuild_model,
    rebuild_module,
)
from maskrl.safe_pickle import plain_value
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import Keys, leaves

CONSTRUCTOR_FILE = "class_and_ctor_args.pkl"
"""The file in which each part of a new-stack checkpoint has its class and its arguments."""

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
            return rllib_episodes.decode_msgpack(read_file(file))
    file = folder / f"{stem}.pt"  # The older name of the same pickle.
    if not file.is_file():
        file = folder / f"{stem}.pkl"
    return plain_value(read_pickle(file))


# The new API stack.


def read_new_stack_policy(folder: AnyPath, connectors: ConnectorConfig) -> ImportedPolicy:
    """Read the folder of one RLModule."""
    constructor = read_pickle(folder / CONSTRUCTOR_FILE)
    module_class = name_of(constructor["class"])
    check_algorithm(module_class)
    args, kwargs = constructor["ctor_args_and_kwargs"]
    if args:  # Up to Ray 2.37, the arguments are the fields of one RLModuleConfig.
        kwargs = fields_of(args[0])
        kwargs["model_config"] = kwargs["model_config_dict"]
    observation_space = connectors.env_space or space_of(kwargs["observation_space"])
    action_space = space_of(kwargs["action_space"])

    obs_filter: ObsFilter = {}
    if connectors.filter_state is not None:
        state = connectors.filter_state
        flat_order = _sorted_keys(observation_space) if connectors.filters_flattened else None
        obs_filter = read_filter(state, observation_space, flat_order)
    has_box = any(isinstance(x, spaces.Box) for _, x in leaves(action_space, "action"))
    if connectors.rescales_actions is None and has_box:
        say("a lone module does not tell normalize_actions, so RLlib's default, True, is taken.")
    is_default = bool(DEFAULT_MODULE.fullmatch(module_class))
    return ImportedPolicy(
        path=Path(str(folder)),
        parameters=read_state(folder, "module_state"),
        observation_space=observation_space,
        action_space=action_space,
        mask_source=mask_source_of(observation_space, is_default),
        rebuild=partial(rebuild_module, module_class, kwargs),
        obs_filter=obs_filter,
        rescales_actions=connectors.rescales_actions is not False,
    )


# The old API stack.


def read_old_stack_policy(folder: AnyPath) -> ImportedPolicy:
    """Read the folder of one policy with a ModelV2."""
    state = read_pickle(folder / "policy_state.pkl")
    saved_spec = state["policy_spec"]
    config = fields_of(saved_spec["config"])
    policy_class = name_of(saved_spec["policy_class"])
    check_algorithm(policy_class)
    if config.get("framework", config.get("framework_str")) in ("tf", "tf2", "tfe"):
        raise unsupported(f"TensorFlow ({policy_class})")
    if config["model"].get("custom_preprocessor"):
        name = name_of(config["model"]["custom_preprocessor"])
        raise unsupported(f"the custom_preprocessor {name}")

    observation_space = _old_stack_space(saved_spec["observation_space"])
    is_default = not (config["model"].get("custom_model") or custom_modules_in(config))
    distribution = config["model"].get("custom_action_dist")
    input_order = _preprocessor_order(observation_space, config)
    return ImportedPolicy(
        path=Path(str(folder)),
        parameters=plain_value(state["weights"]),
        observation_space=observation_space,
        action_space=_old_stack_space(saved_spec["action_space"]),
        mask_source=mask_source_of(observation_space, is_default),
        rebuild=partial(rebuild_model, policy_class, config, input_order),
        obs_filter=_old_stack_filter(folder, state, config, observation_space, input_order),
        rescales_actions=bool(config.get("normalize_actions", True)),
        custom_distribution=name_of(distribution) if distribution else None,
    )


def _preprocessor_order(space: Space, config: dict[str, Any]) -> list[Keys]:
    """Return the leaves' keys in the order in which the old stack joins them.

    Its preprocessor expects the space's order. It takes an OrderedDict as it comes, and sorts any
    other dict, which fails unless the sorted leaves have the same shapes.
    """
    shapes = {keys: leaf.shape for keys, leaf in leaves(space, "obs")}
    sorted_keys = _sorted_keys(space)
    if config.get("_disable_preprocessor_api") or list(shapes) == sorted_keys:
        return sorted_keys
    if [shapes[keys] for keys in sorted_keys] != list(shapes.values()):
        return list(shapes)
    if not config["model"].get("custom_model"):
        warnings.warn(
            f"The keys of {space} are not sorted, and the checkpoint does not tell in which order "
            "RLlib joined them. They are sorted, as RLlib sorts a plain dict. If the environment "
            "gave an OrderedDict, record the policy in RLlib and clone it with BC instead.",
            stacklevel=2,
        )
    return sorted_keys


def _old_stack_filter(
    folder: AnyPath,
    state: dict[str, Any],
    config: dict[str, Any],
    space: Space,
    input_order: list[Keys],
) -> ObsFilter:
    """Return what the preprocessor and then the observation filter do to the leaves."""
    has_preprocessor = not config.get("_disable_preprocessor_api")
    obs_filter = {}
    filter_state = _old_stack_filter_state(folder, state, config)
    if filter_state is not None:
        is_flattened = has_preprocessor and not isinstance(space, spaces.Box | spaces.MultiBinary)
        obs_filter = dict(read_filter(filter_state, space, input_order if is_flattened else None))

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
    file = parent_of(parent_of(folder)) / "algorithm_state.pkl"
    if not file.is_file():
        raise CheckpointError(
            f"the statistics of its {name} are in algorithm_state.pkl. Give the whole checkpoint."
        )
    return fields_of(read_pickle(file)["worker"]["filters"][folder.name])


def _old_stack_space(saved: dict[str, Any]) -> Space:
    """Rebuild a space from RLlib's description, as it was before any preprocessor."""
    return described_space(saved.get("original_space", saved)["space"])


# Both stacks.


def described_space(description: dict[str, Any]) -> Space:
    """Rebuild a space from RLlib's description of it."""
    space = rllib_episodes.decode_space(plain_value(description))
    if space is None:
        raise unsupported(f"a space of the kind {description['space']}")
    return space


def _sorted_keys(space: Space) -> list[Keys]:
    return sorted(keys for keys, _ in leaves(space, "obs"))


def check_algorithm(class_name: str) -> None:
    """Refuse a module's or policy's class if it is of an algorithm that is not read."""
    if match := _OTHER_ALGORITHM.match(class_name):
        raise other_algorithm(match[1])


def mask_source_of(observation_space: Space, is_default_model: bool) -> MaskSource:
    """Return where a model finds its mask. RLlib's default models use none."""
    source = None if is_default_model else mask_in_observation(observation_space)
    return source or MaskSource("absent")
