"""What runs in a worker: the trainer's own collector, on a share of the environments."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
import torch

from maskrl.envs.env_record import EnvConfigArgument
from maskrl.envs.make import Shard, make_envs
from maskrl.envs.registry import register
from maskrl.learn.solo import Solo
from maskrl.learn.squad import Squad
from maskrl.learn.trainee import Setup, Trainee
from maskrl.policy.model import Snapshot
from maskrl.policy.team import Member, Team
from maskrl.rollout.multi_agent_collector import Matchup, Played, Rival


class Order(NamedTuple):
    weights: dict[str, Snapshot]
    """Of each policy that learns."""
    rival: dict[str, Snapshot] | None
    known: set[str]
    """The members that the trainer has."""


class Report(NamedTuple):
    played: Played
    members: dict[str, Member]
    """Those whose first agent has only now appeared."""
    names: dict[str, str]
    """What a `policies=` function has answered since the last report."""


class Worker:
    def __init__(
        self,
        env: Any,
        config: EnvConfigArgument,
        copies: int | None,
        share: Shard,
        setup: Setup,
        seed: np.random.SeedSequence,
        ids: dict[str, bytes],
    ) -> None:
        register(ids, env)
        torch.set_num_threads(1)
        threadpoolctl.threadpool_limits(1)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._order = Order({}, None, set())
        self._reported_names = 0
        with ExitStack() as on_failure:
            env_set = make_envs(env, config, copies, share=share)
            self.close = env_set.close
            on_failure.callback(env_set.close)
            setup.callbacks.first_index = share.first
            setup = replace(setup, on_enlisted=self._catch_up)
            self._trainee: Trainee = (Solo if env_set.adapter_class is None else Squad)(
                env_set, setup, seed
            )
            for learner in self._trainee.learners.values():
                learner.model.warm_up()
            on_failure.pop_all()

    def steps(self) -> int:
        return self._trainee.collector.steps_taken()

    def run(self, order: Order) -> Report:
        trainee, self._order = self._trainee, order
        for name in trainee.learners:
            self._catch_up(name)
        team, rival = trainee.policy, None
        if order.rival is not None:
            rival = Rival.of(team, [name for name in order.rival if name in team])
            for name, policy in rival.policies.items():
                policy._model.restore(order.rival[name])
        played = trainee.play(rival, lambda rows: None)
        rollouts = {
            name: replace(x, legal=x.legal.take(np.arange(len(x))), episodes=[])
            for name, x in played.rollouts.items()
        }
        if not isinstance(team, Team):
            endings = [x._replace(final_features=None) for x in played.results]
            return Report(Played(rollouts, endings, played.decisions), {}, {})
        results = [
            x._replace(matchup=x.matchup and Matchup(Rival({}), x.matchup.learning))
            for x in played.results
        ]
        names = list(team._mapping.answers.items())[self._reported_names :]
        self._reported_names += len(names)
        members = {name: x for name, x in team._members.items() if name not in order.known}
        return Report(Played(rollouts, results, played.decisions), members, dict(names))

    def _catch_up(self, name: str) -> None:
        """A policy that appears in mid-rollout may have been trained on other workers' episodes."""
        if name in self._order.weights:
            self._trainee.learners[name].model.restore(self._order.weights[name])
