"""`Structure`: what the user has declared about observations and actions, beside their spaces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from maskrl.errors import SettingsError
from maskrl.spec import rules as rule_data
from maskrl.spec.masks.joint import Parts
from maskrl.spec.rules import PartName, Rule, RuleArgument
from maskrl.spec.spaces import plain
from maskrl.validation import as_order

FORMAT_3_FIELDS = ("entities", "extra_actions", "coordinates", "ignore", "duration", "axes")
"""The fields that earlier formats lack. They are stored only where they are set."""


@dataclass(frozen=True)
class Structure:
    """The settings that say how actions and observations are made up. See `Settings` for each."""

    rules: tuple[Rule, ...] = ()
    order: tuple[PartName, ...] | None = None
    joint_mask: bool | None = None
    candidates: str | dict[str, str] | None = None
    candidates_part: PartName | None = None
    entities: dict[str, str] | None = None
    extra_actions: int | dict[str, int] | None = None
    coordinates: dict[str, list[int] | str] | None = None
    ignore: list[str] | None = None
    duration: str | None = None

    # These are found in the masks, not set by the user.
    tables: tuple[Parts, ...] = ()
    """The parts that each joint mask covers."""
    axes: list[list[int]] | None = None
    """Where sets may change their sizes: the parts of each joint mask, as its axes had them."""

    @property
    def hidden_places(self) -> set[str]:
        """The places that are declared to be ignored, sets for attention, or the flags of such."""
        entities = self.entities or {}
        places = {*(self.ignore or ()), *entities, *entities.values()} - {"all"}
        if isinstance(self.candidates, dict):
            places.update(self.candidates.values())
        elif self.candidates is not None and (entities or self.coordinates):
            places.add(self.candidates)
        return places

    def to_json(self) -> dict[str, Any]:
        values = {
            name: value
            for name, value in vars(self).items()
            if value is not None or name not in FORMAT_3_FIELDS
        }
        return plain(values | {"rules": [rule_data.to_json(rule) for rule in self.rules]})

    @classmethod
    def from_json(cls, data: Mapping[str, Any], rule: RuleArgument) -> "Structure":
        """Rebuild a saved structure. `rule` supplies the rule functions, and may add rules."""
        values = {**data, **checked_declarations(data)}
        values["rules"] = rule_data.restore(data["rules"], rule)
        values["order"] = as_order(data["order"])
        values["tables"] = tuple(map(tuple, data["tables"]))
        return cls(**values)


def checked_declarations(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that are `DECLARATIONS`, as JSON would give them back."""
    checked = {}
    for name in DECLARATIONS.keys() & values.keys():
        convert, example = DECLARATIONS[name]
        value = plain(values[name])
        is_unset = value is None or value in ({}, [])
        try:
            checked[name] = None if is_unset else convert(value)
        except TypeError:
            raise SettingsError(f"{name} is {values[name]!r}. Give {example}.") from None
    return checked


def _text(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise TypeError
    return value


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise TypeError
    return int(value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        raise TypeError
    return [value] if isinstance(value, str) else sorted(map(_text, value))


def _columns(value: Any) -> list[int] | str:
    columns = value if isinstance(value, str) else list(map(_count, value))
    if not columns or (isinstance(columns, list) and len(set(columns)) < len(columns)):
        raise TypeError
    return columns


def _by_name(convert: Callable[[Any], Any], value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError
    return {str(name): convert(entry) for name, entry in value.items()}


def _one_or_by_name(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: _by_name(convert, value) if isinstance(value, Mapping) else convert(value)


DECLARATIONS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "candidates": (
        _one_or_by_name(_text),
        'a set such as "obs.jobs", or a set for each part that picks: {"job": "obs.jobs"}',
    ),
    "entities": (
        lambda value: _by_name(_text, value),
        'each set with the flags of its rows, or "all": {"obs.cities": "obs.present"}',
    ),
    "extra_actions": (_one_or_by_name(_count), 'a number, or one for each part: {"job": 1}'),
    "coordinates": (
        lambda value: _by_name(_columns, value),
        'each set with the features that are a place: {"obs.jobs": [0, 1]}',
    ),
    "ignore": (_texts, 'a list of keys, such as ["obs.edge_index"]'),
    "duration": (_text, 'a place such as "info.dt" or "obs.dt", or the column of a log'),
}
"""The settings that name keys of the user's, each with its check and what it takes."""
