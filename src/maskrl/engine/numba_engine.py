"""The CPU engine: NumPy views of the PyTorch weights, and kernels over the legal options."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray

from maskrl.engine.background import BackgroundThread, Result
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.numba_trunk import Scratch, Views, fast_trunk, runs_by_hand
from maskrl.engine.torch_engine import ActionSample, Minibatch, RNNStates
from maskrl.kernels import masked_head
from maskrl.kernels.jit import kernel
from maskrl.networks.actor_critic import ActorCritic, Linear
from maskrl.networks.nan_trace import non_finite_output
from maskrl.spec.actions import ActionSpec

DENSE_SHARE = 0.15
"""With more of the options legal than this, one matrix product beats a dot product for each."""

WORTH_A_THREAD = 4_000_000
"""Multiplications in the critic's forward pass, from which a second thread saves time."""

Backward = Callable[[ndarray, ndarray, ndarray], None]


class _Softmax(NamedTuple):
    """The first four arguments of the scoring kernels."""

    outputs: ndarray
    probs: ndarray
    bounds: ndarray
    columns: ndarray


class NumbaEngine:
    """For independent parts and no memory. Equal to `ReferenceEngine` up to rounding."""

    def __init__(self, network: ActorCritic, actions: ActionSpec) -> None:
        self._network, self._actions = network, actions
        self._actor = fast_trunk(network, network.actor)
        self._critic = None if network.critic is None else fast_trunk(network, network.critic)
        head = cast(Linear, network.head)
        self._weight, self._bias = Views.of(head.weight), Views.of(head.bias)
        self._log_std = Views.of(network.log_std)
        self._value_weight = Views.of(network.value.weight)
        self._value_bias = Views.of(network.value.bias)
        self._scratch = Scratch()
        self.helper: BackgroundThread | None = None
        """Runs the critic beside the actor. The results are the same to the bit."""
        self._critic_size = 0
        if network.critic is not None and runs_by_hand(network.critic):
            self._critic_size = sum(x.numel() for x in network.critic.layers.parameters())

    def choose(
        self, inputs: ndarray, legal: LegalSets, noise: ndarray | None, rnn_states: RNNStates = None
    ) -> ActionSample:
        actions, count = self._actions, len(inputs)
        discrete = np.empty((count, actions.discrete_count), np.int64)
        continuous = np.empty((count, actions.continuous_count), np.float32)
        log_probs = np.empty(count, np.float32)
        finite = masked_head.choose(
            self._actor(inputs),
            self._weight.value,
            self._bias.value,
            self._log_std.value,
            legal.starts,
            legal.counts,
            legal.words,
            actions.offsets,
            legal.rows - count,
            masked_head.NO_NOISE if noise is None else noise,
            discrete,
            continuous,
            log_probs,
        )
        if not finite:
            raise non_finite_output(self._network, inputs)
        return ActionSample(discrete, continuous, log_probs)

    def log_probs(self, batch: Minibatch) -> ndarray:
        softmax = self._softmax(self._actor(batch.inputs), batch.inputs, batch.legal, batch.rows)
        return self._score(softmax, batch)[0]

    def probs(self, inputs: ndarray, legal: LegalSets) -> ndarray:
        _, probs, bounds, columns = self._softmax(
            self._actor(inputs), inputs, legal, np.arange(legal.rows)
        )
        table = np.zeros((len(inputs), len(self._bias.value)), np.float32)
        table[np.repeat(np.arange(len(inputs)), bounds[:, -1] - bounds[:, 0]), columns] = probs
        return table[:, : self._actions.width]

    def values(self, inputs: ndarray, rnn_states: RNNStates = None) -> ndarray:
        values = self._values((self._critic or self._actor)(inputs))
        if not np.isfinite(values).all():
            raise non_finite_output(self._network, inputs)
        return values

    def score(self, batch: Minibatch) -> tuple[ndarray, ndarray, ndarray, Backward]:
        """(log-probabilities, entropies, values, backward).

        `backward` takes a loss's gradients at those three and fills in the network's gradients,
        which must be zero. It can be called once, before the next `score`.
        """
        inputs, critic = batch.inputs, self._critic
        critic_result = None if critic is None else self._beside(critic.forward, inputs)
        hidden = self._actor.forward(inputs)
        softmax = self._softmax(hidden, inputs, batch.legal, batch.rows)
        scores = self._score(softmax, batch)
        critic_hidden = hidden if critic_result is None else critic_result()

        def backward(d_log_probs: ndarray, d_entropies: ndarray, d_values: ndarray) -> None:
            critic_done = None
            if critic is not None:
                d_critic = self._scratch("d_critic", *critic_hidden.shape)
                self._value_backward(critic_hidden, d_values, d_critic, add=False)
                critic_done = self._beside(critic.backward, d_critic)
            masked_head.score_backward(
                *softmax,
                self._actions.offsets,
                self._log_std.value,
                batch.discrete,
                batch.continuous,
                d_log_probs,
                d_entropies,
                self._log_std.gradient,
            )
            d_hidden = self._head_backward(hidden, softmax)
            if critic is None:
                self._value_backward(hidden, d_values, d_hidden, add=True)
            self._actor.backward(d_hidden)
            if critic_done is not None:
                critic_done()

        return *scores, self._values(critic_hidden), backward

    def _beside(self, work: Callable[[ndarray], Result], rows: ndarray) -> Callable[[], Result]:
        """A function that gives the work's result. The helper starts on it now, if that pays."""
        if self.helper is None or len(rows) * self._critic_size < WORTH_A_THREAD:
            return partial(work, rows)
        return self.helper.submit(partial(work, rows))

    def _values(self, hidden: ndarray) -> ndarray:
        values = np.empty(len(hidden), np.float32)
        _value(hidden, self._value_weight.value, self._value_bias.value, values)
        return values

    def _is_dense(self, bounds: ndarray, columns: ndarray) -> bool:
        return len(columns) > DENSE_SHARE * len(bounds) * len(self._bias.value)

    def _softmax(
        self, hidden: ndarray, inputs: ndarray, legal: LegalSets, rows: ndarray
    ) -> _Softmax:
        bounds, columns = legal.columns(rows)
        outputs, probs = np.empty(len(columns), np.float32), np.empty(len(columns), np.float32)
        is_dense = self._is_dense(bounds, columns)
        linear = masked_head.dense_linear if is_dense else masked_head.sparse_linear
        linear(hidden, self._weight.value, self._bias.value, bounds, columns, outputs)
        if not masked_head.softmax(outputs, bounds, probs):
            raise non_finite_output(self._network, inputs)
        return _Softmax(outputs, probs, bounds, columns)

    def _score(self, softmax: _Softmax, batch: Minibatch) -> tuple[ndarray, ndarray]:
        count = len(batch.rows)
        log_probs, entropies = np.empty(count, np.float32), np.empty(count, np.float32)
        offsets, log_std = self._actions.offsets, self._log_std.value
        masked_head.score(
            *softmax, offsets, log_std, batch.discrete, batch.continuous, log_probs, entropies
        )
        return log_probs, entropies

    def _head_backward(self, hidden: ndarray, softmax: _Softmax) -> ndarray:
        d_outputs, _, bounds, columns = softmax
        (weight, d_weight), d_bias = self._weight, self._bias.gradient
        d_hidden = self._scratch("d_hidden", *hidden.shape)
        is_dense = self._is_dense(bounds, columns)
        backward = (
            masked_head.dense_linear_backward if is_dense else masked_head.sparse_linear_backward
        )
        backward(hidden, weight, bounds, columns, d_outputs, d_hidden, d_weight, d_bias)
        return d_hidden

    def _value_backward(
        self, hidden: ndarray, d_values: ndarray, d_hidden: ndarray, add: bool
    ) -> None:
        weight, d_weight = self._value_weight
        _value_backward(
            hidden, weight, d_values, add, d_hidden, d_weight, self._value_bias.gradient
        )


@kernel
def _value(hidden: ndarray, weight: ndarray, bias: ndarray, values: ndarray) -> None:
    for row in range(len(hidden)):
        total = np.float32(0)
        for i in range(hidden.shape[1]):
            total += hidden[row, i] * weight[0, i]
        values[row] = total + bias[0]


@kernel
def _value_backward(
    hidden: ndarray,
    weight: ndarray,
    d_values: ndarray,
    add: bool,
    d_hidden: ndarray,
    d_weight: ndarray,
    d_bias: ndarray,
) -> None:
    for row in range(len(hidden)):
        gradient = d_values[row]
        d_bias[0] += gradient
        for i in range(hidden.shape[1]):
            d_weight[0, i] += gradient * hidden[row, i]
        for i in range(hidden.shape[1]):
            d_hidden[row, i] = gradient * weight[0, i] + (
                d_hidden[row, i] if add else np.float32(0)
            )
