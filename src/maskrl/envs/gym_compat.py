"""Older Gym habits, where they have only one reading."""

import inspect
import random
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from gymnasium import Wrapper, spaces, wrappers


@cache
def takes_seed(kind: Any) -> bool:
    try:
        parameters = inspect.signature(kind.reset).parameters.values()
    except (AttributeError, TypeError, ValueError):
        return True
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)


def reset(env: Any, seed: int) -> Any:
    """With no `seed` parameter, whatever else it may draw from is seeded."""
    if takes_seed(type(env)):  # type: ignore[arg-type]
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


def without_checks(env: Any) -> Any:
    """The wrappers that `gym.make` adds to check an environment would hand it a seed."""
    inner = env
    while isinstance(inner, wrappers.OrderEnforcing | wrappers.PassiveEnvChecker):
        inner = inner.env
    if not takes_seed(type(inner)):  # type: ignore[arg-type]
        return inner
    while isinstance(inner, Wrapper) and not isinstance(inner, _Modern):
        is_stock = type(inner).__module__.startswith("gymnasium.")
        if is_stock and not takes_seed(type(inner.env)):  # type: ignore[arg-type]
            inner.env = _Modern(inner.env)
        inner = inner.env
    return env


class _Modern(Wrapper[Any, Any, Any, Any]):
    """Goes between an older environment and a Gymnasium wrapper, such as `TimeLimit`."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset() if seed is None else reset(self.env, seed)
        return with_info(result, self.observation_space)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return result if len(result) == 5 else with_truncation(result)


def with_info(result: Any, space: Any) -> tuple[Any, Any] | None:
    """(observation, info) from what `reset` returned, which may lack the info."""
    if not isinstance(result, tuple):
        return None if result is None else (result, {})
    if len(result) == 2 and isinstance(result[1], dict | None):
        return result
    return (result, {}) if isinstance(space, spaces.Tuple) and len(space) == len(result) else None


def with_truncation(result: Any) -> Any:
    """Five values from Gym's four, where info tells whether a time limit ended the episode."""
    obs, reward, done, info = result
    if not isinstance(info, Mapping):
        raise TypeError("info is no dict")
    is_truncated = bool(done and info.get("TimeLimit.truncated"))
    return obs, reward, bool(done) and not is_truncated, is_truncated, info
