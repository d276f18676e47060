"""Describes a checkpoint for `maskrl inspect`. It needs none of the user's code."""

from pathlib import Path
from typing import Any

from maskrl.interop.detection import detect_format
from maskrl.interop.load import read_checkpoint
from maskrl.interop.pickle_access import UnsupportedCheckpoint
from maskrl.policy import checkpoint
from maskrl.policy.checkpoint import StateDict, strip_prefix
from maskrl.spec import spaces
from maskrl.spec.masks.source import MaskSource


def summarize_checkpoint(path: Path, vec_normalize: str | None = None) -> dict[str, Any]:
    """Describe a checkpoint of any format in values that JSON can hold."""
    try:
        description, arrays, summary = read_checkpoint(path, vec_normalize)
    except UnsupportedCheckpoint as error:
        return {
            "format": detect_format(path).tool,
            "policy_names": _rllib_policy_names(path),
            "cannot_be_loaded": str(error),
        }
    with checkpoint.reporting_damage(path, "policy"):
        if (path / "run.json").is_file():
            run = checkpoint.read_document(path, "run")
            summary["algorithm"] = run["algorithm"]
            summary["steps"] = run["counts"]["steps"]
            summary["env"] = (run["env"] or {}).get("name")
        if "team" in description:
            return summary | _team_summary(description, arrays)
        return summary | _policy_summary(description, arrays)


def checkpoint_summary_text(summary: dict[str, Any]) -> str:
    """Lay a summary out as a line for each value that is not empty, and a block for each policy."""
    lines = []
    for key, value in summary.items():
        if value and key != "policies":
            lines.append(f"{key.replace('_', ' '):19}{value}")
    for name, policy_summary in summary.get("policies", {}).items():
        lines += ["", checkpoint_summary_text({"policy": name} | policy_summary)]
    return "\n".join(lines)


def _rllib_policy_names(path: Path) -> list[str]:
    """Return the names of the folders that hold a policy's weights."""
    state_files = [*path.rglob("module_state.*"), *path.rglob("policy_state.*")]
    return sorted(file.parent.name for file in state_files if file.parent.name != "rl_module")


def _team_summary(description: dict[str, Any], arrays: StateDict) -> dict[str, Any]:
    policies = {}
    for index, entry in enumerate(description["team"]):
        if "policy" in entry:
            policies[entry["name"]] = _policy_summary(
                entry["policy"], strip_prefix(str(index), arrays)
            )
        else:
            policies[entry["name"]] = {"script": entry["script"]}
    return {"agents": description["policies"] or "need policies=", "policies": policies}


def _policy_summary(description: dict[str, Any], arrays: StateDict) -> dict[str, Any]:
    spec = description["spec"]
    network = description["network"]
    mask = _mask_summary(spec)
    return {
        "observation_space": str(spaces.from_json(spec["observation_space"])),
        "action_space": str(spaces.from_json(spec["action_space"])),
        "mask": mask,
        "rules": [rule.get("name", rule["kind"]) for rule in spec["structure"]["rules"]],
        "encoder": description["encoder"],
        "network": description.get("user_network"),
        "observation_filter": "imported, fixed" if network.get("fixed_obs_filter") else None,
        "hidden": list(network["hidden"]),
        "activation": ", ".join(network.get("activations") or [network["activation"]]),
        "autoregressive": network["autoregressive"],
        "memory_size": network["memory_size"],
        "parameters": sum(array.size for array in strip_prefix("network", arrays).values()),
    }


def _mask_summary(spec: dict[str, Any]) -> str:
    source = MaskSource.from_json(spec["mask"])
    if not source.masked:
        return "none"
    if "mask" in spec.get("inferred", ()):
        return "needed; detected in an environment"
    return source.name
