"""The unit that a critic predicts in, for learners whose targets are bootstrapped from it."""

from collections.abc import Callable

import torch

from maskrl.policy.model import Model


@torch.no_grad()
def set_value_scale(model: Model, scale: float) -> None:
    """Change the unit, and keep the values as they were (PopArt, arXiv:1602.07714)."""
    for parameter in model.network.value.parameters():
        parameter.mul_(model.value_scale / scale)
    model.value_scale = scale


@torch.no_grad()
def shrink_values(model: Model) -> None:
    """Give a new model values near 0, so that its first targets are the rewards."""
    for parameter in model.network.value.parameters():
        if parameter.requires_grad:
            parameter.mul_(0.01)


def back_up_values(model: Model) -> Callable[[], None]:
    """Return a function that puts the statistics and the value layer back as they are now."""
    statistics = model.get_statistics()
    # A deep copy would take along the whole flat buffer that these are views of.
    layer = {name: x.clone() for name, x in model.network.value.state_dict().items()}

    def roll_back() -> None:
        model.set_statistics(statistics)
        model.network.value.load_state_dict(layer)

    return roll_back
