"""`Team`: observations by agent in, actions by agent out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from maskrl.engine.obs_batch import ObsBatch
from maskrl.errors import SettingsError, SpaceError
from maskrl.policy import checkpoint
from maskrl.policy.group import SINGLE_AGENT, Member, PolicyGroup, script_of, spec_of
from maskrl.policy.inputs import read_rows
from maskrl.policy.policy import Policy
from maskrl.policy.randomness import current_rng, seeded_rng
from maskrl.policy.scripted import AgentView, ScriptedPolicy
from maskrl.spec.spaces import describe


class Team:
    """The policies of several agents, each with a name, and which agent follows which.

    Get one from `maskrl.load` or `PPO.policy`. `team[name]` is a `Policy`, and iterating gives
    those names.
    """

    def __init__(self, group: PolicyGroup) -> None:
        self._group = group
        self._rng: np.random.Generator | None = None

    def __getitem__(self, name: str) -> Policy:
        policy = self._group.members.get(str(name))
        if not isinstance(policy, Policy):
            raise UnknownPolicy(f"The team has no policy {name!r}. It has {list(self)}.")
        return policy

    def __iter__(self) -> Iterator[str]:
        return iter(self._group.policies())

    def __len__(self) -> int:
        return len(self._group.policies())

    def __contains__(self, name: object) -> bool:
        return isinstance(self._group.members.get(str(name)), Policy)

    def policy_of(self, agent: Any) -> Policy:
        """Return the policy that this agent follows."""
        return self[self._group.mapping.name_of(agent)]

    def set_seed(self, seed: int | None) -> None:
        """Make the sampled actions of all members repeatable, as `Policy.set_seed` does."""
        self._rng = seeded_rng(seed)
        for policy in self._group.policies().values():
            policy.set_seed(None if self._rng is None else int(self._rng.integers(2**31)))

    def act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        *,
        mask: Mapping[Any, Any] | None = None,
        deterministic: bool | None = None,
        on_empty_mask: Any = None,
    ) -> dict[Any, Any]:
        """Return a dict with a legal action for each agent. Each policy runs one forward pass.

        Args:
            observations: Each agent's observation, by its id.
            infos, mask: As `info` and `mask` for `Policy.act`, in dicts by agent.
            deterministic: As for `Policy.act`.
            on_empty_mask: `"error"`, `"allow_all"` or a fallback action. Default: an agent whose
                mask allows nothing is taken to be waiting, and is left out of the result.
        """
        return self._act(observations, infos, mask, deterministic, on_empty_mask, rnn_states=None)

    def episode(self) -> "EpisodeTeam":
        """Return an `EpisodeTeam`, which has the same `act` and holds one episode's memories."""
        return EpisodeTeam(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Save the team in a folder that `maskrl.load` opens, replacing a policy or team there."""
        checkpoint.write_policy(Path(path).expanduser(), *self._group.to_checkpoint())

    def __repr__(self) -> str:
        return f"Team({', '.join(self._group.members)})"

    def _act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None,
        masks: Mapping[Any, Any] | None,
        deterministic: bool | None,
        on_empty_mask: Any,
        rnn_states: dict[Any, np.ndarray] | None,
    ) -> dict[Any, Any]:
        """Act for all agents. Their `rnn_states` move on only if every one of them succeeds."""
        infos = {} if infos is None else infos
        masks = {} if masks is None else masks
        _check_by_agent(observations, infos, masks)
        agents_by_name = defaultdict(list)
        for agent in observations:
            name, _ = self._group.member_for(agent)
            agents_by_name[name].append(agent)

        actions: dict[Any, Any] = {}
        next_rnn_states: dict[Any, np.ndarray] = {}
        for name, agents in agents_by_name.items():
            member = self._group.members[name]
            agents, batch = _read_due(member, agents, observations, infos, masks, on_empty_mask)
            if not agents:
                continue
            if isinstance(member, ScriptedPolicy):
                views = [AgentView(observations[x], infos.get(x), None, x) for x in agents]
                chosen = script_of(name, member)(batch, views, current_rng(self._rng))
            else:
                batch.rnn_states = _stack_rnn_states(member, agents, rnn_states)
                chosen, after = member._sample(batch, deterministic)
                member._watch(batch)
                if after is not None:
                    next_rnn_states.update(zip(agents, after, strict=True))
            actions.update(zip(agents, chosen, strict=True))
        if rnn_states is not None:
            rnn_states.update(next_rnn_states)
        return {agent: actions[agent] for agent in observations if agent in actions}


class EpisodeTeam:
    """A team within one episode, which holds the recurrent state of each agent with memory.

    Get a new one from `Team.episode` at the start of each episode. An agent keeps its memory while
    it waits.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._rnn_states: dict[Any, np.ndarray] = {}

    def act(
        self,
        observations: Mapping[Any, Any],
        infos: Mapping[Any, Any] | None = None,
        *,
        mask: Mapping[Any, Any] | None = None,
        deterministic: bool | None = None,
        on_empty_mask: Any = None,
    ) -> dict[Any, Any]:
        """Return actions as `Team.act` does. Call it once for each step, in order."""
        return self._team._act(
            observations, infos, mask, deterministic, on_empty_mask, self._rnn_states
        )

    def forget(self, agent: Any) -> None:
        """Clear the memory of an agent that has terminated, if its id can come back."""
        self._rnn_states.pop(agent, None)


class UnknownPolicy(SettingsError, KeyError):
    """The error for a name that a team does not have."""

    __str__ = SettingsError.__str__  # KeyError's would put the message in quotes.


def group_of(policy: Policy | Team) -> PolicyGroup:
    """Return the group behind what a user holds."""
    return policy._group if isinstance(policy, Team) else PolicyGroup.of_one(policy)


def policy_or_team(group: PolicyGroup) -> Policy | Team:
    """Return a group as users get it."""
    return Team(group) if group.is_team else group.policies()[SINGLE_AGENT]


def _check_by_agent(observations: Any, infos: Any, masks: Any) -> None:
    for name, value in [("observations", observations), ("infos", infos), ("mask", masks)]:
        if not isinstance(value, Mapping) or "action_mask" in value:
            raise SpaceError(
                f"{name} is {describe(value)}, but a team takes dicts by agent. For one agent, "
                "call team.act({agent: obs}, {agent: info}) or team[name].act(obs, info)."
            )
    unobserved = [agent for agent in masks if agent not in observations]
    if unobserved:
        raise SpaceError(
            f"mask has an entry for {unobserved[0]!r}, which has no observation. Add that, or drop "
            "the entry."
        )


def _read_due(
    member: Member,
    agents: list[Any],
    observations: Mapping[Any, Any],
    infos: Mapping[Any, Any],
    masks: Mapping[Any, Any],
    on_empty_mask: Any,
) -> tuple[list[Any], ObsBatch]:
    """Return those of the agents that are not waiting, and their decisions."""
    batch = read_rows(
        spec_of(member),
        [observations.get(agent) for agent in agents],
        [infos.get(agent) for agent in agents],
        [masks.get(agent) for agent in agents],
        "error" if on_empty_mask is None else on_empty_mask,
        lambda row: f"agent {agents[row]!r}",
    )
    if on_empty_mask is not None:
        return agents, batch
    is_waiting = batch.spec.mask_validator.empty_rows(batch.masks)
    if not is_waiting.any():
        return agents, batch
    rows = np.flatnonzero(~is_waiting).tolist()
    return [agents[row] for row in rows], batch.take(rows)


def _stack_rnn_states(
    policy: Policy, agents: list[Any], rnn_states: dict[Any, np.ndarray] | None
) -> np.ndarray | None:
    size = policy._model.network.rnn_state_size
    if not size:
        return None
    if rnn_states is None:
        raise SettingsError(
            "This team has memory, which a lone call would lose. Start each episode with "
            "episode = team.episode(), and call episode.act."
        )
    blank = np.zeros(size, np.float32)
    return np.stack([rnn_states.get(agent, blank) for agent in agents])
