"""`MARWIL` and `BC`: epochs over a log, with evaluation, logging and saving."""

import math
import os
import secrets
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from maskrl.data.column_mapping import ColumnsArgument
from maskrl.data.dataset import Dataset
from maskrl.data.reading import read_dataset
from maskrl.envs.env_record import record_env
from maskrl.envs.make import make_envs, takes_config
from maskrl.errors import CheckpointError, NonFiniteNetworkError, SettingsError
from maskrl.interop.load import load_player
from maskrl.learn.best import BestKeeper
from maskrl.learn.cloning import cast
from maskrl.learn.run_folder import RunFolder
from maskrl.learn.settings import MARWILSettings
from maskrl.learn.starts import Starts
from maskrl.networks.encoders import EncoderArgument
from maskrl.policy.mapping import PoliciesArgument
from maskrl.policy.restore import UserCode
from maskrl.policy.threads import thread_limit
from maskrl.report import tensorboard
from maskrl.report.metrics import Metrics, by_policy
from maskrl.report.progress import ProgressDisplay, progress_display
from maskrl.rollout.callbacks import Callbacks, CallbacksArgument
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spaces import plain
from maskrl.validation import PerPolicy, whole_number

_USUAL_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 3_000_000, 3, 200


class MARWIL:
    """Learns a log's actions under their masks, the better ones most.

    Args:
        data: A `Dataset`, or anything that `read_dataset` takes.
        env: Where to evaluate as training goes. If `data` is yet to be read, it gives the spaces.
        eval_env: Where to evaluate, if not in `env`.
        mask: Where the mask is in the log; or, for a `Dataset`, where the policy is to read it.
        columns, skip_bad: As for `read_dataset`.
        policies: With several agents, which policy learns from each. Default: as logged.
        init: A policy or team to go on from, or its folder.
        env_config, eval_opponent, rule, encoder, device, seed, out, progress: As for `PPO`.
        callbacks: As for `PPO`. `on_update` follows each epoch; the rest run in evaluations.
        **settings: `beta` and the others in docs/settings.md, or `maskrl clone --help`.
    """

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
        rule: PerPolicy[RuleArgument] = None,
        encoder: PerPolicy[EncoderArgument] = None,
        policies: PoliciesArgument = None,
        init: Any = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
        out: str | os.PathLike[str] | None = None,
        callbacks: CallbacksArgument = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        self._settings = own = self._settings_of(settings)
        self._seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)
        self._folder = None if out is None else RunFolder(Path(out), own.overwrite)
        tensorboard.check_wanted(own.tensorboard, out)
        self._callbacks, self._progress = Callbacks(callbacks), progress
        self._rng = np.random.default_rng(self._seed)
        self._counts: dict[str, Any] = {"steps": 0, "epochs": 0, "seconds": 0.0}
        self._metrics: Metrics = {}
        self._saved_at, self._closed = -math.inf, False
        if not isinstance(data, Dataset):
            reading = {"mask": mask, "columns": columns, "skip_bad": skip_bad}
            data = read_dataset(data, env=env, env_config=env_config, **reading)  # type: ignore[arg-type]
        elif columns is not None or skip_bad:
            raise SettingsError("The log has been read. Pass columns and skip_bad to read_dataset.")
        code = UserCode(encoder, rule, mask, device, policies)
        starts = Starts(init, code, own, settings)
        self._policy, self._imitators = cast(data, own, code, starts, self._seed)
        self._face(env if eval_env is None else eval_env, env_config, eval_opponent)

    @property
    def policy(self) -> Any:
        """The `Policy` or `Team` being trained. After `learn`, it is the best on validation."""
        return self._policy

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def best_policy(self) -> Any:
        """A copy of the policy that did best in the environment; None before any evaluation."""
        return self._best.policy

    @property
    def steps(self) -> int:
        """The logged steps learnt from, counted again in each epoch."""
        return int(self._counts["steps"])

    @property
    def metrics(self) -> Metrics:
        """The row logged after the latest epoch."""
        return dict(self._metrics)

    def learn(self, epochs: int | None = None) -> Self:
        """Pass over the log this many more times, or until validation stops improving.

        By default that is enough for 3 million steps, but from 3 to 200 epochs. Saves under `out`
        as it goes, at the end, and on Ctrl-C, which drops the epoch that it interrupts.
        """
        if self._closed:
            raise SettingsError("This trainer is closed. Go on in a new one, with init=.")
        imitators = list(self._imitators.values())
        size = sum(imitator.steps for imitator in imitators)
        if epochs is None:
            epochs = min(max(_USUAL_STEPS // size, _FEWEST_EPOCHS), _MOST_EPOCHS)
        epochs = whole_number("epochs", epochs, 0)
        with ExitStack() as stack:
            if self._folder is not None:
                stack.enter_context(self._folder.held(self.steps, self._settings.tensorboard))
            stack.enter_context(thread_limit([x.model for x in imitators], self._settings.threads))
            last = self.steps + epochs * size
            display = stack.enter_context(progress_display(self._progress, self.steps, last))
            for imitator in imitators:
                imitator.begin()
            try:
                for left in reversed(range(epochs)):
                    if self._epoch(display, is_last=not left):
                        break
            except BaseException as error:
                self._keep_best()
                is_sound = self.steps and not isinstance(
                    error, NonFiniteNetworkError | CheckpointError
                )
                if self._folder is not None and is_sound:
                    self._save()
                    error.add_note(f"maskrl: saved the policy in {self._folder.path}.")
                raise
            self._keep_best()
            self._save()
        return self

    def close(self) -> None:
        """Close the environment that this trainer opened. The policy stays usable."""
        if self._best.env_set is not None and not self._closed:
            self._best.env_set.close()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _settings_of(values: Mapping[str, Any]) -> MARWILSettings:
        return MARWILSettings.of(values)

    def _face(self, env: Any, config: Mapping[str, Any] | None, opponent: Any) -> None:
        self._env_record = env_set = None
        if env is None and opponent is not None:
            raise SettingsError("eval_opponent needs an environment. Pass env=.")
        if env is None and (self._callbacks.wants_ends or self._callbacks.wants_steps):
            warnings.warn("on_step and on_episode_end run in evaluations. Pass env=.", stacklevel=3)
        with ExitStack() as on_failure:
            if env is not None:
                config = config if takes_config(env) else None
                env_set = on_failure.enter_context(closing(make_envs(env, config, None)))
                self._env_record = record_env(env_set.name, config)
            own = self._settings, self._callbacks, self._seed, load_player(opponent)
            self._best = BestKeeper(env_set, *own)
            self._best.check(self.policy)
            on_failure.pop_all()

    def _epoch(self, display: ProgressDisplay, is_last: bool) -> bool:
        """Returns whether to stop."""
        started, counts, rows = time.perf_counter(), self._counts, {}
        steps = first = self.steps
        for name, imitator in self._imitators.items():
            if not imitator.has_stalled:
                try:
                    rows[name] = imitator.epoch(steps, self._rng, display.advance)
                except NonFiniteNetworkError as error:
                    raise error._at(f"epoch {counts['epochs'] + 1}") from None
                steps += imitator.steps
        seconds = time.perf_counter() - started
        counts |= {"steps": steps, "epochs": counts["epochs"] + 1}
        counts["seconds"] += seconds
        speed = {"steps_per_second": (steps - first) / seconds}
        self._metrics = counts | speed | by_policy(rows, len(self._imitators) > 1)
        has_stalled = all(x.has_stalled for x in self._imitators.values())
        if has_stalled and not is_last:
            display.tell(
                f"stopping early, after {self._settings.patience} epochs with no gain on the "
                "held-out episodes."
            )
        if is_last := is_last or has_stalled:
            self._keep_best()
        every = self._settings.eval_every
        if is_last or steps // every > first // every:
            row, is_best = self._best.evaluate(self.policy, steps)
            self._metrics |= row
            if is_best and self._folder is not None:
                self._folder.save_best(self.policy)
        display.update(self._metrics)
        if self._folder is not None:
            self._folder.log(self._metrics)
            if time.monotonic() - self._saved_at >= self._settings.save_seconds:
                self._save()
        return self._callbacks.update(self, self._metrics) or is_last

    def _keep_best(self) -> None:
        for imitator in self._imitators.values():
            imitator.keep_best()

    def _save(self) -> None:
        if self._folder is not None:
            document = {
                "algorithm": "MARWIL",
                "counts": self._counts,
                "seed": self._seed,
                "env": self._env_record,
                "settings": plain(vars(self._settings)),
            }
            self._folder.save(self.policy, document, {})
            self._saved_at = time.monotonic()


class BC(MARWIL):
    """Behaviour cloning: `MARWIL` with `beta=0`, so every logged action counts the same."""

    @staticmethod
    def _settings_of(values: Mapping[str, Any]) -> MARWILSettings:
        if values.get("beta"):
            raise SettingsError("BC has no beta. Use MARWIL to weigh actions by their advantage.")
        return MARWILSettings.of({**values, "beta": 0.0})
