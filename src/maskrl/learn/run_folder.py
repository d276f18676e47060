"""The folder given as `out`: the latest policy, what resuming needs, and the metrics."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from maskrl import files
from maskrl.errors import CheckpointError
from maskrl.policy import checkpoint
from maskrl.policy.model import Arrays
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.report.metrics import Metrics, MetricsFile
from maskrl.report.tensorboard import TensorBoardLogger

BEST = "best"


class RunFolder:
    """Nothing in the folder changes until the run has something to put there."""

    def __init__(self, path: Path, overwrite: bool, resumed_id: str | None = None) -> None:
        self.path = path.expanduser().absolute()  # An environment may change the directory.
        self.best = self.path / BEST
        self._metrics = MetricsFile(self.path)
        self._id = resumed_id or uuid.uuid4().hex
        self._overwrite = overwrite
        self._is_ours = resumed_id is not None
        self._board: TensorBoardLogger | None = None
        self._check()

    @contextmanager
    def held(self, steps: int, with_board: bool = False) -> Iterator[None]:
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
            self._check(steps)
            if self._is_ours:
                self._metrics.rewind(steps)
            self._board = TensorBoardLogger(self.path, steps) if with_board else None
            yield
        finally:
            if self._board is not None:
                self._board.close()
            lock.release()

    def log(self, row: Metrics, again: bool = False) -> None:
        self._claim()
        if again:
            self._metrics.rewind(int(row["steps"]) - 1)
        self._metrics.append(row)
        if self._board is not None and not again:
            self._board.log(row)

    def save(self, policy: Policy | Team, document: Mapping[str, Any], arrays: Arrays) -> None:
        """The run holds its own copy of the weights, so each file pair is whole by itself."""
        self._claim()
        policy.save(self.path)
        checkpoint.write(self.path, "run", {"id": self._id, **document}, arrays)

    def save_best(self, policy: Policy | Team) -> None:
        self._claim()
        policy.save(self.best)

    def _claim(self) -> None:
        if not self._is_ours:
            # The old policy stays until the first save replaces it, so the folder always loads.
            with files.writing(self.path):
                checkpoint.remove(self.path, "run")
                checkpoint.remove(self.best, "policy")
                self._metrics.path.unlink(missing_ok=True)
            self._is_ours = True

    def _check(self, steps: int | None = None) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"out={str(self.path)!r} is a file. Give a folder.")
        for kind in ("policy", "run"):
            checkpoint.check_replaceable(self.path, kind)
        if self._is_ours:
            if steps is not None and (self.path / "run.json").exists():
                saved = checkpoint.read_document(self.path, "run")
                if saved["id"] != self._id or saved["counts"]["steps"] > steps:
                    raise CheckpointError(
                        f"Another trainer has written to {self.path} since this one did. "
                        "Continue from there, or keep this one with policy.save."
                    )
            return
        marks = ["run.json", "policy.json", self._metrics.path.name, "best/policy.json"]
        if not self._overwrite and any((self.path / mark).exists() for mark in marks):
            raise CheckpointError(
                f"{self.path} already holds a run or policy. Choose another folder, replace it "
                "with overwrite=True or --overwrite, or continue a PPO run with PPO.resume or "
                "--resume."
            )
