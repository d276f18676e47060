"""Checks, before memory is taken, that a checkpoint's arrays account for the sizes it states."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from maskrl.errors import CheckpointError

MOST_UNSTORED = 2**24
"""How many more numbers a checkpoint's spaces or layers may have than its arrays hold.

Masks, candidates and scripted players take no weights, so some room is needed.
"""
_NUMBERS_PER_PART = 256
"""What a part of an action counts as, since each is laid out by itself."""
_NUMBERS_PER_LAYER = 2**13
"""The weights of the narrowest layer of attention."""


def numbers_in(arrays: Mapping[str, Any]) -> int:
    return sum(np.size(array) for array in arrays.values())


def member_descriptions(description: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the description of each member of a saved team, or the one of a saved policy."""
    return [entry.get("policy", entry) for entry in description.get("team", [description])]


def check_size(what: str, asked: int, stored: int) -> None:
    """Refuse `what`, which takes `asked` numbers, if arrays of `stored` cannot account for it."""
    if asked > stored + MOST_UNSTORED:
        raise CheckpointError(
            f"its {what} would take {asked:,} numbers, but its arrays hold {stored:,}. "
            "The checkpoint was edited or damaged; use a sound copy."
        )


def check_document(document: Mapping[str, Any], stored: int) -> None:
    """Refuse a policy.json or a run.json whose spaces or layers are far beyond its arrays."""
    members = member_descriptions(document.get("policy", document))
    check_spaces([member["spec"] for member in members if "spec" in member], stored)

    # A resumed run builds its central critic from the settings.
    networks = [member.get("network", {}) for member in members] + [document.get("settings", {})]
    for network in networks:
        attention = abs(int(network.get("attention_layers") or 0)) * _NUMBERS_PER_LAYER
        check_size("attention layers", attention, stored)
        channels = abs(int(network.get("board_channels") or 0))
        per_block = max(18 * channels**2, _NUMBERS_PER_LAYER)
        check_size("board blocks", abs(int(network.get("board_blocks") or 0)) * per_block, stored)
        for name in ("hidden", "critic_hidden"):
            widths = [int(width) for width in network.get(name) or ()]
            weights = sum(abs(before * after) for before, after in pairwise(widths))
            check_size(f"{name} layers", weights + _NUMBERS_PER_PART * len(widths), stored)


def check_spaces(specs: Iterable[Mapping[str, Any]], stored: int) -> None:
    """Refuse specs, in their JSON form, whose spaces are far beyond the arrays."""
    observed = 0
    actions = 0
    for spec in specs:
        observed += _entries(spec["observation_space"]) + abs(int(spec.get("mask_copy", 0)))
        action_space = spec["action_space"]
        actions += max(_options(action_space), _NUMBERS_PER_PART * _entries(action_space))
    check_size("observation space", observed, stored)
    check_size("action space", actions, stored)


def _entries(space: Mapping[str, Any]) -> int:
    """Return how many numbers a value of this space has."""
    match space["type"]:
        case "Box":
            return abs(math.prod(map(int, space["shape"])))
        case "MultiBinary":
            return abs(math.prod(map(int, np.ravel(space["n"]))))
        case "MultiDiscrete":
            return np.size(space["nvec"])
        case "Discrete":
            return 1
    return sum(map(_entries, _subspaces(space)))


def _options(space: Mapping[str, Any]) -> int:
    """Return how many options the Discrete and MultiDiscrete parts of this space have."""
    if space["type"] in ("Discrete", "MultiDiscrete"):
        return sum(abs(int(size)) for size in np.ravel(space.get("nvec", space.get("n"))))
    return sum(map(_options, _subspaces(space)))


def _subspaces(space: Mapping[str, Any]) -> list[Any]:
    if space["type"] == "Dict":
        return [child for _, child in space["spaces"]]
    if space["type"] == "Sequence":
        return [space["space"]]
    return space.get("spaces", [])
