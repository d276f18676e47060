"""An evaluation with several agents: one player for all of them, or seats against an opponent."""

import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from maskrl.collect.contest import Contest, Entrant
from maskrl.collect.scores import Evaluation
from maskrl.envs.games import Agent, Game
from maskrl.envs.opening import Opened
from maskrl.envs.side import Side
from maskrl.envs.streams import take_over
from maskrl.envs.team_stream import Result, TeamStream
from maskrl.errors import SettingsError
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import mean_by_name

Seat = tuple[Agent, ...]
"""The agents that the evaluated player has in one episode."""


def play_match(
    who: Any, opened: Opened, contest: Contest, opponent: Any, seats: Sequence[Any] | None
) -> Evaluation:
    rng, seeds, globally = contest.randomness()
    umpire = _Umpire(who, opponent, seats, contest)
    results: list[Result] = []
    with globally.in_force():
        stream = TeamStream(opened.games()[:1], umpire, seeds, contest.callbacks, contest.max_steps)
        take_over(stream, opened)
        stream.restart()
        while len(results) < contest.episodes:
            for side in stream.due:
                side.play(contest.actions(umpire.entrants[side], side, rng))
            results += stream.step()
            contest.check_ends(stream.tables[0])
    results = results[: contest.episodes]
    if cut := sum(x.truncated and not any(x.returns.values()) for x in results) * (
        opponent is not None
    ):
        warnings.warn(
            f"{cut} of {len(results)} games were truncated with no payoff, and count as draws.",
            stacklevel=1,
        )
    return _together(results) if opponent is None else _versus(results)


class _Umpire:
    """The evaluated player takes each seat in turn."""

    def __init__(
        self, who: Any, opponent: Any, seats: Sequence[Any] | None, contest: Contest
    ) -> None:
        self._who, self._opponent, self._contest = who, opponent, contest
        self._like = next(
            (x for x in (who, contest.like, opponent) if isinstance(x, Team | Policy)), None
        )
        self._wanted_seats, self._episodes = seats, 0
        self._seats: list[Seat] = []
        self._sides: dict[tuple[bool, str], Side] = {}
        self._side_by_agent: dict[tuple[bool, Agent], Side] = {}
        self.entrants: dict[Side, Entrant] = {}

    def lineup(self, game: Game) -> Seat | None:
        if self._opponent is None:
            return None
        self._seats = self._seats or self._checked_seats(game.possible_agents())
        self._episodes += 1
        return self._seats[(self._episodes - 1) % len(self._seats)]

    def side_of(self, agent: Agent, game: Game, lineup: Seat | None) -> Side:
        is_own = lineup is None or agent in lineup
        if (is_own, agent) not in self._side_by_agent:
            self._side_by_agent[is_own, agent] = self._side(agent, game, is_own)
        return self._side_by_agent[is_own, agent]

    def _side(self, agent: Agent, game: Game, is_own: bool) -> Side:
        like: Any = self._like
        who, name = self._who if is_own else self._opponent, "policy"
        if isinstance(who, Team) and self._contest.in_training and is_own:
            who = who if who._roster.name_of(agent) in who._members else "random"
        if isinstance(who, Team):
            name, who = who._member_for(agent)
        elif not isinstance(who, Policy):
            name = str(game.spaces(agent))
            if isinstance(like, Team):
                name = (followed := like._roster.find(agent) or "") + name
                like = like._members.get(followed)
            elif like is not None and like.action_space != game.spaces(agent)[1]:
                like = None
        if (is_own, name) not in self._sides:
            # Two greedy players would repeat one game, so the opponent draws its actions.
            entrant = Entrant(who, like, self._contest, is_own, name)
            self._sides[is_own, name] = side = Side(name, entrant.spec_for)
            self.entrants[side] = entrant
        return self._sides[is_own, name]

    def _checked_seats(self, agents: list[Agent]) -> list[Seat]:
        if len(agents) < 2:
            raise SettingsError(
                f"An opponent needs two or more possible_agents, and there are {agents}."
            )
        if (wanted := self._wanted_seats) is None:
            is_team = isinstance(self._who, Team)
            return (is_team and self._who._seats(agents)) or [(agent,) for agent in agents]
        by_text = {str(agent): agent for agent in agents}
        listed = wanted if isinstance(wanted, list | tuple) and wanted else [wanted]
        seats = [x if isinstance(x, list | tuple) and x not in agents else [x] for x in listed]
        for seat in seats:
            if not seat or not set(map(str, seat)) < by_text.keys():
                raise SettingsError(
                    f"seats= holds {seat}. Give some, but not all, of the agents {agents}."
                )
        return [tuple(by_text[str(agent)] for agent in seat) for seat in seats]


def _scored(results: list[Result], returns: list[float], **more: Any) -> Evaluation:
    return Evaluation(
        returns,
        [result.length for result in results],
        [result.seed for result in results],
        mean_by_name(result.metrics for result in results),
        episode_metrics=[result.metrics for result in results],
        **more,
    )


def _together(results: list[Result]) -> Evaluation:
    episodes_of: dict[Agent, list[Result]] = {}
    for result in results:
        for agent in result.returns:
            episodes_of.setdefault(agent, []).append(result)
    by_seat = {
        agent: _scored(own, [result.returns[agent] for result in own])
        for agent, own in episodes_of.items()
    }
    return _scored(results, [sum(x.returns.values()) for x in results], by_seat=by_seat)


def _versus(results: list[Result], is_whole: bool = True) -> Evaluation:
    """A win is a mean payoff above that of every other agent."""
    payoffs, outcomes = [], []
    for result in results:
        payoffs.append(fmean(result.returns.get(agent, 0.0) for agent in result.lineup))
        others = [value for agent, value in result.returns.items() if agent not in result.lineup]
        outcomes.append(int(np.sign(round(payoffs[-1] - max(others, default=0.0), 9))))
    by_seat = {
        seat if len(seat) > 1 else seat[0]: _versus([x for x in results if x.lineup == seat], False)
        for seat in dict.fromkeys(result.lineup for result in results if is_whole)
    }
    return _scored(results, payoffs, outcomes=outcomes, by_seat=by_seat)
