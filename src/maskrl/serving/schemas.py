"""The JSON Schemas of requests and answers, drawn from a policy's spaces."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.spec.labels import Labels
from maskrl.spec.spaces import Keys, integer_range
from maskrl.spec.spec import PolicySpec

Schema = dict[str, Any]

MOST_ROWS = 1000
"""Requests are answered one at a time, so a batch keeps all others waiting."""

_NULL = {"type": "null"}
_TEXT = {"type": "string"}
_NUMBERS = {"type": "array", "items": {"type": "number"}}
ERROR = {"type": "object", "properties": {"error": _TEXT}, "required": ["error"]}


def request_schema(player: Policy | Team) -> Schema:
    options = {
        "deterministic": {"type": "boolean", "description": "Greedy, or drawn. Default: as act."},
        "probs": {"type": "boolean", "description": "Also answer each option's probability."},
    }
    return _object(_merged(player, _request_fields) | options, ["obs"], is_closed=True)


def answer_schema(player: Policy | Team) -> Schema:
    return _object(_merged(player, _answer_fields), ["action"])


def batch_schema(*rows: Schema) -> Schema:
    listed = {"type": "array", "items": _any_of(list(rows)), "maxItems": MOST_ROWS}
    return _object({"rows": listed}, ["rows"], is_closed=True)


def _request_fields(policy: Policy) -> dict[str, Schema]:
    spec = policy._model.spec
    source = spec.source
    mask = {"description": "What is legal, if it is not where it was in training."}
    info: Schema = {"type": "object"}
    if source.place == "info" and spec.actions.discrete_count == 1 and not source.listed:
        flags = _schema_of(spaces.MultiBinary(spec.actions.width), None if spec.picks else ())
        info["properties"] = {str(source.keys[0]): flags}
    fields = {
        "obs": _schema_of(spec.observation_space, (), _free_keys(spec)),
        "info": info,
        "mask": mask,
    }
    if size := policy._model.network.rnn_state_size:
        hint = "The state of the last answer. Leave it out at an episode's first step."
        memory = _NUMBERS | {"minItems": size, "maxItems": size}
        fields["state"] = _any_of([memory, _NULL]) | {"description": hint}
    return fields


def _answer_fields(policy: Policy) -> dict[str, Schema]:
    spec = policy._model.spec
    return {
        "action": _schema_of(spec.actions.space, None if spec.picks else ()),
        "probs": _NUMBERS | {"description": "Of each part's options, given the parts before it."},
        "state": _NUMBERS | {"description": "A policy's memory, to send with its next request."},
        "warning": _TEXT | {"description": "Names an input that is far outside training."},
    }


def _merged(player: Policy | Team, fields_of: Any) -> dict[str, Schema]:
    """Return a policy's fields, or for a team each as a dict by agent."""
    if isinstance(player, Policy):
        return fields_of(player)
    of_each = [fields_of(player[name]) for name in player]
    return {
        name: {
            "type": "object",
            "additionalProperties": _any_of([x[name] for x in of_each if name in x]),
        }
        for name in dict.fromkeys(name for fields in of_each for name in fields)
    }


def _free_keys(spec: PolicySpec) -> list[Keys]:
    """Return the nodes whose first axis may have any length: sets, their flags and their mask."""
    if not (spec.picks or spec.sets):
        return []
    return [*spec.hidden_keys, *([spec.source.keys] if spec.source.place == "obs" else [])]


def _schema_of(space: Space, keys: Keys | None, free: Any = ()) -> Schema:
    """Describe a space. With `keys` None or among `free`, the number of rows is left open."""
    is_free = keys is None or keys in free

    def child(key: Any, subspace: Space) -> Schema:
        return _schema_of(subspace, None if keys is None or is_free else (*keys, key), free)

    match space:
        case spaces.Dict():
            fields = {str(key): child(key, x) for key, x in space.items()}
            return _object(fields, list(fields))
        case spaces.Tuple():
            items = [child(index, x) for index, x in enumerate(space)]
            return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
        case spaces.Sequence():
            row = _schema_of(space.feature_space, ())
            forms = [{"type": "array", "items": row}]
            if space.stack and "properties" in row:
                columns = {k: {"type": "array", "items": x} for k, x in row["properties"].items()}
                forms.append(_object(columns, list(columns)))
            return _any_of(forms)
        case spaces.Graph():
            edge = {} if space.edge_space is None else _schema_of(space.edge_space, ())
            link = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
            rows = {"nodes": _schema_of(space.node_space, ()), "edges": edge, "edge_links": link}
            lists: dict[str, Schema] = {k: {"type": "array", "items": x} for k, x in rows.items()}
            edges = {key: _any_of([lists[key], _NULL]) for key in ("edges", "edge_links")}
            return _object(lists | edges, ["nodes"])
        case Labels():
            return {"type": "string", "enum": list(space.labels)}
    return _array_schema(space, is_free)


def _array_schema(space: Any, is_free: bool) -> Schema:
    schema: Schema = {"type": "number"}
    if np.dtype(space.dtype).kind == "b" or isinstance(space, spaces.MultiBinary):
        schema = {"enum": [0, 1, False, True]}
    elif np.dtype(space.dtype).kind != "f":
        least, most = integer_range(space)
        schema = {"type": "integer", "minimum": int(least.min(initial=most.max(initial=0)))}
        if not (is_free and isinstance(space, spaces.Discrete | spaces.MultiDiscrete)):
            schema["maximum"] = int(most.max(initial=0))
    for size in reversed(space.shape):
        lengths = {} if is_free else {"minItems": int(size), "maxItems": int(size)}
        schema = {"type": "array", "items": schema, **lengths}
    return schema


def _object(properties: dict[str, Schema], required: list[str], is_closed: bool = False) -> Schema:
    schema = {"type": "object", "properties": properties, "required": required}
    return schema | {"additionalProperties": False} if is_closed else schema


def _any_of(schemas: list[Schema]) -> Schema:
    distinct = [x for index, x in enumerate(schemas) if x not in schemas[:index]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
