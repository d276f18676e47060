"""The one distribution over actions, in plain PyTorch: the reference for the CPU kernels."""

import math
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from maskrl.spec.actions import ActionSpec

HALF_LOG_TAU = 0.5 * math.log(math.tau)
_EDGE = 1e-6
"""A squashed number on its bound is scored this share of the range inside it."""
_STEP = 2.0**-23
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)


class MaskedCategorical:
    """Categoricals of one size over their legal options, from tensors of (rows, choices, size).

    An illegal option is left out of the softmax: its probability and its gradient are exactly 0,
    whatever its logit.
    """

    def __init__(self, logits: Tensor, legal: Tensor) -> None:
        self.log_probs = logits.masked_fill(~legal, -math.inf).log_softmax(2)

    def log_prob(self, discrete: Tensor) -> Tensor:
        return self.log_probs.gather(2, discrete[..., None]).sum((1, 2))

    def entropy(self) -> Tensor:
        # 0 log 0 is 0. The fill comes before the product, or the gradient would be NaN.
        finite = self.log_probs.masked_fill(self.log_probs == -math.inf, 0)
        return -(self.log_probs.exp() * finite).sum((1, 2))

    def sample(self, uniforms: Tensor | None) -> Tensor:
        """The likeliest options, or with a uniform for each choice a draw."""
        likeliest = self.log_probs.argmax(2)
        if uniforms is None:
            return likeliest
        probs = self.log_probs.exp()
        passed = (probs.cumsum(2) > uniforms[..., None]) & (probs > 0)
        # Rounding can leave the sum just under the draw; the likeliest option takes that gap.
        return torch.where(passed.any(2), passed.byte().argmax(2), likeliest)


class SquashedGaussian:
    """A Gaussian z for each number, with `bounds` of shape (rows, numbers, 2).

    Between infinite bounds the number is z. Between finite ones it is low + width (1 + tanh z) / 2,
    whose support is the interval. Between equal ones it is fixed, and counts for nothing.
    """

    def __init__(self, means: Tensor, log_std: Tensor, bounds: Tensor) -> None:
        self._means, self._log_std = means, log_std
        self._low, self._high = bounds.unbind(2)
        self._free = self._low != self._high
        self._squashed = self._free & self._low.isfinite()
        self._width = torch.where(self._squashed, self._high - self._low, 1)

    def log_prob(self, continuous: Tensor) -> Tensor:
        share = ((continuous - self._low) / self._width).clamp(_EDGE, 1 - _EDGE)
        z = torch.where(self._squashed, share.logit() / 2, continuous)
        deviations = (z - self._means) * torch.exp(-self._log_std)
        log_density = -0.5 * deviations**2 - self._log_std - HALF_LOG_TAU
        return self._total(log_density, -self._log_slope(z))

    def entropy(self) -> Tensor:
        """The Gaussian's, plus the mean log-slope of the squashing by Gauss-Hermite quadrature."""
        nodes, weights = (self._means.new_tensor(x)[:, None, None] for x in (_NODES, _WEIGHTS))
        slopes = self._log_slope(self._means + nodes * self._log_std.exp())
        gaussian = self._log_std + 0.5 + HALF_LOG_TAU
        return self._total(gaussian, (weights * slopes).sum(0) / weights.sum())

    def sample(self, normals: Tensor | None) -> Tensor:
        """The medians, or with a standard normal for each number a draw."""
        z = self._means if normals is None else self._means + normals * self._log_std.exp()
        inside = self._low + self._width * torch.sigmoid(2 * z)
        # A bound may be a float64 that was rounded outwards, so keep one float32 step inside it.
        low, high = self._low + self._low.abs() * _STEP, self._high - self._high.abs() * _STEP
        return torch.where(self._squashed, inside.clamp(low, high), z).clamp(self._low, self._high)

    def _log_slope(self, z: Tensor) -> Tensor:
        return (
            (2 * self._width).log() + functional.logsigmoid(2 * z) + functional.logsigmoid(-2 * z)
        )

    def _total(self, gaussian: Tensor, correction: Tensor) -> Tensor:
        corrected = gaussian + torch.where(self._squashed, correction, 0)
        return torch.where(self._free, corrected, 0).sum(1)


class ActionDistribution:
    """The product of all parts. Where parts depend on each other, `outputs`, `legal` and `bounds`
    are those along one action, and the entropy is the sum of the conditional entropies there."""

    def __init__(
        self, actions: ActionSpec, outputs: Tensor, legal: Tensor, log_std: Tensor, bounds: Tensor
    ) -> None:
        """`outputs` is (rows, options + numbers) and `legal` is boolean, (rows, options)."""
        self._none, self._discrete_count = outputs[:, :0], actions.discrete_count
        self._numbers = None
        if actions.continuous_count:
            self._numbers = SquashedGaussian(outputs[:, actions.width :], log_std, bounds)
        self._groups: list[tuple[slice, MaskedCategorical]] = []
        first = 0
        for size, run in groupby(actions.sizes.tolist()):
            end = first + len(list(run))
            columns = slice(actions.offsets[first], actions.offsets[end])
            group = MaskedCategorical(
                *(x[:, columns].unflatten(1, (-1, size)) for x in (outputs, legal))
            )
            self._groups.append((slice(first, end), group))
            first = end

    def log_prob(self, discrete: Tensor, continuous: Tensor) -> Tensor:
        terms = [group.log_prob(discrete[:, parts]) for parts, group in self._groups]
        return torch.stack(
            terms + ([self._numbers.log_prob(continuous)] if self._numbers else [])
        ).sum(0)

    def entropy(self) -> Tensor:
        terms = [group.entropy() for _, group in self._groups]
        return torch.stack(terms + ([self._numbers.entropy()] if self._numbers else [])).sum(0)

    def probs(self) -> Tensor:
        """(rows, options)."""
        return torch.cat([self._none, *(x.log_probs.exp().flatten(1) for _, x in self._groups)], 1)

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """`noise` has a uniform for each choice, then a standard normal for each number."""
        discrete = [
            x.sample(None if noise is None else noise[:, parts]) for parts, x in self._groups
        ]
        normals = None if noise is None else noise[:, self._discrete_count :]
        continuous = self._numbers.sample(normals) if self._numbers else self._none
        return torch.cat([self._none.long(), *discrete], 1), continuous
