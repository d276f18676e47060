"""What acting and learning ask of a network, and the plain PyTorch way to answer."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from maskrl.policy.diagnose import non_finite_output
from maskrl.policy.distribution import Choices, Distribution, Numbers
from maskrl.policy.legal import LegalSets
from maskrl.policy.network import Network, Reading
from maskrl.spec.walk import Walk

States = np.ndarray | None
"""A recurrent policy's memory before each row. None for the start of an episode."""


class Drawn(NamedTuple):
    choices: np.ndarray
    numbers: np.ndarray
    log_probs: np.ndarray
    states: States = None
    """The memory after these decisions."""


class Batch(NamedTuple):
    """Decisions to score. `rows` says where in `legal` each one's sets are."""

    inputs: np.ndarray
    legal: LegalSets
    rows: np.ndarray
    choices: np.ndarray
    numbers: np.ndarray
    states: States = None
    lengths: np.ndarray | None = None
    """If given, the rows are runs of consecutive decisions with these lengths."""


class Engine(Protocol):
    """Arrays in, arrays out. Each method raises if the network's output is not finite."""

    def choose(
        self, inputs: np.ndarray, legal: LegalSets, noise: np.ndarray | None, states: States = None
    ) -> Drawn:
        """An action for each of the last rows of `legal`; the likeliest if there is no noise."""

    def log_probs(self, batch: Batch) -> np.ndarray: ...

    def probs(self, inputs: np.ndarray, legal: LegalSets) -> np.ndarray:
        """The probability of every option, for all rows of `legal`."""

    def values(self, inputs: np.ndarray, states: States = None) -> np.ndarray: ...


class ReferenceEngine:
    """Runs every network on any device, and defines what the fast engine must compute."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._network.log_std.device)

    def score(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """(log-probabilities, entropies, values), under autograd."""
        actor, critic = self._read(batch.inputs, batch.states, batch.lengths, with_critic=True)
        action = self.tensor(batch.choices), self.tensor(batch.numbers)
        distribution = self._distribution(actor, action, batch.inputs, batch.legal, batch.rows)
        values = self._network.value(critic.hidden).squeeze(1)
        return distribution.log_prob(*action), distribution.entropy(), values

    @torch.no_grad()
    def choose(
        self, inputs: np.ndarray, legal: LegalSets, noise: np.ndarray | None, states: States = None
    ) -> Drawn:
        readings = self._read(inputs, states)
        rows = np.arange(legal.rows - len(inputs), legal.rows)
        distribution = self._distribution(readings[0], (), inputs, legal, rows)
        action = distribution.pick(self._optional(noise))
        return self._drawn(action, distribution, inputs, readings)

    @torch.no_grad()
    def choose_in_turn(
        self,
        inputs: np.ndarray,
        walk: Walk,
        legal: LegalSets,
        noise: np.ndarray | None,
        states: States,
    ) -> Drawn:
        """Pick each part under what the walk allows by then, and add that to `legal`."""
        readings, draws = self._read(inputs, states), self._optional(noise)
        source = self._network.in_turn(readings[0], walk.actions, walk.order)
        log_std, picked, outputs = self._network.log_stds(readings[0]), None, {}
        for part in walk:
            outputs[part] = output = next(source) if picked is None else source.send(picked)
            if not output.isfinite().all():
                raise non_finite_output(self._network, inputs)
            draw, number = (
                None if draws is None else draws[:, part, None],
                part - walk.actions.choice_count,
            )
            if number < 0:
                picked = Choices(output[:, None], self.tensor(walk.options(part))[:, None]).pick(
                    draw
                )[:, 0]
                walk.choices[:, part] = picked.cpu().numpy()
            else:
                bounds = self.tensor(walk.range(part))[:, None]
                picked = Numbers(output, log_std[..., number, None], bounds).pick(draw)[:, 0]
                walk.numbers[:, number] = picked.cpu().numpy()
        legal.add(walk)
        distribution = Distribution(
            walk.actions,
            torch.cat([outputs[part] for part in sorted(outputs)], 1),
            self.tensor(walk.legal),
            log_std,
            self.tensor(walk.bounds),
        )
        action = self.tensor(walk.choices), self.tensor(walk.numbers)
        return self._drawn(action, distribution, inputs, readings)

    @torch.no_grad()
    def log_probs(self, batch: Batch) -> np.ndarray:
        return self.score(batch)[0].cpu().numpy()

    @torch.no_grad()
    def probs(self, inputs: np.ndarray, legal: LegalSets) -> np.ndarray:
        actor, rows = self._read(inputs, None)[0], np.arange(legal.rows)
        return self._distribution(actor, (), inputs, legal, rows).probs().cpu().numpy()

    @torch.no_grad()
    def along(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """(each option's probability given the action's earlier parts, the spreads)."""
        actor, action = (
            self._read(batch.inputs, batch.states)[0],
            (self.tensor(batch.choices), self.tensor(batch.numbers)),
        )
        probs = self._distribution(actor, action, batch.inputs, batch.legal, batch.rows).probs()
        return probs.cpu().numpy(), self._network.log_stds(actor).exp().cpu().numpy().ravel()

    @torch.no_grad()
    def values(self, inputs: np.ndarray, states: States = None) -> np.ndarray:
        critic = self._read(inputs, states, with_critic=True)[1]
        values = self._network.value(critic.hidden).squeeze(1).cpu().numpy()
        if not np.isfinite(values).all():
            raise non_finite_output(self._network, inputs)
        return values

    @torch.no_grad()
    def states_after(self, inputs: np.ndarray, states: np.ndarray) -> np.ndarray:
        after = self._network.states_after(*self._read(inputs, states))
        return states if after is None else after.cpu().numpy()

    def _optional(self, array: np.ndarray | None) -> Tensor | None:
        return None if array is None else self.tensor(array)

    def _read(
        self,
        inputs: np.ndarray,
        states: States,
        lengths: np.ndarray | None = None,
        with_critic: bool = False,
    ) -> tuple[Reading, Reading]:
        optional = self._optional(states), self._optional(lengths)
        return self._network.read(self.tensor(inputs), *optional, with_critic)

    def _drawn(
        self,
        action: tuple[Tensor, Tensor],
        distribution: Distribution,
        inputs: np.ndarray,
        readings: tuple[Reading, Reading],
    ) -> Drawn:
        choices, numbers, log_probs = (
            x.cpu().numpy() for x in (*action, distribution.log_prob(*action))
        )
        if not np.isfinite(numbers).all():
            raise non_finite_output(self._network, inputs)
        states = self._network.states_after(*readings)
        return Drawn(choices, numbers, log_probs, None if states is None else states.cpu().numpy())

    def _distribution(
        self,
        actor: Reading,
        action: tuple[Tensor, ...],
        inputs: np.ndarray,
        legal: LegalSets,
        rows: np.ndarray,
    ) -> Distribution:
        outputs = self._network.outputs(actor, *action)
        if not outputs.isfinite().all():
            raise non_finite_output(self._network, inputs)
        flags, bounds = self.tensor(legal.dense(rows)), self.tensor(legal.bounds_of(rows))
        return Distribution(legal.actions, outputs, flags, self._network.log_stds(actor), bounds)
