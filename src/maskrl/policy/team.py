"""`Team`: observations by agent in, actions by agent out."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from maskrl.errors import SettingsError, SpaceError
from maskrl.policy import checkpoint
from maskrl.policy.acting import ObsBatch
from maskrl.policy.inputs import read_rows
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.model import Arrays, under
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import AgentView, Script, ScriptedPolicy, random_legal
from maskrl.spec.spaces import describe
from maskrl.validation import whole_number

Member = Policy | ScriptedPolicy


class Team:
    """Named policies, and which agent follows which. Get one from `maskrl.load` or `PPO.policy`.

    `team[name]` is a `Policy`, and iterating gives those names.
    """

    def __init__(
        self, members: dict[str, Member], mapping: PolicyMapping, frozen: Collection[str] = ()
    ) -> None:
        self._members, self._mapping, self._frozen = members, mapping, set(frozen)
        self._rng = np.random.default_rng()

    def __getitem__(self, name: str) -> Policy:
        if not isinstance(policy := self._members.get(str(name)), Policy):
            raise UnknownPolicy(f"The team has no policy {name!r}. It has {list(self)}.")
        return policy

    def __iter__(self) -> Iterator[str]:
        return (name for name, member in self._members.items() if isinstance(member, Policy))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, name: object) -> bool:
        return isinstance(self._members.get(str(name)), Policy)

    def policy_of(self, agent: Any) -> Policy:
        """The policy that this agent follows."""
        return self[self._mapping.name_of(agent)]

    def set_seed(self, seed: int | None) -> None:
        """Make the actions drawn with `deterministic=False` repeatable."""
        self._rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))
        for name in self:
            self[name].set_seed(int(self._rng.integers(2**31)))

    def act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        *,
        mask: Mapping[Any, Any] | None = None,
        deterministic: bool = True,
        on_empty_mask: Any = None,
    ) -> dict[Any, Any]:
        """An action for each agent, from one forward pass for each policy.

        `infos` and `mask` are dicts by agent too. An agent whose mask is empty is waiting and is
        left out, unless `on_empty_mask` gives it a fallback action, "allow_all" or an "error".
        """
        return self._act(observations, infos, mask, deterministic, on_empty_mask, None)

    def episode(self) -> "EpisodeTeam":
        """An object with the same `act`, which holds each agent's memory for one episode."""
        return EpisodeTeam(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a folder of JSON and safetensors, replacing a policy or team saved there."""
        checkpoint.write(Path(path).expanduser(), "policy", *self._saved())

    def __repr__(self) -> str:
        return f"Team({', '.join(self._members)})"

    def _member_for(self, agent: Any) -> tuple[str, Member]:
        name = self._mapping.name_of(agent)
        if name not in self._members:
            raise SettingsError(
                f"Agent {agent!r} is to follow the policy {name!r}, but the team has only "
                f"{list(self._members)}. Map it to one of those with load(path, policies=...)."
            )
        return name, self._members[name]

    def _seats(self, agents: list[Any]) -> list[tuple[Any, ...]]:
        """The sides of a game: each learnt policy's agents, or each agent if one plays for all."""
        by_name = defaultdict(list)
        for agent in agents:
            by_name[self._mapping.find(agent)].append(agent)
        if len(by_name) == 1:
            return [(agent,) for agent in agents]
        return [tuple(x) for name, x in by_name.items() if name and name not in self._frozen]

    def _act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None,
        masks: Mapping[Any, Any] | None,
        deterministic: bool,
        on_empty: Any,
        memories: dict[Any, np.ndarray] | None,
    ) -> dict[Any, Any]:
        infos, masks = {} if infos is None else infos, {} if masks is None else masks
        self._check_by_agent(observations, infos, masks)
        agents_of = defaultdict(list)
        for agent in observations:
            agents_of[self._member_for(agent)[0]].append(agent)
        actions: dict[Any, Any] = {}
        remembered: dict[Any, np.ndarray] = {}
        for name, agents in agents_of.items():
            member = self._members[name]
            agents, obs_batch = _due(member, agents, (observations, infos, masks), on_empty)
            if not agents:
                continue
            if isinstance(member, ScriptedPolicy):
                views = [AgentView(observations[x], infos.get(x), None, x) for x in agents]
                chosen = script_of(name, member)(obs_batch, views, self._rng)
            else:
                obs_batch = _with_memory(member, agents, obs_batch, memories)
                chosen, rnn_states = member._choose(
                    obs_batch, member._noise(len(obs_batch.flat_mask), deterministic)
                )
                remembered.update(
                    () if rnn_states is None else zip(agents, rnn_states, strict=True)
                )
            actions.update(zip(agents, chosen, strict=True))
        if memories is not None:
            memories.update(remembered)
        return {agent: actions[agent] for agent in observations if agent in actions}

    def _check_by_agent(self, observations: Any, infos: Any, masks: Any) -> None:
        for name, value in [("observations", observations), ("infos", infos), ("mask", masks)]:
            if not isinstance(value, Mapping) or "action_mask" in value:
                raise SpaceError(
                    f"{name} is {describe(value)}, but a team takes dicts by agent. For one agent, "
                    "call team.act({agent: obs}, {agent: info}) or team[name].act(obs, info)."
                )
        for agent in masks.keys() - observations.keys():
            raise SpaceError(
                f"mask has an entry for {agent!r}, which has no observation. Add that, or drop the "
                "entry."
            )

    def _saved(self) -> tuple[dict[str, Any], Arrays]:
        members = []
        arrays: Arrays = {}
        for index, (name, member) in enumerate(self._members.items()):
            entry: dict[str, Any] = {"name": name, "frozen": name in self._frozen}
            if isinstance(member, ScriptedPolicy):
                kind = "random" if member.script is random_legal else "code"
                entry |= {"script": kind, "spec": member._spec.to_json()}
            else:
                entry["policy"], own = member._saved()
                arrays |= {f"{index}.{key}": array for key, array in own.items()}
            members.append(entry)
        return {
            "team": members,
            "policies": self._mapping.to_json(),
            "frozen": sorted(self._frozen),
        }, arrays

    def _load(self, description: Mapping[str, Any], arrays: Arrays) -> None:
        """Take the weights of the same team at another time, for the policies that learn."""
        for index, entry in enumerate(description["team"]):
            if entry["name"] in self and entry["name"] not in self._frozen:
                self[entry["name"]]._load(entry["policy"], under(str(index), arrays))


class EpisodeTeam:
    """A team within one episode. An agent keeps its memory while it waits."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._memories: dict[Any, np.ndarray] = {}

    def act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        *,
        mask: Mapping[Any, Any] | None = None,
        deterministic: bool = True,
        on_empty_mask: Any = None,
    ) -> dict[Any, Any]:
        """As `Team.act`. Call it once for each step, in order."""
        arguments = observations, infos, mask, deterministic, on_empty_mask
        return self._team._act(*arguments, self._memories)

    def forget(self, agent: Any) -> None:
        """Clear the memory of an agent that has terminated, if its id can come back."""
        self._memories.pop(agent, None)


class UnknownPolicy(SettingsError, KeyError):
    __str__ = SettingsError.__str__  # KeyError's would put the message in quotes.


def script_of(name: str, member: ScriptedPolicy) -> Script:
    if member.script is None:
        raise SettingsError(
            f"{name!r} was a controller in training, and a checkpoint holds no code. Pass it to "
            f"load or resume as frozen={{{name!r}: controller}} (--frozen {name}=MODULE:NAME), "
            "or leave its agents out."
        )
    return member.script


def _due(
    member: Member, agents: list[Any], given: tuple[Mapping[Any, Any], ...], on_empty: Any
) -> tuple[list[Any], ObsBatch]:
    """Those of the agents that are not waiting, and their decisions."""
    observations, infos, masks = ([column.get(agent) for agent in agents] for column in given)
    obs_batch = read_rows(
        member._spec,
        observations,
        infos,
        masks,
        "error" if on_empty is None else on_empty,
        lambda row: f"agent {agents[row]!r}",
    )
    if (
        on_empty is not None
        or not (waiting := obs_batch.spec.mask_validator.waiting(obs_batch.flat_mask)).any()
    ):
        return agents, obs_batch
    rows = np.flatnonzero(~waiting).tolist()
    return [agents[row] for row in rows], obs_batch.take(rows)


def _with_memory(
    policy: Policy, agents: list[Any], obs_batch: ObsBatch, memories: dict[Any, np.ndarray] | None
) -> ObsBatch:
    if not (width := policy._model.network.rnn_state_size):
        return obs_batch
    if memories is None:
        raise SettingsError(
            "This team has memory, which a lone call would lose. Start each episode with "
            "episode = team.episode(), and call episode.act."
        )
    blank = np.zeros(width, np.float32)
    return obs_batch._replace(rnn_states=np.stack([memories.get(agent, blank) for agent in agents]))
