"""`Engine`: all that acting and learning ask of a network, and the records that they pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray
from torch import Tensor

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import ObsBatch, RNNStates
from maskrl.spec.actions import ActionSpec

Array = TypeVar("Array", Tensor, ndarray)


class PolicyOutputs(NamedTuple, Generic[Array]):
    """What a loss sees of the policy: three numbers for each decision, whatever the action space.

    Masks and rules have been applied already.
    """

    log_probs: Array
    """The log-probability of the whole action that was taken."""
    entropies: Array
    values: Array


Loss = Callable[[PolicyOutputs[Tensor], Tensor], tuple[Tensor, dict[str, Tensor]]]
"""A PyTorch function from the policy's outputs and their targets to a loss, and metrics by name.

Each has to be a mean over the rows, since an engine may pass a minibatch in pieces. The gradient
flows through the outputs alone, so a penalty on the weights belongs in the optimiser.
"""

LossDerivative = Callable[
    [PolicyOutputs[ndarray], ndarray], tuple[PolicyOutputs[ndarray], dict[str, float]]
]
"""A `Loss`'s derivative: it returns the gradient at the outputs, which it may overwrite."""


@dataclass(slots=True)
class ActionSample:
    """The actions picked for a batch of decisions, as `ActionSpec` encodes them."""

    discrete: ndarray
    continuous: ndarray
    log_probs: ndarray
    rnn_states: RNNStates = None
    """The recurrent state after these decisions."""
    empty_masks: int = 0
    """How many of the decisions had an empty mask, which `on_empty_mask` filled."""
    search: ndarray | None = None
    """If they were picked by search: what that has found, a row for each."""

    @classmethod
    def concatenate(cls, samples: Sequence["ActionSample"]) -> "ActionSample":
        rnn_states = [x.rnn_states for x in samples if x.rnn_states is not None]
        return cls(
            np.concatenate([x.discrete for x in samples]),
            np.concatenate([x.continuous for x in samples]),
            np.concatenate([x.log_probs for x in samples]),
            np.concatenate(rnn_states) if rnn_states else None,
            sum(x.empty_masks for x in samples),
        )


class Priors(NamedTuple):
    """What a search needs of some decisions with a lone discrete part."""

    segments: ndarray
    options: ndarray
    """The legal options, as `LegalSets.columns` gives them."""
    probs: ndarray
    """The probability of each of those."""
    values: ndarray


class ActionBuffer:
    """Room for the actions of a whole rollout, with their noise, for `Engine.sample_into`."""

    def __init__(self, actions: ActionSpec, noise: ndarray) -> None:
        capacity = len(noise)
        self.noise = noise
        self.legal = LegalSets(actions, capacity)
        """The sets that the actions were picked from. Its `rows` counts the rows filled."""
        self.discrete = np.empty((capacity, actions.discrete_count), np.int64)
        self.continuous = np.empty((capacity, actions.continuous_count), np.float32)
        self.log_probs = np.empty(capacity, np.float32)
        self.empty_masks = 0

    def write(self, rows: slice, sample: ActionSample) -> None:
        self.discrete[rows] = sample.discrete
        self.continuous[rows] = sample.continuous
        self.log_probs[rows] = sample.log_probs
        self.empty_masks += sample.empty_masks


class Minibatch(NamedTuple):
    """Decisions to score: the networks' inputs, what was legal, and the actions taken."""

    inputs: ndarray
    legal: LegalSets
    rows: ndarray
    """Each decision's row in `legal`, and in a loss's targets."""
    discrete: ndarray
    continuous: ndarray
    rnn_states: RNNStates = None
    lengths: ndarray | None = None
    """If given, the decisions are sequences of consecutive ones, with these lengths."""
    is_forced: ndarray | None = None
    """If given, which decisions had one legal action. An engine may spare its actor those."""
    mixture: ndarray | None = None
    """If given, a probability for each option of a lone discrete part: (decisions, options).
    A decision's log-probability is then the mean under that, in place of its own action's."""

    def unforced(self) -> tuple["Minibatch", ndarray | None]:
        """Return the decisions that had a choice, and their positions unless that is all."""
        if self.is_forced is None or not self.is_forced.any():
            return self, None
        free = np.flatnonzero(~self.is_forced)
        arrays = self.discrete.take(free, 0), self.continuous.take(free, 0)
        return Minibatch(self.inputs.take(free, 0), self.legal, self.rows[free], *arrays), free

    def split(self, max_rows: int) -> list["Minibatch"]:
        """Split into micro-batches of about this many rows, keeping each sequence whole."""
        if len(self.rows) <= max_rows:
            return [self]
        lengths = np.ones(len(self.rows), np.int64) if self.lengths is None else self.lengths
        starts = np.concatenate([[0], lengths.cumsum()])
        _, first_sequences = np.unique(starts[:-1] // max_rows, return_index=True)
        micro_batches = []
        for first, end in pairwise([*first_sequences, len(lengths)]):
            part = slice(starts[first], starts[end])
            micro_batch = Minibatch(
                inputs=self.inputs[part],
                legal=self.legal,
                rows=self.rows[part],
                discrete=self.discrete[part],
                continuous=self.continuous[part],
                rnn_states=None if self.rnn_states is None else self.rnn_states[part],
                lengths=None if self.lengths is None else lengths[first:end],
                is_forced=None if self.is_forced is None else self.is_forced[part],
                mixture=None if self.mixture is None else self.mixture[part],
            )
            micro_batches.append(micro_batch)
        return micro_batches


class Engine(ABC):
    """A way to run one network: it samples, scores and backpropagates, on NumPy arrays.

    `inputs` are features that have been normalised. Every method raises `NonFiniteNetworkError` if
    the network's output is not finite.
    """

    # Sampling

    @abstractmethod
    def sample(
        self, obs: ObsBatch, noise: ndarray | None, legal: LegalSets | None = None
    ) -> ActionSample:
        """Pick a legal action for each decision: by `noise`, or without any the likeliest.

        The sets that they were picked from are appended to `legal`, if there is one. Every engine
        turns the same noise into the same actions.
        """

    def sample_into(self, obs: ObsBatch, buffer: ActionBuffer) -> RNNStates:
        """Sample into the buffer's next rows. Returns the recurrent state after them."""
        first = buffer.legal.rows
        rows = slice(first, first + len(obs.features))
        sample = self.sample(obs, buffer.noise[rows], buffer.legal)
        buffer.write(rows, sample)
        return sample.rnn_states

    # Scoring

    @abstractmethod
    def log_probs(self, batch: Minibatch) -> ndarray:
        """Compute the log-probability of each action."""

    @abstractmethod
    def outputs(self, batch: Minibatch) -> PolicyOutputs[ndarray]:
        """Compute all that a loss would see of these actions."""

    @abstractmethod
    def probs(self, inputs: ndarray, legal: LegalSets) -> ndarray:
        """Compute each option's probability, for parts that do not depend on each other."""

    @abstractmethod
    def priors(self, inputs: ndarray, legal: LegalSets) -> Priors:
        """Compute the legal options' probabilities and the critic's outputs in one pass."""

    @abstractmethod
    def conditional_probs(self, batch: Minibatch) -> tuple[ndarray, ndarray]:
        """Compute each option's probability given the action's earlier parts.

        Also returns the standard deviations of the continuous parts.
        """

    @abstractmethod
    def values(self, inputs: ndarray, rnn_states: RNNStates = None) -> ndarray:
        """Compute the critic's outputs."""

    @abstractmethod
    def next_rnn_states(self, inputs: ndarray, rnn_states: ndarray) -> ndarray:
        """Advance the recurrent state past these decisions, without acting."""

    # Gradients

    @abstractmethod
    def backpropagate(
        self,
        batch: Minibatch,
        targets: ndarray,
        loss: Loss,
        derivative: LossDerivative | None = None,
    ) -> dict[str, float]:
        """Put the loss's gradient in the network's `gradients`, which must be zero.

        Args:
            targets: What the loss needs beside the policy's outputs. It gets `batch.rows` of this.
            loss: Any PyTorch function of those two.
            derivative: Its derivative by hand, with which an engine may save the cost of autograd.

        Returns:
            The means that the loss gives to log.
        """

    # Speed

    @abstractmethod
    def torch_threads(self, wanted: int | None, available: int) -> int:
        """Say how many threads PyTorch should train with, given the setting `threads`."""

    @contextmanager
    def own_threads(self, count: int) -> Iterator[None]:
        """Let the engine use this many threads for the work that it does outside PyTorch."""
        yield

    def warm_up(self, obs: ObsBatch, noise: ndarray) -> None:  # noqa: B027
        """Compile or load whatever sampling needs, by sampling for a made-up decision."""
