"""A small residual network over a board, which scores actions where they are on the board."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrl.errors import SettingsError
from maskrl.spec.board import Board
from maskrl.spec.spec import PolicySpec

_SUMMARY_PLANES = 2
"""How many numbers of each cell go on to the hidden layers."""


class BoardTower(nn.Module):
    """Residual blocks of two 3x3 convolutions (He et al. 2016), over a board and its context.

    There is no normalisation. Each block begins as the identity in its place (Zhang et al. 2019,
    arXiv:1901.09321).

    Attributes:
        cell_count: How many of its outputs, which come last, are the logits of cells. Where
            actions are columns or rows, each has the sum of its cells'.
    """

    board_columns: Tensor
    other_columns: Tensor

    def __init__(self, spec: PolicySpec, blocks: int, channels: int) -> None:
        super().__init__()
        board = Board.of(spec)
        if board is None:
            raise SettingsError(
                "board_blocks needs one array with rows and columns in the observation, and no "
                f"sets. The space is {spec.observation_space}. Reshape it, or leave that out."
            )
        features = spec.features
        self._shape = board.columns.shape
        self._category_columns = features.category_columns
        self._category_sizes = features.category_sizes.tolist()
        numbers = torch.arange(features.category_columns.start)
        columns = torch.from_numpy(board.columns.flatten())
        self.register_buffer("board_columns", columns, persistent=False)
        self.register_buffer("other_columns", numbers[~torch.isin(numbers, columns)], False)

        planes, height, width = self._shape
        self._actions = board.actions
        counts = {"cells": height * width, "columns": width, "rows": height, None: 0}
        self.cell_count = counts[board.actions]
        self.stem = nn.Conv2d(planes + 1, channels, 3, padding=1)  # One more shows the edges.
        self.context = nn.Linear(1 + len(self.other_columns) + sum(self._category_sizes), channels)
        self.blocks = nn.ModuleList(_block(channels) for _ in range(blocks))
        self.out = nn.Conv2d(channels, _SUMMARY_PLANES + (self.cell_count > 0), 1)
        nn.init.zeros_(self.out.weight[_SUMMARY_PLANES:])  # The first policy is uniform.

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, features) to a summary of the board and the other numbers, then any logits."""
        board = inputs[:, self.board_columns].unflatten(1, self._shape)
        board = torch.cat([board, torch.ones_like(board[:, :1])], 1)
        categories = inputs[:, self._category_columns].long()
        codes = [
            functional.one_hot(categories[:, index], size).float()
            for index, size in enumerate(self._category_sizes)
        ]
        others = inputs[:, self.other_columns]
        context = self.context(torch.cat([torch.ones_like(inputs[:, :1]), others, *codes], 1))

        board = board.contiguous(memory_format=torch.channels_last)
        hidden = (self.stem(board) + context[:, :, None, None]).relu()
        for block in self.blocks:
            hidden = (hidden + block(hidden)).relu()
        out = self.out(hidden)
        summary = functional.leaky_relu(out[:, :_SUMMARY_PLANES], 0.1).flatten(1)
        logits = out[:, _SUMMARY_PLANES:]
        if self._actions in ("columns", "rows"):
            logits = logits.sum(2 if self._actions == "columns" else 3)
        return torch.cat([summary, hidden.mean((2, 3)), others, logits.flatten(1)], 1)


def _block(channels: int) -> nn.Sequential:
    first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
    nn.init.kaiming_normal_(first.weight)
    for parameter in second.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(first, nn.ReLU(), second)


class CellHead(nn.Module):
    """The logits of cells, which end a trunk's output, and then that of a pass if there is one."""

    def __init__(self, width: int, cell_count: int, option_count: int) -> None:
        super().__init__()
        self._cell_count = cell_count
        self.weight = nn.Parameter(torch.zeros(option_count, width - cell_count))
        self.bias = nn.Parameter(torch.zeros(option_count))

    def forward(self, hidden: Tensor) -> Tensor:
        """Each option also gets a share from the hidden layers, which see the whole board."""
        of_cells = hidden[:, -self._cell_count :]
        of_cells = functional.pad(of_cells, (0, len(self.weight) - self._cell_count))
        return of_cells + functional.linear(hidden[:, : -self._cell_count], self.weight, self.bias)
