"""PPO's settings, and the defaults that depend on what is trained."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from maskrl.errors import SettingsError
from maskrl.training.setting_fields import setting
from maskrl.training.settings import OnlineSettings

if TYPE_CHECKING:  # `maskrl --help` reads the settings, and must not wait for PyTorch.
    from maskrl.networks.architecture import Architecture
    from maskrl.policy.model import Model
    from maskrl.spec.spec import PolicySpec

SELF_PLAY_DEFAULTS = {"activation": "relu", "lr": 2e-3, "entropy_coef": 0.1}
"""With the usual defaults, both sides of a board game soon settle on a few lines of play."""

EQUILIBRIUM_DEFAULTS = {
    "activation": "relu",
    "gamma": 1.0,
    "gae_lambda": 1.0,
    "normalize_advantage": False,
    "epochs": 1,
    "minibatch_size": 1100,
    "lr": 5e-3,
    "entropy_coef": 0.08,
    "schedule": "constant",
    "decay_steps": 100_000,
    "eval_every": 200_000,
    "pool_every": 200_000,
}
"""Advantages keep the size of payoffs, against which the regularisers are weighed. Rates fall with
the root of the steps, whatever the run's length, as those of no-regret learning do."""

SMALL_MLP_DEFAULTS = {"epochs": 8, "kl_coef": 1.5}
"""For a lone agent's new small MLP, where passes cost little and get more out of each step. They
also take the policy further, so the penalty is stronger."""

SET_DEFAULTS = {
    "epochs": 2,
    "lr": 2e-3,
    "entropy_coef": 0.03,
    "decay_steps": 200_000,
    "value_coef": 3.0,
}
"""For attention over sets, where a pass costs more than a step of most environments. The rates
fall by themselves, since such runs are long, and are often stopped by the clock."""

TIMED_SET_DEFAULTS = SET_DEFAULTS | {"gae_lambda": 0.8}
"""For sets with `duration`. In an event-driven simulator, later rewards owe more to what happens
to arrive than to the action, so advantages lean more on the critic."""

FINE_TUNING_DEFAULTS = {"clip": 1.0}
"""With the usual clip, a good action that a clone rarely takes gains too slowly. Not for
continuous parts, where a clone's small standard deviation needs the shorter steps."""

_SMALL_MLP_WEIGHTS = 500_000


@dataclass(frozen=True)
class PPOSettings(OnlineSettings):
    """All of PPO's settings."""

    # Several agents
    critic: Literal["own", "central", "state", "joined"] = setting(
        "own",
        "Input of a central critic (MAPPO). own: no central critic. state: env.state(). joined: "
        "all agents' observations. central: state if available, otherwise joined.",
        fixed_on_resume=True,
        whole_run=True,
        teams_only=True,
    )

    equilibrium: bool = setting(
        False,
        "For hidden-information games: learn the average policy of regularised self-play, which "
        "acts by sampling.",
        fixed_on_resume=True,
        whole_run=True,
        teams_only=True,
        saved_if_set=True,
    )
    magnet_coef: float = setting(
        0.3,
        "With equilibrium: initial weight of the KL penalty towards a recent copy of the policy.",
        at_least=0,
        saved_if_set=True,
    )
    magnet_steps: int = setting(
        4_000_000,
        "With equilibrium: the step at which magnet_coef has decayed to 0.",
        at_least=1,
        saved_if_set=True,
    )

    # The update
    epochs: int = setting(
        4,
        "Passes over each rollout. A single agent's untrained small MLP defaults to 8.",
        at_least=1,
    )
    minibatch_size: int = setting(256, "Maximum agent steps per minibatch.", at_least=1)
    gae_lambda: float = setting(
        0.95, "Lambda of generalised advantage estimation (GAE).", at_least=0, at_most=1
    )
    clip: float = setting(
        0.2,
        "Clipping range for the probability ratio. With init, a fully discrete action "
        "defaults to 1.",
        above=0,
    )
    value_clip: float | None = setting(
        None,
        "Clipping range for value predictions, in normalised rewards. Default: no clipping.",
        above=0,
    )
    entropy_coef: float = setting(0.02, "Weight of the entropy bonus.", at_least=0)
    kl_coef: float = setting(
        1.0,
        "Weight of the KL penalty towards the rollout's policy. A single agent's untrained small "
        "MLP defaults to 1.5.",
        at_least=0,
    )
    target_kl: float | None = setting(
        None, "Stop an update early once a minibatch's KL exceeds 1.5 times this value.", above=0
    )
    normalize_reward: bool = setting(
        True,
        "Divide rewards by the running root mean square of discounted returns.",
        fixed_on_resume=True,
    )
    normalize_advantage: bool = setting(True, "Standardise the advantages of each rollout.")
    log_std: float = setting(
        -0.5,
        "Initial log standard deviation of continuous actions, with their range scaled to [-1, 1].",
        at_most=20,
        fixed_on_resume=True,
    )
    final_clip: float | None = setting(
        None, "Value of clip at total_steps. Default: unchanged.", above=0
    )
    final_entropy_coef: float | None = setting(
        None, "Value of entropy_coef at total_steps. Default: unchanged.", at_least=0
    )

    decay_steps: int | None = setting(
        None,
        "Without total_steps: divide lr and entropy_coef by sqrt(1 + steps / decay_steps).",
        at_least=1,
        saved_if_set=True,
    )

    # Fine-tuning
    warmup_steps: int = setting(
        4096, "With init: initial steps in which only the critic learns.", at_least=0
    )
    init_kl_coef: float = setting(
        0.5, "With init: starting weight of the KL penalty towards the initial policy.", at_least=0
    )
    init_kl_steps: int = setting(
        30_000, "With init: the step at which init_kl_coef has decayed to 0.", at_least=0
    )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        if values.get("self_play") is True:
            values = {**SELF_PLAY_DEFAULTS, **values}
        if values.get("equilibrium") is True:
            values = {**EQUILIBRIUM_DEFAULTS, **values}
        return super().from_dict(values)

    def __post_init__(self) -> None:
        super().__post_init__()
        has_magnet = (self.magnet_coef, self.magnet_steps) != (
            PPOSettings.magnet_coef,
            PPOSettings.magnet_steps,
        )
        if has_magnet and not self.equilibrium:
            raise SettingsError("magnet_coef and magnet_steps need equilibrium=True.")
        if self.equilibrium and self.self_play:
            raise SettingsError(
                "equilibrium=True is self-play already, and a pool of earlier policies would lead "
                "it to exploit those. Leave self_play out."
            )

    def scheduled(self, steps: int) -> dict[str, float]:
        values = super().scheduled(steps)
        if self.decay_steps is not None and (self.total_steps is None or self.equilibrium):
            for name in ("lr", "entropy_coef"):
                values[name] /= math.sqrt(1 + steps / self.decay_steps)
        return values

    @property
    def default_hidden(self) -> tuple[int, ...]:
        return (128, 128) if self.self_play else super().default_hidden

    def check_policy(self, spec: "PolicySpec", architecture: "Architecture") -> None:
        if self.equilibrium and architecture.memory_size:
            raise SettingsError(
                "equilibrium=True averages over single decisions, and memory needs histories. "
                "Put what a player remembers in its observation, as OpenSpiel's games do."
            )

    @property
    def plays_itself(self) -> bool:
        return self.self_play or self.equilibrium

    @property
    def is_for_sampling(self) -> bool:
        return self.equilibrium

    @property
    def default_envs(self) -> int:
        return 64 if self.equilibrium else super().default_envs

    @property
    def initial_log_std(self) -> float:
        return self.log_std

    @property
    def global_state(self) -> str | None:
        return None if self.critic == "own" else self.critic

    def _schedule_ends(self) -> dict[str, tuple[float, float | None]]:
        return super()._schedule_ends() | {
            "clip": (self.clip, self.final_clip),
            "entropy_coef": (self.entropy_coef, self.final_entropy_coef),
        }


def is_small_mlp(model: "Model") -> bool:
    """Whether this is the kind of policy that `SMALL_MLP_DEFAULTS` were tuned on.

    That is a matter of its architecture alone, and not of the engine that runs it.
    """
    architecture = model.architecture
    spec = model.spec
    trunk = model.network.actor
    is_structured = architecture.autoregressive or spec.picks or spec.sets or spec.structure.rules
    if is_structured or architecture.memory_size or trunk.encoder is not None:
        return False
    if not architecture.hidden or architecture.activation not in ("tanh", "relu"):
        return False
    return sum(parameter.numel() for parameter in trunk.layers.parameters()) <= _SMALL_MLP_WEIGHTS
