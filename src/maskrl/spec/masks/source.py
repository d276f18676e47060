"""Where the mask is: the meaning of `mask=`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gymnasium import Space

from maskrl.errors import MaskError, SettingsError
from maskrl.spec.spaces import Keys, as_numpy, children, describe, dotted, label
from maskrl.validation import accepts

MaskFunction = Callable[[Any, Any], Any]
"""A function `(obs, info) -> mask`."""
MaskArgument = str | MaskFunction | None
"""What `mask=` takes."""
Place = Literal["obs", "info", "env", "tail", "function", "none", "absent"]
"""Where a mask is. "none" is the user's word that there is none; "absent" means none was found."""

STANDARD_NAMES = ("action_masks", "action_mask")
"""The names under which a mask is looked for.

The order matters on an environment, where the method may be what refreshes the attribute.
"""

_FORMS = (
    '"obs.KEY", "info.KEY", "env.NAME", any of these after "list:", "tail", "none", '
    "or a function (obs, info) -> mask"
)


@dataclass(frozen=True, slots=True)
class MaskSource:
    """The place that a mask is read from, and the form that it has there."""

    place: Place
    keys: Keys = ()
    listed: bool = False
    """Whether the value is a list of legal actions, and not an entry for each action."""
    stacked: bool = False
    """Whether a frame-stacking wrapper stacked the mask too. Its last frame is the one in force."""
    function: MaskFunction | None = None
    twins: tuple["MaskSource", ...] = ()
    """Other masks that detection found and took to say the same. Runners keep checking that."""
    name: str = field(init=False, repr=False, compare=False)
    """What an error message calls the mask. It is stored, since every step passes it along."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", _name_of(self.place, self.keys))

    @classmethod
    def parse(cls, mask: str | MaskFunction, observation_space: Space) -> "MaskSource":
        """Return the source that `mask=` names."""
        if callable(mask):
            if not accepts(mask, 2):
                raise SettingsError(
                    "A mask function takes (obs, info). To read the mask from the environment, "
                    'pass mask="env.NAME".'
                )
            return cls("function", function=mask)
        if isinstance(mask, str):
            if mask == "tail":
                return cls("tail")
            if mask == "none":
                return cls("none")
            place, _, name = mask.removeprefix("list:").partition(".")
            listed = mask.startswith("list:")
            if name and place == "obs":
                return cls("obs", _keys_in(observation_space, name), listed)
            if name and place == "info":
                return cls("info", (name,), listed)
            if name and place == "env":
                return cls("env", (name,), listed)
        raise SettingsError(f"mask= is {describe(mask)}. Give {_FORMS}.")

    @property
    def masked(self) -> bool:
        """Whether there is a mask."""
        return self.place not in ("none", "absent")

    @property
    def argument(self) -> str:
        """The `mask=` that names this source."""
        path = dotted((self.place, *self.keys))
        return f"list:{path}" if self.listed else path

    def fetch(self, obs: Any, info: Any, tail: int) -> Any:
        """Return the mask as the environment gave it. `tail` is its length under `mask="tail"`.

        Only a runner can reach a mask that is an attribute of the environment.
        """
        place = self.place
        if place == "obs" or place == "info":
            value = obs if place == "obs" else info
            try:
                for key in self.keys:
                    value = value[key]
            except (KeyError, IndexError, TypeError):
                value = self._fetch_nested(value)
        elif place == "tail":
            obs = as_numpy(obs)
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
        return {
            "place": self.place,
            "keys": list(self.keys),
            "listed": self.listed,
            "stacked": self.stacked,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "MaskSource":
        return cls(
            data["place"], tuple(data["keys"]), listed=data["listed"], stacked=data["stacked"]
        )

    def stacked_like(self, other: "MaskSource") -> "MaskSource":
        """Return this source for an observation that is stacked if the other's is."""
        return replace(self, stacked=other.stacked and self.place in ("obs", "tail"))

    def _fetch_nested(self, holder: Any) -> Any:
        """Look up a missing key "a.b" as "a", then "b". An info has no space to say which it is."""
        value = holder
        for key in str(self.keys[-1]).split("."):
            if not isinstance(value, Mapping) or key not in value:
                needed = "info" if self.place == "info" else "the whole observation"
                raise MaskError(
                    f"the mask {self.name} is missing: found {describe(holder)}. It is needed for "
                    "every decision, also the first after a reset. When acting, pass "
                    f"{needed} or mask=."
                )
            value = value[key]
        return value


def _name_of(place: Place, keys: Keys) -> str:
    match place:
        case "obs" | "info":
            return label(place, keys)
        case "env":
            return dotted((place, *keys))
        case "tail":
            return "the mask at the tail of obs"
        case "function":
            return "the result of the mask function"
    return "the mask"


def _last_frame(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _last_frame(child) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_last_frame, value))
    return as_numpy(value)[-1]


def _keys_in(space: Space, path: str) -> Keys:
    """Resolve "a.b.0" against the space, whose own keys may hold dots."""
    subspaces = children(space) or {}
    longest_first = sorted(subspaces, key=lambda key: -len(str(key)))
    for key in longest_first:
        if path == str(key):
            return (key,)
        if path.startswith(f"{key}."):
            return (key, *_keys_in(subspaces[key], path.removeprefix(f"{key}.")))
    has = f"its keys are {list(subspaces)}" if subspaces else f"it is {space}, which has no keys"
    raise MaskError(f"mask= names {path!r} in the observation, but {has}. Give {_FORMS}.")
