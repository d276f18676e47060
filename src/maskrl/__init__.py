"""Reinforcement learning where not every action is allowed.

The names in `__all__`, those in `maskrl.rules` and the command line are public.
Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maskrl._version import __version__ as __version__
from maskrl.errors import (
    CheckpointError,
    DataError,
    DeadEndError,
    EmptyMaskError,
    EnvError,
    MaskError,
    MaskRLError,
    NonFiniteError,
    NonFiniteNetworkError,
    RuleError,
    SettingsError,
    SpaceError,
    WorkerError,
)

if TYPE_CHECKING:
    from maskrl import rules
    from maskrl.algorithms.alphazero.alphazero import AlphaZero
    from maskrl.algorithms.marwil.marwil import BC, MARWIL
    from maskrl.algorithms.ppo.ppo import PPO
    from maskrl.algorithms.q_learning.cql import CQL
    from maskrl.algorithms.q_learning.dqn import DQN
    from maskrl.data.dataset import Dataset, Episode
    from maskrl.data.reading import read_dataset
    from maskrl.diagnostics.env_checker import check_env
    from maskrl.diagnostics.findings import EnvCheck, Problem
    from maskrl.envs.events import EpisodeEnd, Step
    from maskrl.estimation.estimate import estimate
    from maskrl.estimation.result import Estimate
    from maskrl.evaluation.best_of import BestEpisode, best_of
    from maskrl.evaluation.evaluate import evaluate
    from maskrl.evaluation.record import record
    from maskrl.evaluation.result import Evaluation
    from maskrl.evaluation.search import Search
    from maskrl.interop.load import load
    from maskrl.interop.onnx.export import export_onnx
    from maskrl.interop.rllib.config import ConvertedConfig, from_rllib_config
    from maskrl.policy.policy import EpisodePolicy, Policy
    from maskrl.policy.team import EpisodeTeam, Team
    from maskrl.rollout.callbacks import Callback

__all__ = [
    "BC",
    "CQL",
    "DQN",
    "MARWIL",
    "PPO",
    "AlphaZero",
    "BestEpisode",
    "Callback",
    "CheckpointError",
    "ConvertedConfig",
    "DataError",
    "Dataset",
    "DeadEndError",
    "EmptyMaskError",
    "EnvCheck",
    "EnvError",
    "Episode",
    "EpisodeEnd",
    "EpisodePolicy",
    "EpisodeTeam",
    "Estimate",
    "Evaluation",
    "MaskError",
    "MaskRLError",
    "NonFiniteError",
    "NonFiniteNetworkError",
    "Policy",
    "Problem",
    "RuleError",
    "Search",
    "SettingsError",
    "SpaceError",
    "Step",
    "Team",
    "WorkerError",
    "best_of",
    "check_env",
    "estimate",
    "evaluate",
    "export_onnx",
    "from_rllib_config",
    "load",
    "read_dataset",
    "record",
    "rules",
]

# Imported on first use, so that `import maskrl` does not wait for PyTorch.
_HOMES = {
    "BC": "maskrl.algorithms.marwil.marwil",
    "CQL": "maskrl.algorithms.q_learning.cql",
    "DQN": "maskrl.algorithms.q_learning.dqn",
    "MARWIL": "maskrl.algorithms.marwil.marwil",
    "PPO": "maskrl.algorithms.ppo.ppo",
    "AlphaZero": "maskrl.algorithms.alphazero.alphazero",
    "Search": "maskrl.evaluation.search",
    "Callback": "maskrl.rollout.callbacks",
    "Dataset": "maskrl.data.dataset",
    "Episode": "maskrl.data.dataset",
    "EpisodeEnd": "maskrl.envs.events",
    "EpisodePolicy": "maskrl.policy.policy",
    "EpisodeTeam": "maskrl.policy.team",
    "Estimate": "maskrl.estimation.result",
    "estimate": "maskrl.estimation.estimate",
    "Evaluation": "maskrl.evaluation.result",
    "Policy": "maskrl.policy.policy",
    "Step": "maskrl.envs.events",
    "Team": "maskrl.policy.team",
    "evaluate": "maskrl.evaluation.evaluate",
    "ConvertedConfig": "maskrl.interop.rllib.config",
    "export_onnx": "maskrl.interop.onnx.export",
    "from_rllib_config": "maskrl.interop.rllib.config",
    "check_env": "maskrl.diagnostics.env_checker",
    "EnvCheck": "maskrl.diagnostics.findings",
    "Problem": "maskrl.diagnostics.findings",
    "BestEpisode": "maskrl.evaluation.best_of",
    "best_of": "maskrl.evaluation.best_of",
    "load": "maskrl.interop.load",
    "read_dataset": "maskrl.data.reading",
    "record": "maskrl.evaluation.record",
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
