"""Which column is what: the usual names, dotted and numbered columns, and `columns=`."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maskrl.data.columns import as_list, fields_of, parsed
from maskrl.data.trees import Tree
from maskrl.errors import DataError, SettingsError

ColumnsArgument = Mapping[str, str | Sequence[str]] | None

NAMES = {
    "obs": "obs observation observations state states",
    "action": "action actions act",
    "reward": "reward rewards rew",
    "next_obs": "next_obs new_obs obs_next next_observation next_observations next_state "
    "next_states new_observation",
    "terminated": "terminated terminateds termination terminations terminal terminals is_terminal",
    "truncated": "truncated truncateds truncation truncations timeout timeouts",
    "done": "done dones is_last",
    "episode": "eps_id episode_id episode episodes episode_index ep_id trajectory_id traj_id",
    "t": "t step timestep time_step step_index",
    "agent": "agent agent_id agent_index",
    "policy": "module_id policy_id",
    "mask": "action_mask action_masks",
    "info": "info infos",
    "logits": "action_dist_inputs",
}
_ROLE_OF = {name: role for role, names in NAMES.items() for name in (role, *names.split())}
_SECOND_CHOICE = {"state", "states", "agent_index", "step", "episodes", "timestep"}
_ABOUT_A_STEP = re.compile(r"prob|logp|mask|dist|space|^state_(in|out)")
NUMBERED = re.compile(r"(.*?[^\d_])_?(\d+)")


class Joined(dict[str, Any]):
    """Columns that the user has listed for one role, by position."""

    names: list[str]


def checked_columns(columns: ColumnsArgument) -> dict[str, Any]:
    """By role. A pair may also be given the other way round, as for renaming."""
    if not isinstance(columns, Mapping | None):
        raise SettingsError('columns= takes names by role, such as {"obs": "sensors"}.')
    by_role = {}
    for role, name in (columns or {}).items():
        if role not in _ROLE_OF and isinstance(name, str) and name in _ROLE_OF:
            role, name = name, role
        if role not in _ROLE_OF:
            raise SettingsError(f"columns= has no role {role!r}. The roles: {', '.join(NAMES)}.")
        by_role[_ROLE_OF[role]] = name
    return by_role


def role_of(name: str) -> str | None:
    spelt = re.sub(r"[\s-]+", "_", name.strip().lower())
    return None if spelt in ("mask", "policy", "logits") else _ROLE_OF.get(spelt)


def by_role(
    columns: Mapping[str, Any], named: Mapping[str, Any]
) -> tuple[dict[str, tuple[str, Any]], dict[str, Any]]:
    """({role: (its name in the file, its column)}, the columns that have no role)."""
    stems = {x for x in named.values() if isinstance(x, str)}
    nested = _nested(columns, stems)
    found: dict[str, tuple[str, Any]] = {}
    for role, name in named.items():
        if isinstance(name, str):
            found[role] = name, _named(name, columns, nested)
        else:
            listed = Joined({str(i): _named(one, columns, nested) for i, one in enumerate(name)})
            listed.names = list(name)
            found[role] = f"[{', '.join(name)}]", listed
    taken = {x for name in named.values() for x in ([name] if isinstance(name, str) else name)}
    unused = {}
    for name in sorted(nested.keys() - taken, key=lambda x: (x in _SECOND_CHOICE, x)):
        own = role_of(name)
        if own is None or own in named or (own in found and name in _SECOND_CHOICE):
            unused[name] = nested[name]
        elif own in found:
            raise DataError(
                f"Both {found[own][0]!r} and {name!r} could be the {own}. Say which with "
                f'columns={{"{own}": ...}}.'
            )
        else:
            found[own] = name, nested[name]
    for role in {"obs", "action"} - found.keys():
        if keyed := _prefixed(unused, role):
            found[role] = role, {key: unused.pop(name) for name, key in keyed.items()}
    if "truncated" not in found and (cut := _time_limit(unused, found.get("info", ("", {}))[1])):
        found["truncated"] = "TimeLimit.truncated", cut
    for role in ("obs", "action"):
        if role not in found:
            raise DataError(
                f"There is no column for the {role} among {list(nested)[:30]}. Name it with "
                f'columns={{"{role}": "NAME"}} (--column {role}=NAME), or give a list of names.'
            )
    return found, unused


def strays(unused: Mapping[str, Any]) -> list[str]:
    """Unused columns that look like a part of the observation or the action."""
    return [name for role in ("obs", "action") for name in _prefixed(unused, role)]


def _prefixed(unused: Mapping[str, Any], role: str) -> dict[str, str]:
    """ "obs_speed" has the key "speed"."""
    parts = {name: name.partition("_") for name in unused}
    return {
        name: key
        for name, (stem, _, key) in parts.items()
        if key and role_of(stem) == role and not _ABOUT_A_STEP.search(f"{stem}_{key}")
    }


def _time_limit(unused: dict[str, Any], info: Any) -> list[bool]:
    """How Gym and Stable-Baselines3 tell that a done episode was only cut."""
    fields = fields_of(info)
    column = fields_of(unused.pop("TimeLimit", fields.get("TimeLimit", {}))).get("truncated")
    column = fields.get("TimeLimit.truncated") if column is None else column
    return [] if column is None else [parsed(x) == 1 for x in as_list(column)]


def stacked(tree: Tree, name: str) -> Tree:
    """With numbered columns of one shape joined into an array, and others into a tuple."""
    if not isinstance(tree, dict):
        return tuple(stacked(x, name) for x in tree) if isinstance(tree, tuple) else tree
    tree = {key: stacked(child, f"{name}.{key}") for key, child in sorted(tree.items())}
    if not tree or not all(key.isdecimal() for key in tree):
        return tree
    numbers = sorted(map(int, tree))
    if numbers[0] > 1 or numbers[-1] - numbers[0] != len(numbers) - 1:
        lacking = next(x for x in range(min(numbers[0], 1), numbers[-1]) if x not in numbers)
        raise DataError(
            f"The column {name}.{lacking} is missing among {name}'s numbered ones. Add it, or list "
            "the columns with columns=."
        )
    children = [tree[key] for key in sorted(tree, key=int)]
    if any(child is None for child in children):
        return None
    is_even = all(isinstance(x, np.ndarray) and x.shape == children[0].shape for x in children)
    return np.stack(children, 1) if is_even else tuple(children)


def _nested(columns: Mapping[str, Any], stems: set[str]) -> dict[str, Any]:
    """ "obs.a.0", "obs/a", "obs[0]" and "obs_0" all become branches of "obs"."""
    nested: dict[str, Any] = {}
    branches: set[int] = {id(nested)}
    for name, column in columns.items():
        keys = [key.strip() for key in re.split(r"[./\[\]]+", str(name)) if key.strip()] or [""]
        numbered = NUMBERED.fullmatch(keys[0])
        if numbered and (role_of(numbered[1]) or numbered[1] in stems):
            keys[:1] = numbered.groups()
        node = nested
        for key in keys[:-1]:
            if key not in node:
                node[key] = {}
                branches.add(id(node[key]))
            node = node[key] if id(node) in branches else node
        if id(node) not in branches or keys[-1] in node:
            if role_of(keys[0]):
                raise DataError(f"The column {name!r} overlaps another. Rename or drop one.")
        else:
            node[keys[-1]] = column
    return nested


def _named(name: str, columns: Mapping[str, Any], nested: dict[str, Any]) -> Any:
    if name in columns:
        return columns[name]
    node: Any = nested
    for key in name.split("."):
        if (node := fields_of(node).get(key)) is None:
            nearest = difflib.get_close_matches(name, list(map(str, columns)), n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"There are {list(nested)[:30]}."
            raise DataError(f"columns= names {name!r}, which is not there. {hint}")
    return node
