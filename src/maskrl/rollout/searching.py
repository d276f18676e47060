"""Acting by tree search, with which AlphaZero collects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maskrl.engine.base import ActionSample
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import ObsBatch
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import Slot
from maskrl.policy.group import SINGLE_AGENT
from maskrl.policy.model import Model
from maskrl.rollout.collector import PolicySource, SearchConfig
from maskrl.search.forest import MOST_CONSIDERED, search
from maskrl.search.trials import simulator_for

SEARCH_COLUMNS = 2 + 2 * MOST_CONSIDERED


class SearchRecord(NamedTuple):
    """What the search made of some decisions. A rollout keeps it as one array, `search`."""

    values: np.ndarray
    is_opening: np.ndarray
    """Whether a random move was played in place of the search's."""
    options: np.ndarray
    probs: np.ndarray
    """The improved policy: its likeliest options, and their probabilities."""

    def to_array(self) -> np.ndarray:
        return np.column_stack(self).astype(np.float32)

    @classmethod
    def from_array(cls, array: np.ndarray) -> "SearchRecord":
        options, probs = np.split(array[:, 2:], 2, axis=1)
        return cls(array[:, 0], array[:, 1] > 0, options.astype(np.int64), probs)


class SearchActor:
    """The player of all agents that learn, in all of a collector's copies."""

    def __init__(
        self, env: Any, policies: PolicySource, config: SearchConfig, rng: np.random.Generator
    ) -> None:
        """`env` has been reset. It is refused here if it cannot be searched."""
        self._policies = policies
        self._config = config
        self._rng = rng
        self.simulator = simulator_for(env, self._model_of, rng)
        self._opening_lengths: dict[int, tuple[int, int]] = {}
        """By copy: its episode's number, and how many random moves that begins with."""

    def act(
        self, name: str, slots: Sequence[Slot], obs: ObsBatch, legal: LegalSets
    ) -> ActionSample:
        """Pick for each slot of this policy, and append what was legal to `legal`."""
        model = self._policies.group.trainable()[name]
        sample = model.engine.sample(obs, None, legal)
        positions = [self.simulator.position_of(x.env, x.obs, x.info, x.agent) for x in slots]
        gamma = self._policies.gamma_of(name)
        found = search(self.simulator, positions, obs, self._config.simulations, gamma, self._rng)
        sample.discrete[:, 0] = found.chosen

        is_opening = np.array([self._is_opening(slot.whole) for slot in slots])
        if is_opening.any():
            rows = np.flatnonzero(is_opening)
            sample.discrete[rows] = legal.draw_options(legal.rows - len(slots) + rows, self._rng)
        sample.log_probs[:] = 0
        sample.search = SearchRecord(
            found.values, is_opening, found.options, found.probs
        ).to_array()
        return sample

    def _is_opening(self, copy: Slot) -> bool:
        episode, length = self._opening_lengths.get(copy.index, (None, 0))
        if episode != copy.episode:
            mean = self._config.random_opening
            if mean is None:
                mean = self._config.opening_in_games * (len(self.simulator.agents) > 1)
            length = int(self._rng.geometric(1 / (1 + mean))) - 1
            self._opening_lengths[copy.index] = copy.episode, length
        return copy.length < length

    def _model_of(self, agent: Any, first_reset: FirstReset) -> Model:
        """The search may meet a policy's first agent before any episode does."""
        group = self._policies.group
        name = SINGLE_AGENT if agent is None else group.mapping.name_of(agent)
        if name not in group.members:
            self._policies.spec_for(name, first_reset)
        return group.trainable()[name]
