"""Reads an RLlib checkpoint: finds its policies' folders, and checks its connectors.

An algorithm's folder is laid out in one of two ways, and the user may give any level of it:

    new API stack                                   old API stack
    learner_group/learner/rl_module/POLICY/         policies/POLICY/policy_state.pkl
    env_runner/env_to_module_connector/             algorithm_state.pkl
    env_runner/module_to_env_connector/
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from maskrl.errors import CheckpointError
from maskrl.interop.pickle_access import (
    as_checkpoint_errors,
    fields_of,
    name_of,
    space_of,
    unsupported,
)
from maskrl.interop.rllib.models import (
    CONSTRUCTOR_FILE,
    ConnectorConfig,
    read_new_stack_policy,
    read_old_stack_policy,
    read_pickle,
)
from maskrl.policy.group import PolicyGroup
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team

_NEWEST_VERSION = 2
"""The highest major `checkpoint_version` that is read."""
_MODULES_PATH = ("learner_group", "learner", "rl_module")
"""The way from an algorithm's folder to the one that has a folder for each module."""
_BUILT_IN_MODULES = "ray.rllib.core.rl_module."
"""The package of RLlib's own containers of modules."""
_DEFAULT_CONNECTORS = {
    "AddObservationsFromEpisodesToBatch",
    "AddStatesFromEpisodesToBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AgentToModuleMapping",
    "BatchIndividualItems",
    "GetActions",
    "ListifyDataForVectorEnv",
    "ModuleToAgentUnmapping",
    "NormalizeAndClipActions",
    "NumpyToTensor",
    "RemoveSingleTsTimeRankFromBatch",
    "TensorToNumpy",
    "UnBatchToIndividualItems",
}
"""The connectors that RLlib adds by itself, whose work an imported policy reproduces."""


class _RLlibMetadata(NamedTuple):
    """What a checkpoint's JSON file says."""

    format: str = "RLlib"
    """The format's name, with Ray's version if that is known."""
    policy_ids: Any = ()


def read_rllib(path: Path) -> tuple[Policy | Team, dict[str, Any]]:
    """Return the policy or team in a checkpoint, and what the checkpoint says about its run."""
    path = path.resolve()
    root = _algorithm_folder(path)
    metadata = _read_metadata(path)
    run_info = {"format": metadata.format}
    with as_checkpoint_errors(path, "an RLlib checkpoint"):
        if (path / "policy_state.pkl").is_file():
            return read_old_stack_policy(path), run_info
        is_old_stack = (path / "policies").is_dir()
        folder = path / "policies" if is_old_stack else _modules_folder(path)
        if folder is None:
            return read_new_stack_policy(path, _connector_config(root)), run_info
        policies = _read_policies(folder, root, is_old_stack)
        missing = set(metadata.policy_ids) - policies.keys()
        if missing:
            name = min(missing, key=str)
            raise CheckpointError(f"the policy {name!r} is missing from {folder}. Copy it too.")
    if not policies:
        raise CheckpointError(f"{folder} holds no policy. Copy the whole checkpoint.")
    if list(policies) == ["default_policy"]:
        return policies["default_policy"], run_info
    # RLlib's mapping is a function, so the user must give it again unless there is no choice.
    only_name = next(iter(policies)) if len(policies) == 1 else None
    return Team(PolicyGroup(dict(policies), PolicyMapping(only_name))), run_info


def _read_policies(folder: Path, root: Path | None, is_old_stack: bool) -> dict[str, Policy]:
    """Read each folder within `folder` as a policy of that name."""
    connectors = ConnectorConfig() if is_old_stack else _connector_config(root)
    policies = {}
    for policy_folder in sorted(child for child in folder.iterdir() if child.is_dir()):
        with as_checkpoint_errors(policy_folder, "an RLlib policy"):
            if is_old_stack:
                policies[policy_folder.name] = read_old_stack_policy(policy_folder)
            else:
                policies[policy_folder.name] = read_new_stack_policy(policy_folder, connectors)
    return policies


def _algorithm_folder(path: Path) -> Path | None:
    """Return the folder of the new-stack algorithm that `path` is or lies within, if any."""
    for folder in (path, *path.parents[:4]):
        if (folder / _MODULES_PATH[0]).is_dir() and (folder / CONSTRUCTOR_FILE).is_file():
            return folder
    return None


def _modules_folder(path: Path) -> Path | None:
    """Return the folder that has a folder for each module, or None if `path` is one module's."""
    for depth in range(len(_MODULES_PATH)):
        folder = path.joinpath(*_MODULES_PATH[depth:])
        if folder.is_dir():
            return folder
    saved_class = name_of(read_pickle(path / CONSTRUCTOR_FILE)["class"])
    if not saved_class.endswith("MultiRLModule") and not any(x.is_dir() for x in path.iterdir()):
        return None
    if not saved_class.startswith(_BUILT_IN_MODULES):
        raise CheckpointError(
            f"it holds a {saved_class}, but no {'/'.join(_MODULES_PATH)} in it. Give the whole "
            "checkpoint, or one module's folder."
        )
    return path


def _read_metadata(path: Path) -> _RLlibMetadata:
    file = _first_existing([path / "rllib_checkpoint.json", path / "metadata.json"])
    if file is None:
        return _RLlibMetadata()
    with as_checkpoint_errors(file, "RLlib's metadata"):
        metadata = json.loads(file.read_bytes())
        version = str(metadata.get("checkpoint_version", _NEWEST_VERSION))
        major, _, _ = version.partition(".")
        if int(major) > _NEWEST_VERSION:
            raise CheckpointError(
                f"it has checkpoint_version {version}, and maskrl reads versions 1 and "
                f"{_NEWEST_VERSION}. Upgrade maskrl."
            )
        return _RLlibMetadata(
            format=f"RLlib {metadata.get('ray_version', '')}".strip(),
            policy_ids=metadata.get("policy_ids", ()),
        )


def _read_algorithm_config(root: Path) -> dict[str, Any]:
    """Return the algorithm's config, with stand-ins for its code."""
    if (root / "policies").is_dir():
        return fields_of(read_pickle(root / "algorithm_state.pkl")["config"])
    args, kwargs = read_pickle(root / CONSTRUCTOR_FILE)["ctor_args_and_kwargs"]
    return fields_of(args[0] if args else kwargs["config"])


def _connector_config(root: Path | None) -> ConnectorConfig:
    """Find out what stands between the modules and the environment, and refuse the unknown."""
    if root is None:
        return ConnectorConfig()
    container_file = root.joinpath(*_MODULES_PATH, CONSTRUCTOR_FILE)
    if container_file.is_file():
        container_class = name_of(read_pickle(container_file)["class"])
        if not container_class.startswith(_BUILT_IN_MODULES):
            raise unsupported(f"the custom module {container_class}")

    config = _read_algorithm_config(root)
    unflattened_space = None
    for pipeline in ("env_to_module_connector", "module_to_env_connector"):
        runners = (root / "env_runner", root / "eval_env_runner")
        file = _first_existing([runner / pipeline / CONSTRUCTOR_FILE for runner in runners])
        if file is None:
            if config.get(f"_{pipeline}") is not None:
                raise unsupported(f"a custom {pipeline}")
            continue
        args, kwargs = read_pickle(file)["ctor_args_and_kwargs"]
        for connector_class, _, connector_kwargs in kwargs["connectors"]:
            name = _built_in_name(connector_class)
            if name == "FlattenObservations" and _flattens_everything(connector_kwargs):
                unflattened_space = space_of(args[0])
                if connector_kwargs.get("multi_agent"):
                    unflattened_space = _space_of_every_agent(unflattened_space)
            elif name not in _DEFAULT_CONNECTORS:
                raise unsupported(f"the connector {name_of(connector_class)}")
    return ConnectorConfig(
        rescales_actions=bool(config.get("normalize_actions", True)),
        unflattened_space=unflattened_space,
    )


def _built_in_name(pickled_class: Any) -> str | None:
    """Return a class's name without its module, or None if the class is not RLlib's."""
    full_name = name_of(pickled_class)
    if not full_name.startswith("ray.rllib."):
        return None
    return full_name.split(".")[-1]


def _flattens_everything(connector_kwargs: dict[str, Any]) -> bool:
    return not (connector_kwargs.get("keys_to_remove") or connector_kwargs.get("agent_ids"))


def _space_of_every_agent(space_by_agent: Space) -> Space:
    if not isinstance(space_by_agent, spaces.Dict):
        return space_by_agent
    first, *others = space_by_agent.spaces.values()
    if any(other != first for other in others):
        raise unsupported("the connector FlattenObservations on agents whose spaces differ")
    return first


def _first_existing(files: list[Path]) -> Path | None:
    return next((file for file in files if file.is_file()), None)
