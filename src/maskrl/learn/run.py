"""The parts of a PPO run: built from the user's arguments or from a saved run, and saved."""

import math
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from maskrl.diagnostics.reproduce import save_failure
from maskrl.envs.env_record import EnvConfigArgument, record_env, reopen
from maskrl.envs.make import EnvSet, make_envs, takes_config
from maskrl.errors import CheckpointError, SettingsError, say
from maskrl.interop.load import load_player
from maskrl.learn.best import BestKeeper
from maskrl.learn.run_folder import BEST, RunFolder
from maskrl.learn.settings import FINE_TUNING, PPOSettings
from maskrl.learn.solo import Solo
from maskrl.learn.squad import Squad
from maskrl.learn.starts import Starts
from maskrl.learn.trainee import DEFAULT_ENVS, Harvest, Setup, Trainee
from maskrl.learn.workers import Workers, wanted
from maskrl.policy import checkpoint
from maskrl.policy.model import under
from maskrl.policy.restore import UserCode, restore
from maskrl.report import tensorboard
from maskrl.report.metrics import Metrics
from maskrl.rollout.callbacks import Callbacks, CallbacksArgument
from maskrl.spec.spaces import plain
from maskrl.validation import whole_number

_FIXED_AT_START = (
    *("hidden", "activation", "share_encoder", "mask_as_input", "normalize_obs", "log_std"),
    *("binary_mask", "normalize_reward", "autoregressive", "order", "joint_mask"),
    *("candidates", "candidates_part", "memory", "memory_size", "decoder_size", "critic"),
)


@dataclass(frozen=True)
class Arguments:
    """What a user passes that a saved run cannot be relied on to hold."""

    env: Any
    env_config: EnvConfigArgument
    eval_env: Any
    eval_opponent: Any
    code: UserCode
    callbacks: CallbacksArgument
    workers: int | None
    cluster: str | None
    init: Any = None


@dataclass(frozen=True)
class Counts:
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0


class Run:
    def __init__(
        self, arguments: Arguments, setup: Setup, counts: Counts, folder: RunFolder | None
    ) -> None:
        self.settings, self.seed, self.callbacks = setup.settings, setup.seed, setup.callbacks
        self.counts, self.folder, self._arguments = counts, folder, arguments
        self._saved_at = -math.inf
        tensorboard.check_wanted(self.settings.tensorboard, folder)
        # With the step count mixed in, a resumed run does not replay its first episodes.
        for_collector, for_updates = np.random.SeedSequence([self.seed, counts.steps]).spawn(2)
        self.rng = np.random.default_rng(for_updates)
        self._closing = ExitStack()
        self.close = self._closing.close
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            env, config = arguments.env, arguments.env_config
            count = wanted(arguments.workers, arguments.cluster)
            with ExitStack() as probing:
                if count == 0:
                    env_set = self._open(env, config, self.settings.num_envs, DEFAULT_ENVS)
                else:
                    env_set = probing.enter_context(closing(make_envs(env, config, None)))
                self._env_set, kind = env_set, Solo if env_set.adapter_class is None else Squad
                self.trainee: Trainee = kind(env_set, setup, for_collector)
            self.policy, self.settings = self.trainee.policy, self.trainee.settings
            self._records: dict[str, Any] = {
                "env": record_env(env_set.name, config),
                "eval_env": None,
            }
            self.best = BestKeeper(self._open_eval(), self.settings, self.callbacks, self.seed)
            if arguments.eval_opponent is not None or self.trainee.is_contest:
                self._face(arguments.eval_opponent)
            self.best.check(self.policy)
            self._workers = None
            if count != 0:
                own = env, config, env_set, setup, self.trainee, counts.steps
                self._workers = Workers(count, arguments.cluster, *own)
                self._closing.callback(self._workers.close)
            on_failure.pop_all()

    @classmethod
    def start(
        cls, arguments: Arguments, values: Mapping[str, Any], seed: int | None, out: Path | None
    ) -> "Run":
        settings = PPOSettings.of(values)
        own_seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)
        folder = None if out is None else RunFolder(out, settings.overwrite)
        code, callbacks = arguments.code, Callbacks(arguments.callbacks)
        starts = Starts(arguments.init, code, settings, values)
        if starts.are_discrete:
            settings = PPOSettings.of({**FINE_TUNING, **values})
        setup = Setup(settings, code, callbacks, own_seed, None, set(values), starts)
        return cls(arguments, setup, Counts(), folder)

    @classmethod
    def resume(
        cls, path: Path, arguments: Arguments, values: Mapping[str, Any], out: Path | None
    ) -> "Run":
        path, code = path.expanduser(), arguments.code
        saved, arrays = checkpoint.read(path, "run")
        with checkpoint.reporting_damage(path, "run"):
            check_resumable(saved)
            settings = _resumed_settings(saved, values)
            env, config = reopen(saved["env"], arguments.env, arguments.env_config, "env= or --env")
            eval_env = arguments.eval_env
            if eval_env is None and saved["eval_env"] is not None:
                eval_env, _ = reopen(saved["eval_env"], None, {}, "eval_env= or --eval-env")
            if saved.get("eval_opponent") and arguments.eval_opponent is None:
                raise SettingsError(
                    "This run was evaluated against an opponent that it does not hold. Pass "
                    'eval_opponent= or --eval-opponent again, or "random".'
                )
            policy = restore(saved["policy"], under("policy", arrays), code, settings.fast)
            seed, counts, run_id = saved["seed"], Counts(**saved["counts"]), saved["id"]

        moved = out is not None and out.expanduser().resolve() != path.resolve()
        folder = RunFolder(
            out if out and moved else path, settings.overwrite, None if moved else run_id
        )
        arguments = replace(arguments, env=env, env_config=config, eval_env=eval_env)
        setup = Setup(settings, code, Callbacks(arguments.callbacks), seed, policy, set(values))
        run = cls(arguments, setup, counts, folder)
        with ExitStack() as on_failure, checkpoint.reporting_damage(path, "run"):
            on_failure.callback(run.close)
            run.trainee.load(saved, arrays)
            run.best.evaluated_at = counts.steps
            if not takes_config(env):  # A later resume with the class still needs it.
                run._records["env"]["config"] = saved["env"]["config"]
            if (path / BEST / "policy.json").exists():
                run.best.restore(run.policy, *checkpoint.read(path / BEST, "policy"))
            on_failure.pop_all()
        return run

    def collect(self, tick: Callable[[int], None]) -> Harvest:
        rival = self.trainee.rival(self.counts.steps)
        try:
            harvest = self.trainee.harvest((self._workers or self.trainee).play(rival, tick))
        except Exception as error:
            specs = [learner.model.spec for learner in self.trainee.learners.values()]
            save_failure(
                error, self._records["env"], specs, self.folder.path if self.folder else None
            )
            raise
        harvest.metrics.update({} if self._workers is None else self._workers.metrics)
        return harvest

    def evaluate(self, is_last: bool) -> Metrics:
        """If an evaluation is due. That of a contest is the only score it has, so comes at once."""
        best, steps, every = self.best, self.counts.steps, self.settings.eval_every
        if is_new := self.trainee.is_contest and best.opponent is None:
            self._face(None)
        is_first = best.opponent is not None and (is_new or not best.evaluated_at)
        if not (is_last or is_first or steps // every > best.evaluated_at // every):
            return {}
        row, is_best = best.evaluate(self.policy, steps)
        if is_best and self.folder is not None:
            self.folder.save_best(self.policy)
        return row

    def log(self, row: Metrics) -> None:
        """Write the row, and a checkpoint if one is due."""
        if self.folder is not None:
            self.folder.log(row)
            if time.monotonic() - self._saved_at >= self.settings.save_seconds:
                self.save()

    def save(self) -> None:
        if self.folder is None:
            return
        settings = {k: v for k, v in vars(self.settings).items() if k != "overwrite"}
        description, weights = self.policy._saved()
        more, arrays = self.trainee.saved()
        document = {
            "algorithm": "PPO",
            "counts": asdict(self.counts),
            "seed": self.seed,
            **self._records,
            "settings": plain(settings),
            "policy": description,
            **more,
        }
        arrays |= {f"policy.{name}": array for name, array in weights.items()}
        self.folder.save(self.policy, document, arrays)
        if self.best.policy is not None and not (self.folder.best / "policy.json").exists():
            self.folder.save_best(self.best.policy)  # The run was resumed into another folder.
        self._saved_at = time.monotonic()

    def _open(
        self, env: Any, config: EnvConfigArgument, count: int | None = None, default: int = 1
    ) -> EnvSet:
        env_set = make_envs(env, config, count, default)
        self._closing.callback(env_set.close)
        return env_set

    def _face(self, opponent: Any) -> None:
        """Evaluate against this opponent, or a random one; on a spare copy if need be."""
        spare = None
        if self.best.env_set is None and not self._env_set.borrowed:
            spare = self._open(self._arguments.env, self._arguments.env_config)
        elif self.best.env_set is None:
            why = "env is one instance, so evaluating against an opponent needs eval_env."
            if opponent is not None:
                raise SettingsError(why)
            say(why)
        opponent = "random" if opponent is None else load_player(opponent)
        if opponent != "random":
            self._records["eval_opponent"] = True
        self.best.face(opponent, spare)

    def _open_eval(self) -> EnvSet | None:
        arguments = self._arguments
        if arguments.eval_env is None:
            return None
        config = arguments.env_config if takes_config(arguments.eval_env) else None
        env_set = self._open(arguments.eval_env, config)
        if env_set.shares_with(self._env_set):
            raise SettingsError(
                "eval_env is the instance that training runs in, and evaluating would reset it "
                "in mid-episode. Pass another instance, or a factory."
            )
        self._records["eval_env"] = record_env(env_set.name, config)
        return env_set


def check_resumable(saved: Mapping[str, Any]) -> None:
    if saved["algorithm"] != "PPO":
        raise CheckpointError(
            f"This is a run of {saved['algorithm']}. Start from its policy with init= or --init."
        )


def _resumed_settings(saved: Mapping[str, Any], values: Mapping[str, Any]) -> PPOSettings:
    values = dict(values)
    if values.pop("seed", saved["seed"]) != saved["seed"]:
        raise SettingsError(f"A resumed run keeps its seed, {saved['seed']}. Leave seed out.")
    is_over = saved["counts"]["steps"] >= (saved["settings"]["total_steps"] or math.inf)
    if is_over and "total_steps" not in values:  # A value given now would never come into force.
        scheduled = values.keys() & {"lr", "clip", "entropy_coef"}
        values = {f"final_{name}": values[name] for name in scheduled} | values
    before, after = (
        PPOSettings.of(saved["settings"]),
        PPOSettings.of({**saved["settings"], **values}),
    )
    members = saved["policy"].get("team", [{"name": "", "policy": saved["policy"]}])
    for entry in members:
        if "policy" in entry and not entry.get("frozen"):
            own = before.of_policy(entry["name"]), after.of_policy(entry["name"])
            _check_same_networks(*own, entry["policy"])
    return after


def _check_same_networks(
    before: PPOSettings, after: PPOSettings, policy: Mapping[str, Any]
) -> None:
    in_effect = {
        "hidden": tuple(policy["network"]["hidden"]),
        "mask_as_input": policy["spec"]["mask_as_input"],
    }
    for name in _FIXED_AT_START:
        was = in_effect.get(name, getattr(before, name))
        if getattr(after, name) not in (getattr(before, name), was):
            raise SettingsError(
                f"{name} cannot change in a resumed run, whose weights depend on it. It was "
                f"{was!r}. Leave it out, or start a new run."
            )
