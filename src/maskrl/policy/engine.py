"""What acting and learning ask of a network, and the plain PyTorch way to answer."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from maskrl.policy.diagnose import non_finite_output
from maskrl.policy.distribution import Distribution
from maskrl.policy.legal import LegalSets
from maskrl.policy.network import Network
from maskrl.spec.actions import ActionSpec


class Drawn(NamedTuple):
    choices: np.ndarray
    numbers: np.ndarray
    log_probs: np.ndarray


class Batch(NamedTuple):
    """Decisions to score. `rows` says where in `legal` each one's sets are."""

    inputs: np.ndarray
    legal: LegalSets
    rows: np.ndarray
    choices: np.ndarray
    numbers: np.ndarray


class Engine(Protocol):
    """Arrays in, arrays out. Each method raises if the network's output is not finite."""

    def choose(self, inputs: np.ndarray, legal: LegalSets, noise: np.ndarray | None) -> Drawn:
        """An action for each of the last rows of `legal`; the likeliest if there is no noise."""

    def log_probs(self, batch: Batch) -> np.ndarray: ...

    def probs(self, inputs: np.ndarray, legal: LegalSets) -> np.ndarray:
        """The probability of every option, for all rows of `legal`."""

    def values(self, inputs: np.ndarray) -> np.ndarray: ...


class ReferenceEngine:
    """Runs on any device, and defines what the fast engine must compute."""

    def __init__(self, network: Network, actions: ActionSpec) -> None:
        self._network, self._actions = network, actions

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._network.log_std.device)

    def score(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """(log-probabilities, entropies, values), under autograd."""
        outputs, values = self._network(self.tensor(batch.inputs))
        distribution = self._distribution(outputs, batch.inputs, batch.legal, batch.rows)
        log_probs = distribution.log_prob(self.tensor(batch.choices), self.tensor(batch.numbers))
        return log_probs, distribution.entropy(), values

    @torch.no_grad()
    def choose(self, inputs: np.ndarray, legal: LegalSets, noise: np.ndarray | None) -> Drawn:
        distribution = self._act(inputs, legal, np.arange(legal.rows - len(inputs), legal.rows))
        action = distribution.mode() if noise is None else distribution.sample(self.tensor(noise))
        drawn = Drawn(*(x.cpu().numpy() for x in (*action, distribution.log_prob(*action))))
        if not np.isfinite(drawn.numbers).all():
            raise non_finite_output(self._network, inputs)
        return drawn

    @torch.no_grad()
    def log_probs(self, batch: Batch) -> np.ndarray:
        distribution = self._act(batch.inputs, batch.legal, batch.rows)
        action = self.tensor(batch.choices), self.tensor(batch.numbers)
        return distribution.log_prob(*action).cpu().numpy()

    @torch.no_grad()
    def probs(self, inputs: np.ndarray, legal: LegalSets) -> np.ndarray:
        return self._act(inputs, legal, np.arange(legal.rows)).probs().cpu().numpy()

    @torch.no_grad()
    def values(self, inputs: np.ndarray) -> np.ndarray:
        values = self._network.values(self.tensor(inputs)).cpu().numpy()
        if not np.isfinite(values).all():
            raise non_finite_output(self._network, inputs)
        return values

    def _act(self, inputs: np.ndarray, legal: LegalSets, rows: np.ndarray) -> Distribution:
        outputs = self._network.head(self._network.actor(self.tensor(inputs)))
        return self._distribution(outputs, inputs, legal, rows)

    def _distribution(
        self, outputs: Tensor, inputs: np.ndarray, legal: LegalSets, rows: np.ndarray
    ) -> Distribution:
        if not outputs.isfinite().all():
            raise non_finite_output(self._network, inputs)
        flags = self.tensor(legal.dense(rows))
        return Distribution(self._actions, outputs, flags, self._network.log_std)
