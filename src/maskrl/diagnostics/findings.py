"""What `check_env` returns, and how an exception becomes one of its problems."""

import re
from dataclasses import dataclass, field

from maskrl.errors import EpisodePlace, MaskRLError, episode_place_of, origins_of

_SENTENCE_END = re.compile(r"(?<=\.)\s+(?=[A-Z])")
_LABEL_WIDTH = 19
"""The width of the left column of a printed `EnvCheck`."""


@dataclass(frozen=True)
class Problem:
    """A fault that `check_env` found, with what to do about it and where it shows."""

    cause: str
    """What is wrong."""
    remedy: str
    """What to do about it."""
    seed: int | None = None
    """What `reset` was given in the episode where it showed, if that is known."""
    step: int | None = None
    """How many steps of that episode had been taken."""

    def __str__(self) -> str:
        place = "" if self.step is None else f"seed {self.seed}, step {self.step}: "
        return f"{place}{self.cause}\n{self.remedy}"


@dataclass(frozen=True, repr=False)
class EnvCheck:
    """The result of `check_env`. It prints as a report."""

    problems: list[Problem]
    """The faults that were found. Empty for a valid environment."""
    notes: list[str]
    """What is worth knowing, but no fault."""
    found: dict[str, str | float] = field(default_factory=dict)
    """Spaces, where the mask is, the share that is legal, and steps a second."""

    def __repr__(self) -> str:
        lines = [
            _labelled(name.replace("_", " "), _format_finding(name, value))
            for name, value in self.found.items()
        ]
        lines += [_labelled("note", note) for note in self.notes]
        for problem in self.problems:
            indented = str(problem).replace("\n", "\n" + " " * _LABEL_WIDTH)
            lines.append(_labelled("PROBLEM", indented))
        if not self.problems:
            caveat = "" if self.found.get("episodes") else ", but no episode was played to its end"
            lines.append(f"No problems found{caveat}.")
        return "\n".join(lines)


def problem_from(error: Exception) -> Problem:
    """Describe an exception, ours or the user's, as a problem."""
    if isinstance(error, MaskRLError):
        cause, remedy = _split_message(error)
    else:
        cause, remedy = _explain_foreign(error)
    place = episode_place_of(error)
    if place is None:
        return Problem(cause, remedy)
    return Problem(cause, remedy, seed=place.seed, step=place.step)


def _split_message(error: MaskRLError) -> tuple[str, str]:
    """Return the cause and the remedy in one of our messages.

    They give the place, the fault in one sentence, and then what to do. A `Problem` has fields
    for the seed and the step, so only the agent is kept of the place.
    """
    message = str(error)
    outermost = error._places[0] if error._places else None
    if isinstance(outermost, EpisodePlace):
        message = message.removeprefix(f"{outermost}: ")
        if outermost.agent is not None:
            message = f"agent {outermost.agent}: {message}"
    cause, *rest = _SENTENCE_END.split(message, maxsplit=1)
    remedy = " ".join("".join(rest).split())
    return cause, remedy or "Correct it."


def _explain_foreign(error: Exception) -> tuple[str, str]:
    """Return a cause and a remedy for an exception that the user's code raised."""
    raised = f"{type(error).__name__}: {error}"
    origins = origins_of(error)
    step = next((origin for origin in origins if origin.is_step), None)
    if step is not None:
        cause = f"{step.culprit} was allowed, but raised {raised}"
        return cause, "Make the mask rule that action out, or mend step."
    culprit = origins[0].culprit if origins else "the environment"
    return f"{culprit} raised {raised}", "Reset with this seed under a debugger, to find where."


def _labelled(label: str, text: str) -> str:
    return label.ljust(_LABEL_WIDTH) + text


def _format_finding(name: str, value: str | float) -> str:
    if name == "legal_share":
        return f"{value:.1%}"
    if isinstance(value, float) and value > 1:
        return f"{value:,.0f}"
    return str(value)
