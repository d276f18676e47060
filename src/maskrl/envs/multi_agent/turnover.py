"""Bounds what an endless episode keeps about agents that have left, where ids are never reused."""

from maskrl.envs.multi_agent.group import EnvSlot

EARLIER_AGENTS = "(earlier agents)"
"""The key under which an episode's `returns` has the sum of those of forgotten agents."""
_KEPT_IN_ALL = 20_000
_KEPT_BY_EACH_COPY = 1_000
"""How many agents that have left the copies remember together, and each of them at least."""


class Turnover:
    """The limit on how many agents each copy of an environment remembers after they have left."""

    def __init__(self, copies: int) -> None:
        self._kept = max(_KEPT_IN_ALL // copies, _KEPT_BY_EACH_COPY)
        self._next_check = [self._kept] * copies
        """The number of agents at which each copy is looked through again."""

    def begin_episode(self, env_slot: EnvSlot) -> None:
        self._next_check[env_slot.index] = self._kept

    def limit(self, env_slot: EnvSlot) -> None:
        """Forget those who left longest ago, if there are too many. Declared agents are kept."""
        returns = env_slot.returns
        if len(returns) <= self._next_check[env_slot.index]:
            return
        slots = env_slot.slots
        listed = {*env_slot.adapter.possible_agents(), *getattr(env_slot.env, "agents", ())}
        never_due = [agent for agent in returns if agent not in slots and agent != EARLIER_AGENTS]
        have_left = [agent for agent, slot in slots.items() if slot.has_left]
        forgotten = [x for x in (*never_due, *have_left) if x not in listed][: -self._kept]
        for agent in forgotten:
            returns[EARLIER_AGENTS] = returns.get(EARLIER_AGENTS, 0.0) + returns.pop(agent)
            if agent in slots:
                slots.pop(agent).stop_rewards()
        env_slot.adapter.forget(forgotten)
        self._next_check[env_slot.index] = len(returns) + self._kept // 8
