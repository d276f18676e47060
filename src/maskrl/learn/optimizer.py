"""Gradient clipping and Adam on a network's flat buffers."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy import ndarray

from maskrl.errors import CheckpointError
from maskrl.kernels.jit import kernel
from maskrl.networks.actor_critic import ActorCritic

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-5
_NEGLIGIBLE = np.float32(1e-30)
"""Moments of an action that is never legal decay towards subnormal numbers, which are slow."""


class Adam:
    """Kingma and Ba (2015). PyTorch's own routine, or with `fast` one pass of a kernel."""

    def __init__(self, network: ActorCritic, fast: bool) -> None:
        self._network, self._fast = network, fast
        self.steps = 0
        self.moments = network.weights.new_zeros((2, len(network.weights)))
        if fast:
            first, second = self.moments.numpy()
            self._arrays = network.weights.numpy(), network.gradients.numpy(), first, second

    def step(self, lr: float, max_norm: float | None) -> float:
        """Apply the gradients and zero them. Returns their norm; if not finite, does nothing."""
        gradients = self._network.gradients
        norm = _norm(self._arrays[1]) if self._fast else float(gradients.norm())
        if not math.isfinite(norm):
            return norm
        scale = 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))
        if self._fast:
            first, second = 1 - BETA1 ** (self.steps + 1), 1 - BETA2 ** (self.steps + 1)
            _adam(*self._arrays, scale, lr / first, second**-0.5)
        else:
            self._reference_step(lr, scale)
        self.steps += 1
        return norm

    def arrays(self) -> dict[str, ndarray]:
        """A copy of the state, by parameter, so that it does not depend on the buffers' layout."""
        arrays = {name: moment.cpu().numpy().copy() for name, moment in self._by_name().items()}
        return {"steps": np.array(self.steps), **arrays}

    def load(self, arrays: Mapping[str, ndarray]) -> None:
        moments = self._by_name()
        if differing := sorted(moments.keys() ^ (arrays.keys() - {"steps"})):
            raise CheckpointError(
                f"The run trained other parameters than this network does ({differing[0]}). "
                "Pass the encoder as it was, with the same layers frozen."
            )
        for name, moment in moments.items():
            moment.copy_(torch.from_numpy(arrays[name].copy()))
        self.steps = int(arrays["steps"].item())

    def _by_name(self) -> dict[str, torch.Tensor]:
        return {
            f"{order}.{name}": view
            for order, flat in zip(("first", "second"), self.moments, strict=True)
            for name, view in self._network.by_name(flat).items()
        }

    def _reference_step(self, lr: float, scale: float) -> None:
        from torch.optim.adam import adam

        network = self._network
        adam(
            [network.weights],
            [network.gradients.mul_(scale)],
            [self.moments[0]],
            [self.moments[1]],
            [],
            [torch.tensor(float(self.steps))],
            amsgrad=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=lr,
            weight_decay=0.0,
            eps=EPSILON,
            maximize=False,
        )
        network.gradients.zero_()


@kernel
def _norm(gradients: ndarray) -> float:
    total = np.float32(0)
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i]
    return math.sqrt(total)


@kernel
def _adam(
    weights: ndarray,
    gradients: ndarray,
    first: ndarray,
    second: ndarray,
    scale: float,
    step_size: float,
    correction: float,
) -> None:
    zero, f32 = np.float32(0), np.float32
    for i in range(len(weights)):
        gradient = gradients[i] * f32(scale)
        mean = f32(BETA1) * first[i] + f32(1 - BETA1) * gradient
        square = f32(BETA2) * second[i] + f32(1 - BETA2) * gradient * gradient
        weights[i] -= f32(step_size) * mean / (np.sqrt(square) * f32(correction) + f32(EPSILON))
        first[i] = mean if abs(mean) > _NEGLIGIBLE else zero
        second[i] = square if square > _NEGLIGIBLE else zero
        gradients[i] = zero
