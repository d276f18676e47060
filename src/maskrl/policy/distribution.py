"""The one distribution over actions, in plain PyTorch: the reference for the CPU kernels."""

import math
from itertools import groupby

import torch
from torch import Tensor

from maskrl.spec.actions import ActionSpec

HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution:
    """A categorical over the legal options of each choice, and a Gaussian for each number.

    An illegal option is left out of the softmax: its probability and its gradient are exactly 0,
    whatever its logit.
    """

    def __init__(
        self, actions: ActionSpec, outputs: Tensor, legal: Tensor, log_std: Tensor
    ) -> None:
        """`outputs` is (rows, options + numbers) and `legal` is boolean, (rows, options)."""
        self._means, self._log_std = outputs[:, actions.width :], log_std
        logits = outputs[:, : actions.width].masked_fill(~legal, -math.inf)
        # Neighbouring choices of one size share a tensor of shape (rows, choices, size).
        self._groups: list[tuple[slice, Tensor]] = []
        first = 0
        for size, run in groupby(actions.sizes.tolist()):
            end = first + len(list(run))
            group = logits[:, actions.offsets[first] : actions.offsets[end]]
            self._groups.append((slice(first, end), group.unflatten(1, (-1, size)).log_softmax(2)))
            first = end

    def log_prob(self, choices: Tensor, numbers: Tensor) -> Tensor:
        deviations = (numbers - self._means) * torch.exp(-self._log_std)
        total = (-0.5 * deviations**2 - self._log_std - HALF_LOG_TAU).sum(1)
        for parts, log_probs in self._groups:
            total = total + log_probs.gather(2, choices[:, parts, None]).sum((1, 2))
        return total

    def entropy(self) -> Tensor:
        total = (self._log_std + 0.5 + HALF_LOG_TAU).sum().expand(len(self._means))
        for _, log_probs in self._groups:
            # 0 log 0 is 0. The fill comes before the product, or the gradient would be NaN.
            finite = log_probs.masked_fill(log_probs == -math.inf, 0)
            total = total - (log_probs.exp() * finite).sum((1, 2))
        return total

    def probs(self) -> Tensor:
        """(rows, options)."""
        groups = [log_probs.exp().flatten(1) for _, log_probs in self._groups]
        return torch.cat([self._means[:, :0], *groups], 1)

    def mode(self) -> tuple[Tensor, Tensor]:
        groups = [log_probs.argmax(2) for _, log_probs in self._groups]
        return self._joined(groups), self._means

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """`noise` has a uniform for each choice, then a standard normal for each number."""
        groups = []
        for parts, log_probs in self._groups:
            probs = log_probs.exp()
            passed = (probs.cumsum(2) > noise[:, parts, None]) & (probs > 0)
            # Rounding can leave the sum just under the draw; the likeliest option takes that gap.
            groups.append(torch.where(passed.any(2), passed.byte().argmax(2), probs.argmax(2)))
        choices = self._joined(groups)
        return choices, self._means + noise[:, choices.shape[1] :] * self._log_std.exp()

    def _joined(self, groups: list[Tensor]) -> Tensor:
        return torch.cat([self._means[:, :0].long(), *groups], 1)
