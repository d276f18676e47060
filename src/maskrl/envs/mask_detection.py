"""Finds the mask in an environment that has just been reset, or says why it cannot be sure."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.errors import MaskError, MaskRLError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.joint import UnexpectedJointMask
from maskrl.spec.masks.parser import BinaryMask, MaskParser
from maskrl.spec.masks.source import STANDARD_NAMES, MaskArgument, MaskSource
from maskrl.spec.spaces import children, nodes, numeric, pick
from maskrl.spec.spec import PolicySpec
from maskrl.validation import accepts

_HINT = re.compile("mask|legal|valid|avail|allow|feasible|possible|permit|admissible", re.I)
_STRONG_HINT = re.compile("mask|legal|valid", re.I)
_ABOUT_ACTIONS = re.compile("(?<![a-z])(act|action|move)s?(?![a-z])|Action|Move")
_NEGATED = re.compile("illegal|invalid|unavail|disallow|infeasible|impossible", re.I)
_NOT_A_GETTER = re.compile("is_|has_|check|validate|set_|update|apply|use_|n_|num_|count|sample")


@dataclass(frozen=True)
class FirstReset:
    """One environment, just reset."""

    observation_space: Space
    action_space: Space
    obs: Any
    info: Any
    find_layers: Callable[[], list[Any]]
    has: Callable[[str], bool]
    """Whether any layer has this attribute."""
    attribute: Callable[[str], Any]
    """Reads an attribute, calling it if it is a method."""

    @cached_property
    def layers(self) -> list[Any]:
        """The environment and its wrappers, or a spare copy's if it is in another process."""
        return self.find_layers()

    @property
    def attributes(self) -> list[str]:
        names = {name for layer in self.layers for name in dir(layer)}
        private = re.compile("_(?!.*action.*mask)")  # Other private names are nobody's business.
        return sorted(name for name in names if not private.match(name))

    def with_stacking(self, source: MaskSource) -> MaskSource:
        """The source, marked if Gymnasium's `FrameStackObservation` has stacked its mask."""
        if source.place not in ("obs", "tail") or not self.has("obs_queue"):
            return source
        space: Any = pick(self.observation_space, source.keys, "obs")
        while below := children(space):
            space = next(iter(below.values()))
        frames = next((x.stack_size for x in self.layers if hasattr(x, "obs_queue")), None)
        return replace(source, stacked=len(space.shape or ()) > 1 and space.shape[0] == frames)


def find_mask(mask: MaskArgument, first_reset: FirstReset, binary: BinaryMask) -> MaskSource:
    """The source that `mask` names, or if it is None the one that is detected."""
    if mask is None:
        return _Detector(first_reset, binary).detect()
    source = MaskSource.parse(mask, first_reset.observation_space)
    check_reachable(source, first_reset)
    return first_reset.with_stacking(source)


def check_reachable(source: MaskSource, first_reset: FirstReset) -> None:
    if source.place == "env" and not first_reset.has(str(source.keys[0])):
        similar = [name for name in first_reset.attributes if _HINT.search(name)]
        raise MaskError(
            f"The mask is to come from {source.name}, but neither the environment nor a wrapper "
            f"has that. Similar names: {similar or 'none'}. Say where it is with mask=."
        )


def announce(spec: PolicySpec) -> str:
    """One line on what detection found."""
    source, actions = spec.source, spec.actions
    if source.masked:
        return f"found the action mask in {source.name}."
    if spec.structure.rules:
        return "no action mask found; the rules alone say what is legal."
    advice = ' If there is one, name it with mask=, such as mask="tail".' * bool(actions.width)
    return f"no action mask found; training plain PPO, unmasked.{advice}"


def with_joint_masks(spec: PolicySpec, first_reset: FirstReset, trained: bool) -> PolicySpec:
    """The spec with room for each joint mask that the first decision shows."""
    source = spec.source
    from_env = first_reset.attribute(str(source.keys[0])) if source.place == "env" else None
    (features,), (flat_mask,) = spec.allocate(1)
    try:
        spec.read(first_reset.obs, first_reset.info, features, flat_mask, from_env)
    except UnexpectedJointMask as table:
        return with_joint_masks(spec.with_joint_mask(table.parts, trained), first_reset, trained)
    except MaskRLError:
        pass  # The stream is about to meet the same fault, and knows where it is.
    return spec


def masks_differ(sources: list[MaskSource]) -> MaskError:
    choices = " or ".join(f'mask="{source.argument}"' for source in sources)
    return MaskError(f"The environment has several masks, and they differ. Pass {choices}.")


class _Detector:
    def __init__(self, first_reset: FirstReset, binary: BinaryMask) -> None:
        self._look = first_reset
        self._actions = ActionSpec(first_reset.action_space)
        self._forms = MaskParser(self._actions, binary)

    def detect(self) -> MaskSource:
        if not self._actions.width:
            return MaskSource("absent")
        sources = list(self._keyed_sources())
        standard = [self._look.with_stacking(x) for x in sources if x.keys[-1] in STANDARD_NAMES]
        standard += [MaskSource("env", (name,)) for name in filter(self._look.has, STANDARD_NAMES)]
        if standard:
            return self._agreed(standard)
        for layer in self._look.layers:
            inner = nodes(getattr(layer, "observation_space", None), children)
            if any(keys[-1] in STANDARD_NAMES for keys in inner):
                raise MaskError(
                    f"{type(layer).__name__} has an action mask in its observation, but a wrapper "
                    "flattens or drops it. Take that wrapper off, as Dict observations need none; "
                    'or say where the mask went with mask=; or pass mask="none".'
                )
        sources += [MaskSource("env", (name,)) for name in self._look.attributes]
        if arguments := [text for source in sources if (text := self._suggestion(source))]:
            raise MaskError(
                'The environment has no "action_mask", but has something that looks like a mask. '
                f"Pass {' or '.join(arguments)} if that marks what is legal, or "
                'mask="none" to train without a mask.'
            )
        return MaskSource("absent")

    def _keyed_sources(self) -> Iterator[MaskSource]:
        first_reset = self._look
        for keys in nodes(first_reset.observation_space, children):
            yield MaskSource("obs", keys)
        for keys in nodes(
            first_reset.info, lambda node: node if isinstance(node, Mapping) else None
        ):
            yield MaskSource("info", keys)

    def _agreed(self, standard: list[MaskSource]) -> MaskSource:
        """The first of several masks under the standard name, provided that they say the same."""
        first, *others = standard
        if not others:
            return first
        readings = [(x, self._flags(self._value(x), listed=False)) for x in standard]
        readable = {source: flat_mask for source, flat_mask in readings if flat_mask is not None}
        if first.place == "env" and readable:
            first = next(iter(readable))  # Past one such as `action_mask(state)`.
        if first not in readable:
            return first
        if any(not np.array_equal(flat_mask, readable[first]) for flat_mask in readable.values()):
            raise masks_differ(list(readable))
        return replace(first, twins=tuple(source for source in readable if source != first))

    def _suggestion(self, source: MaskSource) -> str | None:
        """The `mask=` to propose, if the source's name and value make it a likely mask."""
        name = str(source.keys[-1])
        if not _HINT.search(name):
            return None
        is_telling = bool(_ABOUT_ACTIONS.search(name)) or "mask" in name.lower()
        value = self._peek(name) if source.place == "env" else self._value(source)
        if callable(value):
            # An unknown method may change the environment, so only its name is looked at.
            if not is_telling or _NOT_A_GETTER.match(name.lstrip("_")) or not accepts(value, 0):
                return None
            if "mask" not in name.lower() and not _NEGATED.search(name):
                return f'mask="{source.argument}" (flags) or mask="list:{source.argument}" (a list)'
            listed = False
        else:
            flat_mask = self._flags(value, listed=False)
            if listed := flat_mask is None and (is_telling or source.place != "env"):
                flat_mask = self._flags(value, listed=True)
            if flat_mask is None:
                listed = False
                if not (is_telling and self._is_mask_sized(value)):
                    return None
            elif source.place == "env" and flat_mask.all() and not _STRONG_HINT.search(name):
                return None  # Such as a constant list of `possible_actions`.
        if _NEGATED.search(name):
            return f"a mask= that gives the opposite of {source.name}"
        return f'mask="{replace(source, listed=listed).argument}"'

    def _peek(self, name: str) -> Any:
        """An attribute of the environment, without calling it."""
        try:
            return next(getattr(x, name) for x in self._look.layers if name in dir(x))
        except Exception:  # A property that cannot be read now is no mask.
            return None

    def _value(self, source: MaskSource) -> Any:
        if source.place != "env":
            return source.fetch(self._look.obs, self._look.info, 0)
        name = str(source.keys[0])
        # Taxi has `action_mask(state)`, and a call that fails would end an async copy's process.
        needs_arguments = callable(method := self._peek(name)) and not accepts(method, 0)
        return None if needs_arguments else self._look.attribute(name)

    def _is_mask_sized(self, value: Any) -> bool:
        """True also of a mask in a form that is refused, so that its user hears of it."""
        array = numeric(value)
        actions = self._actions
        sizes = actions.width, actions.discrete_count, math.prod(actions.sizes.tolist())
        return array is not None and array.ndim > 0 and array.size in sizes and array.size > 1

    def _flags(self, value: Any, listed: bool) -> np.ndarray | None:
        """The value as flags, or None if it is no mask."""
        flat_mask = np.empty(self._actions.width, np.float32)
        try:
            self._forms.write(value, flat_mask, "", listed)
        except UnexpectedJointMask:
            flat_mask = (
                np.asarray(value) if numeric(value) is not None and not listed else flat_mask
            )
        except MaskRLError:
            return None
        return flat_mask if np.isin(flat_mask, (0, 1)).all() else None
