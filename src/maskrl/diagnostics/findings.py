"""What `check_env` returns."""

import re
from dataclasses import dataclass, field

from maskrl.envs import failure_trace
from maskrl.errors import MaskRLError

_PLACE = re.compile(r"^(?:(agent .*?) in )?environment \d+, step \d+ \(.*?\): ")
_SENTENCE_END = re.compile(r"(?<=\.)\s+(?=[A-Z])")


@dataclass(frozen=True)
class Problem:
    cause: str
    remedy: str
    seed: int | None = None
    """What `reset` was given."""
    step: int | None = None
    """How many steps of that episode had been taken."""

    @classmethod
    def _of(cls, error: Exception) -> "Problem":
        """Our messages give the place, the fault in one sentence, and then what to do."""
        place = failure_trace.where(error)
        seed, step = (place.seed, place.step) if place else (None, None)
        if isinstance(error, MaskRLError):
            text = _PLACE.sub(lambda found: f"{found[1]}: " if found[1] else "", str(error))
            cause, *rest = _SENTENCE_END.split(text, maxsplit=1)
            return cls(cause, " ".join("".join(rest).split()) or "Correct it.", seed, step)
        raised, notes = f"{type(error).__name__}: {error}", "".join(getattr(error, "__notes__", ()))
        if call := re.search(
            r"raised by (step\(.*\)|the vector step) (?:after|in) environment", notes, re.S
        ):
            remedy = "Make the mask rule that action out, or mend step."
            return cls(f"{call[1]} was allowed, but raised {raised}", remedy, seed, step)
        what = re.search(r"raised by (.*?)(?: in environment|\. )", notes)
        return cls(
            f"{what[1] if what else 'the environment'} raised {raised}",
            "Reset with this seed under a debugger, to find where.",
            seed,
            step,
        )

    def __str__(self) -> str:
        place = "" if self.step is None else f"seed {self.seed}, step {self.step}: "
        return f"{place}{self.cause}\n{self.remedy}"


@dataclass(frozen=True, repr=False)
class EnvCheck:
    problems: list[Problem]
    """Empty for a sound environment."""
    notes: list[str]
    """Worth knowing, but no fault."""
    found: dict[str, str | float] = field(default_factory=dict)
    """Spaces, where the mask is, the share that is legal, and steps a second."""

    def __repr__(self) -> str:
        shown = {
            k: f"{x:,.0f}" if isinstance(x, float) and x > 1 else x for k, x in self.found.items()
        }
        if "legal_share" in shown:
            shown["legal_share"] = f"{shown['legal_share']:.1%}"
        lines = [f"{name.replace('_', ' '):19}{value}" for name, value in shown.items()]
        lines += [f"{'note':19}{note}" for note in self.notes]
        lines += [f"{'PROBLEM':19}" + str(x).replace("\n", "\n" + " " * 19) for x in self.problems]
        doubt = "" if self.found.get("episodes") else ", but no episode was played to its end"
        return "\n".join(lines + [f"No problems found{doubt}."] * (not self.problems))
