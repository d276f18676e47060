"""Which policy each agent follows: the meaning of `policies=`."""

from collections.abc import Callable, Mapping
from typing import Any

from maskrl.errors import SettingsError
from maskrl.spec.spaces import describe
from maskrl.validation import accepts

PoliciesArgument = str | Mapping[Any, str] | Callable[..., str] | None
"""What `policies=` takes: one name for all agents, or a dict or function from agent to name."""
AGENT_PLACEHOLDER = "{agent}"
"""The text that stands for the agent's id in one name for all."""
MAX_SAVED_ANSWERS = 10_000
"""The most answers of a function that are kept. Some environments never use an id twice."""
_MAX_LISTED_AGENTS = 20
"""The most agents that an error message lists."""


class PolicyMapping:
    """The mapping from an agent's id to the name of its policy.

    A function is asked once for each agent. Its answers are saved in checkpoints, since the
    function itself cannot be.
    """

    def __init__(self, policies: PoliciesArgument) -> None:
        self._pattern = policies if isinstance(policies, str) else None
        self._function = policies if callable(policies) else None
        self.name_by_agent: dict[str, str] = {}
        """The policy's name by the text of the agent's id: the user's dict, or a function's."""
        if isinstance(policies, Mapping):
            for agent, name in policies.items():
                self.name_by_agent[str(agent)] = _checked_name(agent, name)
        elif not (policies is None or self._pattern or _argument_count(self._function)):
            raise SettingsError(
                f"policies= is {describe(policies)}. Give one name for all agents, a dict from "
                "agent to name, or a function from agent to name."
            )

    @property
    def names(self) -> set[str] | None:
        """Every name that can come up, or None if that cannot be known."""
        if self._function is not None or AGENT_PLACEHOLDER in (self._pattern or ""):
            return None
        return {self._pattern} if self._pattern else set(self.name_by_agent.values())

    def find(self, agent: Any) -> str | None:
        """Return the name of the agent's policy, or None if it has none."""
        key = str(agent)
        if self._pattern is not None:
            return self._pattern.replace(AGENT_PLACEHOLDER, key)
        if key in self.name_by_agent or self._function is None:
            return self.name_by_agent.get(key)

        # RLlib's mapping functions take the episode too, and older ones the worker.
        arguments = [agent, None, None][: _argument_count(self._function)]
        try:
            answer = self._function(*arguments)
        except LookupError:
            return None
        except Exception as error:
            raise SettingsError(
                f"policies= raised {error!r} for agent {agent!r}. Make it give a name from the "
                "agent's id alone."
            ) from error
        if answer is None:
            return None
        name = _checked_name(agent, answer)
        if len(self.name_by_agent) < MAX_SAVED_ANSWERS:
            self.name_by_agent[key] = name
        return name

    def name_of(self, agent: Any) -> str:
        """Return the name of the agent's policy, and raise if it has none."""
        name = self.find(agent)
        if name is not None:
            return name
        listed = list(self.name_by_agent)[:_MAX_LISTED_AGENTS]
        if len(self.name_by_agent) > _MAX_LISTED_AGENTS:
            listed.append("...")
        known = f" Those that have one: {', '.join(listed)}." if listed else ""
        raise SettingsError(
            f"Agent {agent!r} has no policy.{known} Pass policies= to PPO, resume or load: one "
            "name for all, a dict from agent to name, or a function that covers this agent."
        )

    def to_json(self) -> str | dict[str, str]:
        """Return a `policies=` that gives the same answers for the agents seen so far."""
        return self._pattern or dict(self.name_by_agent)

    def __deepcopy__(self, memo: Any) -> "PolicyMapping":
        """Return this mapping itself, so that a team's copies share its function and answers."""
        return self


def _argument_count(function: Callable[..., Any] | None) -> int:
    """Return the fewest arguments, from 1 to 3, that the function can be called with; else 0."""
    if function is not None:
        for count in (1, 2, 3):
            if accepts(function, count):
                return count
    return 0


def _checked_name(agent: Any, name: Any) -> str:
    if not isinstance(name, str | int) or name == "":
        raise SettingsError(
            f"policies= gives {describe(name)} for agent {agent!r}. Give a name. To have a saved "
            'policy or a controller play, name it here and pass frozen={"NAME": ...}.'
        )
    return str(name)
