"""An environment's spaces and where its masks are, from one reset."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from gymnasium import Space

from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset, find_mask
from maskrl.envs.multi_agent.group import AgentGroup, AgentSlot, EnvSlot
from maskrl.envs.ownership import make_runner
from maskrl.envs.reader import seeded_reset
from maskrl.envs.seeding import GlobalRandomness
from maskrl.errors import SettingsError
from maskrl.spec.masks.source import MaskArgument, MaskSource
from maskrl.spec.spec import PolicySpec

Findings = tuple[Space, Space, MaskSource | None]


@dataclass(frozen=True)
class EnvInfo:
    by_agent: dict[Any, Findings]
    """Under None if there is one agent."""

    def of(self, agent: Any) -> Findings:
        """A log may have an agent's id, its position, or neither."""
        found = list(self.by_agent.values())
        by_text = dict(zip(map(str, self.by_agent), found, strict=True))
        if all(other[:2] == found[0][:2] for other in found):
            return next((x for x in found if x[2] is not None), found[0])
        if str(agent) in by_text:
            return by_text[str(agent)]
        raise SettingsError(
            f"The log's agent {agent!r} is not among the environment's {list(by_text)[:20]}, whose "
            "spaces differ. Leave env= out, and the spaces are inferred."
        )


class _Seen(Exception):
    """Ends a stream's start once it has shown its first look."""


class _Nobody:
    wants_steps = False

    def step(self, step: Any) -> None:
        pass

    def episode_end(self, episode: Any) -> dict[str, float]:
        return {}


def read_env_info(env_set: EnvSet, mask: MaskArgument) -> EnvInfo:
    found: dict[Any, Findings] = {}
    agent = None

    def note(first_reset: FirstReset) -> PolicySpec:
        found[agent] = (
            first_reset.observation_space,
            first_reset.action_space,
            find_mask(mask, first_reset, "pairs"),
        )
        raise _Seen

    with GlobalRandomness(0).in_force():
        if env_set.adapter_class is None:
            with suppress(_Seen):
                make_runner(env_set, count(), _Nobody()).start(note)
            return EnvInfo(found)
        adapter = env_set.adapters()[0]
        env_slot = EnvSlot(0, adapter.env, adapter=adapter)
        turn = adapter.after_reset(seeded_reset(env_slot, 0))
        env_slot.due = turn.due
        found |= {one: (*adapter.spaces(one), None) for one in adapter.possible_agents()}
        for agent, obs in turn.due.items():
            group = AgentGroup("", note)
            slot = AgentSlot(0, adapter.env, agent=agent, env_slot=env_slot, group=group)
            with suppress(_Seen):
                group.admit(slot, obs, turn.infos.get(agent))
    return EnvInfo(found)
