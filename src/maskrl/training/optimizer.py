"""Gradient clipping and Adam on a network's flat buffers."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch

from maskrl.errors import CheckpointError
from maskrl.kernels import adam
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.policy.checkpoint import StateDict


class Adam:
    """Adam (Kingma and Ba 2015) after clipping the gradient's norm.

    It is PyTorch's own routine, or with `fused` one pass of a CPU kernel.
    """

    @with_torch_defaults
    def __init__(self, network: ActorCritic, fused: bool) -> None:
        self._network = network
        self._fused = fused
        self.steps = 0
        self._moments = network.weights.new_zeros((2, len(network.weights)))
        self._moments_by_name = {
            f"{order}.{name}": view
            for order, flat in zip(("first", "second"), self._moments, strict=True)
            for name, view in network.by_name(flat).items()
        }
        self._trainable: torch.Tensor | None = None
        if fused:
            first, second = self._moments.numpy()
            self._gradients = network.gradients.numpy()
            self._arrays = network.weights.numpy(), self._gradients, first, second

    def zero_grad(self) -> None:
        self._network.gradients.zero_()

    def step(self, lr: float, max_norm: float | None) -> float:
        """Apply the gradients and zero them. Returns their norm; if not finite, does nothing."""
        if self._trainable is not None:
            self._network.gradients.mul_(self._trainable)
        norm = adam.norm(self._gradients) if self._fused else float(self._network.gradients.norm())
        if not math.isfinite(norm):
            return norm
        scale = 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))
        if self._fused:
            first_correction = 1 - adam.BETA1 ** (self.steps + 1)
            second_correction = 1 - adam.BETA2 ** (self.steps + 1)
            adam.step(*self._arrays, scale, lr / first_correction, second_correction**-0.5)
        else:
            self._torch_step(lr, scale)
        self.steps += 1
        return norm

    @contextmanager
    def training_only(self, *prefixes: str) -> Iterator[None]:
        """Drop the gradients of all parameters but those whose names start so."""
        trainable = torch.zeros_like(self._network.weights)
        for name, view in self._network.by_name(trainable).items():
            view.fill_(name.startswith(prefixes))
        self._trainable = trainable
        try:
            yield
        finally:
            self._trainable = None

    def reset(self) -> None:
        """Start afresh, as before the first step."""
        self.steps = 0
        self._moments.zero_()

    def state_dict(self) -> StateDict:
        """Copy the state by parameter, so that it does not depend on the buffers' layout."""
        moments = {name: x.cpu().numpy().copy() for name, x in self._moments_by_name.items()}
        return {"steps": np.array(self.steps), **moments}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        differing = self._moments_by_name.keys() ^ (state.keys() - {"steps"})
        if differing:
            raise CheckpointError(
                f"The run trained other parameters than this network does ({min(differing)}). "
                "Pass the encoder or network as it was, with the same layers frozen."
            )
        for name, moment in self._moments_by_name.items():
            moment.copy_(torch.from_numpy(state[name].copy()))
        self.steps = int(state["steps"].item())

    @with_torch_defaults
    def _torch_step(self, lr: float, scale: float) -> None:
        from torch.optim.adam import adam as torch_adam

        torch_adam(
            params=[self._network.weights],
            grads=[self._network.gradients.mul_(scale)],
            exp_avgs=[self._moments[0]],
            exp_avg_sqs=[self._moments[1]],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(float(self.steps))],
            amsgrad=False,
            beta1=adam.BETA1,
            beta2=adam.BETA2,
            lr=lr,
            weight_decay=0.0,
            eps=adam.EPSILON,
            maximize=False,
        )
        self.zero_grad()
