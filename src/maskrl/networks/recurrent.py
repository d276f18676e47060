"""The LSTM that gives a policy memory over the steps of an episode."""

import torch
from torch import Tensor, nn


class RecurrentCore(nn.Module):
    """An LSTM whose output is appended to the current step's features, which pass unchanged.

    An `rnn_state` is the LSTM's hidden state and then its cell state, in one row of `2 * size`.
    """

    def __init__(self, input_width: int, size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_width, size, batch_first=True)

    def forward(
        self, hidden: Tensor, rnn_states: Tensor | None, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs, (rows, input_width + size), and the states after them.

        Args:
            hidden: (rows, input_width), the features of each step.
            rnn_states: (rows, 2 * size), the state before each row; None at an episode's start.
            lengths: (sequences,), if the rows are sequences laid end to end. Only the state before
                each sequence's first row is then read, and the states returned mean nothing.
        """
        if rnn_states is None:
            rnn_states = hidden.new_zeros(len(hidden), 2 * self.lstm.hidden_size)
        if lengths is None:
            outputs, next_states = self._run(hidden[:, None], rnn_states)
            return torch.cat([hidden, outputs[:, 0]], 1), next_states

        # Padding comes after each sequence's rows, so it cannot reach their outputs.
        steps = torch.arange(int(lengths.max()), device=lengths.device)
        is_real = steps < lengths[:, None]
        padded = hidden.new_zeros(*is_real.shape, hidden.shape[1])
        padded[is_real] = hidden
        first_rows = lengths.cumsum(0) - lengths
        outputs, next_states = self._run(padded, rnn_states[first_rows])
        return torch.cat([hidden, outputs[is_real]], 1), next_states

    def _run(self, sequences: Tensor, rnn_states: Tensor) -> tuple[Tensor, Tensor]:
        """Run the LSTM over (sequences, steps, input_width), from (sequences, 2 * size) states."""
        hidden_state, cell_state = rnn_states[None].chunk(2, 2)
        initial = (hidden_state.contiguous(), cell_state.contiguous())
        outputs, final = self.lstm(sequences, initial)
        return outputs, torch.cat(final, 2)[0]
