"""Runs the current policy in a stream and keeps what an update needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.torch_engine import ActionSample, RNNStates
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.envs.runner import EnvRunner, EpisodeResult
from maskrl.errors import Locate
from maskrl.policy import acting
from maskrl.policy.acting import ObsBatch
from maskrl.policy.model import Model

_TICK_EVERY = 16
"""Decisions between reports of progress."""


@dataclass
class Rollout:
    """Decisions in the order they were made, a row each. One seat's rows form its trajectory."""

    slots: np.ndarray
    features: np.ndarray
    legal: LegalSets
    discrete: np.ndarray
    continuous: np.ndarray
    log_probs: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray
    """Whether the episode ended with this decision, in either way."""
    bootstrap_rows: np.ndarray
    """Decisions after which a trajectory stops without terminating: by truncation, or because the
    rollout is full. Their returns bootstrap from `bootstrap_features`."""
    bootstrap_features: np.ndarray
    rnn_states: RNNStates
    bootstrap_rnn_states: RNNStates
    """The memory before each decision, and after each that is in `bootstrap_rows`."""
    episodes: list[EpisodeResult]
    empty_masks: int
    global_states: np.ndarray | None = None
    bootstrap_global_states: np.ndarray | None = None
    """For a central critic: what it sees beside those features, with the agent's number last."""

    def __len__(self) -> int:
        return len(self.slots)


def joined(rollouts: Sequence[Rollout]) -> Rollout:
    """End to end, without their episodes. No two may have a seat in common."""
    firsts = np.cumsum([0, *map(len, rollouts[:-1])])
    arrays = {
        name: np.concatenate([getattr(x, name) for x in rollouts])
        for name, value in vars(rollouts[0]).items()
        if isinstance(value, np.ndarray)
    }
    arrays["bootstrap_rows"] += np.repeat(firsts, [len(x.bootstrap_rows) for x in rollouts])
    legal, empty = (
        LegalSets.joined([x.legal for x in rollouts]),
        sum(x.empty_masks for x in rollouts),
    )
    return replace(rollouts[0], legal=legal, episodes=[], empty_masks=empty, **arrays)


def situation(runner: ObsReader, due: DecisionBatch) -> ObsBatch:
    spec = runner.spec
    observations = [runner.slots[slot].obs for slot in due.slots] if spec.constraints else ()
    return ObsBatch(
        spec, due.features, due.flat_mask, observations, spec.repair_mask, locator(runner, due)
    )


def decide(
    model: Model, runner: ObsReader, due: DecisionBatch, legal: LegalSets, noise: np.ndarray | None
) -> tuple[ActionSample, RNNStates, int]:
    """Pick the actions that are due, carrying each seat's memory along.

    Also returns the memory before, and how many had an empty mask.
    """
    obs_batch = situation(runner, due)
    if width := model.network.rnn_state_size:
        memories = [runner.slots[slot].rnn_state for slot in due.slots]
        blank = np.zeros(width, np.float32)
        obs_batch = obs_batch._replace(
            rnn_states=np.stack([blank if x is None else x for x in memories])
        )
    drawn, empty = acting.choose(model, obs_batch, legal, noise)
    if drawn.rnn_states is not None:
        for slot, rnn_state in zip(due.slots, drawn.rnn_states, strict=True):
            runner.slots[slot].rnn_state = rnn_state
    return drawn, obs_batch.rnn_states, empty


def collect(
    model: Model,
    runner: EnvRunner,
    size: int,
    rng: np.random.Generator,
    tick: Callable[[int], None] = lambda rows: None,
) -> Rollout:
    """At least `size` decisions; more only when the last batch of them does not fit exactly."""
    actions, capacity = model.spec.actions, size + len(runner.slots) - 1
    features = np.empty((capacity, model.spec.width), np.float32)
    legal, noise = LegalSets(actions, capacity), model.noise(rng, capacity)
    # Everything is copied into these. Small arrays that outlive their step would pin the heap
    # between its large temporaries, and with a wide action memory would grow by the gigabyte.
    slots, log_probs = np.empty(capacity, np.int64), np.empty(capacity, np.float32)
    discrete = np.empty((capacity, actions.discrete_count), np.int64)
    continuous = np.empty((capacity, actions.continuous_count), np.float32)
    before, after = np.empty((2, capacity, model.network.rnn_state_size), np.float32)
    rewards: list[float] = []
    episodes: list[EpisodeResult] = []
    empty_masks, table = 0, (noise, discrete, continuous, log_probs)
    one_step = None if runner.spec.constraints else model.one_step

    while (first := legal.rows) < size:
        due = runner.decisions()
        rows = slice(first, first + len(due.slots))
        slots[rows], features[rows] = due.slots, due.features
        if one_step is None or not one_step.fill(due.features, due.flat_mask, legal, table):
            drawn, rnn_state, empty = decide(model, runner, due, legal, noise[rows])
            discrete[rows], continuous[rows], log_probs[rows] = drawn[:3]
            empty_masks += empty
            if rnn_state is not None:
                before[rows], after[rows] = rnn_state, drawn.rnn_states
        paid, endings = runner.step(actions.decode(discrete[rows], continuous[rows]))
        rewards += paid
        for ending in endings:
            episodes.append(ending._replace(row=first + ending.row))
            check_final(model, ending)
        if first % _TICK_EVERY < len(due.slots):
            tick(legal.rows)

    all_seats, ended = slots[: legal.rows], np.zeros(legal.rows, bool)
    ended[[episode.row for episode in episodes]] = True
    cuts = {x.row: x.final_features for x in episodes if x.final_features is not None}
    last_rows = np.full(len(runner.slots), -1)
    np.maximum.at(last_rows, all_seats, np.arange(legal.rows))
    due = runner.decisions()
    model.normalizer.apply(due.features, locator(runner, due))
    for row, next_features in zip(last_rows[due.slots].tolist(), due.features, strict=True):
        if row >= 0 and not ended[row]:
            cuts[row] = next_features
    bootstrap_rows, has_memory = np.array(list(cuts), np.int64), model.network.rnn_state_size > 0
    return Rollout(
        all_seats,
        features[: legal.rows],
        legal,
        discrete[: legal.rows],
        continuous[: legal.rows],
        log_probs[: legal.rows],
        rewards=np.array(rewards),
        ended=ended,
        bootstrap_rows=bootstrap_rows,
        bootstrap_features=np.array(list(cuts.values()), np.float32).reshape(-1, features.shape[1]),
        rnn_states=before[: legal.rows] if has_memory else None,
        bootstrap_rnn_states=after[bootstrap_rows] if has_memory else None,
        episodes=episodes,
        empty_masks=empty_masks,
    )


def check_final(model: Model, ending: EpisodeResult) -> None:
    if ending.final_features is not None:
        model.normalizer.apply(ending.final_features[None], lambda row: ending.place)


def locator(runner: ObsReader, due: DecisionBatch) -> Locate:
    return lambda row: runner.slots[due.slots[row]].place
