"""The terms of an evaluation, and playing it with one agent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from maskrl.collect.callbacks import Callbacks
from maskrl.collect.players import Player, fitted, own_spec, player_for, policy_spec
from maskrl.collect.scores import Evaluation
from maskrl.envs.detection import FirstLook
from maskrl.envs.opening import Opened
from maskrl.envs.reader import Decisions, Reader, Seat
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.envs.stream import Ending
from maskrl.envs.streams import stream_of
from maskrl.errors import EnvError
from maskrl.policy.policy import Policy
from maskrl.policy.scripts import Scripted
from maskrl.report.metrics import mean_by_name
from maskrl.spec.mask_forms import BinaryMask
from maskrl.spec.mask_source import MaskArgument
from maskrl.spec.spec import Spec
from maskrl.spec.structure import Structure

ENDLESS = 100_000
"""An episode this long is taken never to end, unless `max_steps` is given."""


@dataclass(frozen=True)
class Contest:
    """With no episodes, the environment is only reset and read."""

    episodes: int
    seed: int
    callbacks: Callbacks
    deterministic: bool = True
    max_steps: int | None = None
    like: Any = None
    """The policy or team whose masks and rules hold for players that have none of their own."""
    mask: MaskArgument = None
    binary_mask: BinaryMask = "pairs"
    structure: Structure = field(default_factory=Structure)
    on_empty_mask: Any = None
    on_decisions: Callable[["Entrant", Reader, Decisions, list[Any]], None] | None = None
    reset_seed: int | None = None
    """For every episode, in place of one each."""
    global_seed: int | None = None
    """For `random` and `np.random`, in place of one derived from `seed`."""
    in_training: bool = False
    """A random player then stands in for a policy whose agents training has not met yet."""

    def randomness(self) -> tuple[np.random.Generator, Iterator[int], GlobalRandomness]:
        """(for the players, the episodes' seeds, for environments that use global generators)."""
        for_episodes, for_players = np.random.SeedSequence(self.seed).spawn(2)
        seeds = episode_seeds(for_episodes)
        own = next(seeds)
        if self.reset_seed is not None:
            seeds = repeat(self.reset_seed)
        return np.random.default_rng(for_players), seeds, GlobalRandomness(self.global_seed or own)

    def actions(self, entrant: "Entrant", seats: Reader, rng: np.random.Generator) -> list[Any]:
        due = seats.decisions()
        actions = entrant.play(seats, due, rng)
        if self.on_decisions is not None:
            self.on_decisions(entrant, seats, due, actions)
        return actions

    def check_ends(self, seat: Seat) -> None:
        if self.max_steps is None and seat.length >= ENDLESS:
            raise EnvError(
                "the episode has not ended. Give the environment a time limit, or set max_steps "
                "(eval_max_steps in training)."
            )._at(seat.place)


class Entrant:
    """A player, fitted to the environment once that has shown itself."""

    play: Player
    look: FirstLook

    def __init__(self, who: Any, like: Any, contest: Contest, greedy: bool, name: str = "") -> None:
        self._who, self._like, self._contest, self.name = who, like, contest, name
        self._seat = partial(player_for, deterministic=greedy and contest.deterministic, name=name)
        self.play = self._seat(who)

    def spec_for(self, look: FirstLook) -> Spec:
        who, contest, self.look = self._who, self._contest, look
        model = next((x for x in (who, self._like) if isinstance(x, Policy | Scripted)), None)
        if model is None:
            spec = own_spec(contest.mask, contest.binary_mask, contest.structure, look)
        elif isinstance(model, Scripted):
            spec = policy_spec(model, contest.mask, look)
        else:
            own = fitted(model, contest.mask, look)
            spec, self.play = own._spec, self._seat(own) if model is who else self.play
        return spec if contest.on_empty_mask is None else spec.tolerating(contest.on_empty_mask)


def shares(episodes: int, copies: int) -> list[int]:
    """Each copy owes a fixed share. Taking the first to finish would favour short episodes."""
    return [(episodes + copies - 1 - index) // copies for index in range(copies)]


def play_alone(who: Any, opened: Opened, contest: Contest) -> Evaluation:
    entrant, episodes = Entrant(who, contest.like, contest, greedy=True), contest.episodes
    rng, seeds, globally = contest.randomness()
    owed = shares(episodes, opened.size)
    finished: list[Ending] = []
    with globally.in_force():
        stream = stream_of(opened, seeds, contest.callbacks, contest.max_steps)
        stream.start(entrant.spec_for)
        while len(finished) < episodes:
            _, endings = stream.step(contest.actions(entrant, stream, rng))
            for ending in endings:
                if owed[ending.seat]:
                    owed[ending.seat] -= 1
                    finished.append(ending)
            for seat in stream.seats:
                if owed[seat.index]:
                    contest.check_ends(seat)
    return Evaluation(
        [ending.total_reward for ending in finished],
        [ending.length for ending in finished],
        [ending.seed for ending in finished],
        mean_by_name(ending.metrics for ending in finished),
        episode_metrics=[ending.metrics for ending in finished],
    )
