"""Which column plays which role: the usual names, dotted and numbered columns, and `columns=`."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from maskrl.data.cells import parse_cell
from maskrl.data.columns import as_list, fields_of
from maskrl.data.trees import Tree, stack_if_alike
from maskrl.errors import DataError, SettingsError

ColumnsArgument = Mapping[str, str | Sequence[str]] | None
NamesByRole = dict[str, str | Sequence[str]]
"""`columns=` once it is checked: the name, or list of names, that the user gave for a role."""

USUAL_NAMES = {
    "obs": "obs observation observations state states",
    "action": "action actions act acts",
    "reward": "reward rewards rew rews",
    "next_obs": "next_obs new_obs obs_next next_observation next_observations next_state "
    "next_states new_observation",
    "terminated": "terminated terminateds termination terminations terminal terminals is_terminal "
    "is_terminated",
    "truncated": "truncated truncateds truncation truncations timeout timeouts is_truncated",
    "done": "done dones is_last is_done",
    "episode": "eps_id episode_id episode episodes episode_index ep_id trajectory_id traj_id",
    "t": "t step timestep time_step step_index",
    "agent": "agent agent_id agent_index",
    "policy": "module_id policy_id",
    "mask": "action_mask action_masks",
    "next_mask": "next_action_mask next_action_masks new_action_mask",
    "log_prob": "action_logp action_log_prob logp logprob log_probs logprobs",
    "propensity": "action_prob propensities pscore",
    "info": "info infos",
    "logits": "action_dist_inputs",
}
"""For each role, the column names that are recognised without `columns=`."""
END_ROLES = ("terminated", "truncated", "done")
"""The roles of a flag on each episode's last row."""
PROBABILITY_ROLES = ("log_prob", "propensity")
"""The two ways to log how likely the logging policy was to take each action."""
EPISODE_STARTS = ("episode_starts", "episode_start", "is_first")
"""The names of a flag on each episode's first row."""
CLOCK_NAMES = ("timestamp", "datetime", "date_time", "time", "ts", "event_time", "logged_at")
"""The names of a column that orders the rows, if it holds dates and there is no `t`."""
OPTION_NAMES = {
    "chosen": "chosen is_chosen was_chosen selected is_selected picked is_picked",
    "decision": "decision decision_id request request_id choice_id query_id",
}
"""The two further roles of a table with a row for each option, and their usual names."""
NUMBERED = re.compile(r"(?P<stem>.*?[^\d_])_?(?P<number>\d+)")
"""A name such as "obs_3" or "obs3"."""

_ROLE_OF = {name: role for role, names in USUAL_NAMES.items() for name in (role, *names.split())}
_VAGUE_NAMES = ("mask", "policy", "logits")
"""Roles whose own name is too vague to give a column that role."""
_MINOR_ROLES = ("next_mask", *PROBABILITY_ROLES)
"""Roles that cloning can do without. No name that suggests one gets a log refused."""
_FALLBACK_NAMES = {
    *("state", "states", "agent_index", "step", "episodes", "timestep", "acts", "rews"),
    *("is_done", "is_terminated", "is_truncated"),
}
"""Names that get their role only if no other column has it."""
_NOT_A_PART = re.compile(r"prob|logp|mask|dist|space|^state_(in|out)")
"""Names such as "action_logp", which say something about an action or state but are no part."""
_REQUIRED_ROLES = ("obs", "action")


class NamedColumn(NamedTuple):
    """A column as its file holds it, with the name that messages call it by."""

    name: str
    values: Any


Roles = dict[str, NamedColumn]
"""A chunk's columns by their role."""


class ListedColumns(dict[str, Any]):
    """The columns that the user has listed for one role, keyed by position."""

    def __init__(self, names: Sequence[str], columns: Iterable[Any]) -> None:
        super().__init__((str(position), column) for position, column in enumerate(columns))
        self.names = list(names)


def parse_columns_argument(columns: ColumnsArgument) -> NamesByRole:
    """Check `columns=`. A pair may also be given the other way round, as for renaming."""
    if not isinstance(columns, Mapping | None):
        raise SettingsError('columns= takes names by role, such as {"obs": "sensors"}.')
    names_by_role = {}
    for role, name in (columns or {}).items():
        is_role = role in _ROLE_OF and role not in ("acts", "rews")
        if not is_role and isinstance(name, str) and name in _ROLE_OF:
            role, name = name, role
        if role not in _ROLE_OF and role not in OPTION_NAMES:
            roles = ", ".join([*USUAL_NAMES, *OPTION_NAMES])
            raise SettingsError(f"columns= has no role {role!r}. The roles: {roles}.")
        names_by_role[_ROLE_OF.get(role, role)] = name
    return names_by_role


def role_of(name: str) -> str | None:
    """Return the role that a column of this name usually has, in any case and spacing."""
    normalized = normalized_name(name)
    return None if normalized in _VAGUE_NAMES else _ROLE_OF.get(normalized)


def normalized_name(name: str) -> str:
    """Return a name in lower case, with underscores for its spaces and dashes."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def names_given_for(role: str, names_by_role: NamesByRole) -> list[str]:
    """Return the columns that the user has named for a role: none, one or several."""
    given = names_by_role.get(role, ())
    return [given] if isinstance(given, str) else list(given)


def roles_named_by(names: Iterable[str], names_by_role: NamesByRole) -> set[str]:
    """Return the roles that these columns would fill, in whole or in part."""
    user_roles = {
        name: role for role in names_by_role for name in names_given_for(role, names_by_role)
    }
    option_roles = {name: role for role, usual in OPTION_NAMES.items() for name in usual.split()}
    roles = set()
    for name in names:
        stem = _split_name(name, set(user_roles))[0]
        roles.add(
            user_roles.get(name)
            or user_roles.get(stem)
            or option_roles.get(normalized_name(name))
            or role_of(stem)
            or role_of(stem.partition("_")[0])
        )
    return {role for role in roles if role is not None}


def assign_roles(
    columns: Mapping[str, Any], names_by_role: NamesByRole
) -> tuple[Roles, dict[str, Any]]:
    """Return a chunk's columns by role, and those that have no role by name."""
    user_stems = {names for names in names_by_role.values() if isinstance(names, str)}
    nested = _nest(columns, user_stems)

    roles: Roles = {}
    taken: set[str] = set()
    for role, names in names_by_role.items():
        if isinstance(names, str):
            roles[role] = NamedColumn(names, _look_up(names, columns, nested))
            taken.add(names)
        else:
            listed = ListedColumns(names, [_look_up(name, columns, nested) for name in names])
            roles[role] = NamedColumn(f"[{', '.join(names)}]", listed)
            taken.update(names)

    remaining = {name: column for name, column in nested.items() if name not in taken}
    settled = set(names_by_role)
    if settled.intersection(PROBABILITY_ROLES):
        settled.update(PROBABILITY_ROLES)
    usual_roles, unused = _by_usual_names(remaining, settled)
    roles |= usual_roles

    for role in _REQUIRED_ROLES:
        keys = {} if role in roles else _prefixed_keys(unused, role)
        if keys:
            roles[role] = NamedColumn(role, {key: unused.pop(name) for name, key in keys.items()})
    for role, names in [("start", EPISODE_STARTS), ("clock", () if "t" in roles else CLOCK_NAMES)]:
        found = [name for wanted in names for name in unused if normalized_name(name) == wanted]
        if found:
            roles[role] = NamedColumn(found[0], unused[found[0]])
    if "start" in roles:
        del unused[roles["start"].name]
    if "truncated" not in roles:
        truncated = _take_time_limit(unused, roles["info"].values if "info" in roles else {})
        if truncated:
            roles["truncated"] = NamedColumn("TimeLimit.truncated", truncated)

    for role in _REQUIRED_ROLES:
        if role not in roles:
            raise DataError(
                f"There is no column for the {role} among {list(nested)[:30]}. Name it with "
                f'columns={{"{role}": "NAME"}} (--column {role}=NAME), or give a list of names.'
            )
    return roles, unused


def stray_columns(unused: Collection[str]) -> list[str]:
    """Return the unused columns that look like a part of the observation or the action."""
    return [name for role in _REQUIRED_ROLES for name in _prefixed_keys(unused, role)]


def stack_numbered(tree: Tree, name: str) -> Tree:
    """Join numbered columns into an array if they have one shape, and otherwise into a tuple."""
    if isinstance(tree, tuple):
        return tuple(stack_numbered(child, name) for child in tree)
    if not isinstance(tree, dict):
        return tree
    tree = {key: stack_numbered(tree[key], f"{name}.{key}") for key in sorted(tree)}
    if not tree or not all(key.isdecimal() for key in tree):
        return tree
    numbers = sorted(map(int, tree))
    first, last = numbers[0], numbers[-1]
    if first > 1 or last - first != len(numbers) - 1:  # They may count from 0 or from 1.
        missing = next(x for x in range(min(first, 1), last) if x not in numbers)
        raise DataError(
            f"The column {name}.{missing} is missing among {name}'s numbered ones. Add it, or list "
            "the columns with columns=."
        )
    children = tuple(tree[key] for key in sorted(tree, key=int))
    if any(child is None for child in children):
        return None
    return stack_if_alike(children)


def _by_usual_names(
    columns: dict[str, Any], settled_roles: Collection[str]
) -> tuple[Roles, dict[str, Any]]:
    """Return the columns whose names give them a role that is still open, and the others."""
    roles: Roles = {}
    unused = {}
    for name in sorted(columns, key=lambda name: (name in _FALLBACK_NAMES, name)):
        role = role_of(name)
        gives_way = name in _FALLBACK_NAMES or role in _MINOR_ROLES
        if role is None or role in settled_roles or (role in roles and gives_way):
            unused[name] = columns[name]
        elif role in roles:
            raise DataError(
                f"Both {roles[role].name!r} and {name!r} could be the {role}. Say which with "
                f'columns={{"{role}": ...}}.'
            )
        else:
            roles[role] = NamedColumn(name, columns[name])
    return roles, unused


def _prefixed_keys(names: Iterable[str], role: str) -> dict[str, str]:
    """Return the key in each name that begins with a role: "obs_speed" has the key "speed"."""
    keys = {}
    for name in names:
        prefix, _, key = name.partition("_")
        if key and role_of(prefix) == role and not _NOT_A_PART.search(name):
            keys[name] = key
    return keys


def _take_time_limit(unused: dict[str, Any], infos: Any) -> list[bool]:
    """Return "TimeLimit.truncated" from the unused columns or the infos, or [] if it is absent.

    That is how Gym and Stable-Baselines3 tell that a done episode was only truncated.
    """
    info_fields = fields_of(infos)
    time_limit = unused.pop("TimeLimit", info_fields.get("TimeLimit", {}))
    column = fields_of(time_limit).get("truncated")
    if column is None:
        column = info_fields.get("TimeLimit.truncated")
    if column is None:
        return []
    return [parse_cell(cell) == 1 for cell in as_list(column)]


class _Branch(dict[str, Any]):
    """A dict that `_nest` has made, as opposed to a column that is itself a dict."""


def _nest(columns: Mapping[str, Any], user_stems: set[str]) -> dict[str, Any]:
    """Group columns by name: "obs.a.0", "obs/a", "obs[0]" and "obs_0" become branches of "obs"."""
    root = _Branch()
    for name, column in columns.items():
        keys = _split_name(str(name), user_stems)
        parent: Any = root
        for key in keys[:-1]:
            if not isinstance(parent, _Branch):
                break
            parent = parent.setdefault(key, _Branch())
        if isinstance(parent, _Branch) and keys[-1] not in parent:
            parent[keys[-1]] = column
        elif role_of(keys[0]) not in (None, *_MINOR_ROLES):
            raise DataError(f"The column {name!r} overlaps another. Rename or drop one.")
    return root


def _split_name(name: str, user_stems: set[str]) -> list[str]:
    """Split a column's name into keys. A number is split off only from a stem that has a role."""
    pieces = [piece.strip() for piece in re.split(r"[./\[\]]+", name)]
    keys = [piece for piece in pieces if piece] or [""]
    numbered = NUMBERED.fullmatch(keys[0])
    if numbered and (
        role_of(numbered["stem"]) not in (None, *PROBABILITY_ROLES)
        or numbered["stem"] in user_stems
    ):
        return [numbered["stem"], numbered["number"], *keys[1:]]
    return keys


def _look_up(name: str, columns: Mapping[str, Any], nested: dict[str, Any]) -> Any:
    """Return the column that the user means: the one of that name, or else of that dotted path."""
    if name in columns:
        return columns[name]
    node: Any = nested
    for key in name.split("."):
        node = fields_of(node).get(key)
        if node is None:
            nearest = difflib.get_close_matches(name, list(map(str, columns)), n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"There are {list(nested)[:30]}."
            raise DataError(f"columns= names {name!r}, which is not there. {hint}")
    return node
