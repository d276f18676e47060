"""What runs in a worker: a collector on a shard of the environments. It learns nothing."""

import pickle
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
import torch

from maskrl.envs.construction import Shard
from maskrl.envs.env_record import EnvConfigArgument
from maskrl.envs.make import make_envs
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.envs.registry import register
from maskrl.policy.group import Member
from maskrl.policy.model import Weights
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.collector import (
    CollectorConfig,
    CollectResult,
    Opponent,
    PolicySource,
)
from maskrl.rollout.local import LocalCollector
from maskrl.spec.doubt import Doubt
from maskrl.spec.spec import PolicySpec


class WorkerSetup(NamedTuple):
    """What every worker of a run is built from."""

    env: Any
    env_config: EnvConfigArgument
    collector_class: type[LocalCollector]
    collector_config: CollectorConfig
    callbacks: Callbacks
    pool_players: list[Any]


class EnvCall(NamedTuple):
    """One call of `foreach_env`."""

    number: int
    """A run's calls count from 1."""
    pickled_function: bytes


class Request(NamedTuple):
    """What the trainer sends to every worker."""

    earlier_calls: list[EnvCall]
    """The calls that some worker may have missed while it was starting."""
    task: "CollectRequest | EnvCall"


class CollectRequest(NamedTuple):
    """What the trainer sends for each rollout."""

    weights: dict[str, Weights]
    """The weights of each policy that learns."""
    opponent_weights: dict[str, Weights] | None
    known_members: set[str]
    """The names of the members that the trainer has."""
    pool_player: int | None
    """Which of the setup's scripted players is the opponent, if one is."""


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
        earlier_calls: list[EnvCall],
    ) -> None:
        register(registry, setup.env)
        torch.set_num_threads(1)
        threadpoolctl.threadpool_limits(1)
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self._policies = _SyncedPolicies(policies)
        self._scripted = [Opponent({}, player) for player in setup.pool_players]
        self._mappings_sent = 0
        self._last_call = 0
        with ExitStack() as on_failure:
            env_set = make_envs(setup.env, setup.env_config, copies, shard=shard)
            self.close = env_set.close
            on_failure.callback(env_set.close)
            setup.callbacks.first_index = shard.first_index
            self._collector = setup.collector_class(
                env_set, self._policies, setup.collector_config, setup.callbacks, seed
            )
            self._catch_up(earlier_calls)
            for model in policies.group.trainable().values():
                model.warm_up()
            on_failure.pop_all()

    def steps(self) -> int:
        return self._collector.steps_taken()

    def run(self, request: Request) -> CollectReply | list[Any]:
        self._catch_up(request.earlier_calls)
        if isinstance(request.task, EnvCall):
            return self._call(request.task)
        return self._collect(request.task)

    def _call(self, call: EnvCall) -> list[Any]:
        self._last_call = call.number
        return self._collector.foreach_env(pickle.loads(call.pickled_function))

    def _catch_up(self, calls: list[EnvCall]) -> None:
        """Repeat the calls from before this worker's time, and begin its episodes after them."""
        missed = [call for call in calls if call.number > self._last_call]
        for call in missed:
            try:
                self._call(call)
            except Exception as error:  # It may only have asked about episodes that are not here.
                warnings.warn(
                    f"A new worker repeated a call of foreach_env, which raised {error!r}. Its "
                    "environments may lack that change.",
                    stacklevel=1,
                )
        if missed:
            self._collector.restart_episodes()

    def _collect(self, request: CollectRequest) -> CollectReply:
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
        if request.pool_player is not None:
            return self._scripted[request.pool_player]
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

    def gamma_of(self, name: str) -> float:
        return self._source.gamma_of(name)

    def spec_for(self, name: str, first_reset: FirstReset) -> PolicySpec:
        spec = self._source.spec_for(name, first_reset)
        if name in self._weights:
            self.group.trainable()[name].set_weights(self._weights[name])
        return spec
