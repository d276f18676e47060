"""RLlib's checkpoints: which folder holds what, and what stands between module and environment."""

import json
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from maskrl.errors import CheckpointError
from maskrl.interop.pickle_access import fields_of, name_of, reading, space_of, unfaithful
from maskrl.interop.rllib.models import MADE_WITH, ConnectorConfig, new_stack, old_stack, pickled
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team

_NEWEST = 2
"""The major `checkpoint_version`."""
_MODULES = ("learner_group", "learner", "rl_module")
_HARMLESS = {
    *("AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad"),
    *("AddStatesFromEpisodesToBatch", "AgentToModuleMapping", "BatchIndividualItems"),
    *("NumpyToTensor", "GetActions", "TensorToNumpy", "UnBatchToIndividualItems"),
    *("ModuleToAgentUnmapping", "RemoveSingleTsTimeRankFromBatch", "NormalizeAndClipActions"),
    "ListifyDataForVectorEnv",
}


def read_rllib(path: Path) -> tuple[Policy | Team, dict[str, Any]]:
    """Also returns what it says about its run."""
    path = path.resolve()
    root, about = _root_of(path), _about(path)
    with reading(path, "an RLlib checkpoint"):
        if (path / "policy_state.pkl").is_file():
            return old_stack(path), about
        is_old = (path / "policies").is_dir()
        if (folder := path / "policies" if is_old else _modules_in(path)) is None:
            return new_stack(path, _surroundings(root)), about
        surroundings = ConnectorConfig() if is_old else _surroundings(root)
        policies = {}
        for own in sorted(x for x in folder.iterdir() if x.is_dir()):
            with reading(own, "an RLlib policy"):
                policies[own.name] = old_stack(own) if is_old else new_stack(own, surroundings)
        for name in set(about.pop("policy_ids", ())) - policies.keys():
            raise CheckpointError(f"the policy {name!r} is missing from {folder}. Copy it too.")
        if not policies:
            raise CheckpointError(f"{folder} holds no policy. Copy the whole checkpoint.")
    if list(policies) == ["default_policy"]:
        return policies["default_policy"], about
    return Team(
        dict(policies), PolicyMapping(next(iter(policies)) if len(policies) == 1 else None)
    ), about


def config_of(root: Path) -> dict[str, Any]:
    """The algorithm's config, with stand-ins for its code."""
    if (root / "policies").is_dir():
        return fields_of(pickled(root / "algorithm_state.pkl")["config"])
    arguments, keywords = pickled(root / MADE_WITH)["ctor_args_and_kwargs"]
    return fields_of(arguments[0] if arguments else keywords["config"])


def _root_of(path: Path) -> Path | None:
    """The algorithm's folder, also if `path` is a part of it."""
    inside = [x for x in (path, *path.parents[:4]) if (x / _MODULES[0]).is_dir()]
    return next((x for x in inside if (x / MADE_WITH).is_file()), None)


def _modules_in(path: Path) -> Path | None:
    """None if `path` is one module's folder."""
    for depth in range(len(_MODULES)):
        if (folder := path.joinpath(*_MODULES[depth:])).is_dir():
            return folder
    kind = name_of(pickled(path / MADE_WITH)["class"])
    if kind.endswith("MultiRLModule") or any(x.is_dir() for x in path.iterdir()):
        if not kind.startswith("ray.rllib.core.rl_module."):
            raise CheckpointError(
                f"it holds a {kind}, but no {'/'.join(_MODULES)} in it. Give the whole checkpoint, "
                "or one module's folder."
            )
        return path
    return None


def _about(path: Path) -> dict[str, Any]:
    about: dict[str, Any] = {"format": "RLlib"}
    for file in (path / "rllib_checkpoint.json", path / "metadata.json"):
        if file.is_file():
            with reading(file, "RLlib's metadata"):
                metadata = json.loads(file.read_bytes())
                version = str(metadata.get("checkpoint_version", _NEWEST))
                if int(version.partition(".")[0]) > _NEWEST:
                    raise CheckpointError(
                        f"it has checkpoint_version {version}, and maskrl reads versions 1 and "
                        f"{_NEWEST}. Upgrade maskrl."
                    )
                about["format"] = f"RLlib {metadata.get('ray_version', '')}".strip()
                about |= {"policy_ids": metadata["policy_ids"]} if "policy_ids" in metadata else {}
            break
    return about


def _surroundings(root: Path | None) -> ConnectorConfig:
    if root is None:
        return ConnectorConfig()
    if (multi := root.joinpath(*_MODULES, MADE_WITH)).is_file():
        kind = name_of(pickled(multi)["class"])
        if not kind.startswith("ray.rllib.core.rl_module."):
            raise unfaithful(f"the custom module {kind}")
    config, unflattened = config_of(root), None
    for name in ("env_to_module_connector", "module_to_env_connector"):
        files = [root / x / name / MADE_WITH for x in ("env_runner", "eval_env_runner")]
        if (file := next(filter(Path.is_file, files), None)) is None:
            if config.get(f"_{name}") is not None:
                raise unfaithful(f"a custom {name}")
            continue
        arguments, keywords = pickled(file)["ctor_args_and_kwargs"]
        for kind, _, own in keywords["connectors"]:
            short = name_of(kind).rpartition(".")[2] * name_of(kind).startswith("ray.rllib.")
            if short == "FlattenObservations" and not (
                own.get("keys_to_remove") or own.get("agent_ids")
            ):
                unflattened = _one_space(space_of(arguments[0]), bool(own.get("multi_agent")))
            elif short not in _HARMLESS:
                raise unfaithful(f"the connector {name_of(kind)}")
    return ConnectorConfig(bool(config.get("normalize_actions", True)), unflattened)


def _one_space(space: Space, by_agent: bool) -> Space:
    if not (by_agent and isinstance(space, spaces.Dict)):
        return space
    first, *others = space.spaces.values()
    if any(other != first for other in others):
        raise unfaithful("the connector FlattenObservations on agents whose spaces differ")
    return first
