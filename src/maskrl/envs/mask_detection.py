"""Finds the mask in an environment that has just been reset, or says why it cannot be sure."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import EpisodePlace, MaskError, MaskRLError, SpaceError, note_raised_by
from maskrl.spec.actions import ActionSpec
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.joint import UnexpectedJointMask
from maskrl.spec.masks.parser import BinaryMask, MaskParser
from maskrl.spec.masks.source import STANDARD_NAMES, MaskArgument, MaskSource
from maskrl.spec.spaces import children, describe, label, nodes, numeric, pick
from maskrl.spec.spec import PolicySpec
from maskrl.validation import accepts

# What the name of a key or an attribute suggests about its value.
_HINT = re.compile("mask|legal|valid|avail|allow|feasible|possible|permit|admissible", re.I)
_STRONG_HINT = re.compile("mask|legal|valid", re.I)
_ABOUT_ACTIONS = re.compile("(?<![a-z])(act|action|move)s?(?![a-z])|Action|Move")
_ABOUT_AGENTS = re.compile("agent|player", re.I)
_NEGATED = re.compile("illegal|invalid|unavail|disallow|infeasible|impossible", re.I)
_NOT_A_GETTER = re.compile("is_|has_|check|validate|set_|update|apply|use_|n_|num_|count|sample")
_PRIVATE_AND_NO_MASK = re.compile("_(?!.*action.*mask)")


@dataclass(frozen=True)
class FirstReset:
    """What an environment shows after its first reset, from which its spec is made."""

    observation_space: Space
    action_space: Space
    obs: Any
    info: Any
    find_layers: Callable[[], list[Any]]
    """Computes `layers`, which may take building a spare copy."""
    has_attribute: Callable[[str], bool]
    """Tells whether any layer has this attribute."""
    read_attribute: Callable[[str], Any]
    """Reads an attribute, calling it if it is a method."""
    place: EpisodePlace
    watch: Callable[[PolicySpec, "FirstReset", Callable[[Doubt], None]], object]
    """The `ObsReader.watch` of whoever will read this environment."""
    agent: Any = None
    is_remote: bool = False
    """Whether the copies are in other processes."""

    @cached_property
    def layers(self) -> list[Any]:
        """The environment and its wrappers, or a spare copy's if it is in another process."""
        return self.find_layers()

    @property
    def attribute_names(self) -> list[str]:
        """The public attributes of all layers, and private ones named like an action mask."""
        names = {name for layer in self.layers for name in dir(layer)}
        return sorted(name for name in names if not _PRIVATE_AND_NO_MASK.match(name))

    def with_stacking(self, source: MaskSource) -> MaskSource:
        """Return the source, marked if Gymnasium's `FrameStackObservation` has stacked its mask."""
        if source.place not in ("obs", "tail") or not self.has_attribute("obs_queue"):
            return source
        space: Any = pick(self.observation_space, source.keys, "obs")
        while subspaces := children(space):
            space = next(iter(subspaces.values()))
        frames = next((x.stack_size for x in self.layers if hasattr(x, "obs_queue")), None)
        has_frame_axis = len(space.shape or ()) > 1 and space.shape[0] == frames
        return replace(source, stacked=has_frame_axis)


def find_mask(mask: MaskArgument, first_reset: FirstReset, binary: BinaryMask) -> MaskSource:
    """Return the source that `mask` names, or if it is None the one that is detected."""
    _refuse_undeclared_dict(first_reset)
    if mask is None:
        return _MaskDetector(first_reset, binary).detect()
    source = MaskSource.parse(mask, first_reset.observation_space)
    check_reachable(source, first_reset)
    return first_reset.with_stacking(source)


def check_reachable(source: MaskSource, first_reset: FirstReset) -> None:
    """Refuse a source that names an attribute which the environment lacks."""
    if source.place == "env" and not first_reset.has_attribute(str(source.keys[0])):
        similar = [name for name in first_reset.attribute_names if _HINT.search(name)]
        raise MaskError(
            f"The mask is to come from {source.name}, but neither the environment nor a wrapper "
            f"has that. Similar names: {similar or 'none'}. Say where it is with mask=."
        )


def describe_detection(spec: PolicySpec, first_reset: FirstReset) -> str:
    """Return one line that tells the user what detection found."""
    if spec.source.masked:
        return f"found the action mask in {spec.source.name}."
    undeclared = _undeclared_mask(first_reset)
    if undeclared is not None:
        return f"{undeclared} is not in the observation space, so it is not used as a mask."
    if spec.structure.rules:
        return "no action mask found; the rules alone say what is legal."
    line = "no action mask found; training plain PPO, unmasked."
    if spec.actions.width:
        line += ' If there is one, name it with mask=, such as mask="tail".'
    return line


def with_joint_masks(spec: PolicySpec, first_reset: FirstReset, trained: bool) -> PolicySpec:
    """Return the spec with room for each joint mask that the first decision shows."""
    source = spec.source
    env_mask = first_reset.read_attribute(str(source.keys[0])) if source.place == "env" else None
    (features,), (flat_mask,) = spec.allocate(1)
    try:
        spec.read(first_reset.obs, first_reset.info, features, flat_mask, env_mask)
    except UnexpectedJointMask as joint:
        return with_joint_masks(spec.with_joint_mask(joint.parts, trained), first_reset, trained)
    except MaskRLError:
        pass  # The runner is about to meet the same fault, and knows where it is.
    except Exception as error:
        if source.function is not None:
            note_raised_by(error, "the mask function", first_reset.place)
        raise
    # Later lists for each part may happen to be square, and must not then be read as actions.
    return spec.without_joint_masks() if spec.joint.has_seen_list_for_each else spec


def overlooked_mask(first_reset: FirstReset, spec: PolicySpec) -> Doubt | None:
    """Return a doubt about what may be a mask, but is not sure enough to stop detection."""
    undeclared = _undeclared_mask(first_reset)
    if undeclared is not None:
        return Doubt(
            "overlooked mask",
            f"No mask is in use, since the observation space lacks {undeclared}.",
            'Declare it there, or pass mask="none".',
        )
    if spec.structure.rules:  # They may read it themselves.
        return None
    arguments = _MaskDetector(first_reset, spec.binary_mask).vocabulary_masks()
    if not arguments:
        return None
    return Doubt(
        "overlooked mask",
        "No mask is in use, but the environment has something that looks like one.",
        f'Pass {" or ".join(arguments)} if that marks what is legal, or else mask="none".',
    )


def _undeclared_mask(first_reset: FirstReset) -> str | None:
    """Return the name of a mask that the observation has, and its space does not."""
    declared = nodes(first_reset.observation_space, children)
    for keys in nodes(first_reset.obs, _mapping_or_none):
        if keys[-1] in STANDARD_NAMES and keys not in declared:
            return label("obs", keys)
    return None


def _refuse_undeclared_dict(first_reset: FirstReset) -> None:
    """Refuse an observation that holds the features and a mask, under the features' space."""
    obs = first_reset.obs
    space = first_reset.observation_space
    if not isinstance(obs, Mapping) or not any(name in obs for name in STANDARD_NAMES):
        return
    if isinstance(space, spaces.Dict) and any(key in obs for key in space.spaces):
        return
    entries = []
    for key, value in obs.items():
        array = numeric(value)
        if key not in STANDARD_NAMES:
            entries.append(f'"{key}": {"that_space" if len(obs) == 2 else "..."}')
        else:
            mask_space = "..." if array is None else f"Box(0, 1, {array.shape}, np.int8)"
            entries.append(f'"{key}": {mask_space}')
    raise SpaceError(
        f"The observation is {describe(obs)}, but its space is {space}. Declare the whole of it, "
        f"as Dict({{{', '.join(entries)}}}), or return the mask in info."
    )


def masks_differ(sources: list[MaskSource]) -> MaskError:
    """Return the error for masks under the standard names that disagree."""
    arguments = " or ".join(f'mask="{source.argument}"' for source in sources)
    return MaskError(f"The environment has several masks, and they differ. Pass {arguments}.")


class _MaskDetector:
    """The search for a mask when the user has named none.

    Only a standard name is trusted. Anything else that looks like a mask is an error that
    suggests the `mask=` for it, since a wrong guess and an ignored mask both spoil a run silently.
    """

    def __init__(self, first_reset: FirstReset, binary: BinaryMask) -> None:
        self._first_reset = first_reset
        self._actions = ActionSpec(first_reset.action_space)
        self._parser = MaskParser(self._actions, binary)

    def detect(self) -> MaskSource:
        if not self._actions.width:
            return MaskSource("absent")
        keyed = list(self._keyed_sources())
        standard = self._standard_sources(keyed)
        if standard:
            return self._reconcile(standard)
        self._refuse_mask_hidden_by_wrapper()
        self._refuse_look_alikes(keyed + self._attribute_sources())
        return MaskSource("absent")

    def vocabulary_masks(self) -> list[str]:
        """Return the `mask=` for each look-alike that could be one mask for every position."""
        return [
            f'mask="{source.argument}"'
            for source in [*self._keyed_sources(), *self._attribute_sources()]
            if _STRONG_HINT.search(name := str(source.keys[-1]))
            and not _NEGATED.search(name)
            and self._is_vocabulary_mask(self._value_without_call(source))
        ]

    def _keyed_sources(self) -> Iterator[MaskSource]:
        """Yield a source for every key of the observation and the info, at any depth."""
        for keys in nodes(self._first_reset.observation_space, children):
            yield MaskSource("obs", keys)
        for keys in nodes(self._first_reset.info, _mapping_or_none):
            yield MaskSource("info", keys)

    def _attribute_sources(self) -> list[MaskSource]:
        """Return a source for every attribute of the environment and its wrappers."""
        return [MaskSource("env", (name,)) for name in self._first_reset.attribute_names]

    def _standard_sources(self, keyed: list[MaskSource]) -> list[MaskSource]:
        """Return the keys, and then the attributes, that have a standard name."""
        first_reset = self._first_reset
        sources = [first_reset.with_stacking(x) for x in keyed if x.keys[-1] in STANDARD_NAMES]
        for name in STANDARD_NAMES:
            if first_reset.has_attribute(name):
                sources.append(MaskSource("env", (name,)))
        return sources

    def _reconcile(self, standard: list[MaskSource]) -> MaskSource:
        """Return the first of the masks under standard names, provided that they say the same."""
        first, *others = standard
        if not others:
            return first
        readable: dict[MaskSource, np.ndarray] = {}
        for source in standard:
            flat_mask = self._as_flat_mask(self._value(source), listed=False)
            if flat_mask is not None:
                readable[source] = flat_mask
        if first.place == "env" and readable:
            first = next(iter(readable))  # This skips one such as `action_mask(state)`.
        if first not in readable:
            return first
        if any(not np.array_equal(flat_mask, readable[first]) for flat_mask in readable.values()):
            raise masks_differ(list(readable))
        return replace(first, twins=tuple(source for source in readable if source != first))

    def _refuse_mask_hidden_by_wrapper(self) -> None:
        for layer in self._first_reset.layers:
            paths = nodes(getattr(layer, "observation_space", None), children)
            if any(keys[-1] in STANDARD_NAMES for keys in paths):
                raise MaskError(
                    f"{type(layer).__name__} has an action mask in its observation, but a wrapper "
                    "flattens or drops it. Take that wrapper off, as Dict observations need none; "
                    'or say where the mask went with mask=; or pass mask="none".'
                )

    def _refuse_look_alikes(self, sources: list[MaskSource]) -> None:
        suggestions = [self._suggestion(source) for source in sources]
        arguments = [suggestion for suggestion in suggestions if suggestion is not None]
        if arguments:
            raise MaskError(
                'The environment has no "action_mask", but has something that looks like a mask. '
                f"Pass {' or '.join(arguments)} if that marks what is legal, or "
                'mask="none" to train without a mask.'
            )

    def _suggestion(self, source: MaskSource) -> str | None:
        """Return the `mask=` to propose, if the source's name and value make it a likely mask."""
        name = str(source.keys[-1])
        if not _HINT.search(name) or (_ABOUT_AGENTS.search(name) and not _is_telling(name)):
            return None
        value = self._value_without_call(source)
        if callable(value):
            return _suggestion_for_method(source, name, value)
        if self._is_vocabulary_mask(value) and not self._is_mask_sized(value):
            return None  # See `overlooked_mask`.
        return self._suggestion_for_value(source, name, value)

    def _suggestion_for_value(self, source: MaskSource, name: str, value: Any) -> str | None:
        is_telling = _is_telling(name)
        listed = False
        flat_mask = self._as_flat_mask(value, listed=False)
        if flat_mask is None and (is_telling or source.place != "env"):
            flat_mask = self._as_flat_mask(value, listed=True)
            listed = flat_mask is not None
        if flat_mask is None:
            if not (is_telling and self._is_mask_sized(value)):
                return None
        elif source.place == "env" and flat_mask.all() and not _STRONG_HINT.search(name):
            return None  # Such as a constant list of `possible_actions`.
        if _NEGATED.search(name):
            return _suggest_opposite(source)
        return f'mask="{replace(source, listed=listed).argument}"'

    def _value_without_call(self, source: MaskSource) -> Any:
        return self._peek(str(source.keys[0])) if source.place == "env" else self._value(source)

    def _is_vocabulary_mask(self, value: Any) -> bool:
        array = None if callable(value) else numeric(value)
        if array is None or array.ndim != 1 or len(array) >= self._parser.vector_size:
            return False
        return self._as_flat_mask(array, listed=False) is not None

    def _peek(self, name: str) -> Any:
        """Return an attribute of the environment, without calling it."""
        try:
            return next(getattr(x, name) for x in self._first_reset.layers if name in dir(x))
        except Exception:  # A property that cannot be read now is no mask.
            return None

    def _value(self, source: MaskSource) -> Any:
        """Return what the source holds now, or None for a method that needs arguments."""
        if source.place != "env":
            return source.fetch(self._first_reset.obs, self._first_reset.info, 0)
        name = str(source.keys[0])
        attribute = self._peek(name)
        # Taxi has `action_mask(state)`, and a call that fails would end an async copy's process.
        if callable(attribute) and not accepts(attribute, 0):
            return None
        return self._first_reset.read_attribute(name)

    def _is_mask_sized(self, value: Any) -> bool:
        """Whether it has as many entries as a mask might.

        This holds of a mask in a form that is refused too, so that its user hears of it.
        """
        array = numeric(value)
        if array is None or array.size <= 1:
            return False
        actions = self._actions
        combinations = math.prod(actions.sizes.tolist())
        return array.size in (actions.width, actions.discrete_count, combinations)

    def _as_flat_mask(self, value: Any, listed: bool) -> np.ndarray | None:
        """Parse the value as a mask, or as a list of legal actions. Returns None if it is not."""
        flat_mask = np.empty(self._actions.width, np.float32)
        try:
            self._parser.write(value, flat_mask, "", listed)
        except UnexpectedJointMask:
            if numeric(value) is not None and not listed:
                flat_mask = np.asarray(value)
        except MaskRLError:
            return None
        return flat_mask if np.isin(flat_mask, (0, 1)).all() else None


def _suggestion_for_method(source: MaskSource, name: str, method: Any) -> str | None:
    """Judge a method by its name and signature alone, as a call may change the environment."""
    if not _is_telling(name) or _NOT_A_GETTER.match(name.lstrip("_")) or not accepts(method, 0):
        return None
    if _NEGATED.search(name):
        return _suggest_opposite(source)
    if "mask" in name.lower():
        return f'mask="{source.argument}"'
    return f'mask="{source.argument}" (flags) or mask="list:{source.argument}" (a list)'


def _suggest_opposite(source: MaskSource) -> str:
    return f"a mask= that gives the opposite of {source.name}"


def _is_telling(name: str) -> bool:
    """Whether a name speaks of masks or actions outright."""
    return bool(_ABOUT_ACTIONS.search(name)) or "mask" in name.lower()


def _mapping_or_none(node: Any) -> Mapping[Any, Any] | None:
    return node if isinstance(node, Mapping) else None
