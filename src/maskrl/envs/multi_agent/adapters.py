"""Environments with several agents, recognised by their interface and given a common one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Space, spaces

from maskrl.errors import EnvError
from maskrl.spec.spaces import describe

AgentID = Any
UNSEEN: Any = object()
"""Stands for a final observation that the environment did not give."""
_ALL = "__all__"
_ROLLS = ("possible_agents", "observation_spaces", "_agent_ids", "agents")
"""The attributes that list agents, the most complete first."""


class MultiAgentStep(NamedTuple):
    """What a reset or a step came to."""

    due: Mapping[AgentID, Any]
    """The observations of the agents that may act now."""
    infos: Mapping[AgentID, Any]
    rewards: Mapping[AgentID, Any]
    leaving: dict[AgentID, tuple[bool, Any]]
    """(whether it terminated, its final observation) for each agent that is flagged as done."""
    over: bool = False
    truncated: bool = False
    """Whether agents with no flag of their own were cut short, if the episode is over."""


class MultiAgentAdapter(ABC):
    """One copy of an environment."""

    takes_turns = False
    """Whoever is due must move. Otherwise an agent with no legal action is waiting."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.before_closing: Callable[[MultiAgentStep], None] | None = None
        """Sees a turn-based environment before the closing steps of agents that were cut short."""

    @abstractmethod
    def after_reset(self, result: Any) -> MultiAgentStep: ...

    @abstractmethod
    def step(self, actions: dict[AgentID, Any]) -> MultiAgentStep: ...

    @abstractmethod
    def view_of(self, agent: AgentID) -> Any:
        """What an agent that is not due sees now, or `UNSEEN`."""

    def possible_agents(self, fixed: bool = False) -> list[AgentID]:
        """Those that the environment declares; unless `fixed`, else those that it has now."""
        for name in _ROLLS[:2] if fixed else _ROLLS:
            agents = getattr(self.env, name, None)
            if agents is not None and len(agents):
                return sorted(agents, key=str) if isinstance(agents, set) else list(agents)
        return []

    def spaces(self, agent: AgentID) -> tuple[Space, Space]:
        """(observation space, action space)."""
        return self._space(agent, "observation"), self._space(agent, "action")

    def _space(self, agent: AgentID, what: str) -> Space:
        env = self.env
        found: Any = getattr(env, f"get_{what}_space", None) or getattr(env, f"{what}_space", None)
        try:
            if callable(found):
                found = found(agent)
            elif (by_agent := getattr(env, f"{what}_spaces", None)) is not None:
                found = by_agent[agent]
            if isinstance(found, spaces.Dict) and any(
                one in found.spaces for one in (agent, *self.possible_agents()[:1])
            ):
                found = found[agent]
        except (KeyError, AssertionError):
            found = None
        if not isinstance(found, Space):
            raise EnvError(
                f"the {what} space of agent {agent!r} is not declared. Give it a Gymnasium "
                f"space in {what}_spaces, or give all agents one {what}_space."
            )
        return found


class ParallelAdapter(MultiAgentAdapter):
    """Dicts by agent in and out: PettingZoo's parallel interface, and RLlib's `MultiAgentEnv`."""

    def after_reset(self, result: Any) -> MultiAgentStep:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvError(
                f"reset returned {describe(result)}. Return (observations, infos), two dicts by "
                "agent."
            )
        self._gone: set[AgentID] = set()
        self._views = dict(result[0])
        return MultiAgentStep(self._listed(result[0]), result[1] or {}, {}, {})

    def step(self, actions: dict[AgentID, Any]) -> MultiAgentStep:
        result = self.env.step(actions)
        try:
            observations, rewards, terminated, truncated, infos = result
            self._views.update(observations.items())
            rewards.items()
            flagged = [x for flags in (terminated, truncated) for x, done in flags.items() if done]
        except (TypeError, ValueError, AttributeError):
            raise EnvError(
                "step must return (observations, rewards, terminations, truncations, infos), five "
                "dicts by agent, but it returned "
                f"{[describe(x) for x in result] if isinstance(result, tuple) else result}."
            ) from None
        leaving = {
            agent: (bool(terminated.get(agent)), observations.get(agent, UNSEEN))
            for agent in flagged
            if agent != _ALL
        }
        self._gone.update(leaving)
        for agent in leaving:
            self._views.pop(agent, None)
        due = self._listed(observations)
        if leaving:
            due = {agent: obs for agent, obs in due.items() if agent not in leaving}
        if self._gone:
            self._gone.difference_update(due)
        if terminated.get(_ALL) or truncated.get(_ALL):
            return MultiAgentStep(
                observations, infos or {}, rewards, leaving, True, not terminated.get(_ALL)
            )
        over = not due and self._all_gone(_ALL in terminated or _ALL in truncated)
        return MultiAgentStep(due, infos or {}, rewards, leaving, over, any(truncated.values()))

    def view_of(self, agent: AgentID) -> Any:
        return UNSEEN if agent in self._gone else self._views.get(agent, UNSEEN)

    def _listed(self, observations: Mapping[AgentID, Any]) -> Mapping[AgentID, Any]:
        """Without those that `agents` rules out. Only PettingZoo promises to keep that current."""
        agents = getattr(self.env, "agents", None)
        is_current = callable(getattr(self.env, "action_space", None))
        if agents is None or not (is_current or self._gone) or list(observations) == agents:
            return observations
        listed = set(agents)
        return {
            agent: obs
            for agent, obs in observations.items()
            if agent in listed or not (is_current or agent in self._gone)
        }

    def _all_gone(self, has_all_key: bool) -> bool:
        if has_all_key:
            fixed = self.possible_agents(fixed=True)
            return bool(fixed) and self._gone >= {*fixed, *self._views}
        return self._gone >= set(getattr(self.env, "agents", self._views))


class AECAdapter(MultiAgentAdapter):
    """PettingZoo's AEC interface.

    Rewards are read from `rewards` after live moves alone. Some environments repeat them during
    the closing `step(None)` calls, which `last()` would count again.
    """

    takes_turns = True

    def after_reset(self, result: Any) -> MultiAgentStep:
        return self._turn()

    def step(self, actions: dict[AgentID, Any]) -> MultiAgentStep:
        (action,) = actions.values()
        self.env.step(action)
        return self._turn()

    def view_of(self, agent: AgentID) -> Any:
        return self.env.observe(agent) if agent in self.env.agents else UNSEEN

    def _turn(self) -> MultiAgentStep:
        env = self.env
        rewards, infos = dict(env.rewards), dict(env.infos)
        terminated, truncated = env.terminations, env.truncations
        leaving = {}
        if any(terminated.values()) or any(truncated.values()):
            for agent in env.agents:
                if terminated.get(agent):
                    leaving[agent] = True, UNSEEN
                elif truncated.get(agent):
                    leaving[agent] = False, env.observe(agent)
            if self.before_closing is not None and any(truncated.values()):
                self.before_closing(MultiAgentStep({}, infos, rewards, leaving))
            self._see_off(set(leaving))
        if (leaving or not terminated) and not env.agents:
            return MultiAgentStep({}, infos, rewards, leaving, True)
        mover = env.agent_selection
        due = {mover: env.observe(mover)}
        return MultiAgentStep(due, infos | {mover: env.infos.get(mover)}, rewards, leaving)

    def _see_off(self, done: set[AgentID]) -> None:
        """Take the closing step of each agent that is done, as its turn comes."""
        env = self.env
        for _ in range(len(done) + 1):
            if not env.agents or env.agent_selection not in done:
                return
            env.step(None)
        raise EnvError(
            f"agent {env.agent_selection!r} is done, but keeps its turn after step(None). Begin "
            "step with PettingZoo's _was_dead_step for such an agent."
        )


def adapter_class_for(env: Any) -> type[MultiAgentAdapter] | None:
    """None for an environment with one agent."""
    core = getattr(env, "unwrapped", env)
    has_one_space = isinstance(getattr(env, "observation_space", None), Space)
    if hasattr(type(env), "observe") and hasattr(type(env), "last") and not has_one_space:
        return AECAdapter
    is_rllibs = hasattr(type(env), "get_agent_ids") and any(hasattr(env, x) for x in _ROLLS)
    if is_rllibs or callable(getattr(env, "observation_space", None)):
        return ParallelAdapter
    has_roll = any(hasattr(core, name) for name in _ROLLS)
    if not has_one_space:
        return ParallelAdapter if has_roll else None
    return (
        ParallelAdapter if (has_roll or not isinstance(core, Env)) and _is_by_agent(env) else None
    )


def _is_by_agent(env: Any) -> bool:
    """A lone controller of many robots has `agents` too. Only a reset tells the two apart."""
    try:
        obs, space = env.reset(seed=0)[0], env.observation_space
        if not isinstance(obs, Mapping):
            return False
        if isinstance(space, spaces.Dict):
            return not obs.keys() & space.keys() and all(
                isinstance(x, Mapping) for x in obs.values()
            )
        return all(space.shape is None or np.shape(x) == space.shape for x in obs.values())
    except Exception:  # The stream is about to meet the same fault, and knows where it is.
        return False
