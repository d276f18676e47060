"""Finds the mask in an environment that has just been reset, or says why it cannot be sure."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.errors import MaskError, MaskRLError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.mask_forms import BinaryMask, MaskForms
from maskrl.spec.mask_source import MaskArgument, MaskSource
from maskrl.spec.spaces import Keys, children, numeric

STANDARD_NAMES = ("action_mask", "action_masks")
_USUAL_NAMES = (
    *STANDARD_NAMES,
    *(
        "valid_action_mask",
        "get_action_mask",
        "legal_actions",
        "get_legal_actions",
        "valid_actions",
    ),
)
_HINT = re.compile("mask|legal|valid|avail|allow|feasible|possible|permit|admissible", re.I)
_ABOUT_ACTIONS = re.compile("(?<![a-z])(act|action|move)s?(?![a-z])|Action|Move")
_SURELY_A_MASK = re.compile("mask|legal|valid", re.I)


@dataclass(frozen=True)
class FirstLook:
    """One environment, just reset."""

    observation_space: Space
    action_space: Space
    obs: Any
    info: Any
    layers: list[Any]
    """The environment and its wrappers, as far as they are in this process."""
    has: Callable[[str], bool]
    """Whether any layer has this attribute."""
    attribute: Callable[[str], Any]
    """Reads an attribute, calling it if it is a method."""

    @property
    def attributes(self) -> list[str]:
        names = {name for layer in self.layers for name in dir(layer)}
        return sorted(name for name in names if not name.startswith("_"))

    @property
    def stacked(self) -> bool:
        """Gymnasium's `FrameStackObservation` is among the wrappers."""
        return self.has("stack_size") and self.has("obs_queue")


def find_mask(mask: MaskArgument, look: FirstLook, binary: BinaryMask) -> MaskSource:
    """The source that `mask` names, or if it is None the one that is detected."""
    if mask is None:
        return _Detector(look, binary).detect()
    source = MaskSource.parse(mask, look.observation_space)
    check_reachable(source, look)
    return replace(source, stacked=look.stacked and source.place in ("obs", "tail"))


def check_reachable(source: MaskSource, look: FirstLook) -> None:
    if source.place == "env" and not look.has(str(source.keys[0])):
        similar = [name for name in look.attributes if _HINT.search(name)]
        raise MaskError(
            f"The mask is to come from {source.name}, but neither the environment nor a wrapper "
            f"has that. Similar names: {similar or 'none'}. Say where it is with mask=."
        )


def announce(source: MaskSource, actions: ActionSpec) -> str:
    """One line on what detection found."""
    if source.masked:
        return f"maskrl: found the action mask in {source.name}."
    advice = ' If there is one, name it with mask=, such as mask="tail".' * bool(actions.width)
    return f"maskrl: no action mask found; training plain PPO, unmasked.{advice}"


class _Detector:
    def __init__(self, look: FirstLook, binary: BinaryMask) -> None:
        self._look = look
        self._actions = ActionSpec(look.action_space)
        self._forms = MaskForms(self._actions, binary)

    def detect(self) -> MaskSource:
        if not self._actions.width:
            return MaskSource("absent")
        sources = list(self._all_sources())
        standard = [source for source in sources if source.keys[-1] in STANDARD_NAMES]
        if standard:
            return self._agreed(standard)
        for layer in self._look.layers:
            inner = _nodes(getattr(layer, "observation_space", None), children)
            if any(keys[-1] in STANDARD_NAMES for keys in inner):
                raise MaskError(
                    f"{type(layer).__name__} has an action mask in its observation, but a wrapper "
                    "flattens or drops it. Take that wrapper off, as Dict observations need none; "
                    'or say where the mask went with mask=; or pass mask="none".'
                )
        if arguments := [text for source in sources if (text := self._suggestion(source))]:
            raise MaskError(
                'The environment has no "action_mask", but has something that looks like a mask. '
                f"Pass {' or '.join(arguments)} if that marks what is legal, or "
                'mask="none" to train without a mask.'
            )
        return MaskSource("absent")

    def _all_sources(self) -> Iterator[MaskSource]:
        look = self._look
        for keys in _nodes(look.observation_space, children):
            yield MaskSource("obs", keys, stacked=look.stacked)
        for keys in _nodes(look.info, lambda node: node if isinstance(node, Mapping) else None):
            yield MaskSource("info", keys)
        for name in dict.fromkeys([*filter(look.has, _USUAL_NAMES), *look.attributes]):
            yield MaskSource("env", (name,))

    def _agreed(self, standard: list[MaskSource]) -> MaskSource:
        """The first of several masks under the standard name, provided that they say the same."""
        first, *others = standard
        if not others:
            return first
        readings = [(source, self._flags(source)) for source in standard]
        readable = [(source, flags) for source, flags in readings if flags is not None]
        if any(not np.array_equal(flags, readable[0][1]) for _, flags in readable):
            choices = " or ".join(f'mask="{source.argument}"' for source, _ in readable)
            raise MaskError(f"The environment has several masks, and they differ. Pass {choices}.")
        if first.place == "env" and readable:
            return readable[0][0]  # Such as `action_masks()` beside `action_mask(state)`.
        return first

    def _suggestion(self, source: MaskSource) -> str | None:
        """The `mask=` to propose, if the source's name and value make it a likely mask."""
        name = str(source.keys[-1])
        if not _HINT.search(name):
            return None
        about_actions = bool(_ABOUT_ACTIONS.search(name))
        if source.place == "env":
            # An unknown method may change the environment, so only its name is looked at.
            likely = _SURELY_A_MASK.search(name) and (about_actions or "mask" in name.lower())
            if not likely or re.match("is_|check|validate|set_|update|apply|use_|n_|num_", name):
                return None
            listed = "mask" not in name.lower()
        elif self._flags(source) is not None:
            listed = False
        elif self._flags(replace(source, listed=True)) is not None:
            listed = True
        elif (about_actions or "mask" in name.lower()) and self._is_mask_sized(source):
            listed = False
        else:
            return None
        return f'mask="{replace(source, listed=listed).argument}"'

    def _value(self, source: MaskSource) -> Any:
        if source.place == "env":
            return self._look.attribute(str(source.keys[0]))
        return source.fetch(self._look.obs, self._look.info, 0)

    def _is_mask_sized(self, source: MaskSource) -> bool:
        """True also of a mask in a form that is refused, so that its user hears of it."""
        array = numeric(self._value(source))
        sizes = (self._actions.width, self._actions.choice_count)
        return array is not None and array.ndim > 0 and array.size in sizes and array.size > 1

    def _flags(self, source: MaskSource) -> np.ndarray | None:
        """The source's mask, or None if it holds none."""
        flags = np.empty(self._actions.width, np.float32)
        try:
            self._forms.write(self._value(source), flags, source.name, source.listed)
        except (MaskRLError, TypeError):
            return None
        return flags if np.isin(flags, (0, 1)).all() else None


def _nodes(
    node: Any, below: Callable[[Any], Mapping[Any, Any] | None], keys: Keys = ()
) -> list[Keys]:
    """The keys of every node of a tree, shallow ones first."""
    found = []
    for key, child in (below(node) or {}).items():
        found += [(*keys, key), *_nodes(child, below, (*keys, key))]
    return sorted(found, key=len)
