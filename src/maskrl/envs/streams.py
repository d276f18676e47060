"""Picks the stream for a kind of environment, and notices when someone else has used one."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

from maskrl.envs.opening import Opened, layers
from maskrl.envs.single import SingleStream
from maskrl.envs.stream import Stream, Watcher
from maskrl.envs.vector import VectorStream
from maskrl.errors import SettingsError


def stream_of(
    opened: Opened, seeds: Iterator[int], watcher: Watcher, max_steps: int | None = None
) -> Stream:
    if not opened.is_vector:
        return SingleStream(opened.envs, seeds, watcher, max_steps)
    if max_steps is not None:
        raise SettingsError(
            "A step limit cannot cut one copy of a vector environment. Wrap the copies in "
            "gymnasium.wrappers.TimeLimit."
        )
    return VectorStream(opened.envs[0], seeds, watcher)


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


_NOT_STATE = ("env", "envs", "env_fns", "spec", "_cached_spec", "_saved_kwargs")
