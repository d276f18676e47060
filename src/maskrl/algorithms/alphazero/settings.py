"""AlphaZero's settings."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from maskrl.errors import SettingsError
from maskrl.spec.board import TRANSFORMS
from maskrl.spec.spec import PolicySpec
from maskrl.training.setting_fields import setting
from maskrl.training.settings import OnlineSettings

if TYPE_CHECKING:  # `maskrl --help` reads the settings, and must not wait for PyTorch.
    from maskrl.networks.architecture import Architecture
    from maskrl.rollout.collector import SearchConfig

_OPENING_IN_GAMES = 12.0


@dataclass(frozen=True)
class AlphaZeroSettings(OnlineSettings):
    """All of AlphaZero's settings."""

    simulations: int = setting(16, "Tree search simulations per move.", at_least=2, whole_run=True)
    random_opening: float | None = setting(
        None,
        "Mean number of random moves that start an episode. Default: 12, or 0 with one agent.",
        at_least=0,
        whole_run=True,
    )
    symmetries: Any = setting(
        None,
        'Board symmetries for data augmentation, such as ["mirror"]. Default: detected in random '
        "play.",
    )
    td_lambda: float = setting(
        0.5,
        "Lambda of the value target: 0 uses the search's value, and 1 the game's outcome.",
        at_least=0,
        at_most=1,
    )
    buffer_size: int | None = setting(
        None,
        "Replay buffer capacity in moves. Default: 300,000, capped at 1 GB of features.",
        at_least=1,
    )
    replay_ratio: float = setting(12.0, "Moves replayed per new move.", above=0)
    minibatch_size: int = setting(256, "Moves per minibatch.", at_least=1)
    decay_steps: int | None = setting(
        100_000, "Without total_steps: divide lr by sqrt(1 + steps / decay_steps).", at_least=1
    )

    num_envs: int | None = setting(
        None,
        "Number of environment copies, searched as one batch. Default: 64.",
        at_least=1,
        whole_run=True,
    )
    hidden: tuple[int, ...] | None = setting(
        None,
        "Sizes of the hidden layers. Default: (256, 256), (128,) with board_blocks, or none after "
        "a custom encoder.",
        at_least=1,
        fixed_on_resume=True,
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "relu",
        "Activation of the hidden layers. tanh and relu are the fastest.",
        fixed_on_resume=True,
    )
    share_encoder: bool | None = setting(
        True, "Share the encoder and hidden layers between actor and critic.", fixed_on_resume=True
    )
    gamma: float = setting(
        0.98,
        "Discount factor per move of the same agent, or per unit of time if duration is set.",
        at_least=0,
        at_most=1,
    )
    lr: float = setting(2e-3, "Adam's learning rate.", at_least=0)
    value_coef: float = setting(1.0, "Weight of the critic's squared error.", at_least=0)
    max_grad_norm: float | None = setting(10.0, "Maximum gradient norm, for clipping.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "symmetries", _checked_symmetries(self.symmetries))
        if self.limits:
            raise SettingsError(
                "Search does not see the price that limits puts on a cost. Use PPO."
            )
        if self.self_play:
            raise SettingsError(
                "AlphaZero always plays itself, and meets no pool. Leave self_play out."
            )

    @property
    def default_hidden(self) -> tuple[int, ...]:
        return (128,) if self.board_blocks else (256, 256)

    @property
    def default_envs(self) -> int:
        return 64

    @property
    def search(self) -> "SearchConfig":
        from maskrl.rollout.collector import SearchConfig

        return SearchConfig(self.simulations, self.random_opening, _OPENING_IN_GAMES)

    def scheduled(self, steps: int) -> dict[str, float]:
        values = super().scheduled(steps)
        if self.decay_steps is not None and self.total_steps is None:
            values["lr"] /= math.sqrt(1 + steps / self.decay_steps)
        return values

    def check_policy(self, spec: PolicySpec, architecture: "Architecture") -> None:
        from maskrl.search.simulator import check_searchable

        check_searchable(spec, architecture)


def _checked_symmetries(symmetries: Any) -> list[Any] | None:
    if symmetries is None:
        return None
    if isinstance(symmetries, str):
        symmetries = symmetries.split(",")
    if not isinstance(symmetries, list | tuple) or not all(map(_is_symmetry, symmetries)):
        raise SettingsError(
            f"symmetries is {symmetries!r:.200}. Give a list with any of {', '.join(TRANSFORMS)}, "
            'or of permutations: {"obs": [...], "action": [...]}.'
        )
    return list(symmetries)


def _is_symmetry(entry: Any) -> bool:
    if isinstance(entry, str):
        return entry in TRANSFORMS
    return isinstance(entry, dict) and entry.keys() == {"obs", "action"}
