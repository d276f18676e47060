"""A varying number of candidates with features, of which the action picks by position."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import NonFiniteError, RuleError, SettingsError, SpaceError
from maskrl.spec import rules
from maskrl.spec.actions import ActionLeaf, ActionSpec
from maskrl.spec.spaces import Keys, children, dotted, label, numeric, pick, shaped


class Candidates:
    """The layout of a padded list of candidates, and of the action leaf that picks among them.

    The observation has `max_candidates` rows of features, and the mask says which are in use. In a
    row of features they come last, as a block of shape (max_candidates, features + 1) whose last
    column marks those in use. The others are zeroed, so padding cannot reach the networks.
    """

    def __init__(
        self, place: str, part: Any, observation_space: Space, actions: ActionSpec
    ) -> None:
        """`place` and `part` are the settings `candidates` and `candidates_part`."""
        self._actions = actions
        self.keys, box = _find_matrix(observation_space, place)
        self.name = label("obs", self.keys)
        self.max_candidates, self.features = box.shape
        self.width = self.max_candidates * (self.features + 1)

        self.leaf = self._picking_leaf(part)
        """The action leaf whose parts each pick a candidate."""
        first, end = self.leaf.parts.start, self.leaf.parts.stop
        self.extras = int(actions.sizes[first]) - self.max_candidates
        """The number of options after the candidates, such as "wait", which have no features."""
        self.mask_columns = slice(int(actions.offsets[first]), int(actions.offsets[end]))
        """Where that leaf's options are in the flat mask."""

    def count_in_space(self, observation_space: Space) -> int | None:
        """Return how many candidates of this kind the space has room for, if it has them."""
        box = dict(_matrices(observation_space)).get(self.keys)
        return box.shape[0] if box is not None and box.shape[1] == self.features else None

    def count_in_obs(self, obs: Any) -> int:
        """Return how many rows of candidates an observation has, or refuse what has no such rows.

        A mask is judged by this count, so a fault here must not be left for later.
        """
        value = pick(obs, self.keys, "obs")
        matrix = numeric(value)
        if matrix is not None and matrix.shape[:1] == (0,):
            raise SpaceError(f"{self.name} has no rows. Give one slot at least, masked as unused.")
        if matrix is not None and matrix.ndim == 2:
            return len(matrix)
        has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if matrix is None and has_rows:
            for index, row in enumerate(value):
                shaped(row, (self.features,), label("obs", self.keys, (index,)))
        return len(shaped(value, (self.max_candidates, self.features), self.name))

    def check_count(self, obs: Any) -> None:
        """Refuse an observation of a batch that has another number of rows than the first."""
        count = self.count_in_obs(obs)
        if count != self.max_candidates:
            raise SpaceError(
                f"{self.name} has {count} rows, and {self.max_candidates} in the first "
                "observation. Pad all to one length and mask the unused slots, or act one by one."
            )

    def write(self, obs: Any, flat_mask: np.ndarray, row: np.ndarray) -> None:
        """Copy an observation's candidates into the end of its row of features."""
        count = self.max_candidates
        values = shaped(pick(obs, self.keys, "obs"), (count, self.features), self.name)
        mask: Any = flat_mask[self.mask_columns]
        if len(mask) > count + self.extras:
            mask = mask.reshape(-1, count + self.extras).any(0)
        in_use = mask[:count].nonzero()[0]
        block = row[-self.width :].reshape(count, -1)
        block.fill(0)
        block[in_use, :-1] = values.take(in_use, 0)
        block[in_use, -1] = 1
        if not np.isfinite(block).all():
            index = tuple(np.argwhere(~np.isfinite(block))[0])
            raise NonFiniteError(
                f"the observation {label('obs', self.keys, index)} is {block[index]}. Look for a "
                "division by zero or an overflow where the environment computes it."
            )

    def resized_spaces(self, observation_space: Space, max_candidates: int) -> tuple[Space, Space]:
        """Return the observation and action spaces with room for another number of candidates."""
        leaf = self.leaf.space
        size = max_candidates + self.extras
        if isinstance(leaf, spaces.Discrete):
            resized_leaf: Space = spaces.Discrete(size, start=leaf.start)
        else:
            start = getattr(leaf, "start", None)
            resized_leaf = spaces.MultiDiscrete(np.full(leaf.shape, size), leaf.dtype, start=start)
        matrix = spaces.Box(-np.inf, np.inf, (max_candidates, self.features))
        return (
            _with_leaf(observation_space, self.keys, matrix),
            _with_leaf(self._actions.space, self.leaf.keys, resized_leaf),
        )

    def resized_rule(self, rule: rules.Rule, max_candidates: int) -> rules.Rule:
        """Return the rule for another number of candidates, which shifts the values after them.

        A ready rule marks the fields that hold such values: see `rules.ReadyRule`.
        """
        if not isinstance(rule, rules.ReadyRule):
            return rule
        if isinstance(rule, rules.Automaton) and self._picks_candidates(rule.part):
            raise RuleError(
                f"An Automaton fixes {self.name} at {self.max_candidates} slots. Give that many."
            )
        changes: dict[str, Any] = {}
        for field in fields(rule):
            value = getattr(rule, field.name)
            part_field = field.metadata.get(rules.VALUE_OF) or field.metadata.get(rules.VALUES_OF)
            if part_field is None or value is None:
                continue
            if not self._picks_candidates(getattr(rule, part_field)):
                continue
            if rules.VALUE_OF in field.metadata:
                changes[field.name] = self._shifted(value, max_candidates)
            else:
                values = rules.as_values(value)
                changes[field.name] = [self._shifted(x, max_candidates) for x in values]
        return replace(rule, **changes) if changes else rule

    def resized_fallback(self, on_empty_mask: Any, resized: ActionSpec) -> Any:
        """Return `on_empty_mask` for a resized action space.

        In a fallback action, an extra option keeps its meaning, and a candidate for which there is
        no room becomes the last one.
        """
        if isinstance(on_empty_mask, str):
            return on_empty_mask
        discrete, continuous = self._actions.encode(on_empty_mask)
        parts = self.leaf.parts
        options = discrete[parts]
        growth = (resized.sizes - self._actions.sizes)[parts]
        last_candidate = self.max_candidates + growth - 1
        is_extra = options >= self.max_candidates
        discrete[parts] = np.where(is_extra, options + growth, np.minimum(options, last_candidate))
        return resized.decode(discrete[None], continuous[None])[0]

    def _picking_leaf(self, part: Any) -> ActionLeaf:
        """Return the one discrete leaf, among those named, with an option for each candidate."""
        actions = self._actions
        named = actions.space_order if part is None else actions.find(part)
        leaves = [leaf for leaf in actions.leaves if leaf.is_discrete and leaf.parts.start in named]
        if len(leaves) == 1 and not isinstance(leaves[0].space, spaces.Box):
            sizes = set(actions.sizes[leaves[0].parts].tolist())
            if len(sizes) == 1 and min(sizes) >= self.max_candidates:
                return leaves[0]
        raise SettingsError(
            f"{self.name} has {self.max_candidates} slots, so the action needs one Discrete or "
            f"MultiDiscrete part with at least that many values. It is {actions.space}. If it "
            "has several discrete parts, name the one with candidates_part."
        )

    def _picks_candidates(self, name: rules.PartName | None) -> bool:
        """Return whether any part under this name picks a candidate. None names every part."""
        first, end = self.leaf.parts.start, self.leaf.parts.stop
        return name is None or any(first <= part < end for part in self._actions.find(name))

    def _shifted(self, value: int, max_candidates: int) -> int:
        """Return a value for another number of candidates. Only an extra option's changes."""
        option = value - self._actions.starts[self.leaf.parts.start]
        if option < self.max_candidates:
            return int(value)
        return int(value) + max_candidates - self.max_candidates


def _matrices(space: Space, keys: Keys = ()) -> Iterator[tuple[Keys, spaces.Box]]:
    """Yield every Box with two axes, with its keys."""
    if isinstance(space, spaces.Box) and len(space.shape) == 2:
        yield keys, space
    for key, child in (children(space) or {}).items():
        yield from _matrices(child, (*keys, key))


def _find_matrix(observation_space: Space, place: str) -> tuple[Keys, spaces.Box]:
    """Return the keys and the Box that a place such as "obs.items" names."""
    by_place = {dotted(("obs", *keys)): (keys, box) for keys, box in _matrices(observation_space)}
    if place not in by_place:
        available = f"Those are: {list(by_place)}." if by_place else "It has none."
        raise SettingsError(
            f"candidates={place!r} must name a Box of shape (slots, features) in the "
            f"observation. {available} Pad a list to a fixed length, and mask the unused slots."
        )
    return by_place[place]


def _with_leaf(space: Space, keys: Keys, leaf: Space) -> Space:
    """Return a copy of the space with `leaf` at `keys`."""
    subspaces = children(space)
    if subspaces is None or not keys:
        return leaf
    subspaces[keys[0]] = _with_leaf(subspaces[keys[0]], keys[1:], leaf)
    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(subspaces.items()))
    return spaces.Tuple(list(subspaces.values()))
