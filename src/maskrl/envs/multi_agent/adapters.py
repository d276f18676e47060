"""Recognises a multi-agent environment by its interface, and adapts it to a common one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Space, spaces

from maskrl.envs import open_spiel
from maskrl.envs.gym_compat import describe_old_space
from maskrl.errors import EnvError
from maskrl.spec.spaces import describe

AgentID = Any
UNSEEN: Any = object()
"""The stand-in for an observation that the environment did not give."""
_ALL = "__all__"
"""RLlib's key for the whole episode, in `terminated` and `truncated`."""
_DECLARED_AGENT_LISTS = ("possible_agents", "observation_spaces")
"""The attributes that list every agent that can ever appear."""
_AGENT_LISTS = (*_DECLARED_AGENT_LISTS, "_agent_ids", "agents")
"""All attributes that list agents, the most complete first."""
_SPARE_CLOSING_STEPS = 100
"""How many more `step(None)` calls in a row than it has agents an AEC environment may ask for."""


class MultiAgentStep(NamedTuple):
    """The outcome of a reset or a step."""

    due: Mapping[AgentID, Any]
    """The observations of the agents that may act now."""
    infos: Mapping[AgentID, Any]
    rewards: Mapping[AgentID, Any]
    leaving: dict[AgentID, tuple[bool, Any]]
    """For each agent that is flagged as done: whether it terminated, and its final observation."""
    over: bool = False
    """Whether the whole episode has ended."""
    truncated: bool = False
    """Whether the agents with no flag of their own were truncated, if the episode is over."""

    def truncates_any(self) -> bool:
        """Whether some agent was truncated, by its own flag or by the episode's."""
        return self.truncated or not all(terminated for terminated, _ in self.leaving.values())


class MultiAgentAdapter(ABC):
    """One copy of a multi-agent environment, behind the common interface."""

    takes_turns = False
    """Whether an agent that is due must move. Otherwise one with no legal action is waiting."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.before_closing: Callable[[MultiAgentStep], None] | None = None
        """A hook that sees a turn-based environment before truncated agents' closing steps."""
        inner = getattr(env, "unwrapped", env)
        is_open_spiel = any(x.__name__.startswith("OpenSpielCompat") for x in type(inner).__mro__)
        self._shimmy_env = inner if is_open_spiel else None

    @abstractmethod
    def after_reset(self, result: Any) -> MultiAgentStep:
        """Return the outcome of a reset, given what the environment's `reset` returned."""

    @abstractmethod
    def step(self, actions: dict[AgentID, Any]) -> MultiAgentStep:
        """Step the environment with the actions of the agents that are due."""

    @abstractmethod
    def latest_obs(self, agent: AgentID) -> Any:
        """Return what an agent that is not due sees now, or `UNSEEN`."""

    def observe_again(self, agent: AgentID, obs: Any, info: Any) -> tuple[Any, Any]:
        """Return a due agent's observation and info anew, or as they were if it cannot be asked."""
        return obs, info

    def forget(self, agents: Iterable[AgentID]) -> None:  # noqa: B027
        """Let go of what is kept about agents that left long ago."""

    def possible_agents(self, fixed: bool = False) -> list[AgentID]:
        """Return the agents that the environment declares.

        If it declares none, return those that it has now, unless `fixed`.
        """
        for name in _DECLARED_AGENT_LISTS if fixed else _AGENT_LISTS:
            agents = getattr(self.env, name, None)
            if agents is not None and len(agents):
                return sorted(agents, key=str) if isinstance(agents, set) else list(agents)
        return []

    def spaces(self, agent: AgentID) -> tuple[Space, Space]:
        """Return the agent's observation space and action space."""
        return self._space(agent, "observation"), self._space(agent, "action")

    def _without_repeats(self, rewards: Mapping[AgentID, Any]) -> Mapping[AgentID, Any]:
        """Return a step's rewards, or zeros if Shimmy has only repeated those of an earlier one.

        Where OpenSpiel's players move at once, it stores their actions one step at a time. Until it
        has them all, the game stands still and its last rewards are given again.
        """
        if self._shimmy_env is None:
            return rewards
        is_storing = any(x is not None for x in self._shimmy_env.simultaneous_actions.values())
        return dict.fromkeys(rewards, 0.0) if is_storing else rewards

    def _space(self, agent: AgentID, kind: str) -> Space:
        """Look an agent's space up in a method, a dict by agent, or one space for all agents."""
        env = self.env
        space: Any = getattr(env, f"get_{kind}_space", None) or getattr(env, f"{kind}_space", None)
        try:
            if callable(space):
                space = space(agent)
            elif getattr(env, f"{kind}_spaces", None) is not None:
                space = getattr(env, f"{kind}_spaces")[agent]
            if self._is_keyed_by_agent(space, agent):
                space = space[agent]
        except (KeyError, AssertionError):
            space = None
        if not isinstance(space, Space):
            old_space = describe_old_space(space)
            if old_space is not None:
                raise EnvError(f"the {kind} space of agent {agent!r} is {old_space}")
            raise EnvError(
                f"the {kind} space of agent {agent!r} is not declared. Give it a Gymnasium "
                f"space in {kind}_spaces, or give all agents one {kind}_space."
            )
        return space

    def _is_keyed_by_agent(self, space: Any, agent: AgentID) -> bool:
        if not isinstance(space, spaces.Dict):
            return False
        return any(key in space.spaces for key in (agent, *self.possible_agents()[:1]))


class ParallelAdapter(MultiAgentAdapter):
    """The adapter for dicts by agent: PettingZoo's parallel API, and RLlib's `MultiAgentEnv`."""

    _gone: set[AgentID]
    """The agents that have left this episode and not come back."""
    _latest_obs: dict[AgentID, Any]

    def after_reset(self, result: Any) -> MultiAgentStep:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvError(
                f"reset returned {describe(result)}. Return (observations, infos), two dicts by "
                "agent."
            )
        observations, infos = result
        self._gone = set()
        self._latest_obs = dict(observations)
        due = self._without_absent(observations)
        return MultiAgentStep(due, infos or {}, rewards={}, leaving={})

    def step(self, actions: dict[AgentID, Any]) -> MultiAgentStep:
        result = self.env.step(actions)
        try:
            observations, rewards, terminated, truncated, infos = result
            self._latest_obs.update(observations.items())
            rewards.items()  # Only to refuse what is no dict.
            done = [x for flags in (terminated, truncated) for x, flag in flags.items() if flag]
        except (TypeError, ValueError, AttributeError):
            raise _malformed_step(result) from None
        rewards = self._without_repeats(rewards)
        infos = infos or {}
        leaving = {
            agent: (bool(terminated.get(agent)), observations.get(agent, UNSEEN))
            for agent in done
            if agent != _ALL
        }
        self._gone.update(leaving)
        for agent in leaving:
            self._latest_obs.pop(agent, None)
        due = self._without_absent(observations)
        if leaving:
            due = {agent: obs for agent, obs in due.items() if agent not in leaving}
        if self._gone:
            self._gone.difference_update(due)
        if terminated.get(_ALL) or truncated.get(_ALL):
            is_truncated = not terminated.get(_ALL)
            return MultiAgentStep(
                observations, infos, rewards, leaving, over=True, truncated=is_truncated
            )
        is_over = not due and self._are_all_gone(_ALL in terminated or _ALL in truncated)
        is_truncated = any(truncated.values())
        return MultiAgentStep(due, infos, rewards, leaving, is_over, is_truncated)

    def latest_obs(self, agent: AgentID) -> Any:
        return UNSEEN if agent in self._gone else self._latest_obs.get(agent, UNSEEN)

    def forget(self, agents: Iterable[AgentID]) -> None:
        self._gone.difference_update(x for x in agents if x not in self._latest_obs)

    def _without_absent(self, observations: Mapping[AgentID, Any]) -> Mapping[AgentID, Any]:
        """Drop the observations of agents that `env.agents` rules out.

        Only PettingZoo promises to keep that list current. Elsewhere it rules out only agents
        that have also been flagged as done.
        """
        agents = getattr(self.env, "agents", None)
        is_pettingzoo = callable(getattr(self.env, "action_space", None))
        if agents is None or not (is_pettingzoo or self._gone) or list(observations) == agents:
            return observations
        present = set(agents)
        return {
            agent: obs
            for agent, obs in observations.items()
            if agent in present or not (is_pettingzoo or agent in self._gone)
        }

    def _are_all_gone(self, has_all_key: bool) -> bool:
        """Whether no agent is left. With RLlib's "__all__", none may be able to join either."""
        if has_all_key:
            declared = self.possible_agents(fixed=True)
            return bool(declared) and self._gone >= {*declared, *self._latest_obs}
        return self._gone >= set(getattr(self.env, "agents", self._latest_obs))


def _malformed_step(result: Any) -> EnvError:
    shown = [describe(x) for x in result] if isinstance(result, tuple) else result
    return EnvError(
        "step must return (observations, rewards, terminations, truncations, infos), five "
        f"dicts by agent, but it returned {shown}."
    )


class AECAdapter(MultiAgentAdapter):
    """The adapter for PettingZoo's AEC interface, in which agents take turns.

    Rewards are read from `rewards` after live moves alone. Some environments repeat them during
    the closing `step(None)` calls, which `last()` would count again.
    """

    takes_turns = True

    def after_reset(self, result: Any) -> MultiAgentStep:
        return self._advance_to_next_mover()

    def step(self, actions: dict[AgentID, Any]) -> MultiAgentStep:
        (action,) = actions.values()
        self.env.step(action)
        return self._advance_to_next_mover()

    def latest_obs(self, agent: AgentID) -> Any:
        try:
            return self.env.observe(agent) if agent in self.env.agents else UNSEEN
        except AttributeError as error:
            if error.name != "cur_obs":  # SuperSuit's wrappers have none before an agent's turn.
                raise
            return UNSEEN

    def observe_again(self, agent: AgentID, obs: Any, info: Any) -> tuple[Any, Any]:
        return self.env.observe(agent), self.env.infos.get(agent)

    def _advance_to_next_mover(self) -> MultiAgentStep:
        """Read the outcome of a move or a reset, and step past the agents that are done."""
        env = self.env
        rewards = self._without_repeats(dict(env.rewards))
        infos = dict(env.infos)
        terminated, truncated = env.terminations, env.truncations
        leaving = {}
        if any(terminated.values()) or any(truncated.values()):
            for agent in env.agents:
                if terminated.get(agent):
                    leaving[agent] = True, UNSEEN
                elif truncated.get(agent):
                    leaving[agent] = False, self.latest_obs(agent)
            if self.before_closing is not None and any(truncated.values()):
                self.before_closing(MultiAgentStep({}, infos, rewards, leaving))
            self._take_closing_steps(leaving)
        if (leaving or not terminated) and not env.agents:
            return MultiAgentStep({}, infos, rewards, leaving, over=True)
        mover = env.agent_selection
        due = {mover: env.observe(mover)}
        return MultiAgentStep(due, infos | {mover: env.infos.get(mover)}, rewards, leaving)

    def _take_closing_steps(self, leaving: dict[AgentID, tuple[bool, Any]]) -> None:
        """Call `step(None)` for each agent that is done, as its turn comes.

        The flags are read anew each time. Such a step may flag others, who are added to `leaving`,
        or begin another game in which all are back.
        """
        env = self.env
        for _ in range(len(env.agents) + _SPARE_CLOSING_STEPS):
            if not env.agents:
                return
            agent = env.agent_selection
            terminated = bool(env.terminations.get(agent))
            if not (terminated or env.truncations.get(agent)):
                return
            leaving.setdefault(agent, (terminated, UNSEEN))
            env.step(None)
        raise EnvError(
            f"agent {env.agent_selection!r} is done, but keeps its turn after step(None). Begin "
            "step with PettingZoo's _was_dead_step for such an agent."
        )


class OpenSpielAdapter(MultiAgentAdapter):
    """The adapter for our own form of an OpenSpiel game, which needs none of the checks above."""

    def after_reset(self, result: Any) -> MultiAgentStep:
        observations, infos = result
        if self.env.game_state.is_terminal():
            return MultiAgentStep({}, infos, self.env.collect_rewards(), {}, over=True)
        return MultiAgentStep(observations, infos, {}, {})

    def step(self, actions: dict[AgentID, Any]) -> MultiAgentStep:
        observations, rewards, terminated, _, infos = self.env.step(actions)
        return MultiAgentStep(observations, infos, rewards, {}, over=terminated[_ALL])

    def latest_obs(self, agent: AgentID) -> Any:
        return self.env.observe(agent)

    def observe_again(self, agent: AgentID, obs: Any, info: Any) -> tuple[Any, Any]:
        return self.env.observe(agent), info

    def spaces(self, agent: AgentID) -> tuple[Space, Space]:
        return self.env.observation_space, self.env.action_space


class OpenSpielTurnsAdapter(OpenSpielAdapter):
    """The adapter for an OpenSpiel game in which one player moves at a time."""

    takes_turns = True


def adapter_class_for(env: Any) -> type[MultiAgentAdapter] | None:
    """Return the adapter for this environment's interface, or None if it has one agent."""
    if isinstance(env, open_spiel.OpenSpielEnv):
        return OpenSpielTurnsAdapter if open_spiel.takes_turns(env.game) else OpenSpielAdapter
    unwrapped = getattr(env, "unwrapped", env)
    observation_space = getattr(env, "observation_space", None)
    has_one_space = isinstance(observation_space, Space)
    if is_aec(env) and not has_one_space:
        return AECAdapter
    is_rllib = hasattr(type(env), "get_agent_ids") and _lists_agents(env)
    if is_rllib or callable(observation_space):
        return ParallelAdapter
    if not has_one_space:
        return ParallelAdapter if _lists_agents(unwrapped) else None
    may_have_agents = _lists_agents(unwrapped) or not isinstance(unwrapped, Env)
    return ParallelAdapter if may_have_agents and _observes_by_agent(env) else None


def is_aec(env: Any) -> bool:
    """Whether the environment's class has the methods of PettingZoo's turn-based interface."""
    return hasattr(type(env), "observe") and hasattr(type(env), "last")


def _lists_agents(env: Any) -> bool:
    return any(hasattr(env, name) for name in _AGENT_LISTS)


def _observes_by_agent(env: Any) -> bool:
    """Whether a reset gives a dict by agent of observations that each fit the one space.

    A lone controller of many robots has `agents` too. Only a reset tells the two apart.
    """
    try:
        obs = env.reset(seed=0)[0]
        space = env.observation_space
        if not isinstance(obs, Mapping):
            return False
        if isinstance(space, spaces.Dict):
            has_keys_of_space = bool(obs.keys() & space.keys())
            return not has_keys_of_space and all(isinstance(x, Mapping) for x in obs.values())
        return all(space.shape is None or np.shape(x) == space.shape for x in obs.values())
    except Exception:  # The runner is about to meet the same fault, and knows where it is.
        return False
