"""Converts an RLlib PPO or MARWIL config to our settings, with an account of each key."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from textwrap import fill
from typing import Any, NamedTuple

from maskrl.errors import SettingsError
from maskrl.interop.config_files import check_extent, read_config
from maskrl.interop.rllib.config_values import (
    flatten,
    is_search_space,
    only_experiment,
    rllib_class_of,
    set_by_user,
)
from maskrl.spec.spaces import describe, plain
from maskrl.validation import is_number, whole_number

_RLLIB_DEFAULT_LR = 5e-5
_RLLIB_DEFAULT_HIDDEN = (256, 256)
_ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu")
_DEFAULT_NUM_ENVS = 16
"""Our number of environment copies, for a config that sets neither workers nor copies."""

_SAME_MEANING = {
    "gamma": ("gamma",),
    "gae_lambda": ("lambda_", "lambda"),
    "share_encoder": ("vf_share_layers",),
    "seed": ("seed",),
    "env_config": ("env_config",),
}
"""Our settings that are copied as they are, each with RLlib's names for it, newest first."""
_SAME_MEANING_IN_PPO = {
    "epochs": ("num_epochs", "num_sgd_iter"),
    "clip": ("clip_param",),
}
_BATCH_SIZE_KEYS = (
    "train_batch_size_per_learner",
    "_train_batch_size_per_learner",
    "train_batch_size",
)
_OFF_POLICY_KEYS = {"n_step", "target_network_update_freq"}
"""Keys that only other algorithms have. Tune's params.json does not name its algorithm."""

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
        "Pass a network of your own as network=, which then has its own layers, whatever hidden is"
    ),
    ("model",): "RLlib's new stack ignores it. Set hidden= and activation= as in your module",
    ("_model_config", "model_config"): "it was saved as text. Set hidden= and activation= from it",
    ("use_attention",): 'there is no attention over time; memory="lstm" remembers',
    ("env",): "pass it as env: an id, a class or a factory",
    ("input_", "input"): "the logs are MARWIL's first argument",
    ("callbacks_class", "callbacks"): "port them to maskrl.Callback",
    ("_rl_module_spec", "rl_module_spec"): (
        'masks need no module, but one at the observation\'s end needs mask="tail". Only a lone '
        "module's model_config is read, and not from text; pass each policy's own in per_policy"
    ),
    ("policies", "policy_mapping_fn"): "pass the mapping as policies=",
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
    """The trainer that the settings are for: "PPO", "MARWIL" or "BC"."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for that trainer."""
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
    """Convert an RLlib config to settings for `PPO`, `MARWIL` or `BC`.

    The keys of both API stacks are read. Print the result to see what became of each.

    Args:
        config: A dict, an `AlgorithmConfig`, or a JSON or YAML file, also of one Tune experiment.
        algorithm: "PPO", "MARWIL" or "BC". Default: the config's class or its key `run`. Without
            either, MARWIL if it has `beta` or reads logs, and otherwise PPO.
    """
    if isinstance(config, str | PathLike):
        config = read_config(Path(config).expanduser())
    elif hasattr(config, "to_dict"):
        algorithm = algorithm or rllib_class_of(config).__name__.removesuffix("Config")
        config = set_by_user(config)
    if not isinstance(config, Mapping):
        raise SettingsError(
            f"The config is {describe(config)}. Give a dict, or a JSON or YAML file."
        )
    try:
        check_extent(config)
    except ValueError as error:
        raise SettingsError(f"Cannot read the config: {error}") from None
    values = flatten(only_experiment(config))

    off_policy_keys = sorted(values.keys() & _OFF_POLICY_KEYS)
    if off_policy_keys and algorithm is None and "run" not in values:
        raise SettingsError(
            f"The config has {off_policy_keys[0]}, so it is for an algorithm such as DQN or SAC, "
            "and only those of PPO, MARWIL and BC are converted. To convert it anyway, name one "
            "with algorithm=."
        )
    has_logs = values.get("input_", values.get("input", "sampler")) != "sampler"
    implied_algorithm = "MARWIL" if "beta" in values or has_logs else "PPO"
    config_algorithm = values.pop("run", implied_algorithm)
    if algorithm is None and is_search_space(config_algorithm):
        raise SettingsError("The config's run is a search space. Name one with algorithm=.")
    algorithm = str(algorithm or config_algorithm).upper()
    if algorithm not in ("PPO", "MARWIL", "BC"):
        raise SettingsError(
            f"The config is for {algorithm}, and only those of PPO, MARWIL and BC are converted."
        )
    return _ConfigConverter(values, algorithm).convert()


class _ConfigEntry(NamedTuple):
    """A key of the RLlib config and its value."""

    key: str
    value: Any


class _ConfigConverter:
    """One conversion of a flattened config. It takes each key that it knows out of the config."""

    def __init__(self, values: dict[str, Any], algorithm: str) -> None:
        self._remaining = values
        self._result = ConvertedConfig(algorithm)
        self._learners: _ConfigEntry | None = None

    def convert(self) -> ConvertedConfig:
        is_ppo = self._result.algorithm == "PPO"
        self._set_searches_aside()
        self._learners = self._take_number("num_learners", "num_learner_workers")
        same_meaning = _SAME_MEANING | _SAME_MEANING_IN_PPO if is_ppo else _SAME_MEANING
        for setting, keys in same_meaning.items():
            self._copy(setting, *keys)
        self._convert_use_gae()
        self._convert_schedules(
            {"lr": "lr"} | ({"entropy_coef": "entropy_coeff"} if is_ppo else {})
        )
        self._convert_network()
        self._convert_grad_clip()
        if is_ppo:
            self._convert_ppo_batches()
            self._convert_ppo_loss()
        else:
            self._convert_marwil()
        self._convert_evaluation()
        self._explain_keys_without_equivalent()
        self._result.left_out = list(map(str, self._remaining))
        if self._learners is not None and self._learners.key not in self._result.carried:
            self._result.left_out.append(self._learners.key)
        return self._result

    def _set_searches_aside(self) -> None:
        """Report each key for which Tune tries several values, and convert the rest without it."""
        for key in [key for key, value in self._remaining.items() if is_search_space(value)]:
            del self._remaining[key]
            self._result.different[key] = (
                "it holds a Tune search space, and is not carried. Set one value to convert it"
            )

    def _convert_use_gae(self) -> None:
        """Convert use_gae=False, under which RLlib's advantages are those of a lambda of 1."""
        if self._result.algorithm != "PPO" or self._remaining.get("use_gae") is not False:
            return
        del self._remaining["use_gae"]
        self._set("gae_lambda", 1.0, "use_gae")
        for key in self._result.carried.keys() & _SAME_MEANING["gae_lambda"]:
            del self._result.carried[key]
            self._result.different[key] = "it has no effect without use_gae"

    def _convert_schedules(self, names: dict[str, str]) -> None:
        """Convert RLlib's keys, by our setting, that may be schedules. Ours all end together."""
        entries = {setting: self._take(f"{name}_schedule", name) for setting, name in names.items()}
        schedules = {}
        for setting, entry in entries.items():
            if entry is not None and isinstance(entry.value, list | tuple):
                schedules[setting] = entry.key, _schedule_points(entry)
            elif entry is not None:
                self._set(setting, entry.value, entry.key)
        if not schedules:
            return

        ends = {setting: max(int(points[-1][0]), 1) for setting, (_, points) in schedules.items()}
        settings = self._result.settings
        total_steps = settings["total_steps"] = max(ends.values())
        for setting, (key, points) in schedules.items():
            _, first_value = points[0]
            _, last_value = points[-1]
            settings[f"final_{setting}"] = last_value
            difference = f"it goes straight to {last_value} at step {total_steps}"
            if ends[setting] != total_steps:
                difference += f" and not {ends[setting]}, since schedules here share the last end"
            if len(points) > 2:
                difference += ", without the points between"
            self._set(setting, first_value, key, difference)
        if "lr" not in schedules:  # With total_steps, our learning rate would decay unasked.
            if "lr" not in settings:
                self._set("lr", _RLLIB_DEFAULT_LR, "lr", "RLlib's default, held still")
            settings["final_lr"] = settings["lr"]

    def _convert_hidden_layers(self) -> None:
        """Join the layers of RLlib's encoder and those after it, which are all `hidden` here."""
        encoder = self._take_sizes("fcnet_hiddens")
        head = self._take_sizes("head_fcnet_hiddens", "post_fcnet_hiddens")
        if head is None or not head.value:
            if encoder is not None:
                self._set("hidden", encoder.value, encoder.key)
            if head is not None:
                self._result.carried[head.key] = "no further layers"
            return
        hidden = [*(_RLLIB_DEFAULT_HIDDEN if encoder is None else encoder.value), *head.value]
        if encoder is not None:
            self._set("hidden", hidden, encoder.key)
        before = "fcnet_hiddens" if encoder else "RLlib's default fcnet_hiddens"
        self._set("hidden", hidden, head.key, f"they follow {before}, with the same activation")

    def _convert_network(self) -> None:
        self._convert_hidden_layers()
        entry = self._take("fcnet_activation")
        if entry is not None:
            activation = str(entry.value).lower().replace("swish", "silu")
            if activation in _ACTIVATIONS:
                self._set("activation", activation, entry.key)
            else:
                self._result.different[entry.key] = f"choose among {', '.join(_ACTIVATIONS)}"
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
            cores = os.cpu_count() or 1
            caution = f"this machine has {cores} cores, so lower it or pass cluster="
            self._set(
                "workers", workers.value, workers.key, caution if workers.value > cores else ""
            )
        if per_worker is not None:
            num_envs *= int(per_worker.value or 1)
            self._set("num_envs", num_envs, per_worker.key, "that is the total over all workers")

        self._convert_minibatch("minibatch_size", "sgd_minibatch_size")

        batch = self._take(*_BATCH_SIZE_KEYS)
        unit = self._take("count_steps_by")
        counts_agents = unit is not None and unit.value == "agent_steps"
        if unit is not None and counts_agents:
            self._result.different[unit.key] = (
                "rollout_steps counts an environment's steps, so divide it by the number of agents "
                "that act in a step"
            )
        elif unit is not None:
            self._result.carried[unit.key] = "rollout_steps counts an environment's steps"
        if batch is None:
            return
        batch_size = whole_number(batch.key, batch.value, 1)
        if batch.key.endswith("per_learner"):
            batch_size *= self._learner_count(batch.key)
        self._result.settings["num_envs"] = num_envs
        difference = "it counted agents' steps: see count_steps_by" if counts_agents else ""
        self._set("rollout_steps", math.ceil(batch_size / num_envs), batch.key, difference)
        if not counts_agents:
            self._result.carried[batch.key] += f", for each of {num_envs} copies"

    def _convert_minibatch(self, *keys: str) -> None:
        """Convert the rows of one optimiser step, which RLlib may count for each learner."""
        entry = self._take(*keys)
        if entry is None:
            return
        size = whole_number(entry.key, entry.value, 1)
        if entry.key != "train_batch_size":
            size *= self._learner_count(entry.key)
        self._set("minibatch_size", size, entry.key)

    def _learner_count(self, key: str) -> int:
        """Return the number of learners, and account for it as multiplying `key`."""
        if self._learners is None:
            return 1
        count = max(int(self._learners.value), 1)
        note = self._result.carried.get(self._learners.key)
        self._result.carried[self._learners.key] = (
            f"{note} and {key}" if note else f"one learner takes {count} times {key}"
        )
        return count

    def _convert_ppo_loss(self) -> None:
        self._copy("value_coef", "vf_loss_coeff", difference="the error is in normalised rewards")
        if self._remaining.get("use_kl_loss") is False:
            self._take("use_kl_loss")
            self._set("kl_coef", 0.0, "use_kl_loss")
        else:
            self._copy("kl_coef", "kl_coeff", difference="it stays fixed, where RLlib adapts it")

    def _convert_marwil(self) -> None:
        self._convert_minibatch("minibatch_size", *_BATCH_SIZE_KEYS)
        self._convert_action_units()
        if self._result.algorithm == "MARWIL":
            self._copy("beta", "beta")
        vf_coeff = self._take_number("vf_coeff")
        if vf_coeff is not None:
            difference = "RLlib halves the squared error"
            self._set("value_coef", vf_coeff.value / 2, vf_coeff.key, difference)

    def _convert_action_units(self) -> None:
        """Say in which units the logs have Box actions. RLlib rescales only if it normalises."""
        entry = self._take("actions_in_input_normalized")
        if entry is not None:
            is_rescaled = self._remaining.get("normalize_actions") is not False
            difference = (
                "" if is_rescaled else "normalize_actions is off, so RLlib rescales nothing"
            )
            self._set(
                "normalized_actions", bool(entry.value) and is_rescaled, entry.key, difference
            )

    def _convert_evaluation(self) -> None:
        unit = self._remaining.get("evaluation_duration_unit", "episodes")
        if unit == "episodes" and is_number(self._remaining.get("evaluation_duration")):
            self._copy("eval_episodes", "evaluation_duration")

    def _explain_keys_without_equivalent(self) -> None:
        for keys, note in _NO_EQUIVALENT.items():
            for key in keys:
                if self._remaining.get(key) not in (None, "sampler"):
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
        return _ConfigEntry(key, value)

    def _take_sizes(self, *keys: str) -> _ConfigEntry | None:
        entry = self._take(*keys)
        if entry is not None and not isinstance(plain(entry.value), list):
            raise SettingsError(f"{entry.key} is {describe(entry.value)}. Give a list of sizes.")
        return entry and _ConfigEntry(entry.key, plain(entry.value))

    def _take_number(self, *keys: str) -> _ConfigEntry | None:
        entry = self._take(*keys)
        if entry is not None and not is_number(entry.value):
            raise SettingsError(f"{entry.key} is {describe(entry.value)}. Give one number.")
        return entry


def _schedule_points(entry: _ConfigEntry) -> list[tuple[float, float]]:
    """Return a schedule's pairs of step and value. YAML 1.1 may have left numbers as text."""
    with suppress(TypeError, ValueError):
        points = [(float(step), float(value)) for step, value in entry.value]
        if points and all(math.isfinite(step) for step, _ in points):
            return points
    raise SettingsError(
        f"{entry.key} is {entry.value!r}. Give a number, or pairs of step and value."
    )
