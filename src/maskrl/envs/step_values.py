"""The numbers that a step reports beside its reward: how long it took, and what is limited."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from maskrl.envs.events import Step
from maskrl.errors import EnvError, MaskRLError, NonFiniteError, SettingsError
from maskrl.spec.spaces import describe, label, numeric

COMMON = "__common__"
"""RLlib's key for an info that belongs to no one agent."""


class StepValue:
    """One number in the observation or the info that a step returns.

    Args:
        place: "info.KEY" or "obs.KEY". Further keys or positions may follow, after dots.
        setting: The setting that has named it.
    """

    def __init__(self, place: str, setting: str) -> None:
        if not is_in_step(place):
            raise SettingsError(
                f'{setting} names {place!r}. Give a place such as "info.KEY" or "obs.KEY".'
            )
        self.place = place
        self.setting = setting
        self.root, _, self._path = place.partition(".")
        self.name = label(self.root, (self._path,))

    def find(self, obs: Any, info: Any) -> float | None:
        """Return the number, or None if the step lacks it."""
        value = _look_up(info if self.root == "info" else obs, self._path)
        if value is None:
            return None
        if not isinstance(value, float | int):
            array = numeric(value)
            if array is None or array.size != 1:
                raise EnvError(
                    f"{self.name} is {describe(value)}, and {self.setting} needs one number."
                )
            value = array.item()
        if not math.isfinite(value):
            raise NonFiniteError(f"{self.name} is {value}. Give {self.setting} a finite number.")
        return float(value)


class Duration(StepValue):
    """The time that a step took, which every step has to give."""

    def __init__(self, place: str) -> None:
        super().__init__(place, "duration")

    def find(self, obs: Any, info: Any) -> float | None:
        value = super().find(obs, info)
        if value is not None and value < 0:
            raise EnvError(
                f"{self.name} is {value:g}, and a duration cannot be negative. Give the time "
                "that the step took, or 0."
            )
        return value

    def read(self, obs: Any, info: Any) -> float:
        value = self.find(obs, info)
        if value is None:
            raise self._missing(info if self.root == "info" else obs)
        return value

    def read_shared(
        self, movers: Collection[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> tuple[float, dict[Any, float]]:
        """Return how long a step of several agents took, and what those who moved say themselves.

        The movers come first, since a turn-based environment may leave old infos to the others.
        """
        by_agent = infos if self.root == "info" else observations
        by_mover = {}
        for agent in movers:
            value = _for_agent(self, agent, observations, infos)
            if value is not None:
                by_mover[agent] = value
        if by_mover:
            return next(iter(by_mover.values())), by_mover
        for agent in (COMMON, *by_agent):
            value = _for_agent(self, agent, observations, infos)
            if value is not None:
                return value, by_mover
        raise self._missing(next(iter(by_agent.values()), by_agent))

    def of_step(self, step: Step, has_agents: bool) -> tuple[float, dict[Any, float]]:
        """Do as `read_shared` for a step as callbacks see it."""
        if has_agents:
            return self.read_shared(step.action, step.observation, step.info)
        return self.read(step.observation, step.info), {}

    def _missing(self, holder: Any) -> EnvError:
        return EnvError(
            f"the duration {self.name} is missing: found {describe(holder)}. Return it from every "
            "step, also the last of an episode."
        )


class Costs:
    """The values that `limits=` bounds. One that a step lacks counts as 0."""

    def __init__(self, places: Sequence[str]) -> None:
        self.values = [StepValue(place, "limits") for place in places]
        self.seen: set[str] = set()
        """The places that some step has had."""

    def read(self, obs: Any, info: Any) -> list[float]:
        return [self._counted(value, value.find(obs, info)) for value in self.values]

    def read_by_agent(
        self, agents: Collection[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> dict[Any, np.ndarray]:
        """Return the costs of these agents, and under `COMMON` those that belong to all."""
        return {
            agent: np.array(
                [self._counted(x, _for_agent(x, agent, observations, infos)) for x in self.values]
            )
            for agent in {*agents, COMMON}
        }

    def _counted(self, value: StepValue, found: float | None) -> float:
        if found is None:
            return 0.0
        self.seen.add(value.place)
        return found


def is_in_step(place: str) -> bool:
    """Return whether a place is in what a step returns, and so is not just a log's column."""
    root, _, path = place.partition(".")
    return root in ("info", "obs") and bool(path)


def _for_agent(
    value: StepValue, agent: Any, observations: Mapping[Any, Any], infos: Mapping[Any, Any]
) -> float | None:
    try:
        return value.find(observations.get(agent), infos.get(agent))
    except MaskRLError as error:
        raise error._at(f"agent {agent!r}") from None


def _look_up(holder: Any, path: str) -> Any:
    """Return what is at "a.b.0", where a key may itself hold dots, or else None."""
    if isinstance(holder, Mapping) and path in holder:
        return holder[path]
    key, _, rest = path.partition(".")
    try:
        value = holder[key if isinstance(holder, Mapping) else int(key)]
    except (KeyError, IndexError, TypeError, ValueError):
        return None
    return _look_up(value, rest) if rest else value
