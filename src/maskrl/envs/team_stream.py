"""Copies of an environment with several agents, as a stream of decisions for each side."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.games import UNSEEN, Agent, Game, Turn
from maskrl.envs.overview import Overview
from maskrl.envs.reader import LONGEST_TRAIL, checked_reward, kept, seeded_reset
from maskrl.envs.side import AgentSeat, Side, Table
from maskrl.envs.stream import Watcher
from maskrl.errors import EmptyMaskError, EnvError, MaskRLError

MOST_IDLE = 10_000
"""After this many steps in a row in which nobody acts, an environment is taken to be stuck."""


class Director(Protocol):
    """Says who plays."""

    def lineup(self, game: Game) -> Any:
        """Called after each reset. The result is kept for that episode."""

    def side_of(self, agent: Agent, game: Game, lineup: Any) -> Side: ...


class Result(NamedTuple):
    """An episode that has ended."""

    seed: int | None
    length: int
    returns: dict[Agent, float]
    """Of all who were present at some time, whether or not they acted."""
    metrics: dict[str, float]
    lineup: Any
    truncated: bool


class TeamStream:
    """Call `restart`, then in turn `Side.play` for each of `due`, and `step`."""

    def __init__(
        self,
        games: list[Game],
        director: Director,
        seeds: Iterator[int],
        watcher: Watcher,
        max_steps: int | None = None,
        overview: Overview | None = None,
    ) -> None:
        self.tables = [Table(index, game.env, game=game) for index, game in enumerate(games)]
        self.training = self._warned = False
        self.pays_departed = False
        """Whether an agent has ever been paid after it left."""
        self._director, self._seeds, self._watcher = director, seeds, watcher
        self._max_steps, self._overview = max_steps, overview
        self._wants_steps = watcher.wants_steps
        self._called: dict[Side, None] = {}
        self._results: list[Result] = []
        for table in self.tables if overview is not None else ():
            assert overview is not None
            table.game.before_closing = partial(overview.update, table)

    @property
    def due(self) -> list[Side]:
        return [side for side in self._called if side.seats]

    def restart(self) -> None:
        """Abandon the running episodes and reset every environment."""
        self._dismiss()
        for table in self.tables:
            self._reset(table)
        self._excuse_waiting()

    def step(self) -> list[Result]:
        """Send the actions that the sides have given. Returns the episodes that ended."""
        self._dismiss()
        for table in self.tables:
            actions, table.actions = table.actions, {}
            if table.length < LONGEST_TRAIL:
                table.trail.append(kept(actions))
            table.steps += 1
            table.length += 1
            turn = self._step(table, actions)
            if table.length == self._max_steps and not turn.over:
                turn = turn._replace(over=True, truncated=True)
            self._apply(table, turn, actions)
            if turn.over:
                self._reset(table)
        self._excuse_waiting()
        results, self._results = self._results, []
        return results

    def _dismiss(self) -> None:
        for side in self._called:
            side.seats = []
        self._called = {}

    def _excuse_waiting(self) -> None:
        if not self.tables[0].game.takes_turns:
            for side in self._called:
                side.excuse_waiting()

    def _reset(self, table: Table) -> None:
        for _ in range(MOST_IDLE):  # A game of chance can be over before anyone moves.
            table.seats, table.returns, table.actions = {}, {}, {}
            result = seeded_reset(table, next(self._seeds))
            try:
                turn = table.game.after_reset(result)
            except MaskRLError as error:
                raise error._at(table.place) from None
            table.lineup = self._director.lineup(table.game)
            self._apply(table, turn, None)
            if not turn.over:
                return
        raise EnvError(
            f"{MOST_IDLE:,} episodes in a row were over at their reset. Make it leave an agent to "
            "move."
        )._at(table.place)

    def _step(self, table: Table, actions: dict[Agent, Any]) -> Turn:
        table.idle = 0 if actions else table.idle + 1
        if table.idle > MOST_IDLE:
            raise EmptyMaskError(
                f"no agent has had a legal action for {MOST_IDLE:,} steps, but the episode has not "
                "ended. End it there, or allow an action."
            )._at(table.place)
        try:
            return table.game.step(dict(actions))
        except MaskRLError as error:
            raise error._at(table.place) from None
        except Exception as error:
            waiting = [agent for agent in table.due if agent not in actions]
            if waiting and (isinstance(error, KeyError) or not actions):
                raise EmptyMaskError(
                    f"the mask of agent {waiting[0]!r} allows no action, so it was taken to be "
                    f"waiting and got none, but step raised {error!r}.\nEnd its episode there, "
                    "add an action that is always legal, or set on_empty_mask=<a fallback action>."
                )._at(table.place) from error
            error.add_note(f"maskrl: raised by step({actions!r}) in {table.place}.")
            raise

    def _apply(self, table: Table, turn: Turn, actions: dict[Agent, Any] | None) -> None:
        seats, infos = table.seats, turn.infos
        table.due = turn.due
        was_seen = table.game.takes_turns and not turn.due
        if self._overview is not None and (not turn.over or (_cuts_someone(turn) and not was_seen)):
            self._overview.update(table, turn)
        rewards = self._pay(table, turn)
        if self._wants_steps and actions is not None:
            total = sum(rewards.values())
            self._watcher.step(
                Step(action=actions, reward=total, rewards=rewards, **self._about(table, turn))
            )
        for agent, (terminated, obs) in turn.leaving.items():
            if agent in seats:
                self._leave(seats[agent], terminated, obs, infos.get(agent))
            elif obs is UNSEEN and agent not in table.returns:
                self._check_known(table, turn, agent, "an end flag")
        if turn.over:
            self._finish(table, turn)
            return
        for agent, obs in turn.due.items():
            seat, info = seats.get(agent), infos.get(agent)
            if seat is None or seat.has_left:
                seat = self._join(table, agent, obs, info)
            side = seat.side
            side.call(seat, obs, info)
            self._called[side] = None

    def _pay(self, table: Table, turn: Turn) -> dict[Agent, float]:
        seats, returns, paid = table.seats, table.returns, {}
        for agent, reward in turn.rewards.items():
            if type(reward) is not float or not -3e38 < reward < 3e38:
                try:
                    reward = checked_reward(reward)
                except MaskRLError as error:
                    raise error._at(f"agent {agent!r} in {table.place}") from None
            if (seat := seats.get(agent)) is not None:
                seat = seat.former or seat
                seat.earned += reward
                if seat.has_left and reward:
                    self._note_late_pay(seat)
            elif agent not in returns:
                self._check_known(table, turn, agent, "a reward")
            paid[agent] = reward
            returns[agent] = returns.get(agent, 0.0) + reward
        return paid

    def _note_late_pay(self, seat: AgentSeat) -> None:
        self.pays_departed = True
        if seat.is_settled and not self._warned:
            self._warned = True
            warnings.warn(
                f"{seat.place}: it is paid after leaving, when its last decision has already been "
                "learnt from, so this reward counts in its return alone. From now on such "
                "decisions wait for the end of their episode.",
                stacklevel=1,
            )

    def _check_known(self, table: Table, turn: Turn, agent: Agent, what: str) -> None:
        if agent in turn.due or table.game.view_of(agent) is not UNSEEN:
            return
        known = [*table.game.possible_agents(), *getattr(table.env, "agents", ()), *table.seats]
        if agent not in known and turn.leaving.get(agent, (True, UNSEEN))[1] is UNSEEN:
            raise EnvError(
                f"there is {what} for {agent!r}, which is not an agent. The agents are "
                f"{list(dict.fromkeys(known))[:20]}. Correct its id, or add it to possible_agents."
            )._at(table.place)

    def _join(self, table: Table, agent: Agent, obs: Any, info: Any) -> AgentSeat:
        try:
            side = self._director.side_of(agent, table.game, table.lineup)
            seat = AgentSeat(table.index, table.env, agent=agent, table=table, side=side)
            side.admit(seat, obs, info)
        except MaskRLError as error:
            raise error._at(f"agent {agent!r} in {table.place}") from None
        if (former := table.seats.get(agent)) is not None:
            seat.former = former.former or former
        table.seats[agent] = seat
        table.returns.setdefault(agent, 0.0)
        return seat

    def _leave(self, seat: AgentSeat, terminated: bool, obs: Any, info: Any) -> None:
        if not seat.has_left:
            seat.has_left = True
            if not terminated:
                seat.side.cut_short(seat, obs, info)
                seat.final_overview = seat.table.overview
            seat.obs = seat.info = None

    def _finish(self, table: Table, turn: Turn) -> None:
        for agent, seat in table.seats.items():
            self._leave(
                seat, not turn.truncated, turn.due.get(agent, UNSEEN), turn.infos.get(agent)
            )
            seat.is_over = (seat.former or seat).is_over = True
        is_cut = _cuts_someone(turn)
        metrics = self._watcher.episode_end(
            EpisodeEnd(
                seed=table.seed,
                total_reward=sum(table.returns.values()),
                returns=dict(table.returns),
                length=table.length,
                terminated=not is_cut,
                truncated=is_cut,
                **self._about(table, turn),
            )
        )
        self._results.append(
            Result(table.seed, table.length, table.returns, metrics, table.lineup, is_cut)
        )

    def _about(self, table: Table, turn: Turn) -> dict[str, Any]:
        last = {agent: obs for agent, (_, obs) in turn.leaving.items() if obs is not UNSEEN}
        whose = {"env": table.env, "index": table.index, "training": self.training}
        return whose | {
            "observation": {**turn.due, **last},
            "info": turn.infos,
            "notes": table.notes,
        }


def _cuts_someone(turn: Turn) -> bool:
    return turn.truncated or not all(terminated for terminated, _ in turn.leaving.values())
