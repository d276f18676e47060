"""The exceptions. Each message says where the fault is and what to do about it."""

import sys
from collections.abc import Callable
from typing import Self

Locate = Callable[[int], str]
"""Names the place that a row of a batch came from, for `MaskRLError._at`."""


def nowhere(row: int) -> str:
    return ""


def say(line: str) -> None:
    """Tell the user what was found or assumed, where that is no fault."""
    print(f"maskrl: {line}", file=sys.stderr)


class MaskRLError(Exception):
    """The base of every error about a user's environment, data, checkpoint or settings."""

    _places: tuple[str, ...] = ()
    """What `_at` has put in front of the message, the outermost first."""

    def _at(self, place: str) -> Self:
        """Put the place in front of the message. Low layers know the fault but not its place."""
        if place:
            self.args = (f"{place}: {self.args[0]}", *self.args[1:])
            self._places = (place, *self._places)
        return self


class SettingsError(MaskRLError):
    """An argument or setting is unknown, out of range, or at odds with another."""


class EnvError(MaskRLError):
    """An environment cannot be opened, or does not follow Gymnasium's interface."""


class SpaceError(MaskRLError):
    """A space is not supported, or an observation or action does not fit its space."""


class MaskError(MaskRLError):
    """A mask is missing, malformed or ambiguous."""


class EmptyMaskError(MaskError):
    """A mask allows nothing although a decision is due."""


class RuleError(MaskError):
    """A rule does not fit the action space, or gave something unusable."""


class DeadEndError(EmptyMaskError):
    """The parts picked so far leave nothing legal for the next."""


class NonFiniteError(MaskRLError):
    """An observation, reward, network output or gradient is NaN or infinite."""


class NonFiniteNetworkError(NonFiniteError):
    """The non-finite value arose in the network, so its weights are not worth saving."""

    _row = 0
    """The first row of the batch that was affected."""


class DataError(MaskRLError):
    """Logged data cannot be read, or holds something that cannot be learnt from."""


class WorkerError(MaskRLError):
    """A worker raised, is stuck or keeps dying, or a cluster cannot be used."""


class CheckpointError(MaskRLError):
    """A policy or run cannot be read from, or written to, a folder."""
