"""The settings that algorithms share: flat classes, which also yield the command line's flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from maskrl.envs.make import DEFAULT_ENVS, DEFAULT_ROLLOUT
from maskrl.envs.step_values import Duration, StepValue
from maskrl.errors import SettingsError
from maskrl.spec.spaces import plain
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import checked_declarations
from maskrl.training.setting_fields import ARGUMENTS, checked, setting, unknown_setting
from maskrl.validation import as_order, is_number

if TYPE_CHECKING:  # `maskrl --help` reads the settings, and must not wait for PyTorch.
    from maskrl.networks.architecture import Architecture
    from maskrl.rollout.collector import SearchConfig


@dataclass(frozen=True)
class Settings:
    """The settings of every trainer."""

    # Masks
    on_empty_mask: Any = setting(
        "error",
        'What to do if no action is legal during an episode: "error", "allow_all" or a fallback '
        "action.",
    )
    binary_mask: Literal["pairs", "gymnasium", "may_be_on"] = setting(
        "pairs",
        "Mask format for a MultiBinary action: (off, on) pairs, or one entry per bit.",
        fixed_on_resume=True,
    )

    # Structured actions and memory
    autoregressive: bool | None = setting(
        None,
        "Condition each action part on the earlier parts. Default: on with a rule, joint mask or "
        "candidates.",
        fixed_on_resume=True,
    )
    decoder_size: int | None = setting(
        None,
        "Width of the head for autoregressive parts and candidates. Default: 128, or 64 with "
        "attention.",
        at_least=1,
        fixed_on_resume=True,
        saved_if_set=True,
    )
    order: Any = setting(
        None,
        "Order in which action parts are sampled. Default: the action space's.",
        fixed_on_resume=True,
    )
    joint_mask: bool | None = setting(
        None,
        "Read an ambiguous mask as a table of legal combinations (on), or as one row per action "
        "part (off).",
        fixed_on_resume=True,
    )
    memory: Literal["lstm"] | None = setting(
        None,
        'Recurrent layer for the actor and critic: "lstm". Default: none.',
        fixed_on_resume=True,
    )
    memory_size: int = setting(
        64, "Size of the LSTM's hidden state.", at_least=1, fixed_on_resume=True
    )
    memory_steps: int = setting(32, "Maximum steps of backpropagation through time.", at_least=1)

    # Sets
    candidates: Any = setting(
        None,
        'The set whose rows the action picks from: "obs.jobs", or by action part {"job": '
        '"obs.jobs"}.',
        fixed_on_resume=True,
    )
    candidates_part: Any = setting(
        None, "The action part that picks from candidates, if several could.", fixed_on_resume=True
    )
    entities: Any = setting(
        None,
        'Padded Boxes to read as sets, each with the key that flags its existing rows, or "all": '
        '{"obs.cities": "obs.present"}.',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    extra_actions: Any = setting(
        None,
        'Number of final action values, such as "wait", that pick no row of a Sequence or Graph: '
        '1, or by part {"job": 1}.',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    coordinates: Any = setting(
        None,
        'The features of each set that are a position: {"obs.jobs": [0, 1]}.',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    attention_size: int = setting(
        32,
        "Width of the attention layers over sets, a multiple of 32.",
        at_least=32,
        fixed_on_resume=True,
        saved_if_set=True,
    )
    attention_layers: int = setting(
        3,
        "Number of attention layers over sets.",
        at_least=0,
        fixed_on_resume=True,
        saved_if_set=True,
    )

    # Networks
    ignore: Any = setting(
        None,
        'Observation keys that the networks do not read: ["obs.edge_index"].',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    hidden: tuple[int, ...] | None = setting(
        None,
        "Sizes of the hidden layers. Default: (64, 64), or none after a custom encoder.",
        at_least=1,
        fixed_on_resume=True,
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "tanh",
        "Activation of the hidden layers. tanh and relu are the fastest.",
        fixed_on_resume=True,
    )
    board_blocks: int = setting(
        0,
        "Residual convolutional blocks over a board, before the hidden layers.",
        at_least=0,
        fixed_on_resume=True,
        saved_if_set=True,
    )
    board_channels: int = setting(
        32,
        "Channels in each of the board_blocks.",
        at_least=1,
        fixed_on_resume=True,
        saved_if_set=True,
    )
    share_encoder: bool | None = setting(
        None,
        "Share the encoder and hidden layers between actor and critic. Default: on with attention "
        "or board_blocks.",
        fixed_on_resume=True,
        saved_if_set=True,
    )
    mask_as_input: bool | None = setting(
        None,
        "Feed the mask to the networks. Default: on if there are no other features, for sets that "
        "the action picks from, and for small masks in Q-learning.",
        fixed_on_resume=True,
    )
    normalize_obs: bool = setting(
        True,
        "Standardise Box observations by their running mean and variance.",
        fixed_on_resume=True,
    )
    per_policy: Any = setting(
        None,
        'Settings to override by policy name: {"NAME": {"lr": 1e-4}}.',
        whole_run=True,
        teams_only=True,
    )

    # The optimiser
    lr: float = setting(7e-4, "Adam's learning rate.", at_least=0)
    gamma: float = setting(
        0.99,
        "Discount factor per step, or per unit of time if duration is set.",
        at_least=0,
        at_most=1,
    )
    duration: str | None = setting(
        None,
        'Where to read the time that a step took: "info.KEY", "obs.KEY" or a log column.',
        whole_run=True,
        saved_if_set=True,
    )
    value_coef: float = setting(0.5, "Weight of the critic's squared error.", at_least=0)
    max_grad_norm: float | None = setting(0.5, "Maximum gradient norm, for clipping.", above=0)

    # Schedules
    total_steps: int | None = setting(
        None,
        "Length of the schedules in steps, across calls of learn. Default: no schedules.",
        at_least=1,
    )
    schedule: Literal["linear", "cosine", "constant"] = setting(
        "linear", "Shape of the schedules from initial to final values."
    )
    final_lr: float | None = setting(
        None, "Learning rate at total_steps. Default: a tenth of lr.", at_least=0
    )

    # Evaluation on eval_env
    eval_every: int = setting(
        20_000, "Steps between evaluations on eval_env.", at_least=1, whole_run=True
    )
    eval_episodes: int | None = setting(
        None,
        "Episodes per evaluation. Default: 20, or 100 against an opponent.",
        at_least=1,
        whole_run=True,
    )
    eval_max_steps: int | None = setting(
        None, "Truncate evaluation episodes after this many steps.", at_least=1, whole_run=True
    )
    best_metric: str = setting(
        "return",
        'Evaluation metric that selects the best policy: "return" or a custom metric.',
        whole_run=True,
    )
    best_mode: Literal["max", "min"] = setting(
        "max", "Whether to maximise or minimise best_metric.", whole_run=True
    )

    # Saving and speed
    save_seconds: float = setting(
        30.0, "Seconds between checkpoints in the out folder.", at_least=0, whole_run=True
    )
    tensorboard: bool = setting(
        False, "Also write TensorBoard logs to out/tensorboard.", whole_run=True
    )
    overwrite: bool = setting(False, "Replace an existing run in the out folder.", whole_run=True)
    fast: bool = setting(
        True, "Use the compiled CPU kernels. If off, use plain PyTorch.", whole_run=True
    )
    threads: int | None = setting(
        None,
        "CPU threads per learner. Default: PyTorch's count for a large or convolutional network, "
        "otherwise up to 2. Several learners divide that count, or take 1 each on a cluster.",
        at_least=1,
        whole_run=True,
    )
    learner_timeout: float = setting(
        120.0,
        "Seconds to wait for another learner's shard of a minibatch, or for a cluster when "
        "training on logs. Not saved with the run.",
        above=0,
        at_most=86_400,
        whole_run=True,
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))
        object.__setattr__(self, "order", as_order(self.order))
        for name, value in checked_declarations(vars(self)).items():
            object.__setattr__(self, name, value)
        if self.attention_size % 32:
            raise SettingsError(f"attention_size is {self.attention_size}. Give a multiple of 32.")
        if self.per_policy is not None:
            self._check_per_policy()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Make settings from a user's keywords."""
        names = [field.name for field in fields(cls)]
        for name in values:
            if name not in names:
                raise unknown_setting(name, names + ARGUMENTS)
        return cls(**values)

    @classmethod
    def names_with(cls, trait: Literal["fixed_on_resume", "whole_run", "teams_only"]) -> list[str]:
        """List the settings that `setting` has declared to be so."""
        return [field.name for field in fields(cls) if field.metadata[trait]]

    def to_json(self) -> dict[str, Any]:
        """Return the settings that a run saves, in the oldest form that holds them."""
        values = plain(vars(self))
        del values["overwrite"]
        del values["learner_timeout"]
        for field in fields(self):
            if field.metadata["saved_if_set"] and values[field.name] == field.default:
                del values[field.name]
        return values

    def for_policy(self, name: str) -> Self:
        """Return one policy's settings, with its entry of `per_policy` applied."""
        changes = (self.per_policy or {}).get(name, {})
        for key in self.names_with("whole_run"):
            if key in changes:
                raise SettingsError(f"{key} holds for the whole run. Take it out of per_policy.")
        return self.from_dict({**vars(self), "per_policy": None, **changes})

    def scheduled(self, steps: int) -> dict[str, float]:
        """Return the values that follow a schedule, as they are after this many steps."""
        done = 0.0
        if self.total_steps is not None and self.schedule != "constant":
            done = min(steps / self.total_steps, 1.0)
        if self.schedule == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return {
            name: first if last is None else first + done * (last - first)
            for name, (first, last) in self._schedule_ends().items()
        }

    @property
    def default_hidden(self) -> tuple[int, ...]:
        return 64, 64

    @property
    def initial_log_std(self) -> float:
        return 0.0

    @property
    def learns_q_values(self) -> bool:
        """Whether logits are advantages, so that greedy is the likeliest single option."""
        return False

    @property
    def is_for_sampling(self) -> bool:
        """Whether the result is meant to be sampled, and not played greedily."""
        return False

    def check_policy(self, spec: PolicySpec, architecture: "Architecture") -> None:
        """Refuse a policy that the algorithm cannot train."""

    def _schedule_ends(self) -> dict[str, tuple[float, float | None]]:
        """Return the first and the final value of each setting that can follow a schedule."""
        return {"lr": (self.lr, self.lr / 10 if self.final_lr is None else self.final_lr)}

    def _check_per_policy(self) -> None:
        is_mapping = isinstance(self.per_policy, Mapping)
        if not (is_mapping and all(isinstance(x, Mapping) for x in self.per_policy.values())):
            raise SettingsError(
                f'per_policy is {self.per_policy!r}. Give {{"NAME": {{"lr": 1e-4}}}}.'
            )
        for name in self.per_policy:
            self.for_policy(name)


@dataclass(frozen=True)
class OnlineSettings(Settings):
    """The settings of every trainer that learns in an environment."""

    # Collection
    num_envs: int | None = setting(
        None,
        "Number of environment copies. Default: 16, or fewer if each has many agents.",
        at_least=1,
        whole_run=True,
    )
    rollout_steps: int | None = setting(
        None,
        "Steps per environment copy between updates. Default: enough for 2,048 agent steps in "
        "total.",
        at_least=1,
        whole_run=True,
    )

    limits: Any = setting(
        None,
        'Upper bounds on mean costs per episode, under the greedy policy: {"info.late": 3}.',
        whole_run=True,
        saved_if_set=True,
    )

    # Self-play
    self_play: bool = setting(
        False,
        "Also play against a pool of earlier policies. PPO then defaults to relu, hidden (128, "
        "128), lr 0.002 and entropy_coef 0.1.",
        whole_run=True,
        teams_only=True,
    )
    pool_size: int = setting(
        10, "Maximum number of earlier policies in the opponent pool.", at_least=1, whole_run=True
    )
    pool_every: int = setting(
        20_000, "Steps between additions to the opponent pool.", at_least=1, whole_run=True
    )
    pool_share: float = setting(
        0.5,
        "Fraction of episodes played against the opponent pool.",
        at_least=0,
        at_most=1,
        whole_run=True,
    )

    # Workers
    worker_timeout: float = setting(
        60.0,
        "Seconds that a worker may go without a step before an error is raised.",
        above=0,
        whole_run=True,
    )
    max_restarts: int = setting(
        10, "Maximum total number of lost workers to replace.", at_least=0, whole_run=True
    )
    cluster_timeout: float = setting(
        30.0,
        "Seconds to wait for a Ray cluster to answer, and to have free resources.",
        above=0,
        whole_run=True,
    )
    worker_resources: Any = setting(
        None, 'Ray resources that each worker reserves. Default: {"CPU": 1}.', whole_run=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "limits", _checked_limits(self.limits))
        if self.duration is not None:
            Duration(self.duration)
        needs = {} if self.worker_resources is None else self.worker_resources
        is_mapping = isinstance(needs, Mapping)
        if not (is_mapping and all(is_number(x) and x >= 0 for x in needs.values())):
            raise SettingsError(
                f'worker_resources is {needs!r}. Give amounts, such as {{"CPU": 2}}.'
            )

    @property
    def rollout_size(self) -> int:
        """The decisions of each policy in a rollout, unless `rollout_steps` says otherwise."""
        return DEFAULT_ROLLOUT

    @property
    def default_envs(self) -> int:
        """The copies of the environment, unless `num_envs` says otherwise."""
        return DEFAULT_ENVS

    @property
    def plays_itself(self) -> bool:
        """Whether agents are known to play against each other, before any episode shows it."""
        return self.self_play

    @property
    def search(self) -> "SearchConfig | None":
        """How to search for each action, if the algorithm collects that way."""
        return None

    @property
    def global_state(self) -> str | None:
        """The kind of `GlobalState` that the algorithm needs with each decision, if any."""
        return None


def _checked_limits(limits: Any) -> dict[str, float] | None:
    if limits is None:
        return None
    is_mapping = isinstance(limits, Mapping)
    if not (is_mapping and all(isinstance(k, str) and is_number(x) for k, x in limits.items())):
        raise SettingsError(
            f'limits is {limits!r}. Give a number for each place: {{"info.late": 3}}.'
        )
    return {StepValue(k, "limits").place: float(x) for k, x in sorted(limits.items())} or None


@dataclass(frozen=True)
class OfflineSettings(Settings):
    """The settings of every trainer that learns from a log."""

    validation: float | None = setting(
        None,
        "Fraction of episodes held out for validation. Default: 0.1 with 20 or more episodes, "
        "otherwise 0.",
        at_least=0,
        at_most=0.9,
        whole_run=True,
    )
    eval_every: int = setting(
        100_000,
        "Steps between evaluations, which run at the end of an epoch.",
        at_least=1,
        whole_run=True,
    )

    @property
    def reads_returns(self) -> bool:
        """Whether the discount matters to what the policy learns."""
        return True

    def check_log(self, has_rewards: bool) -> None:
        """Refuse a log that the algorithm cannot learn from with these settings."""
