"""The evaluation loop for several agents: one player for all, or seats against an opponent."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from maskrl.envs.make import EnvSet
from maskrl.envs.multi_agent.adapters import AgentID, MultiAgentAdapter
from maskrl.envs.multi_agent.group import AgentGroup
from maskrl.envs.multi_agent.runner import MultiAgentEnvRunner, MultiAgentEpisodeResult
from maskrl.errors import SettingsError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.player import EvalPlayer, has_controller
from maskrl.evaluation.replays import VARY_THE_EPISODES, Tracer, find_originals
from maskrl.evaluation.result import Evaluation
from maskrl.evaluation.schedule import Played, Seeds, play_episodes
from maskrl.evaluation.scoring import Game, Seat, score_against_opponent, score_all_agents
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team

_MAX_ENDED_IN_OPENING = 0.1
"""The share of games that may be over within their random opening, without a warning."""


def play_multi_agent(
    player: Any,
    env_set: EnvSet,
    eval_config: EvalConfig,
    opponent: Any,
    seats: Sequence[Any] | None,
) -> Evaluation:
    """Play the episodes, and return their results."""
    routers: list[_SeatRotation] = []

    def start(copies: EnvSet, config: EvalConfig, first: int, end: int | None) -> _Match:
        routers.append(_SeatRotation(player, opponent, seats, config))
        routers[-1].continue_at(first, routers[0])
        return _Match(routers[-1], copies, config, first, end)

    with eval_config.global_randomness().in_force():
        is_stateful = has_controller(player) or has_controller(opponent)
        played = play_episodes(start, env_set, eval_config, is_stateful)
    router = routers[0]
    results = [episode.result for episode in played]
    traces = [episode.trace for episode in played]
    originals = find_originals(traces, [result.matchup for result in results])
    games = list(map(Game, results, originals))
    if opponent is None:
        return score_all_agents(games)._noting_replays(VARY_THE_EPISODES)

    _warn_of_undecided_games(results)
    if eval_config.random_opening:
        _warn_of_games_ended_in_opening(results, eval_config.random_opening)
        remedy = "Make random_opening (--random-opening) longer."
    else:
        remedy = "Vary the games with random_opening=4 (--random-opening 4)."
    evaluation = score_against_opponent(games, router.rotation)._noting_replays(remedy)
    if router.is_lopsided:
        return evaluation._noting(
            "The policy was greedy and the opposing one sampled, so they did not meet as equals. "
            "Leave deterministic out for both to sample, or pass random_opening= for both greedy."
        )
    return evaluation


class _Match:
    """Several agents' `Match`: the episodes from `first` up to `end`, on some copies."""

    def __init__(
        self,
        router: "_SeatRotation",
        env_set: EnvSet,
        config: EvalConfig,
        first: int,
        end: int | None,
    ) -> None:
        self._router = router
        self._config = config
        self._tracer = Tracer()
        seeds = config.reset_seeds()
        if config.random_opening:
            seeds = router.once_for_each_seat(seeds)
        self._seeds = Seeds(seeds, first, end)
        self._runner = MultiAgentEnvRunner(
            env_set.adapters(),
            router,
            self._seeds,
            config.callbacks,
            config.max_steps,
        )
        self._runner.episode_numbers = count(first)
        self._runner.restart()
        self.env_slots: list[Any] = self._runner.env_slots
        self._steps = 0

    @property
    def is_watched(self) -> bool:
        return any(group.is_being_watched for group in self._router.eval_players)

    def step(self) -> list[Played]:
        for group in self._runner.due:
            player = self._router.eval_players[group]
            group.play(self._config.pick_actions(player, group, self._tracer))
        ended = self._runner.step()
        self._steps += 1
        self._config.check_not_endless(self._steps, self.env_slots)
        return [
            Played(x.number, x, self._tracer.finish(x.copy, x.length, x.returns)) for x in ended
        ]

    def go_on(self, end: int | None) -> None:
        self._seeds.end = end
        self._runner.restart()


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

        self.rotation: list[Seat] = []
        self._meets_a_policy = False
        self._episodes_started = 0
        # The first item of a key is True for the evaluated player, and False for the opponent.
        self._group_by_name: dict[tuple[bool, str], AgentGroup] = {}
        self._group_by_agent: dict[tuple[bool, AgentID], AgentGroup] = {}
        self.eval_players: dict[AgentGroup, EvalPlayer] = {}

    @property
    def is_lopsided(self) -> bool:
        """Whether a greedy policy plays against one that samples."""
        is_policy = isinstance(self._player, Policy | Team)
        return (
            is_policy and self._meets_a_policy and self._is_greedy(True) != self._is_greedy(False)
        )

    def continue_at(self, episode: int, earlier: "_SeatRotation") -> None:
        """Begin with this episode's seat, among those that an earlier router has found."""
        self.rotation = earlier.rotation
        self._meets_a_policy = earlier._meets_a_policy
        self._episodes_started = episode

    def once_for_each_seat(self, seeds: Iterator[int]) -> Iterator[int]:
        """Yield each seed for a whole rotation, so that every seat gets its deal and opening."""
        for seed in seeds:
            yield seed  # The seats are known only after the first reset.
            yield from [seed] * (len(self.rotation) - 1)

    def matchup(self, adapter: MultiAgentAdapter) -> Seat | None:
        """Return the evaluated player's seat for the episode that has just begun."""
        if self._opponent is None:
            return None
        if not self.rotation:
            agents = adapter.possible_agents()
            self.rotation = self._make_rotation(agents)
            opposing = [x for x in agents if any(x not in seat for seat in self.rotation)]
            self._meets_a_policy = any(_has_policy_for(self._opponent, x) for x in opposing)
        seat = self.rotation[self._episodes_started % len(self.rotation)]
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
            greedy = self._is_greedy(is_evaluated)
            eval_player = EvalPlayer(
                player, like, self._eval_config, greedy, name, not is_evaluated
            )
            group = AgentGroup(name, eval_player.spec_for)
            self._group_by_name[key] = group
            self.eval_players[group] = eval_player
        return self._group_by_name[key]

    def _is_greedy(self, is_evaluated: bool) -> bool:
        """Return whether the policies of the evaluated player, or of the opponent, are greedy.

        Two greedy policies would repeat one game, unless it has a random opening. So the opponent
        samples, and since greedy play beats sampled play, by default the other does too.
        """
        deterministic = self._eval_config.deterministic
        if self._eval_config.random_opening:
            return deterministic is not False
        if not is_evaluated:
            return False
        return not self._meets_a_policy if deterministic is None else deterministic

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
        # A player and its baseline share a `like`, and so take the same seats.
        leader = self._player if self._eval_config.like is None else self._eval_config.like
        team_seats = leader._group.seats(agents) if isinstance(leader, Team) else []
        return team_seats or [(agent,) for agent in agents]


def _has_policy_for(player: Any, agent: AgentID) -> bool:
    """Return whether the player decides for this agent with a network."""
    if isinstance(player, Team):
        return player._group.mapping.find(agent) in player
    return isinstance(player, Policy)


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
    """Warn of truncated games, unless one has a payoff: then that is how this game ends."""
    undecided = [result for result in results if result.truncated]
    if undecided and not any(any(result.returns.values()) for result in undecided):
        warnings.warn(
            f"{len(undecided)} of {len(results)} games were truncated with no payoff, and count "
            "as draws.",
            stacklevel=1,
        )


def _warn_of_games_ended_in_opening(results: list[MultiAgentEpisodeResult], steps: int) -> None:
    ended = sum(result.length <= steps for result in results)
    if ended > _MAX_ENDED_IN_OPENING * len(results):
        warnings.warn(
            f"{ended} of {len(results)} games were over within their random opening, so no player "
            f"had a say in them. Make random_opening less than {steps}.",
            stacklevel=1,
        )
