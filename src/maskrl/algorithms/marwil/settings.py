"""MARWIL's settings."""

from dataclasses import dataclass

from maskrl.errors import DataError
from maskrl.training.setting_fields import setting
from maskrl.training.settings import OfflineSettings


@dataclass(frozen=True)
class MARWILSettings(OfflineSettings):
    """All of MARWIL's and BC's settings."""

    patience: int | None = setting(
        10,
        "Stop after this many epochs that are no better on the held-out episodes.",
        at_least=1,
        whole_run=True,
    )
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

    @property
    def reads_returns(self) -> bool:
        return self.beta > 0

    def check_log(self, has_rewards: bool) -> None:
        if self.beta and not has_rewards:
            raise DataError(
                'The log has no rewards, which MARWIL needs. Name them with columns={"reward": '
                '"NAME"}, or use BC (--beta 0).'
            )
