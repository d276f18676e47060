"""What `maskrl inspect` says about a checkpoint. It needs none of the user's code."""

from pathlib import Path
from typing import Any

from maskrl.interop.detection import detect_format
from maskrl.interop.load import read_checkpoint
from maskrl.interop.pickle_access import UnsupportedCheckpoint
from maskrl.policy import checkpoint
from maskrl.policy.model import Arrays, under
from maskrl.spec import spaces
from maskrl.spec.masks.source import MaskSource


def summary_of(path: Path) -> dict[str, Any]:
    try:
        description, arrays, about = read_checkpoint(path)
    except UnsupportedCheckpoint as error:
        folders = [
            x.parent for name in ("module_state.*", "policy_state.*") for x in path.rglob(name)
        ]
        names = sorted(x.name for x in folders if x.name != "rl_module")
        return {
            "format": detect_format(path)[0],
            "policy_names": names,
            "cannot_be_loaded": str(error),
        }
    about.pop("policy_ids", None)
    with checkpoint.reporting_damage(path, "policy"):
        if (path / "run.json").is_file():
            run = checkpoint.read_document(path, "run")
            about |= {"algorithm": run["algorithm"], "steps": run["counts"]["steps"]}
            about["env"] = (run["env"] or {}).get("name")
        if "team" not in description:
            return about | _of_policy(description, arrays)
        policies = {
            x["name"]: _of_policy(x["policy"], under(str(index), arrays))
            if "policy" in x
            else {"script": x["script"]}
            for index, x in enumerate(description["team"])
        }
        return about | {"agents": description["policies"] or "need policies=", "policies": policies}


def summary_text(summary: dict[str, Any]) -> str:
    lines = [f"{k.replace('_', ' '):19}{x}" for k, x in summary.items() if x and k != "policies"]
    for name, own in summary.get("policies", {}).items():
        lines += ["", summary_text({"policy": name} | own)]
    return "\n".join(lines)


def _of_policy(description: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    spec, network = description["spec"], description["network"]
    source = MaskSource.from_json(spec["mask"])
    where = (
        "needed; detected in an environment" if "mask" in spec.get("inferred", ()) else source.name
    )
    return {
        "observation_space": str(spaces.from_json(spec["observation_space"])),
        "action_space": str(spaces.from_json(spec["action_space"])),
        "mask": where if source.masked else "none",
        "rules": [rule.get("name", rule["kind"]) for rule in spec["structure"]["rules"]],
        "encoder": description["encoder"],
        "hidden": list(network["hidden"]),
        "activation": ", ".join(network.get("activations") or [network["activation"]]),
        "autoregressive": network["autoregressive"],
        "memory_size": network["memory_size"],
        "parameters": sum(array.size for array in under("network", arrays).values()),
    }
