"""What another tool's checkpoint holds, whether or not its model is one that is rebuilt here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from maskrl.errors import CheckpointError
from maskrl.interop.network_import import policy_around_network
from maskrl.interop.obs_filter import ObsFilter
from maskrl.interop.pickle_access import UnsupportedCheckpoint, as_checkpoint_errors
from maskrl.policy import size_limits
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.group import PolicyGroup
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode
from maskrl.policy.team import Team
from maskrl.spec import spaces
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource

_MOST_LISTED = 200
"""How many parameters a refusal lists."""
_WITH_OWN_CODE = (
    "Or, if the model keeps no state between steps, pass its code as network= (--network): a "
    "torch.nn.Module from observations to logits, whose parameters have the names below. "
    "docs/networks.md shows how."
)


@dataclass(frozen=True)
class ImportedPolicy:
    """One policy of another tool, as it was saved."""

    path: Path
    """Where it is, for errors."""
    parameters: StateDict
    """The model's parameters and buffers, by the tool's names."""
    observation_space: Space
    """The environment's, before any flattening."""
    action_space: Space
    mask_source: MaskSource
    """Where the checkpoint has the mask. For a custom model this is inferred from the keys."""
    rebuild: Callable[["ImportedPolicy"], Policy]
    """The function that builds the tool's own model, or raises `UnsupportedCheckpoint`."""
    obs_filter: ObsFilter = field(default_factory=dict)
    rescales_actions: bool = False
    """Whether the model's outputs for a bounded Box run from -1 to 1."""
    custom_distribution: str | None = None
    """The name of the class that turned the outputs into actions, if it was not the usual one."""

    def __post_init__(self) -> None:
        spec = {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
        }
        size_limits.check_spaces([spec], size_limits.numbers_in(self.parameters))

    def build(self, code: UserCode) -> Policy:
        """Build the policy around the user's `network=`, or without one from its weights."""
        if code.network is None:
            return self.to_policy()
        try:
            return policy_around_network(self, code.network, code.mask)
        except CheckpointError as error:
            raise error._at(str(self.path)) from None

    def to_policy(self) -> Policy:
        """Build the policy. If the model is not one that is known, the error lists its weights."""
        with as_checkpoint_errors(self.path, "a saved policy"):
            try:
                return self.rebuild(self)
            except UnsupportedCheckpoint as error:
                lines = [str(error), _WITH_OWN_CODE, self.list_parameters()]
                raise UnsupportedCheckpoint("\n".join(lines)) from None

    def list_parameters(self) -> str:
        """Return a line for each parameter, with its name and shape."""
        lines = [f"  {name}: {np.shape(array)}" for name, array in self.parameters.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED} more"]
        return "\n".join(["Its parameters:", *lines])


@dataclass(frozen=True)
class ImportedCheckpoint:
    """The policy of another tool's checkpoint, or its policies by name."""

    policies: ImportedPolicy | dict[str, ImportedPolicy]
    run_info: dict[str, Any]
    """What the checkpoint says about its run: its "format", and its "steps" if it has them."""
    mapping: str | None = None
    """Which policy each agent follows, if that is known."""

    def build(self, code: UserCode) -> Policy | Team:
        """Build each policy: around its `network=` if it has one, and else from its weights."""
        if isinstance(self.policies, ImportedPolicy):
            code.check_one_agent("this policy")
            return self.policies.build(code)
        code.check_names(self.policies)
        members = {name: x.build(code.for_policy(name)) for name, x in self.policies.items()}
        return Team(PolicyGroup(dict(members), PolicyMapping(self.mapping)))


def mask_in_observation(observation_space: Space) -> MaskSource | None:
    """Return the key of a Dict observation that has one of a mask's standard names, if any."""
    if isinstance(observation_space, Dict):
        for name in STANDARD_NAMES:
            if name in observation_space.spaces:
                return MaskSource("obs", (name,))
    return None
