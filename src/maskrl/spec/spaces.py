"""The tree of a Gymnasium space: its leaves, values shaped like it, and its JSON form."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import SpaceError
from maskrl.spec.labels import Labels

Keys = tuple[str | int, ...]
"""The path from the root of a tree to one of its nodes."""

LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
SET_TYPES = (spaces.Sequence, spaces.Graph)


def children(space: Space) -> dict[Any, Space] | None:
    """Return the subspaces of a Dict or Tuple by key or position, or None for a leaf."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def leaves(
    space: Space, root: str, skip: Collection[Keys] = (), keys: Keys = ()
) -> Iterator[tuple[Keys, Any]]:
    """Yield every leaf with its keys, in the space's order, except those under `skip`.

    `root` is what an error calls the whole space: "obs" or "action".
    """
    if keys in skip:
        return
    subspaces = children(space)
    if subspaces is not None:
        for key, child in subspaces.items():
            yield from leaves(child, root, skip, (*keys, key))
    elif isinstance(space, LEAF_TYPES):
        yield keys, space
    else:
        raise _unsupported(label(root, keys), space)


def nodes(
    node: Any, children_of: Callable[[Any], Mapping[Any, Any] | None], keys: Keys = ()
) -> list[Keys]:
    """Return the keys of every node below the root of any tree, shallow ones first."""
    paths = []
    for key, child in (children_of(node) or {}).items():
        paths.append((*keys, key))
        paths += nodes(child, children_of, (*keys, key))
    return sorted(paths, key=len)


def assemble(
    space: Space, leaf: Callable[[Keys], Any], skip: Collection[Keys] = (), keys: Keys = ()
) -> Any:
    """Build dicts and tuples shaped like the space, with `leaf(keys)` at each leaf."""
    subspaces = children(space)
    if subspaces is None:
        return leaf(keys)
    built = {
        key: assemble(child, leaf, skip, (*keys, key))
        for key, child in subspaces.items()
        if (*keys, key) not in skip
    }
    return built if isinstance(space, spaces.Dict) else tuple(built.values())


def with_node(space: Space, keys: Keys, node: Space) -> Space:
    """Return a copy of the space with `node` at `keys`."""
    subspaces = children(space)
    if subspaces is None or not keys:
        return node
    subspaces[keys[0]] = with_node(subspaces[keys[0]], keys[1:], node)
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(subspaces.items()))
    return spaces.Tuple(list(subspaces.values()))


def storable(space: Space, ignored: Collection[Keys]) -> Space:
    """Return the space with an empty Dict for each ignored node that `to_json` would refuse."""
    for keys in ignored:
        try:
            to_json(pick(space, keys, "obs"))
        except SpaceError:
            space = with_node(space, keys, spaces.Dict())
    return space


def pick(value: Any, keys: Keys, root: str) -> Any:
    """Return the node of `value` at `keys`. `root` is what an error calls `value`."""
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
    """Name a node as the user would write it, such as `obs["board"][2, 0]`."""
    text = root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in keys)
    if index:
        text += f"[{', '.join(str(int(i)) for i in index)}]"
    return text


def dotted(keys: Keys) -> str:
    """Name a node as a setting would, such as "obs.board.2"."""
    return ".".join(map(str, keys))


def describe(value: Any) -> str:
    """Say in a few words what a value is, for an error message."""
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def as_numpy(value: Any) -> Any:
    """Return another library's array as NumPy's, and anything else as it is.

    Indexing a JAX array or a tensor takes many times as long as converting it whole.
    """
    if type(value) is np.ndarray or not hasattr(value, "__dlpack__"):
        return value
    try:
        return value.numpy(force=True) if hasattr(value, "requires_grad") else np.asarray(value)
    except TypeError:  # NumPy lacks its dtype, and whoever reads it says so.
        return value


def numeric(value: Any) -> np.ndarray | None:
    """Return `value` as an array of real numbers, or None if it is anything else."""
    try:
        array = np.asarray(as_numpy(value))
        if array.dtype == object:
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _odd_entry(value: Any) -> str:
    """Return words for a list's first entry that is not numeric, if it has one."""
    entries = value if isinstance(value, list | tuple) else ()
    for index, entry in enumerate(entries):
        if numeric(entry) is None:
            return f" with {describe(entry)} at index {index}"
    return ""


def shaped(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return `value` as a numeric array of `shape`. A lone number fits any shape of size 1."""
    array = numeric(value)
    if array is None:
        raise SpaceError(
            f"{name} is {describe(value)}{_odd_entry(value)}, where its space has numbers of "
            f"shape {shape}. Give a value that fits the space."
        )
    if array.shape != shape and not array.size == 1 == np.prod(shape):
        raise SpaceError(
            f"{name} has shape {array.shape}, but its space has shape {shape}. "
            "Correct the value or the space."
        )
    return array.reshape(shape)


def integer_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and greatest value of each element of an integer leaf, flattened."""
    if isinstance(space, spaces.Discrete):
        low = int(space.start)
        high = low + int(space.n) - 1
        return np.array([low]), np.array([high])
    if isinstance(space, spaces.MultiDiscrete):
        start = space.start.astype(np.int64).ravel()
        return start, start + space.nvec.astype(np.int64).ravel() - 1
    if isinstance(space, spaces.MultiBinary):
        zeros = np.zeros(space.shape, np.int64).ravel()
        return zeros, zeros + 1
    return space.low.astype(np.int64).ravel(), space.high.astype(np.int64).ravel()


def plain(value: Any) -> Any:
    """Return `value` with NumPy's types and tuples replaced by those that JSON has."""
    if isinstance(value, Mapping):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def unstack(batch: Any, space: Space | None = None) -> list[Any]:
    """Turn dicts and tuples of arrays with a row each into a list of dicts and tuples.

    Values that make no array, such as sets and text, come as a tuple with one for each row. Only
    their `space` tells that from a batch of tuples.
    """
    if not isinstance(batch, Mapping | tuple):
        return list(as_numpy(batch))
    subspaces = {} if space is None else children(space)
    if subspaces is None and isinstance(batch, tuple) and getattr(space, "shape", None) is None:
        return list(batch)
    by_key = batch if isinstance(batch, Mapping) else dict(enumerate(batch))
    columns = [unstack(column, (subspaces or {}).get(key)) for key, column in by_key.items()]
    if isinstance(batch, tuple):
        return list(zip(*columns, strict=True))
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def info_row(infos: Mapping[str, Any], row: int) -> dict[str, Any]:
    """Take one environment's info out of a vector environment's. `_key` says who has `key`."""
    info: dict[str, Any] = {}
    for key, value in infos.items():
        present = infos.get(f"_{key}")
        is_marker = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_marker or (present is not None and not as_numpy(present)[row]):
            continue
        if isinstance(value, Mapping):
            info[key] = info_row(value, row)
        elif isinstance(value, tuple):
            info[key] = tuple(as_numpy(child)[row] for child in value)
        elif isinstance(value, list) or np.ndim(value):
            info[key] = as_numpy(value)[row]
        else:
            info[key] = value
    return info


def to_json(space: Space) -> dict[str, Any]:
    """Return the space as plain data. A Dict becomes a list of pairs, to keep its order."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[k, to_json(s)] for k, s in space.spaces.items()]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [to_json(s) for s in space.spaces]}
        case spaces.Sequence():
            stack = {"stack": True} if space.stack else {}
            return {"type": "Sequence", "space": to_json(space.feature_space), **stack}
        case spaces.Graph():
            present = [x for x in (space.node_space, space.edge_space) if x is not None]
            return {"type": "Graph", "spaces": [to_json(s) for s in present]}
        case Labels():
            return {"type": "Labels", "labels": list(space.labels)}
        case spaces.Discrete():
            return {
                "type": "Discrete",
                "n": int(space.n),
                "start": int(space.start),
                "dtype": str(space.dtype),
            }
        case spaces.MultiDiscrete():
            return {
                "type": "MultiDiscrete",
                "nvec": space.nvec.tolist(),
                "start": space.start.tolist(),
                "dtype": str(space.dtype),
            }
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Box():
            return {
                "type": "Box",
                "low": _bound_to_json(space.low),
                "high": _bound_to_json(space.high),
                "shape": list(space.shape),
                "dtype": str(space.dtype),
            }
    raise _unsupported("a space", space)


def from_json(data: Mapping[str, Any]) -> Space:
    """Rebuild a space from what `to_json` returned."""
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, from_json(child)) for key, child in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([from_json(child) for child in data["spaces"]])
        case "Sequence":
            return spaces.Sequence(from_json(data["space"]), stack=data.get("stack", False))
        case "Graph":
            node_space, *edge_space = map(from_json, data["spaces"])
            return spaces.Graph(node_space, edge_space[0] if edge_space else None)
        case "Labels":
            return Labels(data["labels"])
        case "Discrete":
            discrete: Space = spaces.Discrete(data["n"], start=data["start"])
            discrete.dtype = np.dtype(data["dtype"])  # Not an argument in Gymnasium 1.0.
            return discrete
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Box":
            low = _bound_from_json(data["low"], data["shape"], data["dtype"])
            high = _bound_from_json(data["high"], data["shape"], data["dtype"])
            return spaces.Box(low, high, tuple(data["shape"]), data["dtype"])
    raise ValueError(f"unknown kind of space {data['type']!r}")


def has_labels(data: Mapping[str, Any]) -> bool:
    """Return whether a space that `to_json` has described holds `Labels`, as format 1 cannot."""
    subspaces = [x[1] if data["type"] == "Dict" else x for x in data.get("spaces", ())]
    return data["type"] == "Labels" or any(map(has_labels, subspaces))


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """List a Box's bound, as one entry if all are equal. JSON has no infinity: it is spelt out."""
    flat = bound.ravel()
    values = flat[:1] if np.all(flat == flat[:1]) else flat
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def _bound_from_json(values: list[Any], shape: list[int], dtype: str) -> np.ndarray:
    return np.resize(np.array(values, object).astype(dtype), shape)


def _unsupported(name: str, space: object) -> SpaceError:
    return SpaceError(
        f"{name} is a {type(space).__module__}.{type(space).__name__}, which is not supported. "
        "Use Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, in any nesting of Dict "
        "and Tuple. An observation may also hold a Sequence or Graph of those, and ignore= drops "
        "any key of it."
    )
