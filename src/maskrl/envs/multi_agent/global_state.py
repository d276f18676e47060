"""What a central critic sees: the environment's state, or all agents' observations joined."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.envs.multi_agent.adapters import UNSEEN, MultiAgentStep
from maskrl.envs.multi_agent.group import EnvSlot
from maskrl.errors import MaskRLError, SettingsError
from maskrl.spec.features import FeatureSpec
from maskrl.spec.masks.source import STANDARD_NAMES
from maskrl.spec.spaces import LEAF_TYPES, children, describe, numeric


class GlobalState:
    """`kind` is "state", "joined", or "central" for the state if there is one."""

    features: FeatureSpec
    """Known after the first update."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.agents: list[Any] = []
        self._is_laid_out = False

    def update(self, env_slot: EnvSlot, turn: MultiAgentStep) -> None:
        """Give the table a new row. Earlier rows stay as they are."""
        try:
            if not self._is_laid_out:
                self._lay_out(env_slot)
            row = np.empty(self.features.width, np.float32)
            is_state = self.kind == "state"
            self.features.write(
                env_slot.env.state() if is_state else self._joined(env_slot, turn), row
            )
            if (fault := self.features.unusable(row)) is not None:
                raise fault
        except MaskRLError as error:
            what = "env.state()" if self.kind == "state" else "the joined observations"
            raise error._at(f"{env_slot.place}: in {what}") from None
        env_slot.global_state = row

    def _lay_out(self, env_slot: EnvSlot) -> None:
        self.agents = env_slot.adapter.possible_agents(fixed=True)
        space = None if self.kind == "joined" else self._state_space(env_slot.env)
        self.kind = "joined" if space is None else "state"
        if space is None:
            if not self.agents:
                raise SettingsError(
                    "A central critic needs env.state(), or possible_agents to join the "
                    'observations of. Add either, or set critic="own".'
                )
            own = [_readable(env_slot.adapter.spaces(agent)[0]) for agent in self.agents]
            self._blanks = [_blank(one) for one in own]
            space = spaces.Tuple([spaces.Tuple(own), spaces.MultiBinary(len(own))])
        self.features, self._is_laid_out = FeatureSpec(space), True

    def _state_space(self, env: Any) -> Space | None:
        try:
            state = env.state()
        except (AttributeError, NotImplementedError, TypeError) as error:
            if self.kind == "central":
                return None
            raise SettingsError(
                f'critic="state" needs env.state(), which raised {error!r}. Define it, or set '
                'critic="joined".'
            ) from error
        if isinstance(space := getattr(env, "state_space", None), Space):
            return space
        if (array := numeric(state)) is None:
            raise SettingsError(
                f"env.state() gave {describe(state)}. Return an array, or set env.state_space."
            )
        return spaces.Box(-np.inf, np.inf, array.shape)

    def _joined(self, env_slot: EnvSlot, turn: MultiAgentStep) -> Any:
        """(each agent's latest observation, whether it has one)."""
        views = []
        for agent in self.agents:
            view = turn.due.get(agent, turn.leaving.get(agent, (True, UNSEEN))[1])
            views.append(env_slot.adapter.view_of(agent) if view is UNSEEN else view)
        shown = [x if x is not UNSEEN else y for x, y in zip(views, self._blanks, strict=True)]
        return shown, np.array([view is not UNSEEN for view in views])


def _readable(space: Space) -> Space:
    """Without its mask, which may be of a kind that is no feature."""
    if not isinstance(space, spaces.Dict):
        return space
    return spaces.Dict(
        [
            (key, _readable(child))
            for key, child in space.spaces.items()
            if key not in STANDARD_NAMES and (isinstance(child, LEAF_TYPES) or children(child))
        ]
    )


def _blank(space: Any) -> Any:
    if (below := children(space)) is not None:
        return {key: _blank(child) for key, child in below.items()}
    return np.zeros(space.shape) + getattr(space, "start", 0)
