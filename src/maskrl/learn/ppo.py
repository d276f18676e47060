"""`PPO`: collect, update, log, save."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from maskrl.errors import CheckpointError, NonFiniteNetworkError, SettingsError
from maskrl.interop.load import load_frozen_players
from maskrl.learn.run import Arguments, Run
from maskrl.networks.encoders import EncoderArgument
from maskrl.policy.mapping import PoliciesArgument
from maskrl.policy.restore import UserCode
from maskrl.policy.threads import thread_limit
from maskrl.report.metrics import Metrics
from maskrl.report.progress import ProgressDisplay, progress_display
from maskrl.rollout.callbacks import CallbacksArgument
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.validation import PerPolicy, whole_number


class PPO:
    """Proximal policy optimisation under action masks.

    Args:
        env: A Gymnasium or PettingZoo id, `"module:Name"`, `"file.py:Name"`, a class, a factory,
            or an instance. It may be single, a vector, or have several agents.
        env_config: Keywords for the constructor, or its single config dict.
        eval_env: An environment to evaluate on as training goes, which yields `best_policy`.
        eval_opponent: Who to evaluate against, as for `evaluate`. Default: "random" in a zero-sum
            game and with `self_play`.
        mask: Where the mask is: `"obs.KEY"`, `"info.KEY"`, `"env.NAME"`, any of these after
            `"list:"`, `"tail"`, `"none"` or a function `(obs, info) -> mask`. Left out, it is
            detected.
        rule: What is legal for each part given those before it: a function
            `(obs, chosen) -> mask or None`, one of `maskrl.rules`, or a list of these.
        encoder: A `torch.nn.Module` or a factory of one, from batched observations without their
            mask to `(batch, d)`.
        policies: Which policy each agent follows: one name for all, `"{agent}"` for one each, a
            dict from agent to name, or a function. Left out, agents with equal spaces share one.
            `mask`, `rule` and `encoder` may be dicts by these names.
        frozen: Players that do not learn, by a policy's name: a `Policy`, its folder, `"random"`
            or a controller.
        init: A `Policy` or `Team` to fine-tune, or its folder, or a dict of these by a policy's
            name. It is copied, and gives the networks their shapes.
        workers: How many processes collect rollouts. Default: none, so that all runs in this one.
        cluster: "auto" or a Ray cluster's address, to run the workers there as actors.
        device: Where the networks learn.
        seed: The same seed gives the same run. Left out, one is drawn and kept in `seed`.
        out: A folder for checkpoints and `metrics.jsonl`.
        callbacks: `maskrl.Callback`s, or functions from an episode's end to metrics.
        progress: Whether to show progress.
        **settings: See docs/settings.md, or `maskrl train --help`.
    """

    _closed: bool

    def __init__(
        self,
        env: Any,
        *,
        env_config: Mapping[str, Any] | None = None,
        eval_env: Any = None,
        eval_opponent: Any = None,
        mask: PerPolicy[MaskArgument] = None,
        rule: PerPolicy[RuleArgument] = None,
        encoder: PerPolicy[EncoderArgument] = None,
        policies: PoliciesArgument = None,
        frozen: Mapping[str, Any] | None = None,
        init: Any = None,
        workers: int | None = None,
        cluster: str | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
        out: str | os.PathLike[str] | None = None,
        callbacks: CallbacksArgument = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        code = UserCode(encoder, rule, mask, device, policies, load_frozen_players(frozen))
        arguments = Arguments(
            env, env_config, eval_env, eval_opponent, code, callbacks, workers, cluster, init
        )
        folder = None if out is None else Path(out)
        self._begin(Run.start(arguments, settings, seed, folder), progress)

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
        encoder: PerPolicy[EncoderArgument] = None,
        policies: PoliciesArgument = None,
        frozen: Mapping[str, Any] | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        device: str | torch.device = "cpu",
        out: str | os.PathLike[str] | None = None,
        callbacks: CallbacksArgument = None,
        progress: bool = True,
        **settings: Any,
    ) -> Self:
        """Continue the run in `path` with its weights, optimiser, statistics and step count.

        A registered id is reopened by itself. Code is not stored, so any other environment, an
        encoder, mask and rule functions and callbacks are passed again. `settings` replace the
        run's, except those that shape the networks. With `out`, the run goes on in that folder
        and `path` stays as it is.
        """
        code = UserCode(encoder, rule, mask, device, policies, load_frozen_players(frozen))
        arguments = Arguments(
            env, env_config, eval_env, eval_opponent, code, callbacks, workers, cluster
        )
        folder = None if out is None else Path(out)
        trainer = cls.__new__(cls)
        trainer._begin(Run.resume(Path(path), arguments, settings, folder), progress)
        return trainer

    @property
    def policy(self) -> Any:
        """The `Policy` or `Team` being trained. `copy.deepcopy` freezes it."""
        return self._run.policy

    @property
    def best_policy(self) -> Any:
        """A copy of the policy that did best on `eval_env`; None before any evaluation."""
        return self._run.best.policy

    @property
    def steps(self) -> int:
        """The decisions of all agents, over all calls and resumes."""
        return self._run.counts.steps

    @property
    def seed(self) -> int:
        return self._run.seed

    @property
    def metrics(self) -> Metrics:
        """The row logged after the latest update."""
        return dict(self._metrics)

    def learn(self, steps: int) -> Self:
        """Train for this many more decisions, rounded up to whole rollouts.

        Saves under `out` as it goes, at the end, on Ctrl-C, and before an error is raised. The
        rollout or update that is interrupted is dropped whole.
        """
        last = self.steps + whole_number("steps", steps, 0)
        with self._session(last) as display:
            while self.steps < last:
                self._iterate(display)
                try:
                    self._metrics |= self._run.evaluate(self.steps >= last)
                finally:
                    display.update(self._metrics)
                self._run.log(self._metrics)
                if self._should_stop():
                    break
        return self

    def close(self) -> None:
        """End the workers and environments that this trainer opened. The policy stays usable."""
        if not self._closed:
            self._closed = True
            self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self, run: Run, progress: bool) -> None:
        self._run, self._progress = run, progress
        self._metrics: Metrics = {}
        self._closed = False

    def _iterate(self, display: ProgressDisplay) -> None:
        """One rollout and its update. Weights, counts and metrics move together or not at all."""
        run, started = self._run, time.perf_counter()
        before, metrics_before = run.counts, self._metrics
        harvest = run.collect(lambda rows: display.advance(before.steps + rows))
        undoings = [learner.snapshot() for learner in run.trainee.learners.values()]
        try:
            losses = run.trainee.update(harvest, before.steps, run.rng)
            seconds = time.perf_counter() - started
            run.counts = replace(
                before,
                steps=before.steps + harvest.steps,
                updates=before.updates + 1,
                episodes=before.episodes + harvest.episodes,
                seconds=before.seconds + seconds,
            )
            speed = {"steps_per_second": harvest.steps / seconds}
            self._metrics = vars(run.counts) | speed | harvest.metrics | losses
        except BaseException as error:
            for undo in undoings:
                undo()
            run.counts, self._metrics = before, metrics_before
            if isinstance(error, NonFiniteNetworkError):
                error._at(
                    f"update {before.updates + 1}, after {before.steps + harvest.steps} steps"
                )
            raise

    def _should_stop(self) -> bool:
        run = self._run
        if not run.callbacks.wants_updates:
            return False
        with run.trainee.collector.lent():
            return run.callbacks.update(self, self._metrics)

    @contextmanager
    def _session(self, last: int) -> Iterator[ProgressDisplay]:
        run = self._run
        if self._closed:
            raise SettingsError("This trainer is closed. Continue its run with PPO.resume.")
        with ExitStack() as stack:
            if run.folder is not None:
                stack.enter_context(run.folder.held(self.steps, run.settings.tensorboard))
            stack.enter_context(run.trainee.collector.in_use())
            models = [learner.model for learner in run.trainee.learners.values()]
            stack.enter_context(thread_limit(models, run.settings.threads))
            rounded = self.steps - (self.steps - last) // run.trainee.granule * run.trainee.granule
            display = stack.enter_context(progress_display(self._progress, self.steps, rounded))
            try:
                yield display
            except (NonFiniteNetworkError, CheckpointError):
                raise  # The last checkpoint is a better one than these weights would make.
            except BaseException as error:
                if run.folder is not None and self.steps:
                    if self._metrics:  # It may or may not have been logged yet.
                        run.folder.log(self._metrics, again=True)
                    run.save()
                    error.add_note(f"maskrl: saved {self.steps:,} steps in {run.folder.path}.")
                raise
            run.save()
