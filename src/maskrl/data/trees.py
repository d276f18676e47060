"""Columns as trees: an array with a row for each step, or dicts and tuples of such."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from maskrl.spec.spaces import Keys

Tree = Any


def branches(tree: Tree) -> dict[Any, Tree] | None:
    if isinstance(tree, tuple):
        return dict(enumerate(tree))
    return tree if isinstance(tree, dict) else None


def arrays_of(tree: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, np.ndarray]]:
    if (below := branches(tree)) is not None:
        for key, child in below.items():
            yield from arrays_of(child, (*keys, key))
    elif tree is not None:
        yield keys, tree


def rebuilt(tree: Tree, leaf: Callable[[Keys, Any], Any], keys: Keys = ()) -> Tree:
    """The same nesting, with `leaf(keys, array)` for each array."""
    if (below := branches(tree)) is None:
        return None if tree is None else leaf(keys, tree)
    built = {key: rebuilt(child, leaf, (*keys, key)) for key, child in below.items()}
    return tuple(built.values()) if isinstance(tree, tuple) else built


def take(tree: Tree, rows: Any) -> Tree:
    return rebuilt(tree, lambda keys, array: array[rows])


def find(tree: Tree, keys: Keys) -> Tree:
    """None if there is nothing at these keys."""
    for key in keys:
        below = branches(tree) or {}
        tree = below.get(key, below.get(str(key)))
    return tree


def with_node(tree: Tree, keys: Keys, node: Tree) -> Tree:
    """A copy with `node` at these keys. None takes out a dict's entry, or blanks a tuple's."""
    if not keys:
        return node
    below = dict(branches(tree) or {})
    below[keys[0]] = with_node(below.get(keys[0]), keys[1:], node)
    if isinstance(tree, tuple):
        return tuple(below.values())
    return {key: child for key, child in below.items() if child is not None}


def by_row(array: np.ndarray) -> np.ndarray:
    """(rows, everything else)."""
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def dotted(root: str, keys: Keys) -> str:
    return ".".join(map(str, (root, *keys)))
