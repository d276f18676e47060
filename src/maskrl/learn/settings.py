"""The trainers' settings: flat classes, which also yield the command line's flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from maskrl.errors import SettingsError
from maskrl.learn.setting_fields import checked, setting, unknown_setting
from maskrl.validation import as_order, is_number

SELF_PLAY = {"activation": "relu", "lr": 2e-3, "entropy_coef": 0.1}
"""With the usual defaults, both sides of a board game soon settle on a few lines of play."""
PLAIN = {"epochs": 8, "kl_coef": 1.5}
"""For one agent's new plain network, where passes cost little and get more out of each step.
They also take the policy further, so the penalty is stronger."""
FINE_TUNING = {"clip": 1.0}
"""With the usual defaults, a good action that a clone rarely takes gains too slowly.
Not for continuous parts, where a clone's narrow spread needs the shorter steps."""


@dataclass(frozen=True)
class Settings:
    """What PPO and MARWIL share."""

    # Masks
    on_empty_mask: Any = setting(
        "error", 'For an empty mask on a live turn: "error", "allow_all" or a fallback action.'
    )
    binary_mask: Literal["pairs", "gymnasium", "may_be_on"] = setting(
        "pairs", "How a mask for a MultiBinary action is written."
    )

    # Structured actions and memory
    autoregressive: bool | None = setting(
        None, "Condition each part on those before it. Default: if there is a rule or joint mask."
    )
    decoder_size: int = setting(
        128, "Width of the head for dependent parts and candidates.", at_least=1
    )
    order: Any = setting(None, "The order in which parts are picked. Default: the space's.")
    joint_mask: bool | None = setting(
        None, "Whether a 2 x 2 mask is a table of legal pairs, or a row for each part."
    )
    candidates: str | None = setting(None, 'The features of candidates, such as "obs.jobs".')
    candidates_part: Any = setting(None, "The part that picks a candidate, if several could.")
    memory: Literal["lstm"] | None = setting(None, "Remember earlier steps of the episode.")
    memory_size: int = setting(64, "The LSTM's width.", at_least=1)
    memory_steps: int = setting(32, "The most steps that a gradient goes back.", at_least=1)

    # Networks
    hidden: tuple[int, ...] | None = setting(
        None, "Sizes of the hidden layers. Default: (64, 64), or none after an encoder.", at_least=1
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "tanh", "Of the hidden layers. tanh and relu are the fastest."
    )
    share_encoder: bool = setting(False, "Actor and critic share their encoder and hidden layers.")
    mask_as_input: bool | None = setting(
        None, "Feed the networks a copy of the mask. Default: only if there are no other features."
    )
    normalize_obs: bool = setting(True, "Standardise Box features by running statistics.")
    per_policy: Any = setting(None, 'Settings that differ by policy: {"NAME": {"lr": 1e-4}}.')

    # The optimiser
    lr: float = setting(7e-4, "Adam's learning rate.", at_least=0)
    gamma: float = setting(0.99, "The discount for each step.", at_least=0, at_most=1)
    value_coef: float = setting(0.5, "Weight of the critic's squared error.", at_least=0)
    max_grad_norm: float | None = setting(0.5, "Clip the gradient's norm to this.", above=0)

    # Schedules
    total_steps: int | None = setting(
        None, "Steps over which schedules run, across calls. Without it, none does.", at_least=1
    )
    schedule: Literal["linear", "cosine", "constant"] = setting(
        "linear", "The path from each first value to its final one."
    )
    final_lr: float | None = setting(None, "lr at total_steps. Default: a tenth of lr.", at_least=0)

    # Evaluation on eval_env
    eval_every: int = setting(20_000, "Steps between evaluations on eval_env.", at_least=1)
    eval_episodes: int | None = setting(
        None, "Episodes in each evaluation. Default: 20, or 100 against an opponent.", at_least=1
    )
    eval_max_steps: int | None = setting(None, "Cut evaluation episodes here.", at_least=1)
    best_metric: str = setting("return", 'Picks the best policy: "return" or a custom metric.')
    best_mode: Literal["max", "min"] = setting("max", "Whether more or less of it is better.")

    # Saving and speed
    save_seconds: float = setting(30.0, "Seconds between checkpoints under out.", at_least=0)
    tensorboard: bool = setting(False, "Also log to out/tensorboard.")
    overwrite: bool = setting(False, "Replace a run that out already holds.")
    fast: bool = setting(True, "Use the CPU kernels. If off, the plain PyTorch path runs.")
    threads: int | None = setting(
        None,
        "For an update. Default: PyTorch's count for a heavy network, and else up to 2.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))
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
    def of(cls, values: Mapping[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in values:
            if name not in names:
                raise unknown_setting(name, names + ARGUMENTS)
        return cls(**{**(SELF_PLAY if values.get("self_play") is True else {}), **values})

    def of_policy(self, name: str) -> Self:
        own = (self.per_policy or {}).get(name, {})
        for key in own.keys() & _OF_THE_RUN:
            raise SettingsError(f"{key} holds for the whole run. Take it out of per_policy.")
        return self.of({**vars(self), "per_policy": None, **own})

    def scheduled(self, steps: int) -> dict[str, float]:
        """The values in force after this many steps."""
        done = 0.0
        if self.total_steps is not None and self.schedule != "constant":
            done = min(steps / self.total_steps, 1.0)
        if self.schedule == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return {
            name: first if last is None else first + done * (last - first)
            for name, (first, last) in self._ends().items()
        }

    @property
    def default_hidden(self) -> tuple[int, ...]:
        return 64, 64

    def _ends(self) -> dict[str, tuple[float, float | None]]:
        return {"lr": (self.lr, self.lr / 10 if self.final_lr is None else self.final_lr)}


@dataclass(frozen=True)
class PPOSettings(Settings):
    # Collection
    num_envs: int | None = setting(
        None,
        "Copies of the environment. Default: 16, or fewer if each has many agents.",
        at_least=1,
    )
    rollout_steps: int | None = setting(
        None, "Steps of each copy between updates. Default: for 2,048 decisions in all.", at_least=1
    )

    # Several agents
    critic: Literal["own", "central", "state", "joined"] = setting(
        "own",
        "What else a critic sees. state: env.state(). joined: all agents' observations. central: "
        "the first of these that works.",
    )
    self_play: bool = setting(
        False,
        "Meet a pool of earlier policies too, and default to relu, hidden (128, 128), lr 0.002 and "
        "entropy_coef 0.1.",
    )
    pool_size: int = setting(10, "The most earlier policies to keep.", at_least=1)
    pool_every: int = setting(20_000, "Steps between additions to the pool.", at_least=1)
    pool_share: float = setting(
        0.5, "The share of episodes that are played against the pool.", at_least=0, at_most=1
    )

    # The update
    epochs: int = setting(
        4,
        "Passes over each rollout. 8 for a lone agent's small MLP that starts untrained.",
        at_least=1,
    )
    minibatch_size: int = setting(256, "The most decisions in one optimiser step.", at_least=1)
    gae_lambda: float = setting(0.95, "Lambda of the advantage estimate.", at_least=0, at_most=1)
    clip: float = setting(
        0.2,
        "How far the probability ratio may leave 1 and gain. 1 with init, if all parts are "
        "discrete.",
        above=0,
    )
    value_clip: float | None = setting(
        None, "How far a value may move in one update and gain, in normalised rewards.", above=0
    )
    entropy_coef: float = setting(0.02, "Weight of the entropy bonus.", at_least=0)
    kl_coef: float = setting(
        1.0,
        "Weight of the KL from the policy that collected. 1.5 for a lone agent's small MLP that "
        "starts untrained.",
        at_least=0,
    )
    target_kl: float | None = setting(
        None, "End an update once a minibatch's KL is over 1.5 times this.", above=0
    )
    normalize_reward: bool = setting(True, "Scale rewards by the size of discounted returns.")
    normalize_advantage: bool = setting(True, "Standardise the advantages of each rollout.")
    log_std: float = setting(
        -0.5, "First log of a continuous part's spread, in half-widths of its range.", at_most=20
    )
    final_clip: float | None = setting(None, "clip at total_steps. Default: unchanged.", above=0)
    final_entropy_coef: float | None = setting(
        None, "entropy_coef at total_steps. Default: unchanged.", at_least=0
    )

    # Workers
    worker_timeout: float = setting(60.0, "Seconds that a worker may go without a step.", above=0)
    max_restarts: int = setting(10, "How many lost workers are replaced, in all.", at_least=0)
    cluster_timeout: float = setting(
        30.0, "Seconds to wait for a cluster's answer, and for room on it.", above=0
    )
    worker_resources: Any = setting(None, 'What each actor reserves. Default: {"CPU": 1}.')

    # Fine-tuning
    warmup_steps: int = setting(
        4096, "With init: steps in which only the critic learns.", at_least=0
    )
    init_kl_coef: float = setting(
        0.5, "With init: first weight of the KL from that policy.", at_least=0
    )
    init_kl_steps: int = setting(
        30_000, "With init: the step by which that weight has faded to 0.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        needs = {} if self.worker_resources is None else self.worker_resources
        if not isinstance(needs, Mapping) or not all(
            is_number(x) and x >= 0 for x in needs.values()
        ):
            raise SettingsError(
                f'worker_resources is {needs!r}. Give amounts, such as {{"CPU": 2}}.'
            )

    @property
    def default_hidden(self) -> tuple[int, ...]:
        return (128, 128) if self.self_play else super().default_hidden

    def _ends(self) -> dict[str, tuple[float, float | None]]:
        return super()._ends() | {
            "clip": (self.clip, self.final_clip),
            "entropy_coef": (self.entropy_coef, self.final_entropy_coef),
        }


@dataclass(frozen=True)
class MARWILSettings(Settings):
    # Learning from logs
    beta: float = setting(1.0, "How much more the better actions count. 0 is BC.", at_least=0)
    max_weight: float = setting(20.0, "The most that one action counts for.", at_least=1)
    advantage_norm_rate: float = setting(
        0.01, "How far each minibatch moves the mean squared advantage.", above=0, at_most=1
    )
    lr: float = setting(2e-3, "Adam's learning rate.", at_least=0)
    minibatch_size: int | None = setting(
        None, "Steps in one optimiser step. Default: 256, or fewer for a small log.", at_least=1
    )
    gae_lambda: float = setting(1.0, "Below 1, returns lean on the critic.", at_least=0, at_most=1)
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", at_least=0)
    label_smoothing: float = setting(
        0.04,
        "The share of choices swapped for a random legal one, so that PPO can explore.",
        at_least=0,
        at_most=1,
    )
    min_log_std: float = setting(
        -3.0, "The least log of a continuous part's spread, so that PPO can explore.", at_most=20
    )
    validation: float | None = setting(
        None,
        "The share of episodes to hold out. Default: a tenth, if there are 20.",
        at_least=0,
        at_most=0.9,
    )
    patience: int | None = setting(
        10, "Stop after this many epochs that are no better on those episodes.", at_least=1
    )
    eval_every: int = setting(100_000, "Steps between evaluations, at an epoch's end.", at_least=1)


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
    "init",
    "workers",
    "cluster",
    "columns",
    "skip_bad",
]

_OF_THE_RUN = {
    *("num_envs", "rollout_steps", "critic", "self_play", "pool_size", "pool_every", "pool_share"),
    *("per_policy", "eval_every", "eval_episodes", "eval_max_steps", "best_metric", "best_mode"),
    *("save_seconds", "tensorboard", "overwrite", "fast", "threads", "validation", "patience"),
    *("worker_timeout", "max_restarts", "cluster_timeout", "worker_resources"),
}
