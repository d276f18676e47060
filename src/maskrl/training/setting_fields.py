"""A setting's help, limits and checks, and the hint for a name that is no setting."""

import difflib
import operator
from dataclasses import Field, field
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

from maskrl.errors import SettingsError
from maskrl.validation import is_number, whole_number

_LIMITS = {
    "at_least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "at_most": (operator.le, "at most"),
}

ARGUMENTS = [
    "env_config",
    "eval_env",
    "mask",
    "rule",
    "encoder",
    "network",
    "device",
    "seed",
    "out",
    "callbacks",
    "progress",
    "policies",
    "frozen",
    "pool_players",
    "eval_opponent",
    "init",
    "workers",
    "learners",
    "cluster",
    "columns",
    "skip_bad",
    "normalized_actions",
]
"""The trainers' keywords that are no settings. A misspelt name may have meant one of these."""

# What Stable-Baselines3 and RLlib call our settings.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "n_envs": "num_envs",
    "n_steps": "rollout_steps",
    "rollout_fragment_length": "rollout_steps",
    "batch_size": "minibatch_size",
    "sgd_minibatch_size": "minibatch_size",
    "n_epochs": "epochs",
    "num_sgd_iter": "epochs",
    "lambda": "gae_lambda",
    "lambda_": "gae_lambda",
    "clip_range": "clip",
    "clip_param": "clip",
    "clip_range_vf": "value_clip",
    "vf_clip_param": "value_clip",
    "ent_coef": "entropy_coef",
    "vf_coef": "value_coef",
    "vf_loss_coeff": "value_coef",
    "grad_clip": "max_grad_norm",
    "net_arch": "hidden",
    "fcnet_hiddens": "hidden",
    "model": "network",
    "custom_model": "network",
    "total_timesteps": "total_steps",
    "num_workers": "workers",
    "num_env_runners": "workers",
    "num_learners": "learners",
    "verbose": "progress",
    "policy_mapping_fn": "policies",
    "opponent": "eval_opponent",
    "central_critic": "critic",
}

# Settings that a user may well give to an algorithm which lacks them, and those that have them.
_ONLY_IN = {
    "alpha": "CQL",
    "beta": "MARWIL",
    "critic": "PPO",
    "equilibrium": "PPO",
    "limits": "PPO",
    "self_play": "PPO and DQN",
    "simulations": "AlphaZero",
}


def setting(
    default: Any,
    text: str,
    *,
    fixed_on_resume: bool = False,
    whole_run: bool = False,
    teams_only: bool = False,
    saved_if_set: bool = False,
    **limits: float,
) -> Any:
    """Declare a field of a settings class.

    Args:
        text: Its line of help, in `--help` and in the manual.
        fixed_on_resume: The weights depend on it, so it cannot change when a run is resumed.
        whole_run: It cannot differ between a team's policies.
        teams_only: It is refused with one agent.
        saved_if_set: A run's first formats lack it or its default, so that default is not saved.
        **limits: Any of `at_least`, `above` and `at_most`.
    """
    traits = {"fixed_on_resume": fixed_on_resume, "whole_run": whole_run, "teams_only": teams_only}
    metadata = {"help": text, "limits": limits, "saved_if_set": saved_if_set, **traits}
    return field(default=default, metadata=metadata)


def unknown_setting(name: str, known: list[str]) -> SettingsError:
    if name in known:
        return SettingsError(f"{name} does not apply here. Leave it out.")
    nearest = difflib.get_close_matches(str(name), known, n=1)
    if name in _ONLY_IN:
        hint = f"It is for {_ONLY_IN[name]}. docs/algorithms.md says what works with what."
    elif name == "train_batch_size":
        hint = "A batch is num_envs times rollout_steps; set those."
    elif name == "config":
        hint = (
            "For an RLlib config, pass **maskrl.from_rllib_config(config).settings. What is for "
            "the environment goes in env_config=."
        )
    elif name in ("steps", "epochs"):
        hint = f"Pass it to learn({name}=...)."
    elif _OTHER_NAMES.get(name) in known:
        hint = f"Did you mean {_OTHER_NAMES[name]!r}?"
    elif nearest:
        hint = f"Did you mean {nearest[0]!r}?"
    else:
        nearest = difflib.get_close_matches(str(name), known, n=3, cutoff=0)
        hint = f"The nearest are {', '.join(nearest)}. docs/settings.md and --help list all."
    return SettingsError(f"There is no setting {name!r}. {hint}")


def kind_of(setting: Field) -> Any:
    """Return the setting's type without `| None`."""
    members = get_args(setting.type)
    return members[0] if type(None) in members else setting.type


def checked(setting: Field, value: Any) -> Any:
    """Return the value as the setting's own type, or raise what is wrong with it."""
    name = setting.name
    kind = kind_of(setting)
    limits = setting.metadata["limits"]
    is_optional = kind is not setting.type
    if kind is Any or (value is None and is_optional):
        return value
    if kind is int:
        return whole_number(name, value, limits["at_least"])

    if get_origin(kind) is tuple:
        if isinstance(value, list | tuple) and all(isinstance(x, Integral) for x in value):
            return tuple(whole_number(f"A size in {name}", x, limits["at_least"]) for x in value)
        wanted = "a list of layer sizes, such as (128, 128)"
    elif get_origin(kind) is Literal:
        if isinstance(value, str) and value in get_args(kind):
            return value
        wanted = f"one of {', '.join(map(repr, get_args(kind)))}"
    elif kind is float:
        if is_number(value) and all(_LIMITS[key][0](value, x) for key, x in limits.items()):
            return float(value)
        wanted = "a number " + " and ".join(f"{_LIMITS[key][1]} {x}" for key, x in limits.items())
    elif isinstance(value, kind):
        return value
    else:
        wanted = "True or False" if kind is bool else "a string"
    raise SettingsError(f"{name} is {value!r}. Give {wanted}.")
