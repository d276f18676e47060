"""The JSON Schemas of Gymnasium spaces and of masks."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.spec.features import LARGEST_FLOAT
from maskrl.spec.labels import Labels
from maskrl.spec.spaces import Keys, integer_range
from maskrl.spec.spec import PolicySpec

Schema = dict[str, Any]

NULL = {"type": "null"}
_FLAG = {"enum": [0, 1, False, True]}
_ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_LEGAL = {"enum": [1, True]}
_FLOAT = {"type": "number", "minimum": -LARGEST_FLOAT, "maximum": LARGEST_FLOAT}


def space_schema(space: Space, keys: Keys | None = (), free: Collection[Keys] = ()) -> Schema:
    """Describe a space. With `keys` None or among `free`, the number of rows is left open."""
    is_free = keys is None or keys in free

    def child(key: Any, subspace: Space) -> Schema:
        return space_schema(subspace, None if keys is None or is_free else (*keys, key), free)

    match space:
        case spaces.Dict():
            fields = {str(key): child(key, x) for key, x in space.items()}
            return object_of(fields, list(fields))
        case spaces.Tuple():
            return _tuple_of([child(index, x) for index, x in enumerate(space)])
        case spaces.Sequence():
            row = space_schema(space.feature_space)
            forms = [array_of(row)]
            if space.stack and "properties" in row:
                columns = {key: array_of(x) for key, x in row["properties"].items()}
                forms.append(object_of(columns, list(columns)))
            return any_of(forms)
        case spaces.Graph():
            edge = {} if space.edge_space is None else space_schema(space.edge_space)
            link = array_of({"type": "integer", "minimum": 0}, [2])
            fields = {
                "nodes": array_of(space_schema(space.node_space)),
                "edges": any_of([array_of(edge), NULL]),
                "edge_links": any_of([array_of(link), NULL]),
            }
            return object_of(fields, ["nodes"])
        case Labels():
            return {"type": "string", "enum": list(space.labels)}
    if not isinstance(space, _ARRAY_SPACES):  # Such as Text, which a policy can only ignore.
        return {}
    shape: list[int | None] = list(space.shape or ())
    if is_free and shape:
        shape[0] = None
    return array_of(_element_schema(space, is_free), shape)


def mask_schema(spec: PolicySpec, may_be_empty: bool) -> Schema:
    """Describe a policy's mask. It `may_be_empty` for an agent of a team, which then waits."""
    space = spec.actions.space
    may_be_empty |= bool(spec.compiled_rules.optional)
    flags = _flags([None if spec.picks else spec.mask_parser.vector_size], may_be_empty)
    if isinstance(space, Labels):
        return any_of([flags, array_of(space_schema(space)), {"type": "object"}])
    if isinstance(space, spaces.Discrete):
        if not spec.source.listed:
            return flags
        value = space_schema(space, None if spec.picks else ())
        return array_of(any_of([value, {"const": -1, "description": "Padding."}]))

    as_trained = {"type": ["array", "object"], "title": "The form that the environment gives"}
    if spec.source.listed:
        return as_trained
    end_to_end = flags | {"title": "The flags of all parts, end to end"}
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) == 1 and not spec.picks:
        return any_of([end_to_end, *_forms_by_part(spec, may_be_empty)])
    return any_of([end_to_end, as_trained])  # Nested actions have too many forms to list.


def _forms_by_part(spec: PolicySpec, may_be_empty: bool) -> list[Schema]:
    """Describe the masks of a vector of choices that are not its flags end to end."""
    sizes = spec.actions.sizes.tolist()
    joint_parts = {part for parts in spec.joint.columns for part in parts}
    by_part = []
    for part, size in enumerate(sizes):
        by_other_part = [array_of(_FLAG, [None, size])] if part in joint_parts else []
        by_part.append(any_of([_flags([size], may_be_empty), *by_other_part, NULL]))
    forms = {"Flags for each part, or null if all of it is legal": _tuple_of(by_part)}
    if tuple(range(len(sizes))) in spec.joint.columns:
        forms["A joint mask, with an axis for each part"] = _flags(sizes, may_be_empty)
    if len(set(sizes)) == 1:
        forms["The same flags for every part"] = _flags(sizes[:1], may_be_empty)
    elif not joint_parts:
        forms["A row for each part, padded with zeros"] = array_of(_FLAG, [len(sizes), max(sizes)])
    return [schema | {"title": title} for title, schema in forms.items()]


def _flags(shape: Sequence[int | None], may_be_empty: bool) -> Schema:
    schema = array_of(_FLAG, shape)
    if may_be_empty:
        return schema
    legal: Schema = _LEGAL
    for _ in shape:
        legal = {"contains": legal}
    return schema | legal


def array_of(element: Schema, shape: Sequence[int | None] = (None,)) -> Schema:
    """Describe nested lists of this shape, in which None is any length."""
    schema = dict(element)
    for size in reversed(shape):
        lengths = {} if size is None else {"minItems": int(size), "maxItems": int(size)}
        schema = {"type": "array", "items": schema, **lengths}
    return schema


def object_of(fields: dict[str, Schema], required: list[str], is_closed: bool = False) -> Schema:
    schema = {"type": "object", "properties": fields, "required": required}
    return schema | {"additionalProperties": False} if is_closed else schema


def any_of(schemas: list[Schema]) -> Schema:
    distinct = [x for index, x in enumerate(schemas) if x not in schemas[:index]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _tuple_of(items: list[Schema]) -> Schema:
    return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}


def _element_schema(space: Any, is_free: bool) -> Schema:
    kind = np.dtype(space.dtype).kind
    if kind == "b" or isinstance(space, spaces.MultiBinary):
        return _FLAG
    if kind == "f":
        return _FLOAT
    least, most = integer_range(space)
    schema = {"type": "integer", "minimum": int(least.min(initial=most.max(initial=0)))}
    if not (is_free and isinstance(space, spaces.Discrete | spaces.MultiDiscrete)):
        schema["maximum"] = int(most.max(initial=0))
    return schema
