"""What a central critic sees: the environment's state, or all agents' observations joined."""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.envs.multi_agent.adapters import UNSEEN, AgentID, MultiAgentAdapter, MultiAgentStep
from maskrl.envs.multi_agent.group import EnvSlot
from maskrl.errors import MaskRLError, SettingsError
from maskrl.spec.features import FeatureSpec
from maskrl.spec.masks.source import STANDARD_NAMES
from maskrl.spec.spaces import LEAF_TYPES, Keys, children, describe, dotted, numeric, with_node


class GlobalState:
    """The reader of the global state of a multi-agent environment, as a row of features.

    `kind` is "state" for `env.state()`, or "joined" for all agents' observations. "central"
    becomes "state" at the first update if the environment has one, and "joined" if not. Joined
    observations lack the places in `unjoined`, and all sets.
    """

    features: FeatureSpec
    """The layout of a row. It is known after the first update."""
    _blanks: list[Any]
    """For each agent, the observation that stands in while it has none."""

    def __init__(self, kind: str, unjoined: Collection[str] = ()) -> None:
        self.kind = kind
        self._unjoined = unjoined
        self.agents: list[AgentID] = []
        self._is_laid_out = False

    def update(self, env_slot: EnvSlot, outcome: MultiAgentStep) -> None:
        """Set `env_slot.global_state` to a new array, so that earlier ones stay as they are."""
        try:
            if not self._is_laid_out:
                self._lay_out(env_slot.adapter)
            if self.kind == "state":
                state = env_slot.env.state()
            else:
                state = self._joined_observations(env_slot.adapter, outcome)
            row = np.empty(self.features.width, np.float32)
            self.features.write(state, row)
            fault = self.features.error_if_invalid(row)
            if fault is not None:
                raise fault
        except MaskRLError as error:
            source = "env.state()" if self.kind == "state" else "the joined observations"
            raise error._at(f"in {source}")._at(env_slot.place) from None
        env_slot.global_state = row

    def _lay_out(self, adapter: MultiAgentAdapter) -> None:
        """Settle `kind`, `agents` and `features`."""
        self.agents = adapter.possible_agents(fixed=True)
        space = None if self.kind == "joined" else self._state_space(adapter.env)
        if space is None:
            self.kind = "joined"
            space = self._lay_out_joined(adapter)
        else:
            self.kind = "state"
        self.features = FeatureSpec(space)
        self._is_laid_out = True

    def _state_space(self, env: Any) -> Space | None:
        """Return the space of `env.state()`, or None if there is no state and none is required."""
        try:
            state = env.state()
        except (AttributeError, NotImplementedError, TypeError) as error:
            if self.kind == "central":
                return None
            raise SettingsError(
                f'critic="state" needs env.state(), which raised {error!r}. Define it, or set '
                'critic="joined".'
            ) from error
        declared = getattr(env, "state_space", None)
        if isinstance(declared, Space):
            return declared
        array = numeric(state)
        if array is None:
            raise SettingsError(
                f"env.state() gave {describe(state)}. Return an array, or set env.state_space."
            )
        return spaces.Box(-np.inf, np.inf, array.shape)

    def _lay_out_joined(self, adapter: MultiAgentAdapter) -> Space:
        """Make each agent's blank observation. Returns the space of `_joined_observations`."""
        if not self.agents:
            raise SettingsError(
                "A central critic needs env.state(), or possible_agents to join the "
                'observations of. Add either, or set critic="own".'
            )
        agent_spaces = []
        for agent in self.agents:
            observation_space, _ = adapter.spaces(agent)
            agent_spaces.append(_without_mask(_only_features(observation_space, self._unjoined)))
        self._blanks = [_blank_obs(space) for space in agent_spaces]
        return spaces.Tuple([spaces.Tuple(agent_spaces), spaces.MultiBinary(len(agent_spaces))])

    def _joined_observations(
        self, adapter: MultiAgentAdapter, outcome: MultiAgentStep
    ) -> tuple[list[Any], np.ndarray]:
        """Return each agent's latest observation or a blank, and whether each has one."""
        observations = []
        is_seen = []
        for agent, blank in zip(self.agents, self._blanks, strict=True):
            obs = outcome.due.get(agent, UNSEEN)
            if obs is UNSEEN and agent in outcome.leaving:
                _, obs = outcome.leaving[agent]
            if obs is UNSEEN:
                obs = adapter.latest_obs(agent)
            observations.append(blank if obs is UNSEEN else obs)
            is_seen.append(obs is not UNSEEN)
        return observations, np.array(is_seen)


def _only_features(space: Space, unjoined: Collection[str], keys: Keys = ()) -> Space:
    """Return the space with an empty Dict at those places, and for each kind that is no feature."""
    subspaces = children(space)
    is_known_kind = subspaces is not None or isinstance(space, LEAF_TYPES)
    if not is_known_kind or dotted(("obs", *keys)) in unjoined:
        return spaces.Dict()
    for key, child in (subspaces or {}).items():
        space = with_node(space, (key,), _only_features(child, unjoined, (*keys, key)))
    return space


def _without_mask(space: Space) -> Space:
    """Return the space without its mask."""
    if not isinstance(space, spaces.Dict):
        return space
    subspaces = []
    for key, child in space.spaces.items():
        if key not in STANDARD_NAMES:
            subspaces.append((key, _without_mask(child)))
    return spaces.Dict(subspaces)


def _blank_obs(space: Any) -> Any:
    """Return an observation of zeros, with each category at its first value."""
    subspaces = children(space)
    if subspaces is not None:
        return {key: _blank_obs(child) for key, child in subspaces.items()}
    return np.zeros(space.shape) + getattr(space, "start", 0)
