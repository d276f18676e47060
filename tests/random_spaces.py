"""Seeded random nested spaces and masks, with legality worked out apart from the library."""

import itertools

import numpy as np
from gymnasium import spaces


def nest(rng, leaf, depth=2):
    kind = rng.integers(4) if depth else 3
    if kind >= 2:
        return leaf(rng)
    below = [nest(rng, leaf, depth - 1) for _ in range(rng.integers(1, 4))]
    if kind == 0:
        return spaces.Tuple(below)
    return spaces.Dict(list(zip(map(str, rng.permutation(list("xyz"))), below, strict=False)))


def discrete_leaf(rng, most=5):
    match rng.integers(4):
        case 0:
            return spaces.Discrete(rng.integers(1, most), start=rng.integers(-2, 3))
        case 1:
            return spaces.MultiDiscrete(rng.integers(1, most, 2), start=rng.integers(-2, 3, 2))
        case 2:
            return spaces.MultiBinary(int(rng.integers(1, 3)))
    low = int(rng.integers(-2, 2))
    return spaces.Box(low, low + int(rng.integers(most - 1)), (int(rng.integers(1, 3)),), np.int32)


def action_leaf(rng):
    if rng.random() < 0.25:
        low, high = [(-1, 1), (0, 10), (-np.inf, np.inf), (2, np.inf)][rng.integers(4)]
        return spaces.Box(low, high, [(), (2,), (1, 2)][rng.integers(3)], np.float32)
    return discrete_leaf(rng, most=int(rng.choice([5, 40, 300])))


def observation_leaf(rng):
    if rng.random() < 0.5:
        return discrete_leaf(rng)
    if rng.random() < 0.1:
        return spaces.Box(0, 255, (9, 8, 2), np.uint8)
    return spaces.Box(-5, 5, [(), (3,), (2, 2)][rng.integers(3)], np.float64)


def subspaces(space):
    return space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))


def is_nested(space):
    return isinstance(space, spaces.Dict | spaces.Tuple)


def rebuild(space, by_key):
    return by_key if isinstance(space, spaces.Dict) else tuple(by_key.values())


def options(leaf):
    """The values that each element of a leaf can take; None if it is continuous."""
    if isinstance(leaf, spaces.Discrete):
        return [np.arange(leaf.n) + leaf.start]
    if isinstance(leaf, spaces.MultiDiscrete):
        return [np.arange(n) + start for n, start in zip(leaf.nvec, leaf.start, strict=True)]
    if isinstance(leaf, spaces.MultiBinary):
        return [np.arange(2)] * leaf.n
    if leaf.dtype.kind == "f":
        return None
    return [np.arange(low, high + 1) for low, high in zip(leaf.low, leaf.high, strict=True)]


def random_mask(rng, space, share):
    """Shaped like the space: an array for a Discrete, a tuple of arrays for other leaves."""
    if is_nested(space):
        return rebuild(space, {k: random_mask(rng, s, share) for k, s in subspaces(space).items()})
    if options(space) is None:
        return None
    masks = [(rng.random(len(values)) < share).astype(np.int8) for values in options(space)]
    for mask in masks:
        mask[rng.integers(len(mask))] = 1
    return masks[0] if isinstance(space, spaces.Discrete) else tuple(masks)


def is_legal(space, mask, action):
    if is_nested(space):
        return all(is_legal(s, mask[key], action[key]) for key, s in subspaces(space).items())
    if mask is None:
        return True
    masks = [mask] if isinstance(space, spaces.Discrete) else mask
    parts = zip(np.ravel(action), options(space), masks, strict=True)
    return all(value in values[flags == 1] for value, values, flags in parts)


def every_action(space):
    if is_nested(space):
        below = subspaces(space)
        products = itertools.product(*map(every_action, below.values()))
        return [rebuild(space, dict(zip(below, values, strict=True))) for values in products]
    products = itertools.product(*options(space))
    return [x[0] if isinstance(space, spaces.Discrete) else np.array(x) for x in products]


def count_actions(space):
    if is_nested(space):
        return np.prod([count_actions(s) for s in subspaces(space).values()], dtype=float)
    return np.prod([len(values) for values in options(space)], dtype=float)
