"""Finding the observation of a live Gymnasium environment, whose interface has no way to ask.

Most keep it in an attribute, or build it in a method. One is used only if it has given just what
`reset` and `step` did, all through some episodes on copies.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskrl.envs.make import unwrapped
from maskrl.search.copied import CopyingSimulator, Position
from maskrl.search.trials import decision_in, random_positions, seen_in
from maskrl.spec.rows import content_of
from maskrl.validation import accepts

_GETTER = "^_*((get|current|make|build|compute|next)_)*"
"""Only what is named like a getter is called. A `save_state` might write to a file."""
_ABOUT_OBSERVATIONS = re.compile(_GETTER + "(obs|observe|observations?|state)$")
_ABOUT_MASKS = re.compile(_GETTER + "(info|(action_)?masks?|(legal|valid)_(actions|moves|mask))$")
_TRIALS = 30
"""In how many positions of random play a getter is tried."""


class Getters(NamedTuple):
    """Where an environment has its observation and its info, as far as that was found."""

    obs: Callable[[Any], Any] | None
    info: Callable[[Any, Any], Any] | None
    """A function of the environment and its observation."""


def find_getters(simulator: CopyingSimulator) -> Getters:
    """Try the environment's attributes and methods, and return those that are always right."""
    positions = list(random_positions(simulator, _TRIALS))
    env = unwrapped(positions[0].env)
    source = simulator.model_at(positions[0]).spec.source

    def always_gives(changed: Callable[[Position, Any], Position]) -> bool:
        with suppress(Exception), simulator.simulating():
            return all(
                seen_in(simulator, changed(x, simulator.copy_env(x))) == seen_in(simulator, x)
                for x in positions
            )
        return False

    def gives_obs(name: str) -> bool:
        return always_gives(lambda x, copy: Position(x.env, 0, _read(name, copy), x.info))

    def gives_info(getter: Callable[[Any, Any], Any]) -> bool:
        return always_gives(lambda x, copy: Position(x.env, 0, x.obs, getter(copy, x.obs)))

    methods = [name for name in dir(type(env)) if not name.startswith("__")]
    obs_names = [*filter(_ABOUT_OBSERVATIONS.search, methods), *vars(env)]
    obs_getters = [partial(_read, name) for name in obs_names if gives_obs(name)]
    # An attribute may equal an observation that has never changed, and mean something else.
    observations = {content_of(decision_in(simulator, x).features[0]) for x in positions}
    is_telling = len(observations) > 1 or len(obs_getters) == 1
    obs_getter = obs_getters[0] if obs_getters and is_telling else None
    if source.place not in ("info", "function"):
        return Getters(obs_getter, lambda env, obs: {})

    for name in filter(_ABOUT_MASKS.search, [*methods, *vars(env)]):
        getter = partial(_read_info, name, source.keys)
        if gives_info(getter):
            return Getters(obs_getter, getter)
    return Getters(obs_getter, None)


def _read(name: str, env: Any) -> Any:
    value = getattr(unwrapped(env), name)
    return value() if hasattr(type(unwrapped(env)), name) and callable(value) else value


def _read_info(name: str, keys: tuple[Any, ...], env: Any, obs: Any) -> Any:
    """Read an info, or a mask to put in one. A method may take the observation, as Taxi's does."""
    value = getattr(unwrapped(env), name)
    if callable(value):
        value = value() if accepts(value, 0) else value(obs)
    is_mask = isinstance(value, np.ndarray | list | tuple)
    return {keys[0]: value} if is_mask and keys else value
