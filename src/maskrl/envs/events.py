"""What callbacks are told about steps and episodes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One step that an environment has just taken, as `Callback.on_step` gets it.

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
    """What was passed to `step`."""
    reward: float
    """The reward that the step returned."""
    observation: Any
    """What the step returned, mask included."""
    info: Any
    """The info that the step returned."""
    notes: dict[str, Any]
    """A dict for your own values, kept through the episode. Each episode starts with a new one."""
    rewards: dict[Any, float] = field(default_factory=dict)
    """Each agent's reward. Empty with one agent."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeEnd:
    """An episode that has just ended, as `Callback.on_episode_end` gets it.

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
    """The undiscounted sum of the episode's rewards."""
    length: int
    """The number of steps."""
    terminated: bool
    """Whether it reached a terminal state."""
    truncated: bool
    """Whether it was cut short, as by a time limit."""
    observation: Any
    """The last observation."""
    info: Any
    """The last info."""
    notes: dict[str, Any]
    """What `on_step` has put in `Step.notes`."""
    returns: dict[Any, float] = field(default_factory=dict)
    """Each agent's return. Empty with one agent."""
    _number: int = field(default=0, repr=False, compare=False)
