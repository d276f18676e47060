"""The JSON Schemas of requests and answers, drawn from a policy's spaces."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gymnasium import spaces

from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.serving.answers import LARGEST_STATE
from maskrl.serving.masks import describe_form, needs_mask_field
from maskrl.serving.space_schemas import (
    NULL,
    Schema,
    any_of,
    array_of,
    mask_schema,
    object_of,
    space_schema,
)
from maskrl.spec.spaces import Keys, pick
from maskrl.spec.spec import PolicySpec

MOST_ROWS = 1000
"""Requests are answered one at a time, so a batch keeps all others waiting."""
_MOST_NAMED_AGENTS = 64
"""The agents of a larger team share one description, which keeps the document small."""

_TEXT = {"type": "string"}
_NUMBER = {"type": "number"}
ERROR = object_of({"error": _TEXT}, ["error"])
HEALTH = object_of(
    {
        "status": {"const": "ok"},
        "loaded_at": _TEXT | {"format": "date-time"},
        "stale": {"type": "boolean", "description": "Whether a newer checkpoint failed to load."},
    },
    ["status", "loaded_at", "stale"],
)
_OPTIONS = {
    "deterministic": {
        "type": "boolean",
        "description": "True for the greedy action, false for a sampled one. By default a policy "
        "is greedy, unless it was trained towards an equilibrium.",
    },
    "probs": {"type": "boolean", "description": "Also answer each option's probability."},
}


def request_schema(player: Policy | Team) -> Schema:
    fields = _merged(player, partial(_request_fields, may_wait=isinstance(player, Team)))
    schema = object_of(fields | _OPTIONS, ["obs"], is_closed=True)
    if isinstance(player, Team):
        conditions = _team_conditions(player)
        return schema | {"allOf": conditions} if conditions else schema
    places = _mask_places(player._model.spec)
    if places == [("mask",)]:
        schema["required"].append("mask")
    elif places:
        schema["anyOf"] = [_holding(place) for place in places]
    return schema


def answer_schema(player: Policy | Team) -> Schema:
    return object_of(_merged(player, _answer_fields), ["action"])


def batch_schema(*rows: Schema) -> Schema:
    listed = array_of(any_of(list(rows))) | {"maxItems": MOST_ROWS}
    return object_of({"rows": listed}, ["rows"], is_closed=True)


def _request_fields(policy: Policy, may_wait: bool) -> dict[str, Schema]:
    spec = policy._model.spec
    mask = mask_schema(spec, may_be_empty=may_wait)
    fields = {"obs": _obs_schema(spec, mask), "info": {"type": "object"}}
    if spec.source.place == "info":
        fields["info"]["properties"] = {str(spec.source.keys[0]): mask}
    if spec.actions.discrete_count:
        hint = f"The legal actions. Send {describe_form(spec)}. {_role_of_mask_field(spec)}"
        fields["mask"] = mask | {"description": hint}
    if size := policy._model.network.rnn_state_size:
        hint = "The state of the last answer. Leave it out at an episode's first step."
        number = _NUMBER | {"minimum": -LARGEST_STATE, "maximum": LARGEST_STATE}
        fields["state"] = any_of([array_of(number, [size]), NULL]) | {"description": hint}
    return fields


def _answer_fields(policy: Policy) -> dict[str, Schema]:
    spec = policy._model.spec
    numbers = array_of(_NUMBER)
    return {
        "action": space_schema(spec.actions.space, None if spec.picks else ()),
        "probs": numbers | {"description": "Of each part's options, given the parts before it."},
        "state": numbers | {"description": "A policy's memory, to send with its next request."},
        "warning": _TEXT | {"description": "Names an input that is likely a mistake."},
    }


def _obs_schema(spec: PolicySpec, mask: Schema) -> Schema:
    """Describe an observation. It may lack ignored keys, and its mask if the request has one."""
    schema = space_schema(spec.observation_space, (), spec.hidden_keys)
    nodes: dict[Keys, Schema | None] = {keys: {} for keys in spec.ignored}
    if spec.trained_source.place == "obs":
        nodes[spec.trained_source.keys] = None
    if spec.source.place == "obs":
        # Its space may allow more than flags, or fewer rows than a set has now.
        is_plain = isinstance(spec.actions.space, spaces.Discrete) or bool(spec.picks)
        nodes[spec.source.keys] = mask if is_plain and not spec.source.stacked else None

    for keys, replacement in nodes.items():
        *path, last = keys
        parent = schema
        for key in path:
            members, name = _members_of(parent, key)
            parent = members[name]
        members, name = _members_of(parent, last)
        if replacement is not None:
            members[name] = replacement
        if _is_under_dicts(spec, keys):
            parent["required"].remove(name)
    return schema


def _members_of(schema: Schema, key: Any) -> tuple[Any, Any]:
    """Return the members of a Dict's or a Tuple's schema, and the index of `key` among them."""
    if "properties" in schema:
        return schema["properties"], str(key)
    return schema["prefixItems"], key


def _is_under_dicts(spec: PolicySpec, keys: Keys) -> bool:
    """Return whether a node of the observation can be left out, as a Tuple's member cannot."""
    parents = [pick(spec.observation_space, keys[:depth], "obs") for depth in range(len(keys))]
    return all(isinstance(parent, spaces.Dict) for parent in parents)


def _role_of_mask_field(spec: PolicySpec) -> str:
    source = spec.source
    if not source.masked:
        return "It is optional, since the policy was trained without a mask."
    if needs_mask_field(source):
        return "It is required."
    if _mask_places(spec):
        return f"It replaces {source.name}, and is required if that is left out."
    return f"It replaces {source.name}."


def _mask_places(spec: PolicySpec) -> list[tuple[str, ...]]:
    """Return the paths in a request of which one must hold a mask, if any must."""
    source = spec.source
    keys = tuple(map(str, source.keys))
    if needs_mask_field(source):
        return [("mask",)]
    if source.place == "obs" and _is_under_dicts(spec, source.keys):
        return [("obs", *keys), ("mask",)]
    if source.place == "info":
        nested = keys[0].split(".")
        return list(dict.fromkeys([("info", *keys), ("info", *nested), ("mask",)]))
    return []


def _team_conditions(team: Team) -> list[Schema]:
    """Require a mask of each agent in `obs`, and allow none for other agents."""
    agents = _named_agents(team)
    if agents is None:
        return _conditions_without_names(team)
    conditions = []
    for agent, policy in agents.items():
        places = _mask_places(policy._model.spec)
        forms = [_holding([field, agent, *keys]) for field, *keys in places]
        conditions.append(
            {
                "if": _holding(["obs", agent]),
                "then": any_of(forms) if forms else {},
                "else": {"properties": {"mask": {"properties": {agent: False}}}},
            }
        )
    return conditions


def _conditions_without_names(team: Team) -> list[Schema]:
    """Require masks as far as a schema can, which cannot match unnamed agents across fields."""
    places, *others = [_mask_places(team[name]._model.spec) for name in team]
    if not places or any(other != places for other in others):
        return []
    forms = [
        object_of({field: {"additionalProperties": _holding(keys) if keys else {}}}, [field])
        for field, *keys in places
    ]
    return [any_of(forms)]


def _holding(path: Sequence[str]) -> Schema:
    """Describe nested objects that have something at this path."""
    key, *rest = path
    return object_of({key: _holding(rest)} if rest else {}, [key])


def _named_agents(team: Team) -> dict[str, Policy] | None:
    """Return each agent's policy, or None if the team may take other agents or has too many."""
    mapping = team._group.mapping
    if mapping.names is None or not 0 < len(mapping.name_by_agent) <= _MOST_NAMED_AGENTS:
        return None
    return {agent: team[name] for agent, name in mapping.name_by_agent.items() if name in team}


def _merged(
    player: Policy | Team, fields_of: Callable[[Policy], dict[str, Schema]]
) -> dict[str, Schema]:
    """Return a policy's fields, or for a team each as an object by agent."""
    if isinstance(player, Policy):
        return fields_of(player)
    agents = _named_agents(player)
    policies = agents or {name: player[name] for name in player}
    of_each = {key: fields_of(policy) for key, policy in policies.items()}
    merged: dict[str, Any] = {}
    for name in dict.fromkeys(name for fields in of_each.values() for name in fields):
        schemas = {key: fields[name] for key, fields in of_each.items() if name in fields}
        if agents:
            merged[name] = object_of(schemas, [], is_closed=True)
        else:
            merged[name] = {"type": "object", "additionalProperties": any_of([*schemas.values()])}
    return merged
