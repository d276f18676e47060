"""The CPU engine: NumPy views of the PyTorch weights, and kernels over the legal options."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray

from maskrl.engine.base import (
    ActionBuffer,
    ActionSample,
    Loss,
    LossDerivative,
    Minibatch,
    PolicyOutputs,
    Priors,
)
from maskrl.engine.legal_sets import LegalSets, row_of_each_column
from maskrl.engine.normalizer import Normalizer
from maskrl.engine.numba_decoding import KernelSampler, max_rows_of
from maskrl.engine.numba_heads import DecoderHead, HeadBackward, LinearHead, Parameter
from maskrl.engine.numba_rules import has_kernels_for
from maskrl.engine.numba_trunk import ArrayTrunk, MLPLayout, TrunkPass, has_mlp_kernel
from maskrl.engine.obs_batch import ObsBatch, RNNStates
from maskrl.engine.scratch import Room, Scratch, fresh
from maskrl.engine.threads import BackgroundThread, Result
from maskrl.engine.torch_engine import TorchEngine
from maskrl.errors import NonFiniteNetworkError
from maskrl.kernels import fused_actor, masked_head, mlp, squashed_gaussian
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.heads import AutoregressiveHead
from maskrl.networks.nan_trace import non_finite_output
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.trunk import Linear
from maskrl.spec.actions import ActionSpec

WORTH_A_THREAD = 4_000_000
"""From this many multiplications in the critic's forward pass, a second thread saves time."""

_CACHED_TOKENS = 1024
"""About how many rows of sets fit into the processor's cache with all that attention keeps."""

_act: Callable[..., bool] = fused_actor.act  # mypy cannot count unpacked arguments.


_NO_NUMBERS = np.empty(0, np.float32)


class _SparseSoftmax(NamedTuple):
    """A batch's distribution over its legal options: the first arguments of the scoring kernels."""

    outputs: ndarray
    probs: ndarray
    segments: ndarray
    columns: ndarray


class NumbaEngine(TorchEngine):
    """The fast engine. It equals `TorchEngine` up to rounding, and leaves the rare calls to it."""

    def __init__(
        self, network: ActorCritic, normalizer: Normalizer, actions: ActionSpec, cost_per_logit: int
    ) -> None:
        super().__init__(network, normalizer, cost_per_logit)
        self._actor = ArrayTrunk(network, network.actor)
        self._critic = None if network.critic is None else ArrayTrunk(network, network.critic)
        self._head: LinearHead | DecoderHead
        if isinstance(network.head, AutoregressiveHead):
            self._head = DecoderHead(network, network.head)
        else:
            self._head = LinearHead(network, cast(Linear, network.head))
        self._log_std = Parameter.of(network.log_std)
        self._value_weight = Parameter.of(network.value.weight)
        self._value_bias = Parameter.of(network.value.bias)
        self._actor_room = Scratch()
        self._critic_room = Scratch()
        self._head_room = Scratch()
        self._idle_samplers: WeakKeyDictionary[ActionSpec, list[KernelSampler]]
        self._idle_samplers = WeakKeyDictionary()
        """By a spec's own `actions`. One engine may serve several specs, and several threads."""

        self._has_only_kernels = all(map(has_mlp_kernel, network.trunks()))
        self._fused: tuple[object, ...] | None = None
        """The arguments of `fused_actor.act` that never change, if it can run the actor."""
        is_plain = has_mlp_kernel(network.actor) and not network.rnn_state_size
        is_plain &= network.actor.sets is None
        if is_plain and isinstance(self._head, LinearHead):
            self._fused = (
                normalizer.constants(),
                *MLPLayout.of(network, network.actor),
                self._head.weight.value,
                self._head.bias.value,
                self._log_std.value,
                actions.offsets,
            )

        self._background: BackgroundThread | None = None
        """Runs the critic beside the actor. The results are the same to the bit."""
        self._critic_weights = 0
        if network.critic is not None and has_mlp_kernel(network.critic):
            weights = network.critic.named_parameters()
            self._critic_weights = sum(x.numel() for name, x in weights if name != "table")

    # Sampling. Kernels only say whether all went well. If not, a more general path runs, and
    # repairs the mask or names the fault.

    def sample(
        self, obs: ObsBatch, noise: ndarray | None, legal: LegalSets | None = None
    ) -> ActionSample:
        if obs.spec.constraints or obs.masks.dtype.hasobject or type(self._head) is DecoderHead:
            return self._sample_in_turn(obs, noise, legal)
        if self._fused is None:
            return super().sample(obs, noise, legal)
        count = len(obs.features)
        sample = _empty_sample(obs.spec.actions, count)
        if legal is None:
            sets = fused_actor.NO_LEGAL_SETS
        else:
            sets = legal.rows, legal.starts, legal.counts, legal.words
        is_done = _act(
            obs.features,
            obs.masks,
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
        """Sample straight into the buffer, since slicing it would cost more than the network."""
        if self._fused is None or obs.spec.constraints or obs.masks.dtype.hasobject:
            return super().sample_into(obs, buffer)
        legal = buffer.legal
        is_done = _act(
            obs.features,
            obs.masks,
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
        self, obs: ObsBatch, inputs: ndarray, legal: LegalSets, noise: ndarray | None
    ) -> ActionSample:
        if not isinstance(self._head, LinearHead):
            return super()._sample_independent(obs, inputs, legal, noise)
        sample = _empty_sample(legal.actions, len(inputs))
        trunk, sample.rnn_states = self._read_for_acting(obs, inputs)
        is_finite = masked_head.sample(
            trunk.hidden,
            self._head.weight.value,
            self._head.bias.value,
            self._log_std.value,
            legal.starts,
            legal.counts,
            legal.words,
            legal.actions.offsets,
            legal.rows - len(inputs),
            masked_head.NO_NOISE if noise is None else noise,
            sample.discrete,
            sample.continuous,
            sample.log_probs,
        )
        if not is_finite:
            raise non_finite_output(self._network, inputs)
        return sample

    def _sample_in_turn(
        self, obs: ObsBatch, noise: ndarray | None, legal: LegalSets | None
    ) -> ActionSample:
        """Pick one part after another, by the decoding kernel."""
        spec = obs.spec
        idle = self._idle_samplers.get(spec.actions)
        if idle is None:
            if not has_kernels_for(spec):
                return super().sample(obs, noise, legal)
            idle = self._idle_samplers[spec.actions] = []
        if len(obs.features) > max_rows_of(spec):
            return self._sample_in_blocks(obs, noise, legal)

        try:
            sampler = idle.pop()
        except IndexError:
            sampler = KernelSampler(spec, self._network, self._head)
        inputs = self._normalizer.apply(obs.features, obs.locate)
        trunk, rnn_states = self._read_for_acting(obs, inputs)
        sample = sampler.sample(obs, trunk, noise, legal)
        idle.append(sampler)
        if sample is None:
            return super().sample(obs, noise, legal)
        sample.rnn_states = rnn_states
        return sample

    def _sample_in_blocks(
        self, obs: ObsBatch, noise: ndarray | None, legal: LegalSets | None
    ) -> ActionSample:
        samples = []
        size = max_rows_of(obs.spec)
        for first in range(0, len(obs.features), size):
            rows = slice(first, first + size)
            block = obs.take(rows)
            samples.append(self.sample(block, None if noise is None else noise[rows], legal))
        return ActionSample.concatenate(samples)

    def _read_for_acting(self, obs: ObsBatch, inputs: ndarray) -> tuple[TrunkPass, RNNStates]:
        """Do as `TorchEngine._run_for_acting`. Also returns the next recurrent state."""
        if self._network.rnn_state_size:
            return self._read_with_memory(inputs, obs.rnn_states)
        free = obs.unforced_rows()
        if free is None:
            return self._actor(inputs), None
        return self._actor.on_rows(inputs, free, obs.spec.slots_by_set), None

    def _read_with_memory(self, inputs: ndarray, states: RNNStates) -> tuple[TrunkPass, ndarray]:
        """Run the actor's trunk. Also returns the next recurrent state, the critic's included."""
        next_states = np.empty((len(inputs), self._network.rnn_state_size), np.float32)
        if self._critic is not None:
            self._critic(inputs, fresh, states, None, next_states)
        return self._actor(inputs, fresh, states, None, next_states), next_states

    # Scoring

    def log_probs(self, batch: Minibatch) -> ndarray:
        log_probs = []
        for part in self._split(batch):
            trunk = self._actor(part.inputs, fresh, part.rnn_states, part.lengths)
            softmax, _ = self._softmax(trunk, part, fresh)
            log_probs.append(self._score(softmax, part)[0])
        return np.concatenate(log_probs)

    def outputs(self, batch: Minibatch) -> PolicyOutputs[ndarray]:
        pieces = []
        for part in self._split(batch):
            sequences = part.rnn_states, part.lengths
            actor = critic = self._actor(part.inputs, self._actor_room, *sequences)
            softmax, _ = self._softmax(actor, part, self._head_room)
            if self._critic is not None:
                critic = self._critic(part.inputs, self._critic_room, *sequences)
            pieces.append((*self._score(softmax, part), self._value_head(critic.hidden)))
        return PolicyOutputs(*map(np.concatenate, zip(*pieces, strict=True)))

    def probs(self, inputs: ndarray, legal: LegalSets) -> ndarray:
        if not isinstance(self._head, LinearHead):
            return super().probs(inputs, legal)
        no_action = np.empty((0, 0))
        batch = Minibatch(inputs, legal, np.arange(legal.rows), no_action, no_action)
        softmax, _ = self._softmax(self._actor(inputs), batch, fresh)
        probs = np.zeros((len(inputs), len(self._head.bias.value)), np.float32)
        probs[row_of_each_column(softmax.segments), softmax.columns] = softmax.probs
        return probs[:, : legal.actions.width]

    def priors(self, inputs: ndarray, legal: LegalSets) -> Priors:
        count = len(inputs)
        # No output of a lone part depends on its own action.
        action = np.zeros((count, 1), np.int64), np.empty((count, 0), np.float32)
        batch = Minibatch(inputs, legal, np.arange(count), *action)
        if not isinstance(self._head, LinearHead):
            segments, columns = legal.columns(batch.rows)
            batch.discrete[:, 0] = columns[segments[:, 0]]
        actor = self._actor(inputs)
        softmax, _ = self._softmax(actor, batch, fresh)
        values = self._value_head((actor if self._critic is None else self._critic(inputs)).hidden)
        if not math.isfinite(values.sum()):
            raise non_finite_output(self._network, inputs)
        return Priors(softmax.segments, softmax.columns, softmax.probs, values)

    def _run_critic(self, inputs: ndarray, rnn_states: RNNStates) -> ndarray:
        trunk = self._critic or self._actor
        return self._value_head(trunk(inputs, fresh, rnn_states).hidden)

    def next_rnn_states(self, inputs: ndarray, rnn_states: ndarray) -> ndarray:
        if not self._network.rnn_state_size:
            return rnn_states
        return self._read_with_memory(inputs, rnn_states)[1]

    def _split(self, batch: Minibatch) -> list[Minibatch]:
        """Return the pieces in which to score a batch."""
        if self._network.actor.sets is None:
            return self._head.split(batch)
        pieces = batch.split(self._max_rows_with_sets(batch.inputs))
        return [part for piece in pieces for part in self._head.split(piece)]

    def _rows_for_attention(self, counts: ndarray) -> int:
        if not self._has_only_kernels:
            return super()._rows_for_attention(counts)
        pieces = math.ceil((len(counts) + counts.sum()) / _CACHED_TOKENS)
        return math.ceil(len(counts) / pieces)

    def _value_head(self, hidden: ndarray) -> ndarray:
        values = np.empty(len(hidden), np.float32)
        mlp.value_forward(hidden, self._value_weight.value, self._value_bias.value, values)
        return values

    def _softmax(
        self, trunk: TrunkPass, batch: Minibatch, room: Room
    ) -> tuple[_SparseSoftmax, HeadBackward]:
        segments, columns = batch.legal.columns(batch.rows)
        outputs = np.empty(len(columns), np.float32)
        probs = np.empty(len(columns), np.float32)
        backward = self._head(trunk, batch, segments, columns, outputs, room)
        if not masked_head.softmax(outputs, segments, probs):
            raise non_finite_output(self._network, batch.inputs)
        return _SparseSoftmax(outputs, probs, segments, columns), backward

    def _score(self, softmax: _SparseSoftmax, batch: Minibatch) -> tuple[ndarray, ndarray]:
        """Compute each action's log-probability, and the entropy."""
        log_probs = np.empty(len(batch.rows), np.float32)
        entropies = np.empty(len(batch.rows), np.float32)
        log_std, bounds = self._gaussians(batch)
        offsets = batch.legal.actions.offsets
        action = batch.discrete, batch.continuous
        masked_head.score(*softmax, offsets, log_std, *action, log_probs, entropies)
        if bounds is not None:
            means = softmax.outputs, softmax.segments, self._log_std.value
            squashed_gaussian.score(*means, bounds, batch.continuous, log_probs, entropies)
        if batch.mixture is not None:
            rows = row_of_each_column(softmax.segments)
            terms = batch.mixture[rows, softmax.columns] * softmax.outputs
            log_probs = np.add.reduceat(terms, softmax.segments[:, 0])
        return log_probs, entropies

    def _score_backward(
        self, softmax: _SparseSoftmax, batch: Minibatch, d_outputs: PolicyOutputs[ndarray]
    ) -> None:
        """Overwrite the head's outputs with their gradients."""
        log_std, bounds = self._gaussians(batch)
        offsets = batch.legal.actions.offsets
        action = batch.discrete, batch.continuous
        gradients = d_outputs.log_probs, d_outputs.entropies, self._log_std.gradient
        masked_head.score_backward(*softmax, offsets, log_std, *action, *gradients)
        if bounds is not None:
            means = softmax.outputs, softmax.segments, self._log_std.value
            squashed_gaussian.score_backward(*means, bounds, batch.continuous, *gradients)
        if batch.mixture is not None:  # It takes the place of the action's one-hot code.
            rows = row_of_each_column(softmax.segments)
            shift = batch.mixture[rows, softmax.columns] - (
                softmax.columns == batch.discrete[rows, 0]
            )
            softmax.outputs[:] += d_outputs.log_probs[rows] * shift

    def _gaussians(self, batch: Minibatch) -> tuple[ndarray, ndarray | None]:
        """Return the plain Gaussians' log stds, or none and the bounds if rules have set any."""
        if batch.legal.bounds is None or not len(self._log_std.value):
            return self._log_std.value, None
        return _NO_NUMBERS, batch.legal.bounds_of(batch.rows)

    # Gradients

    def backpropagate(
        self,
        batch: Minibatch,
        targets: ndarray,
        loss: Loss,
        derivative: LossDerivative | None = None,
    ) -> dict[str, float]:
        """Run the network by kernels both ways. Autograd differentiates at most the loss."""
        derivative = derivative or partial(_differentiate, loss)
        parts = self._split(batch)
        if len(parts) == 1:
            return self._backpropagate(batch, targets, derivative, share=1)
        means: dict[str, float] = {}
        for part in parts:
            share = len(part.rows) / len(batch.rows)
            for name, mean in self._backpropagate(part, targets, derivative, share).items():
                means[name] = means.get(name, 0.0) + share * mean
        return means

    def _backpropagate(
        self, batch: Minibatch, targets: ndarray, derivative: LossDerivative, share: float
    ) -> dict[str, float]:
        """Add this share of the loss's gradient on a batch."""
        inputs = batch.inputs
        sequences = batch.rnn_states, batch.lengths
        critic_result = None
        if self._critic is not None:
            critic_result = self._start(self._critic, inputs, self._critic_room, *sequences)
        acted, free = (batch, None) if self._critic is None else batch.unforced()
        scores: Any = None
        if len(acted.rows):
            actor = self._actor(acted.inputs, self._actor_room, *sequences)
            softmax, head_backward = self._softmax(actor, acted, self._head_room)
            scores = self._score(softmax, acted)
        if free is not None:  # A forced move is certain.
            of_all = np.zeros((2, len(inputs)), np.float32)
            if scores is not None:
                of_all[:, free] = scores
            scores = of_all
        critic = actor if critic_result is None else critic_result()
        policy_outputs = PolicyOutputs(scores[0], scores[1], self._value_head(critic.hidden))

        d_outputs, metrics = derivative(policy_outputs, targets.take(batch.rows, 0))
        if share != 1:
            d_outputs = PolicyOutputs(*(gradient * np.float32(share) for gradient in d_outputs))

        critic_done = None
        if critic_result is not None:
            d_critic = self._critic_room("d_hidden", critic.hidden.shape)
            self._value_backward(critic.hidden, d_outputs.values, d_critic, accumulate=False)
            critic_done = self._start(critic.backward, d_critic, None)
        if free is not None:
            d_outputs = PolicyOutputs(*(gradient[free] for gradient in d_outputs))
        if len(acted.rows):
            self._score_backward(softmax, acted, d_outputs)
            d_hidden = self._actor_room("d_hidden", actor.hidden.shape)
            d_items = head_backward(d_hidden)
            if critic_result is None:
                self._value_backward(actor.hidden, d_outputs.values, d_hidden, accumulate=True)
            actor.backward(d_hidden, d_items)
        if critic_done is not None:
            critic_done()
        return metrics

    def _value_backward(
        self, hidden: ndarray, d_values: ndarray, d_hidden: ndarray, accumulate: bool
    ) -> None:
        weight, d_weight = self._value_weight
        d_bias = self._value_bias.gradient
        mlp.value_backward(hidden, weight, d_values, accumulate, d_hidden, d_weight, d_bias)

    def _start(
        self, work: Callable[..., Result], rows: ndarray, *more: Any
    ) -> Callable[[], Result]:
        """Return a function that gives the work's result. It runs in the background if it pays."""
        if self._background is None or len(rows) * self._critic_weights < WORTH_A_THREAD:
            return partial(work, rows, *more)
        return self._background.submit(partial(work, rows, *more))

    # Speed

    def torch_threads(self, wanted: int | None, available: int) -> int:
        return 1 if self._has_only_kernels else super().torch_threads(wanted, available)

    @contextmanager
    def own_threads(self, count: int) -> Iterator[None]:
        if count == 1 or not self._has_only_kernels:
            yield
            return
        with closing(BackgroundThread()) as thread:
            self._background = thread
            try:
                yield
            finally:
                self._background = None

    def warm_up(self, obs: ObsBatch, noise: ndarray) -> None:
        """Compile or load the sampling kernels.

        Rules are left for the first real decision, since a made-up one may break them.
        """
        if obs.spec.constraints:
            return
        legal = LegalSets(obs.spec.actions, 2)
        with suppress(NonFiniteNetworkError):  # An encoder need not make sense of zeros.
            self.sample(obs, noise, legal)
            if self._fused is not None:  # The path that it falls back on.
                super().sample(obs, noise, legal)


def _empty_sample(actions: ActionSpec, count: int) -> ActionSample:
    return ActionSample(
        np.empty((count, actions.discrete_count), np.int64),
        np.empty((count, actions.continuous_count), np.float32),
        np.empty(count, np.float32),
    )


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
