"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347), from top to bottom.

- `PPO.learn` is the loop: collect a rollout, update, log.
- `PPOLearner.update` is one update: advantages, then epochs of minibatches.
- `ppo_loss` is the loss. The CPU engine runs `ppo_loss_derivative` in its place.

Masks do not appear here. A rollout stores what was legal in each decision, and the engine leaves
all else out of the log-probabilities and entropies that the loss sees.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from maskrl.algorithms.ppo.central_critic import (
    CentralCriticLearner,
    central_critic_for,
    state_feature_name,
)
from maskrl.algorithms.ppo.equilibrium import EquilibriumLearner
from maskrl.algorithms.ppo.finetune import FineTuningLearner
from maskrl.algorithms.ppo.settings import (
    FINE_TUNING_DEFAULTS,
    SET_DEFAULTS,
    SMALL_MLP_DEFAULTS,
    TIMED_SET_DEFAULTS,
    PPOSettings,
    is_small_mlp,
)
from maskrl.buffers.minibatches import MinibatchSampler
from maskrl.buffers.rollout import Rollout, Values
from maskrl.engine.base import Array, PolicyOutputs
from maskrl.kernels.ppo_derivative import MAX_LOG_RATIO, METRICS, differentiate
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics, mean_by_name
from maskrl.training.data_parallel import Compute
from maskrl.training.learner import Learner, check_step_is_finite, check_weights_are_finite
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.online import OnlineTrainer
from maskrl.training.optimizer import Adam
from maskrl.training.returns import (
    RewardNormalizer,
    RewardOutliers,
    generalized_advantages,
    pull_in_rewards,
)
from maskrl.training.statistics import OptionCounts, updating_obs_statistics
from maskrl.validation import whole_number

_KL_MARGIN = 1.5
"""As in Stable-Baselines3, so that a `target_kl` tuned there means the same here."""
_REWARD_OUTLIERS = RewardOutliers(weight=1000, share=0.05, rows=1)
"""Such a reward would multiply the scale by 30, which is about where learning suffers. A goal that
pays 10,000 times a step's cost stays below that. Many agents may be given the same outlier."""


class PPO(OnlineTrainer[PPOSettings]):
    """Proximal policy optimisation under action masks.

    Building it opens the environments and finds their mask. `learn` trains, and `policy` acts.

    Args:
        env: A Gymnasium or PettingZoo id, `"module:Name"`, `"file.py:Name"`, a class, a factory,
            or an instance. It may be single, a vector, or have several agents.
        env_config: Keywords for the constructor, or its single config dict.
        eval_env: An environment to evaluate on as training goes, which yields `best_policy`.
        eval_opponent: Who to evaluate against, as for `evaluate`. Default: "random" in a zero-sum
            game and with `self_play`.
        mask: Where the mask is: `"obs.KEY"`, `"info.KEY"`, `"env.NAME"`, any of these after
            `"list:"`, `"tail"`, `"none"` or a function `(obs, info) -> mask`. Left out, it is
            detected.
        rule: What is legal for each part given those before it: a function
            `(obs, chosen) -> mask or None`, one of `maskrl.rules`, or a list of these.
        encoder: A `torch.nn.Module` or a factory of one, from batched observations without their
            mask to `(batch, d)`.
        network: The same, but to the logits or to `(logits, value)`, in place of maskrl's layers.
            The logits are masked afterwards.
        policies: Which policy each agent follows: one name for all, `"{agent}"` for one each, a
            dict from agent to name, or a function. Left out, agents with equal spaces share one.
            `mask`, `rule`, `encoder` and `network` may be dicts by these names.
        frozen: Players that do not learn, by a policy's name: a `Policy`, its folder, `"random"`
            or a controller.
        pool_players: With `self_play`: controllers, a `Search` or `"random"` to meet as well.
        init: A `Policy` or `Team` to fine-tune, or its folder, or a dict of these by a policy's
            name. It is copied, and gives the networks their shapes.
        workers: How many processes collect rollouts. Default: none, so that all runs in this one.
        learners: How many processes share each minibatch, this one included. Default: 1.
        cluster: "auto" or a Ray cluster's address, to run the workers and the other learners
            there as actors.
        device: Where the networks learn.
        seed: The same seed gives the same run. Left out, one is drawn and kept in `seed`.
        out: A folder for checkpoints and `metrics.jsonl`.
        callbacks: `maskrl.Callback`s, or functions from an episode's end to metrics.
        progress: Whether to show progress.
        **settings: Such as `lr`, `hidden`, `duration`, `order` and `on_empty_mask`. All are in
            docs/settings.md and `maskrl train --help`.
    """

    _algorithm = "PPO"
    _settings_class = PPOSettings

    def learn(self, steps: int) -> Self:
        """Train for this many more decisions, rounded up to whole rollouts.

        Saves under `out` as it goes, at the end, on Ctrl-C, and before an error is raised. The
        rollout or update that is interrupted is dropped whole.
        """
        last_step = self.steps + whole_number("steps", steps, 0)
        with self._session(last_step):
            while self.steps < last_step:
                with self._exploring():
                    rollouts = self._collect()  # One for each policy, by sampling from it.
                    self._update(rollouts)  # `PPOLearner.update` on each.
                if self._evaluate_log_save(is_last=self.steps >= last_step):
                    break
        return self

    def _make_learner(self, name: str, model: Model, saved_state: StateDict) -> Learner:
        """Build a `PPOLearner`. Equilibrium, fine-tuning and a central critic each wrap it."""
        settings = self._settings.for_policy(name)
        warn_of = OddValueWarnings.for_policy(name, model.spec)
        ppo = PPOLearner(model, settings, warn_of, self._compute)
        learner: Learner = ppo
        if settings.equilibrium:
            learner = self._equilibrium_learners[name] = EquilibriumLearner(ppo)
        elif self._factory.is_pretrained(name) or FineTuningLearner.owns_state(saved_state):
            learner = FineTuningLearner(ppo)
        if self._global_state is not None:
            seed = self._factory.seed_of(name) + 1
            critic, columns = central_critic_for(model, settings, self._global_state, seed)
            name_of = partial(state_feature_name, self._global_state, columns)
            of_critic = PPOLearner(critic, settings, OddValueWarnings(name_of, name), self._compute)
            learner = CentralCriticLearner(learner, of_critic, columns)
        return learner

    @contextmanager
    def _exploring(self) -> Iterator[None]:
        """With `equilibrium`, put the explorers' weights in place of the averages' in the block."""
        try:
            for learner in self._equilibrium_learners.values():
                learner.use_explorer()
            yield
        finally:
            for learner in self._equilibrium_learners.values():
                learner.use_average()

    @cached_property
    def _equilibrium_learners(self) -> dict[str, EquilibriumLearner]:
        return {}

    def _defaults_for_policies(self) -> Mapping[str, Any]:
        if self._settings.equilibrium:
            return {}
        pretrained = [policy._model for policy in self._factory.initial.policies]
        if pretrained:
            has_continuous = any(model.spec.actions.continuous_count for model in pretrained)
            return {} if has_continuous else FINE_TUNING_DEFAULTS
        if any(model.spec.sets is not None for model in self._group.trainable().values()):
            return SET_DEFAULTS if self._settings.duration is None else TIMED_SET_DEFAULTS
        if not self._group.is_team and is_small_mlp(self.policy._model):
            return SMALL_MLP_DEFAULTS
        return {}


class Targets(NamedTuple, Generic[Array]):
    """What the loss holds each decision against. They stay fixed through an update."""

    old_log_probs: Array
    old_values: Array
    advantages: Array
    returns: Array


class PPOCoefficients(NamedTuple):
    """The constants of `ppo_loss`."""

    clip: float
    value_clip: float
    """Infinite for none."""
    value: float
    entropy: float
    kl: float


class PPOLearner:
    """PPO's update for one policy."""

    def __init__(
        self, model: Model, settings: PPOSettings, warn_of: OddValueWarnings, compute: Compute
    ) -> None:
        self.model = model
        self.compute = compute
        self.settings = settings
        self.warn_of = warn_of
        self.optimizer = Adam(model.network, fused=model.fast)
        self.reward_normalizer = RewardNormalizer()
        self._option_counts = OptionCounts(model.spec.actions)

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Metrics:
        """Learn from a rollout that began after `steps` steps."""
        with updating_obs_statistics(
            self.model, rollout, self.minibatches, self.warn_of
        ) as rollout:
            minibatches = self.minibatches(rollout)
            rollout = self.update_reward_scale(rollout)
            values = self.predict_values(rollout, minibatches.inputs)
            targets = self.compute_targets(rollout, values)
            metrics = self.optimize(minibatches, targets, steps, rng)
        return metrics | self.extra_metrics(rollout, targets, steps)

    def minibatches(self, rollout: Rollout) -> MinibatchSampler:
        """Normalise the rollout's observations, ready to be cut into minibatches."""
        inputs = self.model.normalizer.apply(rollout.features)
        settings = self.settings
        return MinibatchSampler(rollout, inputs, settings.minibatch_size, settings.memory_steps)

    def update_reward_scale(self, rollout: Rollout) -> Rollout:
        """Set what rewards are divided by, and so the unit that the critic predicts in.

        Returns the rollout to learn from, in which no one reward can set that unit for good.
        """
        normalizer = self.reward_normalizer
        gamma = self.settings.gamma
        self.warn_of.first_rollout(self.model, rollout, gamma)
        if self.settings.normalize_reward:
            forgotten = normalizer.forget_lone_outlier(rollout, gamma)
            if forgotten is not None:
                self.warn_of.reward(forgotten, counted_as=0)
            rewards = pull_in_rewards(rollout, gamma, normalizer.squares, _REWARD_OUTLIERS)
            self.warn_of.rewards(rollout, rewards)
            rollout = replace(rollout, rewards=rewards)
            normalizer.update(rollout, gamma)
        self.model.value_scale = normalizer.scale
        return rollout

    def predict_values(self, rollout: Rollout, inputs: np.ndarray) -> Values:
        """Run the critic on each decision, and on what each unfinished trajectory stops at."""
        model = self.model
        bootstrap_inputs = model.normalizer.apply(rollout.bootstrap_features)
        return Values(
            decisions=self.compute.values(model, inputs, rollout.rnn_states),
            bootstrap=model.engine.values(bootstrap_inputs, rollout.bootstrap_rnn_states),
        )

    def compute_targets(self, rollout: Rollout, values: Values) -> Targets[np.ndarray]:
        """Compute advantages by GAE, and the returns that the critic is to predict."""
        settings = self.settings
        rewards = rollout.rewards / self.model.value_scale
        baseline = rollout.central_values or values
        advantages = generalized_advantages(
            rollout, rewards, baseline, settings.gamma, settings.gae_lambda
        )
        returns = advantages + baseline.decisions
        if settings.normalize_advantage and len(rollout) > 1:
            # Over the whole rollout, so that a minibatch may have one row.
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return Targets(rollout.log_probs, values.decisions, advantages, returns)

    def optimize(
        self,
        minibatches: MinibatchSampler,
        targets: Targets[np.ndarray],
        steps: int,
        rng: np.random.Generator,
    ) -> Metrics:
        """Take an optimiser step for each minibatch of each epoch, until the KL is too large."""
        settings = self.settings
        scheduled = settings.scheduled(steps)
        coefficients = PPOCoefficients(
            clip=scheduled["clip"],
            value_clip=settings.value_clip or math.inf,
            value=settings.value_coef,
            entropy=scheduled["entropy_coef"],
            kl=settings.kl_coef,
        )
        loss = partial(ppo_loss, coefficients)
        derivative = partial(ppo_loss_derivative, coefficients)
        target_rows = np.stack(targets, 1, dtype=np.float32)
        max_kl = _KL_MARGIN * (settings.target_kl or math.inf)

        history: list[Metrics] = []
        gradient_norms: list[float] = []
        kl_exceeded = False
        self.optimizer.zero_grad()
        for _ in range(settings.epochs):
            for minibatch in minibatches.epoch(rng):
                metrics = self.compute.backpropagate(
                    self.model, minibatch, target_rows, loss, derivative
                )
                history.append(metrics)
                kl_exceeded = metrics["kl"] > max_kl and len(history) > 1
                if kl_exceeded:
                    break
                gradient_norm = self.optimizer.step(
                    minibatch, scheduled["lr"], settings.max_grad_norm
                )
                check_step_is_finite(self.model, minibatch, gradient_norm, metrics)
                gradient_norms.append(gradient_norm)
            if kl_exceeded:
                break

        check_weights_are_finite(self.model, minibatches)
        return mean_by_name(history) | {
            "gradient_norm": float(np.mean(gradient_norms)),
            "minibatches": len(gradient_norms),
        }

    def extra_metrics(self, rollout: Rollout, targets: Targets[np.ndarray], steps: int) -> Metrics:
        """Return the metrics of an update that do not come from its loss."""
        metrics = {}
        variance = float(targets.returns.var())
        if variance > 1e-12:
            unexplained = float((targets.returns - targets.old_values).var())
            metrics["explained_variance"] = 1 - unexplained / variance
        return metrics | self.settings.scheduled(steps) | self._option_counts.add(rollout)

    def back_up(self) -> Callable[[], None]:
        """Return a function that undoes an update, at a cost that follows the rows that it reads.

        The counts of options stay, since those were played all the same.
        """
        statistics = self.model.get_statistics()
        reward_normalizer = copy.deepcopy(self.reward_normalizer)
        undo_steps = self.optimizer.back_up()

        def roll_back() -> None:
            self.model.set_statistics(statistics)
            self.reward_normalizer = reward_normalizer
            undo_steps()

        return roll_back

    def state_dict(self) -> StateDict:
        rewards = self.reward_normalizer
        return {
            "return_scale": np.array([rewards.count, rewards.mean_square]),
            **self._option_counts.state_dict(),
            **add_prefix("adam", self.optimizer.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self.optimizer.load_state_dict(strip_prefix("adam", state))
        rewards = self.reward_normalizer
        rewards.count, rewards.mean_square = state["return_scale"].tolist()
        self._option_counts.load_state_dict(state)


def ppo_loss(
    coef: PPOCoefficients, new: PolicyOutputs[Tensor], target_rows: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute PPO's loss on a minibatch, and the means to log.

    With r the ratio of the whole action's new probability to its old one, the loss is the mean of

        -min(r A, clip(r, 1 - eps, 1 + eps) A) + c_v (V - R)^2 - c_h H + c_kl (r - 1 - log r).

    The last bracket is an unbiased, non-negative estimate of KL(old, new); without it, this is the
    loss of Stable-Baselines3. With a value clip, the squared error is the larger of V's and that of
    V held near its old value.

    To try a change here, train with `fast=False`, or pass no derivative to `backpropagate`. To keep
    it, make the same change in `kernels/ppo_derivative.py`.
    """
    old_log_probs, old_values, advantages, returns = Targets(*target_rows.T)

    log_ratio = (new.log_probs - old_log_probs).clamp(max=MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - coef.clip, 1 + coef.clip)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages)

    clipped_values = new.values.clamp(old_values - coef.value_clip, old_values + coef.value_clip)
    value_loss = torch.maximum((new.values - returns) ** 2, (clipped_values - returns) ** 2)

    kl = ratio - 1 - log_ratio
    loss = policy_loss + coef.value * value_loss - coef.entropy * new.entropies + coef.kl * kl
    return loss.mean(), {
        "policy_loss": policy_loss.mean(),
        "value_loss": value_loss.mean(),
        "entropy": new.entropies.mean(),
        "kl": kl.mean(),
        "clip_fraction": (clipped_ratio != ratio).float().mean(),
    }


def ppo_loss_derivative(
    coef: PPOCoefficients, new: PolicyOutputs[np.ndarray], target_rows: np.ndarray
) -> tuple[PolicyOutputs[np.ndarray], Metrics]:
    """Differentiate `ppo_loss` by a kernel, which saves the CPU engine the cost of autograd.

    Tests hold the two equal.
    """
    means = np.empty(len(METRICS))
    differentiate(*new, target_rows, *coef, means)
    return new, dict(zip(METRICS, means.tolist(), strict=True))
