"""The Q-learner of DQN, CQL and fitted Q evaluation, which differ in the data that they give it.

Q is an ordinary policy, read as a dueling network (Wang et al. 2016, arXiv:1511.06581):

    Q(s, a) = V(s) + tau (log pi(a | s) + H(pi(. | s))),

as in O'Donoghue et al. (2017, arXiv:1611.01626). The bracket is a's logit less the mean logit under
pi, summed over the parts of the action. So the likeliest action has the highest Q, V is the mean
of Q under pi, and the engine leaves illegal actions out of both, as it does for every loss.

- `QLearner.learn_from` is one round: targets for many transitions, and then their minibatches.
- `q_loss` is the loss. The CPU engine runs `q_loss_derivative` in its place.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskrl.algorithms.q_learning.settings import QSettings
from maskrl.buffers.replay import States, Transitions
from maskrl.engine.base import Array, Minibatch, PolicyOutputs
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import ObsBatch
from maskrl.errors import NonFiniteNetworkError, nowhere
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics, mean_by_name
from maskrl.training.data_parallel import IN_PROCESS, Compute
from maskrl.training.learner import check_step_is_finite
from maskrl.training.optimizer import Adam
from maskrl.training.value_scale import back_up_values, set_value_scale, shrink_values

_SCALE_STEPS = 200
"""Over about how many optimiser steps the unit of Q-values follows the size of the targets."""


class QCoefficients(NamedTuple):
    """The constants of `q_loss`."""

    temperature: float
    td: float
    conservative: float


class QLearner:
    """A Q-network with its target network and its optimiser.

    The target network is a running mean of the learning one. It is the steadier of the two, so it
    is the one that acts and is saved: `model`.
    """

    def __init__(
        self,
        model: Model,
        settings: QSettings,
        conservative: float = 0.0,
        compute: Compute = IN_PROCESS,
    ) -> None:
        self._compute = compute
        self.model = model
        self.online = copy.deepcopy(model)
        self.optimizer = Adam(self.online.network, fused=model.fast)
        self._settings = settings
        self.temperature = settings.temperature_for(model.spec)
        self._coefficients = QCoefficients(self.temperature, settings.value_coef, conservative)
        self._weights_as_left = model.network.weights.clone()

    def learn_from(self, transitions: Transitions, lr: float) -> Metrics:
        """Take an optimiser step for each minibatch of these transitions, in their order."""
        self.follow_outside_changes()
        targets = transitions.rewards + transitions.discounts * self.next_values(transitions)
        batch = self.as_minibatch(transitions.states, transitions.discrete)
        return self.regress(batch, targets, transitions.is_known, lr)

    def next_values(self, transitions: Transitions) -> np.ndarray:
        """Return the target network's value of the learning one's best legal action.

        That is double Q-learning (van Hasselt et al. 2016, arXiv:1509.06461). Where a trajectory
        stops at an observation that has no mask, V stands in, which needs none.
        """
        model = self.model
        features, flat_mask = transitions.next_states
        values = np.zeros(len(features))
        is_needed = transitions.discounts > 0
        has_mask = flat_mask.any(1)
        if (rows := np.flatnonzero(is_needed & has_mask)).size:
            states = States(features[rows], flat_mask[rows])
            legal = LegalSets(model.spec.actions, len(rows))
            best = self.online.engine.sample(self._obs_batch(states), None, legal)
            inputs = model.normalizer.apply(states.features)
            batch = Minibatch(inputs, legal, np.arange(len(rows)), best.discrete, best.continuous)
            values[rows] = self.q_values(batch)
        if (rows := np.flatnonzero(is_needed & ~has_mask)).size:
            inputs = model.normalizer.apply(features[rows])
            values[rows] = model.value_scale * model.engine.values(inputs)
        return values

    def q_values(self, batch: Minibatch) -> np.ndarray:
        """Return the target network's Q of these actions, in the environment's units."""
        outputs = self.model.engine.outputs(batch)
        return self.model.value_scale * dueling_q(outputs, self.temperature)

    def as_minibatch(self, states: States, discrete: np.ndarray) -> Minibatch:
        no_numbers = np.empty((len(discrete), 0), np.float32)
        taken = self._obs_batch(states).follow(discrete, no_numbers)
        inputs = self.model.normalizer.apply(states.features)
        return Minibatch(inputs, taken.legal, np.arange(len(inputs)), discrete, no_numbers)

    def regress(
        self, batch: Minibatch, targets: np.ndarray, is_known: np.ndarray, lr: float
    ) -> Metrics:
        """Move Q towards fixed targets a minibatch at a time, and the target network after it."""
        online = self.online
        settings = self._settings
        count = math.ceil(len(targets) / settings.minibatch_size)
        minibatches = batch.split(math.ceil(len(targets) / count))
        self._rescale(targets[is_known], len(minibatches))
        target_rows = np.stack([targets / online.value_scale, is_known], 1, dtype=np.float32)
        loss = partial(q_loss, self._coefficients)
        derivative = partial(q_loss_derivative, self._coefficients)

        history = []
        self.optimizer.zero_grad()
        for minibatch in minibatches:
            metrics = self._compute.backpropagate(online, minibatch, target_rows, loss, derivative)
            gradient_norm = self.optimizer.step(minibatch, lr, settings.max_grad_norm)
            check_step_is_finite(online, minibatch, gradient_norm, metrics)
            history.append(metrics | {"gradient_norm": gradient_norm})
        self._move_target(len(minibatches))

        means = mean_by_name(history)
        return means | {"q": means["q"] * online.value_scale, "minibatches": len(history), "lr": lr}

    def follow_outside_changes(self) -> None:
        """Take on the model's statistics, and any weights that its owner has given it."""
        self.online.set_statistics(self.model.get_statistics())
        if not torch.equal(self.model.network.weights, self._weights_as_left):
            self.online.network.weights.copy_(self.model.network.weights)
            self._weights_as_left.copy_(self.model.network.weights)

    def _rescale(self, targets: np.ndarray, steps: int) -> None:
        """Keep the targets near a size of 1."""
        mean_square = float(np.mean(targets**2)) if len(targets) else 0.0
        if not math.isfinite(mean_square) or mean_square > 1e60:
            raise NonFiniteNetworkError("The Q-values have grown without bound. Lower lr or gamma.")
        old_scale = self.model.value_scale
        rate = min(steps / _SCALE_STEPS, 1) if self.optimizer.steps else 0.0
        scale = math.sqrt(old_scale**2 + rate * (mean_square - old_scale**2)) or old_scale
        for model in (self.model, self.online):
            set_value_scale(model, scale)

    def _move_target(self, steps: int) -> None:
        weights = self.model.network.weights
        rate = 1 - (1 - self._settings.target_rate) ** steps
        weights.lerp_(self.online.network.weights, rate)
        self._weights_as_left.copy_(weights)
        if not math.isfinite(weights.sum()):
            raise NonFiniteNetworkError("The update left weights that are NaN or Inf. Lower lr.")

    def _obs_batch(self, states: States) -> ObsBatch:
        spec = self.model.spec
        return ObsBatch(spec, *states, (), spec.repair_mask, nowhere)

    def back_up(self) -> Callable[[], None]:
        """Return a function that puts both networks and the optimiser back as they are now."""
        self.follow_outside_changes()
        model = self.model
        weights = model.get_weights()
        undo_scales = [back_up_values(model), back_up_values(self.online)]
        undo_steps = self.optimizer.back_up()

        def roll_back() -> None:
            undo_steps()
            model.set_weights(weights)
            for undo_scale in undo_scales:
                undo_scale()
            self._weights_as_left.copy_(model.network.weights)

        return roll_back

    def state_dict(self) -> StateDict:
        self.follow_outside_changes()
        state = add_prefix("online", self.online.get_parameters())
        return state | add_prefix("adam", self.optimizer.state_dict())

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self.online.load_state_dict(self.model.state_dict())
        self.online.set_parameters(strip_prefix("online", state))
        self.optimizer.load_state_dict(strip_prefix("adam", state))
        self._weights_as_left.copy_(self.model.network.weights)


def start_at_zero(model: Model, rewards: np.ndarray) -> None:
    """Give a new model Q-values near 0, in a unit that suits these rewards."""
    model.value_scale = math.sqrt(np.mean(rewards**2)) or 1.0
    shrink_values(model)


def joined_metrics(rounds: Iterable[Metrics]) -> Metrics:
    """Return the metrics of several calls of `QLearner.learn_from` as one row."""
    rounds = list(rounds)
    return mean_by_name(rounds) | {"minibatches": sum(x["minibatches"] for x in rounds)}


def dueling_q(outputs: PolicyOutputs[Array], temperature: float) -> Array:
    return outputs.values + temperature * (outputs.log_probs + outputs.entropies)


def q_loss(
    coef: QCoefficients, new: PolicyOutputs[Tensor], target_rows: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute the loss on a minibatch, and the means to log. It is the mean of

        c (Q(s, a) - y)^2 / 2 + alpha (log sum_b exp Q(s, b) - Q(s, a)),

    with Q and y in units of tau. The second term is CQL's (Kumar et al. 2020, arXiv:2006.04779),
    with b over the legal actions. Its bracket is -log pi(a | s). Each row of `target_rows` is y,
    and whether there is one.

    The error is squared and not clipped, so that Q is a mean also where losses are rare and large.
    A change here needs the same change in `q_loss_derivative`.
    """
    targets, is_known = target_rows.T
    q = dueling_q(new, coef.temperature)
    td_loss = (is_known * ((q - targets) / coef.temperature) ** 2).mean() / 2
    log_likelihood = new.log_probs.mean()
    loss = coef.td * td_loss - coef.conservative * log_likelihood
    return loss, {"td_loss": td_loss, "q": q.mean(), "log_likelihood": log_likelihood}


def q_loss_derivative(
    coef: QCoefficients, new: PolicyOutputs[np.ndarray], target_rows: np.ndarray
) -> tuple[PolicyOutputs[np.ndarray], Metrics]:
    """Differentiate `q_loss` by hand, to save the cost of autograd. Tests hold the two equal."""
    share = 1 / len(target_rows)
    q = dueling_q(new, coef.temperature)
    errors = (q - target_rows[:, 0]) * target_rows[:, 1] / coef.temperature
    d_entropies = errors * (share * coef.td)
    d_log_probs = d_entropies - share * coef.conservative
    d_values = d_entropies / coef.temperature
    return PolicyOutputs(d_log_probs, d_entropies, d_values), {
        "td_loss": share * float(errors @ errors) / 2,
        "q": share * float(q.sum()),
        "log_likelihood": share * float(new.log_probs.sum()),
    }
