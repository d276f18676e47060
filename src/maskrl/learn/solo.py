"""One agent's policy in training."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset, announce
from maskrl.errors import SettingsError, say
from maskrl.learn.building import new_model, new_spec
from maskrl.learn.learner import Learner
from maskrl.learn.settings import PLAIN, PPOSettings
from maskrl.learn.trainee import Harvest, Setup, Trainee, default_steps, episodes_row, mask_row
from maskrl.policy.model import Arrays, under
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import Metrics
from maskrl.rollout.collector import Collector
from maskrl.rollout.multi_agent_collector import Played, Rival
from maskrl.spec.spec import PolicySpec


class Solo(Trainee):
    collector: Collector

    def __init__(self, env_set: EnvSet, setup: Setup, seed: np.random.SeedSequence) -> None:
        settings, code, restored = setup.settings, setup.code, setup.restored
        code.check_one_agent(env_set.name)
        for name in ("critic", "self_play", "per_policy"):
            if getattr(settings, name) != getattr(PPOSettings, name):
                raise SettingsError(f"{name} is for several agents, and {env_set.name} has one.")
        if isinstance(restored, Team):
            raise SettingsError(
                f"The run trained several agents, and {env_set.name} has one. Resume it in its own "
                "environment."
            )
        start = None if setup.starts is None else setup.starts.alone()

        def make_spec(first_reset: FirstReset) -> PolicySpec:
            if restored is not None:
                self.policy = restored
                return setup.resumed_spec(restored, settings, code.mask, first_reset)
            if start is None:
                spec = new_spec(settings, code.mask, code.rule, first_reset)
                self.policy = Policy(
                    new_model(settings, code.encoder, code.device, setup.seed, spec)
                )
            else:
                self.policy = setup.started_from(start, "", first_reset)
                if code.mask is None:
                    say(announce(self.policy._spec))
            return self.policy._spec

        self.collector = Collector(env_set, make_spec, setup.callbacks, seed)
        self.policy.set_seed(setup.seed)
        if start is None and restored is None and self.policy._model.is_plain:
            own: dict[str, Any] = {k: x for k, x in PLAIN.items() if k not in setup.changed}
            settings = replace(settings, **own)
        self.settings = settings
        self.learner = Learner(self.policy._model, settings)
        if start is not None:
            self.learner.fine_tune()
        self.learners = {"": self.learner}
        self.granule = (settings.rollout_steps or default_steps(env_set.size)) * env_set.size

    def play(self, rival: Rival | None, tick: Callable[[int], None]) -> Played:
        rollout = self.collector.collect(self.policy._model, self.granule, tick)
        return Played({"": rollout}, rollout.episodes, len(rollout))

    def harvest(self, played: Played) -> Harvest:
        rollouts, endings, decisions = played
        row = episodes_row([(x.total_reward, x.length, x.metrics) for x in endings])
        return Harvest(rollouts, decisions, len(endings), row | mask_row(rollouts[""]))

    def update(self, harvest: Harvest, steps: int, rng: np.random.Generator) -> Metrics:
        return self.learner.update(harvest.rollouts[""], steps, rng)

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {f"learner.{name}": array for name, array in self.learner.arrays().items()}

    def load(self, document: Mapping[str, Any], arrays: Arrays) -> None:
        self.learner.load(under("learner", arrays))
