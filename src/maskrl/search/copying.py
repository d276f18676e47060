"""Copies of a live environment that keep its position, and draw their own chance.

`copy.deepcopy` does neither: Gymnasium's `EzPickle`, which PettingZoo's games use, makes a new
environment of it, and a copied generator knows what the original will draw.
"""

import copy
import io
import pickle
import random
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from maskrl.envs.make import layers
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team

_SHARED = (type, ModuleType, EnvSpec, torch.nn.Module, Policy, Team)
"""What no step changes, so that copies need none of their own."""
_DISPLAY_CLASSES = ("Surface", "Clock", "Font", "Sound")
_DEEPEST_GENERATOR = 4
_MOST_ITEMS = 64
"""How deep, and in how large containers, a clone is searched for generators."""


class Generators:
    """The generators that all copies draw from, in place of the original's."""

    def __init__(self, seed: int) -> None:
        self.numpy = np.random.default_rng(seed)
        self._by_class: dict[type, Any] = {np.random.Generator: self.numpy}
        self._seed = seed
        self._paths: dict[type, list[tuple[Any, ...]]] = {}

    def in_place_of(self, thing: Any) -> Any:
        """Return the generator of this one's kind, or None if it is no generator."""
        for kind in (np.random.Generator, np.random.RandomState, random.Random, torch.Generator):
            if isinstance(thing, kind):
                if kind not in self._by_class:
                    self._by_class[kind] = _seeded(kind(), self._seed)  # type: ignore[call-arg]
                return self._by_class[kind]
        return None

    def put_into(self, layer: Any, original: Any = None) -> None:
        """Replace a layer's generators. What it shares with `original` on the way is copied."""
        if type(layer) not in self._paths:
            self._paths[type(layer)] = list(self._paths_in(layer, (), set()))
        for *keys, last in self._paths[type(layer)]:
            holder = layer
            twin = original
            for key in keys:
                child = _children(holder).get(key)
                twin = _children(twin).get(key)
                if child is twin and child is not None:
                    child = _set_child(holder, key, copy.copy(child))
                holder = child
            if (generator := self.in_place_of(_children(holder).get(last))) is not None:
                _set_child(holder, last, generator)
        _fill(layer, _replacements(layer, self))

    def _paths_in(self, holder: Any, keys: tuple[Any, ...], seen: set[int]) -> Iterator[tuple]:
        if id(holder) in seen or len(keys) == _DEEPEST_GENERATOR or isinstance(holder, _SHARED):
            return
        seen.add(id(holder))
        for key, child in _children(holder).items():
            if self.in_place_of(child) is not None:
                yield *keys, key
            else:
                yield from self._paths_in(child, (*keys, key), seen)

    def seed(self, seed: int) -> None:
        """Seed these, and the global generators, which must be the search's own by then."""
        for generator in (*self._by_class.values(), random, np.random):
            _seeded(generator, seed)

    def progress(self) -> list[Any]:
        """Return something that differs once any of these or a global generator has been used."""
        return [_progress(x) for x in (*self._by_class.values(), random, np.random)]


def _children(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict | list) and len(holder) <= _MOST_ITEMS:
        return holder if isinstance(holder, dict) else dict(enumerate(holder))
    return getattr(holder, "__dict__", {})


def _set_child(holder: Any, key: Any, child: Any) -> Any:
    (holder if isinstance(holder, dict | list) else vars(holder))[key] = child
    return child


def _seeded(generator: Any, seed: int) -> Any:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = np.random.PCG64(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
    return generator


def _progress(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    _, words, *position = generator.get_state()
    return words[0], *position


def copier_of(env: Any, generators: Generators) -> Callable[[], Any]:
    """Return a function that gives a new copy on each call, for as long as `env` stays as it is.

    A layer that has a method `clone` is copied by that.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, layers(env), generators)
    pickler.dump(env)
    return partial(_load, file.getvalue(), pickler.shared)


def _load(pickled: bytes, shared: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.shared = shared
    return unpickler.load()


class _Pickler(pickle.Pickler):
    """A pickler whose bytes stay in this process, and so may refer to objects by their number."""

    def __init__(self, file: io.BytesIO, env_layers: list[Any], generators: Generators) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []
        self._layer_ids = set(map(id, env_layers))
        self._generators = generators

    def reducer_override(self, thing: Any) -> Any:
        if thing is _shared:
            return NotImplemented
        if isinstance(thing, FunctionType):
            if not thing.__closure__:
                return self._sharing(thing)
            return _with_closure, (_AsItIs(thing), thing.__closure__)  # It may hold `self`.
        if isinstance(thing, CellType):
            return CellType, (), (thing.cell_contents,), None, None, _fill_cell
        if isinstance(thing, _AsItIs):
            return self._sharing(thing.content)
        if id(thing) in self._layer_ids or isinstance(thing, EzPickle):
            return self._reduce_layer(thing)
        if isinstance(thing, np.ndarray):
            return _reduce_view(thing)
        if isinstance(thing, gym.Space):
            state = vars(thing) | {"_np_random": self._generators.numpy}
            return _blank, (type(thing),), state, None, None, _fill
        kind = type(thing)
        is_display = kind.__module__.startswith("pygame") and kind.__name__ in _DISPLAY_CLASSES
        if isinstance(thing, _SHARED) or is_display:
            return self._sharing(thing)
        generator = self._generators.in_place_of(thing)
        return NotImplemented if generator is None else self._sharing(generator)

    def _sharing(self, thing: Any) -> Any:
        self.shared.append(thing)
        return _shared, (len(self.shared) - 1,)

    def _reduce_layer(self, layer: Any) -> Any:
        kind: Any = type(layer)
        if callable(getattr(kind, "clone", None)):
            return _cloned, (_AsItIs(layer), _AsItIs(self._generators))
        is_plain = kind.__getstate__ in (object.__getstate__, EzPickle.__getstate__)
        has_slots = bool(getattr(kind, "__slots__", None))
        if not is_plain or has_slots or kind.__reduce__ is not object.__reduce__:
            return NotImplemented  # It has its own way of being copied.
        state = vars(layer) | _replacements(layer, self._generators)
        return _blank, (kind,), state, None, None, _fill


class _Unpickler(pickle.Unpickler):
    """The reader of `_Pickler`'s bytes, which looks their numbers up in `shared`."""

    shared: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _shared.__name__):
            return self.shared.__getitem__
        return super().find_class(module, name)


class _AsItIs:
    """A mark on what is not to be copied."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _shared(index: int) -> Any:
    """Stand for the look-up that `_Unpickler` puts in its place."""


def _reduce_view(array: np.ndarray) -> Any:
    """Let a view of another array stay one, so that writing to either still changes both."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    is_plain = type(array) is np.ndarray and not array.dtype.hasobject and array.size
    if owner is array or not (is_plain and owner.flags.c_contiguous):
        return NotImplemented
    offset = array.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    return np.ndarray, (array.shape, array.dtype, owner, offset, array.strides)


def _replacements(layer: Any, generators: Generators) -> dict[str, Any]:
    """Return the attributes in which a copy differs: it opens no window, and has a generator."""
    changes: dict[str, Any] = {}
    if vars(layer).get("render_mode") == "human":
        changes["render_mode"] = None
    if isinstance(layer, gym.Env) and not isinstance(layer, gym.Wrapper):
        changes["_np_random"] = generators.in_place_of(layer._np_random) or generators.numpy
    return changes


def _cloned(layer: Any, generators: Generators) -> Any:
    clone = layer.clone()
    for inner, original in zip(layers(clone), layers(layer), strict=False):
        if inner is not original:
            generators.put_into(inner, original)
    return clone


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(layer: Any, attributes: dict[str, Any]) -> None:
    vars(layer).update(attributes)


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _with_closure(function: FunctionType, closure: tuple[CellType, ...]) -> FunctionType:
    code = function.__code__
    other = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    other.__kwdefaults__ = function.__kwdefaults__
    return other
