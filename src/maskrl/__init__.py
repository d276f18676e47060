"""Reinforcement learning where not every action is allowed.

The names in `__all__`, those in `maskrl.rules` and the command line are public.
Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maskrl._version import __version__ as __version__
from maskrl.errors import (
    CheckpointError,
    DeadEndError,
    EmptyMaskError,
    EnvError,
    MaskError,
    MaskRLError,
    NetworkError,
    NonFiniteError,
    RuleError,
    SettingsError,
    SpaceError,
)

if TYPE_CHECKING:
    from maskrl import rules
    from maskrl.collect.callbacks import Callback
    from maskrl.collect.evaluation import evaluate
    from maskrl.collect.scores import Evaluation
    from maskrl.envs.events import EpisodeEnd, Step
    from maskrl.interop.load import load
    from maskrl.learn.ppo import PPO
    from maskrl.policy.policy import Policy
    from maskrl.policy.team import Team

__all__ = [
    "PPO",
    "Callback",
    "CheckpointError",
    "DeadEndError",
    "EmptyMaskError",
    "EnvError",
    "EpisodeEnd",
    "Evaluation",
    "MaskError",
    "MaskRLError",
    "NetworkError",
    "NonFiniteError",
    "Policy",
    "RuleError",
    "SettingsError",
    "SpaceError",
    "Step",
    "Team",
    "evaluate",
    "load",
    "rules",
]

# Imported on first use, so that `import maskrl` does not wait for PyTorch.
_HOMES = {
    "PPO": "maskrl.learn.ppo",
    "Callback": "maskrl.collect.callbacks",
    "EpisodeEnd": "maskrl.envs.events",
    "Evaluation": "maskrl.collect.scores",
    "Policy": "maskrl.policy.policy",
    "Step": "maskrl.envs.events",
    "Team": "maskrl.policy.team",
    "evaluate": "maskrl.collect.evaluation",
    "load": "maskrl.interop.load",
}


def __getattr__(name: str) -> Any:
    if name == "rules":
        return import_module("maskrl.rules")
    if name not in _HOMES:
        raise AttributeError(f"module 'maskrl' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
