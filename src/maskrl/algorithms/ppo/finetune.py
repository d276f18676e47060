"""PPO from a trained policy (`init=`), without wrecking what that policy knows."""

import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from maskrl.buffers.minibatches import MinibatchSampler
from maskrl.buffers.rollout import Rollout
from maskrl.networks.user_network import OutputColumns
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics

if TYPE_CHECKING:
    from maskrl.algorithms.ppo.ppo import PPOLearner, Targets

_MAX_LOG_RATIO = 5.0
"""Log-ratios to the reference policy are clipped here, so that no single row dominates."""

_MAX_VALUE_MISFIT = 10.0
"""Values that are this many times larger or smaller than a run's returns were not fitted to it."""

_STORED_AS = "anchor"


class FineTuningLearner:
    """A learner that runs a `PPOLearner`'s steps in three phases.

    1. For `warmup_steps`, only the critic learns.
    2. A KL term holds the actor near the reference policy, which is the one that it began as.
    3. That term has faded by `init_kl_steps`, and plain PPO remains.

    The observation statistics stay as they were for good, since moving them moves the policy.
    """

    def __init__(self, ppo: "PPOLearner") -> None:
        self._ppo = ppo
        self._reference: Model | None = copy.deepcopy(ppo.model)
        """None once the KL term has faded."""
        self._is_warm = False

    @staticmethod
    def owns_state(state: Mapping[str, np.ndarray]) -> bool:
        """Whether this saved state is that of a learner of this kind."""
        return bool(strip_prefix(_STORED_AS, state))

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Metrics:
        """Learn from a rollout that began after `steps` steps.

        One that reaches past the warm-up serves first the critic alone, and then both.
        """
        ppo = self._ppo
        warmup_steps = ppo.settings.warmup_steps
        end = steps + len(rollout)
        minibatches = ppo.minibatches(rollout)
        rollout = self._update_reward_scale(rollout, minibatches.inputs)
        targets = ppo.compute_targets(rollout, ppo.predict_values(rollout, minibatches.inputs))
        extra_metrics = ppo.extra_metrics(rollout, targets, steps)

        if steps < warmup_steps:
            with ppo.optimizer.training_only(*ppo.model.network.critic_prefixes()):
                metrics = ppo.optimize(minibatches, targets, steps, rng)
            if end <= warmup_steps:
                return metrics | {"init_kl": 0.0} | extra_metrics
            targets = ppo.compute_targets(rollout, ppo.predict_values(rollout, minibatches.inputs))
        if not self._is_warm:
            self._is_warm = True
            ppo.optimizer.reset()  # The actor's first steps need Adam's bias correction.

        targets, kl_metrics = self._with_kl_penalty(targets, minibatches, end)
        return ppo.optimize(minibatches, targets, steps, rng) | kl_metrics | extra_metrics

    def state_dict(self) -> StateDict:
        state = {"is_warm": np.array(self._is_warm)}
        if self._reference is not None:
            state |= self._reference.state_dict()
        return self._ppo.state_dict() | add_prefix(_STORED_AS, state)

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._ppo.load_state_dict(state)
        reference_state = strip_prefix(_STORED_AS, state)
        self._is_warm = bool(reference_state.pop("is_warm").item())
        self._reference = None
        if reference_state:
            self._reference = copy.deepcopy(self._ppo.model)
            self._reference.load_state_dict(reference_state)

    @torch.no_grad()
    def _update_reward_scale(self, rollout: Rollout, inputs: np.ndarray) -> Rollout:
        """Do as `PPOLearner.update_reward_scale`, keeping the trained critic's predictions."""
        model = self._ppo.model
        trained_scale = model.value_scale
        is_first = not self._ppo.reward_normalizer.count
        rollout = self._ppo.update_reward_scale(rollout)
        factor = trained_scale / model.value_scale
        if is_first and not _would_disable_critic(model, inputs, factor):
            for parameter in model.network.value.parameters():
                parameter.mul_(factor)
        return rollout

    def _with_kl_penalty(
        self, targets: "Targets[np.ndarray]", minibatches: MinibatchSampler, steps: int
    ) -> tuple["Targets[np.ndarray]", Metrics]:
        """Take the log-ratio to the reference off the advantages. Also gives the KL to log.

        The policy gradient of that log-ratio is the gradient of the KL.
        """
        weight = self._kl_weight(steps)
        if self._reference is None or not weight:
            self._reference = None
            return targets, {}
        log_ratios = targets.old_log_probs - minibatches.log_probs(self._reference.engine)
        clipped = log_ratios.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        advantages = targets.advantages - weight * (clipped - clipped.mean())
        return targets._replace(advantages=advantages), {"init_kl": float(log_ratios.mean())}

    def _kl_weight(self, steps: int) -> float:
        """Return the KL term's weight in an update that ends at this step."""
        settings = self._ppo.settings
        fading_steps = max(settings.init_kl_steps - settings.warmup_steps, 1)
        share_left = (settings.init_kl_steps - steps) / fading_steps
        return settings.init_kl_coef * min(max(share_left, 0), 1)


def _would_disable_critic(model: Model, inputs: np.ndarray, factor: float) -> bool:
    """Whether this factor would put the values of the user's network far from the returns.

    That happens if they were never trained, or in another unit. The layer after the network learns
    nothing, so it could not grow back. Normalised returns have a size of about 1.
    """
    if not isinstance(model.network.value, OutputColumns):
        return False
    size = math.sqrt(np.mean(model.engine.values(inputs) ** 2)) or 1.0
    misfit_before = abs(math.log(size))
    misfit_after = abs(math.log(size * factor))
    return misfit_after > misfit_before + math.log(_MAX_VALUE_MISFIT)
