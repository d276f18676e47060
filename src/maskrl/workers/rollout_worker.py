"""What runs in a worker: a collector on a shard of the environments. It learns nothing."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
import torch

from maskrl.envs.env_record import EnvConfigArgument
from maskrl.envs.make import Shard, make_envs
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.envs.registry import register
from maskrl.policy.group import Member
from maskrl.policy.model import Weights
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.collector import (
    CollectorConfig,
    CollectResult,
    LocalCollector,
    Opponent,
    PolicySource,
)
from maskrl.spec.doubt import Doubt
from maskrl.spec.spec import PolicySpec


class WorkerSetup(NamedTuple):
    """What every worker of a run is built from."""

    env: Any
    env_config: EnvConfigArgument
    collector_class: type[LocalCollector]
    collector_config: CollectorConfig
    callbacks: Callbacks


class CollectRequest(NamedTuple):
    """What the trainer sends for each rollout."""

    weights: dict[str, Weights]
    """The weights of each policy that learns."""
    opponent_weights: dict[str, Weights] | None
    known_members: set[str]
    """The names of the members that the trainer has."""


class CollectReply(NamedTuple):
    """What a worker sends back."""

    result: CollectResult
    new_members: dict[str, Member]
    """The members whose first agent has only now appeared."""
    new_mappings: dict[str, str]
    """What a `policies=` function has answered since the last reply."""
    doubts: list[Doubt]
    """What the environments' first steps have suggested, for the trainer to warn of once."""


class RolloutWorker:
    """A collector that takes new weights before each rollout."""

    def __init__(
        self,
        setup: WorkerSetup,
        policies: PolicySource,
        copies: int,
        shard: Shard,
        seed: np.random.SeedSequence,
        registry: dict[str, bytes],
    ) -> None:
        register(registry, setup.env)
        torch.set_num_threads(1)
        threadpoolctl.threadpool_limits(1)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._policies = _SyncedPolicies(policies)
        self._mappings_sent = 0
        with ExitStack() as on_failure:
            env_set = make_envs(setup.env, setup.env_config, copies, shard=shard)
            self.close = env_set.close
            on_failure.callback(env_set.close)
            setup.callbacks.first_index = shard.first_index
            self._collector = setup.collector_class(
                env_set, self._policies, setup.collector_config, setup.callbacks, seed
            )
            for model in policies.group.trainable().values():
                model.warm_up()
            on_failure.pop_all()

    def steps(self) -> int:
        return self._collector.steps_taken()

    def run(self, request: CollectRequest) -> CollectReply:
        self._policies.set_weights(request.weights)
        result = self._collector.collect(self._opponent(request), lambda steps: None)
        rollouts = {  # Without the spare room of their legal sets.
            name: replace(rollout, legal=rollout.legal.take(np.arange(len(rollout))))
            for name, rollout in result.rollouts.items()
        }
        group = self._policies.group
        members = {k: x for k, x in group.members.items() if k not in request.known_members}
        mappings = list(group.mapping.name_by_agent.items())[self._mappings_sent :]
        self._mappings_sent += len(mappings)
        doubts = list(self._policies.doubts.values())
        return CollectReply(result._replace(rollouts=rollouts), members, dict(mappings), doubts)

    def _opponent(self, request: CollectRequest) -> Opponent | None:
        if request.opponent_weights is None:
            return None
        group = self._policies.group
        names = [name for name in request.opponent_weights if name in group.policies()]
        opponent = Opponent.copy_of(group, names)
        for name, policy in opponent.policies.items():
            policy._model.set_weights(request.opponent_weights[name])
        return opponent


class _SyncedPolicies:
    """A `PolicySource` whose policies have the trainer's latest weights.

    That includes one which first appears here in mid-rollout, since it may have been trained on
    other workers' episodes.
    """

    def __init__(self, source: PolicySource) -> None:
        self.group = source.group
        self.doubts = source.doubts
        self._source = source
        self._weights: dict[str, Weights] = {}

    def set_weights(self, weights: dict[str, Weights]) -> None:
        self._weights = weights
        for name, model in self.group.trainable().items():
            if name in weights:
                model.set_weights(weights[name])

    def map_agents(self, adapter: MultiAgentAdapter) -> None:
        self._source.map_agents(adapter)

    def spec_for(self, name: str, first_reset: FirstReset) -> PolicySpec:
        spec = self._source.spec_for(name, first_reset)
        if name in self._weights:
            self.group.trainable()[name].set_weights(self._weights[name])
        return spec
