"""The trainer's side of `workers=`: weights out, and the rollouts that come back as one."""

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.envs.construction import Shard
from maskrl.envs.make import EnvSet, default_copies, resolve, split_evenly
from maskrl.envs.registry import registrations, unsendable_error
from maskrl.errors import SettingsError
from maskrl.policy.group import Member
from maskrl.policy.restore import UserCode
from maskrl.report.metrics import Metrics
from maskrl.rollout.collector import (
    Collector,
    CollectResult,
    OnProgress,
    Opponent,
    PolicySource,
)
from maskrl.spec.doubt import Doubt
from maskrl.validation import whole_number
from maskrl.workers.pool import WorkerPool
from maskrl.workers.process_backend import ProcessBackend
from maskrl.workers.protocol import WorkerBackend
from maskrl.workers.ray_backend import RayBackend, check_address
from maskrl.workers.rollout_worker import (
    CollectReply,
    CollectRequest,
    EnvCall,
    Request,
    RolloutWorker,
    WorkerSetup,
)
from maskrl.workers.sending import dumps_for_worker, send_renamed_modules_by_value


class SharedPolicySource(PolicySource, Protocol):
    """A `PolicySource` that workers get copies of."""

    code: UserCode

    def for_worker(self) -> PolicySource:
        """Make a copy that holds the policies as they are now, on the CPU."""

    def adopt(self, name: str, member: Member) -> None:
        """Take on a member that a worker's copy has made."""

    def warn_once(self, doubt: Doubt) -> None:
        """Warn of what a worker has seen, unless this run has had a doubt of its kind."""


class WorkerConfig(NamedTuple):
    """How many workers there are, where they run, and how long they are waited for."""

    workers: int | None
    """None for as many as the cluster has room for."""
    cluster: str | None
    num_envs: int | None
    """The copies of the environment, over all workers."""
    timeout: float
    max_restarts: int
    cluster_timeout: float
    resources: Mapping[str, float] | None
    default_envs: int


def worker_count(workers: Any, cluster: Any) -> int | None:
    """Check `workers=` and `cluster=`. Returns None for as many as the cluster has room for."""
    check_address(cluster)
    if workers is None:
        return None if cluster else 0
    return whole_number("workers", workers, 0)


class ParallelCollector(Collector):
    """A collector whose environments are in worker processes, or in Ray actors."""

    def __init__(
        self,
        config: WorkerConfig,
        setup: WorkerSetup,
        policies: SharedPolicySource,
        probe: EnvSet,
        entropy: tuple[int, ...],
    ) -> None:
        """Start the workers.

        Args:
            probe: The one copy of the environment that the policies were made from, now closed.
            entropy: What the workers' seeds are derived from.
        """
        if probe.borrowed:
            raise SettingsError(
                "Workers build their own environments, and env is one instance, which a copy would "
                "not reproduce. Pass its class or a factory: PPO(lambda: MyEnv(...), workers=2)."
            )
        self._policies = policies
        self._pool_players = setup.pool_players
        self._bytes_per_step = 0.0
        backend, self._count = _backend_and_count(config)
        copies = _copies_by_worker(config, probe, self._count)

        collector_config = setup.collector_config._replace(collectors=self._count)
        if probe.adapter_class is None:
            steps = collector_config.steps_for(sum(copies))
            collector_config = collector_config._replace(rollout_steps=steps)
            self.step_multiple = steps * sum(copies)
        for model in policies.group.trainable().values():
            model.warm_up()  # So that workers find the kernels compiled.
        send_renamed_modules_by_value()
        setup = setup._replace(
            env=resolve(setup.env),
            collector_config=collector_config,
            callbacks=setup.callbacks.for_workers(),
        )
        self._calls: list[EnvCall] = []
        """The calls of `foreach_env` that have succeeded, for new workers to repeat."""
        self._call_numbers = count(1)
        self._known_to_all = 0
        """How many of those calls every worker has made, or is started with."""
        launcher = _Launcher(
            setup, policies, copies, probe.is_vector, entropy, registrations(setup.env), self._calls
        )
        self._pool = WorkerPool(
            backend, self._count, launcher.first_message, config.timeout, config.max_restarts
        )

    def collect(self, opponent: Opponent | None, on_progress: OnProgress) -> CollectResult:
        bytes_before = self._pool.bytes_received
        replies: dict[int, CollectReply]
        replies = self._gather(self._request(opponent), partial(on_progress, 0))

        rollouts = defaultdict(list)
        episodes = []
        steps = 0
        for index, reply in replies.items():
            self._policies.group.mapping.name_by_agent.update(reply.new_mappings)
            for name, member in reply.new_members.items():
                self._policies.adopt(name, member)
            for doubt in reply.doubts:
                self._policies.warn_once(doubt)
            for name, rollout in reply.result.rollouts.items():
                distinct_slots = rollout.slots * self._count + index
                rollouts[name].append(replace(rollout, slots=distinct_slots))
            episodes += reply.result.episodes
            steps += reply.result.steps
        self._bytes_per_step = (self._pool.bytes_received - bytes_before) / steps
        joined = {name: Rollout.concatenate(parts) for name, parts in rollouts.items()}
        return CollectResult(joined, episodes, steps)

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        send_renamed_modules_by_value()
        try:
            call = EnvCall(next(self._call_numbers), dumps_for_worker(function))
        except Exception as error:
            raise unsendable_error("The function of foreach_env", error) from error
        replies = self._gather(call, lambda: None)
        self._calls.append(call)
        return [result for results in replies.values() for result in results]

    def metrics(self) -> Metrics:
        return {
            "worker_restarts": self._pool.restarts,
            "dropped_rollouts": self._pool.dropped,
            "bytes_per_step": self._bytes_per_step,
        }

    def close(self) -> None:
        self._pool.close()

    def _gather(self, task: CollectRequest | EnvCall, tick: Callable[[], None]) -> dict[int, Any]:
        """Give every worker the task, and return the replies by the workers' indices."""
        request = Request(self._calls[self._known_to_all :], task)
        replies = self._pool.gather(pickle.dumps(request), tick)
        if len(replies) == self._count:
            self._known_to_all = len(self._calls)
        return replies

    def _request(self, opponent: Opponent | None) -> CollectRequest:
        group = self._policies.group
        weights = {name: model.get_weights() for name, model in group.trainable().items()}
        opponent_weights = None
        if opponent is not None:
            opponent_weights = {k: x._model.get_weights() for k, x in opponent.policies.items()}
        script = None if opponent is None else opponent.script
        player = next((i for i, x in enumerate(self._pool_players) if x is script), None)
        return CollectRequest(weights, opponent_weights, set(group.members), player)


class _Launcher(NamedTuple):
    """What starts a worker, or its replacement.

    It does not refer to the collector, whose workers have to end when that is garbage.
    """

    setup: WorkerSetup
    policies: SharedPolicySource
    copies: list[int]
    is_vector: bool
    entropy: tuple[int, ...]
    registry: dict[str, bytes]
    env_calls: list[EnvCall]
    """The collector's own list, which grows."""

    def first_message(self, index: int, earlier_starts: int) -> bytes:
        """Pickle a function that builds this worker."""
        first_copy = index if self.is_vector else sum(self.copies[:index])
        build = partial(
            RolloutWorker,
            self.setup,
            self.policies.for_worker(),
            self.copies[index],
            Shard(index + 1, len(self.copies), first_copy, is_replacement=earlier_starts > 0),
            # A replacement gets other seeds, so that it does not replay the same episodes.
            np.random.SeedSequence([*self.entropy, index + 1, earlier_starts]),
            self.registry,
            self.env_calls,
        )
        try:
            code = self.policies.code
            return dumps_for_worker(build, code.encoder, code.network)
        except Exception as error:
            raise unsendable_error(self._unpicklable_argument(), error) from error

    def _unpicklable_argument(self) -> str:
        arguments = {
            "env": self.setup.env,
            "env_config": self.setup.env_config,
            "callbacks": self.setup.callbacks,
            **vars(self.policies.code),
        }
        for name, value in arguments.items():
            try:
                dumps_for_worker(value)
            except Exception:
                return name
        return "init"


def _backend_and_count(config: WorkerConfig) -> tuple[WorkerBackend, int]:
    if config.cluster is None:
        assert config.workers is not None
        return ProcessBackend(), config.workers
    ray = RayBackend(config.cluster, config.cluster_timeout, config.resources)
    return ray, config.workers or min(
        max(ray.free_worker_count(), 1), config.num_envs or config.default_envs
    )


def _copies_by_worker(config: WorkerConfig, probe: EnvSet, workers: int) -> list[int]:
    total = config.num_envs
    if probe.is_vector:
        if total not in (None, workers * probe.size):
            raise SettingsError(
                f"num_envs={total}, but each of {workers} workers builds a vector environment of "
                f"{probe.size}. Leave num_envs out."
            )
        return [probe.size] * workers
    if total is None:
        total = math.ceil(default_copies(probe, config.default_envs) / workers) * workers
    if total < workers:
        raise SettingsError(
            f"num_envs={total} is the total over all {workers} workers. Give at least one each."
        )
    return split_evenly(total, workers)
