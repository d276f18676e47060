"""Reads an environment's spaces, and where its masks are, from one reset."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, NoReturn

from gymnasium import Space

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import EnvSet
from maskrl.envs.make_runner import make_runner
from maskrl.envs.mask_detection import FirstReset, find_mask
from maskrl.envs.multi_agent.adapters import AgentID, MultiAgentAdapter
from maskrl.envs.multi_agent.group import AgentGroup, AgentSlot, EnvSlot
from maskrl.envs.reader import seeded_reset
from maskrl.envs.seeding import GlobalRandomness
from maskrl.errors import SettingsError
from maskrl.spec.masks.source import MaskArgument, MaskSource


class AgentInfo(NamedTuple):
    """One agent's spaces, and where its mask is."""

    observation_space: Space
    action_space: Space
    mask_source: MaskSource | None
    """None for an agent that was not due at the reset."""

    @property
    def spaces(self) -> tuple[Space, Space]:
        return self.observation_space, self.action_space


@dataclass(frozen=True)
class EnvInfo:
    """What one reset of an environment showed about each of its agents."""

    by_agent: dict[AgentID, AgentInfo]
    """The agent of a single-agent environment is under None."""

    def of(self, agent: Any) -> AgentInfo:
        """Return the info for an agent of a log, which may give its id, its position or neither.

        The id matters only where the agents' spaces differ.
        """
        infos = list(self.by_agent.values())
        if all(info.spaces == infos[0].spaces for info in infos):
            return next((info for info in infos if info.mask_source is not None), infos[0])
        by_text = {str(agent_id): info for agent_id, info in self.by_agent.items()}
        if str(agent) in by_text:
            return by_text[str(agent)]
        raise SettingsError(
            f"The log's agent {agent!r} is not among the environment's {list(by_text)[:20]}, whose "
            "spaces differ. Leave env= out, and the spaces are inferred."
        )


class _FirstResetSeen(Exception):
    """The signal that stops a runner or an agent group once it has shown its first reset."""


class _NoHooks:
    """The `EnvHooks` of a runner that takes no step."""

    wants_steps = False

    def step(self, step: Step) -> None:
        pass

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]:
        return {}


def read_env_info(env_set: EnvSet, mask: MaskArgument) -> EnvInfo:
    """Reset the first environment, and return what that shows."""
    reader = _EnvInfoReader(mask)
    with GlobalRandomness(0).in_force():
        if env_set.adapter_class is None:
            reader.read_single_agent(env_set)
        else:
            reader.read_multi_agent(env_set.adapters()[0])
    return EnvInfo(reader.by_agent)


class _EnvInfoReader:
    """A collector of `AgentInfo`s, which takes each first reset where a spec would be made."""

    def __init__(self, mask: MaskArgument) -> None:
        self.by_agent: dict[AgentID, AgentInfo] = {}
        self._mask = mask

    def read_single_agent(self, env_set: EnvSet) -> None:
        runner = make_runner(env_set, count(), _NoHooks())
        with suppress(_FirstResetSeen):
            runner.start(partial(self._record, None))

    def read_multi_agent(self, adapter: MultiAgentAdapter) -> None:
        env_slot = EnvSlot(0, adapter.env, adapter=adapter)
        outcome = adapter.after_reset(seeded_reset(env_slot, 0))
        env_slot.due = outcome.due
        for agent in adapter.possible_agents():
            self.by_agent[agent] = AgentInfo(*adapter.spaces(agent), mask_source=None)
        for agent, obs in outcome.due.items():
            group = AgentGroup("", partial(self._record, agent))
            slot = AgentSlot(0, adapter.env, agent=agent, env_slot=env_slot, group=group)
            with suppress(_FirstResetSeen):
                group.admit(slot, obs, outcome.infos.get(agent))

    def _record(self, agent: AgentID, first_reset: FirstReset) -> NoReturn:
        self.by_agent[agent] = AgentInfo(
            observation_space=first_reset.observation_space,
            action_space=first_reset.action_space,
            mask_source=find_mask(self._mask, first_reset, "pairs"),
        )
        raise _FirstResetSeen
