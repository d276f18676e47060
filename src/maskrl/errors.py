"""The exceptions, and the record of where one arose.

Each message says where the fault is and what to do about it.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple, Self

Locate = Callable[[int], str]
"""A function that names the place that a row of a batch came from, for `MaskRLError._at`."""

_ORIGINS_ATTRIBUTE = "maskrl_origins"
"""The attribute under which any exception holds its `ErrorOrigin`s."""


def nowhere(row: int) -> str:
    """The `Locate` for rows that have no place worth naming."""
    return ""


def say(line: str) -> None:
    """Tell the user what was found or assumed, where that is no fault."""
    print(f"maskrl: {line}", file=sys.stderr)


class MaskRLError(Exception):
    """The base of every error about a user's environment, data, checkpoint or settings."""

    _places: tuple[str, ...] = ()
    """The places that `_at` has put in front of the message, the outermost first."""

    def _at(self, place: str) -> Self:
        """Put the place in front of the message. Low layers know the fault but not its place."""
        if place and self._places[:1] != (place,):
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

    def __init__(self, *args: object, row: int = 0) -> None:
        super().__init__(*args)
        self._row = row
        """The first row of the batch that was affected."""


class DataError(MaskRLError):
    """Logged data cannot be read, or holds something that cannot be learnt from."""


class WorkerError(MaskRLError):
    """A worker raised, is stuck or keeps dying, or a cluster cannot be used."""


class CheckpointError(MaskRLError):
    """A policy or run cannot be read from, or written to, a folder."""


class EpisodePlace(str):
    """The words for a moment in an episode, with the same facts as fields.

    It goes wherever a place is expected as text. Formatting it into another string loses the
    fields, so extend it with `add_prefix` or `for_agent`.
    """

    copy: int
    """Which copy of the environment."""
    step: int
    """How many steps of the episode have been taken."""
    seed: int | None
    """What `reset` was given, or None where a vector environment reset itself."""
    agent: str | None = None
    """The repr of the agent's id, as the id itself may not pickle. None for the whole copy."""

    @classmethod
    def of(cls, copy: int, total_steps: int, step: int, seed: int | None) -> Self:
        """Name a step of an episode. `total_steps` counts over all of the copy's episodes."""
        episode = "its episode" if seed is None else f"the episode with seed {seed}"
        within = f"step {step} of" if step else "the reset of"
        place = cls(f"environment {copy}, step {total_steps} ({within} {episode})")
        place.copy = copy
        place.step = step
        place.seed = seed
        return place

    def add_prefix(self, words: str) -> Self:
        """Return the same place with `words` in front of its text."""
        place = type(self)(words + self)
        vars(place).update(vars(self))
        return place

    def for_agent(self, agent: object) -> Self:
        """Return the place of one agent at this moment."""
        place = self.add_prefix(f"agent {agent!r} in ")
        place.agent = repr(agent)
        return place


class ErrorOrigin(NamedTuple):
    """The piece of the user's code that raised an exception, and where in an episode."""

    culprit: str
    """What was called, such as "reset" or "the mask function"."""
    place: str
    is_step: bool = False
    """Whether that was the environment's `step`, given actions that the mask allowed."""


def note_raised_by(error: BaseException, culprit: str, place: EpisodePlace) -> None:
    """Note on an exception which of the user's functions raised it, and where."""
    error.add_note(f"maskrl: raised by {culprit} in {place}.")
    if place.agent is not None:
        culprit = f"{culprit} in agent {place.agent}"
    _add_origin(error, ErrorOrigin(culprit, place))


def note_raised_by_step(
    error: BaseException, call: str, place: EpisodePlace, preposition: str = "after"
) -> None:
    """Note on an exception that `step` raised it. Pass "in" if `place` counts the failed step."""
    error.add_note(f"maskrl: raised by {call} {preposition} {place}.")
    _add_origin(error, ErrorOrigin(call, place, is_step=True))


def note_raised_by_rule(error: BaseException, chosen: tuple[object, ...], place: str) -> None:
    """Note on an exception that a rule function raised it when given the parts `chosen`."""
    culprit = f"the rule for {chosen}"
    error.add_note(f"maskrl: raised by {culprit}. {place}")
    _add_origin(error, ErrorOrigin(culprit, place))


def origins_of(error: BaseException) -> tuple[ErrorOrigin, ...]:
    """Return what has been noted as raising this exception, the innermost call first."""
    return getattr(error, _ORIGINS_ATTRIBUTE, ())


def episode_place_of(error: BaseException) -> EpisodePlace | None:
    """Return the moment in an episode that an exception's message or notes name, if any."""
    places = [origin.place for origin in origins_of(error)]
    if isinstance(error, MaskRLError):
        places = [*error._places, *places]
    return next((place for place in places if isinstance(place, EpisodePlace)), None)


def _add_origin(error: BaseException, origin: ErrorOrigin) -> None:
    setattr(error, _ORIGINS_ATTRIBUTE, (*origins_of(error), origin))
