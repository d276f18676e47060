"""`PolicyGroup`: the policies of a run or a team by name, and which agent follows which."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from maskrl.errors import SettingsError
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import Script, ScriptedPolicy, random_legal
from maskrl.spec.spec import PolicySpec

Member = Policy | ScriptedPolicy

SINGLE_AGENT = ""
"""The name of a lone agent's policy. No name in a team can be empty."""


class PolicyGroup:
    """Policies by name. A `Team` is the public face of one, and a lone agent is a group of one."""

    def __init__(
        self, members: dict[str, Member], mapping: PolicyMapping, frozen: Collection[str] = ()
    ) -> None:
        self.members = members
        """In training, a member is added when the first agent that follows it appears."""
        self.mapping = mapping
        self.frozen = set(frozen)
        """The names of the members that do not learn."""

    @classmethod
    def of_one(cls, policy: Policy) -> "PolicyGroup":
        return cls({SINGLE_AGENT: policy}, PolicyMapping(None))

    @property
    def is_team(self) -> bool:
        return SINGLE_AGENT not in self.members

    def policies(self) -> dict[str, Policy]:
        """Return the members that have a network."""
        return {name: x for name, x in self.members.items() if isinstance(x, Policy)}

    def trainable(self) -> dict[str, Model]:
        """Return the model of each policy that learns."""
        return {name: x._model for name, x in self.policies().items() if name not in self.frozen}

    def member_for(self, agent: Any) -> tuple[str, Member]:
        """Return the name and the member that this agent follows."""
        name = self.mapping.name_of(agent)
        if name not in self.members:
            raise SettingsError(
                f"Agent {agent!r} is to follow the policy {name!r}, but the team has only "
                f"{list(self.members)}. Map it to one of those with load(path, policies=...)."
            )
        return name, self.members[name]

    def seats(self, agents: list[Any]) -> list[tuple[Any, ...]]:
        """Return a game's sides: each learnt policy's agents, or each agent if all share one."""
        agents_by_name = defaultdict(list)
        for agent in agents:
            agents_by_name[self.mapping.find(agent)].append(agent)
        if len(agents_by_name) == 1:
            return [(agent,) for agent in agents]
        return [tuple(x) for name, x in agents_by_name.items() if name and name not in self.frozen]

    def to_checkpoint(self) -> tuple[dict[str, Any], StateDict]:
        """Return the description and the arrays that a saved policy or team consists of."""
        if not self.is_team:
            return self.policies()[SINGLE_AGENT]._to_checkpoint()
        entries = []
        arrays: StateDict = {}
        for index, (name, member) in enumerate(self.members.items()):
            entry: dict[str, Any] = {"name": name, "frozen": name in self.frozen}
            if isinstance(member, ScriptedPolicy):
                entry["script"] = "random" if member.script is random_legal else "code"
                entry["spec"] = member.spec.to_json()
            else:
                entry["policy"], state = member._to_checkpoint()
                arrays |= add_prefix(str(index), state)
            entries.append(entry)
        description = {
            "team": entries,
            "policies": self.mapping.to_json(),
            "frozen": sorted(self.frozen),
        }
        return description, arrays

    def load_weights(self, description: Mapping[str, Any], arrays: StateDict) -> None:
        """Give the policies that learn their weights from a checkpoint of the same group."""
        models = self.trainable()
        if not self.is_team:
            models[SINGLE_AGENT].load_state_dict(arrays)
            return
        for index, entry in enumerate(description["team"]):
            if entry["name"] in models:
                models[entry["name"]].load_state_dict(strip_prefix(str(index), arrays))


def place_of(name: str) -> str:
    """Return how a message names this policy. A lone agent's needs no name."""
    return "" if name == SINGLE_AGENT else f"policy {name!r}"


def spec_of(member: Member) -> PolicySpec:
    return member.spec if isinstance(member, ScriptedPolicy) else member._model.spec


def script_of(name: str, member: ScriptedPolicy) -> Script:
    """Return the member's script, or say how to pass it in again."""
    if member.script is None:
        raise SettingsError(
            f"{name!r} was a controller in training, and a checkpoint holds no code. Pass it to "
            f"load or resume as frozen={{{name!r}: controller}} (--frozen {name}=MODULE:NAME), "
            "or leave its agents out."
        )
    return member.script
