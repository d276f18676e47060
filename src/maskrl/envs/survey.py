"""An environment's spaces and where its masks are, from one reset."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from gymnasium import Space

from maskrl.envs.detection import FirstLook, find_mask
from maskrl.envs.opening import Opened
from maskrl.envs.reader import seeded_reset
from maskrl.envs.seeding import GlobalRandomness
from maskrl.envs.side import AgentSeat, Side, Table
from maskrl.envs.streams import stream_of
from maskrl.errors import SettingsError
from maskrl.spec.mask_source import MaskArgument, MaskSource
from maskrl.spec.spec import Spec

Findings = tuple[Space, Space, MaskSource | None]


@dataclass(frozen=True)
class Survey:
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


def survey(opened: Opened, mask: MaskArgument) -> Survey:
    found: dict[Any, Findings] = {}
    agent = None

    def note(look: FirstLook) -> Spec:
        found[agent] = look.observation_space, look.action_space, find_mask(mask, look, "pairs")
        raise _Seen

    with GlobalRandomness(0).in_force():
        if opened.kind is None:
            with suppress(_Seen):
                stream_of(opened, count(), _Nobody()).start(note)
            return Survey(found)
        game = opened.games()[0]
        table = Table(0, game.env, game=game)
        turn = game.after_reset(seeded_reset(table, 0))
        table.due = turn.due
        found |= {one: (*game.spaces(one), None) for one in game.possible_agents()}
        for agent, obs in turn.due.items():
            side = Side("", note)
            seat = AgentSeat(0, game.env, agent=agent, table=table, side=side)
            with suppress(_Seen):
                side.admit(seat, obs, turn.infos.get(agent))
    return Survey(found)
