"""The parts of a PPO run: built from the user's arguments or from a saved run, and saved."""

import math
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskrl.collect.callbacks import Callbacks, CallbacksArgument
from maskrl.collect.collector import Collector
from maskrl.collect.players import policy_spec
from maskrl.envs.detection import FirstLook
from maskrl.envs.opening import Opened, open_envs, takes_config
from maskrl.envs.record import Config, record_env, reopen
from maskrl.errors import SettingsError
from maskrl.learn.best import BestKeeper
from maskrl.learn.building import new_model, new_spec
from maskrl.learn.learner import Learner
from maskrl.learn.run_folder import BEST, RunFolder
from maskrl.learn.settings import PPOSettings
from maskrl.policy import store
from maskrl.policy.encoders import EncoderArgument
from maskrl.policy.model import Model, under
from maskrl.policy.policy import Policy
from maskrl.report.metrics import Row
from maskrl.spec.arguments import whole_number
from maskrl.spec.mask_source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spaces import plain
from maskrl.spec.spec import Spec

DEFAULT_ENVS = 16
DEFAULT_ROLLOUT = 2048

_FIXED_AT_START = (
    *("hidden", "activation", "share_encoder", "mask_as_input", "normalize_obs", "log_std"),
    *("binary_mask", "normalize_reward", "autoregressive", "order", "joint_mask"),
    *("candidates", "candidates_part", "memory", "memory_size", "decoder_size"),
)


@dataclass(frozen=True)
class Arguments:
    """What a user passes that a saved run cannot be relied on to hold."""

    env: Any
    env_config: Config
    eval_env: Any
    mask: MaskArgument
    rule: RuleArgument
    encoder: EncoderArgument
    device: str | torch.device
    callbacks: CallbacksArgument


@dataclass(frozen=True)
class Counts:
    steps: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0


class Run:
    def __init__(
        self,
        arguments: Arguments,
        settings: PPOSettings,
        seed: int,
        counts: Counts,
        folder: RunFolder | None,
        make_spec: Callable[[FirstLook], Spec],
        make_model: Callable[[Spec], Model],
    ) -> None:
        self.settings, self.seed, self.counts, self.folder = settings, seed, counts, folder
        self.callbacks = Callbacks(arguments.callbacks)
        self._saved_at = -math.inf
        # With the step count mixed in, a resumed run does not replay its first episodes.
        for_collector, for_updates = np.random.SeedSequence([seed, counts.steps]).spawn(2)
        self.rng = np.random.default_rng(for_updates)
        with ExitStack() as stack:
            opened = open_envs(arguments.env, arguments.env_config, settings.num_envs, DEFAULT_ENVS)
            stack.callback(opened.close)
            self.collector = Collector(opened, make_spec, self.callbacks, for_collector)
            self.model = make_model(self.collector.spec)
            self.policy = Policy(self.model, self.collector.spec, seed)
            self.learner = Learner(self.model, settings)
            self._records: dict[str, Any] = {
                "env": record_env(opened.name, arguments.env_config),
                "eval_env": None,
            }
            self.best = BestKeeper(
                self._open_eval(arguments, stack), settings, self.callbacks, seed
            )
            self.best.check(self.policy)
            self.close = stack.pop_all().close
        per_copy = settings.rollout_steps or -(-DEFAULT_ROLLOUT // opened.size)
        self.rollout_size = per_copy * opened.size

    @classmethod
    def start(
        cls, arguments: Arguments, values: Mapping[str, Any], seed: int | None, out: Path | None
    ) -> "Run":
        settings = PPOSettings.of(values)
        own_seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)

        make_spec = partial(new_spec, settings, arguments.mask, arguments.rule)
        make_model = partial(new_model, settings, arguments.encoder, arguments.device, own_seed)
        folder = None if out is None else RunFolder(out, settings.overwrite)
        return cls(arguments, settings, own_seed, Counts(), folder, make_spec, make_model)

    @classmethod
    def resume(
        cls, path: Path, arguments: Arguments, values: Mapping[str, Any], out: Path | None
    ) -> "Run":
        path = path.expanduser()
        saved, arrays = store.read(path, "run")
        with store.understanding(path, "run"):
            if saved["algorithm"] != "PPO":
                raise ValueError(f"its algorithm is {saved['algorithm']!r}")
            settings = _resumed_settings(saved, values)
            env, config = reopen(saved["env"], arguments.env, arguments.env_config, "env= or --env")
            eval_env = arguments.eval_env
            if eval_env is None and saved["eval_env"] is not None:
                eval_env, _ = reopen(saved["eval_env"], None, {}, "eval_env= or --eval-env")
            model = Model.rebuild(
                saved["policy"],
                under("policy", arrays),
                arguments.encoder,
                arguments.rule,
                device=arguments.device,
                fast=settings.fast,
            )
            seed, counts, run_id = saved["seed"], Counts(**saved["counts"]), saved["id"]

        def make_spec(look: FirstLook) -> Spec:
            spec = policy_spec(Policy(model), arguments.mask, look)
            is_new = "on_empty_mask" in values
            model.spec = spec.tolerating(settings.on_empty_mask) if is_new else spec
            return model.spec

        moved = out is not None and out.expanduser().resolve() != path.resolve()
        folder = RunFolder(
            out if out and moved else path, settings.overwrite, None if moved else run_id
        )
        arguments = replace(arguments, env=env, env_config=config, eval_env=eval_env)
        run = cls(arguments, settings, seed, counts, folder, make_spec, lambda spec: model)
        with ExitStack() as on_failure, store.understanding(path, "run"):
            on_failure.callback(run.close)
            run.learner.load(under("learner", arrays))
            run.best.evaluated_at = counts.steps
            if not takes_config(env):  # A later resume with the class still needs it.
                run._records["env"]["config"] = saved["env"]["config"]
            if (path / BEST / "policy.json").exists():
                run.best.restore(run.policy, store.read(path / BEST, "policy")[1])
            on_failure.pop_all()
        return run

    def evaluate(self) -> Row:
        row, is_best = self.best.evaluate(self.policy, self.counts.steps)
        if is_best and self.folder is not None:
            self.folder.save_best(self.policy)
        return row

    def log(self, row: Row) -> None:
        """Write the row, and a checkpoint if one is due."""
        if self.folder is not None:
            self.folder.log(row)
            if time.monotonic() - self._saved_at >= self.settings.save_seconds:
                self.save()

    def save(self) -> None:
        if self.folder is None:
            return
        settings = {k: v for k, v in vars(self.settings).items() if k != "overwrite"}
        document = {
            "algorithm": "PPO",
            "counts": asdict(self.counts),
            "seed": self.seed,
            **self._records,
            "settings": plain(settings),
            "policy": self.model.describe(),
        }
        arrays = {f"policy.{name}": array for name, array in self.model.arrays().items()}
        arrays |= {f"learner.{name}": array for name, array in self.learner.arrays().items()}
        self.folder.save(self.policy, document, arrays)
        if self.best.policy is not None and not (self.folder.best / "policy.json").exists():
            self.folder.save_best(self.best.policy)  # The run was resumed into another folder.
        self._saved_at = time.monotonic()

    def _open_eval(self, arguments: Arguments, stack: ExitStack) -> Opened | None:
        if arguments.eval_env is None:
            return None
        config = arguments.env_config if takes_config(arguments.eval_env) else None
        opened = open_envs(arguments.eval_env, config, None)
        stack.callback(opened.close)
        if opened.shares_with(self.collector.opened):
            raise SettingsError(
                "eval_env is the instance that training runs in, and evaluating would reset it "
                "in mid-episode. Pass another instance, or a factory."
            )
        self._records["eval_env"] = record_env(opened.name, config)
        return opened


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
    policy = saved["policy"]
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
    return after
