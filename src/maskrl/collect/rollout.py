"""Runs the current policy in a stream and keeps what an update needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskrl.envs.reader import Decisions, Reader
from maskrl.envs.stream import Ending, Stream
from maskrl.errors import Locate
from maskrl.policy import acting
from maskrl.policy.acting import Situation
from maskrl.policy.engine import Drawn, States
from maskrl.policy.legal import LegalSets
from maskrl.policy.model import Model

_TICK_EVERY = 16
"""Decisions between reports of progress."""


@dataclass
class Rollout:
    """Decisions in the order they were made, a row each. One seat's rows form its trajectory."""

    seats: np.ndarray
    features: np.ndarray
    legal: LegalSets
    choices: np.ndarray
    numbers: np.ndarray
    log_probs: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray
    """Whether the episode ended with this decision, in either way."""
    cut_rows: np.ndarray
    """Decisions after which a trajectory stops without terminating: by truncation, or because the
    rollout is full. Their returns bootstrap from `cut_features`."""
    cut_features: np.ndarray
    states: States
    cut_states: States
    """The memory before each decision, and after each that is in `cut_rows`."""
    episodes: list[Ending]
    empty_masks: int
    overviews: np.ndarray | None = None
    cut_overviews: np.ndarray | None = None
    """For a central critic: what it sees beside those features, with the agent's number last."""

    def __len__(self) -> int:
        return len(self.seats)


def joined(rollouts: Sequence[Rollout]) -> Rollout:
    """End to end, without their episodes. No two may have a seat in common."""
    firsts = np.cumsum([0, *map(len, rollouts[:-1])])
    arrays = {
        name: np.concatenate([getattr(x, name) for x in rollouts])
        for name, value in vars(rollouts[0]).items()
        if isinstance(value, np.ndarray)
    }
    arrays["cut_rows"] += np.repeat(firsts, [len(x.cut_rows) for x in rollouts])
    legal, empty = (
        LegalSets.joined([x.legal for x in rollouts]),
        sum(x.empty_masks for x in rollouts),
    )
    return replace(rollouts[0], legal=legal, episodes=[], empty_masks=empty, **arrays)


def situation(stream: Reader, due: Decisions) -> Situation:
    spec = stream.spec
    observations = [stream.seats[seat].obs for seat in due.seats] if spec.narrowers else ()
    return Situation(
        spec, due.features, due.flags, observations, spec.mend_live, locator(stream, due)
    )


def decide(
    model: Model, stream: Reader, due: Decisions, legal: LegalSets, noise: np.ndarray | None
) -> tuple[Drawn, States, int]:
    """Pick the actions that are due, carrying each seat's memory along.

    Also returns the memory before, and how many had an empty mask.
    """
    now = situation(stream, due)
    if width := model.network.state_width:
        memories = [stream.seats[seat].memory for seat in due.seats]
        blank = np.zeros(width, np.float32)
        now = now._replace(states=np.stack([blank if x is None else x for x in memories]))
    drawn, empty = acting.choose(model, now, legal, noise)
    if drawn.states is not None:
        for seat, memory in zip(due.seats, drawn.states, strict=True):
            stream.seats[seat].memory = memory
    return drawn, now.states, empty


def collect(
    model: Model,
    stream: Stream,
    size: int,
    rng: np.random.Generator,
    tick: Callable[[int], None] = lambda rows: None,
) -> Rollout:
    """At least `size` decisions; more only when the last batch of them does not fit exactly."""
    actions, capacity = model.spec.actions, size + len(stream.seats) - 1
    features = np.empty((capacity, model.spec.width), np.float32)
    legal, noise = LegalSets(actions, capacity), model.noise(rng, capacity)
    # Everything is copied into these. Small arrays that outlive their step would pin the heap
    # between its large temporaries, and with a wide action memory would grow by the gigabyte.
    seats, log_probs = np.empty(capacity, np.int64), np.empty(capacity, np.float32)
    choices = np.empty((capacity, actions.choice_count), np.int64)
    numbers = np.empty((capacity, actions.number_count), np.float32)
    before, after = np.empty((2, capacity, model.network.state_width), np.float32)
    rewards: list[float] = []
    episodes: list[Ending] = []
    empty_masks, table = 0, (noise, choices, numbers, log_probs)
    one_step = None if stream.spec.narrowers else model.one_step

    while (first := legal.rows) < size:
        due = stream.decisions()
        rows = slice(first, first + len(due.seats))
        seats[rows], features[rows] = due.seats, due.features
        if one_step is None or not one_step.fill(due.features, due.flags, legal, table):
            drawn, memory, empty = decide(model, stream, due, legal, noise[rows])
            choices[rows], numbers[rows], log_probs[rows] = drawn[:3]
            empty_masks += empty
            if memory is not None:
                before[rows], after[rows] = memory, drawn.states
        paid, endings = stream.step(actions.decode(choices[rows], numbers[rows]))
        rewards += paid
        for ending in endings:
            episodes.append(ending._replace(row=first + ending.row))
            check_final(model, ending)
        if first % _TICK_EVERY < len(due.seats):
            tick(legal.rows)

    all_seats, ended = seats[: legal.rows], np.zeros(legal.rows, bool)
    ended[[episode.row for episode in episodes]] = True
    cuts = {x.row: x.final_features for x in episodes if x.final_features is not None}
    last_rows = np.full(len(stream.seats), -1)
    np.maximum.at(last_rows, all_seats, np.arange(legal.rows))
    due = stream.decisions()
    model.normalizer.apply(due.features, locator(stream, due))
    for row, next_features in zip(last_rows[due.seats].tolist(), due.features, strict=True):
        if row >= 0 and not ended[row]:
            cuts[row] = next_features
    cut_rows, has_memory = np.array(list(cuts), np.int64), model.network.state_width > 0
    return Rollout(
        all_seats,
        features[: legal.rows],
        legal,
        choices[: legal.rows],
        numbers[: legal.rows],
        log_probs[: legal.rows],
        rewards=np.array(rewards),
        ended=ended,
        cut_rows=cut_rows,
        cut_features=np.array(list(cuts.values()), np.float32).reshape(-1, features.shape[1]),
        states=before[: legal.rows] if has_memory else None,
        cut_states=after[cut_rows] if has_memory else None,
        episodes=episodes,
        empty_masks=empty_masks,
    )


def check_final(model: Model, ending: Ending) -> None:
    if ending.final_features is not None:
        model.normalizer.apply(ending.final_features[None], lambda row: ending.place)


def locator(stream: Reader, due: Decisions) -> Locate:
    return lambda row: stream.seats[due.seats[row]].place
