"""The slots of a multi-agent environment, and the group of agents that one player decides for."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.envs.make import holder_of, layers
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import UNSEEN, AgentID, MultiAgentAdapter, MultiAgentStep
from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.envs.watch.wrappers import Who, WrapperTrace
from maskrl.errors import EpisodePlace, MaskError, SpaceError
from maskrl.spec.spaces import describe
from maskrl.spec.spec import PolicySpec
from maskrl.validation import accepts, is_number

_MAX_CHECKED_AGENTS = 10_000
"""How many checked agents a group remembers. Some environments never use an id twice."""
_INITIAL_ROWS = 16
"""The rows that a group starts with. They double whenever more agents are due."""


@dataclass(slots=True, eq=False, kw_only=True)
class EnvSlot(Slot):
    """One copy of an environment with several agents."""

    adapter: MultiAgentAdapter
    slots: dict[AgentID, "AgentSlot"] = field(default_factory=dict)
    """Each agent's latest slot in this episode."""
    returns: dict[AgentID, float] = field(default_factory=dict)
    actions: dict[AgentID, Any] = field(default_factory=dict)
    """The actions for the next step, as the groups hand them in."""
    due: Mapping[AgentID, Any] = field(default_factory=dict)
    """The observations of the agents that may act now."""
    matchup: Any = None
    """Who plays whom in this episode, as the `AgentRouter` gave it."""
    idle_steps: int = 0
    """How many steps in a row nobody has acted in."""
    global_state: np.ndarray | None = None
    """What a central critic sees now."""
    clock: float = 0.0
    """With `duration=`, the time since the episode began."""


@dataclass(slots=True, eq=False, kw_only=True)
class AgentSlot(Slot):
    """One agent, from when it joins an episode until it leaves."""

    env_slot: EnvSlot
    group: "AgentGroup"
    pending_reward: float = 0.0
    """The sum of its rewards since its latest decision. With `duration=`, they are discounted."""
    pending_costs: Any = 0.0
    """The same for the values that `limits=` bounds."""
    decided_at: float = 0.0
    left_at: float | None = None
    """When it last decided and when it left, by its copy's `clock`."""
    former: "AgentSlot | None" = None
    """The slot that this id had before it rejoined, which gets its rewards until it decides."""
    has_left: bool = False
    is_over: bool = False
    """Whether it can get no more rewards: the episode has ended, or its successor has decided."""
    is_settled: bool = False
    """Whether its last decision has been handed to a learner."""
    is_truncated: bool = False
    final_features: np.ndarray | None = None
    """The features to bootstrap from, if it was truncated and has any."""
    final_global_state: np.ndarray | None = None

    @property
    def whole(self) -> EnvSlot:
        return self.env_slot

    @property
    def place(self) -> EpisodePlace:
        return self.env_slot.place.for_agent(self.agent)

    @property
    def pending_time(self) -> float:
        """How long its latest decision has lasted."""
        return (self.env_slot.clock if self.left_at is None else self.left_at) - self.decided_at

    def begin_decision(self) -> None:
        self.pending_reward = self.pending_costs = 0.0
        self.decided_at = self.env_slot.clock

    def stop_rewards(self) -> None:
        """Mark that this agent's last decision has all that it will get."""
        self.is_over = True
        if self.former is not None:
            self.former.is_over = True


class AgentGroup(ObsReader):
    """The agents that one player decides for, in all copies of an environment.

    They share one spec, which is made when the first of them is admitted.
    """

    slots: list[AgentSlot]
    """The agents that are due now."""

    def __init__(self, name: str, make_spec: Callable[[FirstReset], PolicySpec]) -> None:
        self.name = name
        self.slots = []
        self.gamma = 1.0
        """What a unit of time discounts a reward by, until its agent's next decision."""
        self.first_reset: FirstReset | None = None
        """What the spec was made from, or None until it has been."""
        self._make_spec = make_spec
        self._first_agent: AgentID = None
        self._checked_agents: set[AgentID] = set()
        self._getters: dict[tuple[int, str], tuple[Any, bool]] = {}
        """By copy and attribute name: the layer that has it, and whether it takes the agent."""

    def admit(self, slot: AgentSlot, obs: Any, info: Any) -> None:
        """Make the spec from this agent if it is the first, and check that its spaces fit."""
        if slot.agent in self._checked_agents:
            return
        if self.first_reset is None:
            self.bind(slot.agent, self._first_reset_of(slot, obs, info))
        self.check(slot.agent, slot.env_slot.adapter)

    def bind(self, agent: AgentID, first_reset: FirstReset) -> None:
        """Make the group's spec from this agent's first reset."""
        self._set_spec(self._make_spec(replace(first_reset, watch=self.watch)))
        self._allocate_rows(_INITIAL_ROWS)
        self.first_reset = first_reset
        self._first_agent = agent

    def check(self, agent: AgentID, adapter: MultiAgentAdapter) -> None:
        """Refuse an agent whose spaces do not fit the group's spec."""
        spec = self.spec
        observation_space, action_space = adapter.spaces(agent)
        if (
            observation_space is not spec.observation_space
            or action_space is not spec.actions.space
        ):
            try:
                spec.check_fits(observation_space, action_space)
            except (SpaceError, MaskError) as error:
                raise SpaceError(
                    f"Agent {agent!r} has the spaces {observation_space} and {action_space}, so it "
                    f"cannot share the policy {self.name!r} with {self._first_agent!r}, which has "
                    f"{spec.observation_space} and {spec.actions.space}. Give it a policy of its "
                    "own in policies=."
                ) from error
        if len(self._checked_agents) > _MAX_CHECKED_AGENTS:
            self._checked_agents.clear()
        self._checked_agents.add(agent)

    def add_due(self, slot: AgentSlot, obs: Any, info: Any) -> None:
        """Make this slot due, with this observation."""
        row = len(self.slots)
        if row == len(self._row_readers):
            filled = self._rows
            self._allocate_rows(2 * row)
            self._write_features(slice(row), filled.features)
            self._rows.masks[:row] = filled.masks
        self._observe(slot, obs, info, row)
        self.slots.append(slot)

    def drop_waiting(self) -> None:
        """Take those with no legal action out of the due slots, unless there is a fallback."""
        count = len(self.slots)
        if not count:
            return
        on_empty_mask = self.spec.on_empty_mask  # A fallback action may be an array.
        if not (isinstance(on_empty_mask, str) and on_empty_mask == "error"):
            return
        _, features, flat_mask = self._rows
        is_waiting = self.spec.mask_validator.empty_rows(flat_mask[:count])
        if is_waiting.any():
            rows = np.flatnonzero(~is_waiting)
            features[: len(rows)] = features[rows]
            flat_mask[: len(rows)] = flat_mask[rows]
            self.slots = [self.slots[row] for row in rows.tolist()]

    def decisions(self) -> DecisionBatch:
        count = len(self.slots)
        slots, features, flat_mask = self._rows
        return DecisionBatch(slots[:count], features[:count], flat_mask[:count])

    def play(self, actions: list[Any]) -> None:
        """Hand in an action for each slot that is due, to be sent with the next step."""
        for slot, action in zip(self.slots, actions, strict=True):
            slot.env_slot.actions[slot.agent] = action
            if slot.former is not None:
                slot.former.is_over = True
                slot.former = None

    def truncate(self, slot: AgentSlot, obs: Any, info: Any) -> None:
        """Mark a slot as truncated, and keep its final features if it has a final observation."""
        slot.is_truncated = True
        if obs is not UNSEEN:
            slot.final_features = self._final_features(slot, obs, info)
            if self.keeps_final_masks:
                slot.final_mask = self._read_final_mask(slot, obs, info)

    def _first_reset_of(self, slot: AgentSlot, obs: Any, info: Any) -> FirstReset:
        env = slot.env
        observation_space, action_space = slot.env_slot.adapter.spaces(slot.agent)
        return FirstReset(
            observation_space=observation_space,
            action_space=action_space,
            obs=obs,
            info=info,
            find_layers=lambda: layers(env),
            has_attribute=lambda name: holder_of(env, name) is not None,
            read_attribute=partial(self._attribute_of, slot),
            place=slot.place,
            watch=self.watch,
            agent=slot.agent,
        )

    def _action_space_of(self, slot: AgentSlot) -> Space:
        return slot.env_slot.adapter.spaces(slot.agent)[1]

    def _trace_of(self, slot: AgentSlot) -> tuple[WrapperTrace, Who]:
        env_slot = slot.env_slot
        if env_slot.trace is None:
            env_slot.trace = WrapperTrace(slot.env, has_agents=True)
        # Several groups may share the copy, so each asks for one step at a time.
        vars(env_slot.adapter)["step"] = partial(self._watched_step, env_slot, env_slot.trace)
        return env_slot.trace, slot.agent

    @staticmethod
    def _watched_step(
        env_slot: EnvSlot, trace: WrapperTrace, actions: dict[AgentID, Any]
    ) -> MultiAgentStep:
        """Stand in for one `step` of the copy's adapter, and show it to its agents' watches."""
        del vars(env_slot.adapter)["step"]
        slots = [env_slot.slots[agent] for agent in actions]
        watches = {x: x.group._watch for x in slots if x.group._watch is not None}
        with ExitStack() as stack:
            for watch in set(watches.values()):
                stack.enter_context(watch.judging_failure())
            stack.enter_context(trace.stepping())
            outcome = env_slot.adapter.step(dict(actions))
        for slot, watch in watches.items():
            reward = outcome.rewards.get(slot.agent, 0.0)
            terminated, _ = outcome.leaving.get(slot.agent, (False, None))
            if is_number(reward):  # The runner refuses any other.
                watch.see_outcome(slot, actions[slot.agent], float(reward), terminated)
        if not watches:
            env_slot.trace = None
        return outcome

    def _attribute_of(self, slot: AgentSlot, name: str) -> Any:
        """Return the agent's share of an attribute.

        That is a method that takes the agent, a dict by agent, or the value for the only mover.
        """
        key = slot.index, name
        if key not in self._getters:
            holder = holder_of(slot.env, name)
            getter = getattr(holder, name)
            self._getters[key] = holder, callable(getter) and accepts(getter, 1)
        holder, takes_agent = self._getters[key]
        value = getattr(holder, name)
        if takes_agent:
            return value(slot.agent)
        if callable(value):
            value = value()
        if isinstance(value, Mapping) and slot.agent in value:
            return value[slot.agent]
        if slot.env_slot.adapter.takes_turns or len(slot.env_slot.due) <= 1:
            return value
        raise MaskError(
            f"env.{name} gave {describe(value)}, and several agents are due. Give a dict by agent, "
            "or make it a method that takes the agent."
        )
