"""The tree of a Gymnasium space: its leaves, values shaped like it, and its JSON form."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import SpaceError

Keys = tuple[str | int, ...]
"""The way from the root of a tree to one of its nodes."""

LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def children(space: Space) -> dict[Any, Space] | None:
    """The subspaces of a Dict or Tuple by key or position; None for a leaf."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def leaves(
    space: Space, root: str, skip: Collection[Keys] = (), keys: Keys = ()
) -> Iterator[tuple[Keys, Any]]:
    """Every leaf in the space's own order, except those under `skip`."""
    if keys in skip:
        return
    below = children(space)
    if below is not None:
        for key, child in below.items():
            yield from leaves(child, root, skip, (*keys, key))
    elif isinstance(space, LEAF_TYPES):
        yield keys, space
    else:
        raise _unsupported(label(root, keys), space)


def assemble(
    space: Space, leaf: Callable[[Keys], Any], skip: Collection[Keys] = (), keys: Keys = ()
) -> Any:
    """Dicts and tuples shaped like the space, with `leaf(keys)` at each leaf."""
    below = children(space)
    if below is None:
        return leaf(keys)
    built = {
        key: assemble(child, leaf, skip, (*keys, key))
        for key, child in below.items()
        if (*keys, key) not in skip
    }
    return built if isinstance(space, spaces.Dict) else tuple(built.values())


def pick(value: Any, keys: Keys, root: str) -> Any:
    """The node of `value` at `keys`."""
    try:
        for key in keys:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise SpaceError(
            f"{label(root, keys)} is missing: found {describe(value)} in place of something "
            f"that holds {key!r}. Give a value shaped like its space."
        ) from None
    return value


def label(root: str, keys: Keys, index: tuple[int, ...] = ()) -> str:
    """A node as the user would write it, such as `obs["board"][2, 0]`."""
    text = root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in keys)
    return text + (f"[{', '.join(str(int(i)) for i in index)}]" if index else "")


def describe(value: Any) -> str:
    """A few words on what a value is, for an error message."""
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def numeric(value: Any) -> np.ndarray | None:
    """`value` as an array of real numbers, or None if it is anything else."""
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def shaped(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """`value` as a numeric array of `shape`. A lone number fits any shape of one element."""
    array = numeric(value)
    if array is None:
        raise SpaceError(
            f"{name} is {describe(value)}, where its space has numbers of shape {shape}. "
            "Give a value that fits the space."
        )
    if array.shape != shape and not array.size == 1 == np.prod(shape):
        raise SpaceError(
            f"{name} has shape {array.shape}, but its space has shape {shape}. "
            "Correct the value or the space."
        )
    return array.reshape(shape)


def whole_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest value of each element of a leaf of whole numbers, flattened."""
    if isinstance(space, spaces.Discrete):
        low, high = int(space.start), int(space.start) + int(space.n) - 1
        return np.array([low]), np.array([high])
    if isinstance(space, spaces.MultiDiscrete):
        start = space.start.astype(np.int64).ravel()
        return start, start + space.nvec.astype(np.int64).ravel() - 1
    if isinstance(space, spaces.MultiBinary):
        zeros = np.zeros(space.shape, np.int64).ravel()
        return zeros, zeros + 1
    return space.low.astype(np.int64).ravel(), space.high.astype(np.int64).ravel()


def plain(value: Any) -> Any:
    """`value` with NumPy's types and tuples replaced by those that JSON has."""
    if isinstance(value, Mapping):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def unstack(batch: Any) -> list[Any]:
    """Dicts and tuples of arrays with a row each, as a list of dicts and tuples."""
    if isinstance(batch, Mapping | tuple):
        columns = list(map(unstack, batch.values() if isinstance(batch, Mapping) else batch))
        rows = zip(*columns, strict=True)
        if isinstance(batch, tuple):
            return list(rows)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    return list(batch)


def info_row(infos: Mapping[str, Any], row: int) -> dict[str, Any]:
    """One environment's info out of a vector environment's, where `_key` says who has `key`."""
    info: dict[str, Any] = {}
    for key, value in infos.items():
        present = infos.get(f"_{key}")
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_marker or (present is not None and not present[row]):
            continue
        if isinstance(value, Mapping):
            info[key] = info_row(value, row)
        elif isinstance(value, tuple):
            info[key] = tuple(child[row] for child in value)
        else:
            info[key] = value[row] if isinstance(value, list) or np.ndim(value) else value
    return info


def to_json(space: Space) -> dict[str, Any]:
    """The space as plain data. A Dict becomes a list of pairs, to keep its order."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[k, to_json(s)] for k, s in space.spaces.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [to_json(s) for s in space.spaces]}
        case spaces.Sequence():  # Holds lists of legal actions; never a feature.
            return {"type": "Sequence", "space": to_json(space.feature_space)}
        case spaces.Discrete():
            fields: dict[str, Any] = {"n": int(space.n), "start": int(space.start)}
            return {"type": "Discrete", **fields, "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            fields = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **fields, "dtype": str(space.dtype)}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Box():
            fields = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
            return {"type": "Box", **fields, "shape": list(space.shape), "dtype": str(space.dtype)}
    raise _unsupported("a space", space)


def from_json(data: Mapping[str, Any]) -> Space:
    """The inverse of `to_json`."""
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, from_json(child)) for key, child in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([from_json(child) for child in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(from_json(data["space"]))
        case "Discrete":
            discrete: Space = spaces.Discrete(data["n"], start=data["start"])
            discrete.dtype = np.dtype(data["dtype"])  # Not an argument in Gymnasium 1.0.
            return discrete
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Box":
            low, high = (
                np.resize(np.array(data[side], object).astype(data["dtype"]), data["shape"])
                for side in ("low", "high")
            )
            return spaces.Box(low, high, tuple(data["shape"]), data["dtype"])
    raise ValueError(f"unknown kind of space {data['type']!r}")


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """One entry if all are equal. JSON has no infinity, so that is spelt out."""
    flat = bound.ravel()
    values = flat[:1] if np.all(flat == flat[:1]) else flat
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def _unsupported(name: str, space: object) -> SpaceError:
    return SpaceError(
        f"{name} is a {type(space).__module__}.{type(space).__name__}, which is not supported. "
        "Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, in any nesting of Dict "
        "and Tuple; a wrapper can convert or drop it."
    )


def nodes(
    node: Any, below: Callable[[Any], Mapping[Any, Any] | None], keys: Keys = ()
) -> list[Keys]:
    """The keys of every node of a tree, shallow ones first."""
    found = []
    for key, child in (below(node) or {}).items():
        found += [(*keys, key), *nodes(child, below, (*keys, key))]
    return sorted(found, key=len)
