"""The terms of an evaluation, and playing it with one agent."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from maskrl.collect.callbacks import Callbacks
from maskrl.collect.players import own_spec, player_for, policy_spec
from maskrl.collect.scores import Evaluation
from maskrl.envs.detection import FirstLook
from maskrl.envs.opening import Opened
from maskrl.envs.reader import Seat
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

    def spec_for(self, who: Any, like: Any, look: FirstLook) -> Spec:
        model = next((x for x in (who, like) if isinstance(x, Policy | Scripted)), None)
        if model is None:
            spec = own_spec(self.mask, self.binary_mask, self.structure, look)
        else:
            spec = policy_spec(model, self.mask, look)
        return spec if self.on_empty_mask is None else spec.tolerating(self.on_empty_mask)

    def check_ends(self, seat: Seat) -> None:
        if self.max_steps is None and seat.length >= ENDLESS:
            raise EnvError(
                "the episode has not ended. Give the environment a time limit, or set max_steps "
                "(eval_max_steps in training)."
            ).at(seat.place)


def play_alone(who: Any, opened: Opened, contest: Contest) -> Evaluation:
    player, episodes = player_for(who, contest.deterministic), contest.episodes
    for_episodes, for_player = np.random.SeedSequence(contest.seed).spawn(2)
    rng, seeds = np.random.default_rng(for_player), episode_seeds(for_episodes)
    # Each copy owes a fixed share. Taking the first to finish would favour short episodes.
    owed = [(episodes + opened.size - 1 - index) // opened.size for index in range(opened.size)]
    finished: list[Ending] = []
    with GlobalRandomness(next(seeds)).in_force():
        stream = stream_of(opened, seeds, contest.callbacks, contest.max_steps)
        stream.start(partial(contest.spec_for, who, contest.like))
        while len(finished) < episodes:
            _, endings = stream.step(player(stream, stream.decisions(), rng))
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
    )
