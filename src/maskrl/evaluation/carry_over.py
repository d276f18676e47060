"""Looks into an environment for what may carry over from one episode to the next."""

import io
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from maskrl.envs.watch.layers import all_layers

Name = tuple[int, str]
"""A variable: the position of the layer, class or module that holds it, and its name there."""


def counts(env: Any) -> dict[Name, int]:
    """Return each whole number, and each collection's length, in the environment and wrappers."""
    return _counts_in(_own_values(env))


def generator_states(env: Any) -> list[str]:
    """Return the state of each random generator that the environment or a wrapper holds."""
    return _states_in(_own_values(env))


def global_generator_states(env: Any) -> list[str]:
    """Return the state of each generator that all copies see, also in classes and modules."""
    return [_as_text(random), _as_text(np.random), *_states_in(_shared_values(env))]


def shared_state(env: Any) -> tuple[Any, ...]:
    """Return the counts and generators that all copies see: in classes, in modules, and global."""
    values = _shared_values(env)
    return _counts_in(values), _states_of_spaces(values.values()), global_generator_states(env)


def holds_a_stream(env: Any) -> bool:
    """Whether it has an iterator or an open file, whose position an extra episode would move."""
    shared = [x for x in _shared_values(env).values() if not isinstance(x, io.IOBase)]
    return any(isinstance(x, Iterator) for x in [*_own_values(env).values(), *shared])


def share_a_collection(env: Any, other: Any, names: Iterable[Name]) -> bool:
    """Whether two copies hold the very same collection under one of these names."""
    ours, theirs = _own_values(env), _own_values(other)
    return any(hasattr(ours[name], "__len__") and ours[name] is theirs.get(name) for name in names)


def _own_values(env: Any) -> dict[Name, Any]:
    return _values_of(all_layers(env))


def _shared_values(env: Any) -> dict[Name, Any]:
    classes = [base for layer in all_layers(env) for base in type(layer).__mro__[:-1]]
    return _values_of([*classes, *(sys.modules.get(base.__module__) for base in classes)])


def _values_of(holders: Iterable[Any]) -> dict[Name, Any]:
    return {
        (position, name): value
        for position, holder in enumerate(holders)
        for name, value in list(getattr(holder, "__dict__", {}).items())
        if not name.startswith("__")
    }


def _counts_in(values: dict[Name, Any]) -> dict[Name, int]:
    found = {}
    for name, value in values.items():
        if isinstance(value, int | np.integer):
            found[name] = int(value)
        elif isinstance(value, list | dict | set | deque):
            found[name] = len(value)
    return found


def _states_in(values: dict[Name, Any]) -> list[str]:
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [_as_text(value) for value in values.values() if isinstance(value, kinds)]


def _states_of_spaces(values: Iterable[Any]) -> list[str]:
    """Return the states behind `sample`. Starting a copy seeds its spaces, even shared ones."""
    states = []
    for value in values:
        if isinstance(value, spaces.Dict):
            states += _states_of_spaces(value.values())
        elif isinstance(value, spaces.Tuple):
            states += _states_of_spaces(value)
        elif isinstance(value, spaces.Space):
            states += _states_in(_values_of([value]))
    return states


def _as_text(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return str(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):  # It has no state.
        return ""
    if hasattr(generator, "getstate"):
        return str(hash(generator.getstate()[1]))
    _, keys, position, *_ = generator.get_state()
    return str((hash(keys.tobytes()), position))
