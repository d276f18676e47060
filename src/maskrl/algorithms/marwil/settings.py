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
        "Stop after this many epochs without improvement on the validation episodes.",
        at_least=1,
        whole_run=True,
    )
    beta: float = setting(
        1.0,
        "Scale of the advantage in MARWIL's exponential weights. 0 is behaviour cloning.",
        at_least=0,
    )
    max_weight: float = setting(20.0, "Upper bound on an action's advantage weight.", at_least=1)
    advantage_norm_rate: float = setting(
        0.01,
        "Update rate, per minibatch, of the running mean squared advantage.",
        above=0,
        at_most=1,
    )
    lr: float = setting(2e-3, "Adam's learning rate.", at_least=0)
    minibatch_size: int | None = setting(
        None, "Logged steps per minibatch. Default: 256, or fewer for a small log.", at_least=1
    )
    gae_lambda: float = setting(
        1.0,
        "Lambda of the returns. Below 1, they bootstrap from the critic.",
        at_least=0,
        at_most=1,
    )
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", at_least=0)
    label_smoothing: float = setting(
        0.04,
        "Fraction of logged choices replaced by a random legal one, so that PPO can explore later.",
        at_least=0,
        at_most=1,
    )
    min_log_std: float = setting(
        -3.0,
        "Minimum log standard deviation of continuous actions, so that PPO can explore later.",
        at_most=20,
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
