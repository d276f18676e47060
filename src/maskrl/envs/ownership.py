"""Picks the stream for a kind of environment, and notices when someone else has used one."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from maskrl.envs.make import EnvSet, core, layers
from maskrl.envs.runner import EnvHooks, EnvRunner
from maskrl.envs.serial import SerialEnvRunner
from maskrl.envs.vector import VectorEnvRunner
from maskrl.errors import SettingsError

_RUNNING: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NOT_STATE = ("env", "envs", "env_fns", "spec", "_cached_spec", "_saved_kwargs")


def make_runner(
    env_set: EnvSet, seeds: Iterator[int], watcher: EnvHooks, max_steps: int | None = None
) -> EnvRunner:
    if env_set.is_vector and max_steps is not None:
        raise SettingsError(
            "A step limit cannot cut one copy of a vector environment. Wrap the copies in "
            "gymnasium.wrappers.TimeLimit."
        )
    if env_set.is_vector:
        runner: EnvRunner = VectorEnvRunner(env_set.envs[0], seeds, watcher)
    else:
        runner = SerialEnvRunner(env_set.envs, seeds, watcher, max_steps)
    take_over(runner, env_set)
    return runner


def take_over(runner: object, env_set: EnvSet) -> bool:
    """Make this the stream that runs the environments. Returns whether another did in between."""
    keys = [id(core(env)) for env in env_set.envs]
    was_another = any(_RUNNING.get(key) is not runner for key in keys)
    _RUNNING.update(dict.fromkeys(keys, runner))
    return was_another


def fingerprint(env: Any) -> bytes | None:
    """A digest of an environment's state, or None if it cannot be taken.

    Each layer's attributes are pickled directly, since an environment may pickle itself as no
    more than its constructor's arguments.
    """
    inner = getattr(layers(env)[-1], "envs", [])
    digest = hashlib.sha256()
    try:
        for layer in [layer for one in (env, *inner) for layer in layers(one)]:
            state = {k: v for k, v in vars(layer).items() if k not in _NOT_STATE}
            digest.update(pickle.dumps(state))
    except Exception:
        return None
    return digest.digest()
