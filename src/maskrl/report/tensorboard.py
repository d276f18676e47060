"""Logs metrics to TensorBoard."""

from importlib.util import find_spec
from pathlib import Path

from maskrl.errors import SettingsError
from maskrl.report.metrics import Metrics


def check_available(is_wanted: bool, out: object) -> None:
    """Refuse `tensorboard=True` if there is no folder to log in, or the package is missing."""
    if not is_wanted:
        return
    if out is None:
        raise SettingsError("tensorboard=True logs under out. Pass a folder as out=.")
    if find_spec("tensorboard") is None:
        raise SettingsError(
            'Logging to TensorBoard needs its package: pip install "maskrl[tensorboard]"'
        )


class TensorBoardLogger:
    """A writer of rows of metrics to `tensorboard/` in a run's folder."""

    def __init__(self, folder: Path, steps: int) -> None:
        """Continue from `steps`. What an earlier process logged beyond that is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(folder / "tensorboard"), purge_step=steps + 1, flush_secs=10
        )

    def log(self, row: Metrics) -> None:
        for name in row.keys() - {"steps"}:
            self._writer.add_scalar(name, row[name], int(row["steps"]))

    def close(self) -> None:
        self._writer.close()
