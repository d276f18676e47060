"""From a checkpoint, and the code that it cannot hold, to a `Policy` or a `Team`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from maskrl.errors import MaskRLError, SettingsError
from maskrl.policy.checkpoint import StateDict, strip_prefix
from maskrl.policy.group import Member, PolicyGroup, place_of
from maskrl.policy.mapping import PoliciesArgument, PolicyMapping
from maskrl.policy.model import MODULE_KEYS, Model
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy, random_legal, script_for
from maskrl.policy.team import Team
from maskrl.policy.weight_budget import WeightBudget
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

_PER_POLICY = ("encoder", "network", "rule", "mask")


@dataclass(frozen=True)
class UserCode:
    """The arguments that a checkpoint cannot hold, so that the user passes them each time.

    `encoder`, `network`, `rule` and `mask` are for all policies, or are dicts by a policy's name.
    """

    encoder: Any = None
    network: Any = None
    rule: Any = None
    mask: Any = None
    device: str | torch.device = "cpu"
    policies: PoliciesArgument = None
    frozen: Mapping[str, Any] | None = None
    """Players by name. Paths have been opened."""

    def for_policy(self, name: str) -> "UserCode":
        """Return the share of one policy."""
        share = {key: by_name.get(name) for key, by_name in self._given_by_name().items()}
        return replace(self, **share)

    def check_names(self, names: Collection[str]) -> None:
        """Refuse a dict that names a policy other than these."""
        if not isinstance(self.frozen, Mapping | None):
            raise SettingsError('frozen= takes players by name, such as {"rival": "runs/old"}.')
        dicts = self._given_by_name() | {"frozen": self.frozen or {}}
        for key, by_name in dicts.items():
            unknown = [name for name in by_name if name not in names]
            if unknown:
                raise SettingsError(
                    f"{key}= names the policy {unknown[0]!r}, which no agent follows. The policies "
                    f"are {sorted(names)}. Correct the name, or map an agent to it in policies=."
                )

    def check_one_agent(self, what: str) -> None:
        """Refuse the arguments that are for several agents."""
        given = [key for key in ("policies", "frozen") if getattr(self, key) is not None]
        forms = [f"{key}=" for key in given] + [
            f"{key}= as a dict" for key in self._given_by_name()
        ]
        if forms:
            raise SettingsError(f"{forms[0]} is for several agents, and {what} has one.")

    def _given_by_name(self) -> dict[str, Any]:
        values = {key: getattr(self, key) for key in _PER_POLICY}
        return {key: value for key, value in values.items() if isinstance(value, dict)}


def restore(
    description: Mapping[str, Any], arrays: StateDict, code: UserCode, fast: bool = True
) -> Policy | Team:
    """Build what `PolicyGroup.to_checkpoint` has described."""
    if "team" not in description:
        code.check_one_agent("this policy")
        return _restore_policy(description, arrays, code, fast)

    entries = description["team"]
    code.check_names([*(entry["name"] for entry in entries), *description["frozen"]])
    members = {}
    for index, entry in enumerate(entries):
        name = entry["name"]
        member_code = _code_for(entry, entries, code)
        try:
            members[name] = _restore_member(
                entry, strip_prefix(str(index), arrays), member_code, fast
            )
        except MaskRLError as error:
            raise error._at(place_of(name)) from None
    frozen = {*description["frozen"], *(code.frozen or ())}
    policies = description["policies"] if code.policies is None else code.policies
    return Team(PolicyGroup(members, PolicyMapping(policies), frozen))


def _restore_member(
    entry: Mapping[str, Any], arrays: StateDict, code: UserCode, fast: bool
) -> Member:
    """Build one member of a team. A player in `frozen` takes the place of what was saved."""
    player = (code.frozen or {}).get(entry["name"])
    if isinstance(player, Policy):
        return player
    if "policy" in entry and player is None:
        return _restore_policy(entry["policy"], arrays, code, fast)
    spec = _with_mask(PolicySpec.from_json(_saved_spec(entry), code.rule), code)
    if player is not None:
        return ScriptedPolicy(spec, script_for(player))
    return ScriptedPolicy(spec, random_legal if entry.get("script") == "random" else None)


def _restore_policy(
    description: Mapping[str, Any], arrays: StateDict, code: UserCode, fast: bool
) -> Policy:
    with WeightBudget(arrays):
        model = Model.from_checkpoint(
            description,
            arrays,
            code.encoder,
            code.rule,
            network=code.network,
            device=code.device,
            fast=fast,
        )
    model.set_spec(_with_mask(model.spec, code))
    return Policy(model)


def _with_mask(spec: PolicySpec, code: UserCode) -> PolicySpec:
    if code.mask is None:
        return spec
    return spec.with_mask_source(MaskSource.parse(code.mask, spec.observation_space))


def _code_for(entry: Mapping[str, Any], entries: list[Any], code: UserCode) -> UserCode:
    """Return a member's share. What is given for all goes to those that had such, if any did."""
    for key, had_one in [
        ("encoder", _had_encoder),
        ("network", _had_network),
        ("rule", _had_rules),
    ]:
        is_for_all = not isinstance(getattr(code, key), dict)
        if is_for_all and not had_one(entry) and any(map(had_one, entries)):
            code = replace(code, **{key: None})  # type: ignore[arg-type]
    return code.for_policy(entry["name"])


def _saved_spec(entry: Mapping[str, Any]) -> Any:
    return entry.get("policy", entry)["spec"]


def _had_encoder(entry: Mapping[str, Any]) -> bool:
    return bool(entry.get("policy", {}).get("encoder"))


def _had_network(entry: Mapping[str, Any]) -> bool:
    return MODULE_KEYS["network"] in entry.get("policy", {})


def _had_rules(entry: Mapping[str, Any]) -> bool:
    return bool(_saved_spec(entry)["structure"]["rules"])
