"""`Trainer`: all that a run needs beside its algorithm.

It counts, rolls back, evaluates, logs, saves, resumes and calls callbacks. `OnlineTrainer` and
`OfflineTrainer` add where the data come from. An algorithm adds a `Learner` and the loop:

    with self._session(last_step):
        while ...:
            self._update(batch)
            if self._evaluate_log_save(is_last):
                break
"""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self

import numpy as np
import torch

from maskrl.engine.threads import training_threads
from maskrl.envs.env_record import EnvConfigArgument
from maskrl.envs.make import EnvSet, make_envs, takes_config
from maskrl.errors import CheckpointError, NonFiniteNetworkError, SettingsError
from maskrl.policy.checkpoint import StateDict, add_prefix, run_format
from maskrl.policy.group import PolicyGroup
from maskrl.policy.model import Model
from maskrl.policy.team import policy_or_team
from maskrl.report import tensorboard
from maskrl.report.metrics import Metrics
from maskrl.report.progress import ProgressDisplay, progress_display
from maskrl.rollout.callbacks import Callbacks, CallbacksArgument
from maskrl.spec.spaces import plain
from maskrl.training.data_parallel import IN_PROCESS, Compute, make_compute
from maskrl.training.evaluator import PeriodicEvaluator
from maskrl.training.learner import Learner, LearnerGroup, saved_learners
from maskrl.training.run_folder import RunFolder
from maskrl.training.saved_run import AnySettings, SavedRun
from maskrl.training.termination import Termination
from maskrl.validation import whole_number


class TrainBatch(NamedTuple):
    """What one update learns from."""

    data: Mapping[str, Any]
    """What each learner's `update` gets, by its policy's name."""
    counts: Mapping[str, int]
    """What the update adds to the run's counters, "steps" among them."""
    metrics: Metrics
    """What there is to log about the data."""
    seconds: float
    """How long they took to get."""
    place: str
    """What an error calls this update."""


class Trainer(ABC, Generic[AnySettings]):
    """A run: its policies, their learners, its counters and its folder."""

    _algorithm: ClassVar[str]
    """The name that a saved run has for it."""
    _settings_class: type[AnySettings]
    _counter_names: ClassVar[tuple[str, ...]]
    _run_format: ClassVar[int] = 1
    """The format of its runs, unless their policy needs a later one."""

    # A subclass sets these up once the run has begun.
    _rng: np.random.Generator
    _evaluator: PeriodicEvaluator

    @property
    def policy(self) -> Any:
        """The `Policy` or `Team` being trained. `copy.deepcopy` freezes it."""
        return self._policy

    @property
    def best_policy(self) -> Any:
        """A copy of the policy that did best in evaluation; None before any."""
        return self._evaluator.best_policy

    @property
    def steps(self) -> int:
        """The decisions of all agents so far, over all calls and resumes.

        Those of a log are counted again in each epoch.
        """
        return int(self._counters["steps"])

    @property
    def seed(self) -> int:
        """The run's seed: the one given, or else the one drawn."""
        return self._seed

    @property
    def settings(self) -> dict[str, Any]:
        """The seed and every setting, in values that JSON can hold. It is a copy."""
        return plain({"seed": self._seed} | vars(self._settings))

    @property
    def metrics(self) -> Metrics:
        """The row that was logged after the latest update or epoch."""
        return dict(self._metrics)

    def close(self) -> None:
        """End the processes and environments that this trainer opened. The policy stays usable."""
        self._is_closed = True
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # What a subclass provides

    @abstractmethod
    def _make_learner(self, name: str, model: Model, saved_state: StateDict) -> Learner:
        """Build one policy's learner. On resuming, `saved_state` is then loaded into it."""

    @abstractmethod
    def _learning(self) -> AbstractContextManager[None]:
        """Surround the loop of `learn`. The last checkpoint is written after it."""

    @abstractmethod
    def _extra_checkpoint(self) -> tuple[dict[str, Any], StateDict]:
        """Return what resuming needs beside the policies and the learners."""

    @classmethod
    def _parse_settings(cls, values: Mapping[str, Any]) -> AnySettings:
        return cls._settings_class.from_dict(values)

    def _expected_last_step(self, last_step: int) -> int:
        """Say where learning will really stop, for the progress bar."""
        return last_step

    def _may_be_best(self) -> bool:
        """Say whether the policy as it is now may become `best_policy`."""
        return True

    def _call_on_update(self) -> bool:
        return self._callbacks.update(self, self._metrics)

    # Beginning a run

    def _begin_new(
        self,
        settings: Mapping[str, Any],
        seed: int | None,
        out: str | PathLike[str] | None,
        callbacks: CallbacksArgument,
        progress: bool,
    ) -> None:
        self._settings = self._parse_settings(settings)
        self._seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)
        self._is_seeded = seed is not None
        """Whether the seed is the user's. If not, it fixes training but not the policy's draws."""
        self._counters: dict[str, float] = dict.fromkeys(self._counter_names, 0)
        self._counters["seconds"] = 0.0
        self._folder = None if out is None else RunFolder(Path(out), self._settings.overwrite)
        self._begin(callbacks, progress)

    @classmethod
    def _begin_resumed(
        cls,
        saved: SavedRun,
        settings: Mapping[str, Any],
        out: str | PathLike[str] | None,
        callbacks: CallbacksArgument,
        progress: bool,
    ) -> Self:
        trainer = cls.__new__(cls)
        trainer._settings = saved.settings(cls._parse_settings, settings)
        trainer._seed = saved.seed
        trainer._is_seeded = saved.document.get("is_seeded", True)
        with saved.reading():
            trainer._counters = {x: saved.counters[x] for x in (*cls._counter_names, "seconds")}
        trainer._folder = saved.folder(out, trainer._settings.overwrite)
        trainer._begin(callbacks, progress)
        return trainer

    def _begin(self, callbacks: CallbacksArgument, progress: bool) -> None:
        tensorboard.check_available(self._settings.tensorboard, self._folder)
        self._callbacks = Callbacks(callbacks)
        self._shows_progress = progress
        self._display = ProgressDisplay(0, 0)
        self._metrics: Metrics = {}
        self._records: dict[str, Any] = {}
        """What the checkpoint says about the arguments that it cannot hold."""
        self._saved_at = -math.inf
        self._resources = ExitStack()
        self._compute: Compute = IN_PROCESS
        """What `_make_learner` gives a learner to backpropagate with."""
        self._is_closed = False

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _start_other_learners(
        self, count: int | None, cluster: str | None, device: str | torch.device, seconds: float
    ) -> None:
        """Apply `learners=`. `seconds` is how long to wait for the cluster."""
        models = self._group.trainable().values()
        self._compute = make_compute(count, cluster, device, self._settings, seconds, models)
        self._resources.callback(self._compute.close)

    def _open_envs(
        self, env: Any, config: EnvConfigArgument, count: int | None = None, default_count: int = 1
    ) -> EnvSet:
        """Make environments that `close` will close."""
        env_set = make_envs(env, config, count, default_count)
        self._resources.callback(env_set.close)
        return env_set

    def _keep_env_config(self, saved: SavedRun, env: Any) -> None:
        """Keep the run's `env_config` if `env` takes none. A later resume with its class does."""
        if saved.document["env"] and not takes_config(env):
            self._records["env"]["config"] = saved.document["env"]["config"]

    def _set_policies(self, group: PolicyGroup) -> None:
        self._group = group
        self._policy = policy_or_team(group)
        self._policy.set_seed(self._seed if self._is_seeded else None)
        self._policy_names = set(group.policies())
        self._note_discounts()

    def _note_discounts(self) -> None:
        for name, model in self._group.trainable().items():
            model.gamma = self._settings.for_policy(name).gamma

    def _admit_late_policies(self) -> None:
        """Set up the policies whose agents have first appeared since the last call."""
        self._learners.add_missing(self._make_learner)
        if self._group.policies().keys() - self._policy_names:
            self._note_discounts()
        for name, policy in self._group.policies().items():
            if name not in self._policy_names and not self._is_seeded:
                policy.set_seed(None)
            self._policy_names.add(name)

    def _set_evaluator(self, env_set: EnvSet | None) -> None:
        self._evaluator = PeriodicEvaluator(
            env_set, self._settings, self._callbacks, self._seed, self.steps
        )

    def _set_learners(self, saved: SavedRun | None) -> None:
        """Build the learners. In a resumed run, they and the evaluator take up where they were."""
        self._learners = LearnerGroup(self._group)
        if saved is None:
            self._learners.add_missing(self._make_learner)
            return
        with saved.reading():
            states = saved_learners(saved.document, saved.arrays)
            self._learners.add_missing(self._make_learner, states)
        self._evaluator.best_policy = saved.best_policy(like=self._policy)

    # The loop's three calls

    @contextmanager
    def _session(self, last_step: int) -> Iterator[None]:
        """Surround one call of `learn`. It ends in a checkpoint, even on a signal or an error."""
        if self._is_closed:
            raise SettingsError(
                f"This trainer is closed. Continue its run with {self._algorithm}.resume."
            )
        settings = self._settings
        engines = [model.engine for model in self._group.trainable().values()]
        self._termination = Termination()
        with ExitStack() as stack:
            if self._folder is not None:
                stack.enter_context(self._termination.deferred())
                stack.enter_context(self._folder.locked(self.steps, settings.tensorboard))
            stack.enter_context(self._callbacks.announcing_run(self))
            stack.enter_context(
                training_threads(engines, self._compute.threads or settings.threads)
            )
            last_step = self._expected_last_step(last_step)
            display = progress_display(self._shows_progress, self.steps, last_step)
            self._display = stack.enter_context(display)
            try:
                with self._learning():
                    yield
                self._save()
            except NonFiniteNetworkError:
                raise  # The last checkpoint is a better one than these weights would make.
            except CheckpointError as error:
                with suppress(CheckpointError):  # The fault may be in another file than these.
                    self._save_after(error)
                raise
            except BaseException as error:
                self._save_after(error)
                raise

    def _update(self, batch: TrainBatch) -> None:
        """Let each learner update. If that fails, the whole run is as it was before."""
        started = time.perf_counter()
        self._admit_late_policies()
        self._compute.begin_update()
        roll_backs = self._learners.back_up()
        counters_before = self._counters
        metrics_before = self._metrics
        rng_before = self._rng.bit_generator.state
        try:
            losses = self._learners.update(batch.data, self.steps, self._rng)
            losses |= self._compute.end_update()
            seconds = batch.seconds + time.perf_counter() - started
            gains = {**batch.counts, "seconds": seconds}
            self._counters = {name: count + gains[name] for name, count in counters_before.items()}
            speed = {"steps_per_second": batch.counts["steps"] / seconds}
            self._metrics = self._counters | speed | batch.metrics | losses
        except BaseException as error:
            for roll_back in roll_backs:
                roll_back()
            self._counters = counters_before
            self._metrics = metrics_before
            self._rng.bit_generator.state = rng_before
            if isinstance(error, NonFiniteNetworkError):
                error._at(batch.place)
            raise

    def _evaluate_log_save(self, is_last: bool) -> bool:
        """Do what follows each update, as far as it is due. Returns whether to stop learning."""
        try:
            if is_last or self._evaluator.is_due(self.steps):
                self._evaluate()
        finally:
            self._display.update(self._metrics)
        if self._folder is not None:
            self._folder.log(self._metrics)
            if time.monotonic() - self._saved_at >= self._settings.save_seconds:
                self._save()
            self._termination.raise_if_received()
        if is_last:  # Earlier, greedy play is often worse only because little has been learnt.
            self._evaluator.check_greedy(self._policy, self._metrics.get("return"))
        callback_stops = self._callbacks.wants_updates and self._call_on_update()
        return callback_stops or is_last

    def _evaluate(self) -> None:
        metrics, is_best = self._evaluator.evaluate(self._policy, self.steps, self._may_be_best())
        if is_best and self._folder is not None:
            self._folder.save_best(self._policy)
        self._metrics |= metrics

    # Saving

    def _save(self) -> None:
        if self._folder is None:
            return
        self._admit_late_policies()
        description, weights = self._group.to_checkpoint()
        learner_entries, learner_arrays = self._learners.to_checkpoint()
        extra_entries, extra_arrays = self._extra_checkpoint()
        settings = self._settings.to_json()
        document = {
            "algorithm": self._algorithm,
            "counts": self._counters,
            "seed": self._seed,
            "is_seeded": self._is_seeded,
            **self._records,
            "settings": settings,
            "policy": description,
            **learner_entries,
            **extra_entries,
        }
        arrays = add_prefix("policy", weights) | learner_arrays | extra_arrays
        format_number = run_format(description, self._run_format, settings)
        self._folder.save(self._policy, document, arrays, format_number)
        if self.best_policy is not None and not self._folder.has_best:
            self._folder.save_best(self.best_policy)  # The run was resumed into another folder.
        self._saved_at = time.monotonic()

    def _save_after(self, error: BaseException) -> None:
        self._termination.hold()
        if self._folder is None or not self.steps:
            return
        self._save()
        error.add_note(f"maskrl: saved {self.steps:,} steps in {self._folder.path}.")
        try:
            if self._metrics:
                self._folder.log_once(self._metrics)
        except CheckpointError:
            error.add_note("maskrl: the last row of metrics.jsonl could not be written.")
