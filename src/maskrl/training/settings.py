"""The settings that algorithms share: flat classes, which also yield the command line's flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from maskrl.envs.step_values import Duration, StepValue
from maskrl.errors import SettingsError
from maskrl.spec.spaces import plain
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import checked_declarations
from maskrl.training.setting_fields import ARGUMENTS, checked, setting, unknown_setting
from maskrl.validation import as_order, is_number

if TYPE_CHECKING:  # `maskrl --help` reads the settings, and must not wait for PyTorch.
    from maskrl.networks.actor_critic import Architecture
    from maskrl.rollout.collector import SearchConfig


@dataclass(frozen=True)
class Settings:
    """The settings of every trainer."""

    # Masks
    on_empty_mask: Any = setting(
        "error", 'For an empty mask on a live turn: "error", "allow_all" or a fallback action.'
    )
    binary_mask: Literal["pairs", "gymnasium", "may_be_on"] = setting(
        "pairs", "How a mask for a MultiBinary action is written.", fixed_on_resume=True
    )

    # Structured actions and memory
    autoregressive: bool | None = setting(
        None,
        "Condition each part on those before it. Default: if there is a rule or joint mask.",
        fixed_on_resume=True,
    )
    decoder_size: int | None = setting(
        None,
        "Width of the head for dependent parts and candidates. Default: 128, or 64 with attention.",
        at_least=1,
        fixed_on_resume=True,
        saved_if_set=True,
    )
    order: Any = setting(
        None, "The order in which parts are picked. Default: the space's.", fixed_on_resume=True
    )
    joint_mask: bool | None = setting(
        None,
        "Whether a mask that could be either is a table of legal pairs, or a row for each part.",
        fixed_on_resume=True,
    )
    memory: Literal["lstm"] | None = setting(
        None, "Remember earlier steps of the episode.", fixed_on_resume=True
    )
    memory_size: int = setting(64, "The LSTM's width.", at_least=1, fixed_on_resume=True)
    memory_steps: int = setting(32, "The most steps that a gradient goes back.", at_least=1)

    # Sets
    candidates: Any = setting(
        None,
        'The set that the action picks from, "obs.jobs", or one by part: {"job": "obs.jobs"}.',
        fixed_on_resume=True,
    )
    candidates_part: Any = setting(
        None, "The part that picks from one set, if several could.", fixed_on_resume=True
    )
    entities: Any = setting(
        None,
        'Padded sets, each with the flags of its rows or "all": {"obs.cities": "obs.present"}.',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    extra_actions: Any = setting(
        None,
        "How many last values of a part that picks from a Sequence or Graph have no row: 1, or "
        '{"job": 1}.',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    coordinates: Any = setting(
        None,
        'The features of each set that are a place: {"obs.jobs": [0, 1]}.',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    attention_size: int = setting(
        32,
        "Width of attention over sets, a multiple of 32.",
        at_least=32,
        fixed_on_resume=True,
        saved_if_set=True,
    )
    attention_layers: int = setting(
        3, "Layers of attention over sets.", at_least=0, fixed_on_resume=True, saved_if_set=True
    )

    # Networks
    ignore: Any = setting(
        None,
        'Keys that the networks do not read: ["obs.edge_index"].',
        fixed_on_resume=True,
        saved_if_set=True,
    )
    hidden: tuple[int, ...] | None = setting(
        None,
        "Sizes of the hidden layers. Default: (64, 64), or none after an encoder.",
        at_least=1,
        fixed_on_resume=True,
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "tanh", "Of the hidden layers. tanh and relu are the fastest.", fixed_on_resume=True
    )
    board_blocks: int = setting(
        0,
        "Residual blocks of convolutions over a board, before the hidden layers.",
        at_least=0,
        fixed_on_resume=True,
        saved_if_set=True,
    )
    board_channels: int = setting(
        32, "The width of those.", at_least=1, fixed_on_resume=True, saved_if_set=True
    )
    share_encoder: bool | None = setting(
        None,
        "Actor and critic share their encoder and hidden layers. Default: only with attention.",
        fixed_on_resume=True,
        saved_if_set=True,
    )
    mask_as_input: bool | None = setting(
        None,
        "Feed the networks the mask. Default: if there are no other features, or as a flag on "
        "the rows that attention reads.",
        fixed_on_resume=True,
    )
    normalize_obs: bool = setting(
        True, "Standardise Box features by running statistics.", fixed_on_resume=True
    )
    per_policy: Any = setting(
        None,
        'Settings that differ by policy: {"NAME": {"lr": 1e-4}}.',
        whole_run=True,
        teams_only=True,
    )

    # The optimiser
    lr: float = setting(7e-4, "Adam's learning rate.", at_least=0)
    gamma: float = setting(
        0.99,
        "The discount for each step, or with duration for each unit of time.",
        at_least=0,
        at_most=1,
    )
    duration: str | None = setting(
        None,
        'How much time a step took: "info.KEY", "obs.KEY", or a column of the log.',
        whole_run=True,
        saved_if_set=True,
    )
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
    eval_every: int = setting(
        20_000, "Steps between evaluations on eval_env.", at_least=1, whole_run=True
    )
    eval_episodes: int | None = setting(
        None,
        "Episodes in each evaluation. Default: 20, or 100 against an opponent.",
        at_least=1,
        whole_run=True,
    )
    eval_max_steps: int | None = setting(
        None, "Cut evaluation episodes here.", at_least=1, whole_run=True
    )
    best_metric: str = setting(
        "return", 'Picks the best policy: "return" or a custom metric.', whole_run=True
    )
    best_mode: Literal["max", "min"] = setting(
        "max", "Whether more or less of it is better.", whole_run=True
    )

    # Saving and speed
    save_seconds: float = setting(
        30.0, "Seconds between checkpoints under out.", at_least=0, whole_run=True
    )
    tensorboard: bool = setting(False, "Also log to out/tensorboard.", whole_run=True)
    overwrite: bool = setting(False, "Replace a run that out already holds.", whole_run=True)
    fast: bool = setting(
        True, "Use the CPU kernels. If off, the plain PyTorch path runs.", whole_run=True
    )
    threads: int | None = setting(
        None,
        "For an update. Default: PyTorch's count for a heavy network, and else up to 2.",
        at_least=1,
        whole_run=True,
    )
    learner_timeout: float = setting(
        120.0,
        "Seconds to wait for another learner's share of a minibatch. It is not saved.",
        above=0,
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
        "Copies of the environment. Default: 16, or fewer if each has many agents.",
        at_least=1,
        whole_run=True,
    )
    rollout_steps: int | None = setting(
        None,
        "Steps of each copy between updates. Default: for 2,048 decisions in all.",
        at_least=1,
        whole_run=True,
    )

    limits: Any = setting(
        None,
        "The most that a value may add up to in an episode of greedy play, on average: "
        '{"info.late": 3}.',
        whole_run=True,
        saved_if_set=True,
    )

    # Self-play
    self_play: bool = setting(
        False,
        "Meet a pool of earlier policies too, and default to relu, hidden (128, 128), lr 0.002 and "
        "entropy_coef 0.1.",
        whole_run=True,
        teams_only=True,
    )
    pool_size: int = setting(10, "The most earlier policies to keep.", at_least=1, whole_run=True)
    pool_every: int = setting(
        20_000, "Steps between additions to the pool.", at_least=1, whole_run=True
    )
    pool_share: float = setting(
        0.5,
        "The share of episodes that are played against the pool.",
        at_least=0,
        at_most=1,
        whole_run=True,
    )

    # Workers
    worker_timeout: float = setting(
        60.0, "Seconds that a worker may go without a step.", above=0, whole_run=True
    )
    max_restarts: int = setting(
        10, "How many lost workers are replaced, in all.", at_least=0, whole_run=True
    )
    cluster_timeout: float = setting(
        30.0, "Seconds to wait for a cluster's answer, and for room on it.", above=0, whole_run=True
    )
    worker_resources: Any = setting(
        None, 'What each actor reserves. Default: {"CPU": 1}.', whole_run=True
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
        return 2048

    @property
    def default_envs(self) -> int:
        """The copies of the environment, unless `num_envs` says otherwise."""
        return 16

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
        "The share of episodes to hold out. Default: a tenth, if there are 20.",
        at_least=0,
        at_most=0.9,
        whole_run=True,
    )
    eval_every: int = setting(
        100_000, "Steps between evaluations, at an epoch's end.", at_least=1, whole_run=True
    )

    @property
    def reads_returns(self) -> bool:
        """Whether the discount matters to what the policy learns."""
        return True

    def check_log(self, has_rewards: bool) -> None:
        """Refuse a log that the algorithm cannot learn from with these settings."""
