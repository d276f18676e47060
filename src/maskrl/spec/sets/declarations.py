"""From `entities`, `candidates`, `coordinates` and the like to sets, and the parts that pick."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import SettingsError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.picks import Pick, picking_parts
from maskrl.spec.sets.row_set import RowSet
from maskrl.spec.spaces import SET_TYPES, Keys, children, dotted, label, nodes, pick
from maskrl.spec.structure import Structure


def keys_named(space: Space, place: str, setting: str) -> Keys:
    """Return the keys that a place such as "obs.jobs" stands for."""
    by_place = {dotted(("obs", *keys)): keys for keys in [(), *nodes(space, children)]}
    if place not in by_place:
        raise SettingsError(
            f"{setting} names {place!r}, which is not in the observation space. Those are: "
            f"{list(by_place)[1:30] or ['obs']}."
        )
    return by_place[place]


def ignored_keys(space: Space, structure: Structure) -> list[Keys]:
    named = {place: keys_named(space, place, "ignore") for place in structure.ignore or ()}
    for (inner, inner_keys), (outer, keys) in permutations(named.items(), 2):
        if inner_keys[: len(keys)] == keys:
            raise SettingsError(f"ignore names {inner!r}, which is in {outer!r}. Leave it out.")
    return list(named.values())


def find_sets(
    space: Space, structure: Structure, mask_keys: Collection[Keys], ignored: Collection[Keys]
) -> list[RowSet]:
    """Return the sets that attention reads, in the order of their names.

    There are none if all that is declared is one padded set of candidates: see `Candidates`.
    """
    hidden = [*mask_keys, *ignored]
    sets = {found.keys: found for found in unbounded_sets(space, hidden)}

    def padded(place: str, setting: str, least_axes: int = 2) -> RowSet:
        keys = keys_named(space, place, setting)
        node: Any = pick(space, keys, "obs")
        if any(keys[: len(x)] == x for x in hidden):
            raise SettingsError(f"{setting} names {place!r}, which is the mask or is ignored.")
        if keys in sets:
            return sets[keys]
        if not (isinstance(node, spaces.Box) and len(node.shape) >= least_axes and node.shape[0]):
            raise SettingsError(
                f"{setting} names {place!r}, which is {node}. A set is a Box of shape (slots, "
                "features), a Sequence or a Graph."
            )
        return RowSet.of(keys, node)

    if isinstance(structure.candidates, str) and structure.candidates in (structure.ignore or ()):
        raise SettingsError(f"candidates names {structure.candidates!r}, which is ignored.")
    for place, flags in (structure.entities or {}).items():
        found = padded(place, "entities")
        exists = _flags_of(found, flags, space, mask_keys)
        sets[found.keys] = replace(found, exists=exists, flags_are_mask=exists in mask_keys)
    if not (sets or structure.coordinates or isinstance(structure.candidates, dict)):
        return []
    for place in _sets_by_part(structure).values():
        found = padded(place, "candidates")
        sets.setdefault(found.keys, replace(found, exists="legal"))
    for place, columns in (structure.coordinates or {}).items():
        found = padded(place, "coordinates", least_axes=1)
        if found.keys not in sets and len(found.space.shape) > 1:
            raise SettingsError(
                f"coordinates names {place!r}, which is no set yet. Say which of its rows exist: "
                f'entities={{"{place}": "all"}}, or the key of their flags in place of "all".'
            )
        sets[found.keys] = replace(found, place=_place_of(found, columns))

    if len({len(x.place) for x in sets.values() if x.place}) > 1:
        raise SettingsError(
            "coordinates gives places of different lengths. Give all the same axes."
        )
    return sorted(sets.values(), key=lambda found: found.name)


def find_picks(
    space: Space, actions: ActionSpec, structure: Structure, sets: list[RowSet]
) -> list[Pick]:
    """Return the parts that pick from the sets, in the order of the parts."""
    picks: list[Pick] = []
    for name, place in _sets_by_part(structure).items():
        keys = keys_named(space, place, "candidates")
        index = next(index for index, found in enumerate(sets) if found.keys == keys)
        parts = picking_parts(actions, name)
        if parts is None or any(set(parts) & set(other.parts) for other in picks):
            raise SettingsError(
                f"candidates must say which Discrete, or which parts of a MultiDiscrete, pick from "
                f'{place!r}, as in {{"{actions.path_of(0)}": "{place}"}}. '
                f"The action is {actions.space}."
            )
        extras = _extras_of(actions, parts, sets[index], structure)
        slots = int(actions.sizes[parts.start]) - extras
        if any(other.set_index == index and other.slots != slots for other in picks):
            raise SettingsError(
                f"The parts that pick from {place!r} have room for different numbers of rows. "
                "Correct their sizes, or extra_actions."
            )
        picks.append(Pick(parts, index, sets[index].name, slots, extras))
    return sorted(picks, key=lambda found: found.parts.start)


def check_extra_actions(actions: ActionSpec, structure: Structure, picks: list[Pick]) -> None:
    """Refuse `extra_actions` for a part that picks nothing, or that has another number."""
    given = structure.extra_actions
    if given is None:
        return
    if not isinstance(given, dict) and len(picks) > 1:
        last = actions.path_of(picks[-1].parts.start)
        raise SettingsError(
            f'Several parts pick. Give extra_actions by part, such as {{"{last}": 1}}.'
        )
    by_name: dict[Any, int] = given if isinstance(given, dict) else {None: given}
    for name, count in by_name.items():
        named = [x for x in picks if name is None or x.parts.start in actions.find(name)]
        if not named:
            raise SettingsError(
                "extra_actions is for a part that picks from a set. Name both with candidates, "
                'such as candidates={"job": "obs.jobs"}.'
            )
        for found in named:
            if found.extras != count:
                raise SettingsError(
                    f"extra_actions is {count}, but {actions.part_name(found.parts.start)} has "
                    f"{found.extras} values after the {found.slots} slots of {found.name}. Leave "
                    "it out for a padded set."
                )


def unbounded_sets(space: Space, skip: Collection[Keys], keys: Keys = ()) -> Iterator[RowSet]:
    """Yield every `Sequence` and `Graph`, except those under `skip`."""
    if keys in skip:
        return
    if isinstance(space, SET_TYPES):
        yield RowSet.of(keys, space)
    for key, child in (children(space) or {}).items():
        yield from unbounded_sets(child, skip, (*keys, key))


def _sets_by_part(structure: Structure) -> dict[Any, str]:
    """Return `candidates` as a dict. The name None stands for all discrete parts."""
    candidates = structure.candidates
    if isinstance(candidates, str):
        return {structure.candidates_part: candidates}
    if candidates and structure.candidates_part is not None:
        raise SettingsError("candidates names its parts. Leave candidates_part out.")
    return candidates or {}


def _flags_of(found: RowSet, place: str, space: Space, mask_keys: Collection[Keys]) -> Any:
    """Return the `RowSet.exists` that an entry of `entities` stands for."""
    if place == "all":
        return "all"
    if not found.is_padded:
        raise SettingsError(f"All rows of {found.name} exist. Take it out of entities.")
    keys = keys_named(space, place, "entities")
    flags: Any = pick(space, keys, "obs")
    shape: tuple[int, ...] = flags.shape or ()
    slots = found.space.shape[0]
    has_more = keys in mask_keys and len(shape) == 1 and max(shape) > slots  # For "wait".
    if shape not in ((slots,), (slots, 1)) and not has_more:
        raise SettingsError(
            f"{found.name} has {slots} slots, but {label('obs', keys)} is {flags}. Name a key with "
            'a flag for each slot, or give "all".'
        )
    return keys


def _place_of(found: RowSet, given: list[int] | str) -> tuple[int, ...]:
    """Return the columns of a row that hold its coordinates: these features, or this key."""
    layout = found.row
    columns = np.arange(layout.width)
    if isinstance(given, str):
        place = columns[layout.columns_of(f"obs.{given}") or slice(0)]
    elif len(layout.leaves) == 1 and max(given) < layout.width:
        place = columns[given]
    else:
        place = columns[:0]
    if not len(place) or place.max() >= layout.category_columns.start:
        raise SettingsError(
            f"coordinates gives {given!r} for {found.name}, whose rows are {layout.space}. Give "
            "positions in a row that is a Box, or the key of a Box in a row that is a Dict."
        )
    return tuple(place.tolist())


def _extras_of(actions: ActionSpec, parts: range, found: RowSet, structure: Structure) -> int:
    size = int(actions.sizes[parts.start])
    given = structure.extra_actions or 0
    if isinstance(given, dict):
        given = next((x for name, x in given.items() if parts.start in actions.find(name)), 0)
    extras = size - found.space.shape[0] if found.is_padded else given
    if not 0 <= extras <= size:
        raise SettingsError(
            f"{actions.part_name(parts.start)} has {size} values, too few to pick from "
            f"{found.name}. It needs one for each slot, and then any extra_actions."
        )
    return extras
