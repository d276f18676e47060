"""The public view of a log that has been read: a `Dataset` of `Episode`s."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from gymnasium import Space

from maskrl.data import trees
from maskrl.data.table import StepTable, as_logged
from maskrl.data.trees import Tree
from maskrl.errors import DataError


@dataclass(frozen=True, eq=False, kw_only=True)
class Episode:
    """One agent's logged episode, as a `Dataset` gives it. Its `len` is its number of steps.

    `observations`, `actions`, `rewards` and `masks` are arrays with a row for each step, or dicts
    and tuples of such arrays.
    """

    observations: Any
    """The observations, without their masks."""
    actions: Any
    """The actions that were taken."""
    rewards: np.ndarray
    """The reward for each action. They are zeros if the log has none."""
    masks: Any
    """The action masks, or None if the log has none."""
    terminated: bool
    """Whether the episode reached a terminal state."""
    truncated: bool
    """Whether the episode was truncated. Neither this nor `terminated` is set if the log stops
    before the episode does."""
    final_observation: Any
    """The observation after the last action, without its mask. None if the log lacks it."""
    agent: Any = None
    """The agent's id, in a log of several agents."""
    policy: str | None = None
    """The name of the policy that the agent followed, in a log of several agents."""

    def __len__(self) -> int:
        return len(self.rewards)


class Dataset(Sequence[Episode]):
    """A sequence of logged `Episode`s, as `read_dataset` returns it.

    `BC`, `MARWIL`, `CQL` and `estimate` take one in place of a path, so a log need be read only
    once. Large columns stay on disk.
    """

    def __init__(
        self,
        tables: dict[str | None, StepTable],
        formats: list[str],
        problems: list[str],
        skipped: int,
        unused_columns: list[str],
    ) -> None:
        self._tables = tables
        """Each policy's steps under its name, or under None if there is one agent."""
        self.format = ", ".join(formats)
        """The names of the formats that were recognised, such as "CSV"."""
        self.problems = problems
        """The warnings that reading gave."""
        self.skipped = skipped
        """The number of rows and lines that `skip_bad` left out."""
        self.unused_columns = unused_columns
        """The names of the log's columns that were given no role."""

    @property
    def steps(self) -> int:
        """The number of steps in all episodes."""
        return sum(len(table.order.rows) for table in self._tables.values())

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.concatenate([table.returns for table in self._tables.values()])

    @property
    def observation_space(self) -> Space:
        """The declared or inferred observation space. If policies differ in it, use `by_policy`."""
        return self._shared_space("observation_space")

    @property
    def action_space(self) -> Space:
        """The declared or inferred action space. If policies differ in it, use `by_policy`."""
        return self._shared_space("action_space")

    @property
    def inferred(self) -> bool:
        """Whether a space was inferred from the logged values. Fine-tuning may then widen it."""
        return any(table.inferred_spaces for table in self._tables.values())

    @property
    def by_policy(self) -> dict[str, "Dataset"]:
        """A `Dataset` for each policy's name. It is empty for a log of one agent."""
        return {
            policy: Dataset(
                tables={policy: table},
                formats=[self.format],
                problems=self.problems,
                skipped=self.skipped,
                unused_columns=self.unused_columns,
            )
            for policy, table in self._tables.items()
            if policy is not None
        }

    def __len__(self) -> int:
        return sum(table.episode_count for table in self._tables.values())

    def __iter__(self) -> Iterator[Episode]:
        for policy, table in self._tables.items():
            for index in range(table.episode_count):
                yield _episode(table, index, policy)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[position] for position in chosen]
        for policy, table in self._tables.items():
            if chosen < table.episode_count:
                return _episode(table, chosen, policy)
            chosen -= table.episode_count
        raise AssertionError("the range has refused such an index")

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} episodes, {self.steps:,} steps, {self.format})"

    def _shared_space(self, name: str) -> Space:
        first, *others = (getattr(table, name) for table in self._tables.values())
        if any(other != first for other in others):
            raise DataError(f"Its policies differ in their {name}. Ask data.by_policy[name].")
        return first


def _episode(table: StepTable, index: int, policy: str | None) -> Episode:
    """Gather one episode's rows from a table."""
    columns = table.columns
    rows = table.order.rows_of(index)
    last_row = rows[-1]
    masks = trees.take(columns.get("mask"), rows)

    def without_mask(obs: Tree) -> Tree:
        obs = table.with_sets(as_logged(obs, table.observation_space))
        if table.source.place == "tail" and masks is not None:
            return obs[..., : -masks.shape[-1]]
        if type(obs) is tuple:  # A mask that was taken out has left a None.
            return tuple(x for x in obs if x is not None)
        return obs

    final_observation = None
    if columns["has_next"][last_row]:
        final_observation = without_mask(trees.take(columns["next_obs"], last_row))
    agent_index = int(columns["agent"][last_row])
    return Episode(
        observations=without_mask(trees.take(columns["obs"], rows)),
        actions=as_logged(trees.take(columns["action"], rows), table.action_space),
        rewards=table.rewards(rows),
        masks=masks,
        terminated=bool(columns["terminated"][last_row]),
        truncated=bool(columns["truncated"][last_row]),
        final_observation=final_observation,
        agent=None if policy is None or agent_index < 0 else table.agents[agent_index],
        policy=policy,
    )
