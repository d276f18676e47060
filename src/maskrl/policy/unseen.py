"""Options that a clone's log never allowed, and of which it can therefore learn nothing.

They get no gradient, so their logits would stay where they began while the others move, and a clone
could prefer them once they are legal. They are held far down instead, until a run starts from the
clone, and may find out what they are worth.
"""

from dataclasses import replace

import numpy as np
import torch

from maskrl.networks.board import CellHead
from maskrl.networks.heads import NEVER_LOGIT
from maskrl.networks.trunk import Linear
from maskrl.networks.user_network import OutputColumns
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.model import Model

UNSEEN_LOGIT = -4.0
"""The logit with which such an option starts a run, relative to the mean of the others."""


@torch.no_grad()
def hold_down(model: Model, was_legal: np.ndarray) -> list[int]:
    """Make the options where `was_legal` is false a last resort, and return them.

    Options that share their weights with one that was legal stay as they are: a candidate's slot,
    or a word at another position of a sequence.
    """
    head = model.network.head
    if isinstance(head, Linear | CellHead | OutputColumns):
        unseen = np.flatnonzero(~was_legal).tolist()
        head.bias[unseen] = NEVER_LOGIT
        return unseen
    unseen, extras = head.hold_down(was_legal, model.spec.actions.offsets)
    model.architecture = replace(model.architecture, unseen_extras=extras)
    return unseen


def release(arrays: StateDict) -> None:
    """Give the options that were held down a small chance, in a copy of a model's arrays."""
    for name, bias in arrays.items():
        if name.startswith("network.head.") and name.endswith(".bias"):
            is_held = bias == NEVER_LOGIT
            if is_held.any():
                others = 0.0 if is_held.all() else bias[~is_held].mean()
                bias[is_held] = others + UNSEEN_LOGIT
