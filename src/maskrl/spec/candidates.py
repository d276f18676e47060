"""One padded set of candidates that do not see each other, of which only the legal ones exist.

This is what `candidates="obs.KEY"` means when nothing else is declared. `spec/sets/` has the rest.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import NonFiniteError, SettingsError, SpaceError
from maskrl.spec.actions import ActionSpec
from maskrl.spec.picks import Pick, picking_parts
from maskrl.spec.spaces import Keys, children, dotted, label, numeric, pick, shaped, with_node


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
        self.keys, box = _find_matrix(observation_space, place)
        self.name = label("obs", self.keys)
        self.max_candidates, self.features = box.shape
        self.width = self.max_candidates * (self.features + 1)

        parts = picking_parts(actions, part)
        if parts is None or actions.sizes[parts.start] < self.max_candidates:
            raise SettingsError(
                f"{self.name} has {self.max_candidates} slots, so the action needs one Discrete or "
                f"MultiDiscrete part with at least that many values. It is {actions.space}. If it "
                "has several discrete parts, name the one with candidates_part."
            )
        self.extras = int(actions.sizes[parts.start]) - self.max_candidates
        """The number of options after the candidates, such as "wait", which have no features."""
        self.pick = Pick(parts, 0, self.name, self.max_candidates, self.extras)
        self.mask_columns = slice(*actions.offsets[[parts.start, parts.stop]].tolist())
        """Where the options of the parts that pick are in the flat mask."""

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

    def resized(self, observation_space: Space, max_candidates: int) -> Space:
        """Return the observation space with room for another number of candidates."""
        matrix = spaces.Box(-np.inf, np.inf, (max_candidates, self.features))
        return with_node(observation_space, self.keys, matrix)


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
