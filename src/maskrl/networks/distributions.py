"""The one distribution over actions, in plain PyTorch: the reference for the CPU kernels.

In shapes, `options` counts the options of all discrete parts, which lie end to end.
"""

import math
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from maskrl.spec.actions import ActionSpec

HALF_LOG_TAU = 0.5 * math.log(math.tau)
"""The log of the normalising constant of a standard normal density, log sqrt(2 pi)."""
_EDGE = 1e-6
"""The share of its range by which a squashed value on a bound is moved inside to be scored."""
_FLOAT32_EPS = 2.0**-23
"""The relative distance between neighbouring float32 values, at most."""
_HERMITE_NODES, _HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
"""A quadrature rule for expectations under a standard normal. The weights are not normalised."""


class MaskedCategorical:
    """Independent categoricals over the legal options of discrete parts that have one size.

    An illegal option is left out of the softmax: its probability and its gradient are exactly 0,
    whatever its logit.

    Args:
        logits: (rows, parts, size).
        legal: (rows, parts, size), boolean.
        extras: If the options are candidates, how many options without features follow them.
    """

    def __init__(self, logits: Tensor, legal: Tensor, extras: int = 0) -> None:
        self.log_probs = logits.masked_fill(~legal, -math.inf).log_softmax(2)
        self._extras = extras

    def log_prob(self, discrete: Tensor) -> Tensor:
        """Return the log-probability of (rows, parts) options, summed over parts: (rows,)."""
        return self.log_probs.gather(2, discrete[..., None]).sum((1, 2))

    def entropy(self) -> Tensor:
        """Return the entropy, summed over parts: (rows,)."""
        # 0 log 0 is 0. The fill comes before the product, or the gradient would be NaN.
        finite_log_probs = self.log_probs.masked_fill(self.log_probs == -math.inf, 0)
        return -(self.log_probs.exp() * finite_log_probs).sum((1, 2))

    def sample(self, uniforms: Tensor | None) -> Tensor:
        """Return (rows, parts) options: drawn with a uniform each, or with None the greedy ones."""
        if uniforms is None and self._extras:
            return self._greedy_with_pooled_candidates()
        likeliest = self.log_probs.argmax(2)
        if uniforms is None:
            return likeliest
        probs = self.log_probs.exp()
        passed = (probs.cumsum(2) > uniforms[..., None]) & (probs > 0)
        # Rounding can leave the sum just under the draw; the likeliest option takes that gap.
        return torch.where(passed.any(2), passed.byte().argmax(2), likeliest)

    def _greedy_with_pooled_candidates(self) -> Tensor:
        """Return the likeliest candidate, unless an extra option is likelier than all together.

        Similar candidates split their probability, so one by one they would lose to a rare "wait".
        """
        count = self.log_probs.shape[2] - self._extras
        candidates = self.log_probs[..., :count]
        extras = self.log_probs[..., count:]
        extra_wins = extras.amax(2).exp() > candidates.exp().sum(2)
        return torch.where(extra_wins, count + extras.argmax(2), candidates.argmax(2))


class SquashedGaussian:
    """Independent distributions over continuous parts, each a function of a Gaussian z.

    Between infinite bounds the value is z. Between finite ones it is low + width (1 + tanh z) / 2,
    whose support is the interval. Between equal ones it is fixed, and counts for nothing.

    Args:
        means: (rows, parts), of z.
        log_std: (parts,) or (rows, parts), of z.
        bounds: (rows, parts, 2), the lowest and the highest value.
    """

    def __init__(self, means: Tensor, log_std: Tensor, bounds: Tensor) -> None:
        self._means = means
        self._log_std = log_std
        self._low, self._high = bounds.unbind(2)
        self._is_free = self._low != self._high
        self._is_squashed = self._is_free & self._low.isfinite()
        self._width = torch.where(self._is_squashed, self._high - self._low, 1)

    def log_prob(self, continuous: Tensor) -> Tensor:
        """Return the log-density of (rows, parts) values, summed over parts: (rows,)."""
        share = ((continuous - self._low) / self._width).clamp(_EDGE, 1 - _EDGE)
        z = torch.where(self._is_squashed, share.logit() / 2, continuous)
        deviations = (z - self._means) * torch.exp(-self._log_std)
        log_density = -0.5 * deviations**2 - self._log_std - HALF_LOG_TAU
        return self._sum_parts(log_density, -self._log_slope(z))

    def entropy(self) -> Tensor:
        """Return the entropy, summed over parts: (rows,).

        It is the Gaussian's, plus the mean log-slope of the squashing by Gauss-Hermite quadrature.
        """
        nodes = self._means.new_tensor(_HERMITE_NODES)[:, None, None]
        weights = self._means.new_tensor(_HERMITE_WEIGHTS)[:, None, None]
        log_slopes = self._log_slope(self._means + nodes * self._log_std.exp())
        gaussian_entropy = self._log_std + 0.5 + HALF_LOG_TAU
        mean_log_slope = (weights * log_slopes).sum(0) / weights.sum()
        return self._sum_parts(gaussian_entropy, mean_log_slope)

    def sample(self, normals: Tensor | None) -> Tensor:
        """Return (rows, parts) values: drawn with a standard normal each, or with None medians."""
        z = self._means if normals is None else self._means + normals * self._log_std.exp()
        squashed = self._low + self._width * torch.sigmoid(2 * z)
        # A bound may be a float64 that was rounded outwards, so keep one float32 step inside it.
        inner_low = self._low + self._low.abs() * _FLOAT32_EPS
        inner_high = self._high - self._high.abs() * _FLOAT32_EPS
        values = torch.where(self._is_squashed, squashed.clamp(inner_low, inner_high), z)
        return values.clamp(self._low, self._high)

    def _log_slope(self, z: Tensor) -> Tensor:
        """Return the log of the squashing's derivative, 2 width sigmoid(2z) sigmoid(-2z)."""
        log_scale = (2 * self._width).log()
        return log_scale + functional.logsigmoid(2 * z) + functional.logsigmoid(-2 * z)

    def _sum_parts(self, gaussian: Tensor, correction: Tensor) -> Tensor:
        """Sum the Gaussian terms of the free parts, with the correction where they are squashed."""
        corrected = gaussian + torch.where(self._is_squashed, correction, 0)
        return torch.where(self._is_free, corrected, 0).sum(1)


class ActionDistribution:
    """The distribution over whole actions: the product of those of all parts.

    Where parts depend on each other, `outputs`, `legal` and `bounds` are those along one action,
    and the entropy is the sum of the conditional entropies there.

    Args:
        actions: The layout of the parts.
        outputs: (rows, options + continuous parts), the head's logits and then its means.
        legal: (rows, options), boolean.
        log_std: (continuous parts,) or (rows, continuous parts).
        bounds: (rows, continuous parts, 2).
    """

    def __init__(
        self, actions: ActionSpec, outputs: Tensor, legal: Tensor, log_std: Tensor, bounds: Tensor
    ) -> None:
        self._no_columns = outputs[:, :0]  # Stands in for a kind of part that the action lacks.
        self._discrete_count = actions.discrete_count
        self._gaussian = None
        if actions.continuous_count:
            self._gaussian = SquashedGaussian(outputs[:, actions.width :], log_std, bounds)

        # Neighbouring discrete parts of one size share a categorical, and so one softmax call.
        self._categoricals: list[tuple[slice, MaskedCategorical]] = []
        start = 0
        for size, run in groupby(actions.sizes.tolist()):
            stop = start + len(list(run))
            columns = slice(actions.offsets[start], actions.offsets[stop])
            categorical = MaskedCategorical(
                logits=outputs[:, columns].unflatten(1, (-1, size)),
                legal=legal[:, columns].unflatten(1, (-1, size)),
            )
            self._categoricals.append((slice(start, stop), categorical))
            start = stop

    def log_prob(self, discrete: Tensor, continuous: Tensor) -> Tensor:
        """Return the log-probability of each row's action: (rows,)."""
        terms = [x.log_prob(discrete[:, parts]) for parts, x in self._categoricals]
        if self._gaussian is not None:
            terms.append(self._gaussian.log_prob(continuous))
        return torch.stack(terms).sum(0)

    def mean_log_prob(self, weights: Tensor) -> Tensor:
        """Return a lone part's mean log-probability under (rows, options) weights."""
        ((_, categorical),) = self._categoricals
        return (weights * categorical.log_probs[:, 0].masked_fill(weights == 0, 0)).sum(1)

    def entropy(self) -> Tensor:
        """Return each row's entropy: (rows,)."""
        terms = [categorical.entropy() for _, categorical in self._categoricals]
        if self._gaussian is not None:
            terms.append(self._gaussian.entropy())
        return torch.stack(terms).sum(0)

    def probs(self) -> Tensor:
        """Return the probability of every option within its part: (rows, options)."""
        probs = [categorical.log_probs.exp().flatten(1) for _, categorical in self._categoricals]
        return torch.cat([self._no_columns, *probs], 1)

    def sample(self, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each row's action, as (rows, discrete parts) and (rows, continuous parts).

        `noise` has a uniform for each discrete part, then a standard normal for each continuous
        one. With None, the action is the greedy one.
        """
        discrete = []
        for parts, categorical in self._categoricals:
            uniforms = None if noise is None else noise[:, parts]
            discrete.append(categorical.sample(uniforms))
        normals = None if noise is None else noise[:, self._discrete_count :]
        continuous = self._no_columns if self._gaussian is None else self._gaussian.sample(normals)
        return torch.cat([self._no_columns.long(), *discrete], 1), continuous
