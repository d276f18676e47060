"""From episodes with several agents to an `Evaluation`: payoffs, outcomes, and each seat's own."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from maskrl.envs.multi_agent.adapters import AgentID
from maskrl.envs.multi_agent.runner import MultiAgentEpisodeResult
from maskrl.evaluation.result import Evaluation
from maskrl.report.metrics import mean_by_name

Seat = tuple[AgentID, ...]
"""The agents that the evaluated player has in one episode. The opponent has the others."""


class Game(NamedTuple):
    """An episode that has ended."""

    result: MultiAgentEpisodeResult
    original: int
    """The position of the episode that it replays, or else its own."""


def score_all_agents(games: list[Game]) -> Evaluation:
    """Score each episode by the sum of its agents' returns, with each agent's own in `by_seat`."""
    games_by_agent: dict[AgentID, list[Game]] = defaultdict(list)
    for game in games:
        for agent in game.result.returns:
            games_by_agent[agent].append(game)

    by_seat = {}
    for agent, agent_games in games_by_agent.items():
        agent_returns = [game.result.returns[agent] for game in agent_games]
        by_seat[agent] = _evaluation(agent_games, agent_returns)
    summed_returns = [sum(game.result.returns.values()) for game in games]
    return replace(_evaluation(games, summed_returns), by_seat=by_seat)


def score_against_opponent(games: list[Game], rotation: list[Seat]) -> Evaluation:
    """Score all the games together, with each seat's own in `by_seat`."""
    games_by_seat: dict[Seat, list[Game]] = defaultdict(list)
    for game in games:
        games_by_seat[game.result.matchup].append(game)

    by_seat = {}
    for seat, seat_games in games_by_seat.items():
        key = seat if len(seat) > 1 else seat[0]
        by_seat[key] = _score_games(seat_games, rotation)
    return replace(_score_games(games, rotation), by_seat=by_seat)


def _score_games(games: list[Game], rotation: list[Seat]) -> Evaluation:
    """Score each game by its seat's mean return. It is won if that beats every other side's."""
    payoffs = []
    outcomes = []
    for result, _ in games:
        payoff = _payoff(result, result.matchup)
        rival_payoffs = [_payoff(result, side) for side in _rival_sides(result, rotation)]
        # Rounded, so that floating-point error does not decide a draw.
        margin = round(payoff - max(rival_payoffs, default=0.0), 9)
        payoffs.append(payoff)
        outcomes.append(int(np.sign(margin)))
    return replace(_evaluation(games, payoffs), outcomes=outcomes)


def _payoff(result: MultiAgentEpisodeResult, side: Seat) -> float:
    return fmean(result.returns.get(agent, 0.0) for agent in side)


def _rival_sides(result: MultiAgentEpisodeResult, rotation: list[Seat]) -> list[Seat]:
    """Return the opponent's agents as sides, so that a mean is not held against a best.

    The other seats are sides. The agents in none are one more if they are as many as the evaluated
    player's, and else each is its own.
    """
    seat = set(result.matchup)
    others = result.returns.keys() - seat
    sides = [x for x in rotation if seat.isdisjoint(x) and not others.isdisjoint(x)]
    rest = tuple(others.difference(*sides))
    return sides + ([rest] if len(rest) == len(seat) else [(agent,) for agent in rest])


def _evaluation(games: list[Game], returns: list[float]) -> Evaluation:
    episode_metrics = [game.result.metrics for game in games]
    return Evaluation(
        returns=returns,
        lengths=[game.result.length for game in games],
        seeds=[game.result.seed for game in games],
        metrics=mean_by_name(episode_metrics),
        episode_metrics=episode_metrics,
        _originals=[game.original for game in games],
    )
