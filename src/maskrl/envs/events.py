"""What callbacks are told about steps and episodes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One step that an environment has just taken.

    With several agents, `action`, `observation` and `info` are dicts by agent, and `reward` is the
    sum of `rewards`.
    """

    env: Any
    """The environment; see `EpisodeEnd.env`."""
    index: int
    """Which copy of the environment."""
    training: bool
    """False in an evaluation."""
    action: Any
    reward: float
    observation: Any
    """What the step returned, mask included."""
    info: Any
    notes: dict[str, Any]
    """Yours to fill. Each episode starts with an empty one."""
    rewards: dict[Any, float] = field(default_factory=dict)
    """By agent; empty with one agent."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeEnd:
    """An episode that has just ended.

    With several agents, `observation` and `info` are dicts by agent, and `total_reward` is the sum
    of `returns`.
    """

    env: Any
    """The environment, not yet reset. A vector environment whose copies cannot be reached is
    given whole, or as None if it has already reset the copy."""
    index: int
    """Which copy of the environment."""
    training: bool
    """False in an evaluation."""
    seed: int | None
    """What `reset` was given, or None where a vector environment reset itself."""
    total_reward: float
    length: int
    terminated: bool
    truncated: bool
    observation: Any
    info: Any
    notes: dict[str, Any]
    """What `on_step` left."""
    returns: dict[Any, float] = field(default_factory=dict)
    """By agent; empty with one agent."""
    _number: int = field(default=0, repr=False, compare=False)
