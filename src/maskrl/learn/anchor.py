"""What keeps PPO from wrecking the policy that it was started from."""

import copy
from collections.abc import Mapping

import numpy as np
import torch

from maskrl.learn.settings import PPOSettings
from maskrl.policy.model import Arrays, Model

_FARTHEST = 5.0
"""Log-ratios to the first policy are clipped here, so that no single row dominates."""


class Anchor:
    """First only the critic learns. Then a fading KL term holds the actor near where it began.

    The observation statistics stay as they were for good, since moving them moves the policy.
    """

    def __init__(self, model: Model, settings: PPOSettings) -> None:
        self.reference: Model | None = copy.deepcopy(model)
        """None once the KL term has faded."""
        self.is_warm = False
        self._settings, network = settings, model.network
        self.critic_only = torch.zeros_like(network.weights)
        """1 for each weight that only the critic uses."""
        for name, view in network.by_name(self.critic_only).items():
            view.fill_(name.startswith(("critic.", "value.")))

    def weight(self, steps: int) -> float:
        """Of the KL term, in an update that ends at this step."""
        settings = self._settings
        fade = max(settings.init_kl_steps - settings.warmup_steps, 1)
        return settings.init_kl_coef * min(max((settings.init_kl_steps - steps) / fade, 0), 1)

    def penalties(self, log_probs: np.ndarray, reference: np.ndarray, steps: int) -> np.ndarray:
        """To take off the advantages. The policy gradient of the log-ratio is that of the KL."""
        ratios = (log_probs - reference).clip(-_FARTHEST, _FARTHEST)
        return self.weight(steps) * (ratios - ratios.mean())

    def arrays(self) -> Arrays:
        own = {} if self.reference is None else self.reference.arrays()
        return {"is_warm": np.array(self.is_warm)} | own

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.is_warm = bool(arrays["is_warm"].item())
        if own := {name: array for name, array in arrays.items() if name != "is_warm"}:
            assert self.reference is not None
            self.reference.load(own)
        else:
            self.reference = None
