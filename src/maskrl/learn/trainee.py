"""What a run trains: one agent's policy in `solo`, or a team in `squad`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from maskrl.envs.mask_detection import FirstReset
from maskrl.learn.learner import Learner
from maskrl.learn.settings import PPOSettings
from maskrl.learn.starts import Starts
from maskrl.policy.model import Arrays
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode
from maskrl.policy.team import Member, Team
from maskrl.report.metrics import Metrics, mean_by_name
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.collector import Running
from maskrl.rollout.multi_agent_collector import Played, Rival
from maskrl.rollout.players import copy_for_env, spec_for_env
from maskrl.rollout.rollout import Rollout
from maskrl.spec.spec import PolicySpec

DEFAULT_ENVS, DEFAULT_ROLLOUT = 16, 2048


def default_steps(copies: int) -> int:
    return -(-DEFAULT_ROLLOUT // copies)


@dataclass(frozen=True)
class Setup:
    settings: PPOSettings
    code: UserCode
    callbacks: Callbacks
    seed: int
    restored: Policy | Team | None = None
    """What a resumed run goes on with."""
    changed: Collection[str] = field(default_factory=set)
    """The settings that were given in this call."""
    starts: Starts | None = None
    workers: int = 0
    """How many there are, if this is one of them."""
    on_enlisted: Callable[[str], None] | None = None
    """Told the name of each learner that is added."""

    def started_from(self, start: Policy, name: str, first_reset: FirstReset) -> Policy:
        """A copy for this environment."""
        settings, code = self.settings.of_policy(name), self.code.of(name)
        policy = copy_for_env(
            start, code.mask, first_reset, code.rule, device=code.device, fast=settings.fast
        )
        if "on_empty_mask" in self.changed:
            policy._spec = policy._model.spec = policy._spec.with_on_empty_mask(
                settings.on_empty_mask
            )
        return policy

    def resumed_spec(
        self, policy: Policy, settings: PPOSettings, mask: Any, first_reset: FirstReset
    ) -> PolicySpec:
        spec = spec_for_env(policy, mask, first_reset)
        if "on_empty_mask" in self.changed:
            spec = spec.with_on_empty_mask(settings.on_empty_mask)
        policy._spec = policy._model.spec = spec
        return spec


class Harvest(NamedTuple):
    rollouts: dict[str, Rollout]
    steps: int
    episodes: int
    metrics: Metrics


class Trainee(ABC):
    policy: Any
    settings: PPOSettings
    """With the defaults that depend on the network filled in."""
    collector: Running
    learners: dict[str, Learner]
    granule: int = 1
    """Every rollout has a multiple of this many steps."""
    is_contest: bool = False
    """Agents play against each other, so their total return says nothing."""

    def rival(self, steps: int) -> Rival | None:
        """Who to meet in the rollouts that begin after this many steps."""
        return None

    @abstractmethod
    def play(self, rival: Rival | None, tick: Callable[[int], None]) -> Played:
        """Collect. With workers, this runs in each of them, and all else in the trainer."""

    def adopt(self, name: str, member: Member) -> None:
        """Take on a member that a worker has made."""
        raise NotImplementedError

    @abstractmethod
    def harvest(self, played: Played) -> Harvest: ...

    @abstractmethod
    def update(self, harvest: Harvest, steps: int, rng: np.random.Generator) -> Metrics: ...

    @abstractmethod
    def saved(self) -> tuple[dict[str, Any], Arrays]:
        """What resuming needs beside the policy."""

    @abstractmethod
    def load(self, document: Mapping[str, Any], arrays: Arrays) -> None: ...


def episodes_row(episodes: list[tuple[float, int, Mapping[str, float]]]) -> Metrics:
    """From each one's return, length and custom metrics."""
    if not episodes:
        return {}
    returns, lengths, custom = zip(*episodes, strict=True)
    row = {
        "return": sum(returns) / len(returns),
        "return_std": float(np.std(returns)),
        "length": sum(lengths) / len(lengths),
    }
    return row | {f"custom/{name}": value for name, value in mean_by_name(custom).items()}


def mask_row(rollout: Rollout) -> Metrics:
    actions, counts = rollout.legal.actions, rollout.legal.counts[: len(rollout)]
    if not actions.width:
        return {}
    return {
        "legal_share": float(counts.mean()) / actions.width,
        "forced_share": float((counts == actions.discrete_count).mean()),
        "empty_masks": rollout.empty_masks,
    }
