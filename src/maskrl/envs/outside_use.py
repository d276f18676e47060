"""Notices when someone other than their trainer steps or resets its environments.

An environment's attributes cannot tell that: a curriculum changes them too. So `step` and `reset`
themselves are watched. That is done on their classes, which leaves an instance as it was for
`pickle` and `copy`, and is undone when the detector stops.
"""

import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any

from maskrl.envs.make import EnvSet, layers, unwrapped

_METHODS = ("step", "reset")


@dataclass(eq=False)
class _Record:
    """What a detector has seen. It is apart from the detector, which may then become garbage."""

    used: set[int] = field(default_factory=set)
    results: dict[int, Any] = field(default_factory=dict)
    is_paused: bool = False


_RECORDS: dict[int, dict[_Record, int]] = {}
"""By the `id` of a watched object: the records of its detectors, and which copy it is to each."""
_WATCH_COUNTS = Counter[tuple[type, str]]()
"""How many detectors need each method of a class."""
_LOCK = threading.RLock()


class UseDetector:
    """A detector of calls of `step` and `reset` on the copies of an environment."""

    def __init__(self, env_set: EnvSet) -> None:
        self._env_set = env_set
        self._record = _Record()
        self._undo = ExitStack()
        self._is_on = False
        self.is_blind = False
        """Whether it has found no `step` that it can watch, as in a class that is written in C."""
        weakref.finalize(self, self._undo.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a detector has not been started."""
        return UseDetector, (self._env_set,)

    @property
    def used(self) -> set[int]:
        """The copies that were stepped or reset. Whoever deals with them clears the set."""
        return self._record.used

    @property
    def results(self) -> dict[int, Any]:
        """What the last call that was noticed has returned, by copy."""
        return self._record.results

    @contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def start(self) -> None:
        """Take note of calls from now on."""
        self._record.is_paused = False
        if self._is_on:
            return
        self._is_on = True
        classes = set()
        watched = set()
        with _LOCK:
            for index, layer in _entry_points(self._env_set):
                _RECORDS.setdefault(id(layer), {})[self._record] = index
                self._undo.callback(_forget, id(layer), self._record)
                classes.add(type(layer))
                for name in _METHODS:
                    if name in getattr(layer, "__dict__", ()):
                        self._watch_attribute(layer, name)
                        watched.add(name)
            owners = {owner for cls in classes for owner in cls.__mro__}
            for owner, name in [(x, name) for x in owners for name in _METHODS if name in vars(x)]:
                with suppress(TypeError):  # The class cannot be changed.
                    self._watch_method(owner, name)
                    watched.add(name)
        self.is_blind = "step" not in watched

    def pause(self) -> None:
        """Let calls pass until the next `start`. This is quicker than to stop."""
        self._record.is_paused = True

    def stop(self) -> None:
        """Put the methods back as they were."""
        self._is_on = False
        self._undo.close()

    def _watch_method(self, owner: type, name: str) -> None:
        method = vars(owner)[name]
        if not isinstance(method, _WatchedMethod):
            setattr(owner, name, _WatchedMethod(method))
        _WATCH_COUNTS[owner, name] += 1
        self._undo.callback(_release_method, owner, name)

    def _watch_attribute(self, layer: Any, name: str) -> None:
        """Watch a `step` or `reset` that was assigned to the instance, and so hides its class's."""
        attributes = vars(layer)
        if not isinstance(attributes[name], _WatchedCall):
            attributes[name] = _WatchedCall(attributes[name], id(layer))
        self._undo.callback(_release_attribute, layer, name)


class _WatchedMethod:
    """What stands in a class for a method. Instances that nobody watches get the method itself."""

    def __init__(self, method: Any) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        bind = getattr(type(self.method), "__get__", None)
        bound = self.method if bind is None else bind(self.method, instance, owner)
        for record in _RECORDS.get(id(instance), ()):
            if not record.is_paused:
                return _WatchedCall(bound, id(instance))
        return bound


class _WatchedCall:
    """A watched object's `step` or `reset`, which tells the detectors when it is called."""

    def __init__(self, function: Callable[..., Any], key: int) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self._key = key

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        watching = [x for x in _RECORDS.get(self._key, {}).items() if not x[0].is_paused]
        for record, index in watching:
            record.used.add(index)
        result = self.function(*arguments, **keywords)
        for record, index in watching:
            record.results[index] = result
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of this is a copy of the function alone."""
        return operator.getitem, ([self.function], 0)


def _entry_points(env_set: EnvSet) -> list[tuple[int, Any]]:
    """Return the outermost and innermost layers of the environments, each with its copy's index.

    A vector environment counts as copy -1.
    """
    numbered = list(enumerate(env_set.reachable_copies()))
    if env_set.is_vector:
        numbered.append((-1, env_set.envs[0]))
    entry_points = {}
    for index, env in numbered:
        for layer in (env, layers(env)[-1], unwrapped(env)):
            entry_points[id(layer)] = index, layer
    return list(entry_points.values())


def _forget(key: int, record: _Record) -> None:
    with _LOCK:
        records = _RECORDS.pop(key, {})
        others = {other: index for other, index in records.items() if other is not record}
        if others:
            _RECORDS[key] = others


def _release_method(owner: type, name: str) -> None:
    with _LOCK:
        _WATCH_COUNTS[owner, name] -= 1
        if _WATCH_COUNTS[owner, name]:
            return
        del _WATCH_COUNTS[owner, name]
        current = vars(owner).get(name)
        if isinstance(current, _WatchedMethod):  # The user may have replaced it meanwhile.
            setattr(owner, name, current.method)


def _release_attribute(layer: Any, name: str) -> None:
    current = vars(layer).get(name)
    is_last_detector = len(_RECORDS.get(id(layer), ())) <= 1
    if is_last_detector and isinstance(current, _WatchedCall):
        vars(layer)[name] = current.function
