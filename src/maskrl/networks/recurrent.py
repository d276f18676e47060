"""An LSTM over the steps of an episode."""

import torch
from torch import Tensor, nn


class RecurrentCore(nn.Module):
    """Adds what it remembers beside the current step's features, which pass unchanged."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, size, batch_first=True)

    def forward(
        self, hidden: Tensor, rnn_states: Tensor | None, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """(outputs, the states after them).

        `rnn_states` is (rows, 2 * size): before each row, or None at an episode's start. With
        `lengths`, the rows are sequences laid end to end, of which only the first states are read
        and the states returned mean nothing.
        """
        if rnn_states is None:
            rnn_states = hidden.new_zeros(len(hidden), 2 * self.lstm.hidden_size)
        if lengths is None:
            outputs, after = self._run(hidden[:, None], rnn_states)
            return torch.cat([hidden, outputs[:, 0]], 1), after
        # Padding comes after each sequence's rows, so it cannot reach their outputs.
        real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        padded = hidden.new_zeros(*real.shape, hidden.shape[1])
        padded[real] = hidden
        outputs, after = self._run(padded, rnn_states[lengths.cumsum(0) - lengths])
        return torch.cat([hidden, outputs[real]], 1), after

    def _run(self, sequences: Tensor, rnn_states: Tensor) -> tuple[Tensor, Tensor]:
        outputs, after = self.lstm(
            sequences, tuple(x.contiguous() for x in rnn_states[None].chunk(2, 2))
        )
        return outputs, torch.cat(after, 2)[0]
