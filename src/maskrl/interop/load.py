"""`load`: a policy or a team from a checkpoint of ours, RLlib's or sb3-contrib's."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from maskrl import files
from maskrl.errors import CheckpointError, SettingsError
from maskrl.interop.detection import DetectedFormat, checkpoint_inside, detect_format
from maskrl.interop.imported import ImportedCheckpoint
from maskrl.interop.rllib.checkpoint import read_rllib
from maskrl.interop.sb3 import read_sb3
from maskrl.networks.user_module import ModuleArgument
from maskrl.policy import checkpoint
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.mapping import PoliciesArgument
from maskrl.policy.restore import UserCode, restore
from maskrl.policy.team import Team, group_of
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.validation import PerPolicy


class CheckpointContents(NamedTuple):
    """A checkpoint of any format, converted to the form in which maskrl saves a policy or team."""

    description: dict[str, Any]
    arrays: StateDict
    run_info: dict[str, Any]
    """What the checkpoint says about its run: its "format", and its "steps" if it has them."""


def load(
    path: str | PathLike[str],
    *,
    encoder: PerPolicy[ModuleArgument] = None,
    network: PerPolicy[ModuleArgument] = None,
    rule: PerPolicy[RuleArgument] = None,
    mask: PerPolicy[MaskArgument] = None,
    policies: PoliciesArgument = None,
    frozen: Mapping[str, Any] | None = None,
    device: str | torch.device = "cpu",
    vec_normalize: str | PathLike[str] | None = None,
) -> Any:
    """Load a checkpoint as a `Policy`, or for several agents a `Team`.

    It may be maskrl's, RLlib's or Stable-Baselines3's. Of a run, the latest policy is loaded.

    Nothing that the files name is run or imported, so code that was used in training is passed in
    again. For a team, `encoder`, `network`, `rule` and `mask` may be dicts by a policy's name.

    Args:
        path: The folder given to `save`, or as `out=` to a trainer; an RLlib algorithm's folder or
            one module's, or a zip of either; or the zip of MaskablePPO.
        encoder: The custom encoder, if the policy was trained with one.
        network: The user's network, if the policy was trained with one. From another tool's
            checkpoint, a copy of it is filled by parameter name.
        rule: The rule functions, if it was trained with any, and any rules to add.
        mask: The mask function, if it was trained with one; or another place to read the mask.
        policies: Which policy each agent follows, if not as in training.
        frozen: The controllers that played in training, by name.
        device: Where the networks run.
        vec_normalize: For a Stable-Baselines3 zip, the pickle that `VecNormalize.save` wrote, or
            "none" for no statistics. Default: the one beside the zip, if it was trained under one.
    """
    folder = Path(path).expanduser()
    code = UserCode(
        encoder=encoder,
        network=network,
        rule=rule,
        mask=mask,
        device=device,
        policies=policies,
        frozen=load_frozen_players(frozen),
    )
    description, arrays, _ = read_checkpoint(folder, vec_normalize, code)
    with checkpoint.reporting_damage(folder, "policy"):
        return restore(description, arrays, code)


def read_checkpoint(
    path: Path, vec_normalize: str | PathLike[str] | None = None, code: UserCode | None = None
) -> CheckpointContents:
    """Read a checkpoint of any format. Only another tool's custom model needs the user's code."""
    detected = detect_format(path)
    if detected.tool is None:
        inside = checkpoint_inside(path)
        if inside is None and detect_format(path.parent).tool and path.exists():
            inside = path.parent
        hint = f" There is one in {inside}." if inside else ""
        raise CheckpointError(
            "Expected a folder with policy.json, an RLlib checkpoint's folder or a "
            f"Stable-Baselines3 zip, but {path} {files.describe_path(path)}.{hint} Give what was "
            "passed as out= or to save()."
        )
    if vec_normalize is not None and detected.tool != "Stable-Baselines3":
        raise SettingsError(
            f"vec_normalize= is for a Stable-Baselines3 zip, and {path} is a checkpoint of "
            f"{detected.tool}. Leave it out."
        )
    if detected.tool == "maskrl":
        description, arrays = checkpoint.read(path, "policy")
        run_info = {"format": f"maskrl, format {description['format']}"}
    else:
        imported = read_imported(detected, vec_normalize)
        description, arrays = group_of(imported.build(code or UserCode())).to_checkpoint()
        run_info = imported.run_info
    return CheckpointContents(description, arrays, run_info)


def read_imported(
    detected: DetectedFormat, vec_normalize: str | PathLike[str] | None = None
) -> ImportedCheckpoint:
    """Read another tool's checkpoint, without building its models."""
    if detected.tool == "RLlib":
        return read_rllib(detected.path)
    return read_sb3(detected.path, vec_normalize)


def load_player(who: Any) -> Any:
    """Load `who` if it is a path. Any other player, "random" included, is returned as it is."""
    if not isinstance(who, str | PathLike) or who == "random":
        return who
    if not detect_format(Path(who).expanduser()).path.exists():
        raise CheckpointError(f'{who} does not exist. Give a saved policy\'s folder, or "random".')
    return load(who)


def load_frozen_players(frozen: Any) -> Any:
    """Load the paths among the `frozen=` players, and replace each team by one of its policies."""
    if not isinstance(frozen, Mapping):
        return frozen
    return {str(name): _single_player(load_player(who), str(name)) for name, who in frozen.items()}


def _single_player(who: Any, name: str) -> Any:
    """Pick from a team its only trained policy, or else the one called `name`."""
    if not isinstance(who, Team):
        return who
    trained = [policy_name for policy_name in who if policy_name not in who._group.frozen]
    if len(trained) == 1:
        return who[trained[0]]
    if name in who:
        return who[name]
    raise SettingsError(
        f"frozen[{name!r}] is a team with the policies {list(who)}. Pick one, as in "
        f"maskrl.load(path)[{next(iter(who))!r}]."
    )
