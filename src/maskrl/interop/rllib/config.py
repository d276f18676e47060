"""Converts an RLlib PPO or MARWIL config to our settings, with an account of each key."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from textwrap import fill
from typing import Any, NamedTuple

from maskrl.errors import SettingsError
from maskrl.interop.config_files import read_config
from maskrl.spec.spaces import describe, plain
from maskrl.validation import is_number, whole_number

_SECTIONS = {
    "_model_config",
    "config",
    "debugging",
    "env_runners",
    "environment",
    "evaluation",
    "learners",
    "model",
    "model_config",
    "offline_data",
    "resources",
    "rl_module",
    "rollouts",
    "training",
}
"""The keys of a config that hold further keys."""

_RLLIB_DEFAULT_LR = 5e-5
_DEFAULT_NUM_ENVS = 16
"""Our number of environment copies, for a config that sets neither workers nor copies."""

_SAME_MEANING = {
    "gamma": ("gamma",),
    "gae_lambda": ("lambda_", "lambda"),
    "hidden": ("fcnet_hiddens",),
    "share_encoder": ("vf_share_layers",),
    "seed": ("seed",),
    "env_config": ("env_config",),
}
"""Our settings that are copied as they are, each with RLlib's names for it, newest first."""
_SAME_MEANING_IN_PPO = {
    "epochs": ("num_epochs", "num_sgd_iter"),
    "minibatch_size": ("minibatch_size", "sgd_minibatch_size"),
    "clip": ("clip_param",),
}
_BATCH_SIZE_KEYS = (
    "train_batch_size_per_learner",
    "_train_batch_size_per_learner",
    "train_batch_size",
)

_NO_EQUIVALENT = {
    ("vf_clip_param",): (
        "RLlib caps the squared error. value_clip limits how far a value moves, and rewards are "
        "normalised here, so it stays off"
    ),
    ("kl_target",): (
        "RLlib adapts its KL weight towards this. target_kl ends an update early, so it stays off"
    ),
    ("batch_mode",): (
        "rollouts have a fixed length, and a cut episode bootstraps and goes on in the next"
    ),
    ("observation_filter",): "observations are standardised unless normalize_obs=False",
    ("num_gpus", "num_gpus_per_learner"): (
        'device="cuda" uses a GPU; small networks are faster without'
    ),
    ("custom_model",): (
        'masks need no model, but if yours cuts one off the observation\'s end, pass mask="tail". '
        "Pass a network of your own as encoder="
    ),
    ("env",): "it is PPO's first argument: an id, a class or a factory",
    ("input_", "input"): "the logs are MARWIL's first argument",
    ("callbacks_class", "callbacks"): "port them to maskrl.Callback",
    ("_rl_module_spec", "rl_module_spec"): (
        'masks need no module, but one at the observation\'s end needs mask="tail". Only a lone '
        "module's model_config is read; pass each policy's own in per_policy"
    ),
    ("multiagent", "policy_mapping_fn"): "pass the mapping as policies=",
    ("moving_average_sqd_adv_norm_start", "moving_average_sqd_adv_norm_update_rate"): (
        "the norm starts from the data, and moves at advantage_norm_rate"
    ),
}
"""RLlib's keys that become no setting, and what the user is told about them."""


@dataclass
class ConvertedConfig:
    """The settings that an RLlib config converts to, and an account of each of its keys.

    Use it as `maskrl.PPO(env, **settings)` or `maskrl.MARWIL(data, **settings)`, by `algorithm`.
    Every key of the config is in `carried`, `different` or `left_out`. Printing it gives the
    account.
    """

    algorithm: str
    settings: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    """The keys that mean the same here, and the setting that each became."""
    different: dict[str, str] = field(default_factory=dict)
    """The keys that mean something else here, and what was done about each."""
    left_out: list[str] = field(default_factory=list)
    """The keys that were not used."""

    def __str__(self) -> str:
        lines = [
            f"For maskrl.{self.algorithm}. What the config does not set takes maskrl's default.",
            'It does not say where the mask is. Unless that is named "action_mask", pass mask=.',
        ]
        for title, notes in [("Carried over", self.carried), ("Different here", self.different)]:
            if notes:
                lines += ["", f"{title}:"]
                lines += [f"  {key}: {note}" for key, note in notes.items()]
        if self.left_out:
            listed = ", ".join(self.left_out)
            lines += ["", "Left out:"]
            lines.append(fill(listed, width=100, initial_indent="  ", subsequent_indent="  "))
        return "\n".join(lines)


def from_rllib_config(config: Any, *, algorithm: str | None = None) -> ConvertedConfig:
    """Turn an RLlib config into settings. Old and new key names are both read.

    Args:
        config: A dict, an `AlgorithmConfig`, or a JSON or YAML file, also of one Tune experiment.
        algorithm: "PPO", "MARWIL" or "BC". Default: its `run`, else MARWIL given `beta` or logs.
    """
    if isinstance(config, str | PathLike):
        config = read_config(Path(config).expanduser())
    elif hasattr(config, "to_dict"):
        algorithm = algorithm or type(config).__name__.removesuffix("Config")
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise SettingsError(
            f"The config is {describe(config)}. Give a dict, or a JSON or YAML file."
        )
    values = _flatten(_only_experiment(config))

    has_logs = values.get("input_", values.get("input", "sampler")) != "sampler"
    implied_algorithm = "MARWIL" if "beta" in values or has_logs else "PPO"
    config_algorithm = values.pop("run", implied_algorithm)
    algorithm = str(algorithm or config_algorithm).upper()
    if algorithm not in ("PPO", "MARWIL", "BC"):
        raise SettingsError(f"The config is for {algorithm}, and only PPO, MARWIL and BC are here.")
    return _ConfigConverter(values, algorithm).convert()


def _only_experiment(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the experiment in a Tune file, or else the config itself."""
    experiments = [
        value
        for value in config.values()
        if isinstance(value, Mapping) and {"run", "config"} <= value.keys()
    ]
    if len(experiments) > 1:
        raise SettingsError(f"The config has the experiments {list(config)}. Give one of them.")
    return experiments[0] if experiments else config


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a config's sections into one dict.

    Sections win over the top level, `model_config` over other sections, and a module's own
    `model_config` over all.
    """
    values = {}
    for key, value in config.items():
        is_unused = is_number(value) and value == -1  # RLlib's mark for a key that is not in use.
        if key not in _SECTIONS and not is_unused:
            values[key] = value
    for name in sorted(config.keys() & _SECTIONS, key=lambda name: "model_config" in name):
        section = config[name]
        if not isinstance(section, Mapping):
            section = getattr(section, "__dict__", {})
        values |= _flatten(section)
    module_spec = values.get("_rl_module_spec", values.get("rl_module_spec"))
    model_config = getattr(module_spec, "model_config", None)
    if model_config is not None:
        values |= _flatten({"model_config": model_config})
    return values


class _ConfigEntry(NamedTuple):
    """A key of the RLlib config and its value."""

    key: str
    value: Any


class _ConfigConverter:
    """One conversion of a flattened config. It takes each key that it knows out of the config."""

    def __init__(self, values: dict[str, Any], algorithm: str) -> None:
        self._remaining = values
        self._result = ConvertedConfig(algorithm)

    def convert(self) -> ConvertedConfig:
        is_ppo = self._result.algorithm == "PPO"
        same_meaning = _SAME_MEANING | _SAME_MEANING_IN_PPO if is_ppo else _SAME_MEANING
        for setting, keys in same_meaning.items():
            self._copy(setting, *keys)
        self._convert_schedule("lr", "lr")
        self._convert_network()
        self._convert_grad_clip()
        if is_ppo:
            self._convert_ppo_batches()
            self._convert_ppo_loss()
        else:
            self._convert_marwil()
        self._convert_evaluation()
        self._explain_keys_without_equivalent()
        self._result.left_out = list(self._remaining)
        return self._result

    def _convert_schedule(self, setting: str, name: str) -> None:
        """Convert a number, or pairs of step and value, of which the first and last are kept."""
        entry = self._take(f"{name}_schedule", name)
        if entry is None:
            return
        key, schedule = entry
        if not isinstance(schedule, list | tuple):
            self._set(setting, schedule, key)
            return
        are_pairs = all(isinstance(x, list | tuple) and len(x) == 2 for x in schedule)
        if not schedule or not are_pairs:
            raise SettingsError(
                f"{key} is {schedule!r}. Give a number, or pairs of step and value."
            )
        _, first_value = schedule[0]
        last_step, last_value = schedule[-1]
        total_steps = self._result.settings.setdefault("total_steps", max(int(last_step), 1))
        self._result.settings[f"final_{setting}"] = last_value
        difference = f"it goes straight to {last_value} at step {total_steps}"
        if len(schedule) > 2:
            difference += ", without the points between"
        self._set(setting, first_value, key, difference)

    def _convert_network(self) -> None:
        activation = str(self._remaining.get("fcnet_activation")).lower().replace("swish", "silu")
        if activation in ("tanh", "relu", "elu", "gelu", "silu"):
            self._take("fcnet_activation")
            self._set("activation", activation, "fcnet_activation")
        if self._remaining.get("use_lstm"):
            self._take("use_lstm")
            self._set("memory", "lstm", "use_lstm")
            self._copy("memory_size", "lstm_cell_size")
            self._copy("memory_steps", "max_seq_len")

    def _convert_grad_clip(self) -> None:
        if "grad_clip" not in self._remaining:
            return
        difference = ""
        clip_by = self._take("grad_clip_by")
        if clip_by is not None:
            self._result.carried[clip_by.key] = "always the global norm"
            if clip_by.value != "global_norm":
                difference = f"it bounds the global norm, not each {clip_by.value}"
        if self._remaining["grad_clip"] is None:  # Here None is a choice: no clipping.
            del self._remaining["grad_clip"]
            self._set("max_grad_norm", None, "grad_clip", difference)
        else:
            self._copy("max_grad_norm", "grad_clip", difference=difference)

    def _convert_ppo_batches(self) -> None:
        """Convert RLlib's copies per worker and steps per batch to a total and steps per copy."""
        workers = self._take_number("num_env_runners", "num_rollout_workers", "num_workers")
        per_worker = self._take_number("num_envs_per_env_runner", "num_envs_per_worker")
        num_envs = 1 if workers or per_worker else _DEFAULT_NUM_ENVS
        if workers is not None:
            num_envs *= max(int(workers.value), 1)
            self._set("workers", workers.value, workers.key)
        if per_worker is not None:
            num_envs *= int(per_worker.value or 1)
            self._set("num_envs", num_envs, per_worker.key, "that is the total over all workers")

        batch = self._take(*_BATCH_SIZE_KEYS)
        if batch is None:
            return
        batch_size = whole_number(batch.key, batch.value, 1)
        if batch.key.endswith("per_learner"):
            batch_size *= int(self._remaining.get("num_learners") or 1)
        self._result.settings["num_envs"] = num_envs
        self._set("rollout_steps", math.ceil(batch_size / num_envs), batch.key)
        self._result.carried[batch.key] += f", for each of {num_envs} copies"

    def _convert_ppo_loss(self) -> None:
        self._convert_schedule("entropy_coef", "entropy_coeff")
        settings = self._result.settings
        if "total_steps" in settings:  # With it, our learning rate would decay unasked.
            settings.setdefault("lr", _RLLIB_DEFAULT_LR)
            settings.setdefault("final_lr", settings["lr"])
        self._copy("value_coef", "vf_loss_coeff", difference="the error is in normalised rewards")
        if self._remaining.get("use_kl_loss") is False:
            self._take("use_kl_loss")
            self._set("kl_coef", 0.0, "use_kl_loss")
        else:
            self._copy("kl_coef", "kl_coeff", difference="it stays fixed, where RLlib adapts it")

    def _convert_marwil(self) -> None:
        self._copy("minibatch_size", *_BATCH_SIZE_KEYS)
        if self._result.algorithm == "MARWIL":
            self._copy("beta", "beta")
        vf_coeff = self._take_number("vf_coeff")
        if vf_coeff is not None:
            difference = "RLlib halves the squared error"
            self._set("value_coef", vf_coeff.value / 2, vf_coeff.key, difference)

    def _convert_evaluation(self) -> None:
        unit = self._remaining.get("evaluation_duration_unit", "episodes")
        if unit == "episodes" and is_number(self._remaining.get("evaluation_duration")):
            self._copy("eval_episodes", "evaluation_duration")

    def _explain_keys_without_equivalent(self) -> None:
        for keys, note in _NO_EQUIVALENT.items():
            for key in keys:
                if self._remaining.get(key) is not None:
                    self._result.different[key] = note
                    del self._remaining[key]

    def _copy(self, setting: str, *keys: str, difference: str = "") -> None:
        """Give our setting the value of the first of these keys that has one."""
        entry = self._take(*keys)
        if entry is not None:
            self._set(setting, entry.value, entry.key, difference)

    def _set(self, setting: str, value: Any, key: str, difference: str = "") -> None:
        """Set our setting, and account for RLlib's `key` with it."""
        value = plain(value)
        self._result.settings[setting] = value
        if difference:
            self._result.different[key] = f"{setting}={value!r}; {difference}"
        else:
            self._result.carried[key] = f"{setting}={value!r}"

    def _take(self, *keys: str) -> _ConfigEntry | None:
        """Take out the first of these keys that has a value. Older names beside it stay in."""
        key = next((key for key in keys if self._remaining.get(key) is not None), None)
        if key is None:
            return None
        value = self._remaining.pop(key)
        if isinstance(value, str):
            with suppress(ValueError):  # YAML 1.1 takes 1e-4 for text.
                value = float(value)
        entry = _ConfigEntry(key, value)
        if _is_search_space(value):
            raise _not_one_number(entry)
        return entry

    def _take_number(self, *keys: str) -> _ConfigEntry | None:
        entry = self._take(*keys)
        if entry is not None and not is_number(entry.value):
            raise _not_one_number(entry)
        return entry


def _is_search_space(value: Any) -> bool:
    """Tell whether this is a range of values for Tune to try."""
    is_grid = isinstance(value, Mapping) and "grid_search" in value
    return is_grid or "ray.tune.search" in type(value).__module__


def _not_one_number(entry: _ConfigEntry) -> SettingsError:
    return SettingsError(f"{entry.key} is {describe(entry.value)}. Give one number.")
