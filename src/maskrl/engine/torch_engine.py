"""What acting and learning ask of a network, and the plain PyTorch way to answer."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from maskrl.engine.legal_sets import LegalSets
from maskrl.networks.actor_critic import ActorCritic, TrunkOutput
from maskrl.networks.distributions import ActionDistribution, MaskedCategorical, SquashedGaussian
from maskrl.networks.nan_trace import non_finite_output
from maskrl.spec.constraints.decoding import DecodingState

RNNStates = np.ndarray | None
"""A recurrent policy's memory before each row. None for the start of an episode."""


class ActionSample(NamedTuple):
    discrete: np.ndarray
    continuous: np.ndarray
    log_probs: np.ndarray
    rnn_states: RNNStates = None
    """The memory after these decisions."""


class Minibatch(NamedTuple):
    """Decisions to score. `rows` says where in `legal` each one's sets are."""

    inputs: np.ndarray
    legal: LegalSets
    rows: np.ndarray
    discrete: np.ndarray
    continuous: np.ndarray
    rnn_states: RNNStates = None
    lengths: np.ndarray | None = None
    """If given, the rows are runs of consecutive decisions with these lengths."""


class Engine(Protocol):
    """Arrays in, arrays out. Each method raises if the network's output is not finite."""

    def choose(
        self,
        inputs: np.ndarray,
        legal: LegalSets,
        noise: np.ndarray | None,
        rnn_states: RNNStates = None,
    ) -> ActionSample:
        """An action for each of the last rows of `legal`; the likeliest if there is no noise."""

    def log_probs(self, batch: Minibatch) -> np.ndarray: ...

    def probs(self, inputs: np.ndarray, legal: LegalSets) -> np.ndarray:
        """The probability of every option, for all rows of `legal`."""

    def values(self, inputs: np.ndarray, rnn_states: RNNStates = None) -> np.ndarray: ...


class TorchEngine:
    """Runs every network on any device, and defines what the fast engine must compute."""

    def __init__(self, network: ActorCritic) -> None:
        self._network = network

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._network.log_std.device)

    def score(self, batch: Minibatch) -> tuple[Tensor, Tensor, Tensor]:
        """(log-probabilities, entropies, values), under autograd."""
        actor, critic = self._read(batch.inputs, batch.rnn_states, batch.lengths, with_critic=True)
        action = self.tensor(batch.discrete), self.tensor(batch.continuous)
        distribution = self._distribution(actor, action, batch.inputs, batch.legal, batch.rows)
        values = self._network.value(critic.hidden).squeeze(1)
        return distribution.log_prob(*action), distribution.entropy(), values

    @torch.no_grad()
    def choose(
        self,
        inputs: np.ndarray,
        legal: LegalSets,
        noise: np.ndarray | None,
        rnn_states: RNNStates = None,
    ) -> ActionSample:
        readings = self._read(inputs, rnn_states)
        rows = np.arange(legal.rows - len(inputs), legal.rows)
        distribution = self._distribution(readings[0], (), inputs, legal, rows)
        action = distribution.sample(self._optional(noise))
        return self._drawn(action, distribution, inputs, readings)

    @torch.no_grad()
    def choose_in_turn(
        self,
        inputs: np.ndarray,
        decoding: DecodingState,
        legal: LegalSets,
        noise: np.ndarray | None,
        rnn_states: RNNStates,
    ) -> ActionSample:
        """Pick each part under what the walk allows by then, and add that to `legal`."""
        readings, draws = self._read(inputs, rnn_states), self._optional(noise)
        source = self._network.decode_parts(readings[0], decoding.actions, decoding.order)
        log_std, picked, outputs = self._network.log_stds(readings[0]), None, {}
        for part in decoding:
            outputs[part] = output = next(source) if picked is None else source.send(picked)
            if not output.isfinite().all():
                raise non_finite_output(self._network, inputs)
            draw, number = (
                None if draws is None else draws[:, part, None],
                part - decoding.actions.discrete_count,
            )
            if number < 0:
                picked = MaskedCategorical(
                    output[:, None], self.tensor(decoding.options(part))[:, None]
                ).sample(draw)[:, 0]
                decoding.discrete[:, part] = picked.cpu().numpy()
            else:
                bounds = self.tensor(decoding.range(part))[:, None]
                picked = SquashedGaussian(output, log_std[..., number, None], bounds).sample(draw)[
                    :, 0
                ]
                decoding.continuous[:, number] = picked.cpu().numpy()
        legal.add(decoding)
        distribution = ActionDistribution(
            decoding.actions,
            torch.cat([outputs[part] for part in sorted(outputs)], 1),
            self.tensor(decoding.legal),
            log_std,
            self.tensor(decoding.bounds),
        )
        action = self.tensor(decoding.discrete), self.tensor(decoding.continuous)
        return self._drawn(action, distribution, inputs, readings)

    @torch.no_grad()
    def log_probs(self, batch: Minibatch) -> np.ndarray:
        return self.score(batch)[0].cpu().numpy()

    @torch.no_grad()
    def probs(self, inputs: np.ndarray, legal: LegalSets) -> np.ndarray:
        actor, rows = self._read(inputs, None)[0], np.arange(legal.rows)
        return self._distribution(actor, (), inputs, legal, rows).probs().cpu().numpy()

    @torch.no_grad()
    def along(self, batch: Minibatch) -> tuple[np.ndarray, np.ndarray]:
        """(each option's probability given the action's earlier parts, the spreads)."""
        actor, action = (
            self._read(batch.inputs, batch.rnn_states)[0],
            (self.tensor(batch.discrete), self.tensor(batch.continuous)),
        )
        probs = self._distribution(actor, action, batch.inputs, batch.legal, batch.rows).probs()
        return probs.cpu().numpy(), self._network.log_stds(actor).exp().cpu().numpy().ravel()

    @torch.no_grad()
    def values(self, inputs: np.ndarray, rnn_states: RNNStates = None) -> np.ndarray:
        critic = self._read(inputs, rnn_states, with_critic=True)[1]
        values = self._network.value(critic.hidden).squeeze(1).cpu().numpy()
        if not np.isfinite(values).all():
            raise non_finite_output(self._network, inputs)
        return values

    @torch.no_grad()
    def next_rnn_states(self, inputs: np.ndarray, rnn_states: np.ndarray) -> np.ndarray:
        after = self._network.next_rnn_states(*self._read(inputs, rnn_states))
        return rnn_states if after is None else after.cpu().numpy()

    def _optional(self, array: np.ndarray | None) -> Tensor | None:
        return None if array is None else self.tensor(array)

    def _read(
        self,
        inputs: np.ndarray,
        rnn_states: RNNStates,
        lengths: np.ndarray | None = None,
        with_critic: bool = False,
    ) -> tuple[TrunkOutput, TrunkOutput]:
        optional = self._optional(rnn_states), self._optional(lengths)
        return self._network.read(self.tensor(inputs), *optional, with_critic)

    def _drawn(
        self,
        action: tuple[Tensor, Tensor],
        distribution: ActionDistribution,
        inputs: np.ndarray,
        readings: tuple[TrunkOutput, TrunkOutput],
    ) -> ActionSample:
        discrete, continuous, log_probs = (
            x.cpu().numpy() for x in (*action, distribution.log_prob(*action))
        )
        if not np.isfinite(continuous).all():
            raise non_finite_output(self._network, inputs)
        rnn_states = self._network.next_rnn_states(*readings)
        return ActionSample(
            discrete,
            continuous,
            log_probs,
            None if rnn_states is None else rnn_states.cpu().numpy(),
        )

    def _distribution(
        self,
        actor: TrunkOutput,
        action: tuple[Tensor, ...],
        inputs: np.ndarray,
        legal: LegalSets,
        rows: np.ndarray,
    ) -> ActionDistribution:
        outputs = self._network.outputs(actor, *action)
        if not outputs.isfinite().all():
            raise non_finite_output(self._network, inputs)
        flat_mask, bounds = self.tensor(legal.dense(rows)), self.tensor(legal.bounds_of(rows))
        return ActionDistribution(
            legal.actions, outputs, flat_mask, self._network.log_stds(actor), bounds
        )
