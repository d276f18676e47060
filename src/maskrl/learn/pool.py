"""The earlier policies that self-play is played against."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from maskrl.learn.settings import PPOSettings
from maskrl.policy.model import Arrays, under
from maskrl.policy.team import Team
from maskrl.rollout.multi_agent_collector import Rival


class Pool:
    """Spread over the whole run, from the untrained policy on, so that the learner keeps meeting
    play that it has outgrown. One rival plays the episodes that begin in a rollout, so that its
    agents share a forward pass."""

    def __init__(self, team: Team, settings: PPOSettings) -> None:
        self._team, self._settings = team, settings
        self._rivals: list[Rival] = []
        self._steps: list[int] = []

    def draw(self, steps: int, names: Iterable[str], rng: np.random.Generator) -> Rival:
        """A rival for the rollout that begins after this many steps."""
        every = self._settings.pool_every
        if not self._steps or steps // every > self._steps[-1] // every:
            self._rivals.append(Rival.of(self._team, names))
            self._steps.append(steps)
        while len(self._steps) > self._settings.pool_size:
            gaps = np.subtract(self._steps[2:], self._steps[:-2])
            crowded = 1 + int(gaps.argmin()) if len(gaps) else 0
            del self._rivals[crowded], self._steps[crowded]
        return self._rivals[rng.integers(len(self._rivals))]

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {
            f"pool.{age}.{index}.{key}": array
            for age, rival in enumerate(self._rivals)
            for index, policy in enumerate(rival.policies.values())
            for key, array in policy._model.arrays().items()
        }
        return {
            "steps": self._steps,
            "names": [list(x.policies) for x in self._rivals],
        }, arrays

    def load(self, document: Mapping[str, Any], arrays: Arrays) -> None:
        self._steps = document["steps"]
        for age, names in enumerate(document["names"]):
            rival = Rival.of(self._team, (x for x in names if x not in self._team._frozen))
            for name, policy in rival.policies.items():
                policy._model.load(under(f"pool.{age}.{names.index(name)}", arrays))
            self._rivals.append(rival)
