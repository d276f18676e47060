"""Gradient clipping and Adam on a network's flat buffers."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskrl.engine.base import Minibatch
from maskrl.errors import CheckpointError
from maskrl.kernels import adam
from maskrl.networks.actor_critic import ActorCritic, OptionTable
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.policy.checkpoint import StateDict

# mypy cannot count unpacked arguments.
_step: Callable[..., None] = adam.step
_step_rows: Callable[..., None] = adam.step_rows


class _Block(NamedTuple):
    """Some weights with their gradients and Adam's two moments, all of one shape."""

    weights: Tensor
    gradients: Tensor
    first: Tensor
    second: Tensor

    def arrays(self) -> list[np.ndarray]:
        return [tensor.numpy() for tensor in self]


class _LazyTable:
    """A table's block, and what its rows were before they first changed since a back-up."""

    def __init__(self, table: OptionTable, whole: _Block) -> None:
        self._table = table
        first = int(table.weight.storage_offset())
        end = first + table.weight.numel()
        self.block = _Block(*(flat[first:end].view(table.weight.shape) for flat in whole))
        self._is_kept: np.ndarray | None = None
        self._kept: list[tuple[Tensor, list[Tensor]]] = []

    def rows_read_by(self, batch: Minibatch) -> np.ndarray:
        _, parts, is_embedding = self._table
        if is_embedding:
            return np.unique(batch.discrete[:, parts])
        actions = batch.legal.actions
        is_read = np.zeros(actions.width + actions.continuous_count, bool)
        is_read[batch.legal.columns(batch.rows)[1]] = True
        if parts is None:
            return np.flatnonzero(is_read)
        by_part = is_read[actions.offsets[parts.start] : actions.offsets[parts.stop]]
        return np.flatnonzero(by_part.reshape(parts.stop - parts.start, -1).any(0))

    def back_up(self) -> None:
        self._is_kept = np.zeros(len(self.block.weights), bool)
        self._kept = []

    def keep(self, rows: np.ndarray) -> None:
        """Copy those of these rows that are about to change for the first time."""
        if self._is_kept is None:
            return
        new_rows = rows[~self._is_kept[rows]]
        index = torch.from_numpy(new_rows).to(self.block.weights.device)
        self._kept.append((index, [x.index_select(0, index) for x in _lasting(self.block)]))
        self._is_kept[new_rows] = True

    def roll_back(self) -> None:
        for index, copies in self._kept:
            for tensor, copy in zip(_lasting(self.block), copies, strict=True):
                tensor[index] = copy


class Adam:
    """Adam (Kingma and Ba 2015) after clipping the gradient's norm.

    It is PyTorch's own routine, or with `fused` one pass of a CPU kernel. Either way it is lazy in
    the network's `tables`: a row that the minibatch has not read keeps its weights and moments.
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
        self._trainable: Tensor | None = None
        whole = _Block(network.weights, network.gradients, *self._moments)
        self._dense = _Block(*(flat[: network.dense_size] for flat in whole))
        self._tables = [_LazyTable(table, whole) for table in network.tables()]
        if fused:
            self._arrays = self._dense.arrays()

    def zero_grad(self) -> None:
        self._network.gradients.zero_()

    def step(self, batch: Minibatch, lr: float, max_norm: float | None) -> float:
        """Apply a minibatch's gradients and zero them.

        Returns their norm. If that is not finite, does nothing.
        """
        if self._trainable is not None:
            self._network.gradients.mul_(self._trainable)
        read = [(x, x.rows_read_by(batch)) for x in self._tables] if self._tables else []
        norm = self._norm(read)
        if not math.isfinite(norm):
            return norm
        scale = 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))
        for table, rows in read:
            table.keep(rows)
        if self._fused:
            first_correction = 1 - adam.BETA1 ** (self.steps + 1)
            second_correction = 1 - adam.BETA2 ** (self.steps + 1)
            factors = scale, lr / first_correction, second_correction**-0.5
            _step(*self._arrays, *factors)
            for table, rows in read:
                _step_rows(*table.block.arrays(), rows, *factors)
        else:
            self._torch_step(read, lr, scale)
        self.steps += 1
        return norm

    def back_up(self) -> Callable[[], None]:
        """Return a function that undoes the steps from now on, in the weights too."""
        steps = self.steps
        copies = [tensor.clone() for tensor in _lasting(self._dense)]
        for table in self._tables:
            table.back_up()

        def roll_back() -> None:
            self.steps = steps
            for tensor, copy in zip(_lasting(self._dense), copies, strict=True):
                tensor.copy_(copy)
            for table in self._tables:
                table.roll_back()

        return roll_back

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

    def _norm(self, read: list[tuple[_LazyTable, np.ndarray]]) -> float:
        if not self._fused:
            return float(self._network.gradients.norm())
        norm = adam.norm(self._arrays[1])
        for table, rows in read:
            norm = math.hypot(norm, adam.norm_of_rows(table.block.gradients.numpy(), rows))
        return norm

    @with_torch_defaults
    def _torch_step(
        self, read: list[tuple[_LazyTable, np.ndarray]], lr: float, scale: float
    ) -> None:
        from torch.optim.adam import adam as torch_adam

        blocks = [self._dense]
        blocks += [_Block(*(tensor[rows] for tensor in table.block)) for table, rows in read]
        torch_adam(
            params=[block.weights for block in blocks],
            grads=[block.gradients.mul_(scale) for block in blocks],
            exp_avgs=[block.first for block in blocks],
            exp_avg_sqs=[block.second for block in blocks],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(float(self.steps)) for _ in blocks],
            amsgrad=False,
            beta1=adam.BETA1,
            beta2=adam.BETA2,
            lr=lr,
            weight_decay=0.0,
            eps=adam.EPSILON,
            maximize=False,
        )
        for (table, rows), stepped in zip(read, blocks[1:], strict=True):
            for tensor, values in zip(_lasting(table.block), _lasting(stepped), strict=True):
                tensor[rows] = values
        self.zero_grad()


def _lasting(block: _Block) -> list[Tensor]:
    """Return what a step changes for good."""
    return [block.weights, block.first, block.second]
