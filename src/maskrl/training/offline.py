"""`OfflineTrainer`: a trainer whose data are a log, which it passes over in epochs."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np
import torch

from maskrl.data.column_mapping import ColumnsArgument
from maskrl.data.dataset import Dataset
from maskrl.data.reading import read_unless_read
from maskrl.envs.env_record import EnvConfigArgument, record_env
from maskrl.envs.make import takes_config
from maskrl.errors import SettingsError, say
from maskrl.interop.load import load_player
from maskrl.networks.user_module import ModuleArgument
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.mapping import PoliciesArgument
from maskrl.policy.restore import UserCode
from maskrl.rollout.callbacks import CallbacksArgument
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spaces import plain
from maskrl.training.early_stopping import EarlyStopping
from maskrl.training.factory.from_log import LogPolicyFactory
from maskrl.training.learner import Learner
from maskrl.training.saved_run import SavedRun
from maskrl.training.settings import OfflineSettings
from maskrl.training.trainer import TrainBatch, Trainer
from maskrl.validation import PerPolicy, whole_number

AnyOfflineSettings = TypeVar("AnyOfflineSettings", bound=OfflineSettings)

# By default, `learn` runs enough epochs for this many steps, within these limits.
_DEFAULT_STEPS = 3_000_000
_MIN_EPOCHS = 3
_MAX_EPOCHS = 200


class EpochProgress(NamedTuple):
    """One policy's turn to pass over its log: the data of an offline learner's `update`."""

    steps_before: int
    """The steps that other policies take in this epoch before it."""
    on_progress: Callable[[int], None]
    """To be told the run's step count now and then."""


class OfflineLearner(Learner, Protocol):
    """A learner that judges each of its epochs on held-out episodes."""

    early_stopping: EarlyStopping


class OfflineTrainer(Trainer[AnyOfflineSettings]):
    """A trainer that reads a log, holds some episodes out, and keeps the best epoch's weights."""

    _counter_names = ("steps", "epochs")
    _run_format = 2

    _plan = range(0)
    """The epochs of the latest call of `learn`, which a resumed run finishes by default."""

    def __init__(
        self,
        data: Any,
        *,
        env: Any = None,
        env_config: Mapping[str, Any] | None = None,
        eval_env: Any = None,
        eval_opponent: Any = None,
        mask: MaskArgument = None,
        columns: ColumnsArgument = None,
        skip_bad: bool = False,
        normalized_actions: bool | None = None,
        rule: PerPolicy[RuleArgument] = None,
        encoder: PerPolicy[ModuleArgument] = None,
        network: PerPolicy[ModuleArgument] = None,
        policies: PoliciesArgument = None,
        init: Any = None,
        learners: int | None = None,
        cluster: str | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
        out: str | os.PathLike[str] | None = None,
        callbacks: CallbacksArgument = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        self._begin_new(settings, seed, out, callbacks, progress)
        dataset = self._read(data, env, env_config, mask, columns, skip_bad, normalized_actions)
        code = UserCode(encoder, network, rule, mask, device, policies)
        self._factory = LogPolicyFactory(self._settings, settings, code, self._seed, init=init)
        self._records["has_eval_env"] = eval_env is not None
        self._records["is_regrouped"] = policies is not None
        with self._closing_on_error():
            self._set_up(dataset, learners, cluster)
            self._set_learners(saved=None)
            self._set_up_evaluation(
                env if eval_env is None else eval_env, env_config, eval_opponent
            )

    @classmethod
    def resume(
        cls,
        path: str | os.PathLike[str],
        data: Any,
        *,
        env: Any = None,
        env_config: Mapping[str, Any] | None = None,
        eval_env: Any = None,
        eval_opponent: Any = None,
        mask: MaskArgument = None,
        columns: ColumnsArgument = None,
        skip_bad: bool = False,
        normalized_actions: bool | None = None,
        rule: PerPolicy[RuleArgument] = None,
        encoder: PerPolicy[ModuleArgument] = None,
        network: PerPolicy[ModuleArgument] = None,
        policies: PoliciesArgument = None,
        learners: int | None = None,
        cluster: str | None = None,
        device: str | torch.device = "cpu",
        out: str | os.PathLike[str] | None = None,
        callbacks: CallbacksArgument = None,
        progress: bool = True,
        **settings: Any,
    ) -> Self:
        """Continue the run in `path` with its weights, optimiser, best epoch and step count.

        `data` is the log again, and is read as it was before. A registered id is reopened by
        itself. Code is not stored, so any other environment, an encoder or network, mask and rule
        functions and callbacks are passed again. `settings` replace the run's, except those that
        shape the networks. With `out`, the run goes on in that folder and `path` stays as it is.

        If the run was interrupted, `learn()` then finishes the epochs that were asked for.
        """
        saved = SavedRun(path, cls._algorithm)
        cls._check_resumable(saved)
        self = cls._begin_resumed(saved, settings, out, callbacks, progress)
        saved.check_opponent(eval_opponent)
        document = saved.document  # Format 1 has none of these three entries.
        self._records["reading"] = reading = document.get("reading", {})
        self._records["has_eval_env"] = eval_env is not None or document.get("has_eval_env", False)
        self._records["is_regrouped"] = policies is not None or document.get("is_regrouped", False)

        # The run's "env" is where it evaluates.
        if self._records["has_eval_env"]:
            eval_env, env_config = saved.env("env", eval_env, env_config, "eval_env= or --eval-env")
        else:
            env, env_config = saved.env("env", env, env_config, "env= or --env")
            eval_env = env

        if isinstance(data, Dataset):
            dataset = self._read(data, env, env_config, mask, columns, skip_bad, normalized_actions)
        elif reading.get("with_env") and env is None:
            raise SettingsError("This run's log was read with env= or --env. Pass it again.")
        else:
            dataset = self._read(
                data,
                env=env if reading.get("with_env", True) else None,
                env_config=env_config,
                mask=mask or reading.get("mask"),
                columns=columns or reading.get("columns"),
                skip_bad=skip_bad or reading.get("skip_bad", False),
                normalized_actions=(
                    reading.get("normalized_actions", False)
                    if normalized_actions is None
                    else normalized_actions
                ),
            )

        code = UserCode(encoder, network, rule, mask, device, policies)
        restored = saved.policy(code, self._settings.fast)
        self._factory = LogPolicyFactory(self._settings, settings, code, self._seed, restored)
        with self._closing_on_error():
            self._set_up(dataset, learners, cluster)
            self._set_up_evaluation(eval_env, env_config, eval_opponent)
            self._keep_env_config(saved, eval_env)
            self._set_learners(saved)
            self._load_extra_checkpoint(saved)
        return self

    @classmethod
    def _check_resumable(cls, saved: SavedRun) -> None:
        """Refuse a run that is not for this class, although it has the same `_algorithm`."""

    # The loop

    def _plan_epochs(self, epochs: int | None) -> tuple[int, int]:
        """Settle how many epochs a call of `learn` runs. Also gives the step that they end at."""
        epoch_steps = sum(buffer.training_steps for buffer in self._buffers.values())
        done = int(self._counters["epochs"])
        if epochs is None and self._factory.is_resumed and done < self._plan.stop:
            epochs = self._plan.stop - done
        else:
            if epochs is None:
                epochs = min(max(_DEFAULT_STEPS // epoch_steps, _MIN_EPOCHS), _MAX_EPOCHS)
            epochs = whole_number("epochs", epochs, 0)
            self._plan = range(done, done + epochs)
        return epochs, self.steps + epochs * epoch_steps

    @contextmanager
    def _learning(self) -> Iterator[None]:
        for early_stopping in self._early_stoppings().values():
            early_stopping.use_latest()
        try:
            yield
        finally:
            self._use_best_weights()

    def _next_epoch(self) -> TrainBatch:
        """Give a turn to each policy that is still improving."""
        turns = {}
        steps = 0
        for name, early_stopping in self._early_stoppings().items():
            if not early_stopping.has_stalled:
                turns[name] = EpochProgress(steps, self._display.advance)
                steps += self._buffers[name].training_steps
        return TrainBatch(
            data=turns,
            counts={"steps": steps, "epochs": 1},
            metrics={},
            seconds=0.0,
            place=f"epoch {self._counters['epochs'] + 1}",
        )

    def _evaluate_log_save(self, is_last: bool) -> bool:
        """Also stop once no policy improves. The last evaluation is that of the best epoch."""
        if not is_last and all(x.has_stalled for x in self._early_stoppings().values()):
            is_last = True
            self._plan = range(0)
            patience = max(x.patience for x in self._early_stoppings().values())
            self._display.tell(
                f"stopping early, after {patience} epochs with no gain on the held-out episodes."
            )
        if is_last:
            self._use_best_weights()
        return super()._evaluate_log_save(is_last)

    def _use_best_weights(self) -> None:
        for early_stopping in self._early_stoppings().values():
            early_stopping.use_best()

    def _early_stoppings(self) -> dict[str, EarlyStopping]:
        learners = cast(dict[str, OfflineLearner], self._learners.by_name)
        return {name: learner.early_stopping for name, learner in learners.items()}

    # Setting up

    def _read(
        self,
        data: Any,
        env: Any,
        env_config: EnvConfigArgument,
        mask: MaskArgument,
        columns: ColumnsArgument,
        skip_bad: bool,
        normalized_actions: bool | None,
    ) -> Dataset:
        """Read the log unless it has been, and note how for `resume`."""
        dataset = read_unless_read(
            data, env, env_config, mask, columns, skip_bad, normalized_actions
        )
        if dataset is data:
            return dataset
        self._records["reading"] = {
            "with_env": env is not None,
            "mask": mask if isinstance(mask, str) else None,
            "columns": None if columns is None else plain(dict(columns)),
            "skip_bad": bool(skip_bad),
            "normalized_actions": normalized_actions,
        }
        return dataset

    def _set_up(self, dataset: Dataset, learners: int | None, cluster: str | None) -> None:
        if cluster is not None and learners in (None, 1):
            raise SettingsError(
                "A log needs no workers, so cluster= has nothing to run. Add learners=, or leave "
                "it out."
            )
        self._dataset = dataset
        self._buffers = self._factory.build(dataset, self._records["is_regrouped"])
        self._set_policies(self._factory.group)
        self._rng = np.random.default_rng(self._seed)
        device = self._factory.code.device
        self._start_other_learners(learners, cluster, device, self._settings.learner_timeout)

    def _set_up_evaluation(self, env: Any, config: EnvConfigArgument, opponent: Any) -> None:
        if env is None and opponent is not None:
            raise SettingsError("eval_opponent needs an environment. Pass env=.")
        if env is None and (self._callbacks.wants_episode_ends or self._callbacks.wants_steps):
            warnings.warn("on_step and on_episode_end run in evaluations. Pass env=.", stacklevel=3)
        env_set = None
        self._records["env"] = None
        if env is not None:
            config = config if takes_config(env) else None
            env_set = self._open_envs(env, config)
            self._records["env"] = record_env(env_set.name, config)
        self._set_evaluator(env_set)
        if opponent is not None:
            self._evaluator.set_opponent(load_player(opponent))
            self._records["eval_opponent"] = True
        self._evaluator.check(self._policy)

    # Saving and resuming

    def _extra_checkpoint(self) -> tuple[dict[str, Any], StateDict]:
        entries = {
            "planned_epochs": [self._plan.start, self._plan.stop],
            "rng": self._rng.bit_generator.state,
            "log_checksums": {name: buffer.checksum for name, buffer in self._buffers.items()},
        }
        return entries, {}

    def _load_extra_checkpoint(self, saved: SavedRun) -> None:
        early_stoppings = self._early_stoppings()
        if saved.document["format"] == 1:
            say("this run was saved without its optimiser, which starts anew from its policy.")
            for early_stopping in early_stoppings.values():
                early_stopping.epochs = int(self._counters["epochs"])
            return
        with saved.reading():
            self._plan = range(*saved.document["planned_epochs"])
            self._rng.bit_generator.state = saved.document["rng"]
            checksums = saved.document["log_checksums"]
            changed = [k for k, buffer in self._buffers.items() if buffer.checksum != checksums[k]]
        for name in changed:
            early_stoppings[name].forget_best()
        if changed:
            warnings.warn(
                "The log, a rule or the held-out share is not the one that this run has learnt "
                "from. The run goes on from its saved policy and forgets its best epoch, and "
                "episodes that are held out now may have been learnt from before.",
                stacklevel=3,
            )
