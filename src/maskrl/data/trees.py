"""Columns as trees: an array with a row for each step, or dicts and tuples of such."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from maskrl.spec.spaces import Keys

Tree = Any
"""An array, a dict or tuple of trees, or None where there is nothing."""


def branches(tree: Tree) -> dict[Any, Tree] | None:
    """Return the children of a dict or tuple by key or position, or None for a leaf."""
    if isinstance(tree, tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, dict) else None


def arrays_of(tree: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, np.ndarray]]:
    """Yield each array with the keys that lead to it."""
    children = branches(tree)
    if children is not None:
        for key, child in children.items():
            yield from arrays_of(child, (*keys, key))
    elif tree is not None:
        yield keys, tree


def row_shapes(tree: Tree) -> dict[Keys, tuple[int, ...]]:
    """Return the shape of a row of each array."""
    return {keys: array.shape[1:] for keys, array in arrays_of(tree)}


def has_empty_leaf(tree: Tree) -> bool:
    """Return whether some leaf is None."""
    children = branches(tree)
    if children is None:
        return tree is None
    return any(map(has_empty_leaf, children.values()))


def map_arrays(tree: Tree, leaf: Callable[[Keys, Any], Any], keys: Keys = ()) -> Tree:
    """Return the same nesting, with `leaf(keys, array)` for each array."""
    children = branches(tree)
    if children is None:
        return None if tree is None else leaf(keys, tree)
    built = {key: map_arrays(child, leaf, (*keys, key)) for key, child in children.items()}
    return tuple(built.values()) if isinstance(tree, tuple) else built


def take(tree: Tree, rows: Any) -> Tree:
    """Index every array with `rows`."""
    return map_arrays(tree, lambda keys, array: array[rows])


def find(tree: Tree, keys: Keys) -> Tree:
    """Return the node at these keys, or None if there is none."""
    for key in keys:
        children = branches(tree) or {}
        tree = children.get(key, children.get(str(key)))
    return tree


def with_node(tree: Tree, keys: Keys, node: Tree) -> Tree:
    """Return a copy with `node` at these keys. None removes a dict's entry, or blanks a tuple's."""
    if not keys:
        return node
    children = dict(branches(tree) or {})
    children[keys[0]] = with_node(children.get(keys[0]), keys[1:], node)
    if isinstance(tree, tuple):
        return tuple(children.values())
    return {key: child for key, child in children.items() if child is not None}


def stack_if_alike(children: tuple[Tree, ...]) -> Tree:
    """Stack arrays of one shape along a new second axis. Other children stay a tuple."""
    if all(isinstance(x, np.ndarray) and x.shape == children[0].shape for x in children):
        return np.stack(children, 1)
    return children


def by_row(array: np.ndarray) -> np.ndarray:
    """Reshape to (rows, everything else)."""
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def dotted(root: str, keys: Keys) -> str:
    """Name a node as a column, such as "obs.board.0"."""
    return ".".join(map(str, (root, *keys)))
