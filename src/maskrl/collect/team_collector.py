"""The training environments of several agents, and who plays in each episode."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskrl.collect.callbacks import Callbacks
from maskrl.collect.collector import Running
from maskrl.collect.ledger import Ledger
from maskrl.collect.players import Player, player_for
from maskrl.collect.rollout import Rollout
from maskrl.envs.detection import FirstLook
from maskrl.envs.games import Agent, Game
from maskrl.envs.opening import Opened
from maskrl.envs.overview import Overview
from maskrl.envs.reader import Seat
from maskrl.envs.side import Side
from maskrl.envs.streams import take_over
from maskrl.envs.team_stream import Result, TeamStream
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.spec.spec import Spec

LEAST_STEPS = 32
"""Of each copy in a rollout of the default size, so that advantages can look ahead."""
_MOST_BYSTANDERS = 16
"""A rollout ends once all decisions are this many times its size, though learners made few."""


@dataclass(eq=False)
class Rival:
    """Earlier copies of the policies that learn, which play a share of the episodes."""

    policies: Mapping[str, Policy]
    sides: dict[str, Side] = field(default_factory=dict)

    @classmethod
    def of(cls, team: Team, names: Iterable[str]) -> "Rival":
        return cls({name: copy.deepcopy(team[name]) for name in names})


class Lineup(NamedTuple):
    """The current policies play for the `learning` agents, and the rival for all others."""

    rival: Rival
    learning: frozenset[Agent]


class Played(NamedTuple):
    rollouts: dict[str, Rollout]
    results: list[Any]
    """A `Result` for each episode that ended, or with one agent an `Ending`."""
    decisions: int


class _Seated(Side):
    player: Player | None = None
    """None for a policy that learns."""


class TeamCollector(Running):
    """`enlist` gives the spec for a policy's name when its first agent appears, and sees to it
    that the team has that member."""

    def __init__(
        self,
        opened: Opened,
        team: Team,
        enlist: Callable[[str, FirstLook], Spec],
        callbacks: Callbacks,
        seed: np.random.SeedSequence,
        overview: Overview | None,
    ) -> None:
        super().__init__(opened, seed)
        self._team, self._enlist, self._overview = team, enlist, overview
        self._sides: dict[str, _Seated] = {}
        self._ledgers: dict[Side, Ledger] = {}
        self._rival: Rival | None = None
        self._rival_share = 0.0
        self._stream = TeamStream(opened.games(), self, self._seeds, callbacks, None, overview)
        self._stream.training = True
        take_over(self._stream, opened)

    def start(self, on_reset: Callable[[Game], None]) -> None:
        """`on_reset` sees the first environment after its first reset, before anyone is seated."""
        self._on_first_reset: Callable[[Game], None] | None = on_reset
        with self._randomness.in_force():
            self._stream.restart()
            self._seat_absent()
        self._left_as = self._fingerprint()

    def face(self, rival: Rival | None, share: float) -> None:
        """For the episodes that begin from now on."""
        self._rival, self._rival_share = rival, share

    def collect(self, steps: int | None, size: int, tick: Callable[[int], None]) -> Played:
        """This many steps of each copy, or else until the learners have made `size` decisions."""
        stream, rng = self._stream, self._rng
        results: list[Result] = []
        taken = decisions = learnt = 0
        with self._stepping(stream, self._restart):
            for ledger in self._ledgers.values():
                ledger.begin()
            while not decisions or (
                taken < steps
                if steps
                else taken < LEAST_STEPS or (learnt < size and decisions < _MOST_BYSTANDERS * size)
            ):
                for side in stream.due:
                    decisions += len(side.seats)
                    if (player := self._player_of(side)) is not None:
                        side.play(player(side, side.decisions(), rng))
                    else:
                        learnt += len(side.seats)
                        side.play(self._ledger_of(side).decide(side, rng))
                results += stream.step()
                taken += 1
                tick(decisions)
            closed = {
                side.name: ledger.close(side, stream.pays_departed)
                for side, ledger in self._ledgers.items()
            }
        return Played({k: v for k, v in closed.items() if v is not None}, results, decisions)

    @property
    def copies(self) -> Sequence[Seat]:
        return self._stream.tables

    def lineup(self, game: Game) -> Lineup | None:
        if self._on_first_reset is not None:
            self._on_first_reset(game)
            self._on_first_reset = None
        if self._rival is None or self._rng.random() >= self._rival_share:
            return None
        seats = self._team._seats(game.possible_agents())
        return Lineup(self._rival, frozenset(seats[self._rng.integers(len(seats))]))

    def side_of(self, agent: Agent, game: Game, lineup: Lineup | None) -> Side:
        name = self._team._roster.name_of(agent)
        if lineup is not None and agent not in lineup.learning and name in lineup.rival.policies:
            if name not in (sides := lineup.rival.sides):
                sides[name] = side = _Seated(name, lambda look: self._team[name]._spec)
                side.player = player_for(lineup.rival.policies[name], deterministic=False)
            return sides[name]
        if name not in self._sides:
            self._sides[name] = _Seated(name, partial(self._enlist, name))
        return self._sides[name]

    def _seat_absent(self) -> None:
        """Refuse now the agents that will not fit. A policy whose agents have not shown up yet
        is made from the look of one with the same spaces, if there is one."""
        game = self._stream.tables[0].game
        for agent in game.possible_agents():
            side, spaces = self.side_of(agent, game, None), game.spaces(agent)
            looks = [x.first_look for x in self._sides.values() if x.first_look is not None]
            for look in looks:
                if not side.first_look and (look.observation_space, look.action_space) == spaces:
                    side.bind(agent, look)
            if side.first_look:
                side.check(agent, game)

    def _player_of(self, side: Side) -> Player | None:
        assert isinstance(side, _Seated)
        if side.player is None and side.name in self._team._frozen:
            side.player = player_for(self._team._members[side.name], False, side.name)
        return side.player

    def _ledger_of(self, side: Side) -> Ledger:
        if side not in self._ledgers:
            self._ledgers[side] = Ledger(self._team[side.name]._model, self._overview)
        return self._ledgers[side]

    def _restart(self) -> None:
        self._ledgers.clear()
        self._stream.restart()
