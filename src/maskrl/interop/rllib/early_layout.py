"""Reads the new API stack as Ray 2.31 and its neighbours saved it.

Each module is in learner/module_state/POLICY/, described in JSON. Connectors were not saved.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from maskrl.errors import CheckpointError
from maskrl.interop.archives import AnyPath, read_file
from maskrl.interop.imported import ImportedPolicy
from maskrl.interop.pickle_access import as_checkpoint_errors, fields_of, unsupported
from maskrl.interop.rllib.models import DEFAULT_MODULE, rebuild_module
from maskrl.interop.rllib.policies import (
    check_algorithm,
    described_space,
    mask_source_of,
    read_pickle,
)
from maskrl.interop.torch_files import read_tensors

_MODULES_PATH = ("learner", "module_state")


def has_early_layout(root: AnyPath) -> bool:
    """Tell whether this is the folder of an algorithm that was saved in this way."""
    return root.joinpath(*_MODULES_PATH).is_dir() and not (root / "policies").is_dir()


def read_early_policies(root: AnyPath) -> dict[str, ImportedPolicy]:
    """Read each of an algorithm's modules, by name."""
    config = fields_of(read_pickle(root / "algorithm_state.pkl")["config"])
    if config["framework_str"] != "torch":
        raise unsupported("TensorFlow")
    for pipeline in ("env_to_module_connector", "module_to_env_connector"):
        if config.get(f"_{pipeline}") is not None:
            raise unsupported(f"a custom {pipeline}")

    modules = root.joinpath(*_MODULES_PATH)
    policies = {}
    for name in sorted(child.name for child in modules.iterdir() if child.is_dir()):
        with as_checkpoint_errors(modules / name, "an RLlib policy"):
            policies[name] = _read_module(modules / name, config)
    if not policies:
        raise CheckpointError(f"{modules} holds no policy. Copy the whole checkpoint.")
    return policies


def _read_module(folder: AnyPath, config: dict[str, Any]) -> ImportedPolicy:
    module_spec = json.loads(read_file(folder / "rl_module_metadata.json"))["module_spec_dict"]
    module_class = module_spec["module_class"]
    check_algorithm(module_class)
    module_config = module_spec["module_config"]
    observation_space = described_space(module_config["observation_space"])
    kwargs = {
        "model_config": module_config["model_config_dict"],
        "catalog_class": module_config["catalog_class_path"] or None,
    }
    return ImportedPolicy(
        path=Path(str(folder)),
        parameters=read_tensors(read_file(folder / "module_state_dir" / "module_state.pt")),
        observation_space=observation_space,
        action_space=described_space(module_config["action_space"]),
        mask_source=mask_source_of(observation_space, bool(DEFAULT_MODULE.fullmatch(module_class))),
        rebuild=partial(rebuild_module, module_class, kwargs),
        rescales_actions=bool(config["normalize_actions"]),
    )
