"""The folder given as `out`: the latest policy, what resuming needs, and the metrics."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from maskrl import files
from maskrl.errors import CheckpointError
from maskrl.policy import checkpoint
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import Metrics, MetricsFile
from maskrl.report.tensorboard import TensorBoardLogger

BEST = "best"
"""The subfolder of the policy that did best in evaluation."""
EARLIER = "earlier"
"""The subfolder that has one for each earlier policy of a game, named after its step count."""


class RunFolder:
    """The folder that one run writes to.

    Nothing in it changes until the run has something to put there.
    """

    def __init__(self, path: Path, overwrite: bool, resumed_id: str | None = None) -> None:
        """`resumed_id` is that of the run in the folder, if this one continues it."""
        self.path = path.expanduser().absolute()  # An environment may change the directory.
        self._best = self.path / BEST
        self._metrics = MetricsFile(self.path)
        self._id = resumed_id or uuid.uuid4().hex
        self._overwrite = overwrite
        self._is_ours = resumed_id is not None
        self._tensorboard: TensorBoardLogger | None = None
        self._earlier_saved: set[int] = set()
        self._check_writable()

    @property
    def has_best(self) -> bool:
        return (self._best / "policy.json").exists()

    @contextmanager
    def locked(self, steps: int, tensorboard: bool = False) -> Iterator[None]:
        """Keep other trainers out. `steps` is how far this one has come."""
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", timeout=0)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(
                    f"Another trainer is writing to {self.path}. Stop it, or choose another out."
                ) from None
        try:
            self._check_writable()
            if self._is_ours:
                self._check_not_overtaken(steps)
                self._metrics.rewind(steps)
            self._tensorboard = TensorBoardLogger(self.path, steps) if tensorboard else None
            yield
        finally:
            if self._tensorboard is not None:
                self._tensorboard.close()
            lock.release()

    def log(self, metrics: Metrics) -> None:
        self._claim()
        self._metrics.append(metrics)
        if self._tensorboard is not None:
            self._tensorboard.log(metrics)

    def log_once(self, metrics: Metrics) -> None:
        """See to it that `metrics.jsonl` ends in this row, which may have been logged already."""
        self._claim()
        self._metrics.rewind(int(metrics["steps"]) - 1)
        self._metrics.append(metrics)

    def save(
        self,
        policy: Policy | Team,
        document: Mapping[str, Any],
        arrays: StateDict,
        format_number: int,
    ) -> None:
        """Write both checkpoints. The run holds its own weights, so each is whole by itself."""
        self._claim()
        policy.save(self.path)
        checkpoint.write(self.path, "run", {"id": self._id, **document}, arrays, format_number)

    def save_best(self, policy: Policy | Team) -> None:
        self._claim()
        policy.save(self._best)

    def save_earlier(self, teams: Mapping[int, Team]) -> None:
        """Write those of these that are new, and remove any others."""
        self._claim()
        for steps, team in teams.items():
            if steps not in self._earlier_saved:
                team.save(self.path / EARLIER / str(steps))
        self._earlier_saved = set(teams)
        with files.writing(self.path):
            self._remove_earlier(keep=set(map(str, teams)))

    def _remove_earlier(self, keep: set[str]) -> None:
        for folder in (self.path / EARLIER).glob("*/"):
            if folder.name.isdecimal() and folder.name not in keep:
                checkpoint.remove(folder, "policy")
                with suppress(OSError):  # It stays if the user has put something there.
                    folder.rmdir()

    def _claim(self) -> None:
        """Clear out the run that this one overwrites."""
        if self._is_ours:
            return
        # The old policy stays until the first save replaces it, so the folder always loads.
        with files.writing(self.path):
            checkpoint.remove(self.path, "run")
            checkpoint.remove(self._best, "policy")
            self._remove_earlier(keep=set())
            self._metrics.path.unlink(missing_ok=True)
        self._is_ours = True

    def _check_writable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"out={str(self.path)!r} is a file. Give a folder.")
        for kind in ("policy", "run"):
            checkpoint.check_replaceable(self.path, kind)
        if self._is_ours or self._overwrite:
            return
        marks = ["run.json", "policy.json", self._metrics.path.name]
        if self.has_best or any((self.path / mark).exists() for mark in marks):
            raise CheckpointError(
                f"{self.path} already holds a run or policy. Choose another folder, replace it "
                "with overwrite=True or --overwrite, or continue the run with its trainer's resume "
                "or --resume."
            )

    def _check_not_overtaken(self, steps: int) -> None:
        if not (self.path / "run.json").exists():
            return
        saved = checkpoint.read_document(self.path, "run")
        if saved["id"] != self._id or saved["counts"]["steps"] > steps:
            raise CheckpointError(
                f"Another trainer has written to {self.path} since this one did. "
                "Continue from there, or keep this one with policy.save."
            )
