"""`Dataset` and `Episode`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from gymnasium import Space

from maskrl.data import trees
from maskrl.data.table import StepTable
from maskrl.errors import DataError
from maskrl.spec.spaces import Keys, pick


@dataclass(frozen=True, eq=False, kw_only=True)
class Episode:
    """One agent's trajectory. The first four are arrays, or nested ones, with a row a step."""

    observations: Any
    """Without the mask."""
    actions: Any
    rewards: np.ndarray
    masks: Any
    """None if the log has none."""
    terminated: bool
    truncated: bool
    """Neither is set if the log stops before the episode does."""
    final_observation: Any
    """After the last action, without its mask. None if the log does not have it."""
    agent: Any = None
    policy: str | None = None

    def __len__(self) -> int:
        return len(self.rewards)


class Dataset(Sequence[Episode]):
    """Logged episodes, from `read_dataset`. Large columns stay on disk."""

    def __init__(
        self,
        tables: dict[str | None, StepTable],
        formats: list[str],
        problems: list[str],
        skipped: int,
        unused_columns: list[str],
    ) -> None:
        """A table's key is its policy's name, or None if there is one agent."""
        self._tables = tables
        self.format = ", ".join(formats)
        self.problems = problems
        """What was warned about."""
        self.skipped = skipped
        """The rows and lines that `skip_bad` left out."""
        self.unused_columns = unused_columns

    @property
    def steps(self) -> int:
        return sum(len(table.order.rows) for table in self._tables.values())

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.concatenate(
            [
                np.add.reduceat(table.rewards(table.order.rows), table.order.starts[:-1])
                for table in self._tables.values()
            ]
        )

    @property
    def observation_space(self) -> Space:
        return self._common("observation_space")

    @property
    def action_space(self) -> Space:
        return self._common("action_space")

    @property
    def inferred(self) -> bool:
        """Whether a space was read off the values. Fine-tuning may then widen it."""
        return any({"observation", "action"} & set(x.inferred) for x in self._tables.values())

    @property
    def by_policy(self) -> dict[str, "Dataset"]:
        """With several agents, each policy's episodes."""
        return {
            name: Dataset(
                {name: table}, [self.format], self.problems, self.skipped, self.unused_columns
            )
            for name, table in self._tables.items()
            if name is not None
        }

    def __len__(self) -> int:
        return sum(len(table.order.starts) - 1 for table in self._tables.values())

    def __iter__(self) -> Iterator[Episode]:
        for name, table in self._tables.items():
            for index in range(len(table.order.starts) - 1):
                yield _episode(table, index, name)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(chosen := range(len(self))[index], range):
            return [self[position] for position in chosen]
        for name, table in self._tables.items():
            if chosen < (count := len(table.order.starts) - 1):
                return _episode(table, chosen, name)
            chosen -= count
        raise AssertionError("the range has refused such an index")

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} episodes, {self.steps:,} steps, {self.format})"

    def _common(self, name: str) -> Any:
        first, *others = (getattr(table, name) for table in self._tables.values())
        if any(other != first for other in others):
            raise DataError(f"Its policies differ in their {name}. Ask data.by_policy[name].")
        return first


def _episode(table: StepTable, index: int, policy: str | None) -> Episode:
    columns = table.columns
    rows = table.order.rows[table.order.starts[index] : table.order.starts[index + 1]]
    last, masks = rows[-1], trees.take(columns.get("mask"), rows)

    def observed(role: str, which: Any) -> Any:
        obs = _typed(trees.take(columns[role], which), table.observation_space)
        if table.source.place == "tail" and masks is not None:
            return obs[..., : -masks.shape[-1]]
        return tuple(x for x in obs if x is not None) if isinstance(obs, tuple) else obs

    agent = int(columns["agent"][last])
    return Episode(
        observations=observed("obs", rows),
        actions=_typed(trees.take(columns["action"], rows), table.action_space),
        rewards=table.rewards(rows),
        masks=masks,
        terminated=bool(columns["terminated"][last]),
        truncated=bool(columns["truncated"][last]),
        final_observation=observed("next_obs", last) if columns["has_next"][last] else None,
        agent=None if policy is None or agent < 0 else table.agents[agent],
        policy=policy,
    )


def _typed(tree: Any, space: Space) -> Any:
    def leaf(keys: Keys, array: np.ndarray) -> np.ndarray:
        return array.astype(pick(space, keys, "").dtype, copy=False)

    return trees.rebuilt(tree, leaf)
