"""The CPU engine: NumPy views of the PyTorch weights, and kernels over the legal options."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from maskrl.engine.base import (
    ActionBuffer,
    ActionSample,
    Loss,
    LossDerivative,
    Minibatch,
    PolicyOutputs,
)
from maskrl.engine.legal_sets import LegalSets, row_of_each_column
from maskrl.engine.normalizer import Normalizer
from maskrl.engine.numba_trunk import (
    MLPLayout,
    aligned_empty,
    array_trunk,
    has_mlp_kernel,
    layer_weights,
)
from maskrl.engine.obs_batch import ObsBatch, RNNStates
from maskrl.engine.threads import BackgroundThread, Result
from maskrl.engine.torch_engine import TorchEngine
from maskrl.errors import NonFiniteNetworkError
from maskrl.kernels import fused_actor, masked_head, mlp
from maskrl.networks.actor_critic import ActorCritic, Linear
from maskrl.networks.nan_trace import non_finite_output
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.spec.actions import ActionSpec

DENSE_SHARE = 0.15
"""With more of the options legal than this, one matrix product beats a dot product for each."""

WORTH_A_THREAD = 4_000_000
"""From this many multiplications in the critic's forward pass, a second thread saves time."""

_act: Callable[..., bool] = fused_actor.act  # mypy cannot count unpacked arguments.


class _Parameter(NamedTuple):
    """A parameter and its gradient, as arrays that share their memory with PyTorch's."""

    value: ndarray
    gradient: ndarray

    @classmethod
    def of(cls, parameter: Tensor) -> "_Parameter":
        return cls(parameter.detach().numpy(), cast(Tensor, parameter.grad).numpy())


class _SparseSoftmax(NamedTuple):
    """A batch's distribution over its legal options: the first arguments of the scoring kernels."""

    outputs: ndarray
    probs: ndarray
    segments: ndarray
    columns: ndarray


class NumbaEngine(TorchEngine):
    """The fast engine. It equals `TorchEngine` up to rounding, and leaves the rare calls to it."""

    def __init__(self, network: ActorCritic, normalizer: Normalizer, actions: ActionSpec) -> None:
        super().__init__(network, normalizer)
        self._actions = actions
        self._actor = array_trunk(network, network.actor)
        self._critic = None if network.critic is None else array_trunk(network, network.critic)
        head = cast(Linear, network.head)
        self._weight = _Parameter.of(head.weight)
        self._bias = _Parameter.of(head.bias)
        self._log_std = _Parameter.of(network.log_std)
        self._value_weight = _Parameter.of(network.value.weight)
        self._value_bias = _Parameter.of(network.value.bias)
        self._scratch_arrays: dict[str, ndarray] = {}

        self._fused: tuple[object, ...] | None = None
        """The arguments of `fused_actor.act` that never change, if it can run the actor."""
        if has_mlp_kernel(network.actor):
            self._fused = (
                normalizer.constants(),
                *MLPLayout.of(network, network.actor),
                self._weight.value,
                self._bias.value,
                self._log_std.value,
                actions.offsets,
            )

        self._background: BackgroundThread | None = None
        """Runs the critic beside the actor. The results are the same to the bit."""
        self._critic_weights = 0
        if network.critic is not None and has_mlp_kernel(network.critic):
            self._critic_weights = layer_weights(network.critic)

    # Sampling. The fused kernel only says whether all went well. If not, the general path runs,
    # and repairs the mask or names the fault.

    def sample(
        self, obs: ObsBatch, noise: ndarray | None, legal: LegalSets | None = None
    ) -> ActionSample:
        if self._fused is None or obs.spec.constraints:
            return super().sample(obs, noise, legal)
        count = len(obs.features)
        sample = self._empty_sample(count)
        if legal is None:
            sets = fused_actor.NO_LEGAL_SETS
        else:
            sets = legal.rows, legal.starts, legal.counts, legal.words
        is_done = _act(
            obs.features,
            obs.flat_mask,
            *self._fused,
            *sets,
            0,
            masked_head.NO_NOISE if noise is None else noise,
            sample.discrete,
            sample.continuous,
            sample.log_probs,
        )
        if not is_done:
            return super().sample(obs, noise, legal)
        if legal is not None:
            legal.rows += count
        return sample

    def sample_into(self, obs: ObsBatch, buffer: ActionBuffer) -> RNNStates:
        """Write in place, since slicing the buffer would cost more than the network does."""
        if self._fused is None or obs.spec.constraints:
            return super().sample_into(obs, buffer)
        legal = buffer.legal
        is_done = _act(
            obs.features,
            obs.flat_mask,
            *self._fused,
            legal.rows,
            legal.starts,
            legal.counts,
            legal.words,
            legal.rows,
            buffer.noise,
            buffer.discrete,
            buffer.continuous,
            buffer.log_probs,
        )
        if not is_done:
            return super().sample_into(obs, buffer)
        legal.rows += len(obs.features)
        return None

    def _sample_independent(
        self, inputs: ndarray, legal: LegalSets, noise: ndarray | None, rnn_states: RNNStates
    ) -> ActionSample:
        sample = self._empty_sample(len(inputs))
        is_finite = masked_head.sample(
            self._actor(inputs),
            self._weight.value,
            self._bias.value,
            self._log_std.value,
            legal.starts,
            legal.counts,
            legal.words,
            self._actions.offsets,
            legal.rows - len(inputs),
            masked_head.NO_NOISE if noise is None else noise,
            sample.discrete,
            sample.continuous,
            sample.log_probs,
        )
        if not is_finite:
            raise non_finite_output(self._network, inputs)
        return sample

    def _empty_sample(self, count: int) -> ActionSample:
        return ActionSample(
            np.empty((count, self._actions.discrete_count), np.int64),
            np.empty((count, self._actions.continuous_count), np.float32),
            np.empty(count, np.float32),
        )

    # Scoring

    def log_probs(self, batch: Minibatch) -> ndarray:
        softmax = self._softmax(self._actor(batch.inputs), batch.inputs, batch.legal, batch.rows)
        log_probs, _ = self._score(softmax, batch)
        return log_probs

    def probs(self, inputs: ndarray, legal: LegalSets) -> ndarray:
        softmax = self._softmax(self._actor(inputs), inputs, legal, np.arange(legal.rows))
        probs = np.zeros((len(inputs), len(self._bias.value)), np.float32)
        probs[row_of_each_column(softmax.segments), softmax.columns] = softmax.probs
        return probs[:, : self._actions.width]

    def _run_critic(self, inputs: ndarray, rnn_states: RNNStates) -> ndarray:
        trunk = self._critic or self._actor
        return self._value_head(trunk(inputs))

    def _value_head(self, hidden: ndarray) -> ndarray:
        values = np.empty(len(hidden), np.float32)
        mlp.value_forward(hidden, self._value_weight.value, self._value_bias.value, values)
        return values

    def _softmax(
        self, hidden: ndarray, inputs: ndarray, legal: LegalSets, rows: ndarray
    ) -> _SparseSoftmax:
        segments, columns = legal.columns(rows)
        outputs = np.empty(len(columns), np.float32)
        probs = np.empty(len(columns), np.float32)
        is_dense = self._is_dense(segments, columns)
        linear = masked_head.dense_linear if is_dense else masked_head.sparse_linear
        linear(hidden, self._weight.value, self._bias.value, segments, columns, outputs)
        if not masked_head.softmax(outputs, segments, probs):
            raise non_finite_output(self._network, inputs)
        return _SparseSoftmax(outputs, probs, segments, columns)

    def _score(self, softmax: _SparseSoftmax, batch: Minibatch) -> tuple[ndarray, ndarray]:
        """Compute each action's log-probability, and the entropy."""
        log_probs = np.empty(len(batch.rows), np.float32)
        entropies = np.empty(len(batch.rows), np.float32)
        masked_head.score(
            *softmax,
            self._actions.offsets,
            self._log_std.value,
            batch.discrete,
            batch.continuous,
            log_probs,
            entropies,
        )
        return log_probs, entropies

    def _is_dense(self, segments: ndarray, columns: ndarray) -> bool:
        return len(columns) > DENSE_SHARE * len(segments) * len(self._bias.value)

    # Gradients

    def backpropagate(
        self,
        batch: Minibatch,
        targets: ndarray,
        loss: Loss,
        derivative: LossDerivative | None = None,
    ) -> dict[str, float]:
        """Run the network by kernels both ways. Autograd differentiates at most the loss."""
        critic = self._critic
        critic_result = None if critic is None else self._start(critic.forward, batch.inputs)
        hidden = self._actor.forward(batch.inputs)
        softmax = self._softmax(hidden, batch.inputs, batch.legal, batch.rows)
        log_probs, entropies = self._score(softmax, batch)
        critic_hidden = hidden if critic_result is None else critic_result()
        policy_outputs = PolicyOutputs(log_probs, entropies, self._value_head(critic_hidden))

        batch_targets = targets.take(batch.rows, 0)
        if derivative is None:
            d_policy_outputs, metrics = _differentiate(loss, policy_outputs, batch_targets)
        else:
            d_policy_outputs, metrics = derivative(policy_outputs, batch_targets)

        critic_done = None
        if critic is not None:
            d_critic = self._scratch("d_critic", critic_hidden)
            self._value_backward(critic_hidden, d_policy_outputs.values, d_critic, accumulate=False)
            critic_done = self._start(critic.backward, d_critic)
        d_hidden = self._head_backward(hidden, softmax, batch, d_policy_outputs)
        if critic is None:
            self._value_backward(hidden, d_policy_outputs.values, d_hidden, accumulate=True)
        self._actor.backward(d_hidden)
        if critic_done is not None:
            critic_done()
        return metrics

    def _head_backward(
        self,
        hidden: ndarray,
        softmax: _SparseSoftmax,
        batch: Minibatch,
        d_policy_outputs: PolicyOutputs[ndarray],
    ) -> ndarray:
        """Backpropagate through the distribution and the last layer. Returns `d_hidden`."""
        masked_head.score_backward(
            *softmax,
            self._actions.offsets,
            self._log_std.value,
            batch.discrete,
            batch.continuous,
            d_policy_outputs.log_probs,
            d_policy_outputs.entropies,
            self._log_std.gradient,
        )
        d_outputs, _, segments, columns = softmax
        d_hidden = self._scratch("d_hidden", hidden)
        if self._is_dense(segments, columns):
            backward = masked_head.dense_linear_backward
        else:
            backward = masked_head.sparse_linear_backward
        weight, d_weight = self._weight
        d_bias = self._bias.gradient
        backward(hidden, weight, segments, columns, d_outputs, d_hidden, d_weight, d_bias)
        return d_hidden

    def _value_backward(
        self, hidden: ndarray, d_values: ndarray, d_hidden: ndarray, accumulate: bool
    ) -> None:
        weight, d_weight = self._value_weight
        d_bias = self._value_bias.gradient
        mlp.value_backward(hidden, weight, d_values, accumulate, d_hidden, d_weight, d_bias)

    def _scratch(self, name: str, like: ndarray) -> ndarray:
        """Return room that is kept between minibatches, since fresh arrays cost page faults."""
        array = self._scratch_arrays.get(name)
        if array is None or len(array) < len(like):
            array = self._scratch_arrays[name] = aligned_empty(*like.shape)
        return array[: len(like)]

    def _start(self, work: Callable[[ndarray], Result], rows: ndarray) -> Callable[[], Result]:
        """Return a function that gives the work's result. It runs in the background if it pays."""
        if self._background is None or len(rows) * self._critic_weights < WORTH_A_THREAD:
            return partial(work, rows)
        return self._background.submit(partial(work, rows))

    # Speed

    def torch_threads(self, wanted: int | None, available: int) -> int:
        return super().torch_threads(wanted, available) if self._fused is None else 1

    @contextmanager
    def own_threads(self, count: int) -> Iterator[None]:
        if count == 1 or self._fused is None:
            yield
            return
        with closing(BackgroundThread()) as thread:
            self._background = thread
            try:
                yield
            finally:
                self._background = None

    def warm_up(self, obs: ObsBatch, noise: ndarray) -> None:
        legal = LegalSets(self._actions, 2)
        inputs = self._normalizer.apply(obs.features)
        with suppress(NonFiniteNetworkError):  # An encoder need not make sense of zeros.
            if not obs.spec.constraints:
                self.sample(obs, noise, legal)
            legal.append(obs.flat_mask, obs.repair, obs.locate)
            self._sample_independent(inputs, legal, noise, None)


@with_torch_defaults
@torch.enable_grad()
def _differentiate(
    loss: Loss, policy_outputs: PolicyOutputs[ndarray], targets: ndarray
) -> tuple[PolicyOutputs[ndarray], dict[str, float]]:
    """Find a loss's gradient at the policy's outputs by autograd."""
    leaves = PolicyOutputs(*(torch.from_numpy(array).requires_grad_() for array in policy_outputs))
    value, metrics = loss(leaves, torch.from_numpy(targets))
    d_leaves = torch.autograd.grad(value, leaves, materialize_grads=True)
    d_policy_outputs = PolicyOutputs(*(x.detach().contiguous().numpy() for x in d_leaves))
    return d_policy_outputs, {name: metric.item() for name, metric in metrics.items()}
