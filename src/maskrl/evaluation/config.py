"""`EvalConfig`: the settings of an evaluation, which its loops consult on every step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.errors import EnvError
from maskrl.evaluation.player import EvalPlayer
from maskrl.evaluation.replays import Tracer
from maskrl.rollout.callbacks import Callbacks
from maskrl.spec.doubt import Doubt
from maskrl.spec.masks.parser import BinaryMask
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.spec import ActionStructure

ENDLESS_STEPS = 100_000
"""The length at which an episode is taken never to end, unless `max_steps` is given."""

DecisionHook = Callable[[EvalPlayer, ObsReader, DecisionBatch, list[Any]], None]
"""A function that sees a batch of decisions and their actions before the environment does."""


class EvalRandomness(NamedTuple):
    """The random streams of one evaluation, all derived from its seed."""

    player_rng: np.random.Generator
    reset_seeds: Iterator[int]
    global_randomness: GlobalRandomness
    """The state of `random` and `np.random`, for environments that draw from those."""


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
    structure: ActionStructure = field(default_factory=ActionStructure)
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

    def randomness(self) -> EvalRandomness:
        """Return fresh random streams, which are the same on every call."""
        for_episodes, for_players = np.random.SeedSequence(self.seed).spawn(2)
        reset_seeds = episode_seeds(for_episodes)
        derived_global_seed = next(reset_seeds)
        if self.reset_seed is not None:
            reset_seeds = repeat(self.reset_seed)
        return EvalRandomness(
            player_rng=np.random.default_rng(for_players),
            reset_seeds=reset_seeds,
            global_randomness=GlobalRandomness(self.global_seed or derived_global_seed),
        )

    def pick_actions(
        self, eval_player: EvalPlayer, reader: ObsReader, rng: np.random.Generator, tracer: Tracer
    ) -> list[Any]:
        """Return the player's actions for the slots that are due, once `on_decisions` saw them."""
        due = reader.decisions()
        if self.random_opening and reader.slots[0].env_slot.length < self.random_opening:
            actions = eval_player.open(reader, due, rng)
            tracer.add_opening(reader, actions)
        else:
            actions = eval_player.act(reader, due, rng)
            tracer.add_decisions(eval_player, reader, due, actions)
        if self.on_decisions is not None:
            self.on_decisions(eval_player, reader, due, actions)
        return actions

    def check_not_endless(self, slot: Slot) -> None:
        """Raise if the slot's episode has no limit and looks as if it will never end."""
        if self.max_steps is None and slot.length >= ENDLESS_STEPS:
            raise EnvError(
                "the episode has not ended. Give the environment a time limit, or set max_steps "
                "(eval_max_steps in training)."
            )._at(slot.place)
