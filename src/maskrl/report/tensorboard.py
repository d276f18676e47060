"""Metrics for TensorBoard."""

from importlib.util import find_spec
from pathlib import Path

from maskrl.errors import SettingsError
from maskrl.report.metrics import Metrics


def check_wanted(is_wanted: bool, out: object) -> None:
    if is_wanted and out is None:
        raise SettingsError("tensorboard=True logs under out. Pass a folder as out=.")
    if is_wanted and find_spec("tensorboard") is None:
        raise SettingsError(
            'Logging to TensorBoard needs its package: pip install "maskrl[tensorboard]"'
        )


class TensorBoardLogger:
    def __init__(self, folder: Path, steps: int) -> None:
        """What an earlier process logged beyond `steps` is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(folder / "tensorboard"), purge_step=steps + 1, flush_secs=10
        )
        self.close = self._writer.close

    def log(self, row: Metrics) -> None:
        for name in row.keys() - {"steps"}:
            self._writer.add_scalar(name, row[name], int(row["steps"]))
