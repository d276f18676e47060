"""Games between agents: the earlier policies that self-play meets, and noticing a zero-sum game."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from maskrl.errors import SettingsError
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.group import PolicyGroup
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import script_for
from maskrl.policy.team import Team
from maskrl.rollout.collector import EpisodeSummary, Opponent
from maskrl.spec.spaces import describe


class OpponentPool:
    """Earlier copies of the policies that learn, to draw opponents from.

    They are spread over the whole run, from the untrained policy on, so that the learner keeps
    meeting play that it has outgrown.
    """

    def __init__(
        self,
        group: PolicyGroup,
        size: int,
        every: int,
        rng: np.random.Generator,
        scripts: Sequence[Any] = (),
    ) -> None:
        """Keep at most `size` copies, and add one `every` so many steps. Scripts stay for good."""
        self._scripted = [Opponent({}, script) for script in scripts]
        self._group = group
        self._size = size
        self._every = every
        self._rng = rng
        self.opponents: list[Opponent] = []
        self.added_at: list[int] = []
        """The run's step count when each was added."""

    def draw(self, steps: int) -> Opponent:
        """Pick the opponent for the rollout that begins after this many steps.

        One plays all episodes that begin in a rollout, so that its agents share a forward pass.
        """
        self.add_if_due(steps)
        opponents = self.opponents + self._scripted
        return opponents[self._rng.integers(len(opponents))]

    def add_if_due(self, steps: int) -> None:
        if not self.added_at or steps // self._every > self.added_at[-1] // self._every:
            self.opponents.append(Opponent.copy_of(self._group, self._group.trainable()))
            self.added_at.append(steps)
        while len(self.opponents) > self._size:
            self._drop_most_crowded()

    def teams(self) -> dict[int, Team]:
        """Return the earlier copies as whole teams, by their step counts."""
        group = self._group
        return {
            steps: Team(PolicyGroup(group.members | dict(x.policies), group.mapping, group.frozen))
            for steps, x in zip(self.added_at, self.opponents, strict=True)
        }

    def to_checkpoint(self) -> tuple[dict[str, Any], StateDict]:
        arrays: StateDict = {}
        for age, opponent in enumerate(self.opponents):
            for index, policy in enumerate(opponent.policies.values()):
                arrays |= add_prefix(f"pool.{age}.{index}", policy._model.state_dict())
        names = [list(opponent.policies) for opponent in self.opponents]
        return {"steps": self.added_at, "names": names}, arrays

    def load_checkpoint(self, document: Mapping[str, Any], arrays: StateDict) -> None:
        self.added_at = document["steps"]
        for age, names in enumerate(document["names"]):
            still_learning = [name for name in names if name not in self._group.frozen]
            opponent = Opponent.copy_of(self._group, still_learning)
            for name, policy in opponent.policies.items():
                policy._model.load_state_dict(
                    strip_prefix(f"pool.{age}.{names.index(name)}", arrays)
                )
            self.opponents.append(opponent)

    def _drop_most_crowded(self) -> None:
        """Drop the opponent whose two neighbours are nearest to each other in time."""
        gaps = np.subtract(self.added_at[2:], self.added_at[:-2])
        index = 1 + int(gaps.argmin()) if len(gaps) else 0
        del self.opponents[index]
        del self.added_at[index]


class ZeroSumDetector:
    """A test of whether agents play against each other, so that their total return says nothing.

    A game counts as zero-sum once an episode is decided, if all so far have summed to nothing.
    """

    def __init__(self, has_several_agents: bool, is_zero_sum: bool) -> None:
        self.is_zero_sum = is_zero_sum
        self._may_be_zero_sum = has_several_agents

    def add(self, episodes: Sequence[EpisodeSummary]) -> None:
        if not self._may_be_zero_sum:
            return
        stakes = [sum(map(abs, episode.agent_returns)) for episode in episodes]
        totals = [abs(episode.total_reward) for episode in episodes]
        if any(total > 1e-6 * stake for total, stake in zip(totals, stakes, strict=True)):
            self._may_be_zero_sum = False
        elif any(stakes):
            self.is_zero_sum = True


def checked_pool_players(players: Any, self_play: bool) -> list[Any]:
    """Check `pool_players=`, which is one scripted player or a list of them."""
    if players is None:
        return []
    players = list(players) if isinstance(players, list | tuple) else [players]
    if players and not self_play:
        raise SettingsError("pool_players join the pool of self-play. Pass self_play=True too.")
    for player in players:
        if isinstance(player, Policy | Team | PathLike) or (
            isinstance(player, str) and player != "random"
        ):
            raise SettingsError(
                f'pool_players has {describe(player)}. Give controllers, a Search or "random". To '
                "train against a saved policy, give it a seat in frozen=."
            )
        script_for(player)  # Refuses what cannot play.
    return players
