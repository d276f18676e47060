"""The trainer's side of `workers=`: weights out, and the rollouts that come back as one."""

import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np

from maskrl.envs.env_record import EnvConfigArgument
from maskrl.envs.make import EnvSet, Shard, default_copies, resolve
from maskrl.envs.registry import registrations, unsendable
from maskrl.errors import SettingsError
from maskrl.evaluation.config import split_evenly
from maskrl.learn.settings import PPOSettings
from maskrl.learn.trainee import DEFAULT_ENVS, Setup, Trainee, default_steps
from maskrl.learn.worker import Order, Report, Worker
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import Metrics
from maskrl.rollout.multi_agent_collector import Played, Rival
from maskrl.rollout.rollout import joined
from maskrl.validation import whole_number
from maskrl.workers.pool import WorkerPool
from maskrl.workers.process_backend import ProcessBackend
from maskrl.workers.ray_backend import RayBackend


class Workers:
    def __init__(
        self,
        count: int | None,
        cluster: str | None,
        env: Any,
        config: EnvConfigArgument,
        probe: EnvSet,
        setup: Setup,
        trainee: Trainee,
        steps: int,
    ) -> None:
        """`probe` is the one copy that has shown `trainee` the spaces. It has been closed."""
        if probe.borrowed:
            raise SettingsError(
                "Workers build their own environments, and env is one instance, which a copy would "
                "not reproduce. Pass its class or a factory: PPO(lambda: MyEnv(...), workers=2)."
            )
        settings, self._trainee = setup.settings, trainee
        place: Any = ProcessBackend()
        if cluster is not None:
            place = RayBackend(cluster, settings.cluster_timeout, settings.worker_resources)
            count = count or min(max(place.room(), 1), settings.num_envs or DEFAULT_ENVS)
        assert count is not None
        copies = _copies(settings, probe, count)
        if probe.adapter_class is None:
            own = settings.rollout_steps or default_steps(sum(copies))
            settings, trainee.granule = replace(settings, rollout_steps=own), own * sum(copies)
        for learner in trainee.learners.values():
            learner.model.warm_up()  # So that workers find it compiled.
        setup = replace(setup, settings=settings, callbacks=setup.callbacks.for_workers())
        for name, module in list(sys.modules.items()):  # A "file.py:Name" that had to be renamed.
            if name.endswith("_") and getattr(module, "__dict__", {}).get("__maskrl_renamed__"):
                cloudpickle.register_pickle_by_value(module)
        env = resolve(env)
        builder = partial(
            _first_message,
            env,
            registrations(env),
            config,
            copies,
            probe.is_vector,
            setup,
            trainee,
            steps,
        )
        self._crew = WorkerPool(
            place, count, builder, settings.worker_timeout, settings.max_restarts
        )
        self.close, self._count, self._bytes_per_step = self._crew.close, count, 0.0

    @property
    def metrics(self) -> Metrics:
        return {
            "worker_restarts": self._crew.restarts,
            "dropped_rollouts": self._crew.dropped,
            "bytes_per_step": self._bytes_per_step,
        }

    def play(self, rival: Rival | None, tick: Callable[[int], None]) -> Played:
        trainee, before = self._trainee, self._crew.bytes_received
        team = trainee.policy if isinstance(trainee.policy, Team) else None
        order = Order(
            {name: learner.model.snapshot() for name, learner in trainee.learners.items()},
            None
            if rival is None
            else {name: x._model.snapshot() for name, x in rival.policies.items()},
            set() if team is None else set(team._members),
        )
        reports: dict[int, Report] = self._crew.gather(pickle.dumps(order), partial(tick, 0))
        by_name = defaultdict(list)
        for index, report in reports.items():
            if team is not None:
                team._mapping.answers.update(report.names)
            for name, member in report.members.items():
                trainee.adopt(name, member)
            for name, rollout in report.played.rollouts.items():
                by_name[name].append(replace(rollout, slots=rollout.slots * self._count + index))
        decisions = sum(report.played.decisions for report in reports.values())
        self._bytes_per_step = (self._crew.bytes_received - before) / decisions
        results = [result for report in reports.values() for result in report.played.results]
        return Played({name: joined(own) for name, own in by_name.items()}, results, decisions)


def wanted(workers: Any, cluster: Any) -> int | None:
    """How many workers; None for as many as the cluster has room for."""
    if not isinstance(cluster, str | None):
        raise SettingsError(
            f'cluster is {cluster!r}. Give "auto", or an address such as "host:6379".'
        )
    return (None if cluster else 0) if workers is None else whole_number("workers", workers, 0)


def _copies(settings: PPOSettings, probe: EnvSet, count: int) -> list[int]:
    """Each worker's."""
    total = settings.num_envs
    if probe.is_vector:
        if total not in (None, count * probe.size):
            raise SettingsError(
                f"num_envs={total}, but each of {count} workers builds a vector environment of "
                f"{probe.size}. Leave num_envs out."
            )
        return [probe.size] * count
    total = total or -(-default_copies(probe, DEFAULT_ENVS) // count) * count
    if total < count:
        raise SettingsError(
            f"num_envs={total} is the total over all {count} workers. Give at least one each."
        )
    return split_evenly(total, count)


def _first_message(
    env: Any,
    ids: dict[str, bytes],
    config: EnvConfigArgument,
    copies: list[int],
    is_vector: bool,
    setup: Setup,
    trainee: Trainee,
    steps: int,
    index: int,
    starts: int,
) -> bytes:
    """A replacement gets other seeds, so that it does not replay the episodes of the one before."""
    policy, fast = trainee.policy, setup.settings.fast
    if isinstance(policy, Team):
        members = {
            k: x._on("cpu", fast) if isinstance(x, Policy) else x
            for k, x in policy._members.items()
        }
        policy = Team(members, policy._mapping, policy._frozen)
    else:
        policy = policy._on("cpu", fast)
    setup = replace(
        setup, restored=policy, code=replace(setup.code, device="cpu"), workers=len(copies)
    )
    share = Shard(index + 1, len(copies), index if is_vector else sum(copies[:index]))
    seed = np.random.SeedSequence([setup.seed, steps, index + 1, starts])
    try:
        return cloudpickle.dumps(
            partial(Worker, env, config, copies[index], share, setup, seed, ids)
        )
    except Exception as error:
        parts: Mapping[str, Any] = {"env": env, "env_config": config, "callbacks": setup.callbacks}
        culprit = next(
            (k for k, x in (dict(parts) | vars(setup.code)).items() if not _pickles(x)), "init"
        )
        raise unsendable(culprit, error) from error


def _pickles(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
