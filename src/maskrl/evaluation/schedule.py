"""Plays an evaluation's episodes: one at a time, or side by side where that changes no result.

An episode has a number, from which its seed and its players' draws follow. So it comes out the same
on any copy, provided that the environment carries nothing over from one episode to the next. Unless
the user has asked for copies, the first episodes are played twice to find that out.
"""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Protocol, Self

from maskrl.envs.make import EnvSet
from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.evaluation.carry_over import (
    counts,
    generator_states,
    global_generator_states,
    holds_a_stream,
    share_a_collection,
    shared_state,
)
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.copies import Copies
from maskrl.evaluation.player import EvalPlayer
from maskrl.evaluation.replays import Trace
from maskrl.rollout.callbacks import Callbacks
from maskrl.spec.masks.lists import as_bytes
from maskrl.spec.rows import content_of

_TRIAL_EPISODES = 2
_TRIAL_STEPS = 64
"""The least that is played twice."""
_LEAST_COPIES = 3
"""The fewest copies worth building. With fewer, little is gained."""


class Played(NamedTuple):
    """An episode that has ended."""

    number: int
    result: Any
    """What the runner gave."""
    trace: Trace


class Seeds:
    """The seeds of the episodes from `first` up to `end`, which may be moved on later."""

    def __init__(self, all_seeds: Iterator[int], first: int, end: int | None) -> None:
        self.end = end
        self._seeds = islice(all_seeds, first, None)
        self._number = first

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if self._number == self.end:
            raise StopIteration
        self._number += 1
        return next(self._seeds)


class Match(Protocol):
    """Some of an evaluation's episodes, under way on some copies."""

    env_slots: list[Any]

    @property
    def is_watched(self) -> bool:
        """Whether the environment's first decisions are still being looked at for mistakes."""

    def step(self) -> list[Played]:
        """Take one step in each copy that has an episode. Returns those that ended."""

    def go_on(self, end: int | None) -> None:
        """Begin further episodes, up to a later end, once all so far have ended."""


StartMatch = Callable[[EnvSet, EvalConfig, int, int | None], Match]
"""A function that begins the episodes from a first number, up to an end or with None for ever."""


def play_episodes(
    start: StartMatch, env_set: EnvSet, config: EvalConfig, has_controller: bool
) -> list[Played]:
    """Play all episodes of an evaluation, and return them in order."""
    copies = config.copies
    played: list[Played] = []
    if (
        copies is None
        or copies.are_alike is False
        or not config.episodes
        or (has_controller and not copies.asked)
    ):
        _play(start(env_set, config, 0, None), config.episodes, played)
    elif copies.are_alike:
        _play_side_by_side(start, copies, config, played)
    else:
        fingerprints = _Fingerprints(config)
        match = start(env_set, replace(config, on_decisions=fingerprints), 0, 1)
        _try_copies(start, match, copies, config, fingerprints, played)
        fingerprints.is_on = False
        if copies.are_alike:
            _play_side_by_side(start, copies, replace(config, on_doubt=None), played)
        elif len(played) < config.episodes:
            match.go_on(None)
            _play(match, config.episodes, played)
    return sorted(played, key=lambda episode: episode.number)[: config.episodes]


def _play(match: Match, total: int, played: list[Played]) -> None:
    while len(played) < total:
        played += match.step()


def _play_side_by_side(
    start: StartMatch, copies: Copies, config: EvalConfig, played: list[Played]
) -> None:
    count = min(copies.count, config.most_copies or copies.count, config.episodes - len(played))
    env_set = copies.others(max(count, 1))
    before = global_generator_states(env_set.envs[0])
    match = start(env_set, config, len(played), config.episodes)
    unseeded: set[str] = set()
    if not copies.asked:
        unseeded = copies.idle_generators()
    elif count > 1 and config.reset_seed is None:
        first, last = (generator_states(env) for env in (env_set.envs[0], env_set.envs[-1]))
        unseeded = set(first) & set(last)
    _play(match, config.episodes, played)
    has_drawn = any(not unseeded.issubset(generator_states(env)) for env in env_set.envs)
    if has_drawn or global_generator_states(env_set.envs[0]) != before:
        warnings.warn(
            f"{env_set.name} draws from a generator that the seed of reset does not set, or from a "
            "global one. So the results depend on num_envs, and copies may repeat each other. Draw "
            "from self.np_random, or pass num_envs=1.",
            stacklevel=1,
        )


def _try_copies(
    start: StartMatch,
    match: Match,
    copies: Copies,
    config: EvalConfig,
    fingerprints: "_Fingerprints",
    played: list[Played],
) -> None:
    """Play the first episodes, and then if copies would pay, find out whether they are alike.

    The first copy is between two episodes meanwhile, in case all copies share one simulator.
    """
    (first_copy,) = match.env_slots
    before = shared_state(first_copy.env)
    started = time.perf_counter()
    acted_before = config.clock.seconds
    _play(match, 1, played)
    while len(played) + _LEAST_COPIES <= config.episodes:
        if (
            len(played) >= _TRIAL_EPISODES
            and first_copy.steps >= _TRIAL_STEPS
            and not match.is_watched
        ):
            break
        match.go_on(len(played) + 1)
        _play(match, len(played) + 1, played)
    else:
        return
    seconds = time.perf_counter() - started

    left = config.episodes - len(played)
    seconds_to_act = (config.clock.seconds - acted_before) * left / len(played)
    count = copies.count_worth_building(seconds_to_act, left)
    if count < _LEAST_COPIES or seconds_to_act < seconds:
        return
    copies.are_alike = False
    if shared_state(first_copy.env) == before and not holds_a_stream(first_copy.env):
        with suppress(Exception):  # Some simulators can be started only once.
            if _is_repeated(start, first_copy, copies, config, fingerprints, played):
                copies.others(count)
                copies.are_alike = True


def _is_repeated(
    start: StartMatch,
    first_copy: Slot,
    copies: Copies,
    config: EvalConfig,
    fingerprints: "_Fingerprints",
    played: list[Played],
) -> bool:
    """Whether two new copies, stepped in turn, play the same episodes as the first has."""
    env_set = copies.others(2)
    changed = copies.changed_counts()
    if share_a_collection(first_copy.env, env_set.envs[0], changed):
        return False  # A reset might take an item that a later episode needs.
    config = replace(config, callbacks=Callbacks(None), on_decisions=None, on_doubt=None)
    again = _Fingerprints(config)
    match = start(env_set, replace(config, on_decisions=again), 0, len(played))
    repeated: list[Played] = []
    for _ in range(first_copy.steps):
        if len(repeated) < len(played):
            repeated += match.step()

    # A generator of its own may matter so rarely that a few episodes do not show it.
    last_copy = max(match.env_slots, key=lambda slot: slot.episode)
    if generator_states(last_copy.env) != generator_states(first_copy.env):
        return False
    # So may a count of episodes, as in a curriculum.
    if not changed.items() <= counts(last_copy.env).items():
        return False
    courses = [{x.number: x.trace.course for x in episodes} for episodes in (played, repeated)]
    return courses[0] == courses[1] and again.by_episode == fingerprints.by_episode


class _Fingerprints:
    """A `DecisionHook` that hashes all that is seen in each episode, and calls the config's own."""

    def __init__(self, config: EvalConfig) -> None:
        self.by_episode = Counter[int]()
        self.is_on = True
        self._next_hook = config.on_decisions

    def __call__(
        self, player: EvalPlayer, reader: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        if self._next_hook is not None:
            self._next_hook(player, reader, due, actions)
        if not self.is_on:
            return
        for position, features, mask in zip(*due, strict=True):
            slot = reader.slots[position]
            seen = slot.whole.length, slot.agent, content_of(features), as_bytes(mask)
            self.by_episode[slot.whole.episode] += hash(seen)
