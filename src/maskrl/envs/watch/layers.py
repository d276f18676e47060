"""An environment's layers through all kinds of wrappers, and what they show without a step."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium import Space
from gymnasium.vector import VectorEnv

from maskrl.envs.mask_detection import FirstReset
from maskrl.spec.actions import ActionSpec
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.spaces import children, nodes

_INNER_NAMES = ("env", "aec_env", "par_env", "gym_env", "_env")
"""Where the wrappers of Gymnasium, PettingZoo, RLlib and Shimmy keep what they wrap."""
_PROBED_ACTIONS = 32
"""How many sampled actions a spare copy's `ActionWrapper` is tried on."""


def all_layers(env: Any) -> list[Any]:
    """Return the layers from the outside in, also past those that convert to another interface."""
    chain = [env]
    while True:
        held = [getattr(chain[-1], "__dict__", {}).get(name) for name in _INNER_NAMES]
        inner = next((x for x in held if hasattr(type(x), "step")), None)
        if not hasattr(inner, "__dict__") or any(inner is layer for layer in chain):
            return chain
        chain.append(inner)


def all_layers_at(first_reset: FirstReset) -> list[Any]:
    """Return `all_layers` of the environment that was reset."""
    *around, innermost = first_reset.layers
    return around + all_layers(innermost)


def name_of(layer: Any) -> str:
    """Return a layer's class name, or that of its modifier: SuperSuit's wrappers share a class."""
    return str(getattr(layer, "__dict__", {}).get("modifier_class", type(layer)).__name__)


def space_of(layer: Any, kind: str, agent: Any) -> Space | None:
    """Return a layer's "observation" or "action" space for one decision, if it declares one."""
    with suppress(Exception):  # An inner layer may know nothing of this agent.
        is_vector = isinstance(layer, VectorEnv)
        space: Any = getattr(layer, f"single_{kind}_space" if is_vector else f"{kind}_space", None)
        if callable(space):
            return space(agent)
        for by_agent in (getattr(layer, f"{kind}_spaces", None), space):
            if agent is not None and isinstance(by_agent, Mapping) and agent in set(by_agent):
                return by_agent[agent]
        return space
    return None


def hidden_mask(first_reset: FirstReset) -> Doubt | None:
    """Return a doubt if a layer with the same actions has a mask that does not get out."""
    agent = first_reset.agent
    layers = all_layers_at(first_reset)
    # RLlib's `make_multi_agent` keeps an environment for each agent.
    with suppress(TypeError, LookupError):
        layers += all_layers(vars(layers[-1])["envs"][agent])
    for depth, layer in enumerate(layers[1:], 1):
        # A wrapper for one agent may hold a game of several, in which any of them will do.
        inner_agents = _first_agent_of(layer) if agent is None else []
        for inner_agent in (agent, *inner_agents):
            if space_of(layer, "action", inner_agent) != first_reset.action_space:
                continue
            place = next(_mask_places(layer, inner_agent), None)
            if place is not None:
                return Doubt(
                    "hidden mask",
                    f"{name_of(layers[-1])} has a mask in {place}, but "
                    f"{name_of(layers[depth - 1])} around it does not pass that on, so no mask is "
                    "in use.",
                    "Take that wrapper off, as maskrl needs none for Dict observations or for "
                    'PettingZoo; or see that info["action_mask"] has it after reset and step; or '
                    'pass mask="none".',
                )
    return None


def delayed_mask(layers: list[Any], agent: Any, source: MaskSource) -> Doubt | None:
    """Return a doubt if one of the wrappers delays the observations that hold the mask."""
    for layer in layers:
        if not name_of(layer).startswith("DelayObs"):
            continue
        keys = nodes(space_of(layer, "observation", agent), children)
        if source.place == "tail" or (source.place == "obs" and source.keys in keys):
            return Doubt(
                "hidden mask",
                f"{name_of(layer)} delays {source.name} with the rest of the observation, so the "
                "mask is blank at first and out of date after that.",
                "Take that wrapper off, or give the mask in info, which it does not delay.",
            )
    return None


def _first_agent_of(layer: Any) -> list[Any]:
    agents = getattr(layer, "possible_agents", None)
    return agents[:1] if isinstance(agents, list) else []


def _mask_places(layer: Any, agent: Any) -> Iterator[str]:
    """Yield where a layer has a mask under a standard name, as far as it shows without a call."""
    for keys in nodes(space_of(layer, "observation", agent), children):
        if keys[-1] in STANDARD_NAMES:
            yield MaskSource("obs", keys).name
    infos = getattr(layer, "infos", None)
    for name in STANDARD_NAMES:
        if hasattr(layer, name):
            yield f"env.{name}"
        if isinstance(infos, Mapping) and name in (infos.get(agent) or ()):
            yield MaskSource("info", (name,)).name


def action_changed_in_spare(spare_layers: list[Any], source: MaskSource) -> Doubt | None:
    """Return a doubt if an `ActionWrapper` of a spare copy changes actions, but not the mask.

    This is for copies in other processes, whose steps cannot be followed.
    """
    for layer in spare_layers:
        if _may_set_mask(layer, source):
            return None
        if isinstance(layer, gym.ActionWrapper) and _changes_options(layer):
            return changed_action(f"{name_of(layer)} changes the actions that the mask allows.")
    return None


def _may_set_mask(layer: Any, source: MaskSource) -> bool:
    """Whether a layer may make the mask or change it, going by its class alone."""
    if source.place == "env":
        return source.keys[0] in dir(layer)
    if type(layer).step is gym.ActionWrapper.step:
        return False
    is_stock = type(layer).__module__.startswith(("gymnasium.", "stable_baselines3."))
    return not is_stock or type(layer) is gym.wrappers.TransformObservation


def _changes_options(wrapper: gym.ActionWrapper) -> bool:
    """Whether the wrapper hands on another option than it is given, for some sampled action."""
    with suppress(Exception):  # It may depend on a reset, which a spare copy has not had.
        outer = ActionSpec(wrapper.action_space)
        inner = ActionSpec(wrapper.env.action_space)
        wrapper.action_space.seed(0)
        for _ in range(_PROBED_ACTIONS):
            action = wrapper.action_space.sample()
            given = outer.offsets[:-1] + outer.encode(action)[0]
            handed_on = inner.offsets[:-1] + inner.encode(wrapper.action(action))[0]
            if given.tolist() != handed_on.tolist():
                return True
    return False


def changed_action(cause: str) -> Doubt:
    """Return the doubt about a wrapper that changes actions outside the mask."""
    return Doubt(
        "changed action",
        cause,
        "Take that wrapper off, make the mask outside it, or have it change the mask to match.",
    )
