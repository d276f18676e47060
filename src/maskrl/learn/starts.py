"""The meaning of `init=`: which trained policy each learner starts from."""

from collections.abc import Collection, Mapping
from os import PathLike
from typing import Any

from maskrl.errors import SettingsError
from maskrl.interop.load import load
from maskrl.learn.settings import Settings
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode
from maskrl.policy.team import Team
from maskrl.spec.spaces import describe


class Starts:
    def __init__(
        self, init: Any, code: UserCode, settings: Settings, given: Collection[str]
    ) -> None:
        """`given` names the settings that the user has set."""
        self._code, self._settings, self._given = code, settings, set(given)
        self.team: Team | None = None
        self._for_all: Policy | None = None
        self._by_name: dict[str, Policy] = {}
        if isinstance(init, Mapping):
            for name, one in init.items():
                opened = _opened(one, code.of(str(name)))
                if isinstance(opened, Team):
                    opened = opened[next(iter(opened)) if len(opened) == 1 else name]
                self._by_name[str(name)] = opened
        elif init is not None and isinstance(opened := _opened(init, code), Team):
            self.team = opened
            self._by_name = {x: opened[x] for x in opened if x not in (code.frozen or ())}
            if len(self._by_name) == 1:
                self._for_all = self._by_name.popitem()[1]
        elif init is not None:
            self._for_all = opened

    @property
    def are_discrete(self) -> bool:
        """Whether there are any, and none has a continuous part."""
        policies = [self._for_all] if self._for_all else self._by_name.values()
        return bool(policies) and not any(x._spec.actions.continuous_count for x in policies)

    def alone(self) -> Policy | None:
        if self._by_name:
            raise SettingsError(
                f"init has the policies {list(self._by_name)}, and there is one agent. Pick one, "
                "as in maskrl.load(path)[name]."
            )
        return self.of("")

    def of(self, name: str) -> Policy | None:
        start = self._by_name.get(name, self._for_all)
        if start is None and self.team is not None:
            raise self._mismatch(f"has no policy {name!r}")
        if start is not None:
            self._check_settings(start, name)
        return start

    def check_names(self, names: Collection[str]) -> None:
        for name in self._by_name.keys() - set(names):
            raise self._mismatch(f"has a policy {name!r}, which no agent follows")

    def _mismatch(self, fault: str) -> SettingsError:
        return SettingsError(
            f"init {fault}. Map the agents to {list(self._by_name)} with policies=, or say which "
            "policies start from what: init={name: team[other_name]}."
        )

    def _check_settings(self, start: Policy, name: str) -> None:
        spec, network = start._spec, start._model.architecture
        in_effect = vars(network) | vars(spec.structure)
        in_effect |= {"binary_mask": spec.binary_mask, "mask_as_input": spec.mask_as_input}
        in_effect["memory"] = "lstm" if network.memory_size else None
        settings = self._settings.of_policy(name)
        given = self._given | set((self._settings.per_policy or {}).get(name, ()))
        for key in sorted(given & in_effect.keys()):
            if getattr(settings, key) not in (None, in_effect[key]) and (
                key != "memory_size" or network.memory_size
            ):
                raise SettingsError(
                    f"{key} is {getattr(settings, key)!r}, but the weights in init depend on its "
                    f"being {in_effect[key]!r}. Leave it out."
                )
        if self._code.of(name).encoder is not None and not start._model.describe()["encoder"]:
            raise SettingsError("The policy in init has no custom encoder. Leave encoder= out.")


def _opened(init: Any, code: UserCode) -> Any:
    if isinstance(init, str | PathLike):
        return load(init, encoder=code.encoder, rule=code.rule)
    if not isinstance(init, Policy | Team):
        raise SettingsError(
            f"init is {describe(init)}. Give a trainer's .policy, a saved folder, or a dict of "
            "these by a policy's name."
        )
    return init
