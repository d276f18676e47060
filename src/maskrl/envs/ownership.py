"""Makes the runner for an env set, and notices when someone else has used its environments."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from maskrl.envs.make import EnvSet, layers, unwrapped
from maskrl.envs.runner import EnvHooks, EnvRunner
from maskrl.envs.serial import SerialEnvRunner
from maskrl.envs.vector import VectorEnvRunner
from maskrl.errors import SettingsError

_OWNERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The runner that last took over each environment, by the `id` of the unwrapped environment."""
_NOT_STATE = ("env", "envs", "env_fns", "spec", "_cached_spec", "_saved_kwargs")
"""The attributes that a fingerprint leaves out: other layers, and how the environment was made."""


def make_runner(
    env_set: EnvSet, seeds: Iterator[int], hooks: EnvHooks, max_steps: int | None = None
) -> EnvRunner:
    """Return a runner that owns these single-agent environments."""
    runner: EnvRunner
    if env_set.is_vector:
        if max_steps is not None:
            raise SettingsError(
                "A step limit cannot cut one copy of a vector environment. Wrap the copies in "
                "gymnasium.wrappers.TimeLimit."
            )
        runner = VectorEnvRunner(env_set.envs[0], seeds, hooks)
    else:
        runner = SerialEnvRunner(env_set.envs, seeds, hooks, max_steps)
    take_over(runner, env_set)
    return runner


def take_over(runner: object, env_set: EnvSet) -> bool:
    """Make this runner the environments' owner. Returns whether it was not so already."""
    keys = [id(unwrapped(env)) for env in env_set.envs]
    had_another_owner = any(_OWNERS.get(key) is not runner for key in keys)
    _OWNERS.update(dict.fromkeys(keys, runner))
    return had_another_owner


def fingerprint(env: Any) -> bytes | None:
    """Return a digest of an environment's state, or None if it cannot be taken.

    Each layer's attributes are pickled directly, since an environment may pickle itself as no
    more than its constructor's arguments.
    """
    vector_copies = getattr(layers(env)[-1], "envs", [])
    digest = hashlib.sha256()
    try:
        for outermost in (env, *vector_copies):
            for layer in layers(outermost):
                state = {k: v for k, v in vars(layer).items() if k not in _NOT_STATE}
                digest.update(pickle.dumps(state))
    except Exception:
        return None
    return digest.digest()
