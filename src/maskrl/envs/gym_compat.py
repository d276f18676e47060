"""Accepts environments written for the older Gym interface, where their meaning is unambiguous."""

import inspect
import random
import traceback
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import Wrapper, spaces, wrappers

from maskrl.errors import EnvError
from maskrl.spec.spaces import describe


def describe_old_space(space: Any) -> str | None:
    """Say that this is a space of the package `gym`, and what to do; None if it is not."""
    if not any(x.__module__.startswith("gym.spaces") for x in type(space).__mro__):
        return None
    return (
        f"a {type(space).__name__} of the old package gym, not of Gymnasium. Change the imports to "
        "`import gymnasium as gym` and `from gymnasium import spaces`; reset and step may stay as "
        "they are."
    )


def takes_seed(env: Any) -> bool:
    """Whether the `reset` of the environment's class has a `seed` parameter."""
    env_class: Any = type(env)
    return _reset_takes(env_class, "seed")


@cache
def _reset_takes(env_class: Any, keyword: str) -> bool:
    """Whether `reset` accepts this keyword. One whose signature cannot be read is taken to."""
    try:
        parameters = inspect.signature(env_class.reset).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return True
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)


def reset(env: Any, seed: int) -> Any:
    """Reset with this seed. If `reset` takes none, seed whatever else it may draw from."""
    if takes_seed(env):
        return env.reset(seed=seed)
    random.seed(seed)
    np.random.seed(seed)
    if isinstance(getattr(env, "np_random", None), np.random.RandomState):
        env.np_random.seed(seed)
    elif hasattr(env, "np_random"):
        env.np_random = np.random.default_rng(seed)
    if callable(getattr(env, "seed", None)):
        env.seed(seed)
    return env.reset()


def is_reset_signature_error(error: TypeError, layers: list[Any]) -> bool:
    """Whether the error comes from a wrapper passing `seed` or `options` to a `reset` without it.

    Such a call fails before it has a frame. So the traceback ends in code that calls a `reset`,
    and the first of the `layers` that it does not reach is the one with the narrow signature.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if "reset" not in frames[-1].f_code.co_names:
        return False
    reached = {id(frame.f_locals.get("self")) for frame in frames}
    for wrapper, inner in pairwise(layers):
        if id(wrapper) in reached and id(inner) not in reached:
            if isinstance(wrapper, _OldGymShim):  # It passes only what the signature has.
                return False
            inner_class: Any = type(inner)
            return not (_reset_takes(inner_class, "seed") and _reset_takes(inner_class, "options"))
    return False


def without_checks(env: Any) -> Any:
    """Keep Gymnasium's wrappers from handing a seed to a `reset` that takes none.

    If only the checking wrappers of `gym.make` are around such an environment, they are taken off.
    Under any other of Gymnasium's wrappers, a shim is put in.
    """
    inner = env
    while isinstance(inner, wrappers.OrderEnforcing | wrappers.PassiveEnvChecker):
        inner = inner.env
    if not takes_seed(inner):
        return inner
    while isinstance(inner, Wrapper) and not isinstance(inner, _OldGymShim):
        is_stock = type(inner).__module__.startswith("gymnasium.")
        if is_stock and not takes_seed(inner.env):
            inner.env = _OldGymShim(inner.env)
        inner = inner.env
    return env


class _OldGymShim(Wrapper[Any, Any, Any, Any]):
    """A wrapper between an older environment and one of Gymnasium's, such as `TimeLimit`."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset() if seed is None else reset(self.env, seed)
        return with_info(result, self.observation_space)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return result if len(result) == 5 else with_truncation(result)


def with_info(result: Any, space: Any) -> tuple[Any, Any] | None:
    """Return (observation, info) from a `reset` result that may lack the info.

    Returns None if the result is neither that pair nor an observation alone.
    """
    if result is None:
        return None
    if not isinstance(result, tuple):
        return result, {}
    if len(result) == 2 and isinstance(result[1], dict | None):
        return result
    if isinstance(space, spaces.Tuple) and len(space) == len(result):
        return result, {}
    return None


def malformed_reset(result: Any) -> EnvError:
    """Return the error for a `reset` result that `with_info` cannot read."""
    return EnvError(f"reset returned {describe(result)}. Return (observation, info).")


def with_truncation(result: Any) -> Any:
    """Turn the four values of Gym's `step` into five. Its info tells if a time limit was hit."""
    obs, reward, done, info = result
    if not isinstance(info, Mapping):
        raise TypeError("info is no dict")
    is_truncated = bool(done and info.get("TimeLimit.truncated"))
    return obs, reward, bool(done) and not is_truncated, is_truncated, info
