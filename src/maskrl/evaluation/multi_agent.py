"""The evaluation loop for several agents: one player for all, or seats against an opponent."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.envs.multi_agent.adapters import AgentID, MultiAgentAdapter
from maskrl.envs.multi_agent.group import AgentGroup
from maskrl.envs.multi_agent.runner import MultiAgentEnvRunner, MultiAgentEpisodeResult
from maskrl.envs.ownership import take_over
from maskrl.errors import SettingsError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.player import EvalPlayer
from maskrl.evaluation.result import Evaluation
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import mean_by_name

Seat = tuple[AgentID, ...]
"""The agents that the evaluated player has in one episode. The opponent has the others."""


def play_multi_agent(
    player: Any,
    env_set: EnvSet,
    eval_config: EvalConfig,
    opponent: Any,
    seats: Sequence[Any] | None,
) -> Evaluation:
    """Play the episodes on the first copy of the environment, and return their results."""
    rng, reset_seeds, global_randomness = eval_config.randomness()
    router = _SeatRotation(player, opponent, seats, eval_config)
    results: list[MultiAgentEpisodeResult] = []

    with global_randomness.in_force():
        adapters = env_set.adapters()[:1]
        runner = MultiAgentEnvRunner(
            adapters, router, reset_seeds, eval_config.callbacks, eval_config.max_steps
        )
        take_over(runner, env_set)
        runner.restart()
        while len(results) < eval_config.episodes:
            for group in runner.due:
                group.play(eval_config.pick_actions(router.eval_players[group], group, rng))
            results += runner.step()
            eval_config.check_not_endless(runner.env_slots[0])

    results = results[: eval_config.episodes]
    if opponent is None:
        return _score_all_agents(results)
    _warn_of_undecided_games(results)
    return _score_against_opponent(results)


class _SeatRotation:
    """The `AgentRouter` of an evaluation, which gives the evaluated player each seat in turn.

    Without an opponent there are no seats, and the evaluated player has every agent.
    """

    def __init__(
        self, player: Any, opponent: Any, seats: Sequence[Any] | None, eval_config: EvalConfig
    ) -> None:
        self._player = player
        self._opponent = opponent
        self._seats_argument = seats
        self._eval_config = eval_config
        # Players without masks and rules of their own follow the first of these that has some.
        preferred = (player, eval_config.like, opponent)
        self._like = next((x for x in preferred if isinstance(x, Team | Policy)), None)

        self._rotation: list[Seat] = []
        self._episodes_started = 0
        # The first item of a key is True for the evaluated player, and False for the opponent.
        self._group_by_name: dict[tuple[bool, str], AgentGroup] = {}
        self._group_by_agent: dict[tuple[bool, AgentID], AgentGroup] = {}
        self.eval_players: dict[AgentGroup, EvalPlayer] = {}

    def matchup(self, adapter: MultiAgentAdapter) -> Seat | None:
        """Return the evaluated player's seat for the episode that has just begun."""
        if self._opponent is None:
            return None
        if not self._rotation:
            self._rotation = self._make_rotation(adapter.possible_agents())
        seat = self._rotation[self._episodes_started % len(self._rotation)]
        self._episodes_started += 1
        return seat

    def group_of(
        self, agent: AgentID, adapter: MultiAgentAdapter, matchup: Seat | None
    ) -> AgentGroup:
        """Return the group that the agent belongs to in an episode with this matchup."""
        is_evaluated = matchup is None or agent in matchup
        key = (is_evaluated, agent)
        if key not in self._group_by_agent:
            self._group_by_agent[key] = self._assign_group(agent, adapter, is_evaluated)
        return self._group_by_agent[key]

    def _assign_group(
        self, agent: AgentID, adapter: MultiAgentAdapter, is_evaluated: bool
    ) -> AgentGroup:
        """Return the group for an agent that this player meets for the first time."""
        player = self._player if is_evaluated else self._opponent
        if isinstance(player, Team) and is_evaluated and self._eval_config.in_training:
            has_policy = player._group.mapping.name_of(agent) in player._group.members
            if not has_policy:
                player = "random"

        like = self._like
        if isinstance(player, Team):
            name, player = player._group.member_for(agent)
        elif isinstance(player, Policy):
            name = "policy"
        else:
            name, like = self._script_group(agent, adapter)

        key = (is_evaluated, name)
        if key not in self._group_by_name:
            # Two greedy players would repeat one game, so the opponent draws its actions.
            eval_player = EvalPlayer(
                player, like, self._eval_config, greedy=is_evaluated, name=name
            )
            group = AgentGroup(name, eval_player.spec_for)
            self._group_by_name[key] = group
            self.eval_players[group] = eval_player
        return self._group_by_name[key]

    def _script_group(self, agent: AgentID, adapter: MultiAgentAdapter) -> tuple[str, Any]:
        """Return the group's name for an agent that "random" or a controller plays, and its `like`.

        A group is read by one spec, so agents share one only if they have the same spaces and
        follow the masks and rules of the same policy.
        """
        like = self._like
        spaces = adapter.spaces(agent)
        if isinstance(like, Team):
            policy_name = like._group.mapping.find(agent) or ""
            return policy_name + str(spaces), like._group.members.get(policy_name)
        _, action_space = spaces
        if like is not None and like.action_space != action_space:
            return str(spaces), None
        return str(spaces), like

    def _make_rotation(self, agents: list[AgentID]) -> list[Seat]:
        """Return the seats to take in turn: the user's, or a team's, or else one for each agent."""
        if len(agents) < 2:
            raise SettingsError(
                f"An opponent needs two or more possible_agents, and there are {agents}."
            )
        if self._seats_argument is not None:
            return _parse_seats(self._seats_argument, agents)
        team_seats = self._player._group.seats(agents) if isinstance(self._player, Team) else []
        return team_seats or [(agent,) for agent in agents]


def _parse_seats(argument: Any, agents: list[AgentID]) -> list[Seat]:
    """Return the seats that `seats=` names. Agents are matched by the text of their ids."""
    agent_by_text = {str(agent): agent for agent in agents}
    entries = argument if isinstance(argument, list | tuple) and argument else [argument]
    seats = []
    for entry in entries:
        # An agent's id may itself be a tuple.
        is_several = isinstance(entry, list | tuple) and entry not in agents
        seat = entry if is_several else [entry]
        is_proper_subset = set(map(str, seat)) < agent_by_text.keys()
        if not seat or not is_proper_subset:
            raise SettingsError(
                f"seats= holds {seat}. Give some, but not all, of the agents {agents}."
            )
        seats.append(tuple(agent_by_text[str(agent)] for agent in seat))
    return seats


def _warn_of_undecided_games(results: list[MultiAgentEpisodeResult]) -> None:
    undecided = [x for x in results if x.truncated and not any(x.returns.values())]
    if undecided:
        warnings.warn(
            f"{len(undecided)} of {len(results)} games were truncated with no payoff, and count "
            "as draws.",
            stacklevel=1,
        )


def _score_all_agents(results: list[MultiAgentEpisodeResult]) -> Evaluation:
    """Score each episode by the sum of its agents' returns, with each agent's own in `by_seat`."""
    results_by_agent: dict[AgentID, list[MultiAgentEpisodeResult]] = defaultdict(list)
    for result in results:
        for agent in result.returns:
            results_by_agent[agent].append(result)

    by_seat = {}
    for agent, agent_results in results_by_agent.items():
        agent_returns = [result.returns[agent] for result in agent_results]
        by_seat[agent] = _evaluation(agent_results, agent_returns)
    summed_returns = [sum(result.returns.values()) for result in results]
    return replace(_evaluation(results, summed_returns), by_seat=by_seat)


def _score_against_opponent(results: list[MultiAgentEpisodeResult]) -> Evaluation:
    """Score all the games together, with each seat's own in `by_seat`."""
    results_by_seat: dict[Seat, list[MultiAgentEpisodeResult]] = defaultdict(list)
    for result in results:
        results_by_seat[result.matchup].append(result)

    by_seat = {}
    for seat, seat_results in results_by_seat.items():
        key = seat if len(seat) > 1 else seat[0]
        by_seat[key] = _score_games(seat_results)
    return replace(_score_games(results), by_seat=by_seat)


def _score_games(results: list[MultiAgentEpisodeResult]) -> Evaluation:
    """Score each game by its seat's mean return. It is won if that beats every other agent's."""
    payoffs = []
    outcomes = []
    for result in results:
        seat = result.matchup
        payoff = fmean(result.returns.get(agent, 0.0) for agent in seat)
        other_returns = [value for agent, value in result.returns.items() if agent not in seat]
        # Rounded, so that floating-point error does not decide a draw.
        margin = round(payoff - max(other_returns, default=0.0), 9)
        payoffs.append(payoff)
        outcomes.append(int(np.sign(margin)))
    return replace(_evaluation(results, payoffs), outcomes=outcomes)


def _evaluation(results: list[MultiAgentEpisodeResult], returns: list[float]) -> Evaluation:
    episode_metrics = [result.metrics for result in results]
    return Evaluation(
        returns=returns,
        lengths=[result.length for result in results],
        seeds=[result.seed for result in results],
        metrics=mean_by_name(episode_metrics),
        episode_metrics=episode_metrics,
    )
