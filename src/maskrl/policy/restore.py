"""From what was saved, and the code that a checkpoint cannot hold, to a `Policy` or a `Team`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from maskrl.errors import MaskRLError, SettingsError
from maskrl.policy.mapping import PoliciesArgument, PolicyMapping
from maskrl.policy.model import Arrays, Model, under
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy, random_legal, script_for
from maskrl.policy.team import Member, Team
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

_PER_POLICY = ("encoder", "rule", "mask")


@dataclass(frozen=True)
class UserCode:
    """The first three are for all policies, or dicts by a policy's name."""

    encoder: Any = None
    rule: Any = None
    mask: Any = None
    device: str | torch.device = "cpu"
    policies: PoliciesArgument = None
    frozen: Mapping[str, Any] | None = None

    def of(self, name: str) -> "UserCode":
        """One policy's share."""
        own = {key: value.get(name) for key, value in self._by_name().items()}
        return replace(self, **own)

    def check_names(self, names: Collection[str]) -> None:
        if not isinstance(self.frozen, Mapping | None):
            raise SettingsError('frozen= takes players by name, such as {"rival": "runs/old"}.')
        for key, value in (self._by_name() | {"frozen": self.frozen or {}}).items():
            for name in value.keys() - set(names):
                raise SettingsError(
                    f"{key}= names the policy {name!r}, which no agent follows. The policies are "
                    f"{sorted(names)}. Correct the name, or map an agent to it in policies=."
                )

    def check_one_agent(self, what: str) -> None:
        given = {"policies": self.policies, "frozen": self.frozen} | self._by_name()
        for key in (key for key, value in given.items() if value is not None):
            form = "as a dict " * (key in _PER_POLICY)
            raise SettingsError(f"{key}= {form}is for several agents, and {what} has one.")

    def _by_name(self) -> dict[str, Any]:
        return {x: getattr(self, x) for x in _PER_POLICY if isinstance(getattr(self, x), dict)}


def restore(
    description: Mapping[str, Any], arrays: Arrays, code: UserCode, fast: bool = True
) -> Policy | Team:
    """`code.frozen` holds objects, not paths."""
    if "team" not in description:
        code.check_one_agent("this policy")
        return _policy(description, arrays, code, fast)
    entries = description["team"]
    code.check_names([*(entry["name"] for entry in entries), *description["frozen"]])
    members: dict[str, Member] = {}
    for index, entry in enumerate(entries):
        name = entry["name"]
        own, player = _share(code, entry, entries), (code.frozen or {}).get(name)
        try:
            if isinstance(player, Policy):
                members[name] = player
            elif "policy" in entry and player is None:
                members[name] = _policy(entry["policy"], under(str(index), arrays), own, fast)
            else:
                script = random_legal if entry.get("script") == "random" else None
                spec = _with_mask(PolicySpec.from_json(_spec_of(entry), own.rule), own)
                members[name] = ScriptedPolicy(
                    spec, script if player is None else script_for(player)
                )
        except MaskRLError as error:
            raise error._at(f"policy {name!r}") from None
    frozen = {*description["frozen"], *(code.frozen or ())}
    policies = description["policies"] if code.policies is None else code.policies
    return Team(members, PolicyMapping(policies), frozen)


def _policy(description: Mapping[str, Any], arrays: Arrays, code: UserCode, fast: bool) -> Policy:
    model = Model.rebuild(
        description, arrays, code.encoder, code.rule, device=code.device, fast=fast
    )
    return Policy(model, _with_mask(model.spec, code))


def _with_mask(spec: PolicySpec, code: UserCode) -> PolicySpec:
    if code.mask is None:
        return spec
    return spec.with_mask_source(MaskSource.parse(code.mask, spec.observation_space))


def _spec_of(entry: Mapping[str, Any]) -> Any:
    return entry.get("policy", entry)["spec"]


def _share(code: UserCode, entry: Mapping[str, Any], entries: list[Any]) -> UserCode:
    """An encoder or rule that is given for all goes only to those that had one, if any did."""
    had = {
        "encoder": lambda x: x.get("policy", {}).get("encoder"),
        "rule": lambda x: _spec_of(x)["structure"]["rules"],
    }
    spared: dict[str, Any] = {
        key: None
        for key, has in had.items()
        if not (isinstance(getattr(code, key), dict) or has(entry)) and any(map(has, entries))
    }
    return replace(code, **spared).of(entry["name"])
