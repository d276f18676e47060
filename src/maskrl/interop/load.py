"""`load`: a policy or a team from a checkpoint of ours, RLlib's or sb3-contrib's."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from maskrl import files
from maskrl.errors import CheckpointError, SettingsError
from maskrl.interop.detection import detect_format
from maskrl.interop.rllib.checkpoint import read_rllib
from maskrl.interop.sb3 import read_sb3
from maskrl.networks.encoders import EncoderArgument
from maskrl.policy import checkpoint
from maskrl.policy.mapping import PoliciesArgument
from maskrl.policy.model import Arrays
from maskrl.policy.restore import UserCode, restore
from maskrl.policy.team import Team
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.validation import PerPolicy


def load(
    path: str | PathLike[str],
    *,
    encoder: PerPolicy[EncoderArgument] = None,
    rule: PerPolicy[RuleArgument] = None,
    mask: PerPolicy[MaskArgument] = None,
    policies: PoliciesArgument = None,
    frozen: Mapping[str, Any] | None = None,
    device: str | torch.device = "cpu",
) -> Any:
    """Open what was saved, or the latest of a run: a `Policy`, or for several agents a `Team`.

    Nothing that the files name is run or imported, so code that was used in training is passed in
    again. For a team, `encoder`, `rule` and `mask` may be dicts by a policy's name.

    Args:
        path: The folder given to `save`, or as `out=` to a trainer; an RLlib algorithm's folder or
            one module's; or the zip of MaskablePPO.
        encoder: The custom encoder, if the policy was trained with one.
        rule: The rule functions, if it was trained with any, and any rules to add.
        mask: The mask function, if it was trained with one; or another place to read the mask.
        policies: Which policy each agent follows, if not as in training.
        frozen: The controllers that played in training, by name.
        device: Where the networks run.
    """
    folder = Path(path).expanduser()
    description, arrays, _ = read_checkpoint(folder)
    code = UserCode(encoder, rule, mask, device, policies, load_frozen_players(frozen))
    with checkpoint.reporting_damage(folder, "policy"):
        return restore(description, arrays, code)


def read_checkpoint(path: Path) -> tuple[dict[str, Any], Arrays, dict[str, Any]]:
    """(a description and arrays as we save them, what the checkpoint says about its run)."""
    kind, found = detect_format(path)
    if kind is None:
        inside = [x for x in path.iterdir() if detect_format(x)[0]] if path.is_dir() else []
        hint = f" There is one in {max(inside)}." if inside else ""
        raise CheckpointError(
            "Expected a folder with policy.json, an RLlib checkpoint's folder or a "
            f"Stable-Baselines3 zip, but {path} {files.contents(path)}.{hint} Give what was passed "
            "as out= or to save()."
        )
    if kind == "maskrl":
        description, arrays = checkpoint.read(path, "policy")
        return description, arrays, {"format": f"maskrl, format {description['format']}"}
    policy, about = (read_rllib if kind == "RLlib" else read_sb3)(found)
    return *policy._saved(), about


def load_player(who: Any) -> Any:
    """What is saved there if `who` is a path; else `who`."""
    if not isinstance(who, str | PathLike) or who == "random":
        return who
    if not detect_format(Path(who).expanduser())[1].exists():
        raise CheckpointError(f'{who} does not exist. Give a saved policy\'s folder, or "random".')
    return load(who)


def load_frozen_players(frozen: Any) -> Any:
    """With paths opened, and each team replaced by its policy of that name, or its only one."""
    if not isinstance(frozen, Mapping):
        return frozen
    return {str(name): _one_of(load_player(who), str(name)) for name, who in frozen.items()}


def _one_of(who: Any, name: str) -> Any:
    if not isinstance(who, Team):
        return who
    learnt = [own for own in who if own not in who._frozen]
    for choice in (learnt, [name] * (name in who)):
        if len(choice) == 1:
            return who[choice[0]]
    raise SettingsError(
        f"frozen[{name!r}] is a team with the policies {list(who)}. Pick one, as in "
        f"maskrl.load(path)[{next(iter(who))!r}]."
    )
