"""`load`: a policy from a folder."""

from os import PathLike
from pathlib import Path

import torch

from maskrl.policy import store
from maskrl.policy.encoders import EncoderArgument
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.spec.mask_source import MaskArgument, MaskSource
from maskrl.spec.rules import RuleArgument


def load(
    path: str | PathLike[str],
    *,
    encoder: EncoderArgument = None,
    rule: RuleArgument = None,
    mask: MaskArgument = None,
    device: str | torch.device = "cpu",
) -> Policy:
    """Open a saved policy, or the latest policy of a run.

    Nothing that the files name is run or imported, so code that the policy was trained with is
    passed in again.

    Args:
        path: The folder given to `Policy.save`, or as `out=` to a trainer.
        encoder: The custom encoder, if the policy was trained with one.
        rule: The rule functions, if it was trained with any, and any rules to add.
        mask: The mask function, if it was trained with one; or another place to read the mask.
        device: Where the networks run.
    """
    folder = Path(path).expanduser()
    description, arrays = store.read(folder, "policy")
    with store.understanding(folder, "policy"):
        model = Model.rebuild(description, arrays, encoder, rule, device=device)
    if mask is None:
        return Policy(model)
    return Policy(model, model.spec.reading(MaskSource.parse(mask, model.spec.observation_space)))
