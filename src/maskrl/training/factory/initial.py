"""The meaning of `init=`: which trained policy each learner starts from."""

from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from maskrl.errors import SettingsError
from maskrl.interop.detection import detect_format
from maskrl.interop.load import load
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode
from maskrl.policy.team import Team, group_of
from maskrl.spec.spaces import describe


class InitialPolicies:
    """The trained policies of `init=`: one for all, or one for each of some names, or none."""

    def __init__(self, init: Any, code: UserCode) -> None:
        self.mapping: PolicyMapping | None = None
        """If `init` is a team: which of its policies each agent followed."""
        self._for_all: Policy | None = None
        self._by_name: dict[str, Policy] = {}
        if isinstance(init, Mapping):
            for name, entry in init.items():
                loaded = _loaded(entry, code.for_policy(str(name)))
                if isinstance(loaded, Team):
                    loaded = loaded[next(iter(loaded)) if len(loaded) == 1 else name]
                self._by_name[str(name)] = loaded
        elif init is not None:
            self._take_whole(_loaded(init, code), frozen=code.frozen or ())

    @property
    def policies(self) -> list[Policy]:
        return list(self._by_name.values()) if self._for_all is None else [self._for_all]

    def of(self, name: str) -> Policy | None:
        """Return the policy that this one starts from, or None if it starts untrained."""
        start = self._by_name.get(name, self._for_all)
        if start is None and self.mapping is not None:
            raise self._mismatch(f"has no policy {name!r}")
        return start

    def check_one_agent(self) -> None:
        if self._by_name:
            raise SettingsError(
                f"init has the policies {list(self._by_name)}, and there is one agent. Pick one, "
                "as in maskrl.load(path)[name]."
            )

    def check_names(self, names: Collection[str]) -> None:
        unused = [name for name in self._by_name if name not in names]
        if unused:
            raise self._mismatch(f"has a policy {unused[0]!r}, which no agent follows")

    def _take_whole(self, init: Policy | Team, frozen: Collection[str]) -> None:
        if isinstance(init, Policy):
            self._for_all = init
            return
        self.mapping = group_of(init).mapping
        self._by_name = {name: init[name] for name in init if name not in frozen}
        if len(self._by_name) == 1:
            _, self._for_all = self._by_name.popitem()

    def _mismatch(self, fault: str) -> SettingsError:
        return SettingsError(
            f"init {fault}. Map the agents to {list(self._by_name)} with policies=, or say which "
            "policies start from what: init={name: team[other_name]}."
        )


def _loaded(init: Any, code: UserCode) -> Policy | Team:
    if isinstance(init, str | PathLike):
        # Another tool's checkpoint does not say what part of the observation a network is spared.
        is_foreign = detect_format(Path(init).expanduser()).tool != "maskrl"
        mask = code.mask if is_foreign and code.network is not None else None
        return load(init, encoder=code.encoder, network=code.network, rule=code.rule, mask=mask)
    if not isinstance(init, Policy | Team):
        raise SettingsError(
            f"init is {describe(init)}. Give a trainer's .policy, a saved folder, or a dict of "
            "these by a policy's name."
        )
    return init
