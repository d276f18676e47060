"""Where the mask is: the meaning of `mask=`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from gymnasium import Space

from maskrl.errors import MaskError, SettingsError
from maskrl.spec.spaces import Keys, children, describe, label
from maskrl.validation import accepts

MaskFunction = Callable[[Any, Any], Any]
MaskArgument = str | MaskFunction | None
Place = Literal["obs", "info", "env", "tail", "function", "none", "absent"]

STANDARD_NAMES = ("action_masks", "action_mask")
"""In this order on an environment, where the method may be what refreshes the attribute."""

_FORMS = (
    '"obs.KEY", "info.KEY", "env.NAME", any of these after "list:", "tail", "none", '
    "or a function (obs, info) -> mask"
)


@dataclass(frozen=True, slots=True)
class MaskSource:
    """`"none"` is the user's word that there is no mask; `"absent"` means none was found."""

    place: Place
    keys: Keys = ()
    listed: bool = False
    """The value is a list of legal actions, not a flag for each action."""
    stacked: bool = False
    """A frame-stacking wrapper stacked the mask too, and its last frame is the one in force."""
    function: MaskFunction | None = None
    twins: tuple["MaskSource", ...] = ()
    """Other masks that detection found and took to say the same. Streams keep checking that."""

    @classmethod
    def parse(cls, mask: str | MaskFunction, observation_space: Space) -> "MaskSource":
        if callable(mask):
            if not accepts(mask, 2):
                raise SettingsError(
                    "A mask function takes (obs, info). To read the mask from the environment, "
                    'pass mask="env.NAME".'
                )
            return cls("function", function=mask)
        if isinstance(mask, str):
            if mask in ("tail", "none"):
                return cls("tail" if mask == "tail" else "none")
            place, _, name = mask.removeprefix("list:").partition(".")
            listed = mask.startswith("list:")
            if name and place == "obs":
                return cls("obs", _keys_in(observation_space, name), listed)
            if name and place in ("info", "env"):
                return cls("info" if place == "info" else "env", (name,), listed)
        raise SettingsError(f"mask= is {describe(mask)}. Give {_FORMS}.")

    @property
    def masked(self) -> bool:
        return self.place not in ("none", "absent")

    @property
    def name(self) -> str:
        """The mask as an error message calls it."""
        match self.place:
            case "obs" | "info":
                return label(self.place, self.keys)
            case "env":
                return f"env.{self.keys[0]}"
            case "tail":
                return "the mask at the tail of obs"
            case "function":
                return "the result of the mask function"
        return "the mask"

    @property
    def argument(self) -> str:
        """The `mask=` that names this source."""
        return "list:" * self.listed + ".".join(map(str, (self.place, *self.keys)))

    def fetch(self, obs: Any, info: Any, tail: int) -> Any:
        """The mask as the environment gave it. Only a stream can reach one in the environment."""
        place = self.place
        if place == "obs" or place == "info":
            value = obs if place == "obs" else info
            try:
                for key in self.keys:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                value = self._dotted(value)
        elif place == "tail":
            return obs[-1][-tail:] if self.stacked else obs[-tail:]
        elif self.function is not None:
            value = self.function(obs, info)
        elif place == "env":
            raise MaskError(
                f"This policy was trained with the mask in {self.name}, and acts only under a "
                "mask. Pass that mask as mask=."
            )
        else:
            raise MaskError(
                "This policy was trained with a mask function, and a checkpoint holds no code. "
                "Pass the function to load(path, mask=...) or resume, or each mask to act."
            )
        return _last_frame(value) if self.stacked else value

    def to_json(self) -> dict[str, Any]:
        keys = list(self.keys)
        return {"place": self.place, "keys": keys, "listed": self.listed, "stacked": self.stacked}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "MaskSource":
        return cls(data["place"], tuple(data["keys"]), data["listed"], data["stacked"])

    def stacked_like(self, other: "MaskSource") -> "MaskSource":
        """This source, in an observation that is stacked if the other's is."""
        return replace(self, stacked=other.stacked and self.place in ("obs", "tail"))

    def _dotted(self, holder: Any) -> Any:
        """An info has no space to settle whether "a.b" is one key or two, so try both."""
        value = holder
        for key in str(self.keys[-1]).split("."):
            if not isinstance(value, Mapping) or key not in value:
                raise MaskError(
                    f"the mask {self.name} is missing: found {describe(holder)}. It is needed for "
                    f"every decision, also the first after a reset. When acting, pass "
                    f"{'info' if self.place == 'info' else 'the whole observation'} or mask=."
                )
            value = value[key]
        return value


def _last_frame(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _last_frame(child) for key, child in value.items()}
    return tuple(map(_last_frame, value)) if isinstance(value, tuple) else value[-1]


def _keys_in(space: Space, dotted: str) -> Keys:
    """Resolve "a.b.0" against the space, whose own keys may hold dots."""
    below = children(space) or {}
    for key in sorted(below, key=lambda key: -len(str(key))):
        if dotted == str(key):
            return (key,)
        if dotted.startswith(f"{key}."):
            return (key, *_keys_in(below[key], dotted.removeprefix(f"{key}.")))
    has = f"its keys are {list(below)}" if below else f"it is {space}, which has no keys"
    raise MaskError(f"mask= names {dotted!r} in the observation, but {has}. Give {_FORMS}.")
