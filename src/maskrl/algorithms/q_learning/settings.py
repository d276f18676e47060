"""The settings of DQN and CQL, and the actions that they can learn."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from maskrl.errors import DataError, SettingsError, SpaceError
from maskrl.spec.spec import PolicySpec
from maskrl.training.setting_fields import setting
from maskrl.training.settings import OfflineSettings, OnlineSettings, Settings

if TYPE_CHECKING:  # `maskrl --help` reads the settings, and must not wait for PyTorch.
    from maskrl.networks.architecture import Architecture

FINE_TUNING_DEFAULTS = {"epsilon": 0.05, "lr": 2e-4}
"""A trained policy has no need of random play, and a first small buffer must not overwrite it."""


@dataclass(frozen=True)
class QSettings(Settings):
    """The settings of every algorithm that learns Q-values."""

    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "relu",
        "Activation of the hidden layers. tanh and relu are the fastest.",
        fixed_on_resume=True,
    )
    lr: float = setting(1e-3, "Adam's learning rate.", at_least=0)
    value_coef: float = setting(1.0, "Weight of the temporal-difference loss.", at_least=0)
    max_grad_norm: float | None = setting(10.0, "Maximum gradient norm, for clipping.", above=0)
    minibatch_size: int = setting(128, "Transitions per minibatch.", at_least=1)
    n_step: int = setting(3, "Maximum number of rewards in an n-step target.", at_least=1)
    target_rate: float = setting(
        0.05,
        "Soft update rate (tau) of the target network, per optimiser step.",
        above=0,
        at_most=1,
    )
    temperature: float | None = setting(
        None,
        "Temperature of the softmax over Q-values, relative to their typical size. Default: 0.1, "
        "or 0.03 for several action parts.",
        above=0,
        fixed_on_resume=True,
    )

    @property
    def learns_q_values(self) -> bool:
        return True

    def temperature_for(self, spec: PolicySpec) -> float:
        """An early part is picked by a softmax's mean over the later ones, which must be sharp."""
        return self.temperature or (0.1 if spec.actions.discrete_count == 1 else 0.03)

    def check_policy(self, spec: PolicySpec, architecture: "Architecture") -> None:
        actions = spec.actions
        instead = "Use PPO in an environment, or MARWIL on a log."
        if actions.continuous_count:
            raise SpaceError(
                f"Q-learning takes the best of a list of actions, and "
                f"{actions.part_name(actions.discrete_count)} is a continuous number. {instead}"
            )
        if spec.structure.rules:
            raise SettingsError(
                "Q-learning takes its maximum under a stored mask, and a rule cannot be stored. "
                f"Give what it allows as a mask, or as a joint mask over several parts. {instead}"
            )
        listed = {part for parts in spec.structure.tables for part in parts}
        listed |= {part for pick in spec.picks for part in pick.parts}
        if actions.discrete_count > 1 and len(listed) < actions.discrete_count:
            raise SpaceError(
                f"Q-learning takes the best of a list of actions, and {actions.space} has several "
                "parts with no joint mask that lists their combinations. Give one, or make the "
                f"action one Discrete. {instead}"
            )
        if actions.discrete_count > 1 and not architecture.autoregressive:
            raise SettingsError(
                "In Q-learning, what a part is worth depends on the parts before it, which takes "
                f"autoregressive=True and no network=. {instead}"
            )
        if architecture.memory_size:
            raise SettingsError(
                "Q-learning replays single steps, and memory needs whole histories. Put the last "
                f"few observations in each one. {instead}"
            )


@dataclass(frozen=True)
class DQNSettings(QSettings, OnlineSettings):
    """All of DQN's settings."""

    rollout_steps: int | None = setting(
        None,
        "Steps per environment copy between updates. Default: enough for 256 agent steps in total.",
        at_least=1,
        whole_run=True,
    )
    buffer_size: int | None = setting(
        None,
        "Replay buffer capacity in transitions. Default: a million, capped at 1 GB of features.",
        at_least=1,
    )
    replay_ratio: float = setting(16.0, "Transitions replayed per new transition.", above=0)
    warmup_steps: int = setting(1000, "Steps collected before learning starts.", at_least=0)
    epsilon: float = setting(
        1.0,
        "Initial probability of a random legal action. With init, it defaults to 0.05 and lr to "
        "0.0002.",
        at_least=0,
        at_most=1,
    )
    final_epsilon: float = setting(
        0.05, "Value of epsilon after exploration_steps.", at_least=0, at_most=1
    )
    exploration_steps: int | None = setting(
        None,
        "Steps over which epsilon decays linearly. Default: a fifth of total_steps if set, "
        "otherwise 20,000.",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limits:
            raise SettingsError(
                "limits changes the rewards as it goes, which a replay buffer would not follow. "
                "Use PPO, or take a fixed penalty off the reward."
            )

    @property
    def rollout_size(self) -> int:
        return 256

    def epsilon_at(self, steps: int) -> float:
        default_steps = 20_000 if self.total_steps is None else self.total_steps / 5
        done = min(steps / (self.exploration_steps or default_steps), 1)
        return self.epsilon + done * (min(self.final_epsilon, self.epsilon) - self.epsilon)


@dataclass(frozen=True)
class CQLSettings(QSettings, OfflineSettings):
    """All of CQL's settings."""

    alpha: float = setting(
        0.5,
        "Weight of CQL's penalty on the Q-values of actions that the log did not take. 0 is plain "
        "Q-learning.",
        at_least=0,
    )
    minibatch_size: int = setting(256, "Transitions per minibatch.", at_least=1)
    n_step: int = setting(
        1,
        "Maximum number of rewards in an n-step target. Those after the first come from the "
        "behaviour policy.",
        at_least=1,
    )
    validation: float | None = setting(
        0.0,
        "Fraction of episodes held out, for metrics only: no validation loss identifies CQL's "
        "best epoch.",
        at_least=0,
        at_most=0.9,
        whole_run=True,
    )

    def check_log(self, has_rewards: bool) -> None:
        if not has_rewards:
            raise DataError(
                'The log has no rewards, which CQL needs. Name them with columns={"reward": '
                '"NAME"}, or use BC (--beta 0).'
            )
