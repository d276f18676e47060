"""Reads an RLlib checkpoint: finds its policies' folders, and checks its connectors.

An algorithm's folder is laid out in one of two ways, and the user may give any level of it:

    new API stack                                   old API stack
    learner_group/learner/rl_module/POLICY/         policies/POLICY/policy_state.pkl
    env_runner/env_to_module_connector/             algorithm_state.pkl
    env_runner/module_to_env_connector/

`early_layout` reads a third way, in which the new stack was saved at first.
"""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from maskrl.errors import CheckpointError, say
from maskrl.interop.archives import AnyPath, open_zip, parent_of, read_file
from maskrl.interop.detection import is_single_file_checkpoint, rllib_folders_in
from maskrl.interop.imported import ImportedCheckpoint, ImportedPolicy
from maskrl.interop.pickle_access import (
    as_checkpoint_errors,
    fields_of,
    name_of,
    space_of,
    unsupported,
)
from maskrl.interop.rllib.early_layout import has_early_layout, read_early_policies
from maskrl.interop.rllib.policies import (
    CONSTRUCTOR_FILE,
    ConnectorConfig,
    read_new_stack_policy,
    read_old_stack_policy,
    read_pickle,
    read_state,
)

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


class _Connectors(NamedTuple):
    """An algorithm's connectors."""

    config: ConnectorConfig
    filter_states: dict[Any, Any]
    """The state of a MeanStdFilter for each agent, if there is one. A lone agent is None."""
    filter_space: Any = None
    """The space that the filter reads, which for several agents is a Dict by agent."""

    def for_agent(self, agent: Any) -> ConnectorConfig:
        space = self.config.env_space
        if space is None:  # The module's own space has the filter's bounds.
            space = self.filter_space if agent is None else self.filter_space[agent]
        return self.config._replace(filter_state=self.filter_states[agent], env_space=space)

    def for_module(self, name: str) -> ConnectorConfig:
        if not self.filter_states:
            return self.config
        if len(self.filter_states) == 1:
            return self.for_agent(*self.filter_states)
        if name not in self.filter_states:
            raise unsupported("a MeanStdFilter for each agent, and a mapping that is code")
        say(f"the policy {name!r} takes the MeanStdFilter of the agent of that name.")
        return self.for_agent(name)


def read_rllib(path: Path) -> ImportedCheckpoint:
    """Read a checkpoint's folder, or a zip that holds one."""
    if is_single_file_checkpoint(path):
        with as_checkpoint_errors(path, "an RLlib checkpoint"):
            raise unsupported("the old single-file format of RLlib in Ray 2.0 and earlier")
    if path.is_dir():
        return _read_folder(path.resolve())
    with as_checkpoint_errors(path, "a zip of an RLlib checkpoint"), open_zip(path) as archive:
        folders = rllib_folders_in(archive.namelist())
        if len(folders) > 1:
            raise CheckpointError(
                f"it holds {len(folders)} checkpoints ({', '.join(folders[:8])}). Unpack it, and "
                "give one of them."
            )
        return _read_folder(zipfile.Path(archive, folders[0]))


def _read_folder(path: AnyPath) -> ImportedCheckpoint:
    root = _algorithm_folder(path)
    metadata = _read_metadata(path)
    run_info = {"format": metadata.format}
    with as_checkpoint_errors(path, "an RLlib checkpoint"):
        if (path / "policy_state.pkl").is_file():
            return ImportedCheckpoint(read_old_stack_policy(path), run_info)
        if has_early_layout(path):
            return _checkpoint_of(read_early_policies(path), run_info)
        is_old_stack = (path / "policies").is_dir()
        if not is_old_stack and not (path / CONSTRUCTOR_FILE).is_file():
            raise _no_policies()
        folder = path / "policies" if is_old_stack else _modules_folder(path, root)
        connectors = _read_connectors(None if is_old_stack else root)
        if folder is None:
            module = read_new_stack_policy(path, connectors.for_module(path.name))
            return ImportedCheckpoint(module, run_info)

        folders = {child.name: child for child in folder.iterdir() if child.is_dir()}
        missing = set(metadata.policy_ids) - folders.keys()
        if missing:
            name = min(missing, key=str)
            raise CheckpointError(f"the policy {name!r} is missing from {folder}. Copy it too.")
        if not folders:
            raise CheckpointError(f"{folder} holds no policy. Copy the whole checkpoint.")
        if len(folders) == 1 and len(connectors.filter_states) > 1:
            say("each agent has its own MeanStdFilter, so each gets a copy of the one policy.")
            (shared,) = folders.values()
            copies = {
                str(agent): read_new_stack_policy(shared, connectors.for_agent(agent))
                for agent in connectors.filter_states
            }
            return ImportedCheckpoint(copies, run_info, mapping="{agent}")

        policies = {}
        for name in sorted(folders):
            with as_checkpoint_errors(folders[name], "an RLlib policy"):
                if is_old_stack:
                    policies[name] = read_old_stack_policy(folders[name])
                else:
                    config = connectors.for_module(name)
                    policies[name] = read_new_stack_policy(folders[name], config)
    return _checkpoint_of(policies, run_info)


def _checkpoint_of(
    policies: dict[str, ImportedPolicy], run_info: dict[str, Any]
) -> ImportedCheckpoint:
    if list(policies) == ["default_policy"]:
        return ImportedCheckpoint(policies["default_policy"], run_info)
    # RLlib's mapping is a function, so the user must give it again unless there is no choice.
    only_name = next(iter(policies)) if len(policies) == 1 else None
    return ImportedCheckpoint(policies, run_info, mapping=only_name)


def _no_policies() -> CheckpointError:
    return CheckpointError(
        f"it has neither policies/ nor {'/'.join(_MODULES_PATH)}, where RLlib puts the weights. "
        "Copy the whole checkpoint."
    )


def _algorithm_folder(path: AnyPath) -> AnyPath | None:
    """Return the folder of the new-stack algorithm that `path` is or lies within, if any."""
    folder = path
    for _ in range(len(_MODULES_PATH) + 2):
        if (folder / _MODULES_PATH[0]).is_dir() and (folder / CONSTRUCTOR_FILE).is_file():
            return folder
        if isinstance(folder, zipfile.Path) and not folder.at:
            break
        folder = parent_of(folder)
    return None


def _modules_folder(path: AnyPath, root: AnyPath | None) -> AnyPath | None:
    """Return the folder that has a folder for each module, or None if `path` is one module's."""
    for depth in range(len(_MODULES_PATH)):
        folder = path.joinpath(*_MODULES_PATH[depth:])
        if folder.is_dir():
            return folder
    saved_class = name_of(read_pickle(path / CONSTRUCTOR_FILE)["class"])
    is_connector = saved_class.startswith(("ray.rllib.connectors.", "ray.rllib.env."))
    if is_connector or parent_of(path).name.endswith("_connector"):
        raise CheckpointError(
            f"it holds a checkpoint's connectors ({saved_class.split('.')[-1]}), and no weights. "
            f"Give the checkpoint's root{f', {root}' if root else ''}."
        )
    if not saved_class.endswith("MultiRLModule") and not any(x.is_dir() for x in path.iterdir()):
        return None
    if not saved_class.startswith(_BUILT_IN_MODULES):
        raise CheckpointError(
            f"it holds a {saved_class}, but no {'/'.join(_MODULES_PATH)} in it. Give the whole "
            "checkpoint, or one module's folder."
        )
    return path


def _read_metadata(path: AnyPath) -> _RLlibMetadata:
    file = _first_existing([path / "rllib_checkpoint.json", path / "metadata.json"])
    if file is None:
        return _RLlibMetadata()
    with as_checkpoint_errors(file, "RLlib's metadata"):
        metadata = json.loads(read_file(file))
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


def _read_algorithm_config(root: AnyPath) -> dict[str, Any]:
    """Return the algorithm's config, with stand-ins for its code."""
    args, kwargs = read_pickle(root / CONSTRUCTOR_FILE)["ctor_args_and_kwargs"]
    return fields_of(args[0] if args else kwargs["config"])


def _read_connectors(root: AnyPath | None) -> _Connectors:
    """Find out what stands between the modules and the environment, and refuse the unknown."""
    if root is None:
        return _Connectors(ConnectorConfig(), {})
    container_file = root.joinpath(*_MODULES_PATH, CONSTRUCTOR_FILE)
    if container_file.is_file():
        container_class = name_of(read_pickle(container_file)["class"])
        if not container_class.startswith(_BUILT_IN_MODULES):
            raise unsupported(f"the custom module {container_class}")

    config = _read_algorithm_config(root)
    env_space = None
    filter_states: dict[Any, Any] = {}
    filter_space = None
    filters_flattened = False
    for pipeline in ("env_to_module_connector", "module_to_env_connector"):
        runners = (root / "env_runner", root / "eval_env_runner")
        file = _first_existing([runner / pipeline / CONSTRUCTOR_FILE for runner in runners])
        if file is None:
            if config.get(f"_{pipeline}") is not None:
                raise unsupported(f"a custom {pipeline}")
            continue
        args, kwargs = read_pickle(file)["ctor_args_and_kwargs"]
        pieces = kwargs["connectors"] if "connectors" in kwargs else _pieces_in(parent_of(file))
        for connector_class, _, connector_kwargs in pieces:
            name = _built_in_name(connector_class)
            if name == "FlattenObservations" and _flattens_everything(connector_kwargs):
                env_space = space_of(args[0])
                if connector_kwargs.get("multi_agent"):
                    env_space = _space_of_every_agent(env_space)
            elif name == "MeanStdFilter" and not filter_states:
                filter_states = read_state(parent_of(file) / name, "state")
                filter_space = space_of(args[0])
                filters_flattened = env_space is not None
            elif name not in _DEFAULT_CONNECTORS:
                raise unsupported(f"the connector {name_of(connector_class)}")
    connector_config = ConnectorConfig(
        rescales_actions=bool(config.get("normalize_actions", True)),
        env_space=env_space,
        filters_flattened=filters_flattened,
    )
    return _Connectors(connector_config, filter_states, filter_space)


def _pieces_in(pipeline: AnyPath) -> list[tuple[Any, Any, dict[str, Any]]]:
    """Return each connector's class and arguments, for a pipeline of Ray 2.37 or earlier.

    That does not store their order. A filter that reads a Box comes after any flattening.
    """
    early: list[tuple[Any, Any, dict[str, Any]]] = []
    late: list[tuple[Any, Any, dict[str, Any]]] = []
    for name in sorted(child.name for child in pipeline.iterdir()):
        folder = pipeline / name
        if folder.is_dir():
            constructor = read_pickle(folder / CONSTRUCTOR_FILE)
            args, kwargs = constructor["ctor_args_and_kwargs"]
            is_filter = _built_in_name(constructor["class"]) == "MeanStdFilter"
            is_early = is_filter and not isinstance(space_of(args[0]), spaces.Box)
            (early if is_early else late).append((constructor["class"], args, kwargs))
    return early + late  # By name, FlattenObservations is before MeanStdFilter.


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


def _first_existing(files: list[AnyPath]) -> AnyPath | None:
    return next((file for file in files if file.is_file()), None)
