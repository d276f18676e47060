"""PPO's settings: one flat class, which also yields the command line's flags."""

import difflib
import math
import operator
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

from maskrl.errors import SettingsError
from maskrl.spec.arguments import as_order, is_number, whole_number

_LIMITS = {
    "at_least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "at_most": (operator.le, "at most"),
}


SELF_PLAY = {"activation": "relu", "lr": 2e-3, "entropy_coef": 0.1}
"""With the usual defaults, both sides of a board game soon settle on a few lines of play."""


def _setting(default: Any, text: str, **limits: float) -> Any:
    return field(default=default, metadata={"help": text, "limits": limits})


@dataclass(frozen=True)
class PPOSettings:
    # Collection
    num_envs: int | None = _setting(
        None,
        "Copies of the environment. Default: 16, or fewer if each has many agents.",
        at_least=1,
    )
    rollout_steps: int | None = _setting(
        None, "Steps of each copy between updates. Default: for 2,048 decisions in all.", at_least=1
    )
    on_empty_mask: Any = _setting(
        "error", 'For an empty mask on a live turn: "error", "allow_all" or a fallback action.'
    )
    binary_mask: Literal["pairs", "gymnasium", "may_be_on"] = _setting(
        "pairs", "How a mask for a MultiBinary action is written."
    )

    # Structured actions and memory
    autoregressive: bool | None = _setting(
        None, "Condition each part on those before it. Default: if there is a rule or joint mask."
    )
    decoder_size: int = _setting(
        128, "Width of the head for dependent parts and candidates.", at_least=1
    )
    order: Any = _setting(None, "The order in which parts are picked. Default: the space's.")
    joint_mask: bool | None = _setting(
        None, "Whether a 2 x 2 mask is a table of legal pairs, or a row for each part."
    )
    candidates: str | None = _setting(None, 'The features of candidates, such as "obs.jobs".')
    candidates_part: Any = _setting(None, "The part that picks a candidate, if several could.")
    memory: Literal["lstm"] | None = _setting(None, "Remember earlier steps of the episode.")
    memory_size: int = _setting(64, "The LSTM's width.", at_least=1)
    memory_steps: int = _setting(32, "The most steps that a gradient goes back.", at_least=1)

    # Several agents
    critic: Literal["own", "central", "state", "joined"] = _setting(
        "own", "What else a critic sees: env.state(), all observations, or the first that works."
    )
    self_play: bool = _setting(
        False, "Meet a pool of earlier policies too, with defaults for games."
    )
    pool_size: int = _setting(10, "The most earlier policies to keep.", at_least=1)
    pool_every: int = _setting(20_000, "Steps between additions to the pool.", at_least=1)
    pool_share: float = _setting(
        0.5, "The share of episodes that are played against the pool.", at_least=0, at_most=1
    )
    per_policy: Any = _setting(None, 'Settings that differ by policy: {"NAME": {"lr": 1e-4}}.')

    # Networks
    hidden: tuple[int, ...] | None = _setting(
        None, "Sizes of the hidden layers. Default: (64, 64), or none after an encoder.", at_least=1
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = _setting(
        "tanh", "Of the hidden layers. tanh and relu are the fastest."
    )
    share_encoder: bool = _setting(False, "Actor and critic share their encoder and hidden layers.")
    mask_as_input: bool | None = _setting(
        None, "Feed the networks a copy of the mask. Default: only if there are no other features."
    )
    normalize_obs: bool = _setting(True, "Standardise Box features by running statistics.")
    log_std: float = _setting(
        -0.5, "First log of a continuous part's spread, in half-widths of its range.", at_most=20
    )

    # The update
    lr: float = _setting(7e-4, "Adam's learning rate.", at_least=0)
    epochs: int = _setting(4, "Passes over each rollout.", at_least=1)
    minibatch_size: int = _setting(256, "The most decisions in one optimiser step.", at_least=1)
    gamma: float = _setting(0.99, "The discount for each step.", at_least=0, at_most=1)
    gae_lambda: float = _setting(0.95, "Lambda of the advantage estimate.", at_least=0, at_most=1)
    clip: float = _setting(0.2, "How far the probability ratio may leave 1 and gain.", above=0)
    value_clip: float | None = _setting(
        None, "How far a value may move in one update and gain, in normalised rewards.", above=0
    )
    value_coef: float = _setting(0.5, "Weight of the critic's squared error.", at_least=0)
    entropy_coef: float = _setting(0.02, "Weight of the entropy bonus.", at_least=0)
    kl_coef: float = _setting(1.0, "Weight of the KL from the policy that collected.", at_least=0)
    target_kl: float | None = _setting(
        None, "End an update once a minibatch's KL is over 1.5 times this.", above=0
    )
    max_grad_norm: float | None = _setting(0.5, "Clip the gradient's norm to this.", above=0)
    normalize_reward: bool = _setting(True, "Scale rewards by the size of discounted returns.")
    normalize_advantage: bool = _setting(True, "Standardise the advantages of each rollout.")

    # Schedules
    total_steps: int | None = _setting(
        None, "Steps over which schedules run, across calls. Without it, none does.", at_least=1
    )
    schedule: Literal["linear", "cosine", "constant"] = _setting(
        "linear", "The path from each first value to its final one."
    )
    final_lr: float | None = _setting(
        None, "lr at total_steps. Default: a tenth of lr.", at_least=0
    )
    final_clip: float | None = _setting(None, "clip at total_steps. Default: unchanged.", above=0)
    final_entropy_coef: float | None = _setting(
        None, "entropy_coef at total_steps. Default: unchanged.", at_least=0
    )

    # Evaluation on eval_env
    eval_every: int = _setting(20_000, "Steps between evaluations on eval_env.", at_least=1)
    eval_episodes: int | None = _setting(
        None, "Episodes in each evaluation. Default: 20, or 100 against an opponent.", at_least=1
    )
    eval_max_steps: int | None = _setting(None, "Cut evaluation episodes here.", at_least=1)
    best_metric: str = _setting("return", 'Picks the best policy: "return" or a custom metric.')
    best_mode: Literal["max", "min"] = _setting("max", "Whether more or less of it is better.")

    # Saving and speed
    save_seconds: float = _setting(30.0, "Seconds between checkpoints under out.", at_least=0)
    overwrite: bool = _setting(False, "Replace a run that out already holds.")
    fast: bool = _setting(True, "Use the CPU kernels. If off, the plain PyTorch path runs.")
    threads: int | None = _setting(
        None, "For matrix products. Default: 1, or PyTorch's for a heavy network.", at_least=1
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        object.__setattr__(self, "order", as_order(self.order))
        if self.per_policy is not None:
            tables = self.per_policy.values() if isinstance(self.per_policy, Mapping) else [None]
            if not all(isinstance(table, Mapping) for table in tables):
                raise SettingsError(
                    f'per_policy is {self.per_policy!r}. Give {{"NAME": {{"lr": 1e-4}}}}.'
                )
            for name in self.per_policy:
                self.of_policy(name)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "PPOSettings":
        names = [setting.name for setting in fields(cls)]
        for name in values:
            if name not in names:
                raise unknown_setting(name, names + ARGUMENTS)
        return cls(**{**(SELF_PLAY if values.get("self_play") is True else {}), **values})

    def of_policy(self, name: str) -> "PPOSettings":
        own = (self.per_policy or {}).get(name, {})
        for key in own.keys() & _OF_THE_RUN:
            raise SettingsError(f"{key} holds for the whole run. Take it out of per_policy.")
        return self.of({**vars(self), "per_policy": None, **own})

    def scheduled(self, steps: int) -> dict[str, float]:
        """`lr`, `clip` and `entropy_coef` after this many steps."""
        done = 0.0
        if self.total_steps is not None and self.schedule != "constant":
            done = min(steps / self.total_steps, 1.0)
        if self.schedule == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        ends = {
            "lr": (self.lr, self.lr / 10 if self.final_lr is None else self.final_lr),
            "clip": (self.clip, self.final_clip),
            "entropy_coef": (self.entropy_coef, self.final_entropy_coef),
        }
        return {
            name: first if last is None else first + done * (last - first)
            for name, (first, last) in ends.items()
        }


ARGUMENTS = [
    "env_config",
    "eval_env",
    "mask",
    "rule",
    "encoder",
    "device",
    "seed",
    "out",
    "callbacks",
    "progress",
    "policies",
    "frozen",
    "eval_opponent",
]

_OF_THE_RUN = {
    *("num_envs", "rollout_steps", "critic", "self_play", "pool_size", "pool_every", "pool_share"),
    *("per_policy", "eval_every", "eval_episodes", "eval_max_steps", "best_metric", "best_mode"),
    *("save_seconds", "overwrite", "fast", "threads"),
}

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
    "total_timesteps": "total_steps",
    "verbose": "progress",
    "policy_mapping_fn": "policies",
    "opponent": "eval_opponent",
    "central_critic": "critic",
}


def unknown_setting(name: str, known: list[str]) -> SettingsError:
    nearest = difflib.get_close_matches(str(name), known, n=1)
    if _OTHER_NAMES.get(name) in known:
        nearest = [_OTHER_NAMES[name]]
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The settings: {', '.join(known)}."
    if name == "train_batch_size":
        hint = "A batch is num_envs times rollout_steps; set those."
    return SettingsError(f"There is no setting {name!r}. {hint}")


def kind_of(setting: Field) -> Any:
    """The setting's type without `| None`."""
    members = get_args(setting.type)
    return members[0] if type(None) in members else setting.type


def _checked(setting: Field, value: Any) -> Any:
    name, kind, limits = setting.name, kind_of(setting), setting.metadata["limits"]
    if kind is Any or (value is None and kind is not setting.type):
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
