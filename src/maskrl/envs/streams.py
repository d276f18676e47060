"""Picks the stream for a kind of environment, and notices when someone else has used one."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from maskrl.envs.opening import Opened, core, layers
from maskrl.envs.single import SingleStream
from maskrl.envs.stream import Stream, Watcher
from maskrl.envs.vector import VectorStream
from maskrl.errors import SettingsError

_RUNNING: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NOT_STATE = ("env", "envs", "env_fns", "spec", "_cached_spec", "_saved_kwargs")


def stream_of(
    opened: Opened, seeds: Iterator[int], watcher: Watcher, max_steps: int | None = None
) -> Stream:
    if opened.is_vector and max_steps is not None:
        raise SettingsError(
            "A step limit cannot cut one copy of a vector environment. Wrap the copies in "
            "gymnasium.wrappers.TimeLimit."
        )
    if opened.is_vector:
        stream: Stream = VectorStream(opened.envs[0], seeds, watcher)
    else:
        stream = SingleStream(opened.envs, seeds, watcher, max_steps)
    take_over(stream, opened)
    return stream


def take_over(stream: object, opened: Opened) -> bool:
    """Make this the stream that runs the environments. Returns whether another did in between."""
    keys = [id(core(env)) for env in opened.envs]
    was_another = any(_RUNNING.get(key) is not stream for key in keys)
    _RUNNING.update(dict.fromkeys(keys, stream))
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
