"""The CPU engine: NumPy views of the PyTorch weights, and kernels over the legal options."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray

from maskrl.policy import head_kernels
from maskrl.policy.diagnose import non_finite_output
from maskrl.policy.engine import Batch, Drawn, States
from maskrl.policy.fast_trunk import Scratch, Views, fast_trunk
from maskrl.policy.jit import kernel
from maskrl.policy.legal import LegalSets
from maskrl.policy.network import Layer, Network
from maskrl.spec.actions import ActionSpec

DENSE_SHARE = 0.15
"""With more of the options legal than this, one matrix product beats a dot product for each."""

_NO_NOISE = np.empty((0, 0), np.float32)

Backward = Callable[[ndarray, ndarray, ndarray], None]


class _Softmax(NamedTuple):
    """The first four arguments of the scoring kernels."""

    outputs: ndarray
    probs: ndarray
    bounds: ndarray
    columns: ndarray


class FastEngine:
    """For independent parts and no memory. Equal to `ReferenceEngine` up to rounding."""

    def __init__(self, network: Network, actions: ActionSpec) -> None:
        self._network, self._actions = network, actions
        self._actor = fast_trunk(network.actor)
        self._critic = None if network.critic is None else fast_trunk(network.critic)
        head = cast(Layer, network.head)
        self._weight, self._bias = Views.of(head.weight), Views.of(head.bias)
        self._log_std = Views.of(network.log_std)
        self._value_weight = Views.of(network.value.weight)
        self._value_bias = Views.of(network.value.bias)
        self._scratch = Scratch()

    def choose(
        self, inputs: ndarray, legal: LegalSets, noise: ndarray | None, states: States = None
    ) -> Drawn:
        actions, count = self._actions, len(inputs)
        choices = np.empty((count, actions.choice_count), np.int64)
        numbers = np.empty((count, actions.number_count), np.float32)
        log_probs = np.empty(count, np.float32)
        finite = head_kernels.choose(
            self._actor(inputs),
            self._weight.value,
            self._bias.value,
            self._log_std.value,
            legal.starts,
            legal.words,
            actions.offsets,
            legal.rows - count,
            _NO_NOISE if noise is None else noise,
            choices,
            numbers,
            log_probs,
        )
        if not finite:
            raise non_finite_output(self._network, inputs)
        return Drawn(choices, numbers, log_probs)

    def log_probs(self, batch: Batch) -> ndarray:
        softmax = self._softmax(self._actor(batch.inputs), batch.inputs, batch.legal, batch.rows)
        return self._score(softmax, batch)[0]

    def probs(self, inputs: ndarray, legal: LegalSets) -> ndarray:
        _, probs, bounds, columns = self._softmax(
            self._actor(inputs), inputs, legal, np.arange(legal.rows)
        )
        table = np.zeros((len(inputs), len(self._bias.value)), np.float32)
        table[np.repeat(np.arange(len(inputs)), bounds[:, -1] - bounds[:, 0]), columns] = probs
        return table[:, : self._actions.width]

    def values(self, inputs: ndarray, states: States = None) -> ndarray:
        values = self._values((self._critic or self._actor)(inputs))
        if not np.isfinite(values).all():
            raise non_finite_output(self._network, inputs)
        return values

    def score(self, batch: Batch) -> tuple[ndarray, ndarray, ndarray, Backward]:
        """(log-probabilities, entropies, values, backward).

        `backward` takes a loss's gradients at those three and fills in the network's gradients,
        which must be zero. It can be called once, before the next `score`.
        """
        hidden = self._actor.forward(batch.inputs)
        critic_hidden = hidden if self._critic is None else self._critic.forward(batch.inputs)
        softmax = self._softmax(hidden, batch.inputs, batch.legal, batch.rows)

        def backward(d_log_probs: ndarray, d_entropies: ndarray, d_values: ndarray) -> None:
            head_kernels.score_backward(
                *softmax,
                self._actions.offsets,
                self._log_std.value,
                batch.choices,
                batch.numbers,
                d_log_probs,
                d_entropies,
                self._log_std.gradient,
            )
            d_hidden = self._head_backward(hidden, softmax)
            if self._critic is None:
                self._value_backward(hidden, d_values, d_hidden, add=True)
            else:
                d_critic = self._scratch("d_critic", *critic_hidden.shape)
                self._value_backward(critic_hidden, d_values, d_critic, add=False)
                self._critic.backward(d_critic)
            self._actor.backward(d_hidden)

        return *self._score(softmax, batch), self._values(critic_hidden), backward

    def _values(self, hidden: ndarray) -> ndarray:
        return np.dot(hidden, self._value_weight.value[0]) + self._value_bias.value

    def _is_dense(self, bounds: ndarray, columns: ndarray) -> bool:
        return len(columns) > DENSE_SHARE * len(bounds) * len(self._bias.value)

    def _softmax(
        self, hidden: ndarray, inputs: ndarray, legal: LegalSets, rows: ndarray
    ) -> _Softmax:
        bounds, columns = legal.columns(rows)
        outputs, probs = np.empty(len(columns), np.float32), np.empty(len(columns), np.float32)
        weight, bias = self._weight.value, self._bias.value
        if self._is_dense(bounds, columns):
            head_kernels.gather(np.dot(hidden, weight.T), bias, bounds, columns, outputs)
        else:
            head_kernels.sparse_linear(hidden, weight, bias, bounds, columns, outputs)
        if not head_kernels.softmax(outputs, bounds, probs):
            raise non_finite_output(self._network, inputs)
        return _Softmax(outputs, probs, bounds, columns)

    def _score(self, softmax: _Softmax, batch: Batch) -> tuple[ndarray, ndarray]:
        count = len(batch.rows)
        log_probs, entropies = np.empty(count, np.float32), np.empty(count, np.float32)
        offsets, log_std = self._actions.offsets, self._log_std.value
        head_kernels.score(
            *softmax, offsets, log_std, batch.choices, batch.numbers, log_probs, entropies
        )
        return log_probs, entropies

    def _head_backward(self, hidden: ndarray, softmax: _Softmax) -> ndarray:
        d_outputs, _, bounds, columns = softmax
        (weight, d_weight), d_bias = self._weight, self._bias.gradient
        d_hidden = self._scratch("d_hidden", *hidden.shape)
        if self._is_dense(bounds, columns):
            d_products = self._scratch("d_products", len(hidden), len(d_bias))
            head_kernels.scatter(d_outputs, bounds, columns, d_products, d_bias)
            np.dot(d_products.T, hidden, d_weight)
            np.dot(d_products, weight, d_hidden)
        else:
            head_kernels.sparse_linear_backward(
                hidden, weight, bounds, columns, d_outputs, d_hidden, d_weight, d_bias
            )
        return d_hidden

    def _value_backward(
        self, hidden: ndarray, d_values: ndarray, d_hidden: ndarray, add: bool
    ) -> None:
        weight, d_weight = self._value_weight
        _value_backward(
            hidden, weight, d_values, add, d_hidden, d_weight, self._value_bias.gradient
        )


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
