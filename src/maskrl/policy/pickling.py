"""A model as plain data and the user's own code, which is what a `Policy` pickles as.

A pickle of the objects themselves would name our internal classes, and break when one moves.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from maskrl.errors import SettingsError
from maskrl.networks.anchoring import copy_module
from maskrl.policy.model import MODULE_KEYS, Model, usable_device
from maskrl.spec import rules
from maskrl.spec.masks.source import MaskSource


def pack_model(model: Model) -> dict[str, Any]:
    """Return the model's checkpoint, with what a checkpoint leaves out."""
    source = model.spec.source
    modules = model.network.user_modules()
    return {
        "description": model.describe(),
        "arrays": model.state_dict(),
        "encoders": [copy_module(x).to("cpu") for x in modules],  # Or the one network.
        "rules": [x for x in model.spec.structure.rules if not isinstance(x, rules.ReadyRule)],
        "mask_function": source.function,
        "mask_twins": [twin.to_json() for twin in source.twins],
        "device": str(model.device),
        "fast": model.fast,
    }


def unpack_model(packed: Mapping[str, Any]) -> Model:
    """Build the model that `pack_model` has taken apart."""
    modules = iter(packed["encoders"])  # The actor's, and then any of the critic's own.
    factory = (lambda: next(modules)) if packed["encoders"] else None
    is_network = MODULE_KEYS["network"] in packed["description"]
    model = Model.from_checkpoint(
        packed["description"],
        packed["arrays"],
        encoder=None if is_network else factory,
        network=factory if is_network else None,
        rule=packed["rules"],
        device=_device_or_cpu(packed["device"]),
        fast=packed["fast"],
    )
    twins = tuple(map(MaskSource.from_json, packed["mask_twins"]))
    source = replace(model.spec.source, function=packed["mask_function"], twins=twins)
    model.set_spec(model.spec.with_mask_source(source))
    return model


def _device_or_cpu(device: str) -> str:
    """Return the device that a policy was pickled on, or with a warning the CPU if it is absent."""
    try:
        usable_device(device)
    except SettingsError:
        warnings.warn(
            f"This policy was pickled on {device}, which is absent here. It runs on the CPU.",
            stacklevel=1,
        )
        return "cpu"
    return device
