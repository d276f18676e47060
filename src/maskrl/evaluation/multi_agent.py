"""An evaluation with several agents: one player for all of them, or seats against an opponent."""

import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.envs.multi_agent.adapters import AgentID, MultiAgentAdapter
from maskrl.envs.multi_agent.group import AgentGroup
from maskrl.envs.multi_agent.runner import MultiAgentEnvRunner, MultiAgentEpisodeResult
from maskrl.envs.ownership import take_over
from maskrl.errors import SettingsError
from maskrl.evaluation.config import EvalConfig, EvalPlayer
from maskrl.evaluation.result import Evaluation
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import mean_by_name

Seat = tuple[AgentID, ...]
"""The agents that the evaluated player has in one episode."""


def play_multi_agent(
    who: Any, env_set: EnvSet, eval_config: EvalConfig, opponent: Any, seats: Sequence[Any] | None
) -> Evaluation:
    rng, seeds, globally = eval_config.randomness()
    umpire = _SeatRotation(who, opponent, seats, eval_config)
    results: list[MultiAgentEpisodeResult] = []
    with globally.in_force():
        runner = MultiAgentEnvRunner(
            env_set.adapters()[:1], umpire, seeds, eval_config.callbacks, eval_config.max_steps
        )
        take_over(runner, env_set)
        runner.restart()
        while len(results) < eval_config.episodes:
            for group in runner.due:
                group.play(eval_config.actions(umpire.eval_players[group], group, rng))
            results += runner.step()
            eval_config.check_ends(runner.env_slots[0])
    results = results[: eval_config.episodes]
    if cut := sum(x.truncated and not any(x.returns.values()) for x in results) * (
        opponent is not None
    ):
        warnings.warn(
            f"{cut} of {len(results)} games were truncated with no payoff, and count as draws.",
            stacklevel=1,
        )
    return _together(results) if opponent is None else _versus(results)


class _SeatRotation:
    """The evaluated player takes each seat in turn."""

    def __init__(
        self, who: Any, opponent: Any, seats: Sequence[Any] | None, eval_config: EvalConfig
    ) -> None:
        self._who, self._opponent, self._eval_config = who, opponent, eval_config
        self._like = next(
            (x for x in (who, eval_config.like, opponent) if isinstance(x, Team | Policy)), None
        )
        self._wanted_seats, self._episodes = seats, 0
        self._seats: list[Seat] = []
        self._groups: dict[tuple[bool, str], AgentGroup] = {}
        self._group_by_agent: dict[tuple[bool, AgentID], AgentGroup] = {}
        self.eval_players: dict[AgentGroup, EvalPlayer] = {}

    def matchup(self, adapter: MultiAgentAdapter) -> Seat | None:
        if self._opponent is None:
            return None
        self._seats = self._seats or self._checked_seats(adapter.possible_agents())
        self._episodes += 1
        return self._seats[(self._episodes - 1) % len(self._seats)]

    def group_of(
        self, agent: AgentID, adapter: MultiAgentAdapter, matchup: Seat | None
    ) -> AgentGroup:
        is_own = matchup is None or agent in matchup
        if (is_own, agent) not in self._group_by_agent:
            self._group_by_agent[is_own, agent] = self._group(agent, adapter, is_own)
        return self._group_by_agent[is_own, agent]

    def _group(self, agent: AgentID, adapter: MultiAgentAdapter, is_own: bool) -> AgentGroup:
        like: Any = self._like
        who, name = self._who if is_own else self._opponent, "policy"
        if isinstance(who, Team) and self._eval_config.in_training and is_own:
            who = who if who._mapping.name_of(agent) in who._members else "random"
        if isinstance(who, Team):
            name, who = who._member_for(agent)
        elif not isinstance(who, Policy):
            name = str(adapter.spaces(agent))
            if isinstance(like, Team):
                name = (followed := like._mapping.find(agent) or "") + name
                like = like._members.get(followed)
            elif like is not None and like.action_space != adapter.spaces(agent)[1]:
                like = None
        if (is_own, name) not in self._groups:
            # Two greedy players would repeat one game, so the opponent draws its actions.
            eval_player = EvalPlayer(who, like, self._eval_config, is_own, name)
            self._groups[is_own, name] = group = AgentGroup(name, eval_player.spec_for)
            self.eval_players[group] = eval_player
        return self._groups[is_own, name]

    def _checked_seats(self, agents: list[AgentID]) -> list[Seat]:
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


def _scored(
    results: list[MultiAgentEpisodeResult], returns: list[float], **more: Any
) -> Evaluation:
    return Evaluation(
        returns,
        [result.length for result in results],
        [result.seed for result in results],
        mean_by_name(result.metrics for result in results),
        episode_metrics=[result.metrics for result in results],
        **more,
    )


def _together(results: list[MultiAgentEpisodeResult]) -> Evaluation:
    episodes_of: dict[AgentID, list[MultiAgentEpisodeResult]] = {}
    for result in results:
        for agent in result.returns:
            episodes_of.setdefault(agent, []).append(result)
    by_seat = {
        agent: _scored(own, [result.returns[agent] for result in own])
        for agent, own in episodes_of.items()
    }
    return _scored(results, [sum(x.returns.values()) for x in results], by_seat=by_seat)


def _versus(results: list[MultiAgentEpisodeResult], is_whole: bool = True) -> Evaluation:
    """A win is a mean payoff above that of every other agent."""
    payoffs, outcomes = [], []
    for result in results:
        payoffs.append(fmean(result.returns.get(agent, 0.0) for agent in result.matchup))
        others = [value for agent, value in result.returns.items() if agent not in result.matchup]
        outcomes.append(int(np.sign(round(payoffs[-1] - max(others, default=0.0), 9))))
    by_seat = {
        seat if len(seat) > 1 else seat[0]: _versus(
            [x for x in results if x.matchup == seat], False
        )
        for seat in dict.fromkeys(result.matchup for result in results if is_whole)
    }
    return _scored(results, payoffs, outcomes=outcomes, by_seat=by_seat)
