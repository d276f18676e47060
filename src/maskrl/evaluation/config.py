"""`EvalConfig`: the settings of an evaluation, which its loops consult on every step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any

import numpy as np

from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.errors import EnvError
from maskrl.evaluation.copies import Copies
from maskrl.evaluation.player import EvalPlayer
from maskrl.evaluation.replays import Tracer
from maskrl.rollout.callbacks import Callbacks
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.parser import BinaryMask
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.structure import Structure

ENDLESS_STEPS = 100_000
"""The length at which an episode is taken never to end, unless `max_steps` is given."""

DecisionHook = Callable[[EvalPlayer, ObsReader, DecisionBatch, list[Any]], None]
"""A function that sees a batch of decisions and their actions before the environment does."""


@dataclass
class Clock:
    """The time that players have taken to act."""

    seconds: float = 0.0


@dataclass(frozen=True)
class EvalConfig:
    """The settings of one evaluation. Fields without a docstring are arguments of `evaluate`."""

    episodes: int
    """How many episodes to play. With 0, the environment is only reset and read."""
    seed: int
    callbacks: Callbacks
    deterministic: bool | None = None
    random_opening: int = 0
    max_steps: int | None = None
    like: Any = None
    """The policy or team whose masks and rules hold for players that have none of their own."""
    mask: MaskArgument = None
    binary_mask: BinaryMask = "pairs"
    structure: Structure = field(default_factory=Structure)
    """The rules, order and joint masks for players that have none, and no `like` to follow."""
    on_empty_mask: Any = None
    on_decisions: DecisionHook | None = None
    """A hook that is called whenever a player has picked its actions."""
    on_doubt: Callable[[Doubt], None] | None = None
    """Who is told of likely mistakes in the first decisions. Without one, they are not watched."""
    reset_seed: int | None = None
    """One seed for every episode, in place of a seed each."""
    global_seed: int | None = None
    """The seed of `random` and `np.random`, in place of one derived from `seed`."""
    in_training: bool = False
    """Whether a random player stands in for a policy whose agents training has not met yet."""
    stream: str = ""
    """A name that gives the players other draws, in the same episodes."""
    copies: Copies | None = None
    """Where further copies come from. Without it, episodes are played one at a time."""
    most_copies: int | None = None
    """The most of those to use."""
    clock: Clock = field(default_factory=Clock)

    def reset_seeds(self) -> Iterator[int]:
        """Return each episode's seed in turn, which is the same on every call."""
        if self.reset_seed is not None:
            return repeat(self.reset_seed)
        return islice(self._derived_seeds(), 1, None)

    def global_randomness(self) -> GlobalRandomness:
        """Return a fresh state of `random` and `np.random`, for environments that use those."""
        seed = next(self._derived_seeds()) if self.global_seed is None else self.global_seed
        return GlobalRandomness(seed)

    def _derived_seeds(self) -> Iterator[int]:
        return episode_seeds(np.random.SeedSequence(self.seed).spawn(1)[0])

    def pick_actions(self, eval_player: EvalPlayer, reader: ObsReader, tracer: Tracer) -> list[Any]:
        """Return the player's actions for the slots that are due, once `on_decisions` saw them."""
        due = reader.decisions()
        started = time.perf_counter()
        if self.random_opening:
            actions, is_opening = eval_player.open_or_act(reader, due, self.random_opening)
            tracer.add_opening(reader, actions, is_opening)
        else:
            actions = eval_player.act(reader, due)
            is_opening = None
        self.clock.seconds += time.perf_counter() - started
        tracer.add_decisions(eval_player, reader, due, actions, is_opening)
        if self.on_decisions is not None:
            self.on_decisions(eval_player, reader, due, actions)
        return actions

    def check_not_endless(self, steps: int, slots: list[Slot]) -> None:
        """Raise if, `steps` into a match, an episode without a limit looks endless."""
        if self.max_steps is not None or steps < ENDLESS_STEPS:
            return
        for slot in slots:
            if slot.length >= ENDLESS_STEPS:
                raise EnvError(
                    "the episode has not ended. Give the environment a time limit, or set "
                    "max_steps (eval_max_steps in training)."
                )._at(slot.place)
