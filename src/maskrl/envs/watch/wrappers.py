"""Follows actions in through an environment's wrappers, and masks out.

A wrapper may renumber, replace or repeat an action, and may change the mask to match or not. What
counts is whether the action that reaches a layer is legal under that layer's own mask.
"""

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import is_aec
from maskrl.envs.watch.layers import all_layers, all_layers_at, changed_action, name_of, space_of
from maskrl.envs.watch.watch import FirstStepsWatch
from maskrl.errors import MaskError
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.spaces import as_numpy, info_row, plain, unstack
from maskrl.spec.spec import PolicySpec
from maskrl.validation import accepts

_HARMLESS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.TimeLimit)
"""The wrappers of `gym.make`, which are not worth following."""
_HARMLESS_IN_PETTINGZOO = (
    "AssertOutOfBoundsWrapper",
    "OrderEnforcingWrapper",
    "TerminateIllegalWrapper",
)
"""Nor are those that PettingZoo's own games come in."""
_STANDARD_SOURCES = [
    *(MaskSource("obs", (name,)) for name in STANDARD_NAMES),
    *(MaskSource("info", (name,)) for name in STANDARD_NAMES),
]
_METHODS = ("step", "reset")
_TURN_BASED_METHODS = (*_METHODS, "observe")

_Interface = Literal["single", "vector", "parallel", "turns"]
Who = Any
"""Whose decision: an agent, the index of a vector environment's copy, or None."""


class _Shown(NamedTuple):
    """A mask as a layer gave it."""

    source: MaskSource
    mask: Any


@dataclass(eq=False)
class _Layer:
    """One layer, and what last went in and came out for each decider."""

    env: Any
    outer: "_Layer | None"
    interface: _Interface
    who: Who
    """Who decides in a single-agent layer."""
    inner: list["_Layer"] = field(default_factory=list)
    actions: dict[Who, Any] = field(default_factory=dict)
    steps: Counter[Who] = field(default_factory=Counter)
    """How often it has been stepped since the layer around it was."""
    masks: dict[Who, _Shown | None] = field(default_factory=dict)
    """What it has shown since its latest step began. None stands for a decision without a mask."""
    masks_in_force: dict[Who, _Shown | None] = field(default_factory=dict)
    """What it had shown when that step began."""
    forbidden: set[Who] = field(default_factory=set)
    """Those whose latest action its own mask forbids."""
    specs: dict[Who, PolicySpec] = field(default_factory=dict)
    """What reads its masks, for its own action space."""

    def take(self, who: Who, action: Any) -> None:
        """Take note of an action that the layer is given."""
        self.actions[who] = plain(as_numpy(action))
        self.steps[who] += 1
        self.forbidden.discard(who)
        for inner in self.inner:
            inner.steps.pop(who, None)

    def forbids(self, who: Who, shown: _Shown, action: Any, outer_spec: PolicySpec) -> bool:
        """Whether this mask of the layer's allows some action, but not this one."""
        if who not in self.specs:
            agent = who if self.interface in ("parallel", "turns") else None
            space: Any = space_of(self.env, "action", agent)
            spec = outer_spec
            if space != spec.actions.space:  # Any observation space will do.
                spec = PolicySpec(space, space, MaskSource("absent"), binary_mask=spec.binary_mask)
            self.specs[who] = spec
        return self.specs[who].forbids(shown.mask, shown.source.listed, action)


class WrapperTrace:
    """An observer of the calls between the layers of one environment. It changes none of them.

    For the length of a call, each layer's methods have stand-ins among its instance attributes.

    Args:
        env: A single, vector or multi-agent environment.
        has_agents: Whether it has several agents.
        copies: The copies inside a vector environment, if they can be reached.
    """

    def __init__(self, env: Any, has_agents: bool = False, copies: Collection[Any] = ()) -> None:
        self.innermost_obs: dict[Who, np.ndarray] = {}
        """The latest observation of the environment itself, if that is a flat array."""
        self._has_agents = has_agents
        self._watches: dict[Who, FirstStepsWatch] = {}
        self._due: set[Who] = set()
        """Those whose decisions have been watched since the last step."""
        self._was_due = False
        """Whether any were before that step. A vector's next may do nothing but reset them."""
        self._is_following = False
        self._layers: list[_Layer] = []
        innermost = self._add_layers(env, None, None)
        for index, inner_copy in enumerate(copies):
            self._add_layers(inner_copy, innermost, index)
        self._has_wrappers = any(x.inner and not _is_harmless(x.env) for x in self._layers)

    def __reduce__(self) -> tuple[Any, ...]:
        """A wrapper that copies its environment in mid-step gets a copy that is not followed."""
        return type(None), ()

    def expect(self, who: Who, watch: FirstStepsWatch) -> None:
        """Follow the next step, and the reset that may come after it, for this decider's watch."""
        if self._has_wrappers and watch.wants_trace:
            self._watches[who] = watch
            self._due.add(who)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Surround a step of the environment."""
        only_resets = self._layers[0].interface == "vector" and not self._due
        self._is_following = bool(self._due) or (only_resets and self._was_due)
        self._was_due = bool(self._due)
        try:
            with self._standing_in():
                yield
        finally:
            self._due.clear()

    @contextmanager
    def resetting(self) -> Iterator[None]:
        """Surround a reset of the environment, which is followed if the step before it was."""
        with self._standing_in():
            yield
        self._is_following = False

    def before_call(self, index: int, name: str, arguments: tuple[Any, ...]) -> None:
        """Judge the actions that a layer is given."""
        layer = self._layers[index]
        if name == "reset":  # Steps that it takes now are none of the policy's.
            layer.actions.clear()
            layer.masks.clear()
        elif name == "step":
            layer.masks_in_force = layer.masks
            layer.masks = {}
            for who, action in _actions_by_decider(layer, arguments[0]).items():
                is_ignored = layer.outer is None and who not in self._due
                if is_ignored:
                    layer.actions.pop(who, None)
                else:
                    self._judge(layer, who, action)

    def after_call(self, index: int, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        """Keep the masks that a layer has shown."""
        layer = self._layers[index]
        for who, obs, info in _shown_by_decider(layer, name, arguments, result):
            if who in self._watches:
                layer.masks[who] = _mask_in(obs, info, self._watches[who].spec)
                if not layer.inner and isinstance(obs, np.ndarray) and obs.ndim == 1:
                    self.innermost_obs[who] = obs.copy()

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        if not self._is_following:  # What has been kept is about to go stale.
            self.innermost_obs.clear()
            for layer in self._layers:
                layer.masks.clear()
        stand_ins = []
        for index, layer in enumerate(self._layers if self._is_following else ()):
            if not hasattr(layer.env, "__dict__"):
                continue
            for name in _TURN_BASED_METHODS if layer.interface == "turns" else _METHODS:
                if name not in vars(layer.env):
                    vars(layer.env)[name] = partial(_stand_in, self, index, layer.env, name)
                    stand_ins.append((layer.env, name))
        try:
            yield
        finally:
            for env, name in stand_ins:
                vars(env).pop(name, None)

    def _add_layers(self, env: Any, outer: _Layer | None, who: Who) -> _Layer:
        """Add an environment's layers inside `outer`, and return the innermost."""
        for layer_env in all_layers(env):
            layer = _Layer(layer_env, outer, _interface_of(layer_env, self._has_agents), who)
            if outer is not None:
                outer.inner.append(layer)
            self._layers.append(layer)
            outer = layer
        return layer

    def _judge(self, layer: _Layer, who: Who, action: Any) -> None:
        """Report an action that is illegal in this layer, and was not in those around it."""
        layer.take(who, action)
        around = _layers_around(layer)
        if any(who not in outer.actions for outer in around):
            return
        pairs = list(zip(around, [layer, *around], strict=False))
        changers = [x for x, inner in pairs if x.actions[who] != inner.actions[who]]
        repeaters = [x for x, inner in pairs if inner.steps[who] > 1]
        if any(x in changers for x in repeaters):
            return  # A further move of the wrapper's own, such as an opponent's.
        watch = self._watches[who]
        shown = layer.masks_in_force.get(who)
        if changers or repeaters:
            watch.has_seen_changed_action = True
            shown = shown or _attribute_mask(layer, who, watch.spec.source)
            shown = shown or _observed_mask(layer, who, watch.spec)
        if shown is None or not layer.forbids(who, shown, action, watch.spec):
            return
        layer.forbidden.add(who)
        if not around or any(who in outer.forbidden for outer in around):
            return
        given = around[-1].actions[who]
        mask = f"{shown.source.name} inside it"
        if changers:
            names = " and ".join(name_of(x.env) for x in changers)
            cause = f"{names} turned the action {given} into {layer.actions[who]}"
            watch.report(changed_action(f"{cause}, which {mask} forbids."))
        elif repeaters:
            cause = f"{name_of(repeaters[0].env)} repeated the action {given}"
            watch.report(changed_action(f"{cause} when {mask} no longer allowed it."))
        elif who in around[-1].masks_in_force and not watch.spec.structure.rules:
            # Some rules pad an action with values that the mask forbids.
            watch.report(_lost_mask(name_of(around[0].env), given, mask))


def has_wrappers_to_follow(first_reset: FirstReset) -> bool:
    """Whether the environment has a wrapper, in this process, that may change actions or masks."""
    if first_reset.is_remote:
        return False
    *around, _ = all_layers_at(first_reset)
    return not all(map(_is_harmless, around))


def _stand_in(
    trace: WrapperTrace | None, index: int, env: Any, name: str, *arguments: Any, **keywords: Any
) -> Any:
    """Call a layer's own method, and tell the trace. What that cannot make out, it passes over."""
    if trace is None:
        return getattr(type(env), name)(env, *arguments, **keywords)
    stand_in = vars(env).pop(name, None)  # The layer's own code sees it as it always is.
    given = (*arguments, *keywords.values())
    try:
        with suppress(Exception):
            trace.before_call(index, name, given)
        result = getattr(env, name)(*arguments, **keywords)
    finally:
        if stand_in is not None:
            vars(env)[name] = stand_in
    with suppress(Exception):
        trace.after_call(index, name, given, result)
    return result


def _is_harmless(env: Any) -> bool:
    is_plain_vector = isinstance(env, VectorEnv) and env.unwrapped is env
    is_pettingzoos = type(env).__module__.startswith("pettingzoo.")
    is_stock = type(env) in _HARMLESS or (
        is_pettingzoos and name_of(env) in _HARMLESS_IN_PETTINGZOO
    )
    return is_plain_vector or is_stock


def _interface_of(env: Any, has_agents: bool) -> _Interface:
    if isinstance(env, VectorEnv):
        return "vector"
    if is_aec(env):
        return "turns"
    return "parallel" if has_agents else "single"


def _layers_around(layer: _Layer) -> list[_Layer]:
    """Return the layers around this one, the nearest first."""
    return [] if layer.outer is None else [layer.outer, *_layers_around(layer.outer)]


def _actions_by_decider(layer: _Layer, action: Any) -> Mapping[Who, Any]:
    match layer.interface:
        case "vector":
            return dict(enumerate(unstack(action)))
        case "parallel":
            return action
        case "turns":
            return {} if action is None else {layer.env.agent_selection: action}
    return {layer.who: action}


def _shown_by_decider(
    layer: _Layer, name: str, arguments: tuple[Any, ...], result: Any
) -> list[tuple[Who, Any, Any]]:
    """Return the decider, observation and info of each decision in what a method has returned."""
    if layer.interface == "turns":
        agent = arguments[0]
        return [(agent, result, layer.env.infos.get(agent))] if name == "observe" else []
    obs, *_, info = result
    match layer.interface:
        case "vector":
            rows = unstack(obs, layer.env.single_observation_space)
            return [(row, x, info_row(info, row)) for row, x in enumerate(rows)]
        case "parallel":
            return [(agent, x, (info or {}).get(agent)) for agent, x in obs.items()]
    return [(layer.who, obs, info)]


def _mask_in(obs: Any, info: Any, spec: PolicySpec) -> _Shown | None:
    """Return a copy of a layer's mask, from where the policy's is or under a standard name."""
    source = spec.source
    sources = _STANDARD_SOURCES
    has_tail = isinstance(obs, np.ndarray) and source.place == "tail"
    if has_tail and obs.shape == (spec.observation_space.shape or ())[-1:]:
        sources = [*sources, MaskSource("tail")]
    elif source.place in ("obs", "info"):
        sources = [MaskSource(source.place, source.keys, source.listed), *sources]
    for candidate in sources:
        holder = info if candidate.place == "info" else obs
        if candidate.place == "tail" or (holder is not None and not isinstance(holder, np.ndarray)):
            with suppress(MaskError):
                mask = candidate.fetch(obs, info, spec.mask_parser.vector_size)
                return _Shown(candidate, copy.deepcopy(mask))
    return None


def _attribute_mask(layer: _Layer, who: Who, source: MaskSource) -> _Shown | None:
    """Return the mask that is this layer's own attribute, and not one that it forwards."""
    if source.place != "env":
        return None
    env = layer.env
    name = str(source.keys[0])
    if isinstance(env, AsyncVectorEnv) and all(env.call("has_wrapper_attr", name)):
        return _Shown(source, env.call(name)[who])
    if name not in dir(env):
        return None
    value = getattr(env, name)
    has_agents = layer.interface in ("parallel", "turns")
    if callable(value):
        value = value(who) if has_agents and accepts(value, 1) else value()
    is_by_agent = has_agents and isinstance(value, Mapping) and who in value
    return _Shown(source, value[who] if is_by_agent or layer.interface == "vector" else value)


def _observed_mask(layer: _Layer, who: Who, spec: PolicySpec) -> _Shown | None:
    """Return a turn-based layer's mask, for a move that a wrapper makes without looking."""
    if layer.interface != "turns":
        return None
    obs = type(layer.env).observe(layer.env, who)  # Past its stand-in, which would keep the mask.
    return _mask_in(obs, layer.env.infos.get(who), spec)


def _lost_mask(wrapper: str, action: Any, mask: str) -> Doubt:
    return Doubt(
        "hidden mask",
        f"{wrapper} drops or changes a mask: the action {action} counted as legal, but {mask} "
        "forbids it.",
        'Take that wrapper off, have it pass the mask on as it is, or pass mask="none".',
    )
