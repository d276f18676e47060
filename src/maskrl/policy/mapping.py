"""Which policy each agent follows: the meaning of `policies=`."""

from collections.abc import Callable, Mapping
from typing import Any

from maskrl.errors import SettingsError
from maskrl.spec.spaces import describe
from maskrl.validation import accepts

PoliciesArgument = str | Mapping[Any, str] | Callable[..., str] | None
EACH = "{agent}"
"""In one name for all, this stands for the agent's id."""
MOST_SAVED = 10_000
"""Of a function's answers. Some environments never use an agent's id twice."""


class PolicyMapping:
    """A function is asked once for each agent. Its answers are saved, since it cannot be."""

    def __init__(self, policies: PoliciesArgument) -> None:
        self._pattern = policies if isinstance(policies, str) else None
        self._function = policies if callable(policies) else None
        self.answers: dict[str, str] = {}
        if isinstance(policies, Mapping):
            self.answers = {str(agent): _checked(agent, name) for agent, name in policies.items()}
        elif not (policies is None or self._pattern or _argument_count(self._function)):
            raise SettingsError(
                f"policies= is {describe(policies)}. Give one name for all agents, a dict from "
                "agent to name, or a function from agent to name."
            )

    @property
    def names(self) -> set[str] | None:
        """Every name that can come up, or None if that cannot be known."""
        if self._function is not None or EACH in (self._pattern or ""):
            return None
        return {self._pattern} if self._pattern else set(self.answers.values())

    def find(self, agent: Any) -> str | None:
        key = str(agent)
        if self._pattern is not None:
            return self._pattern.replace(EACH, key)
        if key not in self.answers and self._function is not None:
            # RLlib's mapping functions take the episode too, and older ones the worker.
            arguments = [agent, None, None][: _argument_count(self._function)]
            try:
                name = self._function(*arguments)
            except LookupError:
                return None
            except Exception as error:
                raise SettingsError(
                    f"policies= raised {error!r} for agent {agent!r}. Make it give a name from the "
                    "agent's id alone."
                ) from error
            if name is not None and len(self.answers) >= MOST_SAVED:
                return _checked(agent, name)
            if name is not None:
                self.answers[key] = _checked(agent, name)
        return self.answers.get(key)

    def name_of(self, agent: Any) -> str:
        if (name := self.find(agent)) is None:
            shown = [*list(self.answers)[:20], *["..."] * (len(self.answers) > 20)]
            known = f" Those that have one: {', '.join(shown)}." * bool(shown)
            raise SettingsError(
                f"Agent {agent!r} has no policy.{known} Pass policies= to PPO, resume or load: one "
                "name for all, a dict from agent to name, or a function that covers this agent."
            )
        return name

    def to_json(self) -> str | dict[str, str]:
        """A `policies=` that gives the same answers for the agents seen so far."""
        return self._pattern or dict(self.answers)

    def __deepcopy__(self, memo: Any) -> "PolicyMapping":
        return self


def _argument_count(function: Callable[..., Any] | None) -> int:
    return next((n for n in (1, 2, 3) if function is not None and accepts(function, n)), 0)


def _checked(agent: Any, name: Any) -> str:
    if not isinstance(name, str | int) or name == "":
        raise SettingsError(
            f"policies= gives {describe(name)} for agent {agent!r}. Give a name. To have a saved "
            'policy or a controller play, name it here and pass frozen={"NAME": ...}.'
        )
    return str(name)
