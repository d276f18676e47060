"""The agents that one player decides for, in all copies of an environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from maskrl.envs.make import holder_of, layers
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import UNSEEN, AgentID, MultiAgentAdapter
from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.errors import MaskError, SpaceError
from maskrl.spec.spaces import describe
from maskrl.spec.spec import PolicySpec
from maskrl.validation import accepts

_MOST_REMEMBERED = 100_000
"""Some environments never use an agent's id twice."""


@dataclass(slots=True, eq=False, kw_only=True)
class EnvSlot(Slot):
    """One copy of an environment with several agents."""

    adapter: MultiAgentAdapter
    slots: dict[AgentID, "AgentSlot"] = field(default_factory=dict)
    """Each agent's latest seat in this episode."""
    returns: dict[AgentID, float] = field(default_factory=dict)
    actions: dict[AgentID, Any] = field(default_factory=dict)
    due: Mapping[AgentID, Any] = field(default_factory=dict)
    matchup: Any = None
    """Who plays whom in this episode, in the terms of the stream's owner."""
    idle: int = 0
    global_state: np.ndarray | None = None
    """What a central critic sees now."""


@dataclass(slots=True, eq=False, kw_only=True)
class AgentSlot(Slot):
    """One agent, from when it joins an episode until it leaves."""

    env_slot: EnvSlot
    group: "AgentGroup"
    pending_reward: float = 0.0
    """Since its latest decision."""
    former: "AgentSlot | None" = None
    """The id's previous seat, which takes its pay until this one decides."""
    has_left: bool = False
    is_over: bool = False
    """The whole episode has ended, so nothing more can be paid."""
    is_settled: bool = False
    """Its last decision has been handed to a learner."""
    is_truncated: bool = False
    final: np.ndarray | None = None
    """The features to bootstrap from, if it was cut short and has any."""
    final_global_state: np.ndarray | None = None

    @property
    def place(self) -> str:
        return f"agent {self.agent!r} in {self.env_slot.place}"


class AgentGroup(ObsReader):
    """`slots` are those that are due. The spec is made when the first agent shows itself."""

    slots: list[AgentSlot]

    def __init__(self, name: str, make_spec: Callable[[FirstReset], PolicySpec]) -> None:
        self.name, self._make_spec = name, make_spec
        self.slots = []
        self.first_reset: FirstReset | None = None
        self._members: set[AgentID] = set()
        self._first_member: AgentID = None
        self._getters: dict[tuple[int, str], tuple[Any, bool]] = {}

    def admit(self, slot: AgentSlot, obs: Any, info: Any) -> None:
        """Refuse an agent whose spaces are not this side's."""
        if slot.agent in self._members:
            return
        if self.first_reset is None:
            spaces, env = slot.env_slot.adapter.spaces(slot.agent), slot.env
            first_reset = FirstReset(
                *spaces,
                obs,
                info,
                find_layers=lambda: layers(env),
                has=lambda name: holder_of(env, name) is not None,
                attribute=partial(self._attribute_of, slot),
            )
            self.bind(slot.agent, first_reset)
        self.check(slot.agent, slot.env_slot.adapter)

    def bind(self, agent: AgentID, first_reset: FirstReset) -> None:
        self._bind(self._make_spec(first_reset))
        self._make_room(16)
        self.first_reset, self._first_member = first_reset, agent

    def check(self, agent: AgentID, adapter: MultiAgentAdapter) -> None:
        spec, spaces = self.spec, adapter.spaces(agent)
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

    def call(self, slot: AgentSlot, obs: Any, info: Any) -> None:
        """Make this seat due."""
        if (row := len(self.slots)) == len(self._reads):
            _, features, flat_mask = self._all
            self._make_room(2 * row)
            self._all.features[:row], self._all.flat_mask[:row] = features, flat_mask
        self._observe(slot, obs, info, row)
        self.slots.append(slot)

    def excuse_waiting(self) -> None:
        """Those with no legal action are not due after all, unless a fallback is set for them."""
        count = len(self.slots)
        if not (count and isinstance(empty := self.spec.on_empty_mask, str) and empty == "error"):
            return
        _, features, flat_mask = self._all
        if (waiting := self.spec.mask_validator.waiting(flat_mask[:count])).any():
            rows = np.flatnonzero(~waiting)
            features[: len(rows)], flat_mask[: len(rows)] = features[rows], flat_mask[rows]
            self.slots = [self.slots[row] for row in rows.tolist()]

    def decisions(self) -> DecisionBatch:
        count, (slots, features, flat_mask) = len(self.slots), self._all
        return DecisionBatch(slots[:count], features[:count], flat_mask[:count])

    def play(self, actions: list[Any]) -> None:
        """An action for each seat that is due, to be sent with the next step."""
        for slot, action in zip(self.slots, actions, strict=True):
            slot.env_slot.actions[slot.agent] = action
            if slot.former is not None:
                slot.former.is_over, slot.former = True, None

    def cut_short(self, slot: AgentSlot, obs: Any, info: Any) -> None:
        slot.is_truncated = True
        if obs is not UNSEEN:
            slot.final = self._final_features(slot, obs, info)

    def _attribute_of(self, slot: AgentSlot, name: str) -> Any:
        """A method may take the agent. Otherwise there is a dict by agent, or the mover's mask."""
        if (key := (slot.index, name)) not in self._getters:
            holder = holder_of(slot.env, name)
            getter = getattr(holder, name)
            self._getters[key] = holder, callable(getter) and accepts(getter, 1)
        holder, takes_agent = self._getters[key]
        value = getattr(holder, name)
        if takes_agent:
            return value(slot.agent)
        value = value() if callable(value) else value
        if isinstance(value, Mapping) and slot.agent in value:
            return value[slot.agent]
        if slot.env_slot.adapter.takes_turns or len(slot.env_slot.due) <= 1:
            return value
        raise MaskError(
            f"env.{name} gave {describe(value)}, and several agents are due. Give a dict by agent, "
            "or make it a method that takes the agent."
        )
