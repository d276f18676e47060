"""`OnlineTrainer`: a trainer whose data come from environments, here or in workers."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

from maskrl.buffers.rollout import Rollout
from maskrl.diagnostics.reproduce import save_failure
from maskrl.envs.env_record import EnvConfigArgument, record_env
from maskrl.envs.make import DEFAULT_ENVS, EnvSet, make_envs, takes_config
from maskrl.errors import MaskRLError, SettingsError, say
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.copies import Copies
from maskrl.evaluation.evaluate import play
from maskrl.evaluation.result import Evaluation
from maskrl.interop.load import load_frozen_players, load_player
from maskrl.networks.user_module import ModuleArgument
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.mapping import PoliciesArgument
from maskrl.policy.restore import UserCode
from maskrl.report.metrics import Metrics, mean_by_name, merge_policy_metrics
from maskrl.rollout.callbacks import Callback, Callbacks, CallbacksArgument
from maskrl.rollout.collector import (
    Collector,
    CollectorConfig,
    EpisodeSummary,
)
from maskrl.rollout.local import LocalCollector
from maskrl.rollout.multi_agent import MultiAgentCollector
from maskrl.rollout.single_agent import SingleAgentCollector
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spaces import describe
from maskrl.training.factory.from_env import EnvPolicyFactory
from maskrl.training.limits import CostTally, Limits
from maskrl.training.saved_run import SavedRun
from maskrl.training.self_play import OpponentPool, ZeroSumDetector, checked_pool_players
from maskrl.training.settings import OnlineSettings
from maskrl.training.trainer import TrainBatch, Trainer
from maskrl.validation import PerPolicy, accepts
from maskrl.workers.parallel_collector import ParallelCollector, WorkerConfig, worker_count
from maskrl.workers.rollout_worker import WorkerSetup

AnyOnlineSettings = TypeVar("AnyOnlineSettings", bound=OnlineSettings)

# The children of a run's seed. Their keys fix what a seeded run yields.
_COLLECTOR_SEED = (0,)
_OPPONENTS_SEED = (0, 1)
_UPDATES_SEED = (1,)
_LIMITS_SEED = (2,)


class _EnvArguments(NamedTuple):
    """Where a run collects, learns and evaluates, as the user has said."""

    env: Any
    env_config: EnvConfigArgument
    eval_env: Any
    eval_opponent: Any
    workers: int | None
    learners: int | None
    cluster: str | None
    pool_players: list[Any]


class OnlineTrainer(Trainer[AnyOnlineSettings]):
    """A trainer that collects rollouts: with one agent or several, in self-play, and in workers."""

    _counter_names = ("steps", "updates", "episodes")

    def __init__(
        self,
        env: Any,
        *,
        env_config: Mapping[str, Any] | None = None,
        eval_env: Any = None,
        eval_opponent: Any = None,
        mask: PerPolicy[MaskArgument] = None,
        rule: PerPolicy[RuleArgument] = None,
        encoder: PerPolicy[ModuleArgument] = None,
        network: PerPolicy[ModuleArgument] = None,
        policies: PoliciesArgument = None,
        frozen: Mapping[str, Any] | None = None,
        pool_players: Any = None,
        init: Any = None,
        workers: int | None = None,
        learners: int | None = None,
        cluster: str | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
        out: str | os.PathLike[str] | None = None,
        callbacks: CallbacksArgument = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        code = UserCode(encoder, network, rule, mask, device, policies, load_frozen_players(frozen))
        self._begin_new(settings, seed, out, callbacks, progress)
        self._factory = EnvPolicyFactory(self._settings, settings, code, self._seed, init=init)
        scripts = checked_pool_players(pool_players, self._settings.self_play)
        self._arguments = _EnvArguments(
            env, env_config, eval_env, eval_opponent, workers, learners, cluster, scripts
        )
        with self._closing_on_error():
            self._set_up()
            defaults = self._defaults_for_policies()
            unset = {name: value for name, value in defaults.items() if name not in settings}
            self._settings = replace(self._settings, **unset)
            self._set_learners(saved=None)

    @classmethod
    def resume(
        cls,
        path: str | os.PathLike[str],
        env: Any = None,
        *,
        env_config: Mapping[str, Any] | None = None,
        eval_env: Any = None,
        eval_opponent: Any = None,
        mask: PerPolicy[MaskArgument] = None,
        rule: PerPolicy[RuleArgument] = None,
        encoder: PerPolicy[ModuleArgument] = None,
        network: PerPolicy[ModuleArgument] = None,
        policies: PoliciesArgument = None,
        frozen: Mapping[str, Any] | None = None,
        pool_players: Any = None,
        workers: int | None = None,
        learners: int | None = None,
        cluster: str | None = None,
        device: str | torch.device = "cpu",
        out: str | os.PathLike[str] | None = None,
        callbacks: CallbacksArgument = None,
        progress: bool = True,
        **settings: Any,
    ) -> Self:
        """Continue the run in `path` with its weights, optimiser, statistics and step count.

        A registered id is reopened by itself. Code is not stored, so any other environment, an
        encoder or network, mask and rule functions and callbacks are passed again. `settings`
        replace the run's, except those that shape the networks. With `out`, the run goes on in
        that folder and `path` stays as it is.
        """
        code = UserCode(encoder, network, rule, mask, device, policies, load_frozen_players(frozen))
        saved = SavedRun(path, cls._algorithm)
        self = cls._begin_resumed(saved, settings, out, callbacks, progress)
        env, env_config = saved.env("env", env, env_config, "env= or --env")
        if eval_env is None:
            eval_env, _ = saved.env("eval_env", None, {}, "eval_env= or --eval-env")
        saved.check_opponent(eval_opponent)
        restored = saved.policy(code, self._settings.fast)
        self._factory = EnvPolicyFactory(self._settings, settings, code, self._seed, restored)
        if saved.document.get("has_pool_players") and pool_players is None:
            raise SettingsError("This run met scripted players. Pass pool_players= again, or [].")
        scripts = checked_pool_players(pool_players, self._settings.self_play)
        self._arguments = _EnvArguments(
            env, env_config, eval_env, eval_opponent, workers, learners, cluster, scripts
        )
        with self._closing_on_error():
            self._set_up()
            self._set_learners(saved)
            self._load_extra_checkpoint(saved)
        return self

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call a function with each copy of the training environment, and return its results.

        Use it in `on_update` or between two calls of `learn`, as for a curriculum. Episodes go on.
        With workers the function runs in them, and one that replaces another repeats all calls.

        Args:
            function: Gets a copy with its wrappers, or the vector environment if its copies are
                out of reach.
        """
        if not (callable(function) and accepts(function, 1)):
            raise SettingsError(
                f"foreach_env got {describe(function)}. Give a function that takes an environment."
            )
        if self._is_closed:
            raise SettingsError("This trainer is closed, and foreach_env needs its environments.")
        return self._collector.foreach_env(function)

    def _defaults_for_policies(self) -> Mapping[str, Any]:
        """Return the defaults that depend on a new run's policies. The user's settings win."""
        return {}

    # The loop

    def _expected_last_step(self, last_step: int) -> int:
        multiple = self._collector.step_multiple
        return self.steps + math.ceil((last_step - self.steps) / multiple) * multiple

    def _learning(self) -> AbstractContextManager[None]:
        return self._collector.in_use()

    def _collect(self) -> TrainBatch:
        """Run the current policies for one rollout."""
        started = time.perf_counter()
        steps = self.steps
        opponent = self._opponents.draw(steps) if self._settings.self_play else None
        try:
            result = self._collector.collect(opponent, lambda n: self._display.advance(steps + n))
        except Exception as error:
            specs = [model.spec for model in self._group.trainable().values()]
            folder = None if self._folder is None else self._folder.path
            save_failure(
                error, self._records["env"], specs, folder, list(self._settings.limits or ())
            )
            raise

        self._zero_sum.add(result.episodes)
        if self._zero_sum.is_zero_sum and self._evaluator.opponent is None:
            self._set_eval_opponent(None)
            self._evaluator.request()  # That is the only score which such a game has.

        masks = {name: _mask_metrics(rollout) for name, rollout in result.rollouts.items()}
        metrics = _episode_metrics(result.episodes)
        metrics |= merge_policy_metrics(masks, include_each=len(self._group.trainable()) > 1)
        self._new_steps = result.steps
        return TrainBatch(
            data=result.rollouts
            if self._limits is None
            else self._limits.penalised(result.rollouts),
            counts={"steps": result.steps, "updates": 1, "episodes": len(result.episodes)},
            metrics=metrics | self._collector.metrics(),
            seconds=time.perf_counter() - started,
            place=f"update {self._counters['updates'] + 1}, after {steps + result.steps} steps",
        )

    def _evaluate_log_save(self, is_last: bool) -> bool:
        """Also keep earlier policies and steer the limits, which must hold when learning stops."""
        if self._evaluator.earlier is not None and not self._settings.self_play:
            self._opponents.add_if_due(self.steps)
        limits = self._limits
        if limits is None:
            return super()._evaluate_log_save(is_last)
        limits.after_update(self._new_steps, self.steps)
        if is_last:
            limits.settle(self.steps)
        self._metrics |= limits.metrics()
        stops = super()._evaluate_log_save(is_last)
        if stops and not is_last:
            limits.settle(self.steps)
        return stops

    def _may_be_best(self) -> bool:
        return self._limits is None or self._limits.seem_to_hold

    def _play_greedily(self, episodes: int, callback: Callback) -> Evaluation:
        """Play new episodes for the limits. An instance that training uses then starts anew."""
        copies = self._greedy_copies
        config = EvalConfig(
            episodes=episodes,
            seed=int(self._limits_rng.integers(2**31)),
            callbacks=Callbacks(callback),
            deterministic=True,
            max_steps=self._settings.eval_max_steps,
            in_training=True,
            copies=copies,
        )
        try:
            return play(self._policy, copies.first, config)
        except MaskRLError as error:
            raise error._at("the greedy episodes for limits") from error.__cause__
        finally:
            is_shared = copies.first.shares_with(self._env_set)
            if is_shared and isinstance(self._collector, LocalCollector):
                self._collector.restart_episodes()

    # Setting up

    def _set_up(self) -> None:
        """Open the environments, make the policies from them, and start any other processes."""
        arguments = self._arguments
        settings = self._settings
        workers = worker_count(arguments.workers, arguments.cluster)
        if workers == 0:
            self._env_set = self._open_envs(
                arguments.env, arguments.env_config, settings.num_envs, settings.default_envs
            )
            local = self._start_collector()
        else:  # One copy shows what the policies have to be like. The workers build their own.
            with closing(make_envs(arguments.env, arguments.env_config, None)) as self._env_set:
                local = self._start_collector()
        self._global_state = local.global_state
        self._set_policies(self._factory.group)
        self._records["env"] = record_env(self._env_set.name, arguments.env_config)

        self._rng = np.random.default_rng(self._child_seed(_UPDATES_SEED))
        opponents_rng = np.random.default_rng(self._child_seed(_OPPONENTS_SEED))
        self._opponents = OpponentPool(
            self._group,
            settings.pool_size,
            settings.pool_every,
            opponents_rng,
            arguments.pool_players,
        )
        if arguments.pool_players:
            self._records["has_pool_players"] = True
        self._zero_sum = ZeroSumDetector(self._factory.has_several_agents, settings.plays_itself)
        self._set_up_evaluation()
        self._limits = self._make_limits() if settings.limits else None
        # Before the workers, which by default take all the room that a cluster has left.
        self._start_other_learners(
            arguments.learners,
            arguments.cluster,
            self._factory.code.device,
            settings.cluster_timeout,
        )
        self._collector: Collector = local if workers == 0 else self._start_workers(workers, local)
        self._resources.callback(self._collector.close)
        if workers == 0:
            local.lend()

    def _child_seed(self, key: tuple[int, ...]) -> np.random.SeedSequence:
        """With the step count mixed in, a resumed run does not replay its first episodes."""
        return np.random.SeedSequence([self._seed, self.steps], spawn_key=key)

    def _collector_config(self) -> CollectorConfig:
        settings = self._settings
        return CollectorConfig(
            rollout_steps=settings.rollout_steps,
            rollout_size=settings.rollout_size,
            epsilon_greedy=settings.learns_q_values,
            search=settings.search,
            global_state=settings.global_state,
            opponent_share=settings.pool_share,
            limited=tuple(settings.limits or ()),
            unjoined=tuple(self._factory.hidden_places()),
        )

    def _make_limits(self) -> Limits:
        settings = self._settings
        env_set = self._env_set
        can_be_built = not (env_set.borrowed or env_set.is_vector)
        count = min(settings.num_envs or DEFAULT_ENVS, DEFAULT_ENVS) if can_be_built else None
        copies = Copies(self._arguments.env, self._arguments.env_config, count, has_callbacks=True)
        self._greedy_copies = self._resources.enter_context(closing(copies))
        self._limits_rng = np.random.default_rng(self._child_seed(_LIMITS_SEED))
        takes_turns = None if env_set.adapter_class is None else env_set.adapter_class.takes_turns
        tally = CostTally(list(settings.limits), takes_turns)
        return Limits(settings.limits, self._group, self._play_greedily, tally)

    def _start_collector(self) -> LocalCollector:
        env_set = self._env_set
        is_multi_agent = env_set.adapter_class is not None
        self._factory.check_env_kind(env_set.name, is_multi_agent)
        collector_class = MultiAgentCollector if is_multi_agent else SingleAgentCollector
        seed = self._child_seed(_COLLECTOR_SEED)
        config = self._collector_config()
        collector = collector_class(env_set, self._factory, config, self._callbacks, seed)
        if collector.global_state is not None and config.global_state == "central":
            sees = {"state": "env.state()", "joined": "all agents' observations"}
            say(f"the central critic sees {sees[collector.global_state.kind]}.")
        return collector

    def _start_workers(self, count: int | None, like: LocalCollector) -> Collector:
        arguments = self._arguments
        settings = self._settings
        config = WorkerConfig(
            workers=count,
            cluster=arguments.cluster,
            num_envs=settings.num_envs,
            timeout=settings.worker_timeout,
            max_restarts=settings.max_restarts,
            cluster_timeout=settings.cluster_timeout,
            resources=settings.worker_resources,
            default_envs=settings.default_envs,
        )
        setup = WorkerSetup(
            env=arguments.env,
            env_config=arguments.env_config,
            collector_class=type(like),
            collector_config=self._collector_config(),
            callbacks=self._callbacks,
            pool_players=arguments.pool_players,
        )
        entropy = self._seed, self.steps
        return ParallelCollector(config, setup, self._factory, self._env_set, entropy)

    def _set_up_evaluation(self) -> None:
        opponent = self._arguments.eval_opponent
        self._set_evaluator(self._open_eval_env())
        if opponent is not None or self._zero_sum.is_zero_sum:
            self._set_eval_opponent(opponent)
            if not self.steps:
                self._evaluator.request()
        self._evaluator.check(self._policy)

    def _open_eval_env(self) -> EnvSet | None:
        eval_env = self._arguments.eval_env
        self._records["eval_env"] = None
        if eval_env is None:
            return None
        config = self._arguments.env_config if takes_config(eval_env) else None
        env_set = self._open_envs(eval_env, config)
        if env_set.shares_with(self._env_set):
            raise SettingsError(
                "eval_env is the instance that training runs in, and evaluating would reset it "
                "in mid-episode. Pass another instance, or a factory."
            )
        self._records["eval_env"] = record_env(env_set.name, config)
        return env_set

    def _set_eval_opponent(self, opponent: Any) -> None:
        """Evaluate against this opponent, or a random one; on a spare copy of `env` if need be."""
        spare_env = None
        if self._evaluator.env_set is None and not self._env_set.borrowed:
            spare_env = self._open_envs(self._arguments.env, self._arguments.env_config)
        elif self._evaluator.env_set is None:
            why_not = "env is one instance, so evaluating against an opponent needs eval_env."
            if opponent is not None:
                raise SettingsError(why_not)
            say(why_not)
        if opponent is None and self._settings.best_metric == "return" and not self._group.frozen:
            pool = self._opponents
            self._evaluator.earlier = lambda: list(pool.teams().values())
        opponent = "random" if opponent is None else load_player(opponent)
        if opponent != "random":
            self._records["eval_opponent"] = True
        self._evaluator.set_opponent(opponent, spare_env)

    # Saving and resuming

    def _save(self) -> None:
        super()._save()
        if self._folder is not None and self._opponents.opponents:
            self._folder.save_earlier(self._opponents.teams())

    def _extra_checkpoint(self) -> tuple[dict[str, Any], StateDict]:
        of_limits = {} if self._limits is None else add_prefix("limits", self._limits.state_dict())
        if not self._group.is_team:
            return {}, of_limits
        pool, arrays = self._opponents.to_checkpoint()
        return {"pool": pool, "contest": self._zero_sum.is_zero_sum}, arrays | of_limits

    def _load_extra_checkpoint(self, saved: SavedRun) -> None:
        with saved.reading():
            if self._limits is not None:
                self._limits.load_state_dict(strip_prefix("limits", saved.arrays))
            if self._group.is_team:
                self._opponents.load_checkpoint(saved.document["pool"], saved.arrays)
                self._zero_sum.is_zero_sum |= saved.document["contest"]
            self._keep_env_config(saved, self._arguments.env)


def _episode_metrics(episodes: list[EpisodeSummary]) -> Metrics:
    if not episodes:
        return {}
    returns = [episode.total_reward for episode in episodes]
    metrics = {
        "return": sum(returns) / len(returns),
        "return_std": float(np.std(returns)),
        "length": sum(episode.length for episode in episodes) / len(episodes),
    }
    custom = mean_by_name(episode.custom_metrics for episode in episodes)
    metrics |= {f"custom/{name}": value for name, value in custom.items()}

    policy_returns = defaultdict(list)
    for episode in episodes:
        for name, value in episode.policy_returns:
            policy_returns[name].append(value)
    for name, values in policy_returns.items():
        metrics[f"policy/{name}/return"] = sum(values) / len(values)
    return metrics


def _mask_metrics(rollout: Rollout) -> Metrics:
    actions = rollout.legal.actions
    if not actions.width:
        return {}
    legal_counts = rollout.legal.counts[: len(rollout)]
    return {
        "legal_share": float(legal_counts.mean()) / actions.width,
        "forced_share": float((legal_counts == actions.discrete_count).mean()),
        "empty_masks": rollout.empty_masks,
    }
