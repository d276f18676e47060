"""An RLlib PPO or MARWIL config as our settings, with an account of each key."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from textwrap import fill
from typing import Any

from maskrl.errors import SettingsError
from maskrl.interop.config_files import read_config
from maskrl.spec.spaces import describe, plain
from maskrl.validation import is_number, whole_number

_SECTIONS = {
    *("config", "model", "model_config", "_model_config", "training", "env_runners", "rollouts"),
    *(
        "environment",
        "evaluation",
        "offline_data",
        "resources",
        "learners",
        "rl_module",
        "debugging",
    ),
}
_RLLIBS_LR = 5e-5
# Ours, then RLlib's names for it, newest first.
_SAME = {
    "gamma": "gamma",
    "gae_lambda": "lambda_ lambda",
    "hidden": "fcnet_hiddens",
    "share_encoder": "vf_share_layers",
    "seed": "seed",
    "env_config": "env_config",
}
_SAME_IN_PPO = {
    "epochs": "num_epochs num_sgd_iter",
    "minibatch_size": "minibatch_size sgd_minibatch_size",
    "clip": "clip_param",
}
_OTHERWISE = {
    "vf_clip_param": "RLlib caps the squared error. value_clip limits how far a value moves, and "
    "rewards are normalised here, so it stays off",
    "kl_target": "RLlib adapts its KL weight towards this. target_kl ends an update early, so it "
    "stays off",
    "batch_mode": "rollouts have a fixed length, and a cut episode bootstraps and goes on in the "
    "next",
    "observation_filter": "observations are standardised unless normalize_obs=False",
    "num_gpus num_gpus_per_learner": 'device="cuda" uses a GPU; small networks are faster without',
    "custom_model": "masks need no model. Pass a network of your own as encoder=",
    "env": "it is PPO's first argument: an id, a class or a factory",
    "input_ input": "the logs are MARWIL's first argument",
    "callbacks_class callbacks": "port them to maskrl.Callback",
    "_rl_module_spec rl_module_spec": "masks need no module. Only a lone module's model_config is "
    "read; pass each policy's own in per_policy",
    "multiagent policy_mapping_fn": "pass the mapping as policies=",
    "moving_average_sqd_adv_norm_start moving_average_sqd_adv_norm_update_rate": "the norm starts "
    "from the data, and moves at advantage_norm_rate",
}


@dataclass
class ConvertedConfig:
    """`maskrl.PPO(env, **settings)` or `maskrl.MARWIL(data, **settings)`, by `algorithm`.

    Every key of the config is in one of the other three. Printing it gives the account.
    """

    algorithm: str
    settings: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, str] = field(default_factory=dict)
    different: dict[str, str] = field(default_factory=dict)
    """What means something else here, and what was done about it."""
    left_out: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"For maskrl.{self.algorithm}. What the config does not set takes maskrl's default."
        ]
        for title, notes in [("Carried over", self.carried), ("Different here", self.different)]:
            lines += ["", f"{title}:", *(f"  {key}: {note}" for key, note in notes.items())] * bool(
                notes
            )
        listed = fill(", ".join(self.left_out), 100, initial_indent="  ", subsequent_indent="  ")
        return "\n".join(lines + ["", "Left out:", listed] * bool(self.left_out))


def from_rllib_config(config: Any, *, algorithm: str | None = None) -> ConvertedConfig:
    """Turn an RLlib config into settings. Old and new key names are both read.

    Args:
        config: A dict, an `AlgorithmConfig`, or a JSON or YAML file, also of one Tune experiment.
        algorithm: "PPO", "MARWIL" or "BC". Default: its `run`, else MARWIL given `beta` or logs.
    """
    if isinstance(config, str | PathLike):
        config = read_config(Path(config).expanduser())
    elif hasattr(config, "to_dict"):
        algorithm, config = (
            algorithm or type(config).__name__.removesuffix("Config"),
            config.to_dict(),
        )
    if not isinstance(config, Mapping):
        raise SettingsError(
            f"The config is {describe(config)}. Give a dict, or a JSON or YAML file."
        )
    experiments = [
        x for x in config.values() if isinstance(x, Mapping) and {"run", "config"} <= x.keys()
    ]
    if len(experiments) > 1:
        raise SettingsError(f"The config has the experiments {list(config)}. Give one of them.")
    keys = _flat(experiments[0] if experiments else config)
    has_logs = keys.get("input_", keys.get("input", "sampler")) != "sampler"
    named = keys.pop("run", "MARWIL" if "beta" in keys or has_logs else "PPO")
    if (algorithm := str(algorithm or named).upper()) not in ("PPO", "MARWIL", "BC"):
        raise SettingsError(f"The config is for {algorithm}, and only PPO, MARWIL and BC are here.")
    return _Conversion(keys, algorithm).result


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """RLlib marks a key that is not in use with -1. Sections win over the top level."""
    keys = {
        k: x for k, x in config.items() if k not in _SECTIONS and not (is_number(x) and x == -1)
    }
    for name in sorted(config.keys() & _SECTIONS, key=lambda x: "model_config" in x):
        section = config[name]
        keys |= _flat(section if isinstance(section, Mapping) else getattr(section, "__dict__", {}))
    spec = keys.get("_rl_module_spec", keys.get("rl_module_spec"))
    if (own := getattr(spec, "model_config", None)) is not None:
        keys |= _flat({"model_config": own})
    return keys


class _Conversion:
    def __init__(self, keys: dict[str, Any], algorithm: str) -> None:
        self._keys, self.result = keys, ConvertedConfig(algorithm)
        for ours, theirs in (_SAME | (_SAME_IN_PPO if algorithm == "PPO" else {})).items():
            self._carry(ours, *self._take(theirs))
        self._scheduled("lr")
        self._network()
        if algorithm == "PPO":
            self._batches()
            self._ppo_loss()
        else:
            self._carry(
                "minibatch_size",
                *self._take(
                    "train_batch_size_per_learner _train_batch_size_per_learner train_batch_size"
                ),
            )
            if algorithm == "MARWIL":
                self._carry("beta", *self._take("beta"))
            key, value = self._take("vf_coeff", number=True)
            self._carry("value_coef", key, key and value / 2, "RLlib halves the squared error")
        if self._keys.get("evaluation_duration_unit", "episodes") == "episodes" and is_number(
            self._keys.get("evaluation_duration")
        ):
            self._carry("eval_episodes", *self._take("evaluation_duration"))
        for theirs, note in _OTHERWISE.items():
            for key in theirs.split():
                if self._keys.get(key) is not None:
                    self.result.different[key] = note
                    del self._keys[key]
        self.result.left_out += self._keys

    def _take(self, names: str, number: bool = False) -> tuple[str, Any]:
        """The first of these keys that has a value, or "". Older names beside it stay left out."""
        key = next((name for name in names.split() if self._keys.get(name) is not None), "")
        value = self._keys.pop(key, None)
        if isinstance(value, str):
            with suppress(ValueError):  # YAML 1.1 takes 1e-4 for text.
                value = float(value)
        is_search = isinstance(value, Mapping) and "grid_search" in value
        if (
            is_search
            or (key and number and not is_number(value))
            or "ray.tune.search" in type(value).__module__
        ):
            raise SettingsError(f"{key} is {describe(value)}. Give one number.")
        return key, value

    def _carry(self, ours: str, key: str, value: Any, difference: str = "") -> None:
        if key:
            self.result.settings[ours] = plain(value)
            notes = self.result.different if difference else self.result.carried
            notes[key] = f"{ours}={plain(value)!r}" + f"; {difference}" * bool(difference)

    def _scheduled(self, theirs: str, ours: str = "lr") -> None:
        key, value = self._take(f"{theirs}_schedule {theirs}")
        if not isinstance(value, list | tuple):
            self._carry(ours, key, value)
            return
        if not value or any(not isinstance(x, list | tuple) or len(x) != 2 for x in value):
            raise SettingsError(f"{key} is {value!r}. Give a number, or pairs of step and value.")
        (_, first), (steps, last) = value[0], value[-1]
        total = self.result.settings.setdefault("total_steps", max(int(steps), 1))
        self.result.settings[f"final_{ours}"] = last
        dropped = ", without the points between" * (len(value) > 2)
        self._carry(ours, key, first, f"it goes straight to {last} at step {total}{dropped}")

    def _network(self) -> None:
        name = str(self._keys.get("fcnet_activation")).lower().replace("swish", "silu")
        if name in ("tanh", "relu", "elu", "gelu", "silu"):
            self._carry("activation", self._take("fcnet_activation")[0], name)
        if self._keys.get("use_lstm"):
            self._carry("memory", self._take("use_lstm")[0], "lstm")
            self._carry("memory_size", *self._take("lstm_cell_size"))
            self._carry("memory_steps", *self._take("max_seq_len"))
        if "grad_clip" in self._keys:
            by = self._take("grad_clip_by")
            self.result.carried |= {by[0]: "always the global norm"} if by[0] else {}
            difference = f"it bounds the global norm, not each {by[1]}" * (
                by[1] not in (None, "global_norm")
            )
            self._carry("max_grad_norm", "grad_clip", self._take("grad_clip")[1], difference)
            self._keys.pop("grad_clip", None)

    def _batches(self) -> None:
        workers_key, workers = self._take("num_env_runners num_rollout_workers num_workers", True)
        each_key, each = self._take("num_envs_per_env_runner num_envs_per_worker", True)
        copies = max(int(workers or 1), 1) * int(each or 1) if workers_key or each_key else 16
        self._carry("workers", workers_key, workers)
        self._carry("num_envs", each_key, copies, "that is the total over all workers")
        key, batch = self._take(
            "train_batch_size_per_learner _train_batch_size_per_learner train_batch_size"
        )
        if key:
            self.result.settings["num_envs"] = copies
            learners = self._keys.get("num_learners") if "per_learner" in key else 1
            steps = -(-whole_number(key, batch, 1) * int(learners or 1) // copies)
            self._carry("rollout_steps", key, steps)
            self.result.carried[key] += f", for each of {copies} copies"

    def _ppo_loss(self) -> None:
        self._scheduled("entropy_coeff", "entropy_coef")
        if "total_steps" in (settings := self.result.settings):  # Ours would decay unasked.
            settings.setdefault("final_lr", settings.setdefault("lr", _RLLIBS_LR))
        self._carry(
            "value_coef", *self._take("vf_loss_coeff"), "the error is in normalised rewards"
        )
        if self._keys.get("use_kl_loss") is False:
            self._carry("kl_coef", self._take("use_kl_loss")[0], 0.0)
        else:
            self._carry("kl_coef", *self._take("kl_coeff"), "it stays fixed, where RLlib adapts it")
