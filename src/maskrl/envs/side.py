"""The agents that one player decides for, in all copies of an environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from maskrl.envs.detection import FirstLook
from maskrl.envs.games import UNSEEN, Agent, Game
from maskrl.envs.opening import holder_of, layers
from maskrl.envs.reader import Decisions, Reader, Seat
from maskrl.errors import MaskError, SpaceError
from maskrl.spec.arguments import accepts
from maskrl.spec.spaces import describe
from maskrl.spec.spec import Spec

_MOST_REMEMBERED = 100_000
"""Some environments never use an agent's id twice."""


@dataclass(slots=True, eq=False, kw_only=True)
class Table(Seat):
    """One copy of an environment with several agents."""

    game: Game
    seats: dict[Agent, "AgentSeat"] = field(default_factory=dict)
    """Each agent's latest seat in this episode."""
    returns: dict[Agent, float] = field(default_factory=dict)
    actions: dict[Agent, Any] = field(default_factory=dict)
    due: Mapping[Agent, Any] = field(default_factory=dict)
    lineup: Any = None
    """Who plays whom in this episode, in the terms of the stream's owner."""
    idle: int = 0
    overview: np.ndarray | None = None
    """What a central critic sees now."""


@dataclass(slots=True, eq=False, kw_only=True)
class AgentSeat(Seat):
    """One agent, from when it joins an episode until it leaves."""

    table: Table
    side: "Side"
    earned: float = 0.0
    """Since its latest decision."""
    former: "AgentSeat | None" = None
    """The id's previous seat, which takes its pay until this one decides."""
    has_left: bool = False
    is_over: bool = False
    """The whole episode has ended, so nothing more can be paid."""
    is_settled: bool = False
    """Its last decision has been handed to a learner."""
    is_cut: bool = False
    final: np.ndarray | None = None
    """The features to bootstrap from, if it was cut short and has any."""
    final_overview: np.ndarray | None = None

    @property
    def place(self) -> str:
        return f"agent {self.agent!r} in {self.table.place}"


class Side(Reader):
    """`seats` are those that are due. The spec is made when the first agent shows itself."""

    seats: list[AgentSeat]

    def __init__(self, name: str, make_spec: Callable[[FirstLook], Spec]) -> None:
        self.name, self._make_spec = name, make_spec
        self.seats = []
        self.first_look: FirstLook | None = None
        self._members: set[Agent] = set()
        self._first_member: Agent = None
        self._getters: dict[tuple[int, str], tuple[Any, bool]] = {}

    def admit(self, seat: AgentSeat, obs: Any, info: Any) -> None:
        """Refuse an agent whose spaces are not this side's."""
        if seat.agent in self._members:
            return
        if self.first_look is None:
            spaces, env = seat.table.game.spaces(seat.agent), seat.env
            look = FirstLook(
                *spaces,
                obs,
                info,
                find_layers=lambda: layers(env),
                has=lambda name: holder_of(env, name) is not None,
                attribute=partial(self._attribute_of, seat),
            )
            self.bind(seat.agent, look)
        self.check(seat.agent, seat.table.game)

    def bind(self, agent: Agent, look: FirstLook) -> None:
        self._bind(self._make_spec(look))
        self._make_room(16)
        self.first_look, self._first_member = look, agent

    def check(self, agent: Agent, game: Game) -> None:
        spec, spaces = self.spec, game.spaces(agent)
        if spaces[0] is not spec.observation_space or spaces[1] is not spec.actions.space:
            try:
                spec.check_fits(*spaces)
            except (SpaceError, MaskError) as error:
                raise SpaceError(
                    f"Agent {agent!r} has the spaces {spaces[0]} and {spaces[1]}, so it cannot "
                    f"share the policy {self.name!r} with {self._first_member!r}, which has "
                    f"{spec.observation_space} and {spec.actions.space}. Give it a policy of its "
                    "own in policies=."
                ) from error
        if len(self._members) > _MOST_REMEMBERED:
            self._members.clear()
        self._members.add(agent)

    def call(self, seat: AgentSeat, obs: Any, info: Any) -> None:
        """Make this seat due."""
        if (row := len(self.seats)) == len(self._reads):
            _, features, flags = self._all
            self._make_room(2 * row)
            self._all.features[:row], self._all.flags[:row] = features, flags
        self._observe(seat, obs, info, row)
        self.seats.append(seat)

    def excuse_waiting(self) -> None:
        """Those with no legal action are not due after all, unless a fallback is set for them."""
        count = len(self.seats)
        if not (count and isinstance(empty := self.spec.on_empty_mask, str) and empty == "error"):
            return
        _, features, flags = self._all
        if (waiting := self.spec.guard.waiting(flags[:count])).any():
            rows = np.flatnonzero(~waiting)
            features[: len(rows)], flags[: len(rows)] = features[rows], flags[rows]
            self.seats = [self.seats[row] for row in rows.tolist()]

    def decisions(self) -> Decisions:
        count, (seats, features, flags) = len(self.seats), self._all
        return Decisions(seats[:count], features[:count], flags[:count])

    def play(self, actions: list[Any]) -> None:
        """An action for each seat that is due, to be sent with the next step."""
        for seat, action in zip(self.seats, actions, strict=True):
            seat.table.actions[seat.agent] = action
            if seat.former is not None:
                seat.former.is_over, seat.former = True, None

    def cut_short(self, seat: AgentSeat, obs: Any, info: Any) -> None:
        seat.is_cut = True
        if obs is not UNSEEN:
            seat.final = self._final_features(seat, obs, info)

    def _attribute_of(self, seat: AgentSeat, name: str) -> Any:
        """A method may take the agent. Otherwise there is a dict by agent, or the mover's mask."""
        if (key := (seat.index, name)) not in self._getters:
            holder = holder_of(seat.env, name)
            getter = getattr(holder, name)
            self._getters[key] = holder, callable(getter) and accepts(getter, 1)
        holder, takes_agent = self._getters[key]
        value = getattr(holder, name)
        if takes_agent:
            return value(seat.agent)
        value = value() if callable(value) else value
        if isinstance(value, Mapping) and seat.agent in value:
            return value[seat.agent]
        if seat.table.game.takes_turns or len(seat.table.due) <= 1:
            return value
        raise MaskError(
            f"env.{name} gave {describe(value)}, and several agents are due. Give a dict by agent, "
            "or make it a method that takes the agent."
        )
