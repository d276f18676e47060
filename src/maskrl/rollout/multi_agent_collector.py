"""The training environments of several agents, and who plays in each episode."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import AgentID, MultiAgentAdapter
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.multi_agent.group import AgentGroup
from maskrl.envs.multi_agent.runner import MultiAgentEnvRunner, MultiAgentEpisodeResult
from maskrl.envs.ownership import take_over
from maskrl.envs.reader import Slot
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.collector import Running
from maskrl.rollout.ledger import Ledger
from maskrl.rollout.players import ActFn, act_fn_for
from maskrl.rollout.rollout import Rollout
from maskrl.spec.spec import PolicySpec

LEAST_STEPS = 32
"""Of each copy in a rollout of the default size, so that advantages can look ahead."""
_MOST_BYSTANDERS = 16
"""A rollout ends once all decisions are this many times its size, though learners made few."""


@dataclass(eq=False)
class Rival:
    """Earlier copies of the policies that learn, which play a share of the episodes."""

    policies: Mapping[str, Policy]
    groups: dict[str, AgentGroup] = field(default_factory=dict)

    @classmethod
    def of(cls, team: Team, names: Iterable[str]) -> "Rival":
        return cls({name: copy.deepcopy(team[name]) for name in names})


class Matchup(NamedTuple):
    """The current policies play for the `learning` agents, and the rival for all others."""

    rival: Rival
    learning: frozenset[AgentID]


class Played(NamedTuple):
    rollouts: dict[str, Rollout]
    results: list[Any]
    """A `MultiAgentEpisodeResult` for each episode that ended, or with one agent an `Ending`."""
    decisions: int


class _Seated(AgentGroup):
    player: ActFn | None = None
    """None for a policy that learns."""


class TeamCollector(Running):
    """`enlist` gives the spec for a policy's name when its first agent appears, and sees to it
    that the team has that member."""

    def __init__(
        self,
        env_set: EnvSet,
        team: Team,
        enlist: Callable[[str, FirstReset], PolicySpec],
        callbacks: Callbacks,
        seed: np.random.SeedSequence,
        global_state: GlobalState | None,
    ) -> None:
        super().__init__(env_set, seed)
        self._team, self._enlist, self._global_state = team, enlist, global_state
        self._groups: dict[str, _Seated] = {}
        self._ledgers: dict[AgentGroup, Ledger] = {}
        self._rival: Rival | None = None
        self._rival_share = 0.0
        self._runner = MultiAgentEnvRunner(
            env_set.adapters(), self, self._seeds, callbacks, None, global_state
        )
        self._runner.training = True
        take_over(self._runner, env_set)

    def start(self, on_reset: Callable[[MultiAgentAdapter], None]) -> None:
        """`on_reset` sees the first environment after its first reset, before anyone is seated."""
        self._on_first_reset: Callable[[MultiAgentAdapter], None] | None = on_reset
        with self._randomness.in_force():
            self._runner.restart()
            self._seat_absent()
        self._left_as = self._fingerprint()

    def face(self, rival: Rival | None, share: float) -> None:
        """For the episodes that begin from now on."""
        self._rival, self._rival_share = rival, share

    def collect(self, steps: int | None, size: int, tick: Callable[[int], None]) -> Played:
        """This many steps of each copy, or else until the learners have made `size` decisions."""
        runner, rng = self._runner, self._rng
        results: list[MultiAgentEpisodeResult] = []
        taken = decisions = learnt = 0
        with self._stepping(runner, self._restart):
            for ledger in self._ledgers.values():
                ledger.begin()
            while not decisions or (
                taken < steps
                if steps
                else taken < LEAST_STEPS or (learnt < size and decisions < _MOST_BYSTANDERS * size)
            ):
                for group in runner.due:
                    decisions += len(group.slots)
                    if (player := self._player_of(group)) is not None:
                        group.play(player(group, group.decisions(), rng))
                    else:
                        learnt += len(group.slots)
                        group.play(self._ledger_of(group).decide(group, rng))
                results += runner.step()
                taken += 1
                tick(decisions)
            closed = {
                group.name: ledger.close(group, runner.pays_departed)
                for group, ledger in self._ledgers.items()
            }
        return Played({k: v for k, v in closed.items() if v is not None}, results, decisions)

    @property
    def copies(self) -> Sequence[Slot]:
        return self._runner.env_slots

    def matchup(self, adapter: MultiAgentAdapter) -> Matchup | None:
        if self._on_first_reset is not None:
            self._on_first_reset(adapter)
            self._on_first_reset = None
        if self._rival is None or self._rng.random() >= self._rival_share:
            return None
        slots = self._team._seats(adapter.possible_agents())
        return Matchup(self._rival, frozenset(slots[self._rng.integers(len(slots))]))

    def group_of(
        self, agent: AgentID, adapter: MultiAgentAdapter, matchup: Matchup | None
    ) -> AgentGroup:
        name = self._team._mapping.name_of(agent)
        if matchup is not None and agent not in matchup.learning and name in matchup.rival.policies:
            if name not in (groups := matchup.rival.groups):
                groups[name] = group = _Seated(name, lambda first_reset: self._team[name]._spec)
                group.player = act_fn_for(matchup.rival.policies[name], deterministic=False)
            return groups[name]
        if name not in self._groups:
            self._groups[name] = _Seated(name, partial(self._enlist, name))
        return self._groups[name]

    def _seat_absent(self) -> None:
        """Refuse now the agents that will not fit. A policy whose agents have not shown up yet
        is made from the look of one with the same spaces, if there is one."""
        adapter = self._runner.env_slots[0].adapter
        for agent in adapter.possible_agents():
            group, spaces = self.group_of(agent, adapter, None), adapter.spaces(agent)
            looks = [x.first_reset for x in self._groups.values() if x.first_reset is not None]
            for first_reset in looks:
                if (
                    not group.first_reset
                    and (first_reset.observation_space, first_reset.action_space) == spaces
                ):
                    group.bind(agent, first_reset)
            if group.first_reset:
                group.check(agent, adapter)

    def _player_of(self, group: AgentGroup) -> ActFn | None:
        assert isinstance(group, _Seated)
        if group.player is None and group.name in self._team._frozen:
            group.player = act_fn_for(self._team._members[group.name], False, group.name)
        return group.player

    def _ledger_of(self, group: AgentGroup) -> Ledger:
        if group not in self._ledgers:
            self._ledgers[group] = Ledger(self._team[group.name]._model, self._global_state)
        return self._ledgers[group]

    def _restart(self) -> None:
        self._ledgers.clear()
        self._runner.restart()
