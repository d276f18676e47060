"""`Doubt`: a likely mistake that does not stop a run."""

import warnings
from typing import NamedTuple


class Doubt(NamedTuple):
    """A sign that an environment or a log is not read as its author means it.

    Training warns of it, and `check_env` reports it.
    """

    kind: str
    """A run warns once of each kind, however many copies, agents and workers show it."""
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def warn_of(doubt: Doubt) -> None:
    """Report a doubt as a `UserWarning`."""
    warnings.warn(str(doubt), stacklevel=1)
