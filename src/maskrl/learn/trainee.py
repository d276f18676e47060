"""What a run trains: one agent's policy here, and a team in `squad`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from maskrl.collect.callbacks import Callbacks
from maskrl.collect.collector import Collector, Running
from maskrl.collect.players import policy_spec, refitted
from maskrl.collect.rollout import Rollout
from maskrl.collect.team_collector import Played, Rival
from maskrl.envs.detection import FirstLook, announce
from maskrl.envs.opening import Opened
from maskrl.errors import SettingsError, say
from maskrl.learn.building import new_model, new_spec
from maskrl.learn.learner import Learner
from maskrl.learn.settings import PLAIN, PPOSettings
from maskrl.learn.starts import Starts
from maskrl.policy.model import Arrays, under
from maskrl.policy.policy import Policy
from maskrl.policy.restoring import Code
from maskrl.policy.team import Member, Team
from maskrl.report.metrics import Row, mean_by_name
from maskrl.spec.spec import Spec

DEFAULT_ENVS, DEFAULT_ROLLOUT = 16, 2048


def default_steps(copies: int) -> int:
    return -(-DEFAULT_ROLLOUT // copies)


@dataclass(frozen=True)
class Setup:
    settings: PPOSettings
    code: Code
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

    def started_from(self, start: Policy, name: str, look: FirstLook) -> Policy:
        """A copy for this environment."""
        settings, code = self.settings.of_policy(name), self.code.of(name)
        policy = refitted(start, code.mask, look, code.rule, device=code.device, fast=settings.fast)
        if "on_empty_mask" in self.changed:
            policy._spec = policy._model.spec = policy._spec.tolerating(settings.on_empty_mask)
        return policy

    def resumed_spec(
        self, policy: Policy, settings: PPOSettings, mask: Any, look: FirstLook
    ) -> Spec:
        spec = policy_spec(policy, mask, look)
        if "on_empty_mask" in self.changed:
            spec = spec.tolerating(settings.on_empty_mask)
        policy._spec = policy._model.spec = spec
        return spec


class Harvest(NamedTuple):
    rollouts: dict[str, Rollout]
    steps: int
    episodes: int
    metrics: Row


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
    def update(self, harvest: Harvest, steps: int, rng: np.random.Generator) -> Row: ...

    @abstractmethod
    def saved(self) -> tuple[dict[str, Any], Arrays]:
        """What resuming needs beside the policy."""

    @abstractmethod
    def load(self, document: Mapping[str, Any], arrays: Arrays) -> None: ...


class Solo(Trainee):
    collector: Collector

    def __init__(self, opened: Opened, setup: Setup, seed: np.random.SeedSequence) -> None:
        settings, code, restored = setup.settings, setup.code, setup.restored
        code.check_one_agent(opened.name)
        for name in ("critic", "self_play", "per_policy"):
            if getattr(settings, name) != getattr(PPOSettings, name):
                raise SettingsError(f"{name} is for several agents, and {opened.name} has one.")
        if isinstance(restored, Team):
            raise SettingsError(f"The run trained several agents, and {opened.name} has one.")
        start = None if setup.starts is None else setup.starts.alone()

        def make_spec(look: FirstLook) -> Spec:
            if restored is not None:
                self.policy = restored
                return setup.resumed_spec(restored, settings, code.mask, look)
            if start is None:
                spec = new_spec(settings, code.mask, code.rule, look)
                self.policy = Policy(
                    new_model(settings, code.encoder, code.device, setup.seed, spec)
                )
            else:
                self.policy = setup.started_from(start, "", look)
                if code.mask is None:
                    say(announce(self.policy._spec))
            return self.policy._spec

        self.collector = Collector(opened, make_spec, setup.callbacks, seed)
        self.policy.set_seed(setup.seed)
        if start is None and restored is None and self.policy._model.is_plain:
            own: dict[str, Any] = {k: x for k, x in PLAIN.items() if k not in setup.changed}
            settings = replace(settings, **own)
        self.settings = settings
        self.learner = Learner(self.policy._model, settings)
        if start is not None:
            self.learner.fine_tune()
        self.learners = {"": self.learner}
        self.granule = (settings.rollout_steps or default_steps(opened.size)) * opened.size

    def play(self, rival: Rival | None, tick: Callable[[int], None]) -> Played:
        rollout = self.collector.collect(self.policy._model, self.granule, tick)
        return Played({"": rollout}, rollout.episodes, len(rollout))

    def harvest(self, played: Played) -> Harvest:
        rollouts, endings, decisions = played
        row = episodes_row([(x.total_reward, x.length, x.metrics) for x in endings])
        return Harvest(rollouts, decisions, len(endings), row | mask_row(rollouts[""]))

    def update(self, harvest: Harvest, steps: int, rng: np.random.Generator) -> Row:
        return self.learner.update(harvest.rollouts[""], steps, rng)

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {f"learner.{name}": array for name, array in self.learner.arrays().items()}

    def load(self, document: Mapping[str, Any], arrays: Arrays) -> None:
        self.learner.load(under("learner", arrays))


def episodes_row(episodes: list[tuple[float, int, Mapping[str, float]]]) -> Row:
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


def mask_row(rollout: Rollout) -> Row:
    actions, counts = rollout.legal.actions, rollout.legal.counts[: len(rollout)]
    if not actions.width:
        return {}
    return {
        "legal_share": float(counts.mean()) / actions.width,
        "forced_share": float((counts == actions.choice_count).mean()),
        "empty_masks": rollout.empty_masks,
    }
