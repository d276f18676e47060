"""A varying number of candidates with features, of which the action picks by position."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import NonFiniteError, RuleError, SettingsError, SpaceError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.spaces import Keys, children, label, numeric, pick, shaped


class Candidates:
    """The observation has a row of features for each slot, and the mask says which slots count.

    They follow the other features as a block of shape (slots, features + 1), whose last column
    marks the slots in use. The others are zeroed, so padding cannot reach the networks.
    """

    def __init__(
        self, place: str, part: Any, observation_space: Space, actions: ActionSpec
    ) -> None:
        found = {".".join(map(str, ("obs", *x[0]))): x for x in _tables(observation_space)}
        if place not in found:
            raise SettingsError(
                f"candidates={place!r} must name a Box of shape (slots, features) in the "
                f"observation. {f'Those are: {list(found)}.' if found else 'It has none.'} "
                "Pad a list to a fixed length, and mask the unused slots."
            )
        self.keys, box = found[place]
        self.name = label("obs", self.keys)
        self.max_candidates, self.features = box.shape
        self.width = self.max_candidates * (self.features + 1)

        named = actions.space_order if part is None else actions.find(part)
        discrete_leaves = [x for x in actions.leaves if x.is_discrete and x.parts.start in named]
        sizes = (
            set(actions.sizes[discrete_leaves[0].parts].tolist())
            if len(discrete_leaves) == 1
            else set()
        )
        if (
            len(sizes) != 1
            or min(sizes) < self.max_candidates
            or isinstance(discrete_leaves[0].space, spaces.Box)
        ):
            raise SettingsError(
                f"{self.name} has {self.max_candidates} slots, so the action needs one Discrete or "
                f"MultiDiscrete part with at least that many values. It is {actions.space}. If it "
                "has several discrete parts, name the one with candidates_part."
            )
        self.leaf, self._actions = discrete_leaves[0], actions
        self.extras = sizes.pop() - self.max_candidates
        """Values after the slots, such as "wait", which have no features."""
        self._columns = slice(*actions.offsets[[self.leaf.parts.start, self.leaf.parts.stop]])

    def count_in_space(self, observation_space: Space) -> int | None:
        """How many candidates of this kind the space has room for, if it has them."""
        box = dict(_tables(observation_space)).get(self.keys)
        return box.shape[0] if box is not None and box.shape[1] == self.features else None

    def count_in_obs(self, obs: Any) -> int:
        table = numeric(pick(obs, self.keys, "obs"))
        if table is not None and table.shape[:1] == (0,):
            raise SpaceError(f"{self.name} has no rows. Give one slot at least, masked as unused.")
        return len(table) if table is not None and table.ndim == 2 else self.max_candidates

    def write(self, obs: Any, flat_mask: np.ndarray, row: np.ndarray) -> None:
        values = shaped(
            pick(obs, self.keys, "obs"), (self.max_candidates, self.features), self.name
        )
        used = (
            flat_mask[self._columns]
            .reshape(-1, self.max_candidates + self.extras)[:, : self.max_candidates]
            .any(0)
        )
        block = row[-self.width :].reshape(self.max_candidates, -1)
        block[:, :-1], block[:, -1] = values, 1
        block[~used] = 0
        if not np.isfinite(block).all():
            index = tuple(np.argwhere(~np.isfinite(block))[0])
            raise NonFiniteError(
                f"the observation {label('obs', self.keys, index)} is {block[index]}. Look for a "
                "division by zero or an overflow where the environment computes it."
            )

    def resized(self, observation_space: Space, max_candidates: int) -> tuple[Space, Space]:
        """Both spaces with room for another number of candidates."""
        action_space = self._actions.space
        leaf, size = self.leaf.space, max_candidates + self.extras
        if isinstance(leaf, spaces.Discrete):
            choice: Space = spaces.Discrete(size, start=leaf.start)
        else:
            choice = spaces.MultiDiscrete(
                np.full(leaf.shape, size), leaf.dtype, start=getattr(leaf, "start", None)
            )
        table = spaces.Box(-np.inf, np.inf, (max_candidates, self.features))
        return _with(observation_space, self.keys, table), _with(
            action_space, self.leaf.keys, choice
        )

    def moved_rule(self, rule: rules.Rule, max_candidates: int) -> rules.Rule:
        """The rule for another number of slots, which the values after them move with."""
        if isinstance(rule, rules.OnlyIf) and self._covers(rule.when):
            return replace(rule, equals=[self._moved(x, max_candidates) for x in rule._values])
        if isinstance(rule, rules.EndToken) and self._covers(rule.part):
            pad = None if rule.pad is None else self._moved(rule.pad, max_candidates)
            return replace(rule, token=self._moved(rule.token, max_candidates), pad=pad)
        if isinstance(rule, rules.Automaton) and self._covers(rule.part):
            raise RuleError(
                f"An Automaton fixes {self.name} at {self.max_candidates} slots. Give that many."
            )
        return rule

    def moved_fallback(self, on_empty_mask: Any, resized: ActionSpec) -> Any:
        if isinstance(on_empty_mask, str):
            return on_empty_mask
        discrete, continuous = self._actions.encode(on_empty_mask)
        picks, growth = (
            discrete[self.leaf.parts],
            (resized.sizes - self._actions.sizes)[self.leaf.parts],
        )
        picks[:] = np.where(
            picks >= self.max_candidates,
            picks + growth,
            np.minimum(picks, self.max_candidates + growth - 1),
        )
        return resized.decode(discrete[None], continuous[None])[0]

    def _covers(self, name: rules.PartName | None) -> bool:
        first, end = self.leaf.parts.start, self.leaf.parts.stop
        return name is None or any(first <= part < end for part in self._actions.find(name))

    def _moved(self, value: int, max_candidates: int) -> int:
        is_extra = value - self._actions.starts[self.leaf.parts.start] >= self.max_candidates
        return int(value + is_extra * (max_candidates - self.max_candidates))


def _tables(space: Space, keys: Keys = ()) -> Iterator[tuple[Keys, spaces.Box]]:
    if isinstance(space, spaces.Box) and len(space.shape) == 2:
        yield keys, space
    for key, child in (children(space) or {}).items():
        yield from _tables(child, (*keys, key))


def _with(space: Space, keys: Keys, leaf: Space) -> Space:
    below = children(space)
    if below is None or not keys:
        return leaf
    below[keys[0]] = _with(below[keys[0]], keys[1:], leaf)
    is_dict = isinstance(space, spaces.Dict)
    return spaces.Dict(list(below.items())) if is_dict else spaces.Tuple(list(below.values()))
