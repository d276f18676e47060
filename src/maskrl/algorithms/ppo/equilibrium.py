"""PPO towards an equilibrium: regularised self-play, and a policy that is its average.

With hidden information, self-play goes round an equilibrium in circles, since each side keeps
answering the other's last habit. The mean of a circle is its centre. So, as in fictitious self-play
(Heinrich and Silver 2016, arXiv:1603.01121), there are two networks:

- The *explorer* plays and learns by PPO. An entropy bonus and a log barrier keep it in the lines
  that only an exploiter would take. At first, a KL term towards a recent copy, the *magnet*, damps
  its circles (Sokota et al. 2023, arXiv:2206.05825). That settles a small game. In a larger one it
  only slows them, which makes their mean worse, so it fades.
- The *average* imitates all that the explorer has done. It is the policy that the user gets.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from maskrl.buffers.minibatches import MinibatchSampler
from maskrl.buffers.reservoir import Decisions, Reservoir
from maskrl.buffers.rollout import Rollout
from maskrl.engine.base import Minibatch
from maskrl.engine.torch_engine import is_decoded
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.report.metrics import Metrics
from maskrl.training.imitation import Imitation
from maskrl.training.statistics import updating_obs_statistics

if TYPE_CHECKING:
    from maskrl.algorithms.ppo.ppo import PPOLearner

_BARRIER = 0.3
"""The weight of the log barrier, as a share of `entropy_coef`."""
_MOST_BONUS = 100.0
_MAGNET_EVERY = 50_000
_MAX_LOG_RATIO = 5.0
_MOST_OPTIONS = 64
"""Up to this many, the average imitates whole distributions, and else the actions drawn."""
_AVERAGE_MINIBATCH = 512
_AVERAGE_LR = 0.7
"""As a share of `lr`."""
_AVERAGE_VALUE_COEF = 0.05


class EquilibriumLearner:
    """A learner that trains the explorer by a `PPOLearner`'s steps, and then the average.

    The model has the explorer's weights while a rollout is collected and learnt from, and at all
    other times the average's.
    """

    def __init__(self, ppo: "PPOLearner") -> None:
        self._ppo = ppo
        self._model = model = ppo.model
        self._average = copy.deepcopy(model)
        self._magnet = copy.deepcopy(model)
        self._copied_at = 0
        self._imitation = Imitation(self._average, _AVERAGE_VALUE_COEF, None, ppo.compute)
        self._optimizer = self._imitation.optimizer
        self._explorer_weights = model.network.weights.clone()
        self._is_exploring = False
        actions = model.spec.actions
        self._is_one_choice = actions.discrete_count == 1 and not actions.continuous_count
        is_small = actions.width <= _MOST_OPTIONS and not is_decoded(model.network, model.spec)
        self._keeps_probs = self._is_one_choice and is_small
        self._reservoir = Reservoir(model.spec)

    def use_explorer(self) -> None:
        if not self._is_exploring:
            self._model.network.weights.copy_(self._explorer_weights)
            self._is_exploring = True

    def use_average(self) -> None:
        if self._is_exploring:
            self._explorer_weights.copy_(self._model.network.weights)
            self._model.network.weights.copy_(self._average.network.weights)
            self._is_exploring = False

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Metrics:
        self.use_explorer()
        ppo = self._ppo
        scheduled = ppo.settings.scheduled(steps)
        with updating_obs_statistics(ppo.model, rollout, ppo.minibatches, ppo.warn_of) as rollout:
            minibatches = ppo.minibatches(rollout)
            rollout = ppo.update_reward_scale(rollout)
            targets = ppo.compute_targets(rollout, ppo.predict_values(rollout, minibatches.inputs))
            self._remember(rollout, minibatches.inputs, targets.returns, rng)
            bonuses = _BARRIER * scheduled["entropy_coef"] * self._barrier_bonuses(rollout)
            bonuses -= self._magnet_penalties(rollout, minibatches, steps)
            targets = targets._replace(advantages=targets.advantages + bonuses)
            metrics = ppo.optimize(minibatches, targets, steps, rng)
        metrics |= self._imitate(len(rollout), _AVERAGE_LR * scheduled["lr"], rng)
        return metrics | ppo.extra_metrics(rollout, targets, steps)

    def _barrier_bonuses(self, rollout: Rollout) -> np.ndarray:
        """Return the advantages whose policy gradient is that of the legal actions' mean log pi.

        Unlike the entropy's, that does not vanish as an action becomes rare.
        """
        if not self._is_one_choice:
            return np.zeros(len(rollout))
        uniform = 1 / rollout.legal.counts[: len(rollout)]
        return np.minimum(uniform * np.exp(-rollout.log_probs), _MOST_BONUS) - 1

    def _magnet_penalties(
        self, rollout: Rollout, minibatches: MinibatchSampler, steps: int
    ) -> np.ndarray | float:
        """Return the weighted log-ratios to the magnet, whose policy gradient is that of the KL."""
        settings = self._ppo.settings
        weight = settings.magnet_coef * (1 - steps / settings.magnet_steps)
        if weight <= 0:
            return 0.0
        if steps >= self._copied_at + _MAGNET_EVERY:
            self._magnet.set_weights(self._model.get_weights())
            self._copied_at = steps
        log_ratios = rollout.log_probs - minibatches.log_probs(self._magnet.engine)
        return weight * log_ratios.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)

    def _remember(
        self, rollout: Rollout, inputs: np.ndarray, returns: np.ndarray, rng: np.random.Generator
    ) -> None:
        rows = self._reservoir.draw_rows(len(rollout), rng)
        if not len(rows):
            return
        legal = rollout.legal.take(rows)
        probs = np.empty((len(rows), 0), np.float32)
        if self._keeps_probs:
            probs = self._model.engine.probs(inputs[rows], legal)
        actions = rollout.discrete[rows], rollout.continuous[rows]
        values = (returns[rows] * self._model.value_scale).astype(np.float32)
        self._reservoir.add(Decisions(legal, rollout.features[rows], *actions, probs, values), rng)

    def _imitate(self, count: int, lr: float, rng: np.random.Generator) -> Metrics:
        """Train the average on about this many of the explorer's decisions."""
        self._average.set_statistics(self._model.get_statistics())
        kept = self._reservoir.kept
        if kept is None:
            return {}
        minibatches = (
            self._draw_minibatch(kept, rng) for _ in range(max(count // _AVERAGE_MINIBATCH, 1))
        )
        return {"average/policy_loss": self._imitation.learn_from(minibatches, lr)["policy_loss"]}

    def _draw_minibatch(
        self, kept: Decisions, rng: np.random.Generator
    ) -> tuple[Minibatch, np.ndarray]:
        """Return some of the explorer's decisions, and their scaled returns."""
        average = self._average
        rows = rng.integers(len(kept.values), size=_AVERAGE_MINIBATCH)
        minibatch = Minibatch(
            inputs=average.normalizer.apply(kept.features.take(rows, 0)),
            legal=kept.legal.take(rows),
            rows=np.arange(len(rows)),
            discrete=kept.discrete.take(rows, 0),
            continuous=kept.continuous.take(rows, 0),
            mixture=kept.probs.take(rows, 0) if self._keeps_probs else None,
        )
        return minibatch, kept.values[rows, None] / np.float32(average.value_scale)

    def state_dict(self) -> StateDict:
        network = self._model.network
        explorer = network.weights if self._is_exploring else self._explorer_weights
        by_name = {name: x.cpu().numpy().copy() for name, x in network.by_name(explorer).items()}
        return {
            **self._ppo.state_dict(),
            "magnet_copied_at": np.array(self._copied_at),
            **add_prefix("magnet", self._magnet.get_parameters()),
            **add_prefix("explorer", by_name),
            **add_prefix("average", self._average.get_parameters()),
            **add_prefix("average_adam", self._optimizer.state_dict()),
            **add_prefix("reservoir", self._reservoir.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        was_exploring = self._is_exploring
        self._ppo.load_state_dict(state)
        self._model.set_parameters(strip_prefix("explorer", state))
        self._is_exploring = True
        self._magnet.set_parameters(strip_prefix("magnet", state))
        self._copied_at = int(state["magnet_copied_at"].item())
        self._average.set_parameters(strip_prefix("average", state))
        self._optimizer.load_state_dict(strip_prefix("average_adam", state))
        self._reservoir.load_state_dict(strip_prefix("reservoir", state))
        if not was_exploring:
            self.use_average()
